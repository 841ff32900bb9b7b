"""Moving centres from where they are wasted to where the error is.

A move merges two neighbouring clusters and splits another. Both its cost and its gain are known
exactly for the present partition, and the steps that follow can only improve on them.
"""

import numpy as np
import torch
from torch import Generator, Tensor

from rbf_torch.cluster.lloyd import Numbers, Step
from rbf_torch.cluster.rows import Points
from rbf_torch.ops import dispatch
from rbf_torch.ops.neighbors.cluster_sums import cluster_mass, sum_by_label, take
from rbf_torch.ops.neighbors.metrics import nearest_other
from rbf_torch.ops.neighbors.search import residuals
from rbf_torch.ops.neighbors.selection import make_test_rows
from rbf_torch.ops.precision import cast_like, full_precision
from rbf_torch.randomness import sample_uniform

# A move's exact gain and cost ignore how the neighbours adapt, which favours the move. At 2 every
# true cluster of the benchmark sets is found; from 5 up, bad moves drown the good ones.
OPTIMISM = 2.0
# Rounds of 2-means inside each cluster.
SPLIT_ROUNDS = 2
# A half with less than this fraction of a cluster's mass is rounding.
MIN_MASS_FRACTION = 1e-5


def relocated(
    points: Points,
    labels: Tensor,
    distances: Tensor,
    now: Step,
    most: Numbers,
    generator: Generator,
) -> tuple[Tensor, Numbers]:
    """New centres, and each problem's number of moves, which is at most `most`."""
    centers, mass = now.centers, cast_like(now.mass[..., 0], now.centers)
    cost, partner, merged = _merges(centers, mass)
    # No split gains more than its cluster's error, which settles most problems cheaply.
    error = sum_by_label(points.weighted(distances).to(mass.dtype), labels, mass.shape[1])
    if not (cost.amin(1) < OPTIMISM * error.amax(1)).any():
        return centers, 0 * most
    # The highest of a cluster's keys falls on each row in proportion to its share of the error.
    rates = sample_uniform(generator, *labels.shape, like=distances).clamp_min_(1e-9).log_().neg_()
    keys = points.weighted(distances).to(rates.dtype) / rates
    split_clusters = _split_by_kernel if _uses_kernel(points, centers) else _split_clusters
    gain, near_half, far_half = split_clusters(points, labels, keys, centers, mass)
    count = int(most.max())
    cost, removed = _without_conflicts(cost, partner).topk(count, largest=False)
    kept = partner.gather(1, removed)
    # The cheapest merges are known first, and their clusters are not split.
    affordable = cost < OPTIMISM * gain.topk(count).values
    affordable &= torch.from_numpy(np.arange(count) < most[:, None]).to(cost.device)
    busy = sum_by_label(
        affordable.repeat(1, 2).to(gain.dtype), torch.cat([removed, kept], 1), mass.shape[1]
    )
    gain, split = gain.masked_fill(busy > 0, 0).topk(count)
    moves = affordable & (cost < OPTIMISM * gain)
    if not moves.any():
        return centers, 0 * most
    centers = torch.cat([centers, centers[:, :1]], 1)  # a spare place takes the moves not made
    for place, values in (
        (kept, take(merged, removed)),
        (split, take(near_half, split)),
        (removed, take(far_half, split)),
    ):
        place = torch.where(moves, place, mass.shape[1])
        centers.scatter_(1, place.unsqueeze(2).expand_as(values), values)
    return centers[:, :-1].contiguous(), moves.sum(1).cpu().numpy()


