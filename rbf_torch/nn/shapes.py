"""Conversions between the shapes that users pass and those that the operations take."""

from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.conversion import convert_to_rows, infer_placement


def flatten_rows(x: Tensor) -> Tensor:
    """Map `(*, D)` to `(N, D)`."""
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def restore_leading_shape(out: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `out`, `(N, T)`, with the leading dimensions of `x`."""
    return (out if x.ndim == 2 else out.reshape(*x.shape[:-1], out.shape[1])).to(dtype)


def split_groups(x: Tensor, group_count: int) -> Tensor:
    """Map `(N, G · D)` to `(G, N, D)`. A single group gets no dimension of its own."""
    return x if group_count == 1 else x.unflatten(1, (group_count, -1)).transpose(0, 1)


def join_groups(x: Tensor) -> Tensor:
    """Undo `split_groups`."""
    return x if x.ndim == 2 else x.transpose(0, 1).flatten(1)


def infer_layer_options(centers: Any, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Return checked centres, and `options` with the sizes, dtype and device that those imply."""
    points = convert_to_rows("centers", centers)
    checks.check_centers(points, allow_batch=True)
    group_count = len(points) if points.ndim == 3 else 1
    if options.get("groups", group_count) != group_count:
        expected = f"shape ({options['groups']}, centres, features of a group)"
        remedy = "To give every group the same centres, pass centers.expand(groups, -1, -1)"
        raise checks.make_argument_error("centers", expected, tuple(points.shape), remedy)
    if not points.is_meta:
        checks.check_finite("centers", points)
    options = infer_placement(centers, points, options) | {"groups": group_count}
    return points[0] if points.ndim == 3 and group_count == 1 else points, options
