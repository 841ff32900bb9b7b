"""Scaled squared distances u = scale · ‖(x − c) / σ‖², as plain differentiable ops.

Every tensor may have a leading dimension of B independent problems.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.basis_functions import Basis
from rbf_torch.ops.precision import (
    Precision,
    multiply_unrounded,
    promote_to_float,
    select_precision,
)
from rbf_torch.ops.rbf import covariance
from rbf_torch.ops.rbf.parameters import MAX_ARGUMENT, RBFParameters

# The coarse part of a coordinate has this many bits, so that float64 adds up 2,048 of their
# products without rounding.
COARSE_BITS = 20
# Up to this D, differences cost no more than a split product.
MAX_DIRECT_FEATURES = 4


class AugmentedInputs(NamedTuple):
    """`rows @ columns.mT` is u. Norms and widths are folded into extra entries."""

    rows: Tensor  # (N, K): [x, its quadratic terms, 1]. Those are 1, D or D(D + 1) / 2.
    columns: Tensor  # (M, K)
    centers: Tensor  # (M, D), about the same origin as the rows
    factor: Tensor  # scale / σ² or scale · AᵀA, with the shape of the width


def resolve_parameters(parameters: RBFParameters, may_read_values: bool) -> RBFParameters:
    """Return `parameters` with a precision that is right for their values, or else for any."""
    if parameters.precision is not None:
        return parameters
    if not may_read_values:
        return parameters._replace(precision=_select_scale_free_precision(parameters))
    with torch.no_grad():
        points = parameters.centers.to(parameters.dtype)
        offsets = points - points.mean(-2, keepdim=True)
        if parameters.has_covariances:
            offsets = covariance.bound_whitened_offsets(offsets, parameters.width)
        else:
            offsets /= parameters.sigma
    return parameters._replace(precision=select_precision(offsets, parameters.basis))


def _select_scale_free_precision(parameters: RBFParameters) -> Precision:
    centers, width = parameters.centers, parameters.width
    is_splittable = min(width.shape[-2:]) == 1 and not centers.is_mps
    return "split" if is_splittable and centers.shape[-1] > MAX_DIRECT_FEATURES else "direct"


def augment_inputs(x: Tensor, parameters: RBFParameters) -> AugmentedInputs:
    dtype = torch.float64 if parameters.is_wide else parameters.dtype
    centers = parameters.centers.to(dtype)
    origin = centers.detach().mean(-2, keepdim=True)
    # Float64 rows are centred before they are cast.
    x, centers = (promote_to_float(x) - origin).to(dtype), centers - origin
    x = _clamp_coordinates(x, parameters, inplace=not torch.is_grad_enabled())
    factor = compute_factor(parameters, dtype)
    scaled = apply_factor(factor, centers)
    constant = (scaled * centers).sum(-1, keepdim=True)
    if parameters.basis.cusp:
        # Lowering u by its own rounding error puts a row that lies on a centre at exactly zero.
        magnitude = (apply_factor(factor.abs(), centers.abs()) * centers.abs()).sum(-1, True)
        constant = constant - magnitude * ((3 + math.sqrt(x.shape[-1])) * torch.finfo(dtype).eps)
    if parameters.has_covariances:
        if parameters.basis.decays:
            # These terms have both signs, so an overflow would give NaN.
            limit = _get_max_coordinate(parameters) / factor.detach().abs().sum().sqrt().clamp(1)
            x = x.clamp(-limit, limit)
        squares, of_squares = covariance.expand_quadratic_form(x, factor)
    elif factor.shape[-1] == 1:
        squares, of_squares = (x * x).sum(-1, keepdim=True), factor.expand_as(constant)
    elif factor.shape[-2] == 1:
        squares, of_squares = (x * x * factor).sum(-1, keepdim=True), torch.ones_like(constant)
    else:
        squares, of_squares = x * x, factor
    rows = torch.cat([x, squares, x.new_ones(*x.shape[:-1], 1)], -1)
    columns = torch.cat([scaled * -2, of_squares, constant], -1)
    return AugmentedInputs(rows, columns, centers, factor)


def compute_factor(parameters: RBFParameters, dtype: torch.dtype) -> Tensor:
    width = parameters.sigma.to(dtype)
    inverse = multiply_unrounded(width.mT, width) if parameters.has_covariances else width.pow(-2)
    return inverse * parameters.basis.scale


def apply_factor(factor: Tensor, vectors: Tensor) -> Tensor:
    """Multiply each centre's vector by its entry of `compute_factor`."""
    if factor.ndim > vectors.ndim:
        return covariance.multiply_vectors(factor, vectors)
    return vectors * factor


def clip_arguments(u: Tensor, parameters: RBFParameters, out: Tensor) -> Tensor:
    """Return `u` without the values that rounding has pushed past zero.

    `out` may be `u`, or have a narrower dtype.
    """
    if u.dtype != out.dtype:
        u = out.copy_(u)
    if parameters.basis.scale < 0:
        # A second bound takes 60% longer.
        limit = None if parameters.is_plain_exponential else -MAX_ARGUMENT
        return torch.clamp(u, limit, 0.0, out=out)
    return torch.clamp(u, 0.0, MAX_ARGUMENT if parameters.basis.decays else None, out=out)


