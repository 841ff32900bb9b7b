"""Splits every cluster in two, in one launch: the twin of `rbf_torch.cluster.relocation`'s."""

import triton.language as tl
from torch import Tensor

from rbf_torch.ops.kernels.launcher import BlockConfig, define_kernel, pad_size
from rbf_torch.ops.kernels.neighbors import points, sums

# A program holds whole rows, of this many elements in all.
MAX_FEATURE_COUNT = 2048
SCAN_SIZE, MAX_MEMBER_BLOCK = 512, 8


@define_kernel("x", "weight", "labels", "keys", "centers", "mass")
def split_cluster(
    x: tl.tensor,
    weight: tl.tensor,  # (B, N) or None
    labels: tl.tensor,
    keys: tl.tensor,  # (B, N): a cluster's row with the highest key starts its second half
    centers: tl.tensor,
    mass: tl.tensor,  # (B, k)
    gain: tl.tensor,  # (B, k)
    halves: tl.tensor,  # (2, B, k, D)
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    row_stride: tl.int32,
    ROUND_COUNT: tl.constexpr,
    MIN_MASS_FRACTION: tl.constexpr,
    FEATURES: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    problem, cluster, feature = index // center_count, index % center_count, tl.arange(0, FEATURES)
    x += problem * row_stride * row_count * feature_count
    first_position = problem * row_count
    max_key, far_row = tl.full((), -1.0, tl.float32), tl.zeros((1,), tl.int32)
    for start in range(0, row_count, OUTER):
        row = start + tl.arange(0, OUTER)
        is_member = tl.load(labels + first_position + row, row < row_count, -1) == cluster
        key = tl.load(keys + first_position + row, is_member, -2.0)
        block_key = tl.max(key, 0)
        far_row = tl.where(
            block_key >= max_key, tl.max(tl.where(key == block_key, row, 0), 0), far_row
        )
        max_key = tl.maximum(max_key, block_key)
    center = points.load_origin(centers + index * feature_count, feature, feature_count)
    far = (points.load_points(x, far_row, far_row >= 0, feature, feature_count) - center).to(
        tl.float32
    )
    near, total_mass = tl.zeros_like(far), tl.load(mass + index)
    far_mass = total_mass * 0
    for _ in range(ROUND_COUNT):
        direction = far - near
        threshold = tl.sum(direction * (far + near)) / 2
        totals, masses = tl.zeros((INNER, FEATURES), tl.float32), tl.zeros((INNER,), tl.float32)
        for start in range(0, row_count, OUTER):
            row = start + tl.arange(0, OUTER)
            is_member = tl.load(labels + first_position + row, row < row_count, -1) == cluster
            ranks = tl.cumsum(is_member.to(tl.int32), 0)
            for first in range(0, tl.max(ranks, 0), INNER):
                offset = points.select_flagged(ranks, first, INNER)
                members = points.load_points(
                    x, start + offset, offset < OUTER, feature, feature_count
                )
                residuals = (members - center).to(tl.float32)
                is_far = (offset < OUTER) & (tl.sum(residuals * direction, 1) > threshold)
                member_weight = sums.load_weights(
                    weight, first_position + start + offset, is_far
                ).to(tl.float32)
                totals += residuals * member_weight[:, None]
                masses += member_weight
        total, far_mass = tl.sum(totals, 0)[None, :], tl.sum(masses, 0)
        is_split = (far_mass > 0) & (total_mass - far_mass > MIN_MASS_FRACTION * total_mass)
        far = total * tl.where(is_split, 1 / far_mass, 0.0)
        near = total * tl.where(is_split, -1 / (total_mass - far_mass), 0.0)
    tl.store(
        gain + index, far_mass * tl.sum(far * far) + (total_mass - far_mass) * tl.sum(near * near)
    )
    pointers, mask = (
        halves + index * feature_count + feature[None, :],
        (feature < feature_count)[None, :],
    )
    tl.store(pointers, center + near, mask)
    tl.store(pointers + tl.num_programs(0).to(tl.int64) * feature_count, center + far, mask)


def get_feature_block(feature_count: int) -> int:
    return pad_size(feature_count, MAX_FEATURE_COUNT)


def split_clusters(
    x: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    keys: Tensor,
    centers: Tensor,
    mass: Tensor,
    options: tuple[int, float],
) -> tuple[Tensor, ...]:
    """Return the gains and the halves' means. `options` are ROUND_COUNT and MIN_MASS_FRACTION."""
    row_stride, block = int(x.stride(0) != 0), get_feature_block(x.shape[2])
    inputs = x if row_stride else x[0], weight, labels, keys, centers, mass
    gain, halves = mass.new_empty(mass.shape), centers.new_empty(2, *centers.shape)
    split_cluster.launch(
        (mass.numel(), 1, 1),
        BlockConfig(SCAN_SIZE, min(MAX_FEATURE_COUNT // block, MAX_MEMBER_BLOCK), 4, 1),
        (*(tensor if tensor is None else tensor.contiguous() for tensor in inputs), gain, halves),
        (x.shape[1], *centers.shape[1:], row_stride),
        (*options, block),
    )
    return gain, *halves
