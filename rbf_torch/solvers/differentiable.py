"""Least squares as a differentiable function of the design, the targets and the ridge.

One operator solves and factorises, and no tracer looks inside it. Gradients follow from implicit
differentiation of the normal equations, and reuse its factor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rbf_torch import checks
from rbf_torch.ops.precision import cast_to_float64, get_float64_device
from rbf_torch.solvers import dense

_LIBRARY = torch.library.Library("rbf_torch", "FRAGMENT")
_ARGUMENTS = "Tensor a, Tensor b, Tensor? ridge, bool needs_factor"
_LIBRARY.define(f"lstsq({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)")


def solve_least_squares(a: Tensor, b: Tensor, ridge: Tensor | None) -> Tensor:
    """Map `(*, N, M)`, `(*, N, T)` and a float64 `(*,)` to float64 weights, `(*, M, T)`.

    A `ridge` of None is cross-validated, and then counts as a constant.
    """
    # Inside `vmap` a tensor does not show whether it requires a gradient. In forward mode,
    # `_NormalSolution` raises where a tangent would otherwise be dropped.
    needs_grad = forward_ad._current_level >= 0 or (
        torch.is_grad_enabled()
        and (
            torch._C._are_functorch_transforms_active()
            or any(tensor is not None and tensor.requires_grad for tensor in (a, b, ridge))
        )
    )
    a, b = (tensor.to(get_float64_device(a.device)) for tensor in (a, b))
    weight, selected_ridge, factor, is_singular = torch.ops.rbf_torch.lstsq(
        a.detach(), b.detach(), None if ridge is None else ridge.detach(), needs_grad
    )
    if not needs_grad:
        return weight
    a, b = cast_to_float64(a), cast_to_float64(b)
    ridge = (selected_ridge if ridge is None else ridge)[..., None, None]
    inverse = factor, is_singular[..., None, None]
    if a.shape[-2] >= a.shape[-1]:
        return _NormalSolution.apply(a, ridge, b, None, weight, *inverse)
    # The dual form, Aᵀ (AAᵀ + ridge)⁺ b, has the same derivatives and a less accurate value.
    dual = a.mT @ _apply_inverse(a.mT, ridge, b, *inverse)
    return weight + (dual - dual.detach())


def _apply_inverse(
    a: Tensor, ridge: Tensor, rhs: Tensor, factor: Tensor, is_singular: Tensor
) -> Tensor:
    with torch.no_grad():
        solution = factor @ (factor.mT @ rhs)
    return _NormalSolution.apply(a, ridge, None, rhs, solution, factor, is_singular)


class _NormalSolution(torch.autograd.Function):
    """Gives `solution`, which is H⁺(Aᵀb) or H⁺ rhs for H = AᵀA + ridge, its derivatives.

    The backward pass calls this function again, so derivatives of any order are exact. For a
    singular H they hold while its rank stays the same, as for `torch.linalg.pinv`.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        a: Tensor,
        ridge: Tensor,
        b: Tensor | None,
        rhs: Tensor | None,
        solution: Tensor,
        factor: Tensor,
        is_singular: Tensor,
    ) -> Tensor:
        return solution.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:4], output, *inputs[5:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, ridge, b, rhs, solution, factor, is_singular = ctx.saved_tensors

        def apply_inverse(values: Tensor) -> Tensor:
            return _apply_inverse(a, ridge, values, factor, is_singular)

        def project_onto_null_space(values: Tensor, image: Tensor, inverse: Tensor) -> Tensor:
            return torch.where(is_singular, values - a.mT @ image - ridge * inverse, 0.0)

        adjoint = apply_inverse(grad)
        adjoint_image, grad_a = a @ adjoint, None
        if ctx.needs_input_grad[0]:
            image = a @ solution
            # The last terms turn the row space of a singular A, in which the solution lies.
            left = [-image if b is None else b - image, -adjoint_image, a @ apply_inverse(solution)]
            right = [adjoint, solution, project_onto_null_space(grad, adjoint_image, adjoint)]
            if rhs is not None:
                left.append(a @ apply_inverse(adjoint))
                right.append(project_onto_null_space(rhs, image, solution))
            grad_a = torch.cat(left, -1) @ torch.cat(right, -1).mT
        grad_ridge = -(adjoint * solution).sum((-2, -1), keepdim=True)
        grad_b, grad_rhs = (None, adjoint) if b is None else (adjoint_image, None)
        return grad_a, grad_ridge, grad_b, grad_rhs, None, None, None


def _run_operator(a: Tensor, b: Tensor, ridge: Tensor | None, needs_factor: bool) -> Any:
    checks.check_nonempty(a.shape[-2])
    checks.check_finite("a", a)
    checks.check_finite("b", b)
    if ridge is not None and not (is_valid := (ridge >= 0) & ridge.isfinite()).all():
        received = ridge[~is_valid][0].item()
        raise checks.make_argument_error("ridge", "finite numbers of at least 0", received)
    if not (problem_count := a.shape[:-2].numel()):
        return _allocate_results(a, b)
    # The result is float32, so the rank is not judged by the rounding of half precision.
    a = a.float() if a.is_floating_point() and a.itemsize < 4 else a
    a_batch, b_batch = (tensor.reshape(problem_count, *tensor.shape[-2:]) for tensor in (a, b))
    ridge = None if ridge is None else ridge.reshape(problem_count)
    results = dense.solve_batch(a_batch, b_batch, ridge, needs_factor)
    return tuple(part.contiguous().view((*a.shape[:-2], *part.shape[1:])) for part in results)


def _allocate_results(a: Tensor, b: Tensor, *_: Any) -> Any:
    size = dense.orient_design(a).shape[-1]
    shapes = (a.shape[-1], b.shape[-1]), (), (size, size), ()
    dtypes = torch.float64, torch.float64, torch.float64, torch.bool
    return tuple(
        a.new_empty((*a.shape[:-2], *shape), dtype=dtype) for shape, dtype in zip(shapes, dtypes)
    )


def _batch_operator(info: Any, dimensions: tuple[int | None, ...], *arguments: Any) -> Any:
    def move_batch_first(tensor: Tensor | None, dimension: int | None) -> Tensor | None:
        if tensor is None:
            return None
        if dimension is None:
            return tensor.expand(info.batch_size, *tensor.shape)
        return tensor.movedim(dimension, 0)

    tensors = map(move_batch_first, arguments[:3], dimensions)
    return torch.ops.rbf_torch.lstsq(*tensors, arguments[3]), (0, 0, 0, 0)


_LIBRARY.impl("lstsq", _run_operator, "CompositeExplicitAutograd")
_LIBRARY.impl("lstsq", _allocate_results, "Meta")
torch.library.register_vmap("rbf_torch::lstsq", _batch_operator, lib=_LIBRARY)
