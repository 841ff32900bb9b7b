"""The effective number of weighted rows, from a histogram that can be merged."""

import math

import torch
from torch import Tensor

# Rows are counted in bins of weight that are this factor wide, with weight 1 in the middle one.
WEIGHT_BINS, BIN_FACTOR = 128, 4.0
# A row counts in full from this share of a heavy row's weight, and in proportion below it. The
# heavy row is this far from the top, since a few rows may be pinned with huge weights.
FULL_SHARE, HEAVY_RANK = 1e-3, 10
# Beside the very heaviest, that share is this.
FULL_SHARE_OF_HEAVIEST = 1e-8
# Rows below this fraction of the heavy row's weight take no part in any choice.
NEGLIGIBLE_FRACTION = 1e-8


def weight_counts(weight: Tensor) -> Tensor:
    """The rows in each bin of the float64 `weight`, `(WEIGHT_BINS,)`. Counts of parts add up."""
    bins = (weight.log() / math.log(BIN_FACTOR) + WEIGHT_BINS // 2).clamp(0, WEIGHT_BINS - 1)
    counts = weight.new_zeros(WEIGHT_BINS)
    return counts.index_add_(0, bins.round().long(), (weight > 0).to(counts.dtype))


def scale_counts(counts: Tensor, factor: float) -> Tensor:
    """Return the `weight_counts` of weights times `factor`. A bin's rows split between two bins."""
    bins = torch.arange(WEIGHT_BINS, dtype=counts.dtype, device=counts.device)
    positions = (bins + counts.new_tensor(factor).log() / math.log(BIN_FACTOR)).clamp(
        0, WEIGHT_BINS - 1
    )
    return (1 - (bins[:, None] - positions).abs()).clamp(min=0) @ counts


def effective_rows(counts: Tensor) -> float:
    """The rows that have a say in a fit, from their `weight_counts`."""
    weights, heavy, heaviest = _get_bin_weights(counts.cpu())
    full = (FULL_SHARE * heavy).maximum(FULL_SHARE_OF_HEAVIEST * heaviest)
    return float(counts.cpu() @ (weights / full).clamp(max=1))


def count_significant_rows(counts: Tensor) -> float:
    """Return the number of rows whose weight is not negligible, from their `weight_counts`."""
    weights, heavy, _ = _get_bin_weights(counts.cpu())
    return float(counts.cpu()[weights >= NEGLIGIBLE_FRACTION * heavy].sum())


def _get_bin_weights(counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the relative weights of the bins, of the heavy row and of the heaviest row."""
    weights = BIN_FACTOR ** torch.arange(WEIGHT_BINS, dtype=counts.dtype, device=counts.device)
    heavier = counts.flip(0).cumsum(0).flip(0)
    heavy, heaviest = (weights[heavier >= heavier[0].clamp(max=n)].max() for n in (HEAVY_RANK, 1))
    return weights, heavy, heaviest
