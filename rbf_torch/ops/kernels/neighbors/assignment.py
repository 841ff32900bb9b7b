"""Exact nearest centres in two kernels: a float16 product filters, and float64 differences decide.

The product gives an upper bound of each score x·c − ‖c‖² / 2. Scores form a table of blocks × 64
lanes, and only the maximum of each block and of each lane is kept. Any other centre differs from
the best one in its block or in its lane, so those maxima bound the second-best score. Where it is
within rounding of the best, the candidates are the close blocks crossed with the close lanes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.kernels.neighbors import points
from rbf_torch.ops.kernels.neighbors.points import MIN_SCORE, NORM_ERROR, OPERAND_NORM

LANE_COUNT = tl.constexpr(64)
# A row's close blocks are recorded modulo this number of bits.
BLOCK_CLASS_COUNT = tl.constexpr(32)
AMBIGUOUS = tl.constexpr(-2)
# Up to this K a program keeps its rows' operands for all blocks.
MAX_RESIDENT_DEPTH = tl.constexpr(128)
DEPTH_STEP = tl.constexpr(64)
# Beyond these, a centre too remote to be scored could be the nearest.
MAX_TRUSTED_SQUARED_NORM = tl.constexpr(1e34)
MIN_TRUSTED_SCORE = tl.constexpr(-1e35)


class RowTerms(NamedTuple):
    scale: tl.tensor
    error: tl.tensor  # what lifts a product to its upper bound
    # A score's lower bound is at least `score · (1 + slack) − margin`, whatever the centre's norm.
    slack: tl.tensor
    margin: tl.tensor
    excluded: tl.tensor


class Maxima(NamedTuple):
    lanes: tl.tensor  # (rows, LANE_COUNT)
    best: tl.tensor
    second: tl.tensor  # the best of the other blocks
    best_block: tl.tensor
    close_blocks: tl.tensor  # a bit mask


@triton.jit
def _compute_lower_bound(score: tl.tensor, rows: RowTerms) -> tl.tensor:
    return score + (score * rows.slack - rows.margin)


@triton.jit
def _add_block(
    maxima: Maxima,
    product: tl.tensor,
    block: tl.tensor,
    rows: RowTerms,
    scales: tl.tensor,
    biases: tl.tensor,
    EXCLUDES: tl.constexpr,
) -> Maxima:
    block = tl.cast(block, tl.int32)
    center = block * LANE_COUNT + tl.arange(0, LANE_COUNT)
    scores = product * rows.scale[:, None] + rows.error[:, None]
    scores = scores * tl.load(scales + center)[None, :] + tl.load(biases + center)[None, :]
    if EXCLUDES:
        scores = tl.where(center[None, :] == rows.excluded[:, None], MIN_SCORE, scores)
    top = tl.max(scores, 1)
    close_blocks = tl.where(_compute_lower_bound(top, rows) > maxima.best, 0, maxima.close_blocks)
    bit = tl.full((), 1, tl.int32) << block % BLOCK_CLASS_COUNT
    return Maxima(
        tl.maximum(maxima.lanes, scores),
        tl.maximum(maxima.best, top),
        tl.maximum(maxima.second, tl.minimum(maxima.best, top)),
        tl.where(top > maxima.best, block, maxima.best_block),
        close_blocks | tl.where(top >= _compute_lower_bound(maxima.best, rows), bit, 0),
    )


@define_kernel("excluded")
def assign_rows(
    row_operands: tl.tensor,
    row_coefficients: tl.tensor,
    center_operands: tl.tensor,
    center_coefficients: tl.tensor,
    excluded: tl.tensor,  # (B, N) or None: a centre that each row may not take
    labels: tl.tensor,  # (B, N): the nearest centre, −1 for NaN, or AMBIGUOUS
    candidates: tl.tensor,  # (B, N, 2): an ambiguous row's close lanes and close blocks
    is_done: tl.tensor,  # (B,) or None: problems to skip
    row_count: tl.int32,
    center_count: tl.int32,
    row_stride: tl.int32,
    VARIANT: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    K: tl.constexpr = VARIANT.depth
    problem, row = points.locate_block(row_count, OUTER)
    if is_done is not None and tl.load(is_done + problem) != 0:
        return
    row_slots, center_slots = points.pad_count(row_count), points.pad_count(center_count)
    row_operands += (problem * row_stride * row_slots + row[:, None]) * K
    row_coefficients += problem * row_stride * row_slots * 2 + row
    lane = tl.arange(0, LANE_COUNT)
    center_operands += problem * center_slots * K + lane[:, None] * K
    scales = center_coefficients + problem * center_slots * 2
    biases, position = scales + center_slots, problem * row_count + row
    scale, error = tl.load(row_coefficients), tl.load(row_coefficients + row_slots)
    norm = scale * OPERAND_NORM
    relative_error = tl.where(error < 1, error, 0.0)
    # The norm of a centre at distance d is at most ‖x‖ + d, and d² is ‖x‖² − 2 · score.
    slack = 2.02 * relative_error + 5 * NORM_ERROR
    EXCLUDES: tl.constexpr = excluded is not None
    skipped = tl.load(excluded + position, row < row_count, 0).to(tl.int32) if EXCLUDES else row
    rows = RowTerms(
        scale, relative_error * norm * OPERAND_NORM, slack, 2 * slack * norm * norm, skipped
    )
    zeros = tl.zeros((OUTER, LANE_COUNT), tl.float32)
    lowest, no_blocks = tl.full((OUTER,), MIN_SCORE, tl.float32), tl.zeros((OUTER,), tl.int32)
    maxima = Maxima(zeros + MIN_SCORE, lowest, lowest, no_blocks, no_blocks)
    if K <= MAX_RESIDENT_DEPTH:
        column = tl.arange(0, K)[None, :]
        directions = tl.load(row_operands + column)
        for block in range(tl.cdiv(center_count, LANE_COUNT)):
            others = tl.load(center_operands + tl.cast(block, tl.int64) * (LANE_COUNT * K) + column)
            maxima = _add_block(
                maxima, tl.dot(directions, others.T), block, rows, scales, biases, EXCLUDES
            )
    else:
        # Two blocks share each load of the rows.
        for block in range(0, tl.cdiv(center_count, LANE_COUNT), 2):
            first, second = zeros, zeros
            for start in range(0, K, DEPTH_STEP):
                column = start + tl.arange(0, DEPTH_STEP)[None, :]
                directions = tl.load(row_operands + column)
                pointers = center_operands + tl.cast(block, tl.int64) * (LANE_COUNT * K) + column
                first = tl.dot(directions, tl.load(pointers).T, first)
                second = tl.dot(directions, tl.load(pointers + LANE_COUNT * K).T, second)
            maxima = _add_block(maxima, first, block, rows, scales, biases, EXCLUDES)
            maxima = _add_block(maxima, second, block + 1, rows, scales, biases, EXCLUDES)
    best = maxima.best
    best_lane = tl.min(tl.where(maxima.lanes == best[:, None], lane[None, :], LANE_COUNT - 1), 1)
    label = maxima.best_block * LANE_COUNT + best_lane
    # The winner's own norm gives a tighter bound, unless a tie of blocks has confused the lanes.
    center_norm = tl.load(scales + label) * OPERAND_NORM
    bound = best - (2.01 * relative_error * norm + 1.01 * NORM_ERROR * center_norm) * center_norm
    bound = tl.where(maxima.second == best, _compute_lower_bound(best, rows), bound)
    bits = (tl.full((LANE_COUNT,), 1, tl.int64) << lane.to(tl.int64))[None, :]
    close_lanes = tl.sum(tl.where(maxima.lanes >= bound[:, None], bits, 0), 1)
    best_bit = tl.full((OUTER,), 1, tl.int32) << maxima.best_block % BLOCK_CLASS_COUNT
    close_blocks = tl.where(maxima.second >= bound, maxima.close_blocks, best_bit)
    is_trusted = (error < 1) & (norm * norm < MAX_TRUSTED_SQUARED_NORM) & (best > MIN_TRUSTED_SCORE)
    is_certain = is_trusted & (maxima.second < bound) & (close_lanes & (close_lanes - 1) == 0)
    label = tl.where(is_certain, label, tl.where(error == error, AMBIGUOUS, -1))
    tl.store(labels + position, label, row < row_count)
    is_listed = (row < row_count) & (label == AMBIGUOUS)
    tl.store(candidates + 2 * position, tl.where(is_trusted, close_lanes, -1), is_listed)
    tl.store(candidates + 2 * position + 1, tl.where(is_trusted, close_blocks, -1), is_listed)


@triton.jit
def _find_lowest_bit(mask: tl.tensor) -> tl.tensor:
    """Return the index of the lowest set bit, from the exponent of its value as a float."""
    return (((mask & (0 - mask)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@define_kernel("x", "centers", "excluded")
def resolve_ambiguous_rows(
    x: tl.tensor,
    centers: tl.tensor,
    excluded: tl.tensor,
    labels: tl.tensor,  # −1 where no distance is finite. Ties go to the lower index
    candidates: tl.tensor,
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    row_stride: tl.int32,
    FEATURES: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, block_row = points.locate_block(row_count, OUTER)
    x += problem * row_stride * row_count * feature_count
    centers += problem * center_count * feature_count
    is_ambiguous = (
        tl.load(labels + problem * row_count + block_row, block_row < row_count, 0) == AMBIGUOUS
    )
    ranks, first_row = tl.cumsum(is_ambiguous.to(tl.int32), 0), tl.min(block_row, 0)
    for first in range(0, tl.max(ranks, 0), INNER):
        offset = points.select_flagged(ranks, first, INNER)
        is_listed, row = offset < OUTER, first_row + offset
        position = problem * row_count + row
        close_lanes = tl.load(candidates + 2 * position, is_listed, 0)
        blocks = tl.load(candidates + 2 * position + 1, is_listed, 0).to(tl.int32)
        lanes, cycle = close_lanes, tl.zeros((INNER,), tl.int32)
        label = tl.full((INNER,), -1, tl.int32)
        least = tl.full((INNER,), float("inf"), tl.float64)
        while tl.max((blocks != 0).to(tl.int32), 0) > 0:
            block = cycle + _find_lowest_bit(blocks)
            center = block * LANE_COUNT + _find_lowest_bit(lanes)
            is_valid = (blocks != 0) & (center < center_count)
            if excluded is not None:
                is_valid &= center != tl.load(excluded + position, is_listed, 0)
            distance = points.compute_distances(
                x, row, centers, center, is_valid, feature_count, FEATURES
            )
            is_nearer = is_valid & ((distance < least) | ((distance == least) & (center < label)))
            label, least = tl.where(is_nearer, center, label), tl.where(is_nearer, distance, least)
            # Count through the lanes, then the blocks of one class, then the classes.
            lanes &= lanes - 1
            ends_block = (lanes == 0) | (center >= center_count)
            ends_class = ends_block & ((block + BLOCK_CLASS_COUNT) * LANE_COUNT >= center_count)
            lanes = tl.where(ends_block, close_lanes, lanes)
            cycle = tl.where(ends_class, 0, tl.where(ends_block, cycle + BLOCK_CLASS_COUNT, cycle))
            blocks = tl.where(ends_class, blocks & (blocks - 1), blocks)
        tl.store(labels + position, label, is_listed)
