"""Activations as plain differentiable ops: what compilers, exporters and transforms see."""

import math

import torch
from torch import Tensor

from rbf_torch.basis_functions import LN2, Basis
from rbf_torch.ops.precision import are_products_reduced, multiply_unrounded
from rbf_torch.ops.rbf.distances import compute_arguments
from rbf_torch.ops.rbf.parameters import RBFParameters


def compute_outputs(x: Tensor, parameters: RBFParameters, weight: Tensor | None = None) -> Tensor:
    """Return the activations `(N, M)` or, given `weight`, `(T, M)`, their readout `(N, T)`."""
    if parameters.precision == "product" and are_products_reduced(x.device.type):
        # A graph and its backward pass run later, outside any `full_precision` block.
        parameters = parameters._replace(precision="wide")
    activations = _evaluate_basis(compute_arguments(x, parameters), parameters)
    return activations if weight is None else linear(activations, weight)


def linear(phi: Tensor, weight: Tensor) -> Tensor:
    """`phi @ weight.T`. Solved weights cancel heavily, so this too must not be rounded."""
    return multiply_unrounded(phi, weight.mT)


def _evaluate_basis(u: Tensor, parameters: RBFParameters) -> Tensor:
    basis = parameters.basis
    if not parameters.normalize:
        return _evaluate_smoothly(u, basis, logarithm=False)
    if basis.log2 is not None:
        return (_evaluate_smoothly(u, basis, logarithm=True) * LN2).softmax(-1)
    phi = _evaluate_smoothly(u, basis, logarithm=False)
    return phi / compute_row_totals(phi)


def compute_row_totals(phi: Tensor) -> Tensor:
    """What normalising divides by. A row that no centre reaches stays zero."""
    total = phi.sum(-1, keepdim=True)
    return torch.where(total == 0, 1.0, total)


def normalize_logarithms(log_phi: Tensor, basis: Basis) -> Tensor:
    """The log-softmax of each row. A row that no centre reaches stays at −∞."""
    if not basis.has_zeros:
        return log_phi.log_softmax(-1)
    is_unreached = log_phi.amax(-1, keepdim=True) == -math.inf
    return log_phi.masked_fill(is_unreached, 0).log_softmax(-1).masked_fill(is_unreached, -math.inf)


def _evaluate_smoothly(u: Tensor, basis: Basis, logarithm: bool) -> Tensor:
    """The basis or its log2, with the tangent at u = 0 in place of a root's infinite slope."""
    function = basis.log2 if logarithm and basis.log2 is not None else basis.value
    if basis.at_center is None and basis.slope is not None:
        return function(u)
    value, slope = basis.at_center or _measure_tangent(basis, u)
    if logarithm:
        value, slope = 0.0, slope / LN2
    eps = torch.finfo(u.dtype).eps
    near = u <= (eps if basis.cancels else eps**2)
    # The input is masked as well as the output, or the unused branch would send NaN backwards.
    return torch.where(near, u * slope + value, function(basis.argument(torch.where(near, 1.0, u))))


def _measure_tangent(basis: Basis, like: Tensor) -> tuple[Tensor, Tensor]:
    """Value and slope at u = 0 of a user's function. Where it has a cusp, the slope is zero."""
    info = torch.finfo(like.dtype)
    step = math.sqrt(info.eps)
    value, near, far = (
        basis.value(like.new_full((1, 1), u**0.5)) for u in (info.tiny, step, 4 * step)
    )
    # Four times the step changes a smooth function four times as much, and a cusp twice as much.
    smooth = (far - value).abs() > 3 * (near - value).abs()
    return value, torch.where(smooth, (near - value) / step, 0.0).detach()
