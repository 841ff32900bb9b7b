"""Centres among the rows that they were fitted to."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from rbf_torch.cluster.som import SOM
from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.plots import canvas, inputs

# Beyond this many, numbers on the centres or dots on the units would cover the picture.
MAX_NUMBERED = 40
MAX_DOTTED = 900
# Axes whose ranges differ by more than this factor get a scale each.
MAX_STRETCH = 5


def clusters(model: Any, x: Any, *, ax: Axes | None = None) -> Axes:
    """The rows `x`, `(*, D)`, coloured by their cluster in a fitted `KMeans`, and its centres.

    Above two features, the view is along the rows' two principal axes. With the cosine metric,
    rows are drawn at unit length, like the centres.
    """
    centers = inputs.cluster_centers("model", model)
    x = inputs.rows("x", x, centers.shape[1])
    sample = x[canvas.shown_rows(len(x))].cpu().double()
    codes = model.predict(sample).cpu().numpy()
    if model.metric == "cosine":
        sample, centers = unit_rows(sample), inputs.array(unit_rows(model.centers))
    ax = canvas.axes(ax)
    points, places = _in_plane(ax, sample.numpy(), centers, codes, "cluster")
    canvas.scatter(ax, points, canvas.palette(len(centers))[codes], alpha=0.75)
    canvas.note_sample(ax, len(points), len(x))
    canvas.mark_centers(ax, places)
    if len(places) <= MAX_NUMBERED:
        for number, place in enumerate(places):
            style: dict[str, Any] = {"weight": "bold", "path_effects": canvas.HALO, "zorder": 5}
            ax.annotate(str(number), place, (7, -3), textcoords="offset points", **style)
    ax.set_title("Clusters")
    return ax


def lattice(som: SOM, x: Any = None, *, ax: Axes | None = None) -> Axes:
    """The units, joined to their neighbours on the grid, over the rows `x`, `(*, D)`.

    Above two features, the view is along two principal axes. A ring is drawn closed, and the links
    across a torus's seams are faint.
    """
    units = inputs.map_units(som)
    sample, winners = units, np.arange(len(units))
    if x is not None:
        x = inputs.rows("x", x, units.shape[1], som.allow_nan)
        shown = som.impute(x[canvas.shown_rows(len(x))])
        sample, winners = inputs.array(shown), som.predict(shown).cpu().numpy()
    ax = canvas.axes(ax)
    points, places = _in_plane(ax, sample, units, winners, "unit")
    if x is not None:
        canvas.scatter(ax, points, "#7fb2d9", alpha=0.6)
        canvas.note_sample(ax, len(points), len(x))
    _draw_links(ax, som, places)
    if len(places) <= MAX_DOTTED:
        size = float(np.clip(1000 / len(places), 2, 16))
        across, up = places.T
        ax.scatter(across, up, s=size, color=canvas.INK, linewidths=0, zorder=3, label="units")
    ax.autoscale_view()
    ax.set_title("Lattice")
    return ax


def _draw_links(ax: Axes, som: SOM, places: np.ndarray) -> None:
    grid = som.grid
    edges = grid.edges().numpy()
    steps = np.linalg.norm(np.diff(grid.positions().numpy()[edges], axis=1)[:, 0], axis=1)
    is_seam = (steps > 1.5) & (min(grid.rows, grid.cols) > 1)
    width = float(np.clip(12 / np.sqrt(grid.size), 0.2, 1.2))
    for chosen, alpha, label in ((~is_seam, 1.0, "links"), (is_seam, 0.25, "seams")):
        if chosen.any():
            segments: Any = places[edges[chosen]]
            ax.add_collection(
                LineCollection(segments, colors=canvas.INK, lw=width, alpha=alpha, label=label)
            )


def _in_plane(
    ax: Axes, x: np.ndarray, centers: np.ndarray, owners: np.ndarray, noun: str
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and centres as `(N, 2)` and `(M, 2)`, with the axes named for the view."""
    if x.shape[1] == 1:
        ax.set(xlabel="feature 0", ylabel=noun)
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        return np.column_stack([x, owners]), np.column_stack([centers, range(len(centers))])
    if x.shape[1] == 2:
        ax.set(xlabel="feature 0", ylabel="feature 1")
    else:
        # Fewer than three rows span no plane.
        origin, directions = _principal_plane(x if len(x) > 2 else np.vstack([x, centers]))
        x, centers = (x - origin) @ directions.T, (centers - origin) @ directions.T
        ax.set(xlabel="first principal axis", ylabel="second principal axis")
    ranges = np.ptp(np.vstack([x, centers]), axis=0)
    if ranges.max() < MAX_STRETCH * ranges.min():
        is_shared = len(ax.get_shared_x_axes().get_siblings(ax)) > 1
        ax.set_aspect("equal", adjustable="box" if is_shared else "datalim")
    return x, centers


def _principal_plane(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Importing scikit-learn takes longer than most pictures do.
    from sklearn.utils.extmath import randomized_svd

    origin = x.mean(0)
    return origin, randomized_svd(x - origin, 2, random_state=0)[2]
