"""What the torch engines share: the basis of a tile, and the chain rule back to the inputs."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops.matmul import contraction, product
from rbf_torch.ops.rbf import covariance, distances
from rbf_torch.ops.rbf.distances import AugmentedInputs
from rbf_torch.ops.rbf.parameters import RBFParameters, get_log_sigma_range
from rbf_torch.ops.rbf.reference import compute_row_totals

# Powers of two that leave room for the gradient that multiplies an activation.
SUBNORMAL_MARGIN = 26


def evaluate_basis(s: Any, parameters: RBFParameters) -> Tensor:
    """Return the activations for a tile of the basis's argument."""
    basis = parameters.basis
    if not parameters.normalize:
        return basis.value(s)
    if basis.log2 is None:
        phi = basis.value(s)
    else:
        exponent = basis.log2(s)
        exponent = exponent.sub_(exponent.amax(-1, keepdim=True))
        # A product with subnormal terms takes ten times as long on a CPU, so they become zero.
        min_exponent = math.log2(torch.finfo(exponent.dtype).tiny) + SUBNORMAL_MARGIN
        phi = torch.threshold_(exponent, min_exponent, -math.inf).exp2_()
    return phi.div_(compute_row_totals(phi))


def backpropagate_basis(
    s: Tensor | None,
    phi: Tensor,
    grad: Tensor,
    parameters: RBFParameters,
    get_buffer: Callable[[str], Tensor],
    recompute_argument: Callable[[str], Tensor],
) -> Tensor:
    """Return the gradient of u over the basis's gain, from that of the activations `phi`.

    Both functions take the name of a buffer with the shape of `phi`.
    """
    basis, out = parameters.basis, get_buffer("gradient")
    assert basis.slope is not None
    if not parameters.normalize:
        return torch.mul(basis.slope(s, phi, out), grad, out=out)
    torch.sub(grad, torch.mul(grad, phi, out=out).sum(-1, keepdim=True), out=out)
    if basis.log2 is None:
        s = recompute_argument("recomputed")
        phi = basis.value(s)
        out.div_(compute_row_totals(phi))
    return out.mul_(basis.slope(s, phi, get_buffer("derivative")))


def convert_gradient(grad_log_sigma: Tensor, parameters: RBFParameters) -> Tensor:
    """Return the gradient of the stored width. `grad_log_sigma` may be overwritten."""
    width = parameters.width
    if not parameters.is_log_width:
        return grad_log_sigma.div_(width)
    limits = get_log_sigma_range(parameters.dtype)
    return torch.ops.aten.hardtanh_backward.default(grad_log_sigma, width, *limits)


def backpropagate_product(
    parameters: RBFParameters,
    inputs: AugmentedInputs,
    tiles: Iterable[tuple[slice, Tensor]],
    needs_grad: tuple[bool, ...],
) -> tuple[Any, Any, Any]:
    """Return the gradients of x, the centres and the width, from that of u in each tile."""
    rows, columns, centers, factor = inputs
    feature_count, gain = centers.shape[-1], parameters.basis.gain
    # Widths per feature are part of the rows' sum of squares as well as of the columns.
    has_row_widths = factor.shape[-2] == 1 < factor.shape[-1]
    dtype = parameters.dtype if parameters.precision == "wide_values" else rows.dtype
    cast_rows = rows.to(dtype)
    cast_columns = columns.mT.to(dtype).contiguous() if needs_grad[0] else None
    grad_rows, moments = torch.empty_like(rows), cast_rows.new_zeros(columns.mT.shape)
    for tile, grad_u in tiles:
        grad_u = grad_u.to(dtype)
        if cast_columns is not None:
            grad_rows[..., tile, :] = product(grad_u, cast_columns)
        elif has_row_widths:
            grad_rows[..., tile, feature_count] = grad_u.sum(-1)
        if needs_grad[1] or needs_grad[2]:
            moments += contraction(cast_rows[..., tile, :], grad_u)
    sizes = feature_count, rows.shape[-1] - feature_count - 1, 1
    x, (grad_linear, grad_squares, _) = rows[..., :feature_count], grad_rows.split(sizes, -1)
    first_moment, second_moment, total = moments.mT.split(sizes, -1)
    residual = centers * total - first_moment
    grad_x = grad_centers = grad_width = None
    if needs_grad[0] and parameters.has_covariances:
        grad_x = covariance.backpropagate_features(x, grad_squares).add_(grad_linear).mul_(gain)
    elif needs_grad[0]:
        scale = grad_squares * factor if has_row_widths else grad_squares
        grad_x = torch.addcmul(grad_linear, x, scale, value=2).mul_(gain)
    if needs_grad[1]:
        grad_centers = distances.apply_factor(factor, residual).mul_(2 * gain)
    # Both branches expand Σ grad_u · (x − c)².
    if needs_grad[2] and parameters.has_covariances:
        scatter = centers.unsqueeze(-1) * residual.unsqueeze(-2)
        scatter -= first_moment.unsqueeze(-1) * centers.unsqueeze(-2)
        scatter += covariance.unpack_symmetric(second_moment, feature_count)
        grad_width = parameters.width.to(scatter.dtype) @ scatter
        grad_width *= 2 * gain * parameters.basis.scale
    elif needs_grad[2]:
        moment = centers * (residual - first_moment)
        if has_row_widths:
            moment = moment.sum(-2, keepdim=True) + grad_squares.mT @ (x * x)
        else:
            moment = moment.sum_to_size(second_moment.shape) + second_moment
        grad_log_sigma = moment.sum_to_size(factor.shape).mul_(factor).mul_(-2 * gain)
        grad_width = convert_gradient(grad_log_sigma, parameters)
    return grad_x, grad_centers, grad_width
