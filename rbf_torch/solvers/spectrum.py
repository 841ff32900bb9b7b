"""The eigendecomposition of a least-squares problem, and the selection of its ridge."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch.solvers.solution import MIN_CUTOFF, Summary

RIDGES_PER_DECADE = 4
# The smallest automatic ridge is this factor above the rounding cut-off, so that the weights stay
# small enough for the dtype that predicts. The largest is this factor above the top eigenvalue.
GRID_MARGIN = 100.0
# Plain GCV sometimes all but interpolates noise when rows are few. Counting each degree of
# freedom 1.4 times is the usual cure (Kim and Gu, 2004).
DEGREE_OF_FREEDOM_COST = 1.4


class RidgeSelection(NamedTuple):
    ridge: float
    # False if a smaller ridge might score better, but the spectrum is too inexact to tell.
    is_resolved: bool


@dataclass(frozen=True)
class Spectrum:
    """`ΦᵀΦ = V diag(λ) Vᵀ`, from which the solution and the error at any ridge follow cheaply."""

    eigenvalues: Tensor  # λ, (M,), ascending and not negative
    eigenvectors: Tensor  # V, (M, M)
    projections: Tensor  # Vᵀ Φᵀ y, (M, T)
    target_squares: Tensor  # ‖y‖², (T,)
    summary: Summary
    largest_eigenvalue: float  # of ΦᵀΦ before the means were removed
    min_ridge: float  # with a smaller ridge, the rounding error of λ would decide the solution

    def compute_inverses(self, ridges: Tensor) -> Tensor:
        """`1 / (λ + ridge)`, `(M, R)`, for `ridges`, `(R,)`."""
        return 1 / (self.eigenvalues[:, None] + ridges)

    def compute_squared_errors(self, ridges: Tensor) -> Tensor:
        """The training error of each output, `(R, T)`, for `ridges`, `(R,)`."""
        gains = (self.eigenvalues[:, None] + 2 * ridges) * self.compute_inverses(ridges).square()
        return self.target_squares - gains.T @ self.projections.square()

    def compute_gcv_scores(self, ridges: Tensor) -> Tensor:
        """The logarithm of generalised cross-validation, `(R,)`, for descending `ridges`."""
        summary, errors = self.summary, self.compute_squared_errors(ridges)
        freedom = self.eigenvalues @ self.compute_inverses(ridges)
        spare_rows = summary.n_rows - summary.has_bias - DEGREE_OF_FREEDOM_COST * freedom
        # An error below rounding is no gain.
        floor = errors[0].abs() * summary.cutoff**2 + torch.finfo(ridges.dtype).tiny
        # Logarithms weight outputs equally in any units. Constant outputs would dilute their mean.
        rounding = MIN_CUTOFF * summary.target_mean.to(errors.device)
        is_varying = self.target_squares > summary.total_weight * rounding.square()
        log_errors = torch.where(is_varying, errors.maximum(floor).log(), 0.0)
        mean_log_error = log_errors.sum(1) / is_varying.sum().clamp(min=1)
        return mean_log_error - 2 * spare_rows.clamp(min=0).log()

    def select_ridge(
        self,
        compute_scores: Callable[[Tensor], Tensor] | None = None,
        *,
        stride: int = 1,
        max_decades: int | None = None,
        min_gain: float = -math.inf,
    ) -> RidgeSelection:
        """Return the ridge with the lowest score; of equal ones, the largest.

        Args:
            compute_scores: Maps descending ridges, `(R,)`, to the logarithms of their validation
                errors, `(R,)`. The default is `compute_gcv_scores`.
            stride, max_decades: Thin and shorten the grid, for a score that is expensive.
            min_gain: If the last ridge above `min_ridge` lowers the score by less than this,
                smaller ridges are taken to gain nothing.
        """
        grid = self._make_ridge_grid()[: max_decades and max_decades * RIDGES_PER_DECADE : stride]
        ridges = grid[grid >= min(self.min_ridge, float(grid[0]))]
        if len(ridges) == 1:
            return RidgeSelection(float(ridges[0]), len(grid) == 1)
        scores = (compute_scores or self.compute_gcv_scores)(ridges)
        index = int(scores.argmin())
        is_truncated = index == len(ridges) - 1 and len(ridges) < len(grid)
        is_resolved = not is_truncated or bool(scores[-2] - scores[-1] < min_gain)
        return RidgeSelection(float(ridges[index]), is_resolved)

    def _make_ridge_grid(self) -> Tensor:
        """Descending multiples of the mean weight, so that the weights' scale has no effect."""
        # Rounded, so that every method has the same grid whatever its order of summation.
        mantissa, exponent = math.frexp(self.summary.mean_weight)
        unit = math.ldexp(round(mantissa * 2**24), exponent - 24)
        top = math.log10(self.largest_eigenvalue / unit) if self.largest_eigenvalue > 0 else 0.0
        cutoff = self.summary.cutoff
        first, last = (
            math.ceil(RIDGES_PER_DECADE * (top + math.log10(factor)))
            for factor in (GRID_MARGIN, min(GRID_MARGIN * cutoff**2, cutoff / GRID_MARGIN))
        )
        steps = range(first, last - 1, -1)
        return self.eigenvalues.new_tensor([unit * 10 ** (s / RIDGES_PER_DECADE) for s in steps])


@dataclass(frozen=True)
class SingularSpectrum(Spectrum):
    """A spectrum from `Φ = U diag(√λ) Vᵀ`, whose errors are sums and so do not cancel."""

    coordinates: Tensor  # Uᵀ y, (M, T)
    residual_squares: Tensor  # ‖y − U Uᵀ y‖², (T,)

    def compute_squared_errors(self, ridges: Tensor) -> Tensor:
        shrinkage = (ridges * self.compute_inverses(ridges)).square()
        return shrinkage.T @ self.coordinates.square() + self.residual_squares
