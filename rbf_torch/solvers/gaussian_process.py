"""The terms of a Gaussian process's marginal and leave-one-out likelihoods."""

from typing import Any

import torch
from torch import Tensor


class _LikelihoodTerms(torch.autograd.Function):
    """Its backward pass takes one product of n³, where autograd's would take five."""

    @staticmethod
    def forward(context: Any, covariance: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor, failure = torch.linalg.cholesky_ex(covariance)
        factor = factor.where(failure == 0, 1.0)
        # A product with the inverse would lose the digits that a noise-free fit depends on.
        inverse, coefficients = torch.cholesky_inverse(factor), torch.cholesky_solve(y, factor)
        context.save_for_backward(inverse, coefficients)
        log_determinant = torch.where(failure == 0, 2 * factor.diagonal().log().sum(), torch.nan)
        return coefficients, inverse.diagonal().clone(), log_determinant

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        inverse, coefficients = context.saved_tensors
        grad_coefficients, grad_diagonal, grad_log_determinant = gradients
        gradient = (inverse * grad_log_determinant).addmm_(
            inverse * grad_diagonal, inverse, alpha=-1
        )
        return gradient.addmm_(inverse @ grad_coefficients, coefficients.T, alpha=-1), None


def compute_likelihood_terms(covariance: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `K⁻¹ y`, `(n, T)`, the diagonal of `K⁻¹`, and `log det K`, differentiable in K.

    The first over the second is the leave-one-out residual. The last is NaN if K, `(n, n)`, is
    not positive definite.
    """
    return _LikelihoodTerms.apply(covariance, y)
