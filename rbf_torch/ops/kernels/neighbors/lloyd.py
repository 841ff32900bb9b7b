"""The kernels that finish a step of Lloyd's iteration: reseeding, the means and the decision.

They are the twin of `rbf_torch.cluster.lloyd`, which explains the momentum and the stopping rule.
"""

import triton
import triton.language as tl

from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.kernels.neighbors import points, sums
from rbf_torch.ops.kernels.neighbors.sums import Table

# The columns of a problem's float64 state.
IS_DONE, STEP_COUNT, INERTIA, SHIFT, IS_EXTRAPOLATED = map(tl.constexpr, range(5))
MAX_SHIFT, MIN_GAIN, MOMENTUM, STATE_SIZE = map(tl.constexpr, range(5, 9))
# Entries that one program scans at a time.
SCAN_SIZE = tl.constexpr(1024)
SQUARED_EPSILON = tl.constexpr(2.0**-46)


@triton.jit
def _find_empty_cluster(table: Table, first: tl.tensor) -> tl.tensor:
    """Return the lowest empty cluster from `first` on, or k."""
    result = table.center_count
    for start in range(0, table.center_count, SCAN_SIZE):
        center = start + tl.arange(0, SCAN_SIZE)
        is_searched = (center >= first) & (center < table.center_count)
        row_count = sums.load_totals(
            table, center, table.feature_count + sums.ROW_COUNT, is_searched
        )
        is_empty = is_searched & (row_count == 0)
        result = tl.minimum(result, tl.min(tl.where(is_empty, center, table.center_count), 0))
    return result


@triton.jit
def _find_maximum(
    values: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest of `values[start:stop]`, which other programs wrote, and its index."""
    maximum, argmax = tl.full((), -1.0, tl.float32), start
    for first in range(start, stop, SCAN_SIZE):
        index = first + tl.arange(0, SCAN_SIZE)
        block = tl.load(values + index, index < stop, -1.0, volatile=True)
        block_maximum = tl.max(block, 0)
        argmax = tl.where(
            block_maximum > maximum,
            tl.min(tl.where(block == block_maximum, index, stop), 0),
            argmax,
        )
        maximum = tl.maximum(maximum, block_maximum)
    return maximum, argmax


@define_kernel("x", "origin", "weight")
def reseed_empty_clusters(
    x: tl.tensor,
    origin: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    summed_labels: tl.tensor,
    values: tl.tensor,
    centers: tl.tensor,
    distances: tl.tensor,  # (B, N + programs): scratch for the rows' and the programs' maxima
    flags: tl.tensor,  # (2, B): whether a problem is done, and its programs that have finished
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    row_stride: tl.int32,
    replica_count: tl.int32,
    split_size: tl.int32,
    FEATURES: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Give each empty cluster one of the rows that are farthest from their centres."""
    problem, split, split_count = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1),
        tl.num_programs(1),
    )
    table = sums.locate_table(values, problem, replica_count, center_count, feature_count)
    empty = _find_empty_cluster(table, 0)
    if (empty == center_count) | (tl.load(flags + problem) != 0):
        return
    x += problem * row_stride * row_count * feature_count
    origin += problem * feature_count
    centers += problem * center_count * feature_count
    distances += problem * (row_count + split_count)
    maxima, first_position = distances + row_count, problem * row_count
    start = split * split_size
    stop = tl.minimum(start + split_size, row_count)
    for first in range(start, stop, OUTER):
        row = first + tl.arange(0, OUTER)
        is_counted = sums.load_weights(weight, first_position + row, row < stop) > 0
        label = tl.maximum(tl.load(labels + first_position + row, row < stop, 0), 0)
        distance = points.compute_distances(
            x, row, centers, label, is_counted, feature_count, FEATURES
        )
        # A row that lies on its centre to within rounding has nothing to gain.
        size = points.compute_distances(
            x, row, centers, label, is_counted, feature_count, FEATURES, True
        )
        distance = tl.where(distance > SQUARED_EPSILON * size, distance, 0.0)
        tl.store(distances + row, distance.to(tl.float32), row < stop)
    tl.debug_barrier()
    tl.store(maxima + split, _find_maximum(distances, start, stop)[0])
    tl.debug_barrier()
    # The last program to finish sees the results of all, and goes on alone.
    counter = flags + tl.num_programs(0) + problem
    if tl.atomic_add(counter, 1, sem="acq_rel") < split_count - 1:
        return
    tl.store(counter, 0)
    maximum, split = _find_maximum(maxima, split * 0, split_count)
    first_lane = tl.arange(0, 1)
    while (empty < center_count) & (maximum > 0):
        start = split * split_size
        stop = tl.minimum(start + split_size, row_count)
        row = _find_maximum(distances, start, stop)[1] + first_lane
        position = first_position + row
        old = tl.load(summed_labels + position)
        row_weight = sums.load_weights(weight, position, first_lane == 0)
        sums.move_rows(table, x, origin, row, row_weight, old, empty + first_lane, FEATURES)
        tl.debug_barrier()
        tl.store(summed_labels + position, empty + first_lane)
        tl.store(distances + row, 0.0)
        tl.debug_barrier()
        remaining = _find_maximum(distances, start, stop)[0]
        tl.store(maxima + split, remaining)
        tl.debug_barrier()
        maximum, split = _find_maximum(maxima, split * 0, split_count)
        empty = _find_empty_cluster(table, empty + 1)


