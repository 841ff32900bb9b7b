"""How a regression's error varies with the input, and the shape of its distribution."""

from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling
from rbf_torch.fitting.splits import FOLD_COUNT, Split
from rbf_torch.fitting.uncertainty import compute_upper_bounds
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.precision import cast_like, cast_to_float64, multiply_unrounded
from rbf_torch.solvers import leave_one_out
from rbf_torch.solvers.problem import Problem

# The posterior variance costs the square of this for each row, about as much as a prediction.
POSTERIOR_CENTERS = 256
# The columns that are expanded into ramps, and their bins. More cost time and gained nothing.
RAMP_COLUMNS, RAMP_BINS = 32, 16
# The error's quantiles are tabulated at these normal scores, and proportional to them beyond.
NORMAL_SCORES = [eighth / 8 for eighth in range(33)]


class NoiseModel(nn.Module):
    """The size of the error up to a factor: `√(ridge + posterior variance) · exp(additive model)`.

    The variance is that of a Gaussian process observed at some of the centres. The additive model
    is piecewise linear in the inputs and the predictions.

    Shape:
        Raw features `(*, D)` and scaled predictions `(*, T)` to `(*, T)`.
    """

    projection: Tensor | None
    ridge: Tensor
    whitening: Tensor
    weight: Tensor
    # (2, levels, T): how many `std` the error stays below, and above, at each of `NORMAL_SCORES`.
    quantiles: Tensor

    def __init__(
        self,
        inputs: scaling.Scaler,
        projection: Tensor | None,
        layer: RBFLayer,
        ramps: scaling.Ramps,
        output_count: int,
    ) -> None:
        super().__init__()
        self.inputs, self.layer, self.ramps, like = inputs, layer, ramps, layer.centers
        self.register_buffer("projection", projection)
        self.register_buffer("ridge", like.new_ones(()))
        self.register_buffer("whitening", like.new_zeros(layer.n_centers, layer.n_centers))
        self.register_buffer("weight", like.new_zeros(ramps.start.numel(), output_count))
        self.register_buffer("quantiles", like.new_zeros(2, len(NORMAL_SCORES), output_count))

    def forward(self, x: Tensor, predictions: Tensor) -> Tensor:
        z = self.inputs(x)
        activations = self.layer(scaling.project_rows(z, self.projection))
        explained = multiply_unrounded(activations, self.whitening).square().sum(-1, keepdim=True)
        features = self.ramps(_join_columns(z, predictions))
        variance = (1 - explained).clamp(min=0) + self.ridge
        return variance.sqrt() * multiply_unrounded(features, self.weight).exp()

    def refine_scale(
        self, rows: Batch, outputs: Tensor, scales: Tensor, folds: Tensor | None, uses_inputs: bool
    ) -> Tensor:
        """Add what ramps of the `outputs`, or else of the inputs, explain of the scaled errors.

        Returns the `scales` of the `rows`, `(n, T)`, after this, had each been left out.
        """
        assert rows.y is not None
        features = self.ramps(_join_columns(self.inputs(rows.x), _dither_outputs(outputs, rows)))
        boundary = min(rows.x.shape[1], RAMP_COLUMNS) * self.ramps.start.shape[1]
        part = slice(boundary) if uses_inputs else slice(boundary, None)
        # With fewer rows for each feature, cross-validation picks a small ridge by chance.
        if not 0 < 4 * len(self.weight[part]) <= len(rows.x):
            return scales
        magnitudes = cast_to_float64((outputs - rows.y).abs() / scales)
        weight, log_factors = _fit_log_scale(
            Batch(cast_to_float64(features[:, part]), magnitudes, rows.weight), folds
        )
        self.weight[part] += cast_like(weight, scales)
        return scales * cast_like(log_factors.exp(), scales)

    def fit_quantiles(self, errors: Tensor, weight: Tensor | None) -> None:
        """Tabulate `errors`, `(n, T)`: targets minus predictions, in units of `std`."""
        normal, scores = NormalDist(), errors.new_tensor(NORMAL_SCORES)[:, None]
        levels = [normal.cdf(score) for score in NORMAL_SCORES]
        bounds = torch.stack(
            [compute_upper_bounds(sign * errors, levels, weight) for sign in (-1, 1)]
        )
        # Beyond the largest error, the tail is taken to be normal.
        max_score = normal.inv_cdf(1 - 1 / (len(errors) + 1.5))
        self.quantiles = bounds + (scores - max_score).clamp(min=0) * (bounds / max_score).clamp(
            min=1
        )

    def interpolate_quantiles(self, score: float) -> Tensor:
        """Return the `(2, T)` quantiles at a normal `score`."""
        position = score / NORMAL_SCORES[1]
        index = min(int(position), len(NORMAL_SCORES) - 2)
        return self.quantiles[:, index].lerp(self.quantiles[:, index + 1], position - index)

    def get_options(self) -> dict[str, Any]:
        return {
            "bends": self.inputs.bends,
            "projects": self.projection is not None,
            "layer": self.layer.options(),
            "ramps": self.ramps.get_options(),
            "output_count": self.weight.shape[1],
        }

    @classmethod
    def from_options(
        cls, bends: bool, projects: bool, layer: Any, ramps: Any, output_count: int
    ) -> Self:
        size = layer["in_features"]
        return cls(
            scaling.Scaler(size, bends),
            torch.zeros(size, size) if projects else None,
            RBFLayer(**layer),
            scaling.Ramps(**ramps),
            output_count,
        )


