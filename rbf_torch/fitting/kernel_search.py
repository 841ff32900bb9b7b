"""Learning the kernel: a basis, a width and a monotone warp for each column, and a linear map."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from rbf_torch import basis_functions
from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling, tasks
from rbf_torch.fitting.kernel_objective import BLOCK_ROWS, Family, Objective
from rbf_torch.fitting.splits import VALIDATION_ROWS, Grouping
from rbf_torch.ops.precision import cast_like, get_float64_device
from rbf_torch.randomness import sample_permutation
from rbf_torch.solvers.leave_one_out import SKETCH_COLUMNS
from rbf_torch.solvers.output_order import make_output_sketch

# From smooth to rough. The search starts with the middle one.
AUTOMATIC_BASES = ("gaussian", "matern32", "laplacian")
# Adam steps in one phase of the search. With the learning rate, a width can change twentyfold.
STEP_COUNT, LEARNING_RATE = 20, 0.2


class Kernel(NamedTuple):
    scaler: scaling.Scaler  # with the columns' weights in its gain
    projection: Tensor | None  # (D, D)
    basis: Any
    sigma: float
    noise: float  # its variance, relative to the kernel's
    # The factor by which the search has shrunk the residuals, or a classifier's temperature, on the
    # rows that it saw.
    optimism: float

    def transform(self, x: Tensor) -> Tensor:
        """Return raw rows, `(N, D)`, as the kernel sees them."""
        tiles = x.split(VALIDATION_ROWS)
        return torch.cat([scaling.project_rows(self.scaler(t), self.projection) for t in tiles])


def is_positive_definite(basis: Any) -> bool:
    resolved = basis_functions.resolve_basis(basis)
    return resolved.decays and not resolved.has_zeros


@torch.no_grad()
def learn_kernel(
    rows: Batch,
    grouping: Grouping,
    times: Tensor,
    task: tasks.Task,
    basis: Any,
    generator: Generator,
) -> Kernel:
    """Return the best kernel for shuffled `rows`, which were at the indices `times` in the data.

    A `basis` that is `"auto"` or no covariance function is replaced by the best automatic one.
    """
    like = task.outputs.unit
    device, positions = get_float64_device(like.device), None
    # In a table that is sorted by class, correlated noise would explain every label.
    if grouping.validation == "time" and task.classes is None:
        positions = times.to(device, torch.float64)
    elif grouping.validation == "groups" and not grouping.has_duplicates:
        # Far enough apart that only the rows of one group are correlated.
        positions = grouping.ids.to(device).double() * 1e12
    rows, pool = rows.to(device), grouping.find_distinct_rows().to(device)
    assert rows.y is not None
    if task.classes is None and rows.y.shape[1] > SKETCH_COLUMNS:
        sketch = make_output_sketch(rows.y[:VALIDATION_ROWS], SKETCH_COLUMNS)
        rows = rows._replace(y=rows.y @ sketch)
    objective = Objective(rows, positions, task.classes is not None, torch.finfo(like.dtype).eps)
    pool = pool if rows.weight is None else pool[rows.weight[pool] > 0]
    bases = [basis] if basis != "auto" and is_positive_definite(basis) else list(AUTOMATIC_BASES)
    vector, family, optimism = objective.initial, Family(bases[0], is_plain=True), 1.0
    if len(pool) > 3:
        vector, family, optimism = _search_families(objective, bases, pool, generator)
    parameters = objective.unpack_parameters(vector, family)
    shift, unit, gain = objective.compute_warp(parameters)
    weights, projection = parameters.columns[0].exp(), objective.compute_projection(parameters)
    norm = weights[objective.is_varying].square().mean().sqrt().nan_to_num(1.0)
    return Kernel(
        scaler=scaling.make_scaler(shift, unit, gain / norm, not family.is_plain, like),
        projection=projection if projection is None else cast_like(projection, like),
        basis=family.basis,
        sigma=float(objective.compute_sigma(parameters, family.basis) / norm),
        noise=float(objective.compute_noise(parameters)) + objective.min_noise,
        optimism=optimism,
    )


def _search_families(
    objective: Objective, bases: list[Any], pool: Tensor, generator: Generator
) -> tuple[Tensor, Family, float]:
    """Return the best parameters for the rows at the indices `pool`, their family and optimism."""
    families, halves = [Family(bases[0], is_plain=True), *map(Family, bases)], pool.tensor_split(2)

    def draw_block(indices: Tensor = pool, size: int = BLOCK_ROWS) -> Tensor:
        return indices[sample_permutation(generator, len(indices), pool.device)[:size]]

    def draw_half_blocks() -> list[Tensor]:
        return [draw_block(half, BLOCK_ROWS // 2) for half in halves]

    # Two halves of the rows start the search cheaply, and later validate each other. The plain
    # family tests for a function without noise, so its noise starts at e⁻³¹.
    vectors = objective.initial.repeat(3, 1)
    objective.unpack_parameters(vectors[0], families[0]).log_noise.fill_(-7)
    first_families = [families[0], *[Family(bases[len(bases) // 2])] * 2]
    vectors, _ = _minimize_losses(
        objective, vectors, first_families, lambda: [pool[: BLOCK_ROWS // 3], *draw_half_blocks()]
    )
    half_vectors = vectors[1:]
    vectors = torch.stack([vectors[0], *[half_vectors.mean(0)] * len(bases)])

    def draw_shared_blocks() -> list[Tensor]:
        # Comparing the families is most of a small fit's time, so it then gets fewer rows.
        size = BLOCK_ROWS if len(pool) > 2 * BLOCK_ROWS else BLOCK_ROWS * 2 // 3
        is_fixed = len(objective.rows.x) <= BLOCK_ROWS
        return [pool[:size] if is_fixed else draw_block(pool, size)] * len(families)

    vectors, losses = _minimize_losses(
        objective, vectors, families, draw_shared_blocks, STEP_COUNT // 2
    )
    best = int(losses.argmin())
    vectors, family = torch.cat([vectors[best, None], half_vectors]), families[best]
    vectors, _ = _minimize_losses(
        objective, vectors, [family] * 3, lambda: [draw_block(), *draw_half_blocks()]
    )
    optimism = _measure_optimism(objective, vectors, family, halves)
    # More steps pay where they see new rows, or where there is no noise: the kernel is then right,
    # and the error is very sensitive to the widths.
    is_noise_free = family.is_plain and len(pool) <= BLOCK_ROWS
    if is_noise_free or len(pool) > VALIDATION_ROWS:
        final = [family._replace(leave_one_out_weight=0.0) if is_noise_free else family]
        vectors, _ = _minimize_losses(
            objective, vectors[:1], final, lambda: [draw_block()], 5 * STEP_COUNT // 2
        )
    return vectors[0], family, optimism


def _minimize_losses(
    objective: Objective,
    vectors: Tensor,
    families: list[Family],
    draw_blocks: Callable[[], list[Tensor]],
    step_count: int = STEP_COUNT,
) -> tuple[Tensor, Tensor]:
    """Return `vectors`, `(candidates, P)`, after Adam steps, and losses that compare them."""
    # `torch.optim` takes seconds to import, which is more than a small fit may take.
    momentum, variance, history = torch.zeros_like(vectors), torch.zeros_like(vectors), []
    for step in range(1, step_count + 1):
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            candidates = zip(vectors, families, draw_blocks())
            losses = torch.stack([objective.compute_losses(*part)[0] for part in candidates])
            gradient = torch.autograd.grad(losses.sum(), vectors)[0].nan_to_num(0.0, 0.0, 0.0)
        history.append((vectors.detach(), losses.detach().nan_to_num(math.inf)))
        momentum, variance = momentum.lerp(gradient, 0.2), variance.lerp(gradient**2, 0.05)
        deviation = (variance / (1 - 0.95**step)).sqrt() + 1e-3
        rate = LEARNING_RATE * min(1, 2 * (step_count + 1 - step) / step_count)
        vectors = vectors.detach() - rate / (1 - 0.8**step) * momentum / deviation
    all_vectors, all_losses = map(torch.stack, zip(*history))
    if len(objective.rows.x) > BLOCK_ROWS:
        return vectors, all_losses[-3:].mean(0)
    # Every step saw the same rows, so the best of them counts.
    losses, steps = all_losses.min(0)
    return all_vectors.take_along_dim(steps[None, :, None], 0)[0], losses


def _measure_optimism(
    objective: Objective, vectors: Tensor, family: Family, halves: tuple[Tensor, ...]
) -> float:
    """Compare each half's residuals under the other's parameters with those of `vectors[0]`."""
    first, second = (half[: BLOCK_ROWS * 2 // 3] for half in halves)
    block = torch.cat([first, second])
    own, by_first, by_second = (objective.compute_losses(v, family, block)[1] for v in vectors)
    crossed = torch.cat([by_second[: len(first)], by_first[len(first) :]])
    if objective.is_classification:
        rows = objective.rows.take(block)
        assert rows.y is not None
        logits = (tasks.expand_scores(rows.y - residuals) for residuals in (crossed, own))
        temperatures = [tasks.fit_temperature(part, rows)[0] for part in logits]
        return max(temperatures[0] / temperatures[1], 1.0)
    ratio = crossed.norm(dim=1).sum() / own.norm(dim=1).sum()
    # Without noise, the error falls so fast with the rows that the halves overstate it. Choosing
    # the family uses up about two rows more.
    return float(ratio.nan_to_num(1.0, 1.0).clamp(1, 3)) * (1 + 2 / len(objective.rows.x))


@torch.no_grad()
def measure_serial_gain(rows: Batch) -> float:
    """Return the nats a row that noise correlated between consecutive `rows` adds."""
    indices, losses = torch.arange(len(rows.x), device=rows.x.device), []
    families = list(map(Family, AUTOMATIC_BASES[1:]))
    for positions in (None, indices.double()):
        objective = Objective(rows, positions, False, torch.finfo(torch.float32).eps)
        vectors = objective.initial.repeat(len(families), 1)
        losses.append(
            _minimize_losses(objective, vectors, families, lambda: [indices] * 2)[1].min()
        )
    return float(losses[0] - losses[1]) / len(indices)
