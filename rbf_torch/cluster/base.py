"""What K-means, online K-means and the SOM have in common as modules."""

from typing import Any, ClassVar, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Generator, Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Source, move_to_device
from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.rows import Rows, gather_rows
from rbf_torch.cluster.state import ClustererState, History, make_statistics
from rbf_torch.cluster.weights import WeightSummary
from rbf_torch.conversion import convert_to_rows, convert_to_tensor
from rbf_torch.distributed import Group
from rbf_torch.ops.neighbors.metrics import nearest, nearest_without_sync
from rbf_torch.ops.precision import cast_to_float64, get_compute_dtype, without_autocast
from rbf_torch.randomness import check_seed, make_generator

# Of a stream, or of several ranks, this many rows a centre are kept for the start.
SAMPLE_PER_CENTER = 64
MIN_SAMPLE = 2**14


class Clusterer(ClustererState):
    """Centres that are fitted to data, and the search for a row's nearest one.

    Attributes:
        centers: `(k, D)`; empty until fitted.
        labels: The nearest centre of each row of the last fit. `None` after a loader or a reload.
    """

    option_names: ClassVar[tuple[str, ...]]
    masked = False

    def __init__(
        self,
        n_clusters: int,
        init: Any,
        named_inits: tuple[str, ...],
        metric: str,
        seed: int | None,
        device: Any,
        dtype: Any,
    ) -> None:
        super().__init__(device, dtype)
        self.n_clusters, self.metric, self.seed = n_clusters, metric, check_seed(seed)
        self.init = (
            checks.check_choice("init", init, named_inits)
            if isinstance(init, str)
            else self._checked_start(init)
        )
        self.labels = None

    def fit(self, data: Any, *, sample_weight: Any = None, group: Group = None) -> Self:
        """Fits from a fresh start to `data`: rows `(*, D)`, or a loader of them.

        With a process `group`, each rank passes its own rows and all get the same centres.
        """
        return self._fitted(data, sample_weight, group, resume=False)

    def partial_fit(self, data: Any, *, sample_weight: Any = None, group: Group = None) -> Self:
        """Takes one step on a batch of rows, `(*, D)`. The first call also makes the start."""
        return self._fitted(data, sample_weight, group, resume=True)

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """The nearest centre of each row: `(*, D)` to `(*,)`, or a loader's rows to `(N,)`."""
        return self._compute_labels(self._source_like_centers(x), self._problem_centers())

    @torch.no_grad()
    def inertia_of(self, data: Any, *, sample_weight: Any = None, group: Group = None) -> Any:
        """What `inertia` would be for other rows, `(*, D)`, at the present centres."""
        group = distributed.bind_device(group, self.centers.device)
        source = distributed.run_on_all_ranks(
            group, lambda: self._source_like_centers(data, sample_weight)
        )
        rows, _, weights = gather_rows(
            source, self._select_placement, 1, make_generator(0), group, self.batched
        )
        with without_autocast(rows.device):
            inertia = self._partition(rows).score(self._problem_centers().to(rows.dtype), False)[2]
        if self.batched:
            return inertia * torch.from_numpy(weights.mean).to(inertia.device)
        return float(inertia) * float(weights.mean[0])

    def forward(self, x: Tensor) -> Tensor:
        """`predict`, `(*, D)` to `(*,)`, without its check of values: a row with NaN gets −1."""
        self._require_fit()
        checks.check_feature_count("x", x, self.centers.shape[-1])
        rows = self._as_problems(x.detach())
        return nearest_without_sync(rows, self._problem_centers(), self.metric, self.masked).view(
            x.shape[:-1]
        )

    def options(self) -> dict[str, Any]:
        """The constructor's arguments as plain values and tensors."""
        return {
            name: getattr(self, name) for name in (*self.option_names, "init", "metric", "seed")
        }

    def extra_repr(self) -> str:
        shown = (item for item in self.options().items() if not isinstance(item[1], Tensor))
        return ", ".join(f"{name}={value!r}" for name, value in shown)

    def _fit(self, partition: Partition, generator: Generator) -> tuple[Tensor, int]:
        """Centres `(B, k, D)` and the number of passes."""
        raise NotImplementedError

    def _step(
        self,
        partition: Partition,
        centers: Tensor,
        mass: Tensor,
        step_index: int,
        generator: Generator,
    ) -> tuple[Tensor, Tensor]:
        """Update float64 `centers`, `(B, k, D)`, and their `mass`, `(B, k)`, from one batch."""
        raise NotImplementedError

    def _named_start(self, rows: Rows, generator: Generator) -> Tensor:
        raise NotImplementedError

    def _partition(self, rows: Rows) -> Partition:
        return Partition(rows, self.metric, self.masked)

    def _review(self, mass: npt.NDArray[np.float64], inertia: npt.NDArray[np.float64]) -> None:
        """Warns of anything in a finished fit that the user should know."""

    @torch.no_grad()
    def _fitted(self, data: Any, weight: Any, group: Group, resume: bool) -> Self:
        history = self._read_history() if resume else History()
        step_index = history.iteration_count
        generator = make_generator(None if self.seed is None else self.seed + step_index)
        if group is not None:
            like = data if isinstance(data, Tensor) else self.centers
            group = distributed.bind_device(group, self._get_device_and_dtype(like)[0])
        source = distributed.run_on_all_ranks(group, lambda: self._source(data, weight, resume))
        if resume and self.is_fitted and group is None and _has_only_zero_weights(source):
            self.labels = self._compute_labels(source, self._problem_centers())
            return self
        size = max(SAMPLE_PER_CENTER * self.n_clusters, MIN_SAMPLE)
        rows, dtype, weights = gather_rows(
            source, self._select_placement, size, generator, group, self.batched, history.weights
        )
        # Inference mode takes a quarter off the cost of a small operation.
        with without_autocast(rows.device), torch.inference_mode():
            partition, mass = self._partition(rows), None
            if resume:
                running, mass = self._prepare_step_state(
                    partition.rows, history, weights, generator
                )
                running, mass = self._step(partition, running, mass, step_index, generator)
                passes = step_index + 1
            else:
                running, passes = self._fit(partition, generator)
            centers = running.to(dtype).to(rows.device)
            labels, batch_mass, inertia = self._score_centers(partition, source, centers)
            # All the results reach the host in one transfer.
            checksum = cast_to_float64(centers).sum((1, 2))
            columns = inertia[:, None], checksum[:, None], batch_mass if mass is None else mass
            results = torch.cat(columns, 1).cpu().numpy()
        check_no_overflow(results, dtype)
        normalized_inertia, cluster_weights = results[:, 0], results[:, 2:]
        if not resume:
            self._review(cluster_weights, normalized_inertia)
        statistics = make_statistics(normalized_inertia, cluster_weights, History(passes, weights))
        self._store_state(centers, running, statistics, labels)
        return self

    def _prepare_step_state(
        self, rows: Rows, history: History, weights: WeightSummary, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the float64 centres `(B, k, D)` and the mass `(B, k)` that a step starts from."""
        if self.is_fitted:
            return self._get_running_state(history, weights, rows.device)
        start = cast_to_float64(self._start(rows, generator))
        return start, start.new_zeros(start.shape[:2])

    def _score_centers(
        self, partition: Partition, source: Source, centers: Tensor
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """`Partition.score`, with labels for the rows of weight 0 too, and none for a loader."""
        batch = source.full_batch
        has_all_rows = batch is not None and batch.count_weighted_rows() == len(batch.x)
        labels, mass, inertia = partition.score(centers.to(partition.rows.dtype), has_all_rows)
        if labels is not None:
            labels = labels.reshape(source.leading_shape)
        elif batch is not None:
            labels = self._compute_labels(source, centers)
        return labels, mass, inertia

    def _select_placement(self, data: Tensor) -> tuple[torch.device, torch.dtype]:
        """Return the device and the dtype of the centres for a fit to `data`."""
        device, dtype = self._get_device_and_dtype(data)
        # Autocast lowers the precision of activations, not that of a module's own tensors.
        is_inferred = not (self._dtype_is_set or self._is_placed())
        if is_inferred and torch.is_autocast_enabled(data.device.type):
            dtype = get_compute_dtype(dtype)
        return device, dtype if dtype.is_floating_point else torch.float32

    def _compute_labels(self, source: Source, centers: Tensor) -> Tensor:
        """Return the index of each row's nearest of `centers`, `(B, k, D)`."""
        if self.batched:
            assert source.full_batch is not None
            rows = source.full_batch.x.unflatten(0, source.leading_shape)
            return self._nearest(rows, centers=centers)[0].view(source.leading_shape)
        chunks = [self._nearest(chunk.x[None], centers=centers)[0, 0] for chunk in source]
        labels = torch.cat([centers.new_empty(0, dtype=torch.long), *chunks])
        return labels if source.full_batch is None else labels.view(source.leading_shape)

    def _source(self, data: Any, weight: Any, resume: bool) -> Source:
        known = self.centers if resume and self.is_fitted else self.init
        n_features = known.shape[-1] if isinstance(known, Tensor) else None
        source = as_source(data, weight, n_features, self.masked)
        if self.batched and len(source.leading_shape) != 2:
            received = (
                "a loader"
                if source.full_batch is None
                else f"{len(source.leading_shape) + 1} dimensions"
            )
            raise checks.make_argument_error(
                "data", "one tensor (problems, rows, features), as batched=True", received
            )
        if self.batched and resume and self.is_fitted:
            assert source.full_batch is not None
            self._as_problems(source.full_batch.x.unflatten(0, source.leading_shape))
        return source

    def _source_like_centers(self, x: Any, weight: Any = None) -> Source:
        self._require_fit()
        return self._source(x, weight, resume=True)

    def _start(self, rows: Rows, generator: Generator, **options: Any) -> Tensor:
        """`(B, k, D)`, the same on every rank."""
        if isinstance(self.init, Tensor):
            start = move_to_device(self.init.to(rows.dtype), rows.device)
            if start.ndim == 3 and len(start) != len(rows.origin):
                raise checks.make_argument_error(
                    "init", f"starts for {len(rows.origin)} problems", len(start)
                )
            return start.expand(len(rows.origin), -1, -1).clone()
        return distributed.broadcast_result(
            rows.group,
            lambda: self._named_start(rows, generator, **options).to(rows.dtype),
            rows.device,
        )

    def _checked_start(self, init: Any) -> Tensor:
        start = convert_to_rows("init", convert_to_tensor("init", init)).cpu()
        if (
            start.ndim != 2 + (self.batched and start.ndim == 3)
            or start.shape[-2] != self.n_clusters
        ):
            raise checks.make_argument_error(
                "init", f"shape ({self.n_clusters}, features)", tuple(start.shape)
            )
        checks.check_finite("init", start)
        return start.clone()

    def _nearest(self, x: Tensor, count: int = 1, centers: Tensor | None = None) -> Tensor:
        centers = self._problem_centers() if centers is None else centers
        with without_autocast(centers.device):
            rows = move_to_device(x, centers.device)
            return nearest(rows, centers, count, self.metric, self.masked)

    def _problem_centers(self) -> Tensor:
        return self.centers if self.batched else self.centers[None]

    def _as_problems(self, x: Tensor) -> Tensor:
        if not self.batched:
            return x.reshape(1, -1, x.shape[-1])
        if x.ndim != 3 or len(x) != len(self.centers):
            expected = f"shape ({len(self.centers)}, rows, {self.centers.shape[-1]})"
            raise checks.make_argument_error("x", expected, tuple(x.shape))
        return x


def check_no_overflow(results: npt.NDArray[np.float64], dtype: torch.dtype) -> None:
    if not np.isfinite(results).all():
        remedy = "Scale the data down, or use a wider dtype"
        raise checks.make_argument_error(
            "data", f"values whose squares fit in {dtype}", "an overflow", remedy
        )


def _has_only_zero_weights(source: Source) -> bool:
    batch = source.full_batch
    return batch is not None and len(batch.x) > 0 and batch.count_weighted_rows() == 0


def as_source(data: Any, weight: Any, n_features: int | None, allow_nan: bool) -> Source:
    if isinstance(data, Source):
        return data
    return Source(data, None, weight, n_features=n_features, allow_nan=allow_nan)