def compute_arguments(x: Tensor, parameters: RBFParameters) -> Tensor:
    """Return u, `(N, M)`, by the method that `parameters.precision` names."""
    if parameters.precision == "direct":
        return _clamp_arguments(_sum_squared_differences(x, parameters), parameters.basis)
    if parameters.precision == "split":
        u = _compute_split_product(x, parameters)
    else:
        rows, columns, _, _ = augment_inputs(x, parameters)
        u = rows @ columns.mT
    u = _clamp_arguments(u.to(parameters.dtype), parameters.basis)
    # Only the value is clipped: a plain clamp would also zero the Hessian on a centre.
    return u - (u.detach().clamp(min=0) if parameters.basis.scale < 0 else u.detach().clamp(max=0))


def compute_differences(x: Tensor, parameters: RBFParameters) -> Tensor:
    """Return x − c, `(N, M, D)`."""
    centers = _add_row_axis(parameters.centers.to(parameters.dtype))
    return (prepare_rows(x, parameters).unsqueeze(-2) - centers).to(parameters.dtype)


def prepare_rows(x: Tensor, parameters: RBFParameters) -> Tensor:
    """Return `x` in a dtype and a range from which the centres can be subtracted."""
    x = promote_to_float(x)
    return _clamp_coordinates(x if x.dtype == torch.float64 else x.to(parameters.dtype), parameters)


def _add_row_axis(values: Tensor) -> Tensor:
    """Let the values of the centres, `(M, D)`, broadcast against `(N, M, D)`."""
    return values if values.ndim == 2 else values.unsqueeze(-3)


def _sum_squared_differences(x: Tensor, parameters: RBFParameters) -> Tensor:
    differences = compute_differences(x, parameters)
    if parameters.has_covariances:
        whitened = covariance.whiten_differences(differences, parameters.sigma)
        return (whitened * whitened).sum(-1).mT * parameters.basis.scale
    factor = compute_factor(parameters, parameters.dtype)
    if factor.shape[-1] == 1:
        return (differences * differences).sum(-1) * factor.mT
    return (differences * differences * _add_row_axis(factor)).sum(-1)


def _compute_split_product(x: Tensor, parameters: RBFParameters) -> Tensor:
    """Split the points into a coarse part, whose squared distances are exact, and a remainder.

    Only the remainder's terms are rounded, and they are 2²⁰ times smaller than a plain product's.
    """
    centers, sigma = parameters.centers.double(), parameters.sigma.double()
    origin = centers.detach().mean(-2, keepdim=True)
    x, centers = _clamp_coordinates(x.double() - origin, parameters), centers - origin
    factor: float | Tensor = parameters.basis.scale
    if sigma.shape[-1] > 1:
        x, centers = x / sigma, centers / sigma
    else:
        factor = sigma.pow(-2).mT * factor
    # In float32, as ONNX Runtime needs; the exponent of a power of two need not be accurate.
    extent = centers.detach().abs().amax((-2, -1), keepdim=True).float().clamp(1e-30, 1e30)
    step = torch.exp2(extent.log2().ceil() - COARSE_BITS).double()
    x_coarse, centers_coarse = ((points.detach() / step).round() * step for points in (x, centers))
    coarse = _expand_product(x_coarse, x_coarse, centers_coarse, centers_coarse)
    # With a = coarse + remainder, a² − coarse² = (a + coarse) · remainder.
    remainder = _expand_product(
        x + x_coarse, x - x_coarse, centers + centers_coarse, centers - centers_coarse
    )
    return (coarse + remainder) * factor


def _expand_product(x_left: Tensor, x_right: Tensor, c_left: Tensor, c_right: Tensor) -> Tensor:
    """Return `(x_left − c_left) · (x_right − c_right)` for every pair, by one matrix product."""
    x_terms = (x_left * x_right).sum(-1, keepdim=True)
    c_terms = (c_left * c_right).sum(-1, keepdim=True)
    if x_left is x_right:
        rows, columns = [x_left], [c_left * -2]
    else:
        rows, columns = [x_left, x_right], [-c_right, -c_left]
    rows += [x_terms, torch.ones_like(x_terms)]
    columns += [torch.ones_like(c_terms), c_terms]
    return torch.cat(rows, -1) @ torch.cat(columns, -1).mT


def _clamp_arguments(u: Tensor, basis: Basis) -> Tensor:
    return F.hardtanh(u, -MAX_ARGUMENT, MAX_ARGUMENT) if basis.decays else u


def _clamp_coordinates(x: Tensor, parameters: RBFParameters, inplace: bool = False) -> Tensor:
    """Keep ‖x‖² finite, so that a row out of every centre's reach has a gradient of zero."""
    if not parameters.basis.decays:
        return x
    limit = _get_max_coordinate(parameters)
    return F.hardtanh(x, -limit, limit, inplace)


def _get_max_coordinate(parameters: RBFParameters) -> float:
    return math.sqrt(torch.finfo(parameters.dtype).max / parameters.centers.shape[-1]) / 4
