"""How much a model's outputs depend on each input column."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.splits import VALIDATION_ROWS
from rbf_torch.ops.precision import cast_to_float64, get_float64_device, promote_to_float
from rbf_torch.randomness import make_generator, sample_permutation, sample_uniform


def compute_importances(model: RBFModel, x: Tensor) -> Tensor:
    """Return the importance of each input column, `(columns,)`, on encoded rows `x`, `(N, D)`.

    The difference between the outputs of two rows is attributed to the columns by one sample of
    integrated gradients (Sundararajan, Taly and Yan, 2017). The magnitudes sum to one.
    """
    generator, device = make_generator(0), model.temperature.device
    dtype = torch.float64 if get_float64_device(device) == device else torch.float32
    indices = sample_permutation(generator, len(x), x.device)[: VALIDATION_ROWS // 4]
    starts = promote_to_float(x[indices]).to(dtype).to(device)
    ends = starts.roll(1, 0)

    def compute_outputs(rows: Tensor) -> Tensor:
        return (
            model.compute_scaled_outputs(rows)
            if model.classes is None
            else model.log_probabilities(rows).exp()
        )

    with torch.no_grad():
        directions = F.normalize(compute_outputs(ends) - compute_outputs(starts), eps=1e-30)
    with torch.enable_grad():
        # The middle half of each path, since a heavy-tailed column is steep at its ends.
        fractions = 0.25 + sample_uniform(generator, len(starts), 1, like=starts) / 2
        points = starts.lerp(ends, fractions).requires_grad_()
        slopes = torch.autograd.grad((compute_outputs(points) * directions).sum(), points)[0]
    effects = cast_to_float64(slopes * (ends - starts)).nan_to_num(0.0, 0.0, 0.0).cpu()
    if model.schema is not None:
        widths = {feature["name"]: len(feature["fill"]) for feature in model.schema["inputs"]}
        parts = effects.split([widths.get(name, 0) for name in list_input_columns(model.schema)], 1)
        effects = torch.stack([part.sum(1) for part in parts], 1)
    totals = effects.abs().sum(0)
    return totals / totals.sum() if totals.sum() > 0 else torch.ones_like(totals) / len(totals)


def list_input_columns(schema: dict) -> list[str]:  # type: ignore[type-arg]
    """Return the names that `compute_importances` reports on: every column but the target."""
    target = schema["output"] and schema["output"]["name"]
    return [name for name in schema["columns"] if name != target]