def fit_noise_model(
    inputs: scaling.Scaler,
    projection: Tensor | None,
    layer: RBFLayer,
    ridge: float,
    rows: Batch,
    outputs: Tensor,
    split: Split,
) -> tuple[NoiseModel, Tensor]:
    """Return the model, and its values for the validation `rows` had each been left out.

    `layer` is a kernel on `inputs(x) @ projection`, and `ridge` is its noise. `outputs` are
    cross-validated.
    """
    z = inputs(rows.x)
    columns = select_columns(z)
    if outputs.shape[1] <= RAMP_COLUMNS:
        columns = torch.cat([columns, torch.arange(outputs.shape[1], device=z.device) + z.shape[1]])
    # Residuals say far less about the noise than targets do about the mean.
    ramps = scaling.fit_ramps(
        _join_columns(z, _dither_outputs(outputs, rows)), columns, RAMP_BINS // 4
    )
    model = NoiseModel(inputs, projection, layer, ramps, outputs.shape[1])
    z = scaling.project_rows(z, projection)
    # Below this, one minus the explained variance is rounding error.
    ridge = max(ridge, layer.n_centers * torch.finfo(z.dtype).eps * 16)
    kernel, design = cast_to_float64(layer(layer.centers)), cast_to_float64(layer(z))
    model.ridge.fill_(ridge)
    model.whitening = cast_like(_compute_whitening(kernel, ridge), z)
    # A centre is left out with the row that is nearest to it, unless another group lies there too.
    ids = split.grouping.ids[split.order[: len(z)]].unique_consecutive(return_inverse=True)[1]
    first, second = nearest(layer.centers[None], z[None], min(2, len(z)))[[0, -1], 0]
    is_shared = (z[first] == z[second]).all(1) & (ids[first] != ids[second])
    fold_ids = ids % (2 * FOLD_COUNT)
    fold_ids, center_fold_ids = (
        part.to(design.device) for part in (fold_ids, fold_ids[first].masked_fill(is_shared, -1))
    )
    scales = torch.empty_like(design[:, :1])
    for fold in fold_ids.unique():
        is_kept, is_left_out = center_fold_ids != fold, fold_ids == fold
        whitening = _compute_whitening(kernel[is_kept][:, is_kept], ridge)
        explained = (design[is_left_out][:, is_kept] @ whitening).square().sum(1, keepdim=True)
        scales[is_left_out] = ((1 - explained).clamp(min=0) + ridge).sqrt()
    # The predictions come first, and alone. Beside the inputs, they would reveal each row's own
    # residual, by which a left-out prediction differs from the smooth fit.
    scales = model.refine_scale(rows, outputs, cast_like(scales, z), split.folds, uses_inputs=False)
    return model, model.refine_scale(rows, outputs, scales, split.folds, uses_inputs=True)


def select_columns(z: Tensor) -> Tensor:
    """Return the indices of the columns of `z` that count most in a distance, in their order."""
    return z.var(0, correction=0).topk(min(RAMP_COLUMNS, z.shape[1])).indices.sort().values


def _join_columns(z: Tensor, predictions: Tensor) -> Tensor:
    # A noise that is proportional to the prediction has a logarithm that is linear in this.
    return torch.cat([z, (8 * predictions.to(z.dtype)).asinh()], -1)


def _dither_outputs(outputs: Tensor, rows: Batch) -> Tensor:
    """Where the fit is flat, left-out outputs differ only by a fraction of each row's own residual.

    An offset of a quarter of the noise keeps the ramps from reading the residual off them.
    """
    assert rows.y is not None
    phases = torch.arange(len(outputs), dtype=outputs.dtype, device=outputs.device)[:, None]
    return outputs + phases.cos() * (outputs - rows.y).abs().median(0).values / 2


def _compute_whitening(kernel: Tensor, ridge: float) -> Tensor:
    """Return W with `W Wᵀ = (kernel + ridge · I)⁻¹`."""
    identity = torch.eye(len(kernel), dtype=kernel.dtype, device=kernel.device)
    return invert_factor(torch.linalg.cholesky_ex(kernel + ridge * identity).L)


def invert_factor(factor: Tensor) -> Tensor:
    """Return the transposed inverse of a lower Cholesky `factor`."""
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False).T.contiguous()


def _fit_log_scale(rows: Batch, folds: Tensor | None) -> tuple[Tensor, Tensor]:
    """Regress the scale of the magnitudes `rows.y`, in logarithms.

    Returns the weights and the cross-validated values, without the intercept.
    """
    features, magnitudes, weight = rows
    assert magnitudes is not None
    if magnitudes.shape[1] > RAMP_COLUMNS:  # So many outputs share one model.
        magnitudes = (magnitudes / magnitudes.mean(0)).nan_to_num(0.0).mean(1, keepdim=True)
    weight = weight if weight is None else cast_to_float64(leave_one_out.clip_weights(weight))
    landmarks = torch.eye(features.shape[1], dtype=features.dtype, device=features.device)
    estimate = magnitudes.median(0).values + torch.finfo(torch.float32).tiny
    ridge: float | str = "auto"
    for step in range(5):
        # Logarithms find the scale from any start. Fisher scoring then aims at the root mean
        # square, with a clamp for heavy tails.
        ratios = magnitudes / estimate
        change = (ratios + 0.25).log() if step < 3 else (ratios.clamp(max=3).square() - 1) / 2
        rows = Batch(features, estimate.log() + change, weight)
        problem = Problem(
            [rows], lambda x, _: [(slice(None), x.clone())], landmarks, True, None, change.shape[1]
        )
        solution, outputs = leave_one_out.solve(problem, rows, len(features), ridge, folds)
        # Later targets contain the estimate, which cross-validation would mistake for signal.
        # So the first ridge stays, lowered since shrinkage would miss the noisiest rows.
        ridge, estimate = solution.report.ridge / (1 if step else 4), outputs.exp()
    return solution.weight, outputs - solution.bias
