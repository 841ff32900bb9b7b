"""One tile of pairs inside a kernel: u, the activations and the gradient of u.

A program owns OUTER points and iterates over blocks of INNER others. With FOR_ROWS it owns rows and
iterates over centres; otherwise the reverse. A tile is `(OUTER, INNER)` either way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rbf_torch.ops.kernels.float16 import multiply_parts
from rbf_torch.ops.kernels.rbf.basis_functions import evaluate_basis
from rbf_torch.ops.kernels.rbf.operands import Problem, load_inverse_sigma, load_points
from rbf_torch.ops.rbf import parameters

# At a cusp, an error in u grows by 1 / r. A tile with a pair whose u is below this fraction of the
# centre's offset is recomputed from differences.
CUSP_FRACTION = tl.constexpr(2.0**-7)
MAX_ARGUMENT = tl.constexpr(parameters.MAX_ARGUMENT)
# The block of K in a product that is deeper than one program holds.
DEPTH_STEP = tl.constexpr(64)
# Differences take more registers than a product, and a kernel gets those of its largest branch. So
# for differences a program takes its points this many at a time.
DIFFERENCE_BLOCK = tl.constexpr(32)


class Block(NamedTuple):
    """Consecutive rows or centres. Loads that a kernel does not use are compiled away."""

    start: tl.tensor
    indices: tl.tensor
    parts: tl.tensor  # (n, 1): pointers to the operands
    high: tl.tensor  # (n, block_depth), from column `first_column` of the operands
    low: tl.tensor
    scale: tl.tensor
    offset: tl.tensor


@triton.jit
def load_block(
    problem: Problem,
    start: tl.tensor,
    first_column: tl.tensor,
    VARIANT: tl.constexpr,
    ARE_ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> Block:
    lane = tl.arange(0, SIZE)
    slot = tl.cast(start + problem.first_row_slot if ARE_ROWS else start, tl.int64)
    parts = problem.parts + slot * (2 * VARIANT.depth) + lane[:, None] * (2 * VARIANT.depth)
    pointers = parts + (first_column + tl.arange(0, VARIANT.block_depth))[None, :]
    high, low = tl.load(pointers), tl.load(pointers + VARIANT.depth)
    scale, offset = tl.load(problem.scales + slot + lane), tl.load(problem.offsets + slot + lane)
    return Block(start, start + lane, parts, high, low, scale, offset)


@triton.jit
def get_block_range(
    count: tl.tensor, split_size: tl.tensor, INNER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first and the end block of this program's split of `count` inner points."""
    start = tl.program_id(1) * split_size
    return start // INNER, tl.cdiv(start + tl.minimum(split_size, count - start), INNER)


