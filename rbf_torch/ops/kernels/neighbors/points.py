"""Rows and centres inside the kernels of a search: loads, exact distances and float16 operands."""

from dataclasses import dataclass

import triton
import triton.language as tl

from rbf_torch.ops.kernels.float16 import split_parts
from rbf_torch.ops.kernels.launcher import define_kernel

# Rows and centres are each padded to a multiple of every block size.
POINT_ALIGNMENT = tl.constexpr(256)
# An operand is a direction of this length, which keeps its entries normal in float16.
OPERAND_NORM = tl.constexpr(256.0)
# Squared norms outside this range underflow or overflow in a score.
MIN_SQUARED_NORM = tl.constexpr(1e-30)
MAX_SQUARED_NORM = tl.constexpr(1e36)
# The score of padding. It is finite, so that differences of scores are never NaN.
MIN_SCORE = tl.constexpr(-1e38)
# Bounds the relative error of a centre's squared norm, and that of scaling an operand.
NORM_ERROR = tl.constexpr(2.0**-19)


@dataclass(frozen=True, eq=False)
class Variant:
    """What the kernels are compiled for. Sizes are not part of it."""

    depth: int  # K, the padded length of an operand
    # 3 where D leaves room for the products high·high, low·high and high·low; otherwise 1.
    term_count: int
    feature_block: int


