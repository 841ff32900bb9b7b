"""The terms of u = scale · ‖A (x − c)‖², where each centre has a whitening matrix A.

A is lower triangular, and AᵀA is the inverse of the centre's covariance. A symmetric matrix is
packed as its upper triangle, so that u is still one product, with the quadratic features of x.
"""

import torch
from torch import Tensor

from rbf_torch.ops.precision import multiply_unrounded

# A row has D(D + 1) / 2 quadratic features, and a centre D² parameters.
MAX_FEATURE_COUNT = 128


def count_quadratic_features(feature_count: int) -> int:
    return feature_count * (feature_count + 1) // 2


def expand_quadratic_form(x: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features of `x` and the coefficients whose product is `xᵀ · matrix · x`."""
    feature_count = x.shape[-1]
    first, second = _make_pair_indices(feature_count, x.device)
    coefficients = matrices.flatten(-2)[..., first * feature_count + second]
    # Slices are several times faster than a gather along the last axis.
    features = [x[..., index : index + 1] * x[..., index:] for index in range(feature_count)]
    return torch.cat(features, -1), torch.where(first == second, coefficients, 2 * coefficients)


def backpropagate_features(x: Tensor, grad_features: Tensor) -> Tensor:
    """Return the gradient of `x` from that of its quadratic features."""
    grad_x, sizes = torch.zeros_like(x), list(range(x.shape[-1], 0, -1))
    for index, grad in enumerate(grad_features.split(sizes, -1)):
        grad_x[..., index:].addcmul_(grad, x[..., index : index + 1])
        grad_x[..., index] += torch.linalg.vecdot(grad, x[..., index:])
    return grad_x


def unpack_symmetric(packed: Tensor, feature_count: int) -> Tensor:
    """Map upper triangles, `(*, D(D + 1) / 2)`, to symmetric matrices, `(*, D, D)`."""
    first, second = _make_pair_indices(feature_count, packed.device)
    index = first.new_empty(feature_count, feature_count)
    index[first, second] = index[second, first] = torch.arange(len(first), device=packed.device)
    return packed[..., index]


def multiply_vectors(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Return each of `matrices`, `(*, D, D)`, times its own of `vectors`, `(*, D)`."""
    return (matrices * vectors.unsqueeze(-2)).sum(-1)


def whiten_differences(differences: Tensor, whitening: Tensor) -> Tensor:
    """Map x − c, `(*, N, M, D)`, to A (x − c), `(*, M, N, D)`."""
    return multiply_unrounded(differences.transpose(-3, -2), whitening.mT)


def invert_whitening(whitening: Tensor) -> Tensor:
    """Return A⁻¹, the lower Cholesky factor of the covariance."""
    identity = torch.eye(whitening.shape[-1], dtype=whitening.dtype, device=whitening.device)
    return torch.linalg.solve_triangular(whitening, identity, upper=False)


def bound_whitened_offsets(offsets: Tensor, whitening: Tensor) -> Tensor:
    """Bound `|A| |x|` for the x within one standard deviation of the centres at `offsets`.

    Along a long, rotated axis the terms of the product are far larger than their sum.
    """
    deviations = torch.linalg.vector_norm(invert_whitening(whitening), dim=-1)
    return multiply_vectors(whitening.abs(), offsets.abs() + deviations)


def _make_pair_indices(feature_count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of an upper triangle, from ops that every exporter has."""
    index = torch.arange(feature_count, device=device)
    first = [index[row].expand(feature_count - row) for row in range(feature_count)]
    return torch.cat(first), torch.cat([index[row:] for row in range(feature_count)])