@triton.jit
def orient_vectors(
    outer: tl.tensor, inner: tl.tensor, FOR_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the vector of the rows and that of the centres, shaped to broadcast over a tile."""
    if FOR_ROWS:
        return outer[:, None], inner[None, :]
    else:
        return inner[None, :], outer[:, None]


@triton.jit
def compute_differences(
    problem: Problem, row: tl.tensor, center: tl.tensor, feature: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    rows = load_points(problem, row, feature, VARIANT, True)
    return (rows - load_points(problem, center, feature, VARIANT, False)).to(tl.float32)


@triton.jit
def _sum_differences(
    problem: Problem, row: tl.tensor, center: tl.tensor, VARIANT: tl.constexpr
) -> tl.tensor:
    total = tl.zeros_like(row + center).to(tl.float32)
    for feature in range(problem.feature_count):
        difference = compute_differences(problem, row, center, feature, VARIANT)
        if VARIANT.is_anisotropic:
            difference *= load_inverse_sigma(problem, center, feature, VARIANT)
        total += difference * difference
    if not VARIANT.is_anisotropic:
        inverse_sigma = load_inverse_sigma(problem, center, 0, VARIANT)
        total *= inverse_sigma * inverse_sigma
    if VARIANT.decays:
        total = tl.minimum(total, MAX_ARGUMENT, propagate_nan=tl.PropagateNan.ALL)
    return total * VARIANT.scale


@triton.jit
def compute_arguments(
    problem: Problem,
    outer: Block,
    inner: Block,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    BY_DIFFERENCES: tl.constexpr,
) -> tl.tensor:
    """Return u for a tile."""
    row, center = orient_vectors(outer.indices, inner.indices, FOR_ROWS)
    if BY_DIFFERENCES:
        u = _sum_differences(problem, row, center, VARIANT)
    else:
        product = tl.zeros((outer.indices.shape[0], inner.indices.shape[0]), tl.float32)
        if VARIANT.depth == VARIANT.block_depth:
            product = multiply_parts(
                outer.high, outer.low, inner.high.T, inner.low.T, product, not FOR_ROWS
            )
        else:
            used_depth = problem.feature_count * (2 if VARIANT.is_anisotropic else 1)
            for offset in range(0, used_depth, DEPTH_STEP):
                column = offset + tl.arange(0, DEPTH_STEP)[None, :]
                a, b = outer.parts + column, inner.parts + column
                a_low, b_low = tl.load(a + VARIANT.depth), tl.load(b + VARIANT.depth)
                product = multiply_parts(
                    tl.load(a), a_low, tl.load(b).T, b_low.T, product, not FOR_ROWS
                )
        row_scale, center_scale = orient_vectors(outer.scale, inner.scale, FOR_ROWS)
        row_offset, center_offset = orient_vectors(outer.offset, inner.offset, FOR_ROWS)
        u = (product * row_scale + row_offset) * center_scale + center_offset
        if VARIANT.has_cusp and tl.max((u < center_offset * CUSP_FRACTION).to(tl.int32)) > 0:
            u = _sum_differences(problem, row, center, VARIANT)
    return u


@triton.jit
def evaluate_tile(
    problem: Problem, u: tl.tensor, row: tl.tensor, normalizers: tl.tensor, VARIANT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the activations and their derivative in u over the gain, with row totals held fixed.

    `normalizers`, `(N, 2)`, has each row's largest exponent and the inverse of its total.
    """
    exponent, value, derivative = evaluate_basis(u, VARIANT)
    factor = 1.0
    if VARIANT.normalize:
        pointers = normalizers + 2 * (tl.program_id(2).to(tl.int64) * problem.row_count + row)
        exponent -= tl.load(pointers, row < problem.row_count, 0.0)
        # Padding may lie nearer to a row than any centre does.
        exponent = tl.minimum(exponent, 0.0, propagate_nan=tl.PropagateNan.ALL)
        factor = tl.load(pointers + 1, row < problem.row_count, 0.0)
    if VARIANT.has_exponent:
        factor *= tl.exp2(exponent)
    return value * factor, derivative * factor


@triton.jit
def locate_tile(
    matrix: tl.tensor,
    outer: Block,
    inner_start: tl.tensor,
    outer_count: tl.tensor,
    inner_count: tl.tensor,
    INNER: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers and a mask for a tile of `(B, outer_count, inner_count)` or its transpose."""
    outer_lane = tl.arange(0, outer.indices.shape[0])[:, None]
    inner_lane, problem = tl.arange(0, INNER)[None, :], tl.program_id(2).to(tl.int64)
    if IS_TRANSPOSED:
        matrix += (problem * inner_count + inner_start) * outer_count + outer.start
        offsets = inner_lane * outer_count + outer_lane
    else:
        matrix += (problem * outer_count + outer.start) * inner_count + inner_start
        offsets = outer_lane * inner_count + inner_lane
    mask = (outer.indices < outer_count)[:, None] & (inner_start + inner_lane < inner_count)
    return matrix + offsets, mask


@triton.jit
def load_tile(
    problem: Problem,
    matrix: tl.tensor,
    outer: Block,
    inner_start: tl.tensor,
    FOR_ROWS: tl.constexpr,
    INNER: tl.constexpr,
) -> tl.tensor:
    """Load a tile of `matrix`, `(B, N, M)`."""
    outer_count = problem.row_count if FOR_ROWS else problem.center_count
    inner_count = problem.center_count if FOR_ROWS else problem.row_count
    pointers, mask = locate_tile(
        matrix, outer, inner_start, outer_count, inner_count, INNER, not FOR_ROWS
    )
    return tl.load(pointers, mask, 0.0)


@triton.jit
def load_outputs(
    matrix: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    output: tl.tensor,
    output_count: tl.tensor,
) -> tl.tensor:
    """Load `matrix[index, output]` from `(B, count, output_count)`, with zeros past its ends."""
    offsets = (tl.program_id(2).to(tl.int64) * count + index) * output_count + output
    return tl.load(matrix + offsets, (index < count) & (output < output_count), 0.0)


@triton.jit
def load_vector(vector: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Load `vector[index]` from `(B, count)`, with zeros past its end."""
    return tl.load(vector + tl.program_id(2).to(tl.int64) * count + index, index < count, 0.0)


@triton.jit
def backpropagate_tile(
    problem: Problem,
    u: tl.tensor,
    grad: tl.tensor,
    row: tl.tensor,
    normalizers: tl.tensor,
    grad_means: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of u over the gain, from `grad`, that of the activations."""
    if VARIANT.normalize:
        grad -= load_vector(grad_means, row, problem.row_count)
    return evaluate_tile(problem, u, row, normalizers, VARIANT)[1] * grad
