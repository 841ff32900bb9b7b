"""The nearest centres under each metric, with or without missing values."""

import math

import torch
from torch import Tensor

from rbf_torch.ops.dispatch import are_kernels_enabled
from rbf_torch.ops.neighbors.cluster_sums import take
from rbf_torch.ops.neighbors.search import (
    FEW_DIFFERENCES,
    Search,
    residuals,
    squared_distances,
)
from rbf_torch.ops.neighbors.selection import make_kernel_search
from rbf_torch.ops.neighbors.top_k import by_differences, lowest
from rbf_torch.ops.precision import (
    cast_to_float64,
    get_compute_dtype,
    get_float64_device,
    is_traced,
    without_autocast,
)
from rbf_torch.ops.tiling import make_row_slices

METRICS = ("euclidean", "cosine", "manhattan")


def unit_rows(x: Tensor) -> Tensor:
    """`x` scaled to length one along its last axis. Zero rows stay zero and NaN stays in place."""
    x = x.to(get_compute_dtype(x.dtype))
    known = x.nan_to_num(0.0)
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    largest = known.detach().abs().amax(-1, keepdim=True)
    largest = torch.where(largest > 0, largest, 1.0)
    length = torch.linalg.vector_norm(known / largest, dim=-1, keepdim=True)
    return x / largest / torch.where(length > 0, length, 1.0)


def nearest(
    x: Tensor, centers: Tensor, count: int = 1, metric: str = "euclidean", masked: bool = False
) -> Tensor:
    """The `count` nearest of `centers`, `(B, k, D)`, to `x`, `(B, N, D)`: `(count, B, N)`.

    Exact, with ties to the lower index. With `masked`, NaN cells are left out of the distance. A
    row that has no distance gets −1.
    """
    if masked or metric == "manhattan":
        found = [_by_table(*problem, count, metric, masked) for problem in zip(x, centers)]
        return torch.stack(found, 1)
    x, centers = _convert_to_euclidean(x, centers, metric)
    origin = centers.mean(1, keepdim=True)
    search = make_kernel_search(x, origin, count == 2) if count <= 2 else None
    return (search or Search(x, origin, reused=False)).exact(centers, count)


def _convert_to_euclidean(x: Tensor, centers: Tensor, metric: str) -> tuple[Tensor, Tensor]:
    if metric == "cosine":
        # Among unit vectors the nearest is the best aligned.
        x, centers = unit_rows(x), unit_rows(centers)
    return x.byte() if x.dtype == torch.bool else x, centers.to(get_compute_dtype(centers.dtype))


def nearest_other(points: Tensor) -> Tensor:
    """For each of `points`, `(B, k, D)` with k > 1, the nearest of the others: `(B, k)`."""
    if search := make_kernel_search(points, points.mean(1, keepdim=True), excludes=True):
        own = torch.arange(points.shape[1], device=points.device).expand(points.shape[:2])
        return search.exact(points, excluded=own.contiguous())[0]
    if points.numel() * points.shape[1] <= FEW_DIFFERENCES // 4:
        distances = torch.cdist(points, points, 2, "donot_use_mm_for_euclid_dist")
        distances.diagonal(0, 1, 2).fill_(math.inf)
        return distances.argmin(2)
    first, second = nearest(points, points, 2)
    return torch.where(first == torch.arange(points.shape[1], device=points.device), second, first)


def nearest_without_sync(x: Tensor, centers: Tensor, metric: str, masked: bool) -> Tensor:
    """`nearest`, `(B, N)`, without looking at any value where that would stall or break a trace."""
    traced = is_traced(x, centers)
    if x.is_cpu and not traced:
        return nearest(x, centers, 1, metric, masked)[0]
    if not (traced or masked or metric == "manhattan") and are_kernels_enabled(x.device):
        rows, points = _convert_to_euclidean(x, centers, metric)
        if search := make_kernel_search(rows, points.mean(1, keepdim=True)):
            return search.exact(points)[0]
    with without_autocast(x.device):
        if traced:
            return _branch_free(x, centers, metric, masked)
        width = centers.numel() if metric == "manhattan" else centers.shape[:2].numel()
        tiles = make_row_slices(x.shape[1], width, torch.float64, x.device) or [slice(0)]
        return torch.cat([_branch_free(x[:, t], centers, metric, masked) for t in tiles], 1)


