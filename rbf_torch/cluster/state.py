"""The buffers of a clusterer: how a fit stores them, and how they are resumed and loaded."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.cluster.grid import Grid
from rbf_torch.cluster.weights import WeightSummary
from rbf_torch.lazy_buffers import LazyBuffers
from rbf_torch.ops.precision import cast_to_float64, get_float64_device

# The columns of `statistics`. The weight of each cluster follows, in units of the mean weight.
INERTIA, ITERATION_COUNT, ROW_COUNT, MEAN_WEIGHT, FIRST_CLUSTER = range(5)
# State dicts hold an index into this tuple, so its order is fixed.
STORED_METRICS = ("euclidean", "cosine", "manhattan")
EXTRA_STATE_KEY = "_extra_state"
# These buffers follow the module's device, and ignore every cast.
FLOAT64_BUFFER_NAMES = ("running_centers", "statistics")


class History(NamedTuple):
    """What `partial_fit` needs on the host about the earlier calls."""

    iteration_count: int = 0
    weights: WeightSummary | None = None


class ClustererState(LazyBuffers):
    """`centers`, and the float64 running state behind them.

    An update can be smaller than the resolution of `centers`, so it accumulates in
    `running_centers`. `reference_centers` is a copy of `centers` that casts, loads and weight
    averaging change identically: where the two differ, the user has written to `centers`.
    """

    lazy_buffer_names = ("centers", "reference_centers", *FLOAT64_BUFFER_NAMES)
    centers: Tensor
    reference_centers: Tensor
    running_centers: Tensor
    statistics: Tensor  # (B, FIRST_CLUSTER + k)
    labels: Tensor | None
    n_clusters: int
    metric: str
    batched = False
    # Whether the buffers hold only the constructor's `init`, so that data may still place them.
    _holds_only_init = False

    @property
    def is_fitted(self) -> bool:
        """Whether it has centres, from a fit, an assignment or a state dict."""
        return self.centers.numel() > 0

    @property
    def inertia(self) -> Any:
        """Σ weight · distance² to the nearest centre (plain distance if cosine or Manhattan)."""
        self._require_fit()
        if not self.n_iter:
            raise checks.NotFittedError.of(self, "Use inertia_of(data) for assigned centers")
        inertia = self.statistics[:, INERTIA]
        return inertia.to("cpu", copy=True) if self.batched else float(inertia)

    @property
    def n_iter(self) -> int:
        """Passes over all the rows. `partial_fit` adds one."""
        return self._read_history().iteration_count

    def get_extra_state(self) -> Tensor:
        """Return the options that give `centers` their meaning, for `load_state_dict` to compare.

        They are not a buffer, because weight averaging does arithmetic on buffers.
        """
        return torch.tensor(self._encode_geometry(), device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """Do nothing: the options are compared before any buffer is loaded."""

    def _get_grid(self) -> Grid | None:
        return None

    def _is_placed(self) -> bool:
        return super()._is_placed() and not self._holds_only_init

    def _require_fit(self) -> None:
        if not self.is_fitted:
            raise checks.NotFittedError.of(self)

    def _has_statistics(self) -> bool:
        """False if `centers` was assigned before any fit, or with another shape since."""
        return self.is_fitted and self.running_centers.shape == self.centers.shape

    def _read_history(self) -> History:
        if not self._has_statistics():
            return History()
        columns = self.statistics.cpu().double().numpy().T
        weights = WeightSummary(columns[ROW_COUNT], columns[MEAN_WEIGHT])
        return History(round(columns[ITERATION_COUNT, 0]), weights)

    def _get_cluster_weights(self) -> Tensor:
        """Return the training rows at each centre, `(k,)`, on the CPU; ones if that is unknown."""
        if self._has_statistics() and (weights := self.statistics[0, FIRST_CLUSTER:].cpu()).any():
            return weights
        return torch.ones(self.n_clusters, dtype=torch.float64, device="cpu")

    def _get_running_centers(self) -> Tensor:
        """Return a float64 copy of the centres, `(B, k, D)`, with the digits that they lack."""
        if not self._has_valid_shape(self.centers):
            expected = f"shape ({'problems, ' * self.batched}{self.n_clusters}, features)"
            raise checks.make_argument_error(
                "centers", expected, tuple(self.centers.shape), "Assign them in that shape"
            )
        centers = cast_to_float64(self.centers.detach())
        shape, device = (-1, *centers.shape[-2:]), centers.device
        if not self._has_statistics():
            return centers.reshape(shape).clone()
        is_unchanged = self.centers == self.reference_centers.to(self.centers.device)
        centers = torch.where(is_unchanged.to(device), self.running_centers.to(device), centers)
        return centers.reshape(shape)

    def _get_running_state(
        self, history: History, weights: WeightSummary, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return float64 centres `(B, k, D)`, and their weights `(B, k)` over `weights.mean`."""
        device = get_float64_device(device)
        centers = self._get_running_centers().to(device)
        if history.weights is None:
            return centers, centers.new_zeros(centers.shape[:2])
        cluster_weights = self.statistics[:, FIRST_CLUSTER:].to(device, torch.float64, copy=True)
        if ((ratio := history.weights.mean / weights.mean) != 1).any():
            cluster_weights *= torch.from_numpy(ratio[:, None]).to(device)
        return centers, cluster_weights

    def _store_state(
        self, centers: Tensor, running_centers: Tensor, statistics: Tensor, labels: Tensor | None
    ) -> None:
        """Replace the state by copies. Both sets of centres are `(B, k, D)`."""
        shape = centers.shape if self.batched else centers.shape[1:]
        device = get_float64_device(centers.device)
        # Tensors made in inference mode could not be trained through, or loaded into, later.
        with torch.inference_mode(False):
            centers = centers.reshape(shape).clone(memory_format=torch.contiguous_format)
            running_centers = running_centers.reshape(shape).to(device)
            buffers = {
                "centers": centers,
                "reference_centers": centers.clone(),
                "running_centers": running_centers.to(
                    torch.float64, copy=True, memory_format=torch.contiguous_format
                ),
                "statistics": statistics.to(device, copy=True),
            }
            labels = None if labels is None else labels.clone()
        self._buffers.update(buffers)
        self.labels, self._holds_only_init = labels, False

    def _has_valid_shape(self, centers: Tensor) -> bool:
        return centers.ndim == 2 + self.batched and centers.shape[-2] == self.n_clusters

    def _encode_geometry(self) -> list[int]:
        metric, grid = STORED_METRICS.index(self.metric), self._get_grid()
        if grid is None:
            return [metric, 0, 0, 0, 0]
        # A single row is the same chain in either topology.
        is_hexagonal = grid.is_hexagonal and grid.rows > 1
        return [metric, grid.rows, grid.cols, int(is_hexagonal), int(grid.periodic)]

    def _allocate_buffer(
        self, name: str, shape: tuple[int, ...], device: Any, dtype: torch.dtype | None
    ) -> Tensor:
        if name in FLOAT64_BUFFER_NAMES:
            device = None if device is None else get_float64_device(torch.device(device))
            dtype = torch.float64
        return super()._allocate_buffer(name, shape, device, dtype)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        float64_ids = {id(self.get_buffer(name)) for name in FLOAT64_BUFFER_NAMES}

        def convert_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) not in float64_ids or tensor.dtype != torch.float64:
                return fn(tensor)
            # Casts skip integers, except `.type()`, of which only the device is used.
            bits = fn(tensor.view(torch.long))
            device = get_float64_device(bits.device)
            if bits.dtype != torch.long:
                return tensor.to(device)
            return bits.to(device).view(torch.float64)

        return super()._apply(convert_tensor, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        centers = state_dict.get(prefix + "centers")
        if centers is not None and prefix + "record" in state_dict:
            buffers = _migrate_record(centers, state_dict.pop(prefix + "record"))
            buffers[EXTRA_STATE_KEY] = self.get_extra_state()
            state_dict.update({prefix + name: tensor for name, tensor in buffers.items()})
        if centers is not None and centers.numel():
            self._check_compatible(centers, state_dict.get(prefix + EXTRA_STATE_KEY))
        super()._load_from_state_dict(state_dict, prefix, *args)
        if centers is not None:
            self.labels, self._holds_only_init = None, False

    def _check_compatible(self, centers: Tensor, geometry: Tensor | None) -> None:
        if not self._has_valid_shape(centers):
            raise RuntimeError(
                f"size mismatch for centers: this {type(self).__name__} has {self.n_clusters}, "
                f"and the state dict has shape {tuple(centers.shape)}."
            )
        if geometry is None or geometry.is_meta:
            return
        expected, received = self._encode_geometry(), [round(code) for code in geometry.tolist()]
        if received != expected:
            raise RuntimeError(
                f"state_dict: expected the state of {_format_geometry(expected)}, received that of "
                f"{_format_geometry(received)}. Construct the module with the stored options, or "
                "pass the stored centers as init."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (record := self._buffers.pop("record", None)) is not None:
            self._buffers.update(_migrate_record(self.centers, record))


def make_statistics(
    normalized_inertia: npt.NDArray[np.float64],
    cluster_weights: npt.NDArray[np.float64],
    history: History,
) -> Tensor:
    """Return the `statistics` buffer for results that are on the host."""
    assert history.weights is not None
    row_count, mean_weight, _ = history.weights
    iteration_count = np.full_like(row_count, history.iteration_count)
    with np.errstate(over="ignore"):
        inertia = normalized_inertia * mean_weight
    columns = inertia, iteration_count, row_count, mean_weight, cluster_weights
    return torch.from_numpy(np.column_stack(columns))


def _format_geometry(codes: list[int]) -> str:
    metric, rows, cols, is_hexagonal, is_periodic = codes
    if not rows:
        return f"K-means with metric={STORED_METRICS[metric]!r}"
    topology = "hexagonal" if is_hexagonal else "rectangular"
    return (
        f"a SOM with shape={(rows, cols)}, topology={topology!r}, periodic={bool(is_periodic)}, "
        f"metric={STORED_METRICS[metric]!r}"
    )


def _migrate_record(centers: Tensor, record: Tensor) -> dict[str, Tensor]:
    """Convert the buffers of formats 1 and 2.

    `record` holds the inertia, the iteration count and the cluster weights, as float64 bits.
    """
    running_centers = cast_to_float64(centers).clone()
    if not record.numel():
        empty = running_centers.new_empty(0)
        return {
            "reference_centers": centers.new_empty(0),
            "running_centers": empty,
            "statistics": empty.clone(),
        }
    values = record.to(running_centers.device).view(torch.float64)
    # The row count was not stored. At 0, the next batch alone sets the mean weight.
    weight_columns = values.new_tensor([0.0, 1.0]).expand(len(values), -1)
    return {
        "reference_centers": centers.clone(),
        "running_centers": running_centers,
        "statistics": torch.cat([values[:, :ROW_COUNT], weight_columns, values[:, ROW_COUNT:]], 1),
    }
