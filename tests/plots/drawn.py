"""Reads back what a picture holds."""

import numpy as np
from matplotlib.collections import PathCollection

# Each of these breaks or vanishes when matplotlib reads it as markup. They are in sorted order.
AWKWARD = [r"$\nonsense$", "_hidden", r"a\$b"]


def labelled(ax, label):
    (artist,) = [a for a in (*ax.collections, *ax.lines) if a.get_label() == label]
    return artist


def dots(ax):
    """The first scatter, which is the rows."""
    return next(c for c in ax.collections if isinstance(c, PathCollection))


def places(collection):
    return np.asarray(collection.get_offsets())


def written(ax):
    return {tuple(np.round(text.get_position(), 6)): text.get_text() for text in ax.texts}


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def color_at(ax, points):
    """The rendered RGB colour at points in data units."""
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(points).astype(int).T
    return pixels[y, x]


def shows_as_written(ax, texts, expected):
    ax.figure.canvas.draw()
    texts = list(texts)
    literal = not any(text.get_parse_math() or text.get_usetex() for text in texts)
    return literal and [text.get_text() for text in texts] == list(expected)


def pairwise(a, b):
    return np.linalg.norm(a[:, None] - b, axis=2)
