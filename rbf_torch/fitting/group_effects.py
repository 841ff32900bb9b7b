"""What a model knows of the groups of duplicate rows that it was fitted on.

The model itself is validated on new groups. A row that falls on a known group is moved towards
that group's mean target, as a random effect would move it.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from rbf_torch.batches import Batch
from rbf_torch.fitting import scaling
from rbf_torch.fitting.centers import MAX_CENTERS
from rbf_torch.ops.neighbors.metrics import nearest_other, nearest_without_sync
from rbf_torch.ops.precision import cast_like, cast_to_float64


class GroupEffects(nn.Module):
    """Holds the centre of each group, in units of the groups' radius, and its mean target."""

    centers: Tensor
    means: Tensor
    shrinkage: Tensor
    noise: Tensor  # the error within a known group, in scaled units

    def __init__(self, inputs: scaling.Scaler, group_count: int, output_count: int) -> None:
        super().__init__()
        self.inputs, like = inputs, inputs.unit
        self.register_buffer("centers", like.new_zeros(group_count, len(like)))
        self.register_buffer("means", like.new_zeros(group_count, output_count))
        self.register_buffer("shrinkage", like.new_zeros(group_count, 1))
        self.register_buffer("noise", like.new_ones(output_count))

    def forward(self, x: Tensor, predictions: Tensor) -> Tensor:
        """Return the `predictions`, `(*, T)`, for raw rows `(*, D)`, with the effects applied."""
        indices, membership = self._match_groups(x)
        return predictions.lerp(self.means[indices], membership * self.shrinkage[indices])

    def adjust_std(self, x: Tensor, std: Tensor) -> Tensor:
        """Return the `std` of a new group, `(*, T)`, replaced where `x` falls on a known one."""
        membership = self._match_groups(x)[1]
        return torch.hypot(
            std * (1 - membership), self.noise * membership + torch.finfo(std.dtype).tiny
        )

    def get_options(self) -> dict[str, Any]:
        return {"bends": self.inputs.bends, "sizes": [len(self.inputs.unit), *self.means.shape]}

    @classmethod
    def from_options(cls, bends: bool, sizes: list[int]) -> Self:
        return cls(scaling.Scaler(sizes[0], bends), *sizes[1:])

    def _match_groups(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's nearest group, `(*,)`, and its membership from 0 to 1, `(*, 1)`."""
        z = self.inputs(x)
        rows = z.detach().reshape(1, -1, z.shape[-1])
        indices = nearest_without_sync(rows, self.centers[None], "euclidean", False)[0]
        indices = indices.view(z.shape[:-1])
        # At three radii the membership is below rounding, and the clamp keeps the powers finite.
        squares = (z - self.centers[indices]).clamp(-3, 3).square().sum(-1, keepdim=True)
        return indices, (-squares.square()).exp()


def fit_group_effects(
    rows: Batch, ids: Tensor, validated: Tensor, predictions: Tensor
) -> GroupEffects | None:
    """Return the effects of the largest groups `ids` of `rows`, whose `y` is values or indicators.

    `predictions` are for the rows at the indices `validated`, each made without its group.
    """
    assert rows.y is not None
    inputs = scaling.fit_standard_scaler(scaling.clip_outlying_cells(rows.x), None, predictions)
    z, y = cast_to_float64(inputs(rows.x)), cast_to_float64(rows.y)
    weight = cast_to_float64(torch.ones_like(ids) if rows.weight is None else rows.weight)[:, None]
    weight, ids, validated = weight / weight.mean(), ids.to(z.device), validated.to(z.device)
    sizes = ids.bincount()
    if not (is_repeated := sizes[ids[validated]] > 1).any() or len(sizes) < 2:
        return None
    totals, input_sums, target_sums = (
        values.new_zeros(len(sizes), values.shape[1]).index_add_(0, ids, values)
        for values in (weight, z, weight * y)
    )
    # The prediction counts as this many rows of the group, chosen by leaving out one row.
    indices, predicted = validated[is_repeated], cast_to_float64(predictions)[is_repeated]
    other_weight = totals[ids[indices]] - weight[indices]
    other_sums = target_sums[ids[indices]] - weight[indices] * y[indices]

    def compute_errors(prior_weight: float) -> Tensor:
        means = (other_sums + prior_weight * predicted) / (other_weight + prior_weight)
        return (weight[indices] * (means - y[indices]).square()).sum(0)

    prior_weight = min(
        (2.0**power for power in range(-8, 9)), key=lambda w: compute_errors(w).sum()
    )
    kept = sizes.argsort(descending=True, stable=True)[:MAX_CENTERS]
    centers = input_sums / sizes[:, None]
    # The radius lies between the size of a group and the distance to the next.
    spacing = (
        (centers[kept] - centers[kept][nearest_other(centers[None, kept])[0]]).norm(dim=1).median()
    )
    # A new row lies farther from a centre than the rows that it is the mean of.
    counts = sizes[ids[indices]]
    size = (
        (z[indices] - centers[ids[indices]]).norm(dim=1) * ((counts + 1) / (counts - 1)).sqrt()
    ).mean()
    radius = (
        (spacing * size.maximum(spacing / 1000)).sqrt().clamp(min=torch.finfo(torch.float32).eps)
    )
    inputs.gain /= float(radius)
    effects = GroupEffects(inputs, len(kept), y.shape[1])
    effects.centers = cast_like(centers[kept] / radius, predictions)
    effects.means = cast_like((target_sums / totals)[kept].nan_to_num(0.0), predictions)
    effects.shrinkage = cast_like((totals / (totals + prior_weight))[kept], predictions)
    variance = compute_errors(prior_weight) / weight[indices].sum()
    effects.noise = cast_like(variance.nan_to_num(0.0).sqrt(), predictions)
    return effects
