"""Kohonen's self-organising map."""

from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from rbf_torch import checks
from rbf_torch.cluster import kohonen, online, seeding
from rbf_torch.cluster.grid import NEIGHBORHOODS, Grid
from rbf_torch.cluster.maps import MapReadings
from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.rows import Rows
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.ops.neighbors.cluster_sums import take
from rbf_torch.ops.neighbors.metrics import METRICS
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.progress import track_progress
from rbf_torch.randomness import sample_indices, sample_permutation, sample_uniform

# The default σ starts at a share of the longer side. It ends at a share of the mean side, within
# limits: a large map has few rows a unit, and folds unless it stays smoother.
FIRST_SIGMA_SHARE = 0.25
LAST_SIGMA_SHARE = 1 / 30
LAST_SIGMA_RANGE = (0.6, 1.6)
# A bubble has to reach the nearest units to the end. But one that covered the whole map would move
# every unit to the same mean, for good.
BUBBLE_WIDENING = 2.4
BUBBLE_SHARE = 0.72
# Winners are sought this share of the last move ahead, which lowers the quantisation error after
# ten epochs by 1 to 2%.
MOMENTUM = 0.5
# An early epoch averages over about 2πσ² units. With this many rows for each σ² units, its means
# are much steadier than the change that the next, narrower epoch makes.
ROWS_PER_PATCH = 48
MIN_SAMPLED_ROWS = 4096
# An automatic online batch leaves at least this many steps in an epoch.
STEPS_PER_EPOCH = 64
MAX_BATCH_ROWS = 1024
# While σ still shrinks, `partial_fit` lets earlier batches count this much less at each call.
MEMORY = 0.5


