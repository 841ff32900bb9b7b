"""The normalised network with rows as centres and targets as weights: GRNN and PNN."""

import math
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.basis_functions import BASES
from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling
from rbf_torch.fitting.centers import make_network
from rbf_torch.fitting.group_effects import fit_group_effects
from rbf_torch.fitting.groups import find_groups
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.splits import VALIDATION_ROWS
from rbf_torch.fitting.tasks import check_class_count
from rbf_torch.fitting.uncertainty import compute_growth
from rbf_torch.nn import widths
from rbf_torch.ops.precision import (
    cast_to_float64,
    full_precision,
    get_compute_dtype,
)
from rbf_torch.ops.rbf import tiled
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices, require_memory
from rbf_torch.randomness import make_generator, sample_permutation


def encode_indicators(labels: Tensor, class_count: int) -> Tensor:
    """Return class indices, `(N,)`, as one-hot targets, which the model keeps as its weights."""
    check_class_count(class_count)
    job, remedy = f"A PNN of {len(labels):,} rows and {class_count:,} classes", "Use RBFClassifier"
    # A fit holds four float64 tables of rows × classes at once.
    require_memory(4 * 8 * len(labels) * class_count, labels.device, job, remedy)
    table = labels.new_zeros(len(labels), class_count, dtype=torch.float32)
    return table.scatter_(1, labels[:, None], 1.0)


@torch.no_grad()
def fit_kernel_average(
    x: Tensor, y: Tensor, sigma: float | str, scale: bool, classes: list[Any] | None
) -> RBFModel:
    """Return the kernel-weighted mean of `y`, `(N, T)`, over the rows `x`, `(N, D)`.

    For one-hot `y`, those means are the classes' probabilities.
    """
    sigma = checks.check_auto_or_number("sigma", sigma, positive=True)
    is_automatic, like = isinstance(sigma, str), x.new_empty(0, dtype=get_compute_dtype(x.dtype))
    inputs, outputs = (scaling.make_identity_scaler(part.shape[1], like) for part in (x, y))
    if scale:
        inputs = scaling.fit_standard_scaler(scaling.clip_outlying_cells(x), None, like)
    if classes is None:
        outputs = scaling.fit_standard_scaler(y, None, like)
    z, targets = inputs(x), outputs(y)
    raw = Batch(x.cpu(), (y if classes is None else y.argmax(1, keepdim=True)).cpu())
    grouping = find_groups(raw, classes is not None, "duplicates")
    ids = grouping.ids.to(z.device)
    # One row of each group is validated, against the rows of the other groups.
    distinct = grouping.find_distinct_rows().to(z.device)
    distinct = distinct[
        sample_permutation(make_generator(0), len(distinct), z.device)[:VALIDATION_ROWS]
    ]
    probes = distinct[: VALIDATION_ROWS // 4]
    sigma = _select_width(z, targets, ids, probes) if isinstance(sigma, str) else sigma
    options = {"sigma_per": "layer", "learn_centers": False, "normalize": True, "bias": False}
    network = make_network(z, y.shape[1], sigma=sigma, **options)
    network.linear.weight.copy_(targets.T)
    choices = {"n_centers": len(z), "basis": "gaussian", "sigma": sigma, "solver": "average"}
    model = RBFModel(inputs, None, network, outputs, classes, choices)
    novelty = model.uncertainty.learn(inputs.normalize_columns(x[distinct]), keeps_rows=True)
    model.uncertainty.spread = targets.std(0, correction=0)
    if len(probes) > 1:
        predictions = _predict_left_out(z, targets, ids, probes, [sigma])[0]
        growth = compute_growth(novelty[: len(probes), None])
        model.uncertainty.calibrate((targets[probes] - predictions) / growth, None)
        if is_automatic and grouping.has_duplicates:
            model.group_effects = fit_group_effects(Batch(x, targets), ids, probes, predictions)
    return model.eval()


def _select_width(x: Tensor, y: Tensor, ids: Tensor, probes: Tensor) -> float:
    """Return the σ at which the other groups' weighted mean predicts a row's target best."""
    best = math.log2(float(widths.extent(cast_to_float64(x[probes]), cast_to_float64(x[probes]))))
    # Powers of two of the data's extent: a coarse grid, then a fine one.
    for low, high, count in ((-10.0, 1.0, 12), (-0.75, 0.75, 7)) if len(probes) > 1 else ():
        powers = best + torch.linspace(high, low, count, dtype=torch.float64, device="cpu")
        residuals = _predict_left_out(x, y, ids, probes, (2**powers).tolist()) - y[probes]
        best = float(powers[int(residuals.square().sum((1, 2)).argmin())])
    return 2**best


def _predict_left_out(
    x: Tensor, y: Tensor, ids: Tensor, probes: Tensor, sigmas: list[float]
) -> Tensor:
    """Return the predictions for `probes` without their groups `ids`, `(sigmas, probes, T)`."""
    distances = RBFParameters(x, x.new_full((1, 1), min(sigmas)), BASES["linear"])
    softmax = distances._replace(basis=BASES["gaussian"], normalize=True)
    predictions = x.new_empty(len(sigmas), len(probes), y.shape[1])
    for tile in make_row_slices(len(probes), len(x), x.dtype, x.device):
        squares = compute_activations(x[probes[tile]], distances).square_()
        squares.masked_fill_(ids[probes[tile], None] == ids, math.inf)
        for index, sigma in enumerate(sigmas):
            exponents = squares * (softmax.basis.scale * (min(sigmas) / sigma) ** 2)
            with full_precision(x.device):
                predictions[index, tile] = tiled.evaluate_basis(exponents, softmax) @ y
    return predictions
