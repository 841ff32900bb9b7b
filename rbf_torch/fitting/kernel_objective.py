"""A kernel's parameters, and their loss under an exact Gaussian process on a block of rows."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rbf_torch import basis_functions
from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling, tasks
from rbf_torch.fitting.splits import VALIDATION_ROWS
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.solvers.gaussian_process import compute_likelihood_terms
from rbf_torch.solvers.leave_one_out import clip_weights

# A block costs the cube of this. Twice the rows gained about 2%, in four times the time.
BLOCK_ROWS = 448
# Of the prior on each column's parameters. Half of it overfitted tables of 400 rows.
PRIOR_STRENGTH = 5.0
# A linear map has at most this many outputs, since it costs their square.
MAX_DIRECTIONS = 64


class Family(NamedTuple):
    basis: Any
    # Even a slight warp or linear map costs accuracy on a smooth function without noise.
    is_plain: bool = False
    # The likelihood assumes that the kernel is right. The leave-one-out error does not, but it
    # varies more.
    leave_one_out_weight: float = 0.5


class Parameters(NamedTuple):
    """Views of a candidate's parameter vector. All start at 0."""

    log_scale: Tensor
    log_noise: Tensor
    log_correlated_noise: Tensor
    log_correlation_length: Tensor
    log_sharpness: Tensor  # of a classifier's probabilities
    columns: Tensor  # (3, D): the logarithm of the weight, the warp's centre, and its unit.
    # A plain family has only the first row, and no mixing.
    mixing: Tensor  # (D, D), or empty for many columns: a linear map minus the identity


