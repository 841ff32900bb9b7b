"""Selects the engine for a built-in basis, and connects it to autograd.

An engine is a module: `rbf.tiled` or `rbf.direct` for torch ops, or `kernels.rbf.engine`. It has

    compute_outputs(x, parameters, weight, needs_grad) -> (out, state)
    compute_gradients(x, parameters, weight, state, grad, needs_grad) -> four gradients or None
    get_row_size(parameters, weight, needs_grad) -> the entries of its temporaries for each row

`state[0]` is `out`, or None if the gradients do not read it. The rest only saves work. Rows go to
an engine in chunks of one tile of temporaries, or all at once if their size is 0.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops import allocation, dispatch
from rbf_torch.ops.precision import can_read_values, is_traced, without_autocast
from rbf_torch.ops.rbf import direct, reference, tiled
from rbf_torch.ops.rbf.distances import resolve_parameters
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import CPU_TILE_BYTES, make_row_slices

# Differences take fewer calls than a product, and a pass more for each feature after the first.
# They are faster while those passes have this many entries, and all of them fit in a CPU's tile.
MAX_TINY_SIZE = 2**17


def select_engine(
    x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> tuple[Any, RBFParameters]:
    """Return the engine, and `parameters` with the precision that a torch engine needs."""
    if (engine := select_kernel_engine(x, parameters, weight, needs_grad)) is not None:
        return engine, parameters
    parameters = resolve_precision(x, parameters)
    return direct if parameters.precision == "direct" else tiled, parameters


def select_kernel_engine(
    x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> Any:
    """Return None where the kernels do not cover the call."""
    is_covered = parameters.dtype == torch.float32 and parameters.precision is None
    if is_covered and not parameters.has_covariances and dispatch.are_kernels_enabled(x.device):
        engine = _import_kernel_engine()
        if engine.can_run(x, parameters, weight, needs_grad):
            return engine
    return None


def resolve_precision(
    x: Tensor, parameters: RBFParameters, may_wait: bool = False
) -> RBFParameters:
    """`resolve_parameters`, with differences wherever they are also the fastest."""
    size = x.shape[-2] * parameters.centers.numel()
    if size - size // x.shape[-1] < MAX_TINY_SIZE and size * 4 <= CPU_TILE_BYTES:
        return parameters._replace(precision="direct")
    return resolve_parameters(parameters, may_wait or can_read_values(x))


@cache
def _import_kernel_engine() -> Any:
    from rbf_torch.ops.kernels.rbf import engine

    return engine


def run_forward(
    engine: Any, x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    chunks = _make_chunks(engine, x, parameters, weight, needs_grad)
    if len(chunks) <= 1:
        return engine.compute_outputs(x, parameters, weight, needs_grad)
    column_count = (parameters.centers if weight is None else weight).shape[-2]
    out = allocation.empty(x, *x.shape[:-1], column_count, dtype=parameters.dtype)
    for rows in chunks:
        out[..., rows, :] = engine.compute_outputs(x[..., rows, :], parameters, weight, False)[0]
    if weight is None:
        return out, (out,)
    return out, (out.clone() if needs_grad and parameters.normalize else None,)


def run_backward(
    engine: Any,
    x: Tensor,
    parameters: RBFParameters,
    weight: Tensor | None,
    state: tuple[Any, ...],
    grad: Tensor,
    needs_grad: tuple[bool, ...],
) -> tuple[Any, ...]:
    chunks = _make_chunks(engine, x, parameters, weight, True)
    if len(chunks) <= 1:
        return engine.compute_gradients(x, parameters, weight, state, grad, needs_grad)
    row_gradients, totals = [], None
    for rows in chunks:
        out = None if state[0] is None else state[0][..., rows, :]
        grad_x, *parts = engine.compute_gradients(
            x[..., rows, :], parameters, weight, (out,), grad[..., rows, :], needs_grad
        )
        row_gradients.append(grad_x)
        totals = (
            parts if totals is None else [a if a is None else a + b for a, b in zip(totals, parts)]
        )
    return torch.cat(row_gradients, -2) if needs_grad[0] else None, *(totals or ())


def _make_chunks(
    engine: Any, x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> list[slice]:
    if not (row_size := engine.get_row_size(parameters, weight, needs_grad)):
        return []
    return make_row_slices(x.shape[-2], row_size, parameters.dtype, x.device)


class RBFFunction(torch.autograd.Function):
    """The activations or, given `weight`, their readout."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        centers: Tensor,
        width: Tensor,
        weight: Tensor | None,
        options: tuple[Any, ...],
    ) -> Tensor:
        ctx.engine, parameters = options
        ctx.options = parameters[2:]
        out, state = run_forward(ctx.engine, x, parameters, weight, True)
        ctx.save_for_backward(x, centers, width, weight, *state)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, centers, width, weight, *state = ctx.saved_tensors
        parameters = RBFParameters(centers, width, *ctx.options)
        # Higher derivatives and batched gradients must see plain ops.
        if torch.is_grad_enabled() or is_traced(grad):
            return *_differentiate_reference(
                x, parameters, weight, grad, ctx.needs_input_grad[:4]
            ), None
        return *run_backward(
            ctx.engine, x, parameters, weight, tuple(state), grad, ctx.needs_input_grad
        ), None


def _differentiate_reference(
    x: Tensor,
    parameters: RBFParameters,
    weight: Tensor | None,
    grad: Tensor,
    needs_grad: tuple[bool, ...],
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(x.device):
        # Views keep the inputs apart where one was computed from another.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, *parameters[:2], weight)]
        parameters = parameters._replace(centers=inputs[1], width=inputs[2])
        parameters = resolve_parameters(parameters, can_read_values(x))
        out = reference.compute_outputs(inputs[0], parameters, inputs[3])
        requested = [tensor for tensor, needed in zip(inputs, needs_grad) if needed]
        gradients = iter(torch.autograd.grad(out, requested, grad, create_graph=create_graph))
    return [next(gradients) if needed else None for needed in needs_grad]
