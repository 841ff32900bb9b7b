"""The reference method: QR by tiles, then `torch.linalg.lstsq` on the small triangle."""

import math

import torch
from torch import Tensor

from rbf_torch.solvers.solution import (
    Solution,
    Summary,
    largest_eigenvalue,
    remove_null_components,
)
from rbf_torch.solvers.spectrum import SingularSpectrum


def absorb(triangle: Tensor, rows: Tensor) -> Tensor:
    """The square triangle R whose RᵀR is that of `triangle` stacked on `rows`."""
    # Stacked column-major, which is how LAPACK wants it.
    return torch.linalg.qr(torch.cat([triangle.T, rows.T], 1).T, mode="r").R


def solve(triangle: Tensor, summary: Summary, ridge: float | str, scale_columns: bool) -> Solution:
    """`triangle` is R of `[design, targets]`, with their means removed if there is a bias."""
    count = len(summary.design_mean)
    # The only driver that CUDA has assumes full rank and fails silently, so this runs on the CPU.
    design, targets = triangle[:, :count].cpu(), triangle[:, count:].cpu()
    means = summary.design_mean.cpu() * math.sqrt(summary.total_weight)
    if isinstance(ridge, str):
        ridge = _compute_spectrum(design, targets, means, summary).select_ridge().ridge
    a, b = design[:count], targets[:count]
    if ridge > 0:
        a = torch.cat([a, torch.diag(a.new_full((count,), math.sqrt(ridge)))])
        b = torch.cat([b, torch.zeros_like(b)])
    scale = torch.hypot(a.norm(dim=0), means) if scale_columns else torch.ones_like(means)
    scale = torch.where(scale > 0, scale, 1.0)
    weight, rank = _truncated(a / scale, b, means / scale, summary.cutoff)
    weight = weight / scale[:, None]
    if scale_columns and 0 < rank < count:
        # The shortest solution in the user's units, not in the scaled ones.
        null_space = torch.linalg.svd(a / scale, full_matrices=False).Vh[rank:].T
        weight = remove_null_components(weight, null_space / scale[:, None])
    squared_error = (design @ weight - targets).square().sum(0)
    return summary.solution(weight.to(triangle.device), "lstsq", ridge, rank, squared_error)


def _truncated(a: Tensor, b: Tensor, means: Tensor, cutoff: float) -> tuple[Tensor, int]:
    # Rounding is relative to the design as it was before its means were removed.
    centered = largest_eigenvalue(a, is_gram=False)
    noise = cutoff**2 * largest_eigenvalue(a, is_gram=False, extra_row=means)
    if centered <= noise:
        return b.new_zeros(a.shape[1], b.shape[1]), 0
    result = torch.linalg.lstsq(a, b, rcond=math.sqrt(noise / centered), driver="gelsd")
    return result.solution, int(result.rank)


def _compute_spectrum(
    design: Tensor, targets: Tensor, means: Tensor, summary: Summary
) -> SingularSpectrum:
    column_count = design.shape[1]
    left, singular_values, right = torch.linalg.svd(design[:column_count])
    singular_values = singular_values.flip(0)
    coordinates = (left.T @ targets[:column_count]).flip(0)
    return SingularSpectrum(
        eigenvalues=singular_values.square(),
        eigenvectors=right.flip(0).T,
        projections=singular_values[:, None] * coordinates,
        target_squares=targets.square().sum(0),
        summary=summary,
        largest_eigenvalue=largest_eigenvalue(design, is_gram=False, extra_row=means),
        min_ridge=0.0,
        coordinates=coordinates,
        residual_squares=targets[column_count:].square().sum(0),
    )
