"""Float64 sums for each cluster, updated from the rows whose label has changed.

A table row is Σ w·(x − origin), then Σ w, the number of rows with w > 0, and Σ w·‖x − origin‖².
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.kernels.neighbors import points

# The columns after the D sums. The fourth is unused, and aligns the rows.
MASS, ROW_COUNT, SQUARES, EXTRA_COLUMN_COUNT = map(tl.constexpr, (0, 1, 2, 4))


class Table(NamedTuple):
    """One problem's totals. Replicas, which add up to them, spread out the atomic additions."""

    entries: tl.tensor  # (replicas, k, D + EXTRA_COLUMN_COUNT)
    replica_count: tl.tensor
    center_count: tl.tensor
    feature_count: tl.tensor


@triton.jit
def locate_table(
    values: tl.tensor,
    problem: tl.tensor,
    replica_count: tl.tensor,
    center_count: tl.tensor,
    feature_count: tl.tensor,
) -> Table:
    values += problem * replica_count * center_count * (feature_count + EXTRA_COLUMN_COUNT)
    return Table(values, replica_count, center_count, feature_count)


@triton.jit
def locate_entries(
    table: Table, replica: tl.tensor, center: tl.tensor, column: tl.tensor
) -> tl.tensor:
    row = (replica * table.center_count + center).to(tl.int64)
    return table.entries + row * (table.feature_count + EXTRA_COLUMN_COUNT) + column


@triton.jit
def load_totals(table: Table, center: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    totals = tl.zeros(mask.shape, tl.float64)
    for replica in range(table.replica_count):
        totals += tl.load(locate_entries(table, replica, center, column), mask, 0.0)
    return totals


@triton.jit
def _transfer(
    table: Table,
    old: tl.tensor,
    new: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
) -> None:
    replica = tl.program_id(0) % table.replica_count
    source = locate_entries(table, replica, old[:, None], column[None, :])
    target = locate_entries(table, replica, new[:, None], column[None, :])
    tl.atomic_add(target, values, mask & (new >= 0)[:, None], sem="relaxed")
    tl.atomic_add(source, -values, mask & (old >= 0)[:, None], sem="relaxed")


@triton.jit
def move_rows(
    table: Table,
    x: tl.tensor,
    origin: tl.tensor,
    row: tl.tensor,
    weight: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Move the rows of positive `weight` from the clusters `old` to `new`; −1 is no cluster."""
    is_moved, feature_count = weight > 0, table.feature_count
    squares = tl.zeros((row.shape[0], FEATURES), tl.float64)
    for start in range(0, feature_count, FEATURES):
        feature = start + tl.arange(0, FEATURES)
        centered = points.load_points(x, row, is_moved, feature, feature_count).to(tl.float64)
        centered -= points.load_origin(origin, feature, feature_count).to(tl.float64)
        squares += centered * centered
        mask = is_moved[:, None] & (feature < feature_count)[None, :]
        _transfer(table, old, new, feature, centered * weight[:, None], mask)
    column = tl.arange(0, EXTRA_COLUMN_COUNT)
    extras = tl.where(column[None, :] == MASS, 1.0, tl.sum(squares, 1)[:, None]) * weight[:, None]
    extras = tl.where(column[None, :] == ROW_COUNT, 1.0, extras)
    _transfer(
        table,
        old,
        new,
        feature_count + column,
        extras,
        is_moved[:, None] & (column <= SQUARES)[None, :],
    )


@triton.jit
def load_weights(weight: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if weight is None:
        return tl.where(mask, 1.0, 0.0).to(tl.float64)
    else:
        return tl.load(weight + position, mask, 0.0).to(tl.float64)


@define_kernel("x", "origin", "weight", "labels")
def update_sums(
    x: tl.tensor,
    origin: tl.tensor,  # (B, D)
    weight: tl.tensor,  # (B, N) or None
    labels: tl.tensor,  # (B, N)
    summed_labels: tl.tensor,  # (B, N): the labels that the table holds. It becomes `labels`
    values: tl.tensor,
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    row_stride: tl.int32,
    replica_count: tl.int32,
    FEATURES: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, block_row = points.locate_block(row_count, OUTER)
    x += problem * row_stride * row_count * feature_count
    table = locate_table(values, problem, replica_count, center_count, feature_count)
    is_inside, block_position = block_row < row_count, problem * row_count + block_row
    block_labels = tl.load(labels + block_position, is_inside, 0)
    is_changed = block_labels != tl.load(summed_labels + block_position, is_inside, 0)
    ranks, first_row = tl.cumsum(is_changed.to(tl.int32), 0), tl.min(block_row, 0)
    for first in range(0, tl.max(ranks, 0), INNER):
        offset = points.select_flagged(ranks, first, INNER)
        is_listed, row = offset < OUTER, first_row + offset
        position = problem * row_count + row
        old = tl.load(summed_labels + position, is_listed, -1)
        new = tl.load(labels + position, is_listed, -1).to(tl.int32)
        row_weight = load_weights(weight, position, is_listed)
        move_rows(table, x, origin + problem * feature_count, row, row_weight, old, new, FEATURES)
    tl.debug_barrier()
    tl.store(summed_labels + block_position, block_labels, is_changed)
