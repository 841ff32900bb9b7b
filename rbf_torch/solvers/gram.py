"""The fast method: a Gram matrix, with an estimate of how far its rounding can be trusted."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch.ops.matmul import (
    add_lower_gram,
    contraction,
    is_gram_rounding_biased,
    mirrored,
    subtract_product,
)
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.solvers.solution import (
    Solution,
    Summary,
    largest_eigenvalue,
    remove_null_components,
)
from rbf_torch.solvers.spectrum import Spectrum

# The spectral norm of the rounding error, in units of ε · √(largest · sum of the diagonal / tiles).
# In float32 at most 0.3 was measured, from narrow to wide Gaussians, and 0.4 in a simulation of
# an A100's tensor cores.
NOISE_IN_EPS = {torch.float32: 0.75, torch.float64: 4.0}
# A float64 total is itself rounded, however many tiles it has.
MAX_AVERAGED_TILES = {torch.float32: math.inf, torch.float64: 1}
# From here on it pays to leave out the products of one target with another, which nothing reads.
MANY_TARGETS = 64
# A float64 product, eigendecomposition or Cholesky factorisation moves a zero eigenvalue by a few ε
# of the largest, in a direction that depends on the device. Rank is decided well above that.
RANK_TOLERANCE = 64 * torch.finfo(torch.float64).eps


class GramSum:
    """Adds up the float64 Gram matrix of tiles of columns, with the design's in `design_rows`.

    A float32 product loses whatever lies 1e7 below the design's strongest direction. So the
    strong `directions`, `(M, r)`, are split off as columns of their own before the product, and
    are put back afterwards in float64.
    """

    def __init__(self, total: Tensor, design_rows: slice, directions: Tensor | None) -> None:
        self.design_rows, self.directions = design_rows, directions
        self.n_spare = 0 if directions is None else directions.shape[1]
        self._total = total.new_zeros(len(total) + self.n_spare, len(total) + self.n_spare)
        self._tiles, self._dtype = 0, torch.float64

    def add(self, columns: Tensor) -> None:
        """`columns`, `(K + n_spare, n)`, is overwritten."""
        if self.directions is not None:
            design, strong = columns[self.design_rows], columns[-self.n_spare :]
            strong.copy_(contraction(self.directions, design, n_rows=design.shape[1]))
            subtract_product(design, self.directions, strong)
        first, last = self.design_rows.stop, len(columns) - self.n_spare
        if last - first < MANY_TARGETS:
            add_lower_gram(self._total, columns, len(columns))
        else:
            add_lower_gram(self._total, columns, first)
            squares = torch.linalg.vector_norm(columns[first:last], dim=1).square_()
            self._total.diagonal()[first:last] += squares.to(self._total.device)
            self._total[last:, first:] += (columns[last:] @ columns[first:].T).to(
                self._total.device
            )
        self._tiles += not is_gram_rounding_biased(columns)
        self._dtype = columns.dtype

    def result(self) -> tuple[Tensor, float]:
        """The Gram matrix, and the norm of the rounding error in its design block."""
        total, size = mirrored(self._total), len(self._total) - self.n_spare
        diagonal = total.diagonal()[self.design_rows]
        tiles = min(max(self._tiles, 1), MAX_AVERAGED_TILES[self._dtype])
        scale = float((diagonal.max() * diagonal.sum() / tiles).sqrt())
        if self.directions is not None:
            directions = cast_to_float64(self.directions)
            total[self.design_rows].addmm_(directions, total[size:].clone())
            total[:, self.design_rows] += total[:, size:] @ directions.T
        return total[:size, :size], NOISE_IN_EPS[self._dtype] * torch.finfo(self._dtype).eps * scale


class Estimate(NamedTuple):
    """A solution from a Gram matrix, and how much rounding may have cost it."""

    solution: Solution
    # The matrix's rounding error over the weakest direction that the solution relies on.
    doubt: float
    # The expected rise in squared error, as a share of that error.
    excess: float
    # Whether cross-validation could tell the ridges apart.
    ridge_is_sure: bool
    precondition: Callable[[Tensor], Tensor]


class Normal:
    """Normal equations from the Gram matrix of `[design, targets]`, centred if there is a bias."""

    def __init__(self, gram: Tensor, summary: Summary, noise: float) -> None:
        count = len(summary.design_mean)
        self.matrix, self.rhs = gram[:count, :count], gram[:count, count:]
        self.target_squares = gram.diagonal()[count:]
        self.summary, self.noise = summary, noise
        means = summary.design_mean * math.sqrt(summary.total_weight)
        self.largest = largest_eigenvalue(self.matrix, is_gram=True, extra_row=means)
        self.floor = summary.cutoff**2 * self.largest

    @cached_property
    def resolution(self) -> float:
        """The bound on a computed eigenvalue whose exact value is zero."""
        return self.noise + RANK_TOLERANCE * largest_eigenvalue(self.matrix, is_gram=True)

    def compute_spectrum(self, noise_margin: float = 2.0) -> Spectrum:
        """Its `min_ridge` keeps every eigenvalue `noise_margin` times above the rounding error."""
        eigenvalues, eigenvectors = torch.linalg.eigh(self.matrix)
        eigenvalues = eigenvalues.clamp(min=0)
        min_eigenvalue = max(noise_margin * self.noise, self.resolution)
        return Spectrum(
            eigenvalues=eigenvalues,
            eigenvectors=eigenvectors,
            projections=eigenvectors.T @ self.rhs,
            target_squares=self.target_squares,
            summary=self.summary,
            largest_eigenvalue=self.largest,
            min_ridge=max(min_eigenvalue - float(eigenvalues[0]), self.floor, 1e-300),
        )

    def solve(self, ridge: float | str, may_truncate: bool = True) -> Estimate | None:
        """None if directions would have to be dropped, and `may_truncate` forbids that."""
        if isinstance(ridge, str):
            spectrum = self.compute_spectrum()
            selection = spectrum.select_ridge()
            estimate = self._solve_by_spectrum(spectrum, selection.ridge)
            return estimate._replace(ridge_is_sure=selection.is_resolved and estimate.ridge_is_sure)
        # Where the ridge alone is lost in the noise, a factor still serves as a preconditioner.
        is_preconditioner = not may_truncate and ridge > self.floor
        for shift in (ridge, self.noise) if is_preconditioner and ridge < self.noise else (ridge,):
            if (factor := cholesky(self.matrix, shift)) is not None:
                weakest = max(smallest_eigenvalue(factor) - shift + ridge, ridge)
                # Rounding can make a singular matrix definite, so a factor does not prove the rank.
                if is_preconditioner or weakest > max(self.floor, self.resolution):
                    return self._estimate(solver(factor), ridge, len(factor), weakest)
        return self._solve_by_spectrum(self.compute_spectrum(), ridge) if may_truncate else None

    def solve_equilibrated(self, ridge: float | str) -> Solution:
        """Solve with the columns scaled, so that their units have no effect on the rank."""
        if isinstance(ridge, str):
            ridge = self.compute_spectrum().select_ridge().ridge
        summary, column_count = self.summary, len(self.matrix)
        # A column that varies only by the rounding of its mean must not be scaled up to length one.
        rounding = summary.total_weight * (summary.cutoff * summary.design_mean).square()
        squares = self.matrix.diagonal() + ridge + rounding / RANK_TOLERANCE
        scale = torch.where(squares > 0, squares.sqrt(), 1.0)[:, None]
        gram = torch.diag(torch.cat([ridge / scale[:, 0].square(), self.target_squares]))
        gram[:column_count] += torch.cat([self.matrix / scale.T, self.rhs], 1) / scale
        noise = NOISE_IN_EPS[gram.dtype] * torch.finfo(gram.dtype).eps * math.sqrt(column_count)
        scaled = Normal(
            gram, summary._replace(design_mean=summary.design_mean / scale[:, 0]), noise
        )
        estimate = scaled.solve(0.0)
        assert estimate is not None
        weight, rank = estimate.solution.weight / scale, estimate.solution.report.rank
        if 0 < rank < column_count:
            null_space = scaled.compute_spectrum().eigenvectors[:, : column_count - rank]
            weight = remove_null_components(weight, null_space / scale)
        return summary.solution(weight, "gram", ridge, rank, self.compute_errors(weight, ridge))

    def compute_errors(self, weight: Tensor, ridge: float) -> Tensor:
        """The squared training error of each output, `(T,)`, if `weight` solves for `ridge`."""
        return self.target_squares - (weight * self.rhs).sum(0) - ridge * weight.square().sum(0)

    def _solve_by_spectrum(self, spectrum: Spectrum, ridge: float) -> Estimate:
        values, vectors = spectrum.eigenvalues + ridge, spectrum.eigenvectors
        is_kept = values > max(self.floor, self.resolution)
        inverse = torch.where(is_kept, 1 / values, 0.0)[:, None]
        weakest = max(float(values[0]), self.floor)
        return self._estimate(
            lambda rhs: vectors @ (inverse * (vectors.T @ rhs)), ridge, int(is_kept.sum()), weakest
        )

    def _estimate(
        self, precondition: Callable[[Tensor], Tensor], ridge: float, rank: int, weakest: float
    ) -> Estimate:
        weight = precondition(self.rhs)
        lengths = weight.square().sum(0)
        error = self.compute_errors(weight, ridge)
        tiny = torch.finfo(error.dtype).tiny
        doubt = self.noise / max(weakest, tiny)
        # A random symmetric error of norm `noise` has entries of about noise / (2√M).
        blur = self.noise / (2 * math.sqrt(len(weight))) * lengths
        blur += self.noise / max(self.largest, tiny) * self.target_squares
        share = float((blur / error.clamp(min=tiny)).max())
        solution = self.summary.solution(weight, "gram", ridge, rank, error)
        return Estimate(
            solution, doubt, doubt * share * len(weight) ** 0.5, share < 1e-3, precondition
        )


def cholesky(matrix: Tensor, shift: float) -> Tensor | None:
    """The lower factor of `matrix + shift · I`, or None if there is none."""
    shifted = matrix.clone(memory_format=torch.contiguous_format)
    shifted.diagonal().add_(shift)
    factor, failed = torch.linalg.cholesky_ex(shifted)
    return None if failed else factor


def solver(factor: Tensor) -> Callable[[Tensor], Tensor]:
    def solve(rhs: Tensor) -> Tensor:
        # `cholesky_solve` would copy the whole factor at every call.
        half = torch.linalg.solve_triangular(factor, rhs, upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True)

    return solve


def smallest_eigenvalue(factor: Tensor) -> float:
    """By inverse iteration, from a fixed start that favours no direction."""
    vector = torch.arange(len(factor), dtype=factor.dtype, device=factor.device)[:, None]
    vector, solve = (vector + 1).square().sin(), solver(factor)
    for _ in range(4):
        vector = solve(vector / vector.norm())
    return float(1 / vector.norm())
