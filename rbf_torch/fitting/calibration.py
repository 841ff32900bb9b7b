"""Calibrating a model, and combining two, from their outputs on rows that they have not seen."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.batches import Batch
from rbf_torch.fitting import centers, group_effects, kernel_search, noise, scaling, tasks
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.splits import VALIDATION_ROWS, Split
from rbf_torch.fitting.uncertainty import MAX_REFERENCES
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.ops.rbf.activations import compute_readout
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.solvers.leave_one_out import clip_weights

# The bends of `link_scores` that are tried, from none to nearly a logarithm.
KNEES = (0.0, 8.0, 30.0, 100.0)


class Validation(NamedTuple):
    """The closed form's cross-validation. The first `held_out_count` rows are held out."""

    rows: Batch  # raw inputs and encoded targets
    outputs: Tensor  # (n, T)
    scales: Tensor | None  # (n, T): a regression's noise model on those rows
    held_out_count: int
    is_outlier: Tensor  # (n,). Intervals have to cover those rows, but they decide nothing else


def learn_novelty(model: RBFModel, rows: Batch, split: Split) -> None:
    """Set the references of `model.novelty` from the shuffled `rows`."""
    x, y, weight = rows.take(split.grouping.find_distinct_rows()[:VALIDATION_ROWS])
    assert y is not None
    # A model holds training rows only where they are its centres, up to rounding.
    z, points = model.transform(x[:MAX_REFERENCES]), model.network.rbf.centers.detach()
    offsets = z - points[nearest(z[None], points[None])[0, 0]]
    are_centers = bool((offsets.abs() <= 16 * torch.finfo(z.dtype).eps * z.abs().amax()).all())
    # Gradient steps would move the centres off the rows.
    keeps_rows = are_centers and model.choices["solver"] == "lstsq"
    model.uncertainty.learn(model.inputs.normalize_columns(x), keeps_rows)
    model.uncertainty.spread = cast_like(scaling.compute_moments(y, weight)[1], y)


def calibrate_closed_form(
    model: RBFModel,
    outputs: Tensor,
    optimism: float,
    rows: Batch,
    is_outlier: Tensor,
    split: Split,
    options: Options,
) -> Validation:
    """Calibrate `model` from the cross-validated `outputs` of the validation rows among `rows`."""
    validated, scales = split.select_validation_rows(rows), None
    assert validated.y is not None
    if model.classes is None:
        outputs = validated.y.lerp(outputs, optimism) + _measure_rounding_error(model, validated.x)
        model.noise_model, scales = _fit_noise_model(model, validated, outputs, split, options)
    _calibrate_outputs(model, outputs, validated, scales)
    if model.classes is not None:
        model.temperature *= optimism
    # Group effects hold a centre for each group, which a given number of centres rules out.
    if split.grouping.has_duplicates and options.has_automatic_size:
        if model.classes is not None:
            indicators = F.one_hot(tasks.decode_labels(rows), len(model.classes))
            rows, predictions = rows._replace(y=indicators), model.link_scores(outputs).softmax(1)
        else:
            predictions = outputs
        indices = split.order[: len(outputs)]
        model.group_effects = group_effects.fit_group_effects(
            rows, split.grouping.ids, indices, predictions
        )
    return Validation(
        validated, outputs, scales, split.held_out_count, is_outlier[split.order[: len(outputs)]]
    )


def _measure_rounding_error(model: RBFModel, x: Tensor) -> Tensor:
    """Cross-validation is in float64, but rounding can be most of a noise-free model's error."""
    z, network = model.transform(x), model.network
    points, sigma, weight = map(
        cast_to_float64, (network.rbf.centers, network.rbf.sigma, network.linear.weight)
    )
    parameters = RBFParameters(points, sigma.view(1, 1), network.rbf.get_rbf_parameters().basis)
    bias = None if network.linear.bias is None else cast_to_float64(network.linear.bias)
    return network(z) - cast_like(compute_readout(cast_to_float64(z), parameters, weight, bias), z)


def _fit_noise_model(
    model: RBFModel, rows: Batch, outputs: Tensor, split: Split, options: Options
) -> tuple[noise.NoiseModel, Tensor]:
    layer, inputs = model.network.rbf, copy.deepcopy(model.inputs)
    has_kernel = kernel_search.is_positive_definite(layer.basis)
    points = layer.centers.detach()[: noise.POSTERIOR_CENTERS]
    kernel = centers.make_kernel(
        points, layer.basis if has_kernel else "gaussian", layer.sigma.detach()
    )
    # Any other ridge says nothing of the noise, so the variance then has little effect.
    ridge = 1.0
    if has_kernel and is_auto(options.ridge):
        mean_weight = 1.0 if rows.weight is None else float(cast_to_float64(rows.weight).mean())
        model.choices["noise_ratio"] = model.choices["ridge"] / mean_weight
        # Each of these centres stands for several rows, whose mean has less noise.
        ridge = model.choices["noise_ratio"] * min(len(points) / len(split.order), 1)
    projection = None if model.projection is None else model.projection.detach().clone()
    return noise.fit_noise_model(inputs, projection, kernel, ridge, rows, outputs, split)


