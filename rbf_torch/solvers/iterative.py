"""Preconditioned conjugate gradients: to refine a Gram solution, or alone for many centres."""

from collections.abc import Callable

import torch
from torch import Tensor

from rbf_torch import distributed
from rbf_torch.batches import Batch
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.randomness import make_generator
from rbf_torch.sampling import sample_rows
from rbf_torch.solvers import gram
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.solution import Solution, Summary

# The preconditioner is the Gram matrix of this many sampled rows a centre.
SAMPLED_ROWS_PER_COLUMN = 2
MAX_STEPS = 300
# A solve from scratch ends when the objective is within this share of its minimum.
TOLERANCE = 1e-4
# The error is followed by subtraction. Below this share of its start it has too few digits left, so
# the steps start again from a measured one, until that changes little.
MIN_SHARE = 1e-2
SETTLED_SHARE = 0.9
MAX_RESTARTS = 3


def conjugate_gradients(
    problem: Problem,
    summary: Summary,
    ridge: float,
    weight: Tensor,
    precondition: Callable[[Tensor], Tensor],
    tolerance: float,
    most_steps: int,
) -> tuple[Tensor, Tensor] | None:
    """Better weights and their squared error, or None if they were not reached in time."""
    for least_share in (MIN_SHARE, *[SETTLED_SHARE] * MAX_RESTARTS):
        found = _descent(problem, summary, ridge, weight, precondition, tolerance, most_steps)
        if found is None:
            break
        weight, squared_error, share = found
        if share >= least_share:
            return weight, squared_error
    return None


def _descent(
    problem: Problem,
    summary: Summary,
    ridge: float,
    weight: Tensor,
    precondition: Callable[[Tensor], Tensor],
    tolerance: float,
    most_steps: int,
) -> tuple[Tensor, Tensor, float] | None:
    """The weights, their squared error, and the lesser over the greater of that and its start."""
    gradient, squared_error = problem.gradient(weight, summary, targets=True)
    gradient -= ridge * weight
    objective = squared_error + ridge * weight.square().sum(0)
    # No step can gain what the dtype that predicts would round away.
    attainable = summary.eps**2 * objective + torch.finfo(objective.dtype).tiny
    direction = step = precondition(gradient)
    excess = (gradient * step).sum(0)
    for taken in range(most_steps + 1):
        if bool((excess <= tolerance * objective.abs() + attainable).all()):
            error = objective - ridge * weight.square().sum(0)
            share = (error / squared_error).nan_to_num(1.0)
            return weight, error, float(share.minimum(1 / share).min())
        if taken == most_steps:
            break
        image = ridge * direction - problem.gradient(direction, summary, targets=False)[0]
        length = (excess / (direction * image).sum(0)).nan_to_num(0.0, 0.0, 0.0)
        weight, gradient = weight + length * direction, gradient - length * image
        objective = objective - length * excess
        step = precondition(gradient)
        before, excess = excess, (gradient * step).sum(0)
        direction = step + (excess / before).nan_to_num(0.0, 0.0, 0.0) * direction
    return None


def solve(problem: Problem, ridge: float) -> Solution | None:
    """Solves without the full Gram matrix. None if it does not converge."""
    size = SAMPLED_ROWS_PER_COLUMN * problem.n_columns
    sample = sample_rows(problem.batches, size, make_generator(0), problem.group)
    assert sample.rows.y is not None
    summary = _summary(problem, sample.n_rows, sample.rows.y.shape[1])
    sketch = _sketch(problem, sample.rows, summary)
    # A ridge at the rounding cut-off stands in for dropping the directions below it.
    shift = max(ridge, sketch.floor)
    factor = gram.cholesky(sketch.matrix, shift + sketch.noise)
    del sketch
    if factor is None:
        return None
    # The sample can overstate a direction, and so hide its error, by as much as it was scaled up.
    tolerance = TOLERANCE * len(sample.rows.x) / sample.n_rows
    start = summary.design_mean.new_zeros(problem.n_columns, len(summary.target_mean))
    found = conjugate_gradients(
        problem, summary, shift, start, gram.solver(factor), tolerance, MAX_STEPS
    )
    return found and summary.solution(found[0], "cg", ridge, problem.n_columns, found[1])


def _summary(problem: Problem, n_rows: int, n_outputs: int) -> Summary:
    design = cast_to_float64(problem.landmarks.new_zeros(problem.n_columns))
    target, total = design.new_zeros(n_outputs), design.new_zeros(1)
    with distributed.all_reduce_sum(problem.group, design, target, total):
        for tile in problem.tiles(least_rows=128):
            assert tile.y is not None
            weight = tile.x.new_ones(len(tile.x)) if tile.weight is None else tile.weight
            design += cast_to_float64((tile.x * weight.to(tile.x.dtype)[:, None]).sum(0))
            target += cast_to_float64(weight) @ cast_to_float64(tile.y)
            total += cast_to_float64(weight).sum()
    design_mean, target_mean = (sums / total * problem.bias for sums in (design, target))
    return Summary(n_rows, float(total), design_mean, target_mean, problem.bias, problem.eps)


def _sketch(problem: Problem, sample: Batch, summary: Summary) -> gram.Normal:
    """Normal equations of the sample and of the landmarks, which leave no column unseen."""
    points, count = problem.landmarks, len(sample.x)
    weight = torch.ones(count, device="cpu") if sample.weight is None else sample.weight
    weight = weight / weight.mean() * summary.total_weight
    # A sampled row stands for many, but a landmark counts once: the data may never come near it.
    shares = [
        (sample.x, weight / count),
        (points.cpu(), weight.mean().expand(len(points)) / summary.n_rows),
    ]
    batches = [Batch(x, weights.new_zeros(len(x), 1), weights) for x, weights in shares]
    return Problem(batches, problem.design, points, problem.bias).state("gram").normal_equations()
