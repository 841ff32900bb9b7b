"""A solve that also says what each row would have got had it been left out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rbf_torch.batches import Batch
from rbf_torch.ops.matmul import product
from rbf_torch.ops.precision import cast_like, cast_to_float64, full_precision
from rbf_torch.solvers.choice import MIN_SQUARE
from rbf_torch.solvers.gram import Normal
from rbf_torch.solvers.output_order import make_output_sketch
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.row_counts import HEAVY_RANK, NEGLIGIBLE_FRACTION
from rbf_torch.solvers.solution import Solution
from rbf_torch.solvers.spectrum import Spectrum

# Float32 products are used from this N · M² up, and trusted this far above their noise.
LARGE = 2**28
NOISE_MARGIN = 16.0
LEVERAGE_IN_EPS = 16.0
# Ridges are this many grid steps apart, and span at most this many decades.
RIDGE_STRIDE = 2
DECADES = 15
# Float64 is not worth its time for smaller ridges once a step has gained less than this share.
MIN_GAIN = 0.015
# Each ridge is scored on this many combinations of all outputs, so T does not multiply the cost.
SKETCH_COLUMNS = 32


def is_negligible(weight: Tensor) -> Tensor:
    """A mask of the rows that are too light to have a say in any choice."""
    heavy = weight.flatten().topk(min(HEAVY_RANK, len(weight))).values[-1]
    return weight < NEGLIGIBLE_FRACTION * heavy


def clip_weights(weight: Any) -> Any:
    """Weights for scoring. One very heavy row would turn a score into that row's luck."""
    if weight is None:
        return None
    counted = weight[~is_negligible(weight)]
    return weight.minimum(counted.median() * len(counted) ** 0.5)


class Validated(NamedTuple):
    solution: Solution
    outputs: Tensor  # (n, T): for each probe, the prediction of a fit without it


def solve(
    problem: Problem, probes: Batch, n_rows: int, ridge: float | str, folds: Tensor | None = None
) -> Validated:
    """`probes` are some of the problem's `n_rows`. `ridge="auto"` minimises their error.

    Each row of `folds` holds the indices of probes that are left out together, padded with −1.
    """
    is_large = problem.dtype == torch.float32 and n_rows * problem.n_columns**2 >= LARGE
    if is_large:
        normal = problem.state("gram", float32=True).normal_equations()
        if normal.matrix.isfinite().all() and normal.largest > MIN_SQUARE * n_rows:
            result, is_resolved = _solve_and_validate(problem, normal, probes, ridge, folds)
            if is_resolved:
                return result
    return _solve_and_validate(
        problem, problem.state("gram").normal_equations(), probes, ridge, folds
    )[0]


def _solve_and_validate(
    problem: Problem, normal: Normal, probes: Batch, ridge: float | str, folds: Tensor | None
) -> tuple[Validated, bool]:
    """Also returns whether `normal` is precise enough for the requested or the best ridge."""
    summary, spectrum = normal.summary, normal.compute_spectrum(NOISE_MARGIN)
    validator = _Validator(problem, spectrum, normal.noise, probes, folds)
    if isinstance(ridge, str):
        ridge, is_resolved = spectrum.select_ridge(
            validator.compute_scores, stride=RIDGE_STRIDE, max_decades=DECADES, min_gain=MIN_GAIN
        )
    else:
        ridge, is_resolved = max(ridge, spectrum.min_ridge), ridge >= spectrum.min_ridge
    ridges = spectrum.eigenvalues.new_tensor([ridge])
    weight = spectrum.eigenvectors @ (spectrum.compute_inverses(ridges) * spectrum.projections)
    errors = normal.compute_errors(weight, ridge)
    residuals = validator.compute_residuals(ridges, validator.targets, spectrum.projections)[:, 0]
    outputs = validator.targets - residuals + summary.target_mean
    solution = summary.solution(weight, "gram", ridge, len(weight), errors)
    return Validated(solution, outputs), is_resolved