def _calibrate_outputs(
    model: RBFModel, outputs: Tensor, rows: Batch, scales: Tensor | None
) -> None:
    assert rows.y is not None
    if scales is not None:
        assert model.noise_model is not None
        errors = (rows.y - outputs) / scales
        model.uncertainty.calibrate(errors, rows.weight)
        model.noise_model.fit_quantiles(errors / model.uncertainty.noise, rows.weight)
        return
    fits = {
        k: tasks.fit_temperature(tasks.link_scores(outputs, outputs.new_tensor(k)), rows)
        for k in KNEES
    }
    knee = min(fits, key=lambda k: fits[k][1])
    model.knee.fill_(knee)
    model.temperature.fill_(fits[knee][0])


def combine_models(
    closed_form: RBFModel, candidate: RBFModel, validation: Validation, options: Options
) -> tuple[RBFModel, float]:
    """Return a calibrated copy of the best mixture of the two, and the weight of `candidate`."""
    count, candidate = max(validation.held_out_count, 1), copy.deepcopy(candidate)
    rows, own_outputs = validation.rows.take(slice(count)), validation.outputs[:count]
    outputs = candidate.network(candidate.transform(rows.x)).nan_to_num(0.0)
    if candidate.classes is not None:
        _calibrate_outputs(candidate, outputs, rows, None)
        own_outputs, outputs = closed_form.link_scores(own_outputs), candidate.link_scores(outputs)
    is_inlier = ~validation.is_outlier[:count]
    weight = _select_weight(
        own_outputs[is_inlier],
        outputs[is_inlier],
        rows.take(is_inlier),
        candidate.classes is not None,
        options,
    )
    if weight == 0:
        return copy.deepcopy(closed_form), weight
    model = copy.deepcopy(closed_form)
    # Centres behind ramps have no raw coordinates, so the closed form stays to supply them.
    if weight == 1 and candidate.ramps is None:
        candidate.noise_model, candidate.group_effects = model.noise_model, model.group_effects
        model = candidate
    else:
        model.add_fine_tuned(candidate, weight)
    if model.classes is None:
        _recalibrate_noise(model, own_outputs.lerp(outputs, weight), weight, validation)
    return model, weight


def _recalibrate_noise(
    model: RBFModel, outputs: Tensor, weight: float, validation: Validation
) -> None:
    """Adapt the closed form's uncertainty to a mixture with these held-out `outputs`."""
    uncertainty, noise_model, count = model.uncertainty, model.noise_model, len(outputs)
    assert noise_model is not None and validation.scales is not None
    rows, scales = validation.rows.take(slice(count)), validation.scales[:count]
    noise_on_all_rows, quantiles = uncertainty.noise, noise_model.quantiles
    _calibrate_outputs(model, validation.outputs[:count], rows, scales)
    correction = noise_on_all_rows / uncertainty.noise
    _calibrate_outputs(
        model,
        outputs,
        rows,
        noise_model.refine_scale(rows, outputs, scales, None, uses_inputs=False),
    )
    # Few rows are held out. The closed form, which was validated on all, is a control variate
    # as far as the mixture resembles it.
    uncertainty.noise = uncertainty.noise * correction ** (1 - weight)
    noise_model.quantiles = quantiles.lerp(noise_model.quantiles, weight)


def _select_weight(
    first: Tensor, second: Tensor, rows: Batch, is_classification: bool, options: Options
) -> float:
    """Return the posterior mean of the weight of `second`, to a tenth, under a uniform prior."""
    if options.solver != "auto":
        return 1.0
    weights = [tenth / 10 for tenth in range(11)] if options.has_automatic_size else [0.0, 1.0]
    rows = rows._replace(weight=clip_weights(rows.weight))
    mixtures = (first.lerp(second, weight) for weight in weights)
    if is_classification:
        losses = torch.stack([tasks.compute_cross_entropy(logits, rows) for logits in mixtures])
    else:
        losses = torch.stack([tasks.compute_squared_error(out, rows) for out in mixtures]).log() / 2
    # Residuals have heavier tails than the likelihood assumes, so each row counts as half.
    posterior = (losses.nan_to_num(torch.inf) * (-len(first) / 2)).softmax(0).nan_to_num(0.0)
    mean = float(posterior @ losses.new_tensor(weights))
    return min(weights, key=lambda weight: abs(weight - mean))
