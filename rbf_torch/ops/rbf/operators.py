"""The operators that a graph of `torch.compile` calls.

They select their engine and precision when they run, and a readout stores no N × M matrix.
"""

from typing import Any

import torch
from torch import Tensor

from rbf_torch.basis_functions import BASES_AND_LOGARITHMS
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.ops.rbf.autograd import run_backward, run_forward, select_engine
from rbf_torch.ops.rbf.parameters import RBFParameters

_LIBRARY = torch.library.Library("rbf_torch", "DEF")
_ARGUMENTS = (
    "Tensor x, Tensor centers, Tensor width, Tensor? weight, "
    "str basis, bool normalize, bool is_log_width"
)
_LIBRARY.define(f"rbf({_ARGUMENTS}) -> Tensor")
_LIBRARY.define(
    f"rbf_backward({_ARGUMENTS}, Tensor out, Tensor grad, bool[] needs_grad) -> Tensor[]"
)


def call_operator(x: Tensor, parameters: RBFParameters, weight: Tensor | None) -> Tensor:
    centers, width, basis, normalize, is_log_width, _ = parameters
    return torch.ops.rbf_torch.rbf(
        x, centers, width, weight, basis.name, bool(normalize), is_log_width
    )


def _run_operator(
    x: Tensor, centers: Tensor, width: Tensor, weight: Tensor | None, basis: str, *flags: Any
) -> Tensor:
    parameters = RBFParameters(centers, width, BASES_AND_LOGARITHMS[basis], *flags)
    with torch.no_grad():
        engine, parameters = select_engine(x, parameters, weight, False)
        return run_forward(engine, x, parameters, weight, False)[0].contiguous()


def _run_backward_operator(
    x: Tensor, centers: Tensor, width: Tensor, weight: Any, basis: str, *arguments: Any
) -> list[Tensor]:
    *flags, out, grad, needs_grad = arguments
    parameters = RBFParameters(centers, width, BASES_AND_LOGARITHMS[basis], *flags)
    with torch.no_grad():
        engine, parameters = select_engine(x, parameters, weight, True)
        gradients = run_backward(engine, x, parameters, weight, (out,), grad, tuple(needs_grad))
    triples = zip(gradients, (x, centers, width, weight), needs_grad)
    return [
        gradient.to(tensor.dtype).contiguous() for gradient, tensor, needed in triples if needed
    ]


def _allocate_output(
    x: Tensor, centers: Tensor, width: Tensor, weight: Tensor | None, *_: Any
) -> Tensor:
    column_count = (centers if weight is None else weight).shape[-2]
    return x.new_empty(*x.shape[:-1], column_count, dtype=get_compute_dtype(centers.dtype))


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape) for tensor, needed in zip(arguments, arguments[-1]) if needed
    ]


def _save_operator_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], output)
    ctx.options = inputs[4:]


def _differentiate_operator(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *inputs, out = ctx.saved_tensors
    needs_grad = ctx.needs_input_grad
    gradients = iter(
        torch.ops.rbf_torch.rbf_backward(*inputs, *ctx.options, out, grad, list(needs_grad[:4]))
    )
    return tuple(next(gradients) if needed else None for needed in needs_grad)


for _name, _run, _allocate in (
    ("rbf", _run_operator, _allocate_output),
    ("rbf_backward", _run_backward_operator, _allocate_gradients),
):
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, _allocate, "Meta")
torch.library.register_autograd(
    "rbf_torch::rbf", _differentiate_operator, setup_context=_save_operator_context, lib=_LIBRARY
)
