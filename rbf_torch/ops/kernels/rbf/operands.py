"""The operands from which one tensor-core product gives u, the argument of a basis.

Points are centred and measured in a typical width. For row i and centre j,

    u = scale[j] · (scale[i] · parts[i]·parts[j] + offset[i]) + offset[j].

With widths for each feature, a row's operand interleaves x and x², and a centre's interleaves
c / σ² and −1 / (2σ²).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rbf_torch.ops import precision
from rbf_torch.ops.kernels.float16 import clamp_magnitude, compute_scale, split_parts
from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.rbf import parameters

# Rows and centres are each padded to a multiple of every block size.
POINT_ALIGNMENT = tl.constexpr(256)
# The origin and the typical width are means over this many evenly spaced centres.
PROBE_COUNT = tl.constexpr(16)
# A typical width is this long, which keeps centres inside float16's range within the limits below.
TYPICAL_WIDTH = tl.constexpr(8.0)
MAX_LOG_WIDTH_RATIO = tl.constexpr(5.5)
MAX_SPREAD = tl.constexpr(precision.MAX_FLOAT32_SPREAD)
# Below this spread the low parts of the centres underflow.
MIN_SPREAD = tl.constexpr(1e-5)
# A basis that decays is zero this far away, and u cannot overflow.
MAX_SCALED_COORDINATE = tl.constexpr(1e14)
MAX_COORDINATE = tl.constexpr(1e25)
MIN_LOG_SIGMA, MAX_LOG_SIGMA = map(tl.constexpr, parameters.get_log_sigma_range(torch.float32))


@dataclass(frozen=True, eq=False)
class Variant:
    """What the kernels are compiled for. Sizes are not part of it."""

    basis: str
    is_logarithm: bool
    scale: float
    gain: float
    has_cusp: bool
    has_exponent: bool
    decays: bool
    normalize: bool
    is_log_width: bool
    is_anisotropic: bool
    is_aligned: bool  # whether M is a multiple of 4, which allows 16-byte accesses of N × M
    depth: int  # K, the padded length of an operand
    block_depth: int  # how much of K a program holds at once
    point_block: int  # the points of one program of `prepare_operands`


class Problem(NamedTuple):
    """One problem of a batch, inside a kernel. Centres take the slots before `first_row_slot`."""

    x: tl.tensor  # (N, D)
    centers: tl.tensor  # (M, D)
    width: tl.tensor  # (1 or M, 1 or D)
    parts: tl.tensor  # (slots, 2, K) float16: high and low
    scales: tl.tensor  # (slots,)
    offsets: tl.tensor  # (slots,)
    spreads: tl.tensor  # the largest ‖c − origin‖² / σ² in each `point_block` of centres
    units: tl.tensor  # (K,): the factor that scales each feature
    row_count: tl.tensor
    center_count: tl.tensor
    feature_count: tl.tensor
    width_stride: tl.tensor  # 0 where the centres share their widths
    first_row_slot: tl.tensor


@triton.jit
def locate_problem(
    x: tl.tensor,
    centers: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    coefficients: tl.tensor,
    row_count: tl.tensor,
    center_count: tl.tensor,
    feature_count: tl.tensor,
    width_stride: tl.tensor,
    VARIANT: tl.constexpr,
) -> Problem:
    index = tl.program_id(2).to(tl.int64)
    if VARIANT.is_aligned:
        center_count = center_count // 4 * 4
    first_row_slot = tl.cdiv(center_count, POINT_ALIGNMENT) * POINT_ALIGNMENT
    slot_count = (first_row_slot + tl.cdiv(row_count, POINT_ALIGNMENT) * POINT_ALIGNMENT).to(
        tl.int64
    )
    coefficients += index * (3 * slot_count + VARIANT.depth)
    width_count = tl.maximum(
        center_count * width_stride, feature_count if VARIANT.is_anisotropic else 1
    )
    return Problem(
        x + index * row_count * feature_count,
        centers + index * center_count * feature_count,
        width + index * width_count,
        parts + index * slot_count * (2 * VARIANT.depth),
        coefficients,
        coefficients + slot_count,
        coefficients + 2 * slot_count,
        coefficients + 3 * slot_count,
        row_count,
        center_count,
        feature_count,
        width_stride,
        first_row_slot,
    )


@triton.jit
def load_points(
    problem: Problem,
    index: tl.tensor,
    feature: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Load `x[index, feature]` or `centers[index, feature]`. Padding repeats the last entry."""
    count = problem.row_count if ARE_ROWS else problem.center_count
    matrix = problem.x if ARE_ROWS else problem.centers
    matrix += tl.minimum(index, count - 1).to(tl.int64) * problem.feature_count
    points = tl.load(matrix + tl.minimum(feature, problem.feature_count - 1))
    # Float64 and integer rows are centred before they are cast.
    if points.dtype.is_int():
        points = points.to(tl.float64)
    elif points.dtype != tl.float64:
        points = points.to(tl.float32)
    if ARE_ROWS and VARIANT.decays:
        points = clamp_magnitude(points, MAX_COORDINATE)
    return points