@triton.jit
def locate_block(count: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's problem, and the indices of its block of `count` points."""
    block_count = tl.cdiv(count, SIZE)
    problem, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    return problem.to(tl.int64), block * SIZE + tl.arange(0, SIZE)


@triton.jit
def pad_count(count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count, POINT_ALIGNMENT) * POINT_ALIGNMENT


@triton.jit
def load_points(
    points: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    feature: tl.tensor,
    feature_count: tl.tensor,
) -> tl.tensor:
    """Load `points[index, feature]` as float32, or as float64 where that would lose digits."""
    pointers = points + index.to(tl.int64)[:, None] * feature_count + feature[None, :]
    values = tl.load(pointers, mask[:, None] & (feature < feature_count)[None, :], 0.0)
    if values.dtype.is_int():
        values = values.to(tl.float64)
    elif values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def load_origin(origin: tl.tensor, feature: tl.tensor, feature_count: tl.tensor) -> tl.tensor:
    return tl.load(origin + feature, feature < feature_count, 0.0)[None, :]


@triton.jit
def compute_distances(
    x: tl.tensor,
    row: tl.tensor,
    centers: tl.tensor,
    center: tl.tensor,
    mask: tl.tensor,
    feature_count: tl.tensor,
    FEATURES: tl.constexpr,
    FROM_ZERO: tl.constexpr = False,
) -> tl.tensor:
    """Return ‖x[row] − centers[center]‖², or ‖x[row]‖², in float64. It is 0 outside `mask`."""
    squares = tl.zeros((row.shape[0], FEATURES), tl.float64)
    for start in range(0, feature_count, FEATURES):
        feature = start + tl.arange(0, FEATURES)
        difference = load_points(x, row, mask, feature, feature_count).to(tl.float64)
        if not FROM_ZERO:
            difference -= load_points(centers, center, mask, feature, feature_count).to(tl.float64)
        squares += difference * difference
    return tl.sum(squares, 1)


@triton.jit
def select_flagged(ranks: tl.tensor, first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the positions of the flagged entries from the `first` on. `ranks` is their cumsum."""
    slot = first + tl.arange(0, SIZE)
    return tl.sum((ranks[None, :] <= slot[:, None]).to(tl.int32), 1)


@triton.jit
def write_operands(
    points: tl.tensor,
    origin: tl.tensor,
    operands: tl.tensor,
    coefficients: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    feature_count: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
) -> None:
    """Write the directions of `points[index] − origin`, and two coefficients for each.

    The first is the norm over OPERAND_NORM. A row's second bounds the error of its products,
    relative to the two norms. A centre's is an upper bound of −‖c‖² / 2.
    """
    FEATURES: tl.constexpr = VARIANT.feature_block
    is_inside, lane = index < count, tl.arange(0, FEATURES)
    squares = tl.zeros((index.shape[0], FEATURES), tl.float32)
    for start in range(0, feature_count, FEATURES):
        centered = load_points(points, index, is_inside, start + lane, feature_count)
        centered = (centered - load_origin(origin, start + lane, feature_count)).to(tl.float32)
        squares += centered * centered
    squared_norm = tl.sum(squares, 1)
    is_scored = is_inside & (squared_norm < MAX_SQUARED_NORM)
    scale = tl.sqrt(tl.maximum(squared_norm, MIN_SQUARED_NORM)) / OPERAND_NORM
    residuals = tl.zeros_like(squares)
    for start in range(0, VARIANT.depth, FEATURES):
        column = start + lane
        term = column // feature_count if VARIANT.term_count > 1 else tl.zeros_like(column)
        feature = tl.where(term < 3, column - term * feature_count, feature_count)
        centered = load_points(points, index, is_inside, feature, feature_count)
        centered = (centered - load_origin(origin, feature, feature_count)).to(tl.float32)
        direction = tl.where(is_scored[:, None], centered * (1 / scale)[:, None], 0.0)
        high, low = split_parts(direction)
        residuals += low.to(tl.float32) * low.to(tl.float32)
        part = tl.where((term == (1 if ARE_ROWS else 2))[None, :], low, high)
        tl.store(operands + index.to(tl.int64)[:, None] * VARIANT.depth + column[None, :], part)
    if ARE_ROWS:
        # Tensor cores round their sums towards zero, so those errors add up with the depth.
        second = tl.full(index.shape, NORM_ERROR + VARIANT.depth * 2.0**-24, tl.float32)
        if VARIANT.term_count == 1:
            second += (tl.sqrt(tl.sum(residuals, 1)) / OPERAND_NORM + 2.0**-11) * 1.001
        # An infinite error sends a row to the exact comparison with every centre.
        second = tl.where(is_scored, second, float("inf"))
        second = tl.where(squared_norm == squared_norm, second, float("nan"))
    else:
        second = tl.where(is_scored, squared_norm * (NORM_ERROR - 1) / 2, MIN_SCORE)
    tl.store(coefficients + index, tl.where(is_scored, scale, 0.0))
    tl.store(coefficients + pad_count(count) + index, second)


@define_kernel("points", "origin")
def prepare_points(
    points: tl.tensor,  # (B, n, D)
    origin: tl.tensor,  # (B, D)
    operands: tl.tensor,  # (B, n padded, K)
    coefficients: tl.tensor,  # (B, 2, n padded)
    count: tl.int32,
    feature_count: tl.int32,
    origin_stride: tl.int32,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, index = locate_block(pad_count(count), OUTER)
    write_operands(
        points + problem * count * feature_count,
        origin + problem * origin_stride,
        operands + problem * pad_count(count) * VARIANT.depth,
        coefficients + problem * pad_count(count) * 2,
        index,
        count,
        feature_count,
        VARIANT,
        ARE_ROWS,
    )


@define_kernel("x", "centers", "labels")
def store_distances(
    x: tl.tensor,  # (B or 1, N, D)
    centers: tl.tensor,  # (B, k, D)
    labels: tl.tensor,  # (B, N)
    out: tl.tensor,  # (B, N): the squared distance of each row to its centre
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    row_stride: tl.int32,  # 1, or 0 where the problems share their rows
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    problem, row = locate_block(row_count, OUTER)
    x += problem * row_stride * row_count * feature_count
    centers += problem * center_count * feature_count
    label = tl.maximum(tl.load(labels + problem * row_count + row, row < row_count, 0), 0)
    distances = compute_distances(x, row, centers, label, row < row_count, feature_count, INNER)
    tl.store(out + problem * row_count + row, distances, row < row_count)
