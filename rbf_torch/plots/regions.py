"""Which class or cluster each point of the plane goes to."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap

from rbf_torch import checks
from rbf_torch.cluster.base import Clusterer
from rbf_torch.plots import canvas, classes, inputs

# Points a side at which the model is asked.
RESOLUTION = 320
# A region has this share of its class's colour, so that rows stand out on it.
TINT = 0.22
BORDER: dict[str, Any] = {"colors": canvas.INK, "linewidths": 0.8}


def decision_regions(
    model: Any, x: Any, y: Any = None, class_names: Any = None, *, ax: Axes | None = None
) -> Axes:
    """The plane coloured by the model's decision, with its centres and the rows.

    Args:
        model: Of two features. For an `RBFNetwork` or `RBFModel`, the sign of one output decides,
            or the largest of several. A fitted `KMeans` shows its cells.
        x: `(*, 2)`.
        y: The rows' labels, `(*,)`: the model's classes, output indices, or −1 and +1; other labels
            go to the outputs in sorted order. One-hot rows, `(*, T)`, work too.
        class_names: A name for each class, in the order of the outputs; negative comes first.
    """
    if isinstance(model, Clusterer):
        return _cells(model, x, y, class_names, ax)
    predictor = inputs.Predictor(model, 2)
    x = inputs.array(inputs.rows("x", x, 2))
    xs, ys, grid = _plane(x)
    scores = _scores(predictor, grid).reshape(len(ys), len(xs), -1)
    labels = [] if y is None else _labels(y, len(x), predictor.n_outputs)
    known, names = _classes(predictor, classes.distinct("y", labels), class_names)
    codes = _scores(predictor, x).argmax(1) if y is None else classes.numbered(labels, known)
    ax = canvas.axes(ax, 5.0 + canvas.key_inches(names))
    _fill(ax, xs, ys, scores.argmax(2), _tinted(canvas.palette(len(names))))
    _draw_borders(ax, xs, ys, scores)
    _draw_rows(ax, x, codes, len(names), predictor.centers)
    canvas.class_key(ax, x, codes, names)
    ax.set_title("Decision regions")
    return ax


def _cells(model: Clusterer, x: Any, y: Any, class_names: Any, ax: Axes | None) -> Axes:
    centers = inputs.cluster_centers("model", model)
    inputs.require_features(centers, 2)
    x = inputs.array(inputs.rows("x", x, 2))
    xs, ys, grid = _plane(x)
    winners = model.predict(grid).cpu().numpy().reshape(len(ys), len(xs))
    names: list[str] = []
    if y is None:
        codes, colors = model.predict(x).cpu().numpy(), canvas.palette(len(centers))
    else:
        labels = _labels(y, len(x), 1)
        known, names = classes.named("y", labels, class_names)
        # The colours now mean classes, and a cell has none.
        codes, colors = classes.numbered(labels, known), np.full((len(centers), 3), 0.85)
    ax = canvas.axes(ax, 5.0 + canvas.key_inches(names))
    _fill(ax, xs, ys, winners, _tinted(colors))
    _draw_steps(ax, xs, ys, winners)
    _draw_rows(ax, x, codes, len(names or centers), centers)
    if names:
        canvas.class_key(ax, x, codes, names)
    ax.set_title("Cells")
    return ax


def _scores(predictor: inputs.Predictor, x: np.ndarray) -> np.ndarray:
    """A column for each class, `(N, classes)`, of which the largest decides."""
    outputs = predictor.outputs(x)
    return np.hstack([-outputs, outputs]) if outputs.shape[1] == 1 else outputs


def _labels(y: Any, count: int, n_outputs: int) -> list[Any]:
    labels = classes.as_labels("y", y)
    if n_outputs > 1 and len(labels) == count * n_outputs and np.shape(y)[-1] == n_outputs:
        labels = inputs.array(y).reshape(count, n_outputs).argmax(1).tolist()
    inputs.same_length("y", len(labels), "x", count)
    return labels


def _classes(
    predictor: inputs.Predictor, found: list[Any], class_names: Any
) -> tuple[list[Any], list[str]]:
    """The label and the name of each output's class, then of any that the model does not know."""
    count = max(predictor.n_outputs, 2)
    given = None if class_names is None else classes.as_labels("class_names", class_names)
    if given is not None and len(given) != count:
        raise checks.make_argument_error(
            "class_names", f"{count} names, one for each class", len(given)
        )
    if predictor.classes is not None:
        own = classes.as_labels("classes", predictor.classes)
        are_indices = set(found) <= set(range(count)) and not set(found) <= set(own)
        known = list(range(count)) if are_indices else own
        unseen = [label for label in found if label not in known]
        return known + unseen, classes.spelled((given or own) + unseen)
    is_signed = predictor.n_outputs == 1 and set(found) <= {-1, 1}
    labels = [-1, 1] if is_signed else classes.matched(found, given or range(count))
    if labels is None:
        raise checks.make_argument_error(
            "y", f"labels of the model's {count} classes", f"{len(found)} classes"
        )
    return labels, classes.spelled(given or (found if len(found) == count else labels))


def _plane(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    xs, ys = (np.linspace(*inputs.padded_range(column, 0.08), RESOLUTION) for column in x.T)
    return xs, ys, np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


def _tinted(colors: np.ndarray) -> np.ndarray:
    return 1 - TINT * (1 - colors)


def _fill(ax: Axes, xs: np.ndarray, ys: np.ndarray, codes: np.ndarray, colors: np.ndarray) -> None:
    half = 0.5 / (RESOLUTION - 1)
    ax.imshow(
        codes,
        cmap=ListedColormap(colors),
        vmin=-0.5,
        vmax=len(colors) - 0.5,
        extent=(*inputs.padded_range(xs, half), *inputs.padded_range(ys, half)),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    ax.set(xlim=xs[[0, -1]], ylim=ys[[0, -1]], xlabel="feature 0", ylabel="feature 1")


def _draw_borders(ax: Axes, xs: np.ndarray, ys: np.ndarray, scores: np.ndarray) -> None:
    """Where a class's lead over the best other is zero, which is smoother than the pixels."""
    winners = scores.argmax(2)
    second, best = np.moveaxis(np.partition(scores, -2, axis=2)[..., -2:], 2, 0)
    # Every border of the last class is also another's.
    for code in np.unique(winners)[:-1]:
        lead = scores[..., code] - np.where(winners == code, second, best)
        if lead.min() < 0 < lead.max():
            ax.contour(xs, ys, lead, levels=[0], **BORDER)


def _draw_steps(ax: Axes, xs: np.ndarray, ys: np.ndarray, winners: np.ndarray) -> None:
    """The pixel edges between different winners, in a time that ignores their number."""
    step, pieces = np.array([xs[1] - xs[0], ys[1] - ys[0]]), []
    for axis, ends in ((1, [[0.5, -0.5], [0.5, 0.5]]), (0, [[-0.5, 0.5], [0.5, 0.5]])):
        row, col = np.nonzero(np.diff(winners, axis=axis))
        pieces += list(np.column_stack([xs[col], ys[row]])[:, None] + step * ends)
    ax.add_collection(LineCollection(pieces, snap=False, **BORDER), autolim=False)


def _draw_rows(ax: Axes, x: np.ndarray, codes: np.ndarray, count: int, centers: np.ndarray) -> None:
    shown = canvas.shown_rows(len(x), canvas.one_of_each(codes))
    canvas.scatter(ax, x[shown], canvas.palette(count)[codes[shown]], zorder=3)
    canvas.note_sample(ax, len(shown), len(x))
    canvas.mark_centers(ax, centers)