@triton.jit
def load_width(
    problem: Problem, center: tl.tensor, feature: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    offset = tl.minimum(center, problem.center_count - 1).to(tl.int64) * problem.width_stride
    if VARIANT.is_anisotropic:
        offset += tl.minimum(feature, problem.feature_count - 1)
    return tl.load(problem.width + offset).to(tl.float32)


@triton.jit
def load_inverse_sigma(
    problem: Problem, center: tl.tensor, feature: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    width = load_width(problem, center, feature, VARIANT)
    if VARIANT.is_log_width:
        width = tl.where(width < MIN_LOG_SIGMA, MIN_LOG_SIGMA, width)
        return tl.exp(-tl.where(width > MAX_LOG_SIGMA, MAX_LOG_SIGMA, width))
    else:
        return 1 / width


@triton.jit
def _scale_points(
    problem: Problem,
    index: tl.tensor,
    feature: tl.tensor,
    origin: tl.tensor,
    unit: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Return `(points − origin) · unit` for `(n, 1)` indices and `(1, d)` features."""
    points = (load_points(problem, index, feature, VARIANT, ARE_ROWS) - origin).to(
        tl.float32
    ) * unit
    if VARIANT.decays:
        points = clamp_magnitude(points, MAX_SCALED_COORDINATE)
    count = problem.row_count if ARE_ROWS else problem.center_count
    return tl.where((index < count) & (feature < problem.feature_count), points, 0.0)


@triton.jit
def _compute_frame(
    problem: Problem, feature: tl.tensor, VARIANT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    position = (2 * tl.arange(0, PROBE_COUNT)[:, None] + 1) * problem.center_count
    probe = position // (2 * PROBE_COUNT)
    origin = tl.sum(load_points(problem, probe, feature, VARIANT, False) / PROBE_COUNT, 0)
    log_sigma = load_width(problem, probe, feature, VARIANT)
    if not VARIANT.is_log_width:
        log_sigma = tl.log(log_sigma)
    # A power of two scales the points without rounding them.
    scale, _ = compute_scale(tl.exp(-tl.sum(log_sigma, 0) / PROBE_COUNT))
    return origin[None, :], scale[None, :] * (TYPICAL_WIDTH * 2.0**13)


@triton.jit
def _compute_operand(
    problem: Problem,
    index: tl.tensor,
    feature: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a block of the unscaled operand, of the terms of ‖point‖², and of 1 / σ²."""
    origin, unit = _compute_frame(problem, feature, VARIANT)
    points = _scale_points(problem, index, feature, origin, unit, VARIANT, ARE_ROWS)
    operand, squares, factor = points, points * points, unit
    if ARE_ROWS:
        if VARIANT.is_anisotropic:
            operand, squares = tl.interleave(points, squares), tl.zeros_like(squares)
    else:
        factor = load_inverse_sigma(problem, index, feature, VARIANT) / unit
        factor *= factor
        squares *= factor
        if VARIANT.is_anisotropic:
            of_squares = tl.where(feature < problem.feature_count, factor * -0.5, 0.0)
            operand = tl.interleave(points * factor, of_squares)
        if tl.program_id(0) == 0:
            tl.store(problem.units + feature, tl.broadcast_to(unit, feature.shape))
    return operand, squares, factor


@triton.jit
def _prepare_points(
    problem: Problem,
    start: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    POINT_BLOCK: tl.constexpr = VARIANT.point_block
    TERM_COUNT: tl.constexpr = 2 if VARIANT.is_anisotropic else 1
    index = start + tl.arange(0, POINT_BLOCK)
    slot = (index + problem.first_row_slot if ARE_ROWS else index).to(tl.int64)
    lane = tl.arange(0, BLOCK_DEPTH // TERM_COUNT)[None, :]
    magnitude = tl.zeros((POINT_BLOCK,), tl.float32)
    squared_norm, max_factor, log_ratio = magnitude, magnitude, magnitude
    for offset in range(0, VARIANT.depth, BLOCK_DEPTH):
        feature = offset // TERM_COUNT + lane
        operand, squares, factor = _compute_operand(
            problem, index[:, None], feature, VARIANT, ARE_ROWS
        )
        magnitude = tl.maximum(magnitude, tl.max(tl.abs(operand), 1))
        squared_norm += tl.sum(squares, 1)
        if not ARE_ROWS:
            max_factor = tl.max(factor, 1)
            ratios = tl.abs(tl.log(factor * (TYPICAL_WIDTH * TYPICAL_WIDTH))) / 2
            log_ratio = tl.maximum(log_ratio, tl.max(ratios, 1))
    scale, inverse_scale = compute_scale(magnitude)
    if ARE_ROWS:
        tl.store(problem.scales + slot, scale * -2)
        tl.store(problem.offsets + slot, squared_norm)
    else:
        if not VARIANT.is_anisotropic:
            # The scale is 1 / σ² alone, so that it also multiplies the row's offset.
            scale, inverse_scale = max_factor, tl.full((POINT_BLOCK,), 1.0, tl.float32)
        tl.store(problem.scales + slot, scale * VARIANT.scale)
        tl.store(problem.offsets + slot, squared_norm * VARIANT.scale)
        is_covered = (log_ratio <= MAX_LOG_WIDTH_RATIO) & (squared_norm <= MAX_SPREAD)
        spread = tl.max(tl.where(is_covered, squared_norm, float("inf")), 0)
        tl.store(problem.spreads + start // POINT_BLOCK, spread)
    for offset in range(0, VARIANT.depth, BLOCK_DEPTH):
        feature = offset // TERM_COUNT + lane
        operand, _, _ = _compute_operand(problem, index[:, None], feature, VARIANT, ARE_ROWS)
        high, low = split_parts(operand * inverse_scale[:, None])
        column = offset + tl.arange(0, BLOCK_DEPTH)[None, :]
        pointers = problem.parts + slot[:, None] * (2 * VARIANT.depth) + column
        tl.store(pointers, high)
        tl.store(pointers + VARIANT.depth, low)


@define_kernel("x", "centers", "width")
def prepare_operands(
    x: tl.tensor,
    centers: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    coefficients: tl.tensor,
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    width_stride: tl.int32,
    VARIANT: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,  # the block of K
) -> None:
    problem = locate_problem(
        x,
        centers,
        width,
        parts,
        coefficients,
        row_count,
        center_count,
        feature_count,
        width_stride,
        VARIANT,
    )
    start = tl.program_id(0) * OUTER
    if start < problem.first_row_slot:
        _prepare_points(problem, start, VARIANT, False, INNER)
    else:
        _prepare_points(problem, start - problem.first_row_slot, VARIANT, True, INNER)


@triton.jit
def needs_differences(problem: Problem, VARIANT: tl.constexpr) -> tl.tensor:
    """Whether the product would cancel or underflow, so that u must come from differences."""
    block_count = (problem.center_count - 1) // VARIANT.point_block + 1
    spread = tl.zeros((128,), tl.float32)
    for start in range(0, block_count, 128):
        block = start + tl.arange(0, 128)
        spread = tl.maximum(spread, tl.load(problem.spreads + block, block < block_count, 0.0))
    max_spread = tl.max(spread, 0)
    return (max_spread > MAX_SPREAD) | (max_spread < MIN_SPREAD)
