"""A covariance for each centre, as widths σ and a shear S: A = (I + S) / σ whitens x − c.

S is strictly lower triangular, so A is invertible and the covariance (AᵀA)⁻¹ is positive definite
for any values. S has no units, so one learning rate suits it at any scale of the data.
"""

from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.ops.rbf import covariance

# A matrix that was computed in float32 is symmetric to this fraction of √(Σ_ii · Σ_jj).
SYMMETRY_TOLERANCE = 1e-4


def check_size(center_shape: tuple[int, ...]) -> None:
    """Refuse centres with more features than a full covariance is meant for."""
    center_count, feature_count = torch.Size(center_shape[:-1]).numel(), center_shape[-1]
    if feature_count > covariance.MAX_FEATURE_COUNT:
        parameter_bytes = 4 * center_count * feature_count**2
        row_bytes = 4 * covariance.count_quadratic_features(feature_count)
        raise checks.make_argument_error(
            "in_features",
            f"at most {covariance.MAX_FEATURE_COUNT} in a group for sigma_per='center_covariance'",
            f"{feature_count}, which would need {parameter_bytes / 1e6:,.1f} MB of memory for "
            f"the covariances and {row_bytes / 1e3:,.0f} MB for every 1,000 rows",
            "Project the features down, raise groups, or use sigma_per='center_feature'",
        )


def compute_whitening(sigma: Tensor, shear: Tensor) -> Tensor:
    """Map σ, `(*, D)`, and `shear`, `(*, D, D)`, to A. Only the lower triangle is read."""
    identity = torch.eye(shear.shape[-1], dtype=sigma.dtype, device=sigma.device)
    return (shear.to(sigma.dtype).tril(-1) + identity) / sigma.unsqueeze(-2)


def compute_covariance(sigma: Tensor, shear: Tensor) -> Tensor:
    factor = covariance.invert_whitening(compute_whitening(sigma, shear))
    return factor @ factor.mT


def decompose_covariance(value: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return float64 σ and shear for a user's matrix, or for matrices of `shape`."""
    matrices = convert_to_tensor("covariance", value).cpu().double()
    if matrices.shape not in (shape, shape[-2:]):
        expected = f"shape {shape} or {shape[-2:]}"
        raise checks.make_argument_error("covariance", expected, tuple(matrices.shape))
    factor, failure = torch.linalg.cholesky_ex(matrices)
    deviations = matrices.diagonal(0, -2, -1).sqrt()
    tolerance = SYMMETRY_TOLERANCE * deviations.unsqueeze(-1) * deviations.unsqueeze(-2)
    is_symmetric = ((matrices - matrices.mT).abs() <= tolerance).flatten(-2).all(-1)
    if (is_invalid := (failure != 0) | ~is_symmetric).any():
        index = int(is_invalid.flatten().byte().argmax())
        expected = "symmetric positive definite matrices"
        raise checks.make_argument_error("covariance", expected, f"another at index {index}")
    sigma = factor.diagonal(0, -2, -1)
    return sigma, (covariance.invert_whitening(factor) * sigma.unsqueeze(-2)).tril(-1)