def _merges(centers: Tensor, mass: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each cluster: the cost of joining its nearest neighbour, that neighbour, their mean."""
    partner = nearest_other(centers)
    theirs, gap = mass.gather(1, partner), take(centers, partner) - centers
    share = (theirs / (mass + theirs)).nan_to_num_(0.0)
    return mass * share * gap.square().sum(2), partner, centers + share.unsqueeze(2) * gap


def _without_conflicts(cost: Tensor, partner: Tensor) -> Tensor:
    """`cost`, infinite for each merge that shares a cluster with a cheaper one."""
    rank = cost.argsort(dim=1, stable=True).argsort(dim=1)
    claim = rank.scatter_reduce(1, partner, rank, "amin")
    return torch.where((claim == rank) & (claim.gather(1, partner) == rank), cost, torch.inf)


def _split_clusters(
    points: Points, labels: Tensor, keys: Tensor, centers: Tensor, mass: Tensor
) -> tuple[Tensor, ...]:
    """For each cluster: the gain of splitting it in two, and the means of the halves."""
    count = centers.shape[1]
    far = take(points.x, _find_highest_keys(labels, keys, count)) - centers
    far = far.to(centers.dtype)
    near = torch.zeros_like(far)
    for _ in range(SPLIT_ROUNDS):
        direction = far - near
        threshold = (direction * (far + near)).sum(2) / 2
        sums, far_mass = torch.zeros_like(far), torch.zeros_like(mass)
        for tile, residual in residuals(points.x, centers, labels):
            own, residual = labels[:, tile], residual.to(centers.dtype)
            along = take(direction, own).mul_(residual) @ direction.new_ones(far.shape[2])
            weight = (along > threshold.gather(1, own)).to(mass.dtype)
            weight *= 1 if points.weight is None else points.weight[:, tile]
            far_mass += sum_by_label(weight, own, count)
            sums += sum_by_label(residual.mul_(weight.unsqueeze(2)), own, count)
        # The residuals of a cluster add up to zero, so one half's sum gives the other's.
        near_mass = mass - far_mass
        is_split = ((far_mass > 0) & (near_mass > MIN_MASS_FRACTION * mass)).unsqueeze(2)
        far = torch.where(is_split, sums / far_mass.unsqueeze(2), 0.0)
        near = torch.where(is_split, -sums / near_mass.unsqueeze(2), 0.0)
    gain = far_mass * far.square().sum(2) + near_mass * near.square().sum(2)
    return gain, centers + near, centers + far


def _find_highest_keys(labels: Tensor, keys: Tensor, count: int) -> Tensor:
    """Return the row with the highest key in each cluster, `(B, k)`."""
    top = keys.new_zeros(len(keys), count).scatter_reduce_(1, labels, keys, "amax")
    rows = torch.arange(labels.shape[1], device=labels.device) * (keys == top.gather(1, labels))
    return labels.new_zeros(top.shape).scatter_reduce_(1, labels, rows, "amax")


def _split_by_kernel(
    points: Points, labels: Tensor, keys: Tensor, centers: Tensor, mass: Tensor
) -> tuple[Tensor, ...]:
    from rbf_torch.ops.kernels.neighbors.splits import split_clusters

    return split_clusters(*points, labels, keys, centers, mass, (SPLIT_ROUNDS, MIN_MASS_FRACTION))


def _uses_kernel(points: Points, centers: Tensor) -> bool:
    like, like_weight = points
    if centers.dtype != torch.float32 or not dispatch.are_kernels_enabled(like.device):
        return False
    from rbf_torch.ops.kernels.neighbors import splits

    def test_kernel() -> None:
        x, centers, weight = make_test_rows(like, like_weight)
        labels = torch.arange(x.shape[1], device="cpu")[None] % 3
        inputs = labels, x[..., 0].float(), centers[:, :3], cluster_mass(labels, weight, 3).float()
        moved = Points(x.to(like.device), weight if weight is None else weight.to(like.device))
        results = _split_by_kernel(moved, *(tensor.to(like.device) for tensor in inputs))
        with full_precision(x.device):
            for actual, expected in zip(results, _split_clusters(Points(x, weight), *inputs)):
                dispatch.check_agreement(actual, expected)

    block = splits.get_feature_block(like.shape[2])
    key = like.device, like.dtype, like_weight if like_weight is None else like_weight.dtype, block
    return block <= splits.MAX_FEATURE_COUNT and dispatch.verify_kernel(
        "splitting", key, test_kernel
    )
