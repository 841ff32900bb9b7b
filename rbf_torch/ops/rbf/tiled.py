"""The engine that takes one matrix product for each tile, with hand-written gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops import allocation
from rbf_torch.ops.matmul import contraction, product
from rbf_torch.ops.precision import full_precision
from rbf_torch.ops.rbf import chain_rule, covariance, distances
from rbf_torch.ops.rbf.chain_rule import evaluate_basis
from rbf_torch.ops.rbf.distances import AugmentedInputs, clip_arguments
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices

# With fewer rows a tile rereads the centres too often.
MIN_ROWS = 64
# Each chunk prepares the covariances again, so longer rows must not make the chunks shorter.
MAX_COVARIANCE_ROW_SIZE = 512


def get_row_size(parameters: RBFParameters, weight: Tensor | None, needs_grad: bool) -> int:
    feature_count, problem_count = (
        parameters.centers.shape[-1],
        parameters.centers.shape[:-2].numel(),
    )
    if parameters.has_covariances:
        size = covariance.count_quadratic_features(feature_count)
        return problem_count * min(size, MAX_COVARIANCE_ROW_SIZE)
    return 0 if weight is None else problem_count * feature_count


def compute_outputs(
    x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    """The state has the activations, and their argument if the derivative reads it."""
    with full_precision(x.device):
        tiles = Tiles(x, parameters)
        if weight is not None:
            out = weight.new_empty(*x.shape[:-1], weight.shape[-2])
            for tile in tiles.slices:
                phi = evaluate_basis(tiles.compute_argument(tile), parameters)
                out[..., tile, :] = product(phi, weight)
            return out, (None,)
        shape = *x.shape[:-1], parameters.centers.shape[-2]
        out = allocation.empty(x, *shape, dtype=parameters.dtype)
        keeps_argument = needs_grad and parameters.basis.slope_reads_s
        arguments = allocation.empty(out, *shape) if keeps_argument else None
        for tile in tiles.slices:
            out_tile = out[..., tile, :]
            s = out_tile if arguments is None else arguments[..., tile, :]
            values = evaluate_basis(tiles.compute_argument(tile, s), parameters)
            if values.data_ptr() != out_tile.data_ptr():
                out_tile.copy_(values)
    return out, (out, arguments, *tiles.inputs)


def compute_gradients(
    x: Tensor,
    parameters: RBFParameters,
    weight: Tensor | None,
    state: tuple[Any, ...],
    grad: Tensor,
    needs_grad: tuple[bool, ...],
) -> tuple[Any, ...]:
    out, arguments, inputs = state[0], state[1] if len(state) > 1 else None, state[2:]
    with full_precision(x.device):
        tiles = Tiles(x, parameters, AugmentedInputs(*inputs) if inputs else None)
        if weight is not None:
            return _backpropagate_readout(tiles, weight, grad.contiguous(), needs_grad)

        def compute_tile_gradient(tile: slice) -> Tensor:
            s = None
            if parameters.basis.slope_reads_s:
                s = tiles.compute_argument(tile) if arguments is None else arguments[..., tile, :]
            return tiles.compute_argument_gradient(tile, s, out[..., tile, :], grad[..., tile, :])

        return *tiles.backpropagate(needs_grad, compute_tile_gradient), None


def _backpropagate_readout(
    tiles: "Tiles", weight: Tensor, grad: Tensor, needs_grad: tuple[bool, ...]
) -> tuple[Any, ...]:
    """Nothing of size N × M was kept, so each tile is computed again."""
    grad_weight = weight.new_zeros(weight.shape)

    def recompute_tile(tile: slice) -> tuple[Tensor, Tensor]:
        s = tiles.compute_argument(tile)
        phi = evaluate_basis(s, tiles.parameters)
        grad_weight.add_(contraction(grad[..., tile, :], phi))
        return s, phi

    def compute_tile_gradient(tile: slice) -> Tensor:
        s, phi = recompute_tile(tile)
        out = tiles.get_buffer(tile, "upstream")
        if weight.shape[-2] == 1:
            upstream = torch.mul(grad[..., tile, :], weight, out=out)
        else:
            upstream = product(grad[..., tile, :], weight.mT, out)
        return tiles.compute_argument_gradient(tile, s, phi, upstream)

    if any(needs_grad[:3]):
        return *tiles.backpropagate(needs_grad, compute_tile_gradient), grad_weight
    for tile in tiles.slices:
        recompute_tile(tile)
    return None, None, None, grad_weight


def make_tile_slices(x: Tensor, parameters: RBFParameters) -> list[slice]:
    row_count, dtype = x.shape[-2], parameters.dtype
    if parameters.precision == "direct":
        return make_row_slices(row_count, parameters.centers.numel(), dtype, x.device)
    min_rows = max(MIN_ROWS // x.shape[:-2].numel(), 1)
    return make_row_slices(row_count, parameters.total_center_count, dtype, x.device, min_rows)


class Tiles:
    """Computes u for one slice of the rows after another, through reused buffers."""

    def __init__(
        self, x: Tensor, parameters: RBFParameters, inputs: AugmentedInputs | None = None
    ) -> None:
        self.x, self.parameters, self.slices = x, parameters, make_tile_slices(x, parameters)
        self.inputs = inputs or distances.augment_inputs(x, parameters)
        self._buffers: dict[str, Tensor] = {}

    def get_buffer(self, tile: slice, name: str, dtype: torch.dtype | None = None) -> Tensor:
        if name not in self._buffers:
            shape = *self.x.shape[:-2], self.slices[0].stop, self.parameters.centers.shape[-2]
            self._buffers[name] = allocation.empty(
                self.x, *shape, dtype=dtype or self.parameters.dtype
            )
        return self._buffers[name][..., : tile.stop - tile.start, :]

    def compute_argument(self, tile: slice, out: Tensor | None = None) -> Tensor:
        """Return the basis's argument for a tile, in `out`."""
        out = self.get_buffer(tile, "argument") if out is None else out
        if self.parameters.precision == "split":
            u = distances.compute_arguments(self.x[..., tile, :], self.parameters)
        else:
            rows = self.inputs.rows[..., tile, :]
            buffer = out if out.dtype == rows.dtype else self.get_buffer(tile, "wide", rows.dtype)
            u = product(rows, self.inputs.columns, buffer)
        return self.parameters.basis.argument(clip_arguments(u, self.parameters, out))

    def compute_argument_gradient(
        self, tile: slice, s: Tensor | None, phi: Tensor, grad: Tensor
    ) -> Tensor:
        """Return the gradient of u over the basis's gain, from that of the activations `phi`."""
        return chain_rule.backpropagate_basis(
            s,
            phi,
            grad,
            self.parameters,
            lambda name: self.get_buffer(tile, name),
            lambda name: self.compute_argument(tile, self.get_buffer(tile, name)),
        )

    def backpropagate(
        self, needs_grad: tuple[bool, ...], compute_tile_gradient: Callable[[slice], Tensor]
    ) -> tuple[Any, Any, Any]:
        """Return the gradients of x, the centres and the width, given a function for that of u."""
        gradients = ((tile, compute_tile_gradient(tile)) for tile in self.slices)
        return chain_rule.backpropagate_product(self.parameters, self.inputs, gradients, needs_grad)
