"""What every picture shares: its axes, colours, text and file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.lines import Line2D

from rbf_torch import checks
from rbf_torch.atomic import replace_file
from rbf_torch.plots.fonts import add_fallback_fonts

# Users' text is neither mathtext nor TeX, whatever the rcParams say.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
INK = "#22262b"
# A scatter is a solid blot beyond this many points, and slow to draw.
MAX_POINTS = 5000
# More colours than this cannot be told apart in a legend.
MAX_LEGEND_ENTRIES = 20
# A character's usual width as a share of the font size.
CHARACTER_WIDTH = 0.65
GOLDEN_TURN = 0.381966
HALO = [patheffects.withStroke(linewidth=2, foreground="white")]


def save(ax_or_axes: Any, path: str | os.PathLike[str], *, dpi: float = 150) -> None:
    """Writes the figure that holds the axes, in the format of `path`'s suffix, and closes it.

    If the write fails, an older file at `path` is kept and the figure stays open.
    """
    parts = np.ravel(np.asarray(ax_or_axes, dtype=object))
    # The second step leads from a subfigure to its figure.
    figures = {getattr(getattr(part, "figure", None), "figure", None) for part in parts}
    figure = figures.pop() if len(figures) == 1 else None
    if figure is None:
        raise checks.make_argument_error(
            "ax_or_axes", "the axes of one figure", type(ax_or_axes).__name__
        )
    kind = Path(path).suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise checks.make_argument_error(
            "path", "a picture's suffix, such as .png, .svg or .pdf", path
        )
    dpi = checks.check_number("dpi", dpi, positive=True)
    add_fallback_fonts(figure)
    with replace_file(path) as temporary:
        figure.savefig(temporary, format=kind, dpi=dpi, bbox_inches="tight")
    plt.close(figure)


def axes(ax: Axes | None, width: float = 5.6, height: float = 4.4) -> Axes:
    """`ax`, or new axes on a figure of that many inches."""
    if ax is None:
        return plt.subplots(figsize=(width, height), layout="compressed")[1]
    if not isinstance(ax, Axes):
        raise checks.make_argument_error("ax", "one matplotlib Axes or None", type(ax).__name__)
    return ax


def palette(count: int) -> np.ndarray:
    """`(count, 3)` colours, of which neighbours differ clearly."""
    if count > MAX_LEGEND_ENTRIES:
        index = np.arange(count)
        shades = [index * GOLDEN_TURN % 1, 0.45 + index % 3 * 0.2, 0.9 - index % 2 * 0.2]
        return hsv_to_rgb(np.stack(shades, 1))
    pairs = colormaps["tab20"](np.arange(20))[:, :3]
    return np.concatenate([pairs[::2], pairs[1::2]])[:count]


def text_inches(names: Sequence[str], font_size: float = 9) -> float:
    """About how wide the longest of `names` is."""
    return max(map(len, names), default=0) * CHARACTER_WIDTH * font_size / 72


def cell_size(ax: Axes, rows: int, cols: int) -> float:
    """The side of a cell in points, if `ax` holds `rows × cols`."""
    box = ax.get_position(original=True).transformed(ax.figure.transSubfigure)
    return min(box.width / cols, box.height / rows) * 72 / ax.figure.dpi


def fitting_font(cell: float, characters: int) -> float:
    """The font size at which that many characters fit in a cell of `cell` points."""
    return min(0.85 * cell / max(characters * CHARACTER_WIDTH, 1.3), 11)


def write(ax: Axes, place: Any, text: str, size: float, color: str = INK, **style: Any) -> None:
    """Centres `text` on `place`. The layout skips it, as measuring each would double the time."""
    style |= {"ha": "center", "va": "center", "in_layout": False, **LITERAL}
    ax.text(place[0], place[1], text, size=size, color=color, **style)


def name_groups(ax: Axes, places: np.ndarray, codes: np.ndarray, names: Sequence[str]) -> None:
    """Writes each name once, on the most central of the `places`, `(N, 2)`, that have its code."""
    for code in np.unique(codes):
        own = places[codes == code]
        middle = own[np.abs(own - np.median(own, 0)).sum(1).argmin()]
        write(ax, middle, names[code], 7, path_effects=HALO, zorder=5)


def class_key(ax: Axes, places: np.ndarray, codes: np.ndarray, names: Sequence[str]) -> None:
    """Says which colour is which class: in a legend or, for many classes, on the picture."""
    if len(names) > MAX_LEGEND_ENTRIES:
        name_groups(ax, places, codes, names)
        return
    dots = [Line2D([], [], marker="o", linestyle="", color=c) for c in palette(len(names))]
    # Named afterwards, because some versions drop an entry whose label starts with "_".
    legend = ax.legend(
        dots, ["class"] * len(dots), loc="upper left", bbox_to_anchor=(1, 1), frameon=False,
        fontsize=9, handletextpad=0.1, borderaxespad=0.1, labelspacing=0.3,
    )  # fmt: skip
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, **LITERAL)


def key_inches(names: Sequence[str]) -> float:
    """The width that `class_key` needs beside the axes."""
    return 0.4 + text_inches(names) if 0 < len(names) <= MAX_LEGEND_ENTRIES else 0


def shown_rows(count: int, keep: Any = ()) -> np.ndarray:
    """The rows of a scatter: all `count`, or a fixed random sample and those in `keep`."""
    if count <= MAX_POINTS:
        return np.arange(count)
    sample = np.random.default_rng(0).choice(count, MAX_POINTS, replace=False)
    return np.union1d(sample, np.asarray(keep, dtype=int))


def extremes(points: np.ndarray) -> np.ndarray:
    """The rows that hold each column's least and greatest value."""
    return np.concatenate([points.argmin(0), points.argmax(0)])


def one_of_each(codes: np.ndarray) -> np.ndarray:
    """A row of every class, so that sampling hides no rare one."""
    return np.unique(codes, return_index=True)[1]


def scatter(ax: Axes, points: np.ndarray, color: Any, **style: Any) -> None:
    """Draws `points`, `(N, 2)`, smaller if many."""
    size = float(np.clip(4000 / len(points), 5, 32))
    ax.scatter(points[:, 0], points[:, 1], s=size, color=color, linewidths=0, **style)


def note_sample(ax: Axes, shown: int, total: int) -> None:
    """Says in a corner if the rows that are drawn are a sample."""
    if shown < total:
        note = f"{shown:,} of {total:,} rows"
        style: dict[str, Any] = {"ha": "right", "va": "bottom", "path_effects": HALO, "zorder": 6}
        ax.text(0.99, 0.01, note, size=7, transform=ax.transAxes, **style)


def mark_centers(ax: Axes, places: np.ndarray) -> None:
    """Draws centres, `(M, 2)`, as rings, through which a row that is also a centre still shows."""
    size = float(np.clip(2000 / len(places), 10, 130))
    style: dict[str, Any] = {"facecolors": "none", "linewidths": np.sqrt(size) / 7, "zorder": 4}
    ax.scatter(places[:, 0], places[:, 1], s=size, edgecolors=INK, label="centres", **style)
