"""Activations and their readout, by the route that suits the input and any tracer."""

from collections.abc import Callable

import torch
from torch import Tensor

from rbf_torch.ops.precision import is_compiled, is_traced, without_autocast
from rbf_torch.ops.rbf import operators, reference, tiled
from rbf_torch.ops.rbf.autograd import RBFFunction, resolve_precision, run_forward, select_engine
from rbf_torch.ops.rbf.distances import resolve_parameters
from rbf_torch.ops.rbf.parameters import RBFParameters


def compute_activations(x: Tensor, parameters: RBFParameters) -> Tensor:
    """Map `(N, D)` to `(N, M)`, or `(B, N, D)` to `(B, N, M)`, in `parameters.dtype`."""
    if parameters.is_log_softmax:
        log_phi = _compute_outputs(x, parameters._replace(normalize=False), None)
        return reference.normalize_logarithms(log_phi, parameters.basis)
    return _compute_outputs(x, parameters, None)


def compute_readout(
    x: Tensor, parameters: RBFParameters, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Return `activations @ weight.T + bias`, `(N, T)`, storing at most a tile of N × M.

    For B problems, `weight` is `(B, T, M)`.
    """
    weight = weight.to(parameters.dtype)
    if parameters.is_log_softmax:
        with without_autocast(x.device):
            out = reference.linear(compute_activations(x, parameters), weight)
    else:
        out = _compute_outputs(x, parameters, weight)
    return out if bias is None else out + bias


def _compute_outputs(x: Tensor, parameters: RBFParameters, weight: Tensor | None) -> Tensor:
    centers, width = parameters.centers, parameters.width
    tensors = (x, centers, width) if weight is None else (x, centers, width, weight)
    is_built_in = parameters.basis.slope is not None
    if is_traced(*tensors):
        if is_built_in and is_compiled():
            return operators.call_operator(x, parameters, weight)
        with without_autocast(x.device):
            return reference.compute_outputs(x, resolve_parameters(parameters, False), weight)
    if not is_built_in:
        parameters = resolve_precision(x, parameters)
        with without_autocast(x.device):
            return _map_tiles(
                lambda rows: reference.compute_outputs(rows, parameters, weight),
                x,
                tiled.make_tile_slices(x, parameters),
            )
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    engine, parameters = select_engine(x, parameters, weight, needs_grad)
    if weight is not None and engine is tiled and len(tiled.make_tile_slices(x, parameters)) == 1:
        # One tile is cheaper to keep than to compute again.
        with without_autocast(x.device):
            return reference.linear(_compute_outputs(x, parameters, None), weight)
    if needs_grad:
        return RBFFunction.apply(x, centers, width, weight, (engine, parameters))
    with torch.no_grad():
        return run_forward(engine, x, parameters, weight, False)[0]


def _map_tiles(function: Callable[[Tensor], Tensor], x: Tensor, slices: list[slice]) -> Tensor:
    if len(slices) <= 1:
        return function(x)
    if not torch.is_grad_enabled():
        first = function(x[..., slices[0], :])
        out = first.new_empty(*x.shape[:-1], first.shape[-1])
        for tile in slices:
            out[..., tile, :] = function(x[..., tile, :]) if tile.start else first
        return out
    from torch.utils.checkpoint import checkpoint

    # Each tile is recomputed in the backward pass instead of being kept.
    tiles = x.split(slices[0].stop, -2)
    return torch.cat([checkpoint(function, rows, use_reentrant=False) for rows in tiles], -2)
