"""Variable projection: the weights are solved, so only centres and widths are searched."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Source
from rbf_torch.distributed import Group
from rbf_torch.nn.residual import sum_squared_errors
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.progress import track_progress
from rbf_torch.solvers.solution import SolveReport

# The objective is that of a full pass, so its gradient has no noise to average over.
BETAS = (0.8, 0.95)


@torch.no_grad()
def run_variable_projection(
    network: Any,
    solve: Callable[[float | str], SolveReport],
    source: Source,
    steps: int,
    lr: float,
    ridge: float | str,
    group: Group,
) -> SolveReport:
    """Train an `RBFNetwork` in place, and leave it at the lowest objective of any step."""
    learned = {name: p for name, p in network.rbf.named_parameters("rbf") if p.requires_grad}
    if not learned:
        raise checks.make_argument_error(
            "network", "centres or widths to learn", "fixed ones", "Use solve"
        )
    report = solve(ridge)
    width = float(network.rbf.sigma.median())
    # A parametrization or pruning stores the centres under a longer name.
    groups = [
        {"params": [p], "lr": lr * (width if "centers" in name else 1)}
        for name, p in learned.items()
    ]
    optimizer = torch.optim.Adam(groups, betas=BETAS)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best_objective, best_tensors, best_report = math.inf, _clone_tensors(network), report
    first_objective = 0.0
    for step in track_progress(range(steps + 1), "Variable projection"):
        tensors = _clone_tensors(network)
        error, total_weight, gradients = _compute_gradients(
            network, tensors, list(learned), source, group
        )
        weight = cast_to_float64(network.linear.weight)
        objective = error + report.ridge * float(weight.square().sum())
        if objective < best_objective:
            residual = math.sqrt(error / total_weight / len(weight))
            best_objective, best_tensors = objective, tensors
            best_report = replace(report, residual=residual)
        if step == steps:
            break
        # Relative to the first objective, so that Adam's ε means the same in any units.
        first_objective = first_objective or objective or 1.0
        _apply_gradients(optimizer, [gradient / first_objective for gradient in gradients])
        schedule.step()
        report = solve(report.ridge)
    for name, tensor in _get_tensors(network).items():
        tensor.copy_(best_tensors[name])
    return best_report


def _get_tensors(network: Any) -> dict[str, Tensor]:
    return dict((*network.named_parameters(), *network.named_buffers()))


@torch.inference_mode(False)
def _clone_tensors(network: Any) -> dict[str, Tensor]:
    """Return copies that autograd accepts, even if `network` was created in inference mode."""
    return {name: tensor.detach().clone() for name, tensor in _get_tensors(network).items()}


def _apply_gradients(optimizer: torch.optim.Optimizer, gradients: list[Tensor]) -> None:
    """Take one optimizer step, and preserve the `.grad` that the caller has accumulated."""
    parameters = [group["params"][0] for group in optimizer.param_groups]
    accumulated = [parameter.grad for parameter in parameters]
    try:
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = cast_like(gradient, parameter)
        optimizer.step()
    finally:
        for parameter, previous in zip(parameters, accumulated):
            parameter.grad = previous


@torch.inference_mode(False)
@torch.enable_grad()
def _compute_gradients(
    network: Any, tensors: dict[str, Tensor], names: list[str], source: Source, group: Group
) -> tuple[float, float, list[Tensor]]:
    """Return the squared error at `tensors`, the total weight, and the gradients for `names`.

    At solved weights, the gradient with the weights held constant is that of the whole objective.
    """
    leaves = [tensors[name].requires_grad_() for name in names]
    gradients = [cast_to_float64(torch.zeros_like(leaf)) for leaf in leaves]
    totals = gradients[0].new_zeros(2)
    with distributed.all_reduce_sum(group, totals, *gradients):
        for chunk in source:
            x, y, weight = (
                part.clone() if part is not None and part.is_inference() else part
                for part in chunk.to(leaves[0].device)
            )
            assert y is not None
            sums = sum_squared_errors(torch.func.functional_call(network, tensors, x), y, weight)
            totals += sums.detach()
            for gradient, part in zip(gradients, torch.autograd.grad(sums[0], leaves)):
                gradient += cast_to_float64(part)
    error, total_weight = totals.tolist()
    return error, total_weight, gradients
