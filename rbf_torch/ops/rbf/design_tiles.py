"""The activations of many rows as a solver's design matrix: one tile at a time, no gradient."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rbf_torch.ops import allocation
from rbf_torch.ops.matmul import product
from rbf_torch.ops.precision import full_precision
from rbf_torch.ops.rbf import activations, chain_rule
from rbf_torch.ops.rbf.autograd import resolve_precision, select_kernel_engine
from rbf_torch.ops.rbf.distances import augment_inputs, clip_arguments
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices


class LinearOperator(Protocol):
    """A tile of activations, `(n, M)`, as far as an iterative solver needs it."""

    def multiply(self, weight: Tensor) -> Tensor:
        """Return `tile @ weight`: `(M, T)` to `(n, T)`."""

    def multiply_transposed(self, values: Tensor) -> Tensor:
        """Return `tile.T @ values`: `(n, T)` to `(M, T)`."""


class StoredOperator(NamedTuple):
    tile: Tensor

    def multiply(self, weight: Tensor) -> Tensor:
        return (weight.T @ self.tile.T).T

    def multiply_transposed(self, values: Tensor) -> Tensor:
        return (values.T @ self.tile).T


@dataclass
class DesignTiles:
    """Iterates over slices of `x` with their activations.

    A tile is column-major, as a solver needs it, and is valid until the next one.
    """

    x: Tensor
    parameters: RBFParameters
    min_rows: int

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        x, parameters = self.x, self.parameters
        slices = make_row_slices(
            len(x), len(parameters.centers), parameters.dtype, x.device, self.min_rows
        )
        if (engine := self._select_kernels()) is not None and engine.can_solve(x, parameters, 0):
            return (
                (rows, engine.DesignMatrix(x[rows], parameters).store_activations(True))
                for rows in slices
            )
        return _compute_tiles(x, resolve_precision(x, parameters, True), slices)

    def iterate_operators(self, output_count: int) -> Iterator[tuple[slice, LinearOperator]]:
        """For a caller that only multiplies by the tiles, which a kernel need not store."""
        x, parameters = self.x, self.parameters
        if (engine := self._select_kernels()) is None or not engine.can_solve(
            x, parameters, output_count
        ):
            return ((rows, StoredOperator(tile)) for rows, tile in self)
        slices = make_row_slices(len(x), x.shape[1], parameters.dtype, x.device)
        return ((rows, engine.DesignMatrix(x[rows], parameters)) for rows in slices)

    def _select_kernels(self) -> Any:
        if _is_single_product(self.parameters):
            return select_kernel_engine(self.x, self.parameters, None, False)
        return None


def _is_single_product(parameters: RBFParameters) -> bool:
    """Whether a tile is a built-in basis of one product with few entries for each row."""
    is_built_in = parameters.basis.slope is not None
    return is_built_in and not (parameters.has_covariances or parameters.is_log_softmax)


def _compute_tiles(
    x: Tensor, parameters: RBFParameters, slices: list[slice]
) -> Iterator[tuple[slice, Tensor]]:
    center_count, basis = len(parameters.centers), parameters.basis
    if parameters.precision == "direct" or not _is_single_product(parameters):
        yield from ((tile, activations.compute_activations(x[tile], parameters)) for tile in slices)
        return
    rows, columns, _, _ = augment_inputs(x, parameters)
    buffers = [allocation.empty(rows, center_count * slices[0].stop)] * 2
    if parameters.is_wide:
        buffers[1] = allocation.empty(rows, len(buffers[0]), dtype=parameters.dtype)
    for tile in slices:
        with full_precision(x.device):
            u, out = (
                b[: center_count * (tile.stop - tile.start)].view(center_count, -1) for b in buffers
            )
            clip_arguments(product(columns, rows[tile], u, out.shape[1]), parameters, out)
        yield tile, chain_rule.evaluate_basis(basis.argument(out.T), parameters)
