"""A map's units as squares or hexagons."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import Collection, LineCollection, PolyCollection
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import AffineDeltaTransform

from rbf_torch.cluster.grid import Grid
from rbf_torch.plots import canvas

SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
_CORNER_ANGLES = np.pi / 6 + np.arange(6) * np.pi / 3
HEXAGON = np.stack([np.cos(_CORNER_ANGLES), np.sin(_CORNER_ANGLES)], 1) / np.sqrt(3)
# Gaps would hide cells that are smaller than this many points.
SMALLEST_OUTLINED = 8
# More cells than this go into a vector file as pixels, to keep it small.
MAX_SHAPES = 5000
# A rectangular map that is thinner than this share of its length is stretched, to be seen.
THINNEST = 0.08
# A map thinner than this gets a longer figure and, if it lies flat, its colour bar below.
FLAT = 0.3


def proportions(grid: Grid) -> float:
    """The picture's height over its width."""
    width, height = np.ptp(_corners(grid), axis=0)
    ratio = float(height / width)
    return ratio if grid.is_hexagonal else min(max(ratio, THINNEST), 1 / THINNEST)


def map_axes(ax: Axes | None, grid: Grid, beside: float = 0.9) -> Axes:
    """`ax`, or new axes of the map's shape with `beside` inches of room for a key."""
    ratio = proportions(grid)
    longer = 7.0 if min(ratio, 1 / ratio) < FLAT else 4.8
    width, height = longer * min(1, 1 / ratio), longer * min(1, ratio)
    return canvas.axes(ax, width + beside + 0.6, max(height, 1.2) + 0.8)


def draw_cells(
    ax: Axes, grid: Grid, values: np.ndarray, segments: np.ndarray | None, **style: Any
) -> PolyCollection:
    """Colours each unit by `values`, `(units,)`; NaN leaves it pale. Row 0 is at the top."""
    places = grid.positions().numpy()
    is_outlined = canvas.cell_size(ax, grid.rows, grid.cols) >= SMALLEST_OUTLINED
    # One outline at many offsets, which draws far faster than a polygon for each unit.
    cells = PolyCollection(
        [_outline(grid)],
        offsets=places,
        offset_transform=ax.transData,
        transform=AffineDeltaTransform(ax.transData),  # type: ignore[arg-type]
        array=np.ma.masked_invalid(values),
        edgecolors="white" if is_outlined else "none",
        linewidths=0.3 if is_outlined else 0,
        antialiaseds=is_outlined,
        rasterized=grid.size > MAX_SHAPES,
        **style,
    )
    cells.set_cmap(cells.get_cmap().with_extremes(bad="#eeeeee"))
    ax.add_collection(cells, autolim=False)
    if segments is not None:
        _draw_borders(ax, grid, segments)
    (left, top), (right, bottom) = _corners(grid)
    ax.set(xlim=(left, right), ylim=(bottom, top), box_aspect=proportions(grid), frame_on=False)
    cols, rows = _ticks(grid.cols), _ticks(grid.rows)
    ax.set_xticks(cols, map(str, cols))
    ax.set_yticks(places[rows * grid.cols, 1], map(str, rows))
    ax.tick_params(length=0, labelsize=8)
    return cells


def _draw_borders(ax: Axes, grid: Grid, segments: np.ndarray) -> None:
    """Draw the edges between units whose `segments`, `(units,)`, differ."""
    pairs: Any = grid.edges().numpy()
    pairs = pairs[segments[pairs[:, 0]] != segments[pairs[:, 1]]]
    ends: Any = grid.positions().numpy()[pairs]
    # Units that meet across the seam of a torus share no edge in the picture.
    ends = ends[np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1) < 1.01]
    half_side = math.dist(*_outline(grid)[:2]) / 2
    halves = (ends[:, 1, ::-1] - ends[:, 0, ::-1]) * (-half_side, half_side)
    lines = np.stack([ends.mean(1) - halves, ends.mean(1) + halves], 1)
    width = float(np.clip(canvas.cell_size(ax, grid.rows, grid.cols) / 10, 0.6, 2))
    # The light line shows on dark cells, and the dark one on light cells.
    for color, factor in (("white", 2), (canvas.INK, 1)):
        style: dict[str, Any] = {"colors": color, "linewidths": factor * width, "capstyle": "round"}
        ax.add_collection(LineCollection(lines.tolist(), **style), autolim=False)


def spread_over_cells(grid: Grid, units: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a point, `(N, 2)`, in the cell of each of `units`, and the points' least spacing.

    The points of a cell follow a sunflower spiral, so that their area shows their number.
    """
    order, counts = units.argsort(kind="stable"), np.bincount(units, minlength=1)
    starts: np.ndarray = counts.cumsum() - counts
    ranks = np.empty(len(units))
    ranks[order] = np.arange(len(units)) - starts[units[order]]
    step = 0.42 / math.sqrt(max(int(counts.max()), 1))
    # A single point lies at the centre of its cell.
    squares = np.where(counts[units] > 1, ranks + 0.5, 0.0)
    radii, angles = np.sqrt(squares) * step, ranks * (math.tau * canvas.GOLDEN_TURN)
    offsets = np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]
    return grid.positions().numpy()[units] + offsets, 1.5 * step


def add_scale(ax: Axes, cells: Collection, label: str = "", **options: Any) -> None:
    """A colour bar beside the map, or under a flat one."""
    ratio = ax.get_box_aspect() or 1
    # The bar's width and gap are shares of the map's side, so a thin map needs larger ones.
    if ratio < FLAT:
        options |= {"location": "bottom", "shrink": 0.6, "aspect": 35, "fraction": 0.5}
    elif ratio > 1 / FLAT:
        options |= {"shrink": 0.6, "fraction": 0.4, "pad": 0.25}
    else:
        options |= {"pad": 0.03}
    bar = ax.figure.colorbar(cells, ax=ax, **options)
    bar.set_label(label, **canvas.LITERAL)
    bar.ax.tick_params(labelsize=8)
    bar.ax.spines[:].set_visible(False)


def _outline(grid: Grid) -> np.ndarray:
    return HEXAGON if grid.is_hexagonal else SQUARE


def _corners(grid: Grid) -> np.ndarray:
    reach = _outline(grid).max(0)
    return np.stack([-reach, grid.positions().numpy().max(0) + reach])


def _ticks(count: int) -> np.ndarray:
    if count == 1:
        return np.arange(0)
    ticks = np.asarray(MaxNLocator(6, integer=True, steps=[1, 2, 5]).tick_values(0, count - 1))
    return ticks[(ticks >= 0) & (ticks < count)].astype(int)