class Objective:
    """The loss of candidates on blocks of `rows`, whose `x` is raw and whose `y` is encoded.

    The noise of two rows is correlated if their `positions` are close.
    """

    def __init__(
        self, rows: Batch, positions: Tensor | None, is_classification: bool, eps: float
    ) -> None:
        self.rows, self.positions, self.is_classification = rows, positions, is_classification
        self.min_noise = eps + min(len(rows.x), BLOCK_ROWS) * torch.finfo(torch.float64).eps / 4
        # The extremes are those of all rows, so that a rarely set column is not taken as constant.
        quantiles = cast_to_float64(scaling.compute_quantiles(rows.x[:VALIDATION_ROWS], 16))
        quantiles[0], quantiles[-1] = map(cast_to_float64, rows.x.aminmax(dim=0))
        self.quantiles, self.is_varying = quantiles, scaling.find_varying_columns(rows.x)
        extent, spread = quantiles[-1] - quantiles[0], quantiles[-3] - quantiles[2]
        # At this unit, asinh is nearly linear on the bulk of a column and logarithmic beyond.
        unit = 1.3 * torch.where(spread > 0, spread.maximum(1e-12 * extent), extent)
        self.unit = torch.where(self.is_varying, unit, 1.0)
        self.mixed_count = (
            len(unit) if self.is_varying.sum() > 1 and len(unit) <= MAX_DIRECTIONS else 0
        )
        self.initial = quantiles.new_zeros(5 + 3 * len(unit) + self.mixed_count**2)

    def unpack_parameters(self, vector: Tensor, family: Family) -> Parameters:
        scalars, columns, mixing = vector.split([5, 3 * len(self.unit), self.mixed_count**2])
        count = 0 if family.is_plain else self.mixed_count
        columns = columns.view(3, -1)[: 1 if family.is_plain else 3]
        return Parameters(*scalars, columns, mixing[: count**2].view(count, count))  # type: ignore[call-arg]

    def compute_projection(self, parameters: Parameters) -> Tensor | None:
        if not len(parameters.mixing):
            return None
        # Each output sums many entries, so they are small.
        mixing = parameters.mixing * (0.3 / self.is_varying.sum().double().sqrt())
        return mixing + torch.eye(self.mixed_count, dtype=mixing.dtype, device=mixing.device)

    def compute_warp(self, parameters: Parameters) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shift, unit and gain of `gain · asinh((x − shift) / unit)`, `(D,)` each."""
        log_weight, *warp = parameters.columns
        center, log_unit = warp or (torch.zeros_like(log_weight),) * 2
        rank = center.sigmoid() * (len(self.quantiles) - 1)
        index = rank.detach().long().clamp(0, len(self.quantiles) - 2)[None]
        shift = self.quantiles.gather(0, index).lerp(
            self.quantiles.gather(0, index + 1), rank - index
        )[0]
        unit = self.unit * log_unit.exp()
        warped = (self.quantiles - shift) / unit
        warped = warped.asinh() if warp else warped
        variance = (warped - warped.mean(0)).square().mean(0).where(self.is_varying, 1.0)
        return shift, unit, self.is_varying * log_weight.exp() * variance.rsqrt()

    def compute_sigma(self, parameters: Parameters, basis: Any) -> Tensor:
        width = basis_functions.resolve_basis(basis).width ** 2
        return (-parameters.log_scale).exp() * width * self.is_varying.sum().clamp(min=1).sqrt()

    def compute_noise(self, parameters: Parameters) -> Tensor:
        # It may have to fall by ten decades, so it moves faster than the widths.
        return (4 * parameters.log_noise - 3).exp()

    def compute_losses(
        self, vector: Tensor, family: Family, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of the block `indices`, and its leave-one-out residuals, `(n, T)`."""
        parameters, block = self.unpack_parameters(vector, family), self.rows.take(indices)
        assert block.y is not None
        y, weight = cast_to_float64(block.y), torch.ones_like(indices, dtype=torch.float64)
        if block.weight is not None:
            weight = cast_to_float64(clip_weights(block.weight))
            weight = weight / weight.mean()
        covariance = self._compute_covariance(parameters, family.basis, indices, weight)
        coefficients, precisions, log_determinant = compute_likelihood_terms(covariance, y)
        residuals = coefficients / precisions[:, None]
        block = Batch(block.x, y, weight)
        # Heavy tails let a few columns, or a few warps, stand far out from the rest.
        prior = PRIOR_STRENGTH * parameters.columns.square().log1p().sum()
        prior = prior + 1.5 * parameters.mixing.square().sum() + parameters.log_scale.square() / 18
        # The plain family pays for its low noise when families are compared, but keeps it.
        log_noise = parameters.log_noise.detach() if family.is_plain else parameters.log_noise
        prior = prior + 3 * log_noise.square().log1p()
        # Over the steps, the blocks show more rows than one of them holds.
        prior = prior * (len(y) / len(self.rows.x)) ** 0.5
        if self.is_classification:
            logits = tasks.expand_scores(y - residuals) * (1 + parameters.log_sharpness).exp()
            return len(y) * tasks.compute_cross_entropy(logits, block) + prior, residuals
        # The kernel's amplitude is profiled out.
        amplitude = (coefficients * y).mean() + self.min_noise**2
        error = tasks.compute_squared_error(y - residuals, block) + self.min_noise**2
        likelihood = len(y) * amplitude.log() + log_determinant
        return likelihood.lerp(
            len(y) * error.log(), family.leave_one_out_weight
        ) / 2 + prior, residuals

    def _compute_covariance(
        self, parameters: Parameters, basis: Any, indices: Tensor, weight: Tensor
    ) -> Tensor:
        shift, unit, gain = self.compute_warp(parameters)
        z = (cast_to_float64(self.rows.x[indices]) - shift) / unit
        z = z.asinh() if len(parameters.columns) > 1 else z
        z = scaling.project_rows(
            z * (gain / self.compute_sigma(parameters, basis)), self.compute_projection(parameters)
        )
        covariance = compute_activations(
            z, RBFParameters(z, z.new_ones(1, 1), basis_functions.resolve_basis(basis))
        )
        if self.positions is not None:
            lags = (self.positions[indices, None] - self.positions[indices]).abs()
            exponent = lags * -(-parameters.log_correlation_length - 2).exp()
            covariance = covariance + (exponent + 2 * parameters.log_correlated_noise - 2).exp()
        # The constant is the prior of the bias.
        covariance = covariance + 1
        covariance.diagonal().add_(self.compute_noise(parameters) / weight + self.min_noise)
        return covariance
