"""Updating a fitted regression with new rows."""

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.fitting import centers, conditioning, kernel_search
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.uncertainty import MAX_REFERENCES
from rbf_torch.ops.precision import cast_to_float64, without_autocast


@torch.no_grad()
def condition_model(model: RBFModel, x: Tensor, y: Tensor) -> None:
    """Condition `model` on checked raw rows `x`, `(N, D)`, and targets `y`, `(N, T)`.

    It changes only once everything has been computed.
    """
    uncertainty, scale = model.uncertainty, cast_to_float64(model.output_scale)
    is_constant = uncertainty.spread == 0
    if is_constant.any() and not torch.allclose(model(x)[:, is_constant], y[:, is_constant]):
        expected = "a model whose first fit had targets that vary"
        remedy = "Call fit with all the rows so far, since those gave it no kernel"
        raise checks.make_argument_error("y", expected, "other targets than its one value", remedy)
    with without_autocast(x.device):
        process = current = model.residual_process or _start_process(model)
        for rows, targets in zip(x.split(2**14), y.split(2**14)):
            z, errors = (
                model.transform(rows),
                cast_to_float64(targets) - cast_to_float64(model(rows)),
            )
            # The process holds the residuals of the model as `fit` left it.
            process = process.add_rows(z, errors / scale + cast_to_float64(current(z)))
        # Only rows that are unlike the earlier ones need to become references of `novelty`.
        room = max(2 * MAX_REFERENCES - len(uncertainty.references), 0)
        novel = x[model.novelty(x) > 1]
        novel = novel[:: len(novel) // max(room, 1) + 1][:room]
        references = model.inputs.normalize_columns(novel) / uncertainty.unit
    uncertainty.references = torch.cat([uncertainty.references, references])
    model.residual_process = process


def _start_process(model: RBFModel) -> conditioning.ResidualProcess:
    layer, choices = model.network.rbf, model.choices
    points = cast_to_float64(layer.centers.detach())
    basis = layer.basis if kernel_search.is_positive_definite(layer.basis) else "gaussian"
    std = model.std(model.centers).median(0).values / model.output_scale
    # Where no likelihood chose the ridge, the noise is the error's share of the targets' variance.
    noise = choices.get("noise_ratio") or float(
        (std / model.uncertainty.spread.clamp(min=1e-30)).square().mean().clamp(max=1)
    )
    kernel = centers.make_kernel(points, basis, cast_to_float64(layer.sigma.detach().median()))
    outputs, row_count = model.network(layer.centers), choices.get("row_count", len(points))
    return conditioning.start_process(
        kernel, noise, row_count, cast_to_float64(outputs), cast_to_float64(std)
    )
