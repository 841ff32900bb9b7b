"""The engine that takes plain differences, for inputs that are small or that a product would lose.

Inside it the axes are `(D, N, B, M)`. Sums over D are then vectorised, and the activations of the
groups of a layer lie side by side, as its output needs them.
"""

from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops.precision import full_precision
from rbf_torch.ops.rbf import chain_rule, covariance, distances
from rbf_torch.ops.rbf.parameters import RBFParameters


def get_row_size(parameters: RBFParameters, weight: Tensor | None, needs_grad: bool) -> int:
    return parameters.centers.numel()


def compute_outputs(
    x: Tensor, parameters: RBFParameters, weight: Tensor | None, needs_grad: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    """The state has the activations and the scaled differences."""
    scaled, inverse_sigma = _scale_differences(x, parameters)
    phi = chain_rule.evaluate_basis(_compute_argument(scaled, parameters), parameters)
    # In place, since autograd refuses writes to an output that is a view.
    phi = phi.transpose_(0, 1) if x.ndim == 3 else phi
    if weight is None:
        return phi, (phi, scaled, inverse_sigma)
    with full_precision(x.device):
        return phi @ weight.mT, (None, scaled, inverse_sigma)


def compute_gradients(
    x: Tensor,
    parameters: RBFParameters,
    weight: Tensor | None,
    state: tuple[Any, ...],
    grad: Tensor,
    needs_grad: tuple[bool, ...],
) -> tuple[Any, ...]:
    scaled, inverse_sigma = state[1:] or _scale_differences(x, parameters)
    s = phi = grad_weight = None
    if weight is not None or parameters.basis.slope_reads_s:
        s = _compute_argument(scaled, parameters)
    with full_precision(x.device):
        if weight is None:
            phi = state[0].movedim(-2, 0)
        else:
            phi = chain_rule.evaluate_basis(s, parameters)
            grad_weight, grad = grad.mT @ phi.movedim(0, -2), grad @ weight
        grad_u = chain_rule.backpropagate_basis(
            s,
            phi,
            grad.movedim(-2, 0),
            parameters,
            lambda _: torch.empty_like(phi),
            lambda _: _compute_argument(scaled, parameters),
        )
        # Fresh memory takes longer to fault in than to compute with, so buffers are reused.
        terms = grad_u.unsqueeze_(0).mul_(scaled) if len(scaled) == 1 else scaled * grad_u
        if parameters.has_covariances:
            gradients = _backpropagate_whitening(x, parameters, terms)
        else:
            gradients = _backpropagate_widths(parameters, scaled, inverse_sigma, terms, needs_grad)
    return *gradients, grad_weight


def _scale_differences(x: Tensor, parameters: RBFParameters) -> tuple[Tensor, Any]:
    """Return (x − c) / σ and 1 / σ, or A (x − c) and None."""
    if parameters.has_covariances:
        differences = distances.compute_differences(x, parameters)
        with full_precision(x.device):
            whitened = covariance.whiten_differences(differences, parameters.width)
        return whitened.movedim((-1, -2), (0, 1)), None
    rows = distances.prepare_rows(x, parameters).movedim((-1, -2), (0, 1)).unsqueeze(-1)
    centers, sigma = (
        values.to(parameters.dtype).movedim(-1, 0).unsqueeze(1).contiguous()
        for values in (parameters.centers, parameters.sigma)
    )
    scaled = centers.new_empty(*rows.shape[:-1], centers.shape[-1])
    inverse_sigma = sigma.reciprocal()
    return torch.sub(rows, centers, out=scaled).mul_(inverse_sigma), inverse_sigma


def _compute_argument(scaled: Tensor, parameters: RBFParameters) -> Tensor:
    basis = parameters.basis
    squares = torch.addcmul(scaled.new_zeros(()), scaled, scaled, value=basis.scale)
    u = squares.squeeze_(0) if len(squares) == 1 else squares.sum(0)
    if basis.decays and not parameters.is_plain_exponential:
        distances.clip_arguments(u, parameters, u)
    return basis.argument(u)


def _backpropagate_widths(
    parameters: RBFParameters,
    scaled: Tensor,
    inverse_sigma: Tensor,
    terms: Tensor,
    needs_grad: tuple[bool, ...],
) -> tuple[Any, Any, Any]:
    """`terms` is grad_u · (x − c) / σ, and is overwritten."""
    grad_x = grad_centers = grad_width = None
    factor = inverse_sigma * (-2 * parameters.basis.gain * parameters.basis.scale)
    terms *= factor
    if needs_grad[0]:
        # A sum along a short last axis takes three times as long as this product.
        grad_x = (terms @ terms.new_full(terms.shape[-1:], -1)).movedim((0, 1), (-1, -2))
    if needs_grad[1]:
        grad_centers = terms.sum(1).movedim(0, -1)
    if needs_grad[2]:
        grad_log_sigma = terms.mul_(scaled).sum_to_size(factor.shape).div_(inverse_sigma)
        grad_width = chain_rule.convert_gradient(grad_log_sigma[:, 0].movedim(0, -1), parameters)
    return grad_x, grad_centers, grad_width


def _backpropagate_whitening(
    x: Tensor, parameters: RBFParameters, terms: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`terms` is grad_u · A (x − c), and is overwritten."""
    terms = terms.mul_(2 * parameters.basis.gain * parameters.basis.scale).movedim((0, 1), (-1, -2))
    grad_whitening = terms.mT @ distances.compute_differences(x, parameters).transpose(-3, -2)
    terms = terms @ parameters.width
    return terms.sum(-3), terms.sum(-2).neg_(), grad_whitening
