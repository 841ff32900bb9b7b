"""Kohonen's algorithm: starts, schedules, and the batch and online rules."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Generator, Tensor

from rbf_torch.cluster.grid import NEIGHBORHOODS, Grid
from rbf_torch.cluster.partition import Partition, Totals
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.ops.neighbors.cluster_sums import take
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.ops.subspace import principal_axes
from rbf_torch.randomness import sample_indices, sample_uniform

# Each gives the value at a share t of the way from start to end.
DECAYS: dict[str, Callable[[float, float, float], float]] = {
    "geometric": lambda start, end, t: start * (end / start) ** t,
    "linear": lambda start, end, t: start + (end - start) * t,
    "inverse": lambda start, end, t: start / (1 + (start / end - 1) * t),
}
# Rows that a start is computed from.
START_ROWS = 2048
# A start along the principal axes reaches this many standard deviations each way.
PCA_REACH = 1.5
# "Small" random weights, as a share of each feature's standard deviation.
SMALL = 0.1
MAX_KEPT_UNITS = 1024


def start_rows(rows: Rows) -> Tensor:
    """Float64 rows, `(n, D)`, spread evenly over the sample's weight, with missing cells filled."""
    x, weight = rows.sample
    if weight is not None or x.shape[1] > START_ROWS:
        mass = rows.origin.new_ones(x.shape[:2]) if weight is None else weight
        steps = torch.arange(START_ROWS, dtype=rows.dtype, device=x.device)
        x = take(x, sample_indices(mass, (steps[None] + 0.5) / START_ROWS))
    return filled(cast_to_float64(x[0]))


def filled(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.nanmean(-2, keepdim=True).nan_to_num(0.0), x)


def small_random_start(x: Tensor, count: int, generator: Generator) -> Tensor:
    """Small about the data's mean, not about zero, so that it does not depend on the origin."""
    noise = 2 * sample_uniform(generator, count, x.shape[1], like=x) - 1
    return x.mean(0) + SMALL * x.std(0, correction=0) * noise


def pca_start(x: Tensor, grid: Grid) -> Tensor:
    """A flat sheet on the two principal axes. A periodic side is an ellipse on two of them."""
    across, down = grid.positions(x.device).T
    sides = [
        (across, grid.cols, grid.cols),
        (down, grid.rows, float(down.max()) * grid.rows / max(grid.rows - 1, 1)),
    ]
    sides = [side for side in sorted(sides, key=lambda side: -side[1]) if side[1] > 1]
    if grid.periodic:
        angles = [position * (2 * math.pi / period) for position, _, period in sides]
        layout = [angle.cos() for angle in angles] + [angle.sin() for angle in angles]
    else:
        layout = [2 * position / position.max() - 1 for position, _, _ in sides]
    mean = x.mean(0)
    axes, variances = principal_axes(x - mean, len(layout))
    reaches = PCA_REACH * (axes * variances.sqrt()).T
    return sum(map(torch.outer, layout, reaches), mean.expand(grid.size, -1))


def smoothed(totals: Totals, grid: Grid, neighborhood: str, sigma: float) -> Totals:
    """K-means' sums and counts, spread over the grid."""
    both = grid.smooth(torch.cat([totals.sums[0], totals.mass[0]], 1), neighborhood, sigma)[None]
    depth = totals.sums.shape[2]
    return Totals(both[..., :depth], both[..., depth:], totals.inertia)


def every_nth(points: Points, stride: int, generator: Generator) -> Points:
    """One row at random from each run of `stride` rows."""
    starts = torch.arange(0, points.x.shape[1] - stride + 1, stride, device="cpu")
    offsets = torch.randint(stride, starts.shape, generator=generator, device="cpu")
    return points.rows((starts + offsets)[None].to(points.x.device))


class OnlineRule:
    """`w_j ← w_j + η · h(j, winner) · (x − w_j)`, with σ and η from `schedule(rows seen)`."""

    def __init__(
        self,
        grid: Grid,
        neighborhood: str,
        schedule: Callable[[int], tuple[float, float]],
        partition: Partition,
        earlier_centers: Tensor | None = None,
    ) -> None:
        self.grid, self.neighborhood, self.schedule = grid, neighborhood, schedule
        self.metric, self.masked = partition.metric, partition.masked
        self.seen = 0
        distances = grid.distances_from(partition.origin.device)
        # On a small map a step's time is the number of its calls, so each column is made once.
        kept = grid.size if grid.size <= MAX_KEPT_UNITS else 0
        self._distances = lru_cache(kept)(lambda unit: distances(unit).reshape(-1, 1))
        # A neighbourhood that repels would push a unit that never wins away without end.
        self._box: tuple[Tensor, Tensor] | None = None
        if neighborhood == "mexican_hat":
            x = filled(cast_to_float64(partition.rows.sample.x[0]))
            if earlier_centers is not None:
                # They represent the range of the earlier batches.
                x = torch.cat([x, earlier_centers])
            low, high = x.aminmax(dim=0)
            self._box = low, high

    def row(self, centers: Tensor, differences: Tensor, winner: int, weight: float) -> None:
        sigma, rate = self.schedule(self.seen)
        self.seen += 1
        pull = NEIGHBORHOODS[self.neighborhood](self._distances(winner), sigma)
        if rate * weight > 1:
            pull, rate, weight = pull.mul_(rate * weight).clamp_(-1, 1), 1.0, 1.0
        centers.addcmul_(pull, differences, value=rate * weight)
        if self._box is not None:
            centers.clamp_(*self._box)

    def batch(self, partition: Partition, centers: Tensor) -> Tensor:
        sigma, rate = self.schedule(self.seen)
        self.seen += partition.rows.n_rows
        totals = partition.assign(cast_like(centers, partition.rows.origin))
        sums, mass, _ = smoothed(totals, self.grid, self.neighborhood, sigma)
        # The sum of the rows' moves, cut short where it would carry a unit past their mean.
        move = (
            rate * (sums - mass * (centers - partition.origin)) / (rate * mass.abs()).clamp(min=1)
        )
        return centers + move if self._box is None else (centers + move).clamp_(*self._box)