class SOM(MapReadings):
    """A grid of units whose vectors follow the data, with neighbours on the grid kept close.

    Args:
        shape: `(rows, cols)`, or the length of a chain.
        topology: `"rectangular"` or `"hexagonal"`.
        periodic: Whether opposite edges meet, which makes a ring or a torus.
        neighborhood: `"gaussian"`, `"bubble"`, `"triangle"` or, online only, `"mexican_hat"`.
        algorithm: `"batch"` moves every unit to a weighted mean once an epoch. `"online"` is
            `w ← w + η·h·(x − w)`, a row or a mini-batch at a time.
        epochs: Passes over the rows; for `partial_fit`, the calls that the schedules last.
        sigma: The neighbourhood's `(start, end)` width in grid units, or a constant one.
        lr: η as `(start, end)` or a constant; online only.
        decay: How both fall: `"geometric"`, `"linear"` or `"inverse"`.
        batch_size: Rows in an online step; 1 is the one-row rule, and `None` grows with the data.
        shuffle: Whether each online epoch takes the rows in a new order.
        init: `"pca"`, `"sample"` (rows), `"random"` (small weights) or a tensor `(units, D)`.
        metric: `"euclidean"`, `"cosine"` or `"manhattan"`; it decides the winner.
        allow_nan: Whether NaN cells are missing values, which distances and means leave out.
        shortcuts: Whether batch training may use momentum, and a sample of the rows while σ is
            wide. It never does from a given start.
        seed: Seeds a private generator. `None` draws from torch's global one.

    Shape:
        `(*, D)` to winners `(*,)`. `centers` is `(rows · cols, D)`, row by row.
    """

    option_names = (
        *("shape", "topology", "periodic", "neighborhood", "algorithm", "epochs", "sigma", "lr"),
        *("decay", "batch_size", "shuffle", "allow_nan", "shortcuts"),
    )

    def __init__(
        self,
        shape: Any,
        *,
        topology: str = "rectangular",
        periodic: bool = False,
        neighborhood: str = "gaussian",
        algorithm: str = "batch",
        epochs: int = 20,
        sigma: Any = None,
        lr: Any = (0.5, 0.02),
        decay: str = "geometric",
        batch_size: int | None = None,
        shuffle: bool = True,
        init: Any = "pca",
        metric: str = "euclidean",
        allow_nan: bool = False,
        shortcuts: bool = True,
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        grid = Grid(shape, topology, periodic)
        if not isinstance(init, str) and (start := convert_to_tensor("init", init)).shape[:-1] == (
            grid.rows,
            grid.cols,
        ):
            init = start.flatten(0, 1)
        metric = checks.check_choice("metric", metric, METRICS)
        super().__init__(grid.size, init, ("pca", "sample", "random"), metric, seed, device, dtype)
        self.grid, self.shape = grid, grid.shape
        self.topology, self.periodic = grid.topology, grid.periodic
        self.neighborhood = checks.check_choice("neighborhood", neighborhood, NEIGHBORHOODS)
        self.algorithm = checks.check_choice("algorithm", algorithm, ("batch", "online"))
        if (self.neighborhood, self.algorithm) == ("mexican_hat", "batch"):
            remedy = (
                "A batch step divides by sums of h, which cancel to zero when h can be negative"
            )
            raise checks.make_argument_error(
                "algorithm", "'online' for 'mexican_hat'", "'batch'", remedy
            )
        self.epochs = checks.check_integer("epochs", epochs)
        self.sigma = _span("sigma", _default_sigma(grid, neighborhood) if sigma is None else sigma)
        self.lr = _span("lr", lr, most=1.0)
        self.decay = checks.check_choice("decay", decay, kohonen.DECAYS)
        self.batch_size = (
            None if batch_size is None else checks.check_integer("batch_size", batch_size)
        )
        self.shuffle, self.shortcuts = bool(shuffle), bool(shortcuts)
        self.allow_nan = self.masked = bool(allow_nan)

    def _get_grid(self) -> Grid:
        return self.grid

    def _named_start(self, rows: Rows, generator: Generator) -> Tensor:
        if self.init == "sample":
            return self._sample_start(rows, generator)
        x = kohonen.start_rows(rows)
        if self.init == "pca":
            return cast_like(kohonen.pca_start(x, self.grid), rows.origin)[None]
        return cast_like(kohonen.small_random_start(x, self.grid.size, generator), rows.origin)[
            None
        ]

    def _sample_start(self, rows: Rows, generator: Generator) -> Tensor:
        points, count = rows.sample, self.grid.size
        if rows.n_rows >= count:
            chosen = seeding.random_rows(points, count, generator)
        else:
            mass = points.weighted(rows.origin.new_ones(points.x.shape[:2]))
            chosen = take(
                points.x, sample_indices(mass, sample_uniform(generator, 1, count, like=mass))
            )
        return torch.where(chosen.isnan(), rows.origin, chosen)

    def _fit(self, partition: Partition, generator: Generator) -> tuple[Tensor, int]:
        centers = self._start(partition.rows, generator)
        if self.algorithm == "online":
            return self._online(partition, centers, range(self.epochs), generator), self.epochs
        # From a given start every epoch is the textbook step, whatever holds the rows.
        hurry = self.shortcuts and isinstance(self.init, str)
        ahead = centers
        for epoch in track_progress(range(self.epochs), "SOM"):
            sigma = self._at(self.sigma, epoch, self.epochs)
            may_thin = hurry and epoch < self.epochs - 1
            part = self._thinned(partition, sigma, generator) if may_thin else partition
            totals = part.assign(ahead, exact=centers.dtype == torch.float64)
            totals = kohonen.smoothed(totals, self.grid, self.neighborhood, sigma)
            before, centers = centers, part.means(totals, centers)
            ahead = torch.lerp(before, centers, 1 + MOMENTUM) if hurry and epoch else centers
        return centers, self.epochs

    def _step(
        self,
        partition: Partition,
        centers: Tensor,
        mass: Tensor,
        step_index: int,
        generator: Generator,
    ) -> tuple[Tensor, Tensor]:
        if self.algorithm == "online":
            epochs = range(step_index, step_index + 1)
            return self._online(partition, centers, epochs, generator), mass
        # The earlier batches enter as that many rows lying on each unit, without being smoothed.
        earlier = mass.unsqueeze(2) * (MEMORY if step_index < self.epochs else 1.0)
        totals = partition.assign(cast_like(centers, partition.rows.origin), exact=True)
        sigma = self._at(self.sigma, step_index, self.epochs)
        sums, fresh, inertia = kohonen.smoothed(totals, self.grid, self.neighborhood, sigma)
        sums = sums + earlier * (centers - partition.origin)
        centers = partition.means(type(totals)(sums, fresh + earlier, inertia), centers)
        return centers, (fresh + earlier).mean(2)

    def _online(
        self, partition: Partition, centers: Tensor, epochs: range, generator: Generator
    ) -> Tensor:
        rows = partition.rows
        total = self.epochs * rows.n_rows

        def schedule(seen: int) -> tuple[float, float]:
            return self._at(self.sigma, seen, total), self._at(self.lr, seen, total)

        centers = cast_to_float64(centers)
        earlier_centers = centers[0] if epochs.start else None
        rule = kohonen.OnlineRule(
            self.grid, self.neighborhood, schedule, partition, earlier_centers
        )
        size = self.batch_size or min(max(rows.n_rows // STEPS_PER_EPOCH, 1), MAX_BATCH_ROWS)
        order = partial(sample_permutation, generator) if self.shuffle else None
        for epoch in track_progress(epochs, "SOM"):
            rule.seen = epoch * rows.n_rows
            centers = online.epoch(rows, centers, rule, size, order)
        return centers

    def _thinned(self, partition: Partition, sigma: float, generator: Generator) -> Partition:
        rows = partition.rows
        stride = rows.n_rows // int(
            max(ROWS_PER_PATCH * self.grid.size / sigma**2, MIN_SAMPLED_ROWS)
        )
        if stride < 2 or not rows.is_whole or rows.sample.weight is not None:
            return partition
        points = kohonen.every_nth(rows.sample, stride, generator)
        return self._partition(rows.part(points, points.x.shape[1]))

    def _at(self, span: tuple[float, float], step: int, steps: int) -> float:
        return (
            span[1] if step >= steps - 1 else kohonen.DECAYS[self.decay](*span, step / (steps - 1))
        )


def _default_sigma(grid: Grid, neighborhood: str) -> tuple[float, float]:
    # A ring's far side is half as far away.
    start = FIRST_SIGMA_SHARE * max(grid.rows, grid.cols) / (2 if grid.periodic else 1)
    least, most = LAST_SIGMA_RANGE
    end = min(max(LAST_SIGMA_SHARE * grid.size**0.5, least), most)
    if neighborhood != "bubble":
        return max(start, 1.0), end
    widest = max(BUBBLE_SHARE * grid.diameter(), least)
    return min(BUBBLE_WIDENING * max(start, 1.0), widest), min(BUBBLE_WIDENING * end, widest)


def _span(argument: str, value: Any, most: float = float("inf")) -> tuple[float, float]:
    ends = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(ends) != 2:
        raise checks.make_argument_error(argument, "a number or (start, end)", repr(value))
    start, end = (checks.check_number(argument, part, positive=True, maximum=most) for part in ends)
    return start, end
