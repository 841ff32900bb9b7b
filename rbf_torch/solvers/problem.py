"""A least-squares problem whose design is computed from the data, pass by pass."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch
from rbf_torch.distributed import Group
from rbf_torch.ops.precision import (
    cast_like,
    cast_to_float64,
    full_precision,
    get_compute_dtype,
    get_float64_device,
)
from rbf_torch.ops.rbf.design_tiles import DesignTiles, LinearOperator, StoredOperator
from rbf_torch.progress import track_progress
from rbf_torch.solvers.solution import Summary
from rbf_torch.solvers.state import LeastSquares, least_tile_rows, require_room

# Maps rows, and the least height of a tile, to slices of those rows with their design.
Design = Callable[[Tensor, int], Iterable[tuple[slice, Tensor]]]
Item = TypeVar("Item")

# With fewer rows a tile rereads the weights too often.
MIN_PRODUCT_ROWS = 128
# Strong directions split off before a float32 product: one for this many columns, up to a limit.
# Each costs 4 / M of the product.
COLUMNS_PER_DIRECTION = 16
MAX_DIRECTIONS = 32
PILOT_ROWS = 512


class Problem:
    """Rows, their design and the ranks that share them.

    `landmarks`, `(M, D)`, are points at which the design's columns peak: the centres. Their own
    design is a stand-in for the data's that costs no pass and is the same on every rank.
    """

    def __init__(
        self,
        batches: Iterable[Batch],
        design: Design,
        landmarks: Tensor,
        bias: bool,
        group: Group = None,
        n_outputs: int = 1,
    ) -> None:
        self.batches, self.design, self.landmarks = batches, design, landmarks
        self.bias, self.group, self.n_outputs = bias, group, n_outputs
        self.n_columns, self.device = len(landmarks), landmarks.device
        self.dtype, self.eps = get_compute_dtype(landmarks.dtype), torch.finfo(landmarks.dtype).eps
        self.passes, self._saw_rows = 0, False

    def tiles(self, least_rows: int) -> Iterator[Batch]:
        """One pass, as batches whose `x` is the design."""
        yield from self._counted(self._tiles(least_rows))

    def _counted(self, one_pass: Iterator[Item]) -> Iterator[Item]:
        self.passes += 1
        yield from track_progress(one_pass, f"Solving, pass {self.passes}")

    def _iterate_operators(self, output_count: int) -> Iterator[tuple[Batch, LinearOperator]]:
        for chunk in self.batches:
            chunk = chunk.to(self.device)
            tiles = self.design(chunk.x, MIN_PRODUCT_ROWS)
            if isinstance(tiles, DesignTiles):
                operators = tiles.iterate_operators(output_count)
            else:
                operators = ((rows, StoredOperator(design)) for rows, design in tiles)
            yield from ((chunk.take(rows), operator) for rows, operator in operators)

    def _tiles(self, least_rows: int) -> Iterator[Batch]:
        for chunk in self.batches:
            chunk, self._saw_rows = chunk.to(self.device), True
            for rows, design in self.design(chunk.x, least_rows):
                yield chunk.take(rows)._replace(x=design)

    def state(self, method: str, float32: bool = False) -> LeastSquares:
        """One pass into a state that holds every rank's rows."""
        distributed.run_on_all_ranks(
            self.group, lambda: require_room(self.n_columns, method, self.device)
        )
        state = LeastSquares(bias=self.bias, method=method, scale_columns=False, device=self.device)
        directions = self._strong_directions() if float32 else None
        tiles = self.tiles(least_tile_rows(self.n_columns, method))
        distributed.run_on_all_ranks(self.group, lambda: state.fill(tiles, self.eps, directions))
        state = state.reduced(self.group)
        checks.check_nonempty(state.n_rows, weighted=self._saw_rows)
        if not float32 and not state.matrix.isfinite().all():
            remedy = "Scale the data, or check the centres, widths and basis"
            raise checks.make_argument_error(
                "activations", "finite values", "NaN or an overflow", remedy
            )
        return state

    def gradient(self, weight: Tensor, summary: Summary, targets: bool) -> tuple[Tensor, Tensor]:
        """`Φᵀ W r` and `Σ W r²` for `r = y − Φ weight` (or `−Φ weight`), with means removed."""
        device = get_float64_device(self.device)
        gradient = torch.zeros(weight.T.shape, dtype=torch.float64, device=device)
        total, squares = gradient.new_zeros(2, weight.shape[1])
        served = cast_like(weight.T, self.landmarks.new_empty(0, dtype=self.dtype))
        offset = summary.design_mean @ cast_to_float64(served).T - (
            summary.target_mean if targets else 0
        )
        with (
            distributed.all_reduce_sum(self.group, gradient, total, squares),
            full_precision(self.device),
        ):
            for tile, design in self._counted(self._iterate_operators(weight.shape[1])):
                assert tile.y is not None
                residual = offset - cast_to_float64(design.multiply(served.T))
                residual = residual + cast_to_float64(tile.y) if targets else residual
                pull: Any = (
                    residual
                    if tile.weight is None
                    else residual * cast_to_float64(tile.weight)[:, None]
                )
                gradient += cast_to_float64(design.multiply_transposed(cast_like(pull, served))).T
                total += pull.sum(0)
                squares += (pull * residual).sum(0)
        return gradient.T - torch.outer(summary.design_mean, total), squares

    def _strong_directions(self) -> Tensor:
        points = self.landmarks[:: max(self.n_columns // PILOT_ROWS, 1)]
        pilot = torch.cat([design.clone() for _, design in self.design(points, len(points))])
        pilot = cast_to_float64(pilot - pilot.mean(0) if self.bias else pilot)
        count = min(max(self.n_columns // COLUMNS_PER_DIRECTION, 1), MAX_DIRECTIONS)
        directions = pilot[:: max(len(pilot) // count, 1)][:count].T
        for _ in range(2):
            directions = torch.linalg.qr(pilot.T @ (pilot @ directions)).Q
        return directions.float().to(self.device).contiguous()