@triton.jit
def _normalize_centers(
    centers: tl.tensor,
    center: tl.tensor,
    mask: tl.tensor,
    feature_count: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Scale centres that this program has just stored to length one. Zero stays zero."""
    tl.debug_barrier()
    squared_norm = points.compute_distances(
        centers, center, centers, center, mask, feature_count, FEATURES, True
    )
    factor = 1 / tl.sqrt(tl.where(squared_norm > 0, squared_norm, 1.0))
    for start in range(0, feature_count, FEATURES):
        feature = start + tl.arange(0, FEATURES)
        block = points.load_points(centers, center, mask, feature, feature_count)
        tl.debug_barrier()
        _store_centers(centers, center, mask, feature, feature_count, block * factor[:, None])


@triton.jit
def _store_centers(
    centers: tl.tensor,
    center: tl.tensor,
    mask: tl.tensor,
    feature: tl.tensor,
    feature_count: tl.tensor,
    block: tl.tensor,
) -> None:
    pointers = centers + center.to(tl.int64)[:, None] * feature_count + feature[None, :]
    tl.store(pointers, block.to(tl.float32), mask[:, None] & (feature < feature_count)[None, :])


@define_kernel("origin")
def compute_means(
    origin: tl.tensor,
    values: tl.tensor,
    centers: tl.tensor,  # (B, k, D): those that the rows were assigned to
    means: tl.tensor,  # (B, k, D)
    statistics: tl.tensor,  # (B, 3, k): each cluster's mass, inertia and squared move
    center_count: tl.int32,
    feature_count: tl.int32,
    replica_count: tl.int32,
    IS_SPHERICAL: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, center = points.locate_block(center_count, OUTER)
    table = sums.locate_table(values, problem, replica_count, center_count, feature_count)
    origin += problem * feature_count
    centers += problem * center_count * feature_count
    means += problem * center_count * feature_count
    is_inside = center < center_count
    has_rows = sums.load_totals(table, center, feature_count + sums.ROW_COUNT, is_inside) > 0
    mass = sums.load_totals(table, center, feature_count + sums.MASS, has_rows)
    inertia = sums.load_totals(table, center, feature_count + sums.SQUARES, has_rows)
    has_mass = (mass > 0)[:, None]
    for start in range(0, feature_count, INNER):
        feature = start + tl.arange(0, INNER)
        totals = sums.load_totals(
            table, center[:, None], feature[None, :], has_mass & (feature < feature_count)[None, :]
        )
        mean = points.load_origin(origin, feature, feature_count).to(
            tl.float64
        ) + totals / tl.where(has_mass, mass[:, None], 1.0)
        mean = tl.where(
            has_mass, mean, points.load_points(centers, center, is_inside, feature, feature_count)
        )
        _store_centers(means, center, is_inside, feature, feature_count, mean)
    if IS_SPHERICAL:
        _normalize_centers(means, center, is_inside, feature_count, INNER)
    tl.debug_barrier()
    for start in range(0, feature_count, INNER):
        feature = start + tl.arange(0, INNER)
        totals = sums.load_totals(
            table, center[:, None], feature[None, :], has_mass & (feature < feature_count)[None, :]
        )
        mean = points.load_points(means, center, is_inside, feature, feature_count).to(tl.float64)
        mean -= points.load_origin(origin, feature, feature_count).to(tl.float64)
        inertia += tl.sum(mean * (mass[:, None] * mean - 2 * totals), 1)
    shift = points.compute_distances(
        means, center, centers, center, is_inside, feature_count, INNER
    )
    statistics += problem * 3 * center_count + center
    tl.store(statistics, mass, is_inside)
    tl.store(statistics + center_count, tl.maximum(inertia, 0.0), is_inside)
    tl.store(statistics + 2 * center_count, shift, is_inside)
    # An emptied cluster keeps none of the rounding of its former rows.
    is_empty = is_inside & ~has_rows
    if tl.max(is_empty.to(tl.int32), 0) > 0:
        tl.debug_barrier()
        for replica in range(replica_count):
            for start in range(0, feature_count + sums.EXTRA_COLUMN_COUNT, INNER):
                column = (start + tl.arange(0, INNER))[None, :]
                mask = is_empty[:, None] & (column < feature_count + sums.EXTRA_COLUMN_COUNT)
                tl.store(sums.locate_entries(table, replica, center[:, None], column), 0.0, mask)


@triton.jit
def _sum_vector(vector: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((SCAN_SIZE,), tl.float64)
    for start in range(0, count, SCAN_SIZE):
        index = start + tl.arange(0, SCAN_SIZE)
        total += tl.load(vector + index, index < count, 0.0)
    return tl.sum(total, 0)


@define_kernel("origin")
def advance_centers(
    origin: tl.tensor,  # that of the search
    means: tl.tensor,
    statistics: tl.tensor,
    centers: tl.tensor,  # becomes those of the next step
    best_centers: tl.tensor,
    best_mass: tl.tensor,  # (B, k)
    operands: tl.tensor,
    coefficients: tl.tensor,
    state: tl.tensor,  # (B, STATE_SIZE). Every program of a problem makes the same decision
    next_state: tl.tensor,
    flags: tl.tensor,
    center_count: tl.int32,
    feature_count: tl.int32,
    origin_stride: tl.int32,
    VARIANT: tl.constexpr,
    IS_SPHERICAL: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, center = points.locate_block(center_count, OUTER)
    state += problem * STATE_SIZE
    statistics += problem * 3 * center_count
    inertia, shift = (
        _sum_vector(statistics + center_count, center_count),
        _sum_vector(statistics + 2 * center_count, center_count),
    )
    is_active, step_count = tl.load(state + IS_DONE) == 0, tl.load(state + STEP_COUNT)
    gain, momentum = tl.load(state + INERTIA) - inertia, tl.load(state + MOMENTUM)
    is_accepted = (tl.load(state + IS_EXTRAPOLATED) == 0) | (gain >= 0)
    is_settled = (shift <= tl.load(state + MAX_SHIFT)) | (
        (momentum > 0) & (gain <= tl.load(state + MIN_GAIN) * inertia)
    )
    extrapolates = is_accepted & (step_count > 0) & (momentum > 0)
    if tl.min(center, 0) == 0:
        column = tl.arange(0, STATE_SIZE)
        old = tl.load(state + column)
        new = tl.where(column == INERTIA, inertia, tl.where(column == SHIFT, shift, old))
        new = tl.where(column == STEP_COUNT, step_count + 1, tl.where(is_accepted, new, old))
        new = tl.where(column == IS_EXTRAPOLATED, extrapolates.to(tl.float64), new)
        new = tl.where(column == IS_DONE, (is_accepted & is_settled).to(tl.float64), new)
        tl.store(next_state + problem * STATE_SIZE + column, tl.where(is_active, new, old))
        tl.store(flags + problem, ((is_accepted & is_settled) | ~is_active).to(tl.int32))
    if is_active:
        offset, is_inside = problem * center_count * feature_count, center < center_count
        if is_accepted:
            tl.store(
                best_mass + problem * center_count + center,
                tl.load(statistics + center, is_inside),
                is_inside,
            )
        for start in range(0, feature_count, INNER):
            feature = start + tl.arange(0, INNER)
            previous = points.load_points(
                best_centers + offset, center, is_inside, feature, feature_count
            )
            mean = points.load_points(means + offset, center, is_inside, feature, feature_count)
            best = tl.where(is_accepted, mean, previous)
            ahead = tl.where(extrapolates, best + (best - previous) * momentum.to(tl.float32), best)
            tl.debug_barrier()
            _store_centers(best_centers + offset, center, is_inside, feature, feature_count, best)
            _store_centers(centers + offset, center, is_inside, feature, feature_count, ahead)
        if IS_SPHERICAL and extrapolates:
            _normalize_centers(centers + offset, center, is_inside, feature_count, INNER)
        tl.debug_barrier()
        slot_count = points.pad_count(center_count)
        points.write_operands(
            centers + offset,
            origin + problem * origin_stride,
            operands + problem * slot_count * VARIANT.depth,
            coefficients + problem * slot_count * 2,
            center,
            center_count,
            feature_count,
            VARIANT,
            False,
        )