class _Validator:
    """The probes' design in the eigenbasis, from which any ridge's residuals follow cheaply."""

    def __init__(
        self,
        problem: Problem,
        spectrum: Spectrum,
        noise: float,
        probes: Batch,
        folds: Tensor | None,
    ) -> None:
        assert probes.y is not None
        summary, like = spectrum.summary, problem.landmarks.new_empty(0, dtype=problem.dtype)
        mean = cast_like(summary.design_mean, like)
        axes = cast_like(spectrum.eigenvectors.T, like).contiguous()
        with full_precision(like.device):
            tiles = problem.design(probes.x, 1024)
            self.design = torch.cat([product(tile - mean, axes) for _, tile in tiles])
        self.spectrum, self.noise = spectrum, noise
        self.folds = folds if folds is None else folds.to(spectrum.eigenvalues.device)
        self.targets = cast_to_float64(probes.y) - summary.target_mean
        self.squares = cast_to_float64(self.design).square()
        weight = torch.ones_like(self.squares[:, 0]) if probes.weight is None else probes.weight
        self.weight = cast_to_float64(weight)[:, None]

    def compute_residuals(self, ridges: Tensor, targets: Tensor, projections: Tensor) -> Tensor:
        """`(n, ridges, T)`. A row whose residual is lost in rounding is predicted by the mean."""
        summary, inverses = self.spectrum.summary, self.spectrum.compute_inverses(ridges)
        leverage = self.weight * (self.squares @ inverses + summary.has_bias / summary.total_weight)
        # Where the fit all but passes through a row, its residual and 1 − leverage are rounding.
        rounding = self.weight * (self.squares @ (inverses.square() * self.noise))
        rounding = rounding / len(inverses) ** 0.5 + LEVERAGE_IN_EPS * summary.eps
        coefficients = (inverses[:, :, None] * projections[:, None]).flatten(1)
        # In the eigenbasis the terms hardly cancel, so the design's own precision is enough.
        with full_precision(self.design.device):
            fitted = product(self.design, cast_like(coefficients.T, self.design))
        fitted = cast_to_float64(fitted).unflatten(1, (len(ridges), -1))
        residuals, slack = targets[:, None] - fitted, 1 - leverage
        if self.folds is None:
            residuals = residuals / slack[:, :, None]
        else:
            self._leave_out_folds(self.folds, inverses, residuals, slack)
        is_resolved = slack > NOISE_MARGIN * rounding
        return torch.where(is_resolved[:, :, None], residuals, targets[:, None])

    def _leave_out_folds(
        self, folds: Tensor, inverses: Tensor, residuals: Tensor, slack: Tensor
    ) -> None:
        """Multiply each fold's `residuals` by `(I − H)⁻¹`, for its block H of the hat matrix.

        `slack` receives the reciprocal of that diagonal, which for one row is 1 − leverage.
        """
        summary, is_row = self.spectrum.summary, folds >= 0
        design, weight = (
            cast_to_float64(self.design[folds]),
            self.weight[folds].mT * is_row[:, None],
        )
        identity = torch.eye(folds.shape[1], dtype=design.dtype, device=design.device)
        for index, inverse in enumerate(inverses.T):
            hat = (
                (design * inverse) @ design.mT + summary.has_bias / summary.total_weight
            ) * weight
            operator = torch.linalg.inv_ex(identity - hat).inverse
            residuals[folds[is_row], index] = (operator @ residuals[folds, index])[is_row]
            slack[folds[is_row], index] = 1 / operator.diagonal(0, 1, 2)[is_row]

    def compute_scores(self, ridges: Tensor) -> Tensor:
        """The logarithm of the leave-one-out error of all outputs together, `(ridges,)`."""
        targets, projections = self.targets, self.spectrum.projections
        if targets.shape[1] > SKETCH_COLUMNS:
            sketch = make_output_sketch(targets, SKETCH_COLUMNS)
            targets, projections = targets @ sketch, projections @ sketch
        residuals = self.compute_residuals(ridges, targets, projections)
        errors = (residuals.square().sum(2) * clip_weights(self.weight)).sum(0)
        # Each score includes its own rounding error, which would otherwise decide on a plateau.
        return (
            errors.log() + torch.finfo(errors.dtype).eps * self.spectrum.largest_eigenvalue / ridges
        )
