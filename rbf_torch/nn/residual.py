"""The training error of a readout as it is stored, after rounding to the network's dtype.

A solver reports the error of its float64 solution. Large weights or a large target offset can
make the stored readout much less accurate than that.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from rbf_torch import distributed
from rbf_torch.ops.precision import cast_to_float64, get_float64_device
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.state import LeastSquares

# The magnitude of the activations is estimated at this many centres.
PROBE_COUNT = 8


def is_rounding_significant(problem: Problem, linear: nn.Linear, residual: float) -> bool:
    """Return whether ε times the norm of an output's terms exceeds `residual` on any rank.

    The RMS rounding error is about a fifth of that bound, so below it the residual changes by 2%.
    """

    def compare_bound() -> bool:
        probes = problem.landmarks[:: -(-problem.n_columns // PROBE_COUNT)]
        peak = max(float(tile.abs().max()) for _, tile in problem.design(probes, len(probes)))
        squares = cast_to_float64(linear.weight).mul(peak).square().sum(1)
        if linear.bias is not None:
            squares += cast_to_float64(linear.bias).square()
        return torch.finfo(linear.weight.dtype).eps * float(squares.mean().sqrt()) > residual

    return any(distributed.gather_results(problem.group, compare_bound))


def measure_residual(problem: Problem, predict: Callable[[Tensor], Tensor]) -> float:
    """Return the weighted RMSE of `predict`, from one pass over the rows of every rank."""
    sums = torch.zeros(2, dtype=torch.float64, device=get_float64_device(problem.device))
    with distributed.all_reduce_sum(problem.group, sums):
        for chunk in problem.batches:
            chunk = chunk.to(problem.device)
            tiles = make_row_slices(len(chunk.x), problem.n_columns, problem.dtype, problem.device)
            for x, y, weight in map(chunk.take, tiles):
                assert y is not None
                sums += sum_squared_errors(predict(x), y, weight)
    return float((sums[0] / sums[1] / problem.n_outputs).sqrt())


def sum_squared_errors(outputs: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
    """Return `Σ weight · ‖outputs − y‖²` and `Σ weight` in float64, `(2,)`."""
    errors = cast_to_float64(outputs) - cast_to_float64(y)
    weight = errors.new_ones(len(errors)) if weight is None else cast_to_float64(weight)
    # The error of a row of weight 0 may overflow.
    squares = errors.where(weight[:, None] > 0, 0).square().sum(1)
    return torch.stack([squares @ weight, weight.sum()])


def estimate_residual(state: LeastSquares, linear: nn.Linear) -> float:
    """Return the weighted RMSE of `linear` on the rows of `state`, which are no longer available.

    The rounding of the weights and the bias is exact; that of the outputs is an expected value.
    """
    summary, matrix = state.summary(), state.matrix
    weight = cast_to_float64(linear.weight).T.to(matrix.device)
    bias = 0 if linear.bias is None else cast_to_float64(linear.bias).to(matrix.device)
    identity = torch.eye(weight.shape[1], dtype=matrix.dtype, device=matrix.device)

    def compute_mean_square(constant: Tensor, target_coefficients: Tensor) -> Tensor:
        # The columns of the state are [1, design − design_shift, y − target_shift].
        coefficients = torch.cat([constant[None], weight, target_coefficients])[-len(matrix) :]
        product = matrix @ coefficients
        squares = product * (coefficients if state.method == "gram" else product)
        return squares.sum(0).clamp(min=0) / summary.total_weight

    offset = state.design_shift @ weight
    error = compute_mean_square(bias - state.target_shift + offset, -identity)
    variance = compute_mean_square(offset - summary.design_mean @ weight, 0 * identity)
    magnitude = (summary.target_mean.square() + variance).sqrt()
    spacing = torch.finfo(linear.weight.dtype).eps * magnitude.log2().floor().exp2()
    # Outputs that vary by less than the spacing of the dtype all round to the bias.
    return float((error + variance.minimum(spacing.square() / 12)).mean().sqrt())