def compute_assigned_distances(
    x: Tensor, centers: Tensor, labels: Tensor, metric: str, masked: bool
) -> Tensor:
    """Each row's distance to its own centre, `(B, N)`, in float64. Cosine distance is 1 − cos."""
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or centers.requires_grad)
    if needs_grad or is_traced(x, centers):
        return _measure_distances(x, centers, labels, metric)
    if metric == "euclidean" and not masked:
        return squared_distances(x, centers, labels).sqrt_()
    distances = cast_to_float64(centers.new_empty(0)).new_empty(labels.shape)
    if metric == "cosine":
        for tile in make_row_slices(x.shape[1], len(x) * x.shape[2], torch.float64, x.device):
            rows, own = (
                cast_to_float64(x[:, tile]),
                cast_to_float64(take(centers, labels[:, tile].clamp(min=0))),
            )
            own = own.masked_fill(rows.isnan(), 0)
            distances[:, tile] = (1 - (unit_rows(rows) * unit_rows(own)).nansum(2)).clamp(min=0)
        return distances
    for tile, difference in residuals(x, centers, labels):
        order = 1 if metric == "manhattan" else 2
        lengths = torch.linalg.vector_norm(difference.nan_to_num_(0.0), order, dim=2)
        distances[:, tile] = lengths.to(distances.device)
    return distances


def _measure_distances(x: Tensor, centers: Tensor, labels: Tensor, metric: str) -> Tensor:
    """`compute_assigned_distances` in plain ops, with a gradient of zero on a centre."""
    index = labels.clamp(min=0).unsqueeze(2).expand_as(x)
    x, assigned = cast_to_float64(x), cast_to_float64(centers.gather(1, index))
    if metric == "cosine":
        return (1 - (unit_rows(x) * unit_rows(assigned)).sum(2)).clamp(min=0)
    if metric == "manhattan":
        return (x - assigned).abs().sum(2)
    squares = (x - assigned).square().sum(2)
    return torch.where(squares == 0, 0.0, torch.where(squares == 0, 1.0, squares).sqrt())


def _table(x: Tensor, centers: Tensor, metric: str, masked: bool) -> Tensor:
    """`(..., N, k)`: each row's values are ordered as its distances are."""
    seen = ~x.isnan() if masked else torch.ones_like(x, dtype=torch.bool)
    if metric == "manhattan":
        differences = x.unsqueeze(-2) - centers.unsqueeze(-3)
        table = torch.where(seen.unsqueeze(-2), differences.abs(), 0.0).sum(-1)
    else:
        if metric == "euclidean":
            origin = centers.mean(-2, keepdim=True)
            x, centers = x - origin, centers - origin
        squares = (centers * centers).mT
        norms = seen.to(x.dtype) @ squares if masked else squares.sum(-2, keepdim=True)
        inner = torch.where(seen, x, 0.0) @ centers.mT
        table = norms - 2 * inner if metric == "euclidean" else -inner / norms.sqrt().clamp(1e-30)
    return torch.where(seen.any(-1, keepdim=True), table, math.nan)


def _by_table(x: Tensor, centers: Tensor, count: int, metric: str, masked: bool) -> Tensor:
    labels = x.new_empty(count, len(x), dtype=torch.long)
    centers = cast_to_float64(centers)
    width = centers.numel() if masked and metric == "manhattan" else max(centers.shape)
    for tile in make_row_slices(len(x), width, torch.float64, x.device):
        rows = cast_to_float64(x[tile])
        if masked:
            labels[:, tile] = lowest(_table(rows, centers, metric, masked), count)
        else:
            labels[:, tile] = by_differences(rows, centers, count, p=1.0)
    return labels


def _branch_free(x: Tensor, centers: Tensor, metric: str, masked: bool) -> Tensor:
    """Ranks in float64, then settles the best two by differences, which keeps ties exact."""
    dtype = torch.float64 if get_float64_device(x.device) == x.device else torch.float32
    x, centers = x.to(dtype), centers.to(dtype)
    table = _table(x, centers, metric, masked).flatten(0, 1)
    if masked or metric != "euclidean" or centers.shape[1] == 1:
        return lowest(table, 1)[0].view(x.shape[:2])
    first, second = lowest(table, 2).view(2, *x.shape[:2])
    low, high = torch.minimum(first, second), torch.maximum(first, second)

    def squared_distance(labels: Tensor) -> Tensor:
        own = centers.gather(1, labels.clamp(min=0).unsqueeze(2).expand_as(x))
        return (x - own).square().sum(2)

    return torch.where(squared_distance(high) < squared_distance(low), high, low)
