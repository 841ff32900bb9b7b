"""Least squares for a batch of designs that are stored whole, with columns in any units.

A well-conditioned problem is solved from its Gram matrix, together with the rest of the batch. Any
other takes the reference method. A wide design A uses the smaller matrix AAᵀ in place of AᵀA.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch.ops.matmul import add_lower_gram
from rbf_torch.ops.precision import cast_to_float64, get_float64_device
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.solvers.solution import remove_null_components
from rbf_torch.solvers.state import LeastSquares, require_room

# Up to this condition number of the Gram matrix, one correction squares an error of 1e-8.
MAX_CONDITION = 1e8
# Sums of squares below this have lost digits to underflow.
MIN_SQUARES = 1e-200
# From this many columns on, a call for each problem that skips the upper triangle is faster.
MIN_BANDED_COLUMNS = 128


class DenseSolution(NamedTuple):
    """Float64 results for B problems. H is the Gram matrix plus the ridge, `(K, K)`."""

    weight: Tensor  # (B, M, T)
    ridge: Tensor  # (B,)
    factor: Tensor  # (B, K, K): F, with F Fᵀ the pseudo-inverse of H
    is_singular: Tensor  # (B,)


def orient_design(design: Tensor) -> Tensor:
    """Return `design` or its transpose, whichever is at least as tall as wide."""
    return design.mT if design.shape[-2] < design.shape[-1] else design


@torch.no_grad()
def solve_batch(
    design: Tensor, y: Tensor, ridge: Tensor | None, needs_factor: bool
) -> DenseSolution:
    """Solve for `(B, N, M)` and `(B, N, T)`, without a bias. A `ridge` of None cross-validates."""
    problem_count, _, size = orient_design(design).shape
    require_room(size, "gram", design.device, "columns")
    if ridge is None:
        like = cast_to_float64(y[:, :0])
        weight = like.new_empty(problem_count, design.shape[2], y.shape[2])
        ridges, factor = like.new_empty(problem_count), like.new_empty(problem_count, size, size)
        is_accurate = torch.zeros_like(ridges, dtype=torch.bool)
    else:
        ridges = ridge.clone()
        weight, factor, is_accurate = _solve_by_gram(design, y, ridges)
    is_singular = torch.zeros_like(is_accurate)
    for index in (~is_accurate).nonzero()[:, 0].tolist():
        state = LeastSquares(bias=False).update(design[index], y[index])
        weight[index], _, report = state.solve("auto" if ridge is None else float(ridge[index]))
        ridges[index], is_singular[index] = report.ridge, report.rank < size
        if needs_factor:
            factor[index] = _factorize_by_svd(design[index], report.ridge, min(report.rank, size))
    return DenseSolution(weight, ridges, factor, is_singular)


def _solve_by_gram(design: Tensor, y: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights, corrected once by their residual, F, and whether that was enough."""
    tall, y, ridge = orient_design(design), cast_to_float64(y), ridge[:, None, None]
    is_wide, (problem_count, length, size) = tall is not design, tall.shape
    device = get_float64_device(design.device)
    tiles = make_row_slices(length, problem_count * size, torch.float64, device, size)
    kept = cast_to_float64(tall) if len(tiles) == 1 else None

    def load_tile(tile: slice) -> Tensor:
        return cast_to_float64(tall[:, tile]) if kept is None else kept

    gram, rhs = y.new_zeros(problem_count, size, size), y.new_zeros(problem_count, y.shape[2], size)
    for tile in tiles:
        _add_gram(gram, rows := load_tile(tile))
        if not is_wide:
            rhs.baddbmm_(y[:, tile].mT, rows)
    gram.diagonal(0, 1, 2).add_(ridge[:, 0])
    factor, is_accurate = _invert_cholesky(gram)
    solution = factor @ (factor.mT @ (y if is_wide else rhs.mT))
    residual = (y if is_wide else 0) - ridge * solution
    for tile in tiles:
        rows = load_tile(tile)
        residual += (((0 if is_wide else y[:, tile]) - rows @ solution).mT @ rows).mT
    solution += factor @ (factor.mT @ residual)
    if is_wide:
        solution = torch.cat([load_tile(tile) @ solution for tile in tiles], 1)
    return solution, factor, is_accurate & solution.isfinite().flatten(1).all(1)


def _add_gram(total: Tensor, rows: Tensor) -> None:
    """Add `rowsᵀ rows` to at least the lower triangles of `total`."""
    if rows.shape[2] < MIN_BANDED_COLUMNS or not rows.is_cpu:
        total.baddbmm_(rows.mT, rows)
        return
    for problem_total, problem_rows in zip(total, rows):
        add_lower_gram(problem_total, problem_rows.T, rows.shape[2])


def _invert_cholesky(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Return F, and whether the matrix is well conditioned once its diagonal is scaled to one."""
    diagonal, size = gram.diagonal(0, 1, 2), gram.shape[1]
    lower, failure = torch.linalg.cholesky_ex(gram)
    identity = torch.eye(size, dtype=gram.dtype, device=gram.device)
    factor = torch.linalg.solve_triangular(lower, identity, upper=False).mT
    # No scaled eigenvalue is above `size`, or below the inverse of the scaled inverse's trace.
    condition = size * (torch.linalg.vector_norm(factor, dim=2).square() * diagonal).sum(1)
    is_accurate = (failure == 0) & (condition <= MAX_CONDITION) & (diagonal.amin(1) > MIN_SQUARES)
    return factor, is_accurate


def _factorize_by_svd(design: Tensor, ridge: float, rank: int) -> Tensor:
    """Return F for the `rank` directions that the reference method kept."""
    tall = cast_to_float64(orient_design(design))
    size = tall.shape[1]
    stacked = torch.cat([tall, torch.diag(tall.new_full((size,), ridge**0.5))])
    scale = stacked.norm(dim=0)
    scale = torch.where(scale > 0, scale, 1.0)
    _, singular_values, right = torch.linalg.svd(stacked / scale, full_matrices=False)
    directions = right.T / scale[:, None]
    factor = directions[:, :rank] / singular_values[:rank]
    factor = remove_null_components(factor, directions[:, rank:])
    return torch.nn.functional.pad(factor, (0, size - rank))
