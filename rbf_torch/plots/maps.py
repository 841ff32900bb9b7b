"""Pictures of a self-organising map on its own grid.

`cmap` is a matplotlib colour map or its name. `segments` draws borders: `True` for those of
`som.cluster_units()`, a number of segments, or a label for each unit.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from rbf_torch import checks
from rbf_torch.cluster.grid import Grid
from rbf_torch.cluster.som import SOM
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.plots import canvas, classes, inputs
from rbf_torch.plots.cells import (
    FLAT,
    add_scale,
    draw_cells,
    map_axes,
    proportions,
    spread_over_cells,
)

# Text in cells is left out below this size, in points.
SMALLEST_FONT = 5.5
# Each plane has a colour bar, and laying out more than this many takes too long.
MAX_PLANES = 64


def u_matrix(
    som: SOM, *, cmap: Any = "YlGnBu", segments: Any = None, ax: Axes | None = None
) -> Axes:
    """Each unit's mean distance to its neighbours. Dark ridges part the clusters."""
    inputs.map_units(som)
    label = "distance to neighbours"
    ax = plot_unit_values(som, som.u_matrix(), label=label, cmap=cmap, segments=segments, ax=ax)
    ax.set_title("U-matrix")
    return ax


def plot_unit_values(
    som: SOM,
    values: Any,
    *,
    label: str = "",
    cmap: Any = "viridis",
    segments: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Colour the units by `values`, `(rows, cols)` or `(units,)`. NaN leaves a unit pale."""
    inputs.map_units(som)
    values, segments = (
        _convert_unit_values("values", values, som.grid),
        _resolve_segments(som, segments),
    )
    ax = map_axes(ax, som.grid)
    add_scale(ax, draw_cells(ax, som.grid, values, segments, cmap=cmap), label)
    return ax


def plot_mapping(
    som: SOM,
    x: Any,
    y: Any = None,
    *,
    cmap: Any = None,
    segments: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each row of `x`, `(*, D)`, as a dot on its winner, coloured by `y`, `(*,)`.

    Fractional numbers, or any numbers with a `cmap`, get a colour bar. Other `y` are classes.
    """
    x = inputs.rows("x", x, inputs.map_units(som).shape[1], som.allow_nan)
    values = [0] * len(x) if y is None else classes.as_labels("y", y)
    inputs.same_length("y", len(values), "x", len(x))
    is_numeric = y is not None and all(isinstance(value, int | float) for value in values)
    is_continuous = is_numeric and (
        cmap is not None
        or any(value % 1 > 0 for value in values)
        or len(set(values)) > canvas.MAX_LEGEND_ENTRIES
    )
    found = [] if is_continuous else classes.distinct("y", values)
    codes = np.array(values, float) if is_continuous else classes.numbered(values, found)
    winners, segments = som.predict(x).cpu().numpy(), _resolve_segments(som, segments)
    rows = canvas.shown_rows(len(x), () if is_continuous else canvas.one_of_each(codes))
    rows, names = rows[winners[rows] >= 0], [] if y is None else classes.spelled(found)
    ax = map_axes(ax, som.grid, 0.9 if is_continuous else canvas.key_inches(names))
    draw_cells(ax, som.grid, np.full(som.grid.size, np.nan), segments)
    points, spacing = spread_over_cells(som.grid, winners[rows])
    diameter = np.clip(spacing * canvas.cell_size(ax, som.grid.rows, som.grid.cols), 1.2, 6)
    style: dict[str, Any] = {"s": diameter**2, "linewidths": 0, "zorder": 3}
    if is_continuous:
        add_scale(
            ax,
            ax.scatter(
                points[:, 0],
                points[:, 1],
                c=codes[rows],
                cmap=plt.get_cmap(cmap).with_extremes(bad="gray"),
                plotnonfinite=True,
                **style,
            ),
        )
    else:
        ax.scatter(*points.T, color=canvas.palette(len(found))[codes[rows]], **style)
        if names:
            canvas.class_key(ax, points, codes[rows], names)
    canvas.note_sample(ax, len(rows), len(x))
    return ax


def hits(
    som: SOM, x: Any, *, cmap: Any = "Blues", segments: Any = None, ax: Axes | None = None
) -> Axes:
    """How many rows of `x`, `(*, D)` or a loader, each unit wins."""
    inputs.map_units(som)
    counts, segments = inputs.array(som.hits(x)).ravel(), _resolve_segments(som, segments)
    ax, most = map_axes(ax, som.grid), max(counts.max(), 1)
    cells = draw_cells(ax, som.grid, counts, segments, cmap=cmap, norm=Normalize(0, most))
    add_scale(ax, cells, "rows", ticks=MaxNLocator(5, integer=True))
    ax.set_title("Hits")
    if (size := _cell_font(ax, som.grid, len(f"{most:.0f}"))) >= SMALLEST_FONT:
        for place, count in zip(som.grid.positions().numpy()[counts > 0], counts[counts > 0]):
            color = _select_text_color(cells.cmap(count / most))
            canvas.write(ax, place, f"{count:.0f}", size, color)
    return ax


def labels(som: SOM, x: Any, y: Any, *, segments: Any = None, ax: Axes | None = None) -> Axes:
    """The commonest label among each unit's rows: `x` is `(*, D)`, and `y`, `(*,)`, of any type."""
    x = inputs.rows("x", x, inputs.map_units(som).shape[1], som.allow_nan)
    y = classes.as_labels("y", y)
    inputs.same_length("y", len(y), "x", len(x))
    found = classes.distinct("y", y)
    codes = som.label_map(x, classes.numbered(y, found)).flatten().cpu().numpy()
    names, won = classes.spelled(found), codes >= 0
    ax = map_axes(ax, som.grid, canvas.key_inches(names))
    colors, scale = ListedColormap(canvas.palette(len(names))), Normalize(-0.5, len(names) - 0.5)
    draw_cells(
        ax,
        som.grid,
        np.where(won, codes, np.nan),
        _resolve_segments(som, segments),
        cmap=colors,
        norm=scale,
    )
    ax.set_title("Labels")
    places = som.grid.positions().numpy()[won]
    if (size := _cell_font(ax, som.grid, max(map(len, names)))) < SMALLEST_FONT:
        canvas.class_key(ax, places, codes[won], names)
        return ax
    for place, code in zip(places, codes[won]):
        canvas.write(ax, place, names[code], size, _select_text_color(colors(code)))
    return ax


def component_planes(
    som: SOM,
    names: Any = None,
    *,
    features: Sequence[int] | None = None,
    cmap: Any = "viridis",
    segments: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """Each feature's value over the map. Returns a flat array of axes, one for each plane.

    Args:
        names: A title for each of the D features.
        features: The indices of those to draw. `None` is all, or the 64 that vary most.
        ax: One axes for each plane, in a list or an array.
    """
    units = inputs.map_units(som)
    count = units.shape[1]
    titles = classes.spelled(
        [f"feature {i}" for i in range(count)]
        if names is None
        else classes.as_labels("names", names)
    )
    if len(titles) != count:
        raise checks.make_argument_error(
            "names", f"{count} names, one for each feature", len(titles)
        )
    chosen, segments = _chosen_features(units, features), _resolve_segments(som, segments)
    if ax is None:
        ax = _plane_axes(som.grid, len(chosen), canvas.text_inches([titles[i] for i in chosen]))
        if features is None and len(chosen) < count:
            ax[0].figure.suptitle(f"The {len(chosen)} of {count} features that vary most")
    planes = np.ravel(np.asarray(ax, dtype=object))
    if len(planes) != len(chosen):
        raise checks.make_argument_error(
            "ax", f"{len(chosen)} axes, one for each plane", len(planes)
        )
    for plane, feature in zip(planes, chosen):
        cells = draw_cells(plane, som.grid, units[:, feature], segments, cmap=cmap)
        add_scale(plane, cells, ticks=MaxNLocator(3))
        plane.set(xticks=[], yticks=[])
        plane.set_title(titles[feature], size=9, y=1, **canvas.LITERAL)
    return planes


def _convert_unit_values(argument: str, values: Any, grid: Grid) -> np.ndarray:
    array = convert_to_tensor(argument, values).cpu().double().numpy()
    if array.shape not in ((grid.size,), (grid.rows, grid.cols)):
        expected = f"shape ({grid.rows}, {grid.cols}) or ({grid.size},)"
        raise checks.make_argument_error(argument, expected, array.shape)
    return array.ravel()


def _resolve_segments(som: SOM, segments: Any) -> np.ndarray | None:
    if segments is None or segments is False:
        return None
    if np.isscalar(segments):
        segments = som.cluster_units("auto" if segments is True else segments)  # type: ignore[arg-type]
    return _convert_unit_values("segments", segments, som.grid)


def _select_text_color(background: Any) -> str:
    return "white" if np.dot(background[:3], (0.3, 0.59, 0.11)) < 0.5 else canvas.INK


def _cell_font(ax: Axes, grid: Grid, characters: int) -> float:
    # The colour bar and the shifted rows of hexagons take some of the width.
    return 0.9 * canvas.fitting_font(canvas.cell_size(ax, grid.rows, grid.cols), characters)


def _chosen_features(units: np.ndarray, features: Sequence[int] | None) -> list[int]:
    if features is None:
        return sorted(np.argsort(-units.std(0), kind="stable")[:MAX_PLANES].tolist())
    chosen = [
        checks.check_integer("features", i, 0) for i in classes.as_labels("features", features)
    ]
    if not chosen or max(chosen) >= units.shape[1]:
        raise checks.make_argument_error("features", f"indices below {units.shape[1]}", chosen)
    return chosen


def _plane_axes(grid: Grid, count: int, title_inches: float) -> np.ndarray:
    ratio = proportions(grid)
    side = max(4.0 if ratio < FLAT else 2.0 if count <= 16 else 1.3, title_inches)
    width, height = side + 0.6, side * min(ratio, 2) + (0.8 if ratio < FLAT else 0.35)
    cols = count if count <= 4 and ratio >= FLAT else math.ceil(math.sqrt(count * height / width))
    cols = min(cols, count)
    rows = math.ceil(count / cols)
    figure = plt.figure(figsize=(cols * width, rows * height + 0.2), layout="compressed")
    # A colour bar under a plane needs room before the next title.
    cells = figure.add_gridspec(rows, cols, hspace=0.3 if ratio < FLAT else None)
    return np.array([figure.add_subplot(cells[i]) for i in range(count)])
