"""K-means, in passes over all the rows or online."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from rbf_torch import checks
from rbf_torch.cluster import codebook, online, seeding
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.device_update import update_on_device
from rbf_torch.cluster.lloyd import Stop, run_lloyd
from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.refinement import refine
from rbf_torch.cluster.rows import Rows
from rbf_torch.cluster.state import FIRST_CLUSTER, MEAN_WEIGHT, History
from rbf_torch.cluster.weights import WeightSummary
from rbf_torch.conversion import convert_to_rows, infer_placement
from rbf_torch.distributed import Group
from rbf_torch.ops.dispatch import can_check_values
from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.progress import track_progress
from rbf_torch.randomness import sample_permutation

# A move of this fraction of the extent of the rows is the rounding of the sums, even at tol=0.
MIN_RELATIVE_SHIFT = 2e-13
# With fewer, relocation might not get to mend rough seeds.
PASSES_TO_RELOCATE = 20
# An automatic online batch leaves this many steps in an epoch. More did not lower the inertia.
STEPS_PER_EPOCH = 24
BATCH_RANGE = (512, 4096)


class _KMeansBase(Clusterer):
    tol: float

    def __init__(self, n_clusters: int, init: Any, metric: str, tol: float, **common: Any) -> None:
        metric = checks.check_choice("metric", metric, ("euclidean", "cosine"))
        count = checks.check_integer("n_clusters", n_clusters)
        super().__init__(count, init, ("k-means++", "random"), metric, **common)
        self.tol = checks.check_number("tol", tol)

    def _partition(self, rows: Rows) -> Partition:
        return Partition(rows.on_sphere() if self.metric == "cosine" else rows, self.metric)

    def _named_start(self, rows: Rows, generator: Generator, rough: bool = False) -> Tensor:
        checks.check_row_count("n_clusters", self.n_clusters, rows.n_rows)
        if self.init == "random":
            return seeding.random_rows(rows.sample, self.n_clusters, generator)
        return seeding.kmeans_plus_plus(rows, self.n_clusters, generator, rough)

    def _least_shift(self, rows: Rows) -> npt.NDArray[np.float64]:
        rounding = (MIN_RELATIVE_SHIFT * rows.extents) ** 2
        return rounding.clip(min=self.tol * rows.variance().cpu().numpy() if self.tol else 0.0)

    def _projected(self, centers: Tensor) -> Tensor:
        return unit_rows(centers) if self.metric == "cosine" else centers


class KMeans(_KMeansBase):
    """Minimises `Σ weight · ‖x − c(x)‖²` over k centres, where `c(x)` is the nearest to `x`.

    Args:
        n_clusters: k.
        init: `"k-means++"`, `"random"` (rows of the data) or a tensor `(k, D)`.
        n_init: Restarts, which run as one batch. The best is kept.
        max_iter: The most passes over all the rows.
        tol: A fit ends when the centres' squared moves add up to less than `tol` times the mean
            variance of the features. `"auto"` also ends when a pass gains less than `tol` of
            the inertia.
        algorithm: `"lloyd"` is the textbook iteration. `"auto"` takes faster routes, and moves
            centres from where they are wasted to where the error is.
        batched: Whether data `(B, N, D)` is B independent problems.
        metric: `"euclidean"`, or `"cosine"` for spherical K-means with unit centres.
        seed: Seeds a private generator. `None` draws from torch's global one.

    Shape:
        `(*, D)` to labels `(*,)`. `centers` is `(k, D)`, or `(B, k, D)` if batched.
    """

    option_names = ("n_clusters", "n_init", "max_iter", "tol", "algorithm", "batched")

    def __init__(
        self,
        n_clusters: int,
        *,
        init: Any = "k-means++",
        n_init: int = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        algorithm: str = "auto",
        batched: bool = False,
        metric: str = "euclidean",
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.batched = bool(batched)
        super().__init__(n_clusters, init, metric, tol, seed=seed, device=device, dtype=dtype)
        self.n_init = checks.check_integer("n_init", n_init)
        self.max_iter = checks.check_integer("max_iter", max_iter)
        self.algorithm = checks.check_choice("algorithm", algorithm, ("auto", "lloyd"))
        if self.n_init > 1 and isinstance(self.init, Tensor):
            raise checks.make_argument_error(
                "n_init", "1 with a given start", n_init, "Drop n_init or init"
            )

    def _fit(self, partition: Partition, generator: Generator) -> tuple[Tensor, int]:
        rows = partition.rows
        checks.check_row_count("n_clusters", self.n_clusters, rows.n_rows)
        stop = Stop(self._least_shift(rows).repeat(self.n_init), self.tol)
        if self.n_init > 1:
            partition = Partition(rows.mapped(lambda p: p.repeated(self.n_init)), self.metric)
        rough = self.algorithm == "auto" and self.max_iter >= PASSES_TO_RELOCATE
        start = self._projected(self._start(partition.rows, generator, rough=rough))
        if self.algorithm == "lloyd":
            step, passes = run_lloyd(partition, start, self.max_iter, stop, momentum=0.0)
            centers = step.centers
        else:
            centers, passes = refine(partition, start, self.max_iter, stop, generator)
        if self.n_init > 1:
            best = (
                partition.score(centers, False)[2].view(-1, self.n_init).argmin(1).to(rows.device)
            )
            centers = centers[best + self.n_init * torch.arange(len(best), device=rows.device)]
        return centers, passes

    def _step(
        self,
        partition: Partition,
        centers: Tensor,
        mass: Tensor,
        step_index: int,
        generator: Generator,
    ) -> tuple[Tensor, Tensor]:
        rule = online.MeanRule(mass, None, self.metric)
        return rule.batch(partition, self._projected(centers)), rule.mass

    def _review(self, mass: npt.NDArray[np.float64], inertia: npt.NDArray[np.float64]) -> None:
        cluster_counts = np.count_nonzero(mass, axis=1)
        if (used := int(cluster_counts.min())) < self.n_clusters:
            exact = inertia[cluster_counts.argmin()] <= 1e-20 * mass.sum()
            cause = f"the data has only {used} distinct rows" if exact else f"only {used} got rows"
            message = f"n_clusters is {self.n_clusters}, but {cause}. Lower n_clusters."
            warnings.warn(message, RuntimeWarning, stacklevel=5)


class OnlineKMeans(_KMeansBase):
    """K-means by the rule `c ← c + η(x − c)` for each row's nearest centre, or mini-batches of it.

    With `decay` it is a codebook: each `partial_fit` updates exponential moving averages of every
    centre's sum and count. On a GPU, `partial_fit` of a tensor does not wait for the device, so it
    skips rows with NaN or infinity instead of refusing them.

    Args:
        n_clusters: k.
        init: `"k-means++"`, `"random"` (rows of the data) or a tensor `(k, D)`, which serves as
            the centres until the first update.
        lr: η. `None` is 1 / count, which keeps each centre at the mean of all that it has won.
        decay: The factor, below 1, by which earlier rows count less after each call of
            `partial_fit` or epoch of `fit`. `None` forgets nothing.
        min_cluster_weight: A centre that has won fewer rows than this moves onto a random row of
            the batch. With `decay`, that count is the moving average over the calls.
        epochs: The most passes over the rows.
        batch_size: Rows in a step; 1 is the one-row rule, and `None` grows with the data. A step
            adds up its rows' moves, but never goes past their mean. With `decay` and `None`,
            `partial_fit` takes one step.
        shuffle: Whether each pass takes the rows in a new order.
        tol: A fit ends when a pass moves the centres by less than this, as in `KMeans`.
        metric: `"euclidean"` or `"cosine"`.
        seed: Seeds a private generator. `None` draws the start from torch's global one.

    Shape:
        `(*, D)` to labels `(*,)`. `centers` is `(k, D)`.
    """

    option_names = (
        *("n_clusters", "lr", "decay", "min_cluster_weight"),
        *("epochs", "batch_size", "shuffle", "tol"),
    )
    # Modules that were pickled before format 3 lack these attributes.
    decay: float | None = None
    min_cluster_weight = 0.0
    # Whether any weight may be `UNSEEDED`. If not, an update can skip reseeding without a read.
    _may_be_unseeded = False

    def __init__(
        self,
        n_clusters: int,
        *,
        init: Any = "k-means++",
        lr: float | None = None,
        decay: float | None = None,
        min_cluster_weight: float = 0.0,
        epochs: int = 20,
        batch_size: int | None = None,
        shuffle: bool = True,
        tol: float = 1e-5,
        metric: str = "euclidean",
        seed: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_clusters, init, metric, tol, seed=seed, device=device, dtype=dtype)
        self.lr = None if lr is None else checks.check_number("lr", lr, positive=True, maximum=1.0)
        self.decay = codebook.check_decay(decay, self.lr)
        self.min_cluster_weight = checks.check_number("min_cluster_weight", min_cluster_weight)
        self.epochs = checks.check_integer("epochs", epochs)
        self.batch_size = (
            None if batch_size is None else checks.check_integer("batch_size", batch_size)
        )
        self.shuffle = bool(shuffle)
        if isinstance(self.init, Tensor):
            is_tensor = isinstance(init, Tensor) and init.is_floating_point()
            dtype = dtype or (init.dtype if is_tensor else torch.get_default_dtype())
            start = self._projected(self.init.double())[None]
            statistics = start.new_zeros(1, FIRST_CLUSTER + self.n_clusters)
            statistics[:, MEAN_WEIGHT] = 1
            device = (init if is_tensor else start).device if device is None else device
            self._store_state(start.to(dtype).to(device), start, statistics, None)
            self._holds_only_init = True

    @classmethod
    def from_centers(cls, centers: Any, **options: Any) -> Self:
        """A clusterer on a copy of `centers`, `(k, D)`, with their dtype and device."""
        points = convert_to_rows("centers", centers)
        checks.check_centers(points)
        checks.check_finite("centers", points)
        return cls(len(points), init=points, **infer_placement(centers, points, options))

    @torch.no_grad()
    def partial_fit(self, data: Any, *, sample_weight: Any = None, group: Group = None) -> Self:
        """Takes one pass over a batch of rows, `(*, D)`. The first call also makes the start.

        With a process `group`, each rank passes its own rows and all get the same centres.
        """
        if torch.compiler.is_compiling():
            # An update replaces the buffers, which a compiled graph cannot do.
            update = torch.compiler.disable(self.partial_fit)
            return update(data, sample_weight=sample_weight, group=group)
        is_single_step = self.decay is not None and self.batch_size is None
        # Ranks, or rows of weight 0, make the number of steps depend on values.
        has_known_steps = is_single_step or (group is None and sample_weight is None)
        if isinstance(data, Tensor) and self._has_statistics() and has_known_steps:
            update_on_device(self, data, sample_weight, group)
            return self
        return super().partial_fit(data, sample_weight=sample_weight, group=group)

    def _fit(self, partition: Partition, generator: Generator) -> tuple[Tensor, int]:
        rows = partition.rows
        checks.check_row_count("n_clusters", self.n_clusters, rows.n_rows)
        least_shift = self._least_shift(rows)
        centers = cast_to_float64(self._projected(self._start(rows, generator)))
        mass, order = centers.new_zeros(centers.shape[:2]), partial(sample_permutation, generator)
        for index in track_progress(range(self.epochs), "Online K-means"):
            before, (centers, mass) = centers, self._run_pass(rows, centers, mass, index, order)
            if float((centers - before).square().sum()) <= least_shift[0]:
                break
        return centers, index + 1

    def _prepare_step_state(
        self, rows: Rows, history: History, weights: WeightSummary, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        if not self._is_start_incomplete(rows):
            return super()._prepare_step_state(rows, history, weights, generator)
        x, self._may_be_unseeded = cast_to_float64(rows.sample.x), True
        mass, row_count = rows.sample.weighted(x.new_ones(x.shape[:2])), x.shape[1]
        index = torch.arange(self.n_clusters, device=x.device) % row_count
        return x[:, index], F.pad(mass, (0, self.n_clusters - row_count), value=codebook.UNSEEDED)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._may_be_unseeded = self.statistics.is_meta or bool((self.statistics < 0).any())

    def _is_start_incomplete(self, rows: Rows) -> bool:
        return not self.is_fitted and isinstance(self.init, str) and rows.n_rows < self.n_clusters

    def _step(
        self,
        partition: Partition,
        centers: Tensor,
        mass: Tensor,
        step_index: int,
        generator: Generator,
    ) -> tuple[Tensor, Tensor]:
        if self._is_start_incomplete(partition.rows):
            # Every row is a centre, so there is nothing to move or to reseed from.
            return centers, mass
        return self._run_pass(partition.rows, self._projected(centers), mass, step_index)

    def _run_pass(
        self,
        rows: Rows,
        centers: Tensor,
        mass: Tensor,
        pass_index: int | Tensor,
        order: online.Order = None,
        group: Group = None,
    ) -> tuple[Tensor, Tensor]:
        """Return `centers` and `mass` after an epoch in `order`, or else after a `partial_fit`."""
        low, high = BATCH_RANGE
        size = self.batch_size or min(max(rows.n_rows // STEPS_PER_EPOCH, low), high)
        if order is None and self.decay is not None and self.batch_size is None:
            size = max(size, rows.n_rows)
        key = codebook.make_key(self.seed, pass_index)
        order = order or partial(codebook.hash_permutation, key)
        factor, divisor = codebook.compute_decay_factors(self.decay, pass_index)
        rule = online.MeanRule(mass.clamp(min=0) * factor, self.lr, self.metric, group)
        centers = online.epoch(rows, centers, rule, size, order if self.shuffle else None)
        if not (self.min_cluster_weight or self._may_be_unseeded):
            return centers, rule.mass / divisor
        mass = torch.where((mass < 0) & (rule.mass == 0), mass, rule.mass / divisor)
        if can_check_values(mass.device) and not (mass < self.min_cluster_weight).any():
            return centers, mass
        points = rows.sample
        if self.metric == "cosine":
            # A row of zeros has no direction.
            points = points._replace(weight=points.weighted(cast_to_float64(points.x.any(2))))
        return codebook.reseed_unused_centers(
            centers, mass, points, self.min_cluster_weight, key + 0.5, group
        )
