"""Training a second network by gradient: its centres, widths, readout and input projection."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor
from torch.optim.lr_scheduler import LambdaLR

from rbf_torch import basis_functions
from rbf_torch.batches import Batch
from rbf_torch.fitting import centers, noise, scaling, tasks
from rbf_torch.fitting.kernel_objective import MAX_DIRECTIONS
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.splits import VALIDATION_ROWS
from rbf_torch.nn import widths
from rbf_torch.nn.layer import WIDTH_ROWS
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.ops.subspace import principal_axes
from rbf_torch.randomness import sample_permutation, sample_uniform

# A step's time is then still mostly overhead on a CPU. More centres gained little.
MAX_TRAINED_CENTERS, BATCH_ROWS = 512, 256
# A hundred epochs, within these bounds: fewer steps do not converge, and more take too long.
STEP_RANGE = (500, 6000)
# The peak for parameters of size one. Half of it converged too slowly within those steps.
PEAK_LEARNING_RATE = 0.02
# The fraction of the steps before validation. The rest have the held-out rows too.
FIRST_CYCLE_FRACTION = 0.7
# Keeps a classifier's projection of many columns from overfitting. Half of it had little effect.
INPUT_NOISE = 0.2


def count_steps(row_count: int, options: Options) -> int:
    if not is_auto(options.steps):
        return options.steps
    return min(max(100 * row_count // BATCH_ROWS, STEP_RANGE[0]), STEP_RANGE[1])


def count_first_cycle_steps(step_count: int) -> int:
    return math.ceil(FIRST_CYCLE_FRACTION * step_count)


def draw_batches(pool: Tensor, size: int, generator: Generator) -> Iterator[Tensor]:
    """Yield batches of exactly `size` of the indices in `pool`, epoch after epoch."""
    while True:
        order = pool[sample_permutation(generator, len(pool), pool.device)]
        yield from order[: len(pool) // size * size].view(-1, size)


def compute_rate_factor(step: int, step_count: int) -> float:
    """Return the factor of two cycles, each a linear rise and a cosine fall."""
    first, rise = count_first_cycle_steps(step_count), 0.15
    peak, progress = 1.0, (step + 0.5) / first
    if step >= first:
        peak, progress = 0.4, (step - first + 0.5) / max(step_count - first, 1)
    if progress < rise:
        return peak * progress / rise
    return peak * (1 + math.cos(math.pi * min((progress - rise) / (1 - rise), 1))) / 2


def make_optimizer(model: RBFModel, step_count: int) -> tuple[torch.optim.Optimizer, LambdaLR]:
    layer, linear = model.network.rbf, model.network.linear
    # Logits have further to go than a regression's outputs, and each output of the projection sums
    # many of its entries.
    readout_factor = 1 + (model.classes is not None)
    projection_factor = min(0.75 / model.in_features**0.5, 0.2) * (1 + (model.ramps is not None))
    settings: list[tuple[list[Any], float, float]] = [
        ([layer.centers, layer.log_sigma], 1.0, 0.0),
        (list(linear.parameters()), readout_factor, 0.01),
        ([model.projection], projection_factor, 0.05),
    ]
    groups = [
        {"params": trained, "lr": PEAK_LEARNING_RATE * factor, "weight_decay": decay}
        for parameters, factor, decay in settings
        if (trained := [p for p in parameters if p is not None and p.requires_grad])
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    return optimizer, LambdaLR(optimizer, lambda step: compute_rate_factor(step, step_count))


def make_candidate(
    model: RBFModel,
    rows: Batch,
    task: tasks.Task,
    options: Options,
    generator: Generator,
) -> RBFModel:
    """Return the network to train, started from the closed-form `model` and the shuffled `rows`."""
    inputs, outputs = copy.deepcopy(model.inputs), copy.deepcopy(model.outputs)
    candidate = RBFModel(inputs, None, model.network, outputs, model.classes)
    if options.adapts_inputs:
        # The closed form can follow a linear effect with next to no weight on its column, and a
        # local network cannot. So a column's range becomes the root of the slope across it.
        low, high = inputs.normalize_columns(torch.stack(rows.x.aminmax(dim=0)))
        ranges = torch.where(high > low, high - low, 1.0)
        slopes = _measure_slopes(model, rows.take(slice(WIDTH_ROWS // 2))) * inputs.gain * ranges
        weights = (slopes / slopes.max() + 1e-3).nan_to_num(1.0).sqrt()
        inputs.gain = (inputs.gain > 0) * weights / ranges
        has_ramps = task.classes is None and options.solver == "auto" and options.has_automatic_size
        _add_projection(candidate, inputs(rows.x[:VALIDATION_ROWS]), has_ramps, generator)
    rows = rows.take(slice(centers.ROWS_PER_CENTER * centers.MAX_CENTERS))
    rows = rows._replace(x=candidate.transform(rows.x))
    count = options.n_centers
    if is_auto(count):
        count = min(max(len(rows.x) // 8, 16), MAX_TRAINED_CENTERS, len(rows.x))
        if candidate.ramps is not None:
            # Beside a regression's closed form, more centres pay only on a large table.
            count = min(count, max(MAX_TRAINED_CENTERS // 2, len(rows.x) // 32))
    if options.has_given_centers:
        points = candidate.transform(options.centers.to(rows.x.device))
    elif options.is_greedy or not isinstance(options.centers, str) or count > len(rows.x):
        points = candidate.transform(model.centers)
    else:
        points = centers.place_by_method(rows, count, options.centers, task, generator)
    basis, sigma = "gaussian" if is_auto(options.basis) else options.basis, options.sigma
    if is_auto(sigma):
        # A basis that trains well is narrower than one that solves well.
        factor = 0.75 * basis_functions.resolve_basis(basis).width
        sigma = factor * widths.from_data(points, rows.x[:WIDTH_ROWS], "center")[:, None]
    candidate.network = centers.make_network(
        points,
        len(outputs.unit),
        basis=basis,
        sigma=sigma,
        sigma_per="center_feature",
        bias=options.bias,
        # Normalising lowered the error of most regressions, and raised that of most classifiers.
        normalize=task.classes is None and options.solver == "auto" and is_auto(options.basis),
        learn_centers=not options.has_given_centers,
        learn_sigma=is_auto(options.sigma),
    )
    candidate.choices = model.choices | {
        "n_centers": len(points),
        "basis": basis_functions.get_basis_label(basis),
        "ridge": _initialize_readout(candidate, rows, options),
        "solver": "varpro" if options.solver == "varpro" else "gradient",
    }
    return candidate


def _measure_slopes(model: RBFModel, rows: Batch) -> Tensor:
    """Return the root mean square slope, `(D,)`, of `model.network` along each scaled column."""
    assert rows.y is not None
    with torch.enable_grad():
        # Slightly off the rows, where a basis with a cusp has no slope.
        z = model.inputs(rows.x)
        z = z.lerp(z.roll(1, 0), 0.05).requires_grad_()
        # Several outputs are mixed by their targets, which makes their order irrelevant.
        outputs = model.network(model.project_inputs(z)) * torch.nn.functional.normalize(rows.y)
        return torch.autograd.grad(outputs.sum(), z)[0].square().mean(0).sqrt() * (
            model.inputs.gain > 0
        )


def _add_projection(model: RBFModel, z: Tensor, has_ramps: bool, generator: Generator) -> None:
    """Project `z`, the scaled rows, to its strongest directions, with a mean variance of one."""
    projection = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    if z.shape[1] > MAX_DIRECTIONS:
        projection = cast_like(principal_axes(cast_to_float64(z - z.mean(0)), MAX_DIRECTIONS)[0], z)
    projection = projection / (z @ projection).var(0, correction=0).mean().sqrt().clamp(min=1e-30)
    if has_ramps:
        model.ramps = scaling.fit_ramps(z, noise.select_columns(z), noise.RAMP_BINS)
        # The ramps get spare directions to fill, whose symmetry small random entries break.
        padding = (0, max(MAX_DIRECTIONS // 4 - z.shape[1], 0), 0, model.ramps.start.numel())
        projection = torch.nn.functional.pad(projection, padding)
        projection += (sample_uniform(generator, *projection.shape, like=z) - 0.5) / 32
    model.projection = torch.nn.Parameter(projection)


def _initialize_readout(model: RBFModel, rows: Batch, options: Options) -> float:
    """Solve the readout on the transformed `rows`, and return the ridge."""
    assert rows.y is not None
    network, ridge = model.network, options.ridge
    if is_auto(ridge):
        # A tenth of a column's energy: weights that cancel would not survive the first steps.
        total_weight = len(rows.x) if rows.weight is None else float(rows.weight.sum())
        ridge = (
            0.1 * total_weight * float(network.rbf(rows.x[:WIDTH_ROWS]).var(0, correction=0).mean())
        )
    targets = rows.y * (1 + (model.classes is not None))
    network.solve(rows.x, targets, sample_weight=rows.weight, ridge=ridge)
    network.linear.requires_grad_(options.solver != "varpro")
    return ridge


def add_input_noise(z: Tensor) -> Tensor:
    """Return the shuffled rows `z` plus noise with their own covariance, and no random draw."""
    return z + INPUT_NOISE * (z.roll(1, 0) - z.roll(2, 0)).detach()
