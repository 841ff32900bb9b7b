"""Checking an interpolator's arguments, and merging its repeated points."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.conversion import convert_to_rows, convert_to_tensor
from rbf_torch.ops.precision import cast_to_float64, get_float64_device


class Repeats(NamedTuple):
    """How the given rows make up the distinct points. Both are empty if no point repeats."""

    point_ids: Tensor  # (rows,)
    fractions: Tensor  # (rows,): each row's weight in the mean at its point

    def average_rows(self, rows: Tensor) -> Tensor:
        """Return a copy of `rows`, `(rows, C)`, with one row for each distinct point."""
        if not len(self.point_ids):
            return rows.clone()
        return _sum_by_point(rows * self.fractions[:, None], self.point_ids)


def convert_points(points: Any) -> Tensor:
    x = convert_to_rows("points", points, detach=False)
    if x.ndim != 2 or not len(x):
        raise checks.make_argument_error(
            "points", "shape (points, features), with a point", tuple(x.shape)
        )
    checks.check_finite("points", x.detach())
    return x


def convert_values(values: Any, row_count: int, device: torch.device) -> Tensor:
    y = convert_to_tensor("values", values, detach=False)
    if y.ndim not in (1, 2) or len(y) != row_count or not y.numel():
        raise checks.make_argument_error(
            "values", f"shape ({row_count},) or ({row_count}, outputs)", tuple(y.shape)
        )
    checks.check_finite("values", y.detach())
    return y.to(device).reshape(row_count, -1)


def convert_smoothing(smoothing: Any, like: Tensor) -> Tensor:
    """Return a number for each row of `like`. For `"auto"` they are 1, to be scaled later."""
    if isinstance(smoothing, str):
        checks.check_auto_or_number("smoothing", smoothing)
        smoothing = 1.0
    amounts = convert_to_tensor("smoothing", smoothing, detach=False)
    amounts = cast_to_float64(amounts.to(get_float64_device(like.device)))
    if amounts.shape not in ((), (len(like),)) or not bool((amounts >= 0).all()):
        raise checks.make_argument_error(
            "smoothing", f"'auto', a number or {len(like)} numbers, none negative", smoothing
        )
    checks.check_finite("smoothing", amounts.detach())
    return amounts.expand(len(like)).clone()


def convert_sigma(sigma: float | Tensor, like: Tensor) -> Tensor:
    """Return a `(1, 1)` copy, which keeps the gradient of a tensor."""
    checks.check_number("sigma", sigma, positive=True)
    return (
        convert_to_tensor("sigma", sigma, detach=False).to(like.device).double().view(1, 1).clone()
    )


def merge_repeated_points(x: Tensor, smoothing: Tensor) -> tuple[Tensor, Tensor, Repeats]:
    """Return one row for each distinct point. With smoothing, the solution is exactly the same."""
    point_ids, point_count = _find_distinct_rows(x.detach())
    if point_count == len(x):
        return x.clone(), smoothing, Repeats(point_ids.new_empty(0), x.new_empty(0))
    # Copies count in inverse proportion to their smoothing, and exact ones overrule the rest.
    is_exact = _sum_by_point((smoothing == 0).double(), point_ids) > 0
    divisors = torch.where(smoothing == 0, 1.0, smoothing)
    weights = torch.where(is_exact[point_ids], (smoothing == 0).double(), 1 / divisors)
    repeats = Repeats(point_ids, weights / _sum_by_point(weights, point_ids)[point_ids])
    distinct = x.new_empty(point_count, x.shape[1]).index_put_((point_ids,), x.detach())
    # The offsets are zero. They give each copy its part of the gradient.
    distinct = distinct + repeats.average_rows(x - x.detach())
    return distinct, _sum_by_point(repeats.fractions.square() * smoothing, point_ids), repeats


def _sum_by_point(values: Tensor, point_ids: Tensor) -> Tensor:
    shape = int(point_ids.max()) + 1, *values.shape[1:]
    return values.new_zeros(shape).index_add(0, point_ids, values)


def _find_distinct_rows(x: Tensor) -> tuple[Tensor, int]:
    """Return each row's index among the distinct rows, and their number.

    `unique(dim=0)` takes seconds for a million rows, where a sort of one column usually suffices.
    """
    groups, group_count = x.new_zeros(len(x), dtype=torch.long), 1
    for column in x.T:
        if group_count < len(x):
            keys = groups * len(x) + column.unique(return_inverse=True)[1]
            distinct_keys, groups = keys.unique(return_inverse=True)
            group_count = len(distinct_keys)
    return groups, group_count
