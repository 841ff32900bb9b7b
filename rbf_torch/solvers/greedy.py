"""Forward selection by orthogonal least squares."""

import torch
from torch import Tensor

from rbf_torch.solvers.gram import Normal


def select(normal: Normal, count: int, goal: float = 0.0) -> Tensor:
    """Columns in the order chosen, each lowering the squared error most given those before it.

    It stops at `count`, when the mean squared error is down to `goal`, or when no column is left
    that the chosen ones do not already span. This is a pivoted Cholesky factorisation: `lengths`
    and `pulls` are those of the columns after the chosen ones have been projected out.
    """
    lengths, pulls = normal.matrix.diagonal().clone(), normal.rhs.clone()
    factor = lengths.new_zeros(count, len(lengths))
    least = max(normal.floor, 16 * normal.noise)
    error, cells = float(normal.target_squares.sum()), normal.summary.total_weight * pulls.shape[1]
    chosen: list[int] = []
    while len(chosen) < count:
        gains = torch.where(lengths > least, pulls.square().sum(1) / lengths, -1.0)
        best, done = int(gains.argmax()), factor[: len(chosen)]
        if gains[best] < 0:
            break
        root = lengths[best].sqrt()
        row = factor[len(chosen)] = (normal.matrix[best] - done[:, best] @ done) / root
        pulls -= torch.outer(row, pulls[best] / root)
        lengths -= row.square()
        lengths[best], error = 0, error - float(gains[best])
        chosen.append(best)
        if goal and error <= goal * cells:
            break
    return torch.tensor(chosen or [0], device=lengths.device)
