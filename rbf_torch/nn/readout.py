"""A layer and the `nn.Linear` after it: their fused forward pass, and the solve for its weights."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from rbf_torch import checks
from rbf_torch.batches import Batch, MappedBatches, Source
from rbf_torch.distributed import Group
from rbf_torch.nn import residual, shapes
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.rollback import restore_on_failure
from rbf_torch.ops.precision import get_compute_dtype, without_autocast
from rbf_torch.ops.rbf import reference
from rbf_torch.ops.rbf.activations import compute_activations, compute_readout
from rbf_torch.ops.rbf.design_tiles import DesignTiles
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.solvers import choice
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.solution import Solution, SolveReport


@torch.no_grad()
def solve_readout(
    layer: RBFLayer,
    linear: nn.Linear,
    source: Source,
    ridge: float | str = "auto",
    method: str = "auto",
    group: Group = None,
) -> SolveReport:
    """Solve for the `linear` that follows `layer`, and report the residual of what is stored."""
    problem = readout_problem(layer, linear, source, group)
    solution = choice.solve(problem, ridge, method, source.n_rows)
    with restore_on_failure(layer, linear):
        report = write_solution(linear, solution)
        layer.mark_trained()
        if not residual.is_rounding_significant(problem, linear, report.residual):
            return report
        measured = residual.measure_residual(problem, partial(compute_outputs, layer, linear))
        return replace(report, residual=measured, passes=report.passes + 1)


def write_solution(linear: nn.Linear, solution: Solution) -> SolveReport:
    write_weights(linear, solution.weight, solution.bias)
    return solution.report


@torch.no_grad()
def write_weights(linear: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    """Write `weight`, `(M, T)`, and `bias`, `(T,)`, unless either is invalid."""
    weight, bias = weight.T.to(linear.weight.dtype), bias.to(linear.weight.dtype)
    if weight.shape != linear.weight.shape:
        expected = f"(outputs, centres) = {tuple(linear.weight.shape)}"
        raise checks.make_argument_error("data", expected, tuple(weight.shape))
    if linear.bias is None and bias.any():
        raise checks.make_argument_error(
            "data", "a state without a bias, like the network", "one with a bias"
        )
    if not (weight.isfinite().all() and bias.isfinite().all()):
        remedy = "Scale the targets, raise the ridge or use a wider dtype"
        raise checks.make_argument_error(
            "y", f"weights that fit in {weight.dtype}", "an overflow", remedy
        )
    linear.weight.copy_(weight)
    if linear.bias is not None:
        linear.bias.copy_(bias)


def readout_problem(
    layer: RBFLayer, linear: nn.Linear, source: Iterable[Batch], group: Group
) -> Problem:
    check_readout(linear)
    # Each column of the design peaks at the row that joins its centre with those of other groups.
    centers = shapes.join_groups(layer.centers.detach()).repeat(layer.groups, 1)

    def compute_design(x: Tensor, least_rows: int) -> Iterable[tuple[slice, Tensor]]:
        if _is_stock(layer, RBFLayer) and layer.groups == 1:
            return DesignTiles(x, layer.get_rbf_parameters(), least_rows)
        tiles = make_row_slices(len(x), len(centers), centers.dtype, x.device, least_rows)
        return ((rows, layer(x[rows]).to(get_compute_dtype(centers.dtype))) for rows in tiles)

    def check_targets(batch: Batch) -> Batch:
        if batch.y is not None and batch.y.shape[1] != linear.out_features:
            remedy = "Set out_features to match, and give classes as one-hot columns"
            raise checks.make_argument_error(
                "y", f"{linear.out_features} outputs", batch.y.shape[1], remedy
            )
        return batch

    batches = MappedBatches(source, check_targets)
    return Problem(
        batches, compute_design, centers, linear.bias is not None, group, linear.out_features
    )


def check_readout(linear: nn.Linear) -> None:
    """Raise if a tensor of `linear` is recomputed on each use, which would discard the solution."""
    if not {"weight", "bias"} <= linear._parameters.keys():
        received = f"a {type(linear).__name__} whose weight or bias is not a parameter"
        remedy = "Remove its parametrization or pruning, or train it by gradient"
        raise checks.make_argument_error("linear", "a plain nn.Linear", received, remedy)


def compute_outputs(layer: RBFLayer, linear: nn.Linear, x: Tensor) -> Tensor:
    if not (_is_stock(layer, RBFLayer) and _is_stock(linear, nn.Linear)):
        # Solved weights cancel heavily, which half precision cannot follow.
        with without_autocast(x.device):
            return linear(layer(x))
    checks.check_feature_count("x", x, layer.in_features)
    rows, parameters, weight = shapes.flatten_rows(x), layer.get_rbf_parameters(), linear.weight
    if layer.groups == 1:
        out = compute_readout(rows, parameters, weight, linear.bias)
    else:
        rows = shapes.split_groups(rows, layer.groups)
        # Each group's share of the outputs is stored, unless its activations are fewer.
        if weight.shape[0] < layer.n_centers:
            group_weights = shapes.split_groups(weight, layer.groups)
            out = compute_readout(rows, parameters, group_weights, None).sum(0)
        else:
            phi = shapes.join_groups(compute_activations(rows, parameters))
            with without_autocast(x.device):
                out = reference.linear(phi, weight)
        out = out if linear.bias is None else out + linear.bias
    return shapes.restore_leading_shape(out, x, weight.dtype)


def _is_stock(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or "forward" in module.__dict__
    )
