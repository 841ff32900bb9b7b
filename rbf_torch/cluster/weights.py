"""Sample weights: their running mean, and the removal of rows whose weight is zero."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rbf_torch.batches import Batch
from rbf_torch.ops.precision import cast_to_float64


class WeightSummary(NamedTuple):
    """A mergeable summary of the positive weights of B problems. Each array is `(B,)`.

    Weights are divided by `mean`, so that their scale affects neither rounding nor a learning rate.
    """

    row_count: npt.NDArray[np.float64]
    mean: npt.NDArray[np.float64]
    is_uniform: bool = False  # whether all the positive weights are known to equal `mean`

    def merge(self, other: "WeightSummary") -> "WeightSummary":
        if not self.row_count.any():
            return other
        if not other.row_count.any():
            return self
        row_count = self.row_count + other.row_count
        divisor = row_count.clip(min=1)
        mean = self.mean * (self.row_count / divisor) + other.mean * (other.row_count / divisor)
        # Equal means stay exact, so that unweighted batches keep a mean of 1.
        is_equal = self.mean == other.mean
        return WeightSummary(
            row_count,
            np.where(is_equal | (row_count == 0), self.mean, mean),
            self.is_uniform and other.is_uniform and bool(is_equal.all()),
        )


def summarize_weights(batch: Batch, problem_count: int = 1) -> WeightSummary:
    """Summarize a batch that holds the rows of `problem_count` problems consecutively."""
    if batch.weight is None or not len(batch.x):
        row_count = np.full(problem_count, len(batch.x) / problem_count)
        return WeightSummary(row_count, np.ones(problem_count), True)
    weight = cast_to_float64(batch.weight).reshape(problem_count, -1)
    maximum = weight.amax(1)
    # A sum of ratios to the maximum cannot overflow, and is exact for uniform weights.
    columns = weight.count_nonzero(1), maximum, (weight / maximum[:, None]).nansum(1)
    row_count, scale, ratio_sum = torch.stack(columns).cpu().numpy()
    mean = np.where(row_count > 0, scale * (ratio_sum / row_count.clip(min=1)), 1.0)
    return WeightSummary(row_count, mean, bool((ratio_sum == row_count).all()))


def drop_zero_weight_rows(batch: Batch) -> Batch:
    """Return the rows of positive weight. The batch is copied only if it has others."""
    if batch.weight is None or batch.weight.all():
        return batch
    return batch.take(batch.weight.nonzero()[:, 0])


def compact_problems(batch: Batch, summary: WeightSummary) -> Batch:
    """`drop_zero_weight_rows` for consecutive problems, which must keep equal row counts.

    A shorter problem is padded with copies of its first row, at weight 0.
    """
    if batch.weight is None or summary.row_count.sum() == len(batch.x):
        return batch
    weight = batch.weight.reshape(len(summary.row_count), -1)
    index = (weight == 0).byte().argsort(dim=1, stable=True)[:, : int(summary.row_count.max())]
    offsets = torch.arange(0, weight.numel(), weight.shape[1], device=weight.device)
    weight = weight.gather(1, index)
    index = torch.where(weight > 0, index, index[:, :1]) + offsets[:, None]
    return Batch(batch.x[index.flatten()], None, weight.flatten())


def normalize_weights(batch: Batch, summary: WeightSummary) -> Tensor:
    """Return the weights divided by their problem's mean: `(N,)`, in float64."""
    weight = batch.weight
    if weight is None:
        weight = torch.ones(len(batch.x), device=batch.x.device)
    problem_count = len(summary.mean)
    weight = cast_to_float64(weight).reshape(problem_count, len(weight) // problem_count)
    return (weight / torch.from_numpy(summary.mean[:, None]).to(weight.device)).flatten()
