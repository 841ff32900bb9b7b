"""Finding the targets that are gross errors, as opposed to a skewed or uneven noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling
from rbf_torch.fitting.splits import VALIDATION_ROWS
from rbf_torch.ops.neighbors.metrics import nearest

# An outlier's residual is this many times the upper quartile of its neighbours', which is about six
# standard deviations of a normal noise.
OUTLIER_FACTOR = 5.0


def find_outliers(rows: Batch, residuals: Tensor) -> Tensor | None:
    """Return a mask of outliers, or `None` if they hold under half of the squared error.

    `rows` are shuffled, transformed and encoded. Those of weight 0 are known outliers.
    """
    assert rows.y is not None
    weight = torch.ones_like(residuals[:, 0]) if rows.weight is None else rows.weight
    weight = (weight / weight.max()).to(residuals.dtype)
    magnitudes = residuals.norm(dim=1) * weight.sqrt()
    candidates = (magnitudes > OUTLIER_FACTOR * magnitudes.median()).nonzero()[:, 0]
    references = rows.x[:VALIDATION_ROWS]
    if not len(candidates) or len(references) < 16:
        return None
    neighbors = nearest(rows.x[None, candidates], references[None], 16)[:, 0]
    is_outlier = torch.zeros_like(magnitudes, dtype=torch.bool)
    local_scale = magnitudes[neighbors].sort(0).values[-5]
    is_outlier[candidates] = magnitudes[candidates] > OUTLIER_FACTOR * local_scale
    # Outliers that lie significantly to one side are the tail of a skewed noise, which belongs in
    # the mean, unless their targets lie apart from all the others.
    directions = F.normalize(residuals[is_outlier], dim=1)
    if directions.sum(0).norm() > 2 * directions.norm():
        is_outlier &= find_detached_targets(rows.y * (weight > 0)[:, None])
    squares = magnitudes.square()
    return is_outlier if 2 * squares[is_outlier].sum() > squares.sum() else None


def _find_extreme_targets(y: Tensor) -> Tensor:
    """Return a mask of the rows of `y`, `(N, T)`, that lie far outside the range of the others."""
    # Each value counts once, so that the rare values beside a mass of zeros are not extreme.
    levels, indices = y.unique(dim=0, return_inverse=True)
    return (scaling.clip_outlying_cells(levels) != levels).any(1)[indices]


def find_detached_targets(y: Tensor) -> Tensor:
    """Return a mask of the extreme rows of `y`, `(N, T)`, beyond a gap that no tail would leave."""
    distances = (y - y.median(0).values).norm(dim=1)
    ordered = distances.sort(descending=True).values
    counts = torch.arange(1, len(y), device=y.device)
    # The p-value of the gap, if the targets beyond it were an exponential tail. Up to four targets
    # are not significantly one-sided by themselves.
    p_values = (1 - ordered[:-1] * counts / ordered[:-1].cumsum(0)) ** (counts - 1)
    is_gap = (ordered[:-1] > 3 * ordered[1:]) & ((p_values < 0.01) | (counts <= 4))
    is_extreme = _find_extreme_targets(y)
    return is_extreme & (
        distances > ordered[(counts * (is_gap & (counts <= is_extreme.sum()))).max()]
    )


def mask_large_targets(rows: Batch, max_target: float) -> Batch:
    """Return `rows` with a weight of 0 where a target's magnitude exceeds `max_target`."""
    assert rows.y is not None
    if (mask := (rows.y.abs() <= max_target).all(1)).all():
        return rows
    weight = mask.float() if rows.weight is None else rows.weight * mask
    return Batch(rows.x, rows.y * mask[:, None], weight)
