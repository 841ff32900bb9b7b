"""The kernel for the gradient of the rows, or of the centres and their widths.

With w the gradient of u, it sums w times the operands of the inner points, and ends with the chain
rule. No tensor op is needed beside it, except to add up the splits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from rbf_torch.ops.kernels.float16 import compute_scale, multiply_parts, split_parts
from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.kernels.rbf import operands, tiles
from rbf_torch.ops.kernels.rbf.operands import Problem
from rbf_torch.ops.kernels.rbf.tiles import Block


class Upstream(NamedTuple):
    """The gradient that arrives, with what is needed to carry it back to u."""

    grad: tl.tensor
    weight: tl.tensor
    normalizers: tl.tensor
    grad_means: tl.tensor
    output_count: tl.tensor


@triton.jit
def _compute_argument_gradient(
    problem: Problem,
    upstream: Upstream,
    outer: Block,
    inner: Block,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BY_DIFFERENCES: tl.constexpr,
    loaded_grad: tl.tensor = None,
) -> tl.tensor:
    row, center = tiles.orient_vectors(outer.indices, inner.indices, FOR_ROWS)
    if loaded_grad is not None:
        grad = loaded_grad
    elif OUTPUTS == 0:
        grad = tiles.load_tile(
            problem, upstream.grad, outer, inner.start, FOR_ROWS, inner.indices.shape[0]
        )
    elif OUTPUTS == 1:
        grad = tiles.load_vector(upstream.grad, row, problem.row_count)
        grad = grad * tiles.load_vector(upstream.weight, center, problem.center_count)
    else:
        output = tl.arange(0, OUTPUTS)[None, :] if FOR_ROWS else tl.arange(0, OUTPUTS)[:, None]
        left = tiles.load_outputs(
            upstream.grad, row, problem.row_count, output, upstream.output_count
        )
        right = tiles.load_outputs(
            upstream.weight, center, problem.center_count, output.T, upstream.output_count
        )
        if FOR_ROWS:
            grad = tl.dot(left, right, input_precision="tf32x3")
        else:
            grad = tl.dot(right, left, input_precision="tf32x3")
    if VARIANT.depth == VARIANT.block_depth:
        u = tiles.compute_arguments(problem, outer, inner, VARIANT, FOR_ROWS, BY_DIFFERENCES)
        grad = tiles.backpropagate_tile(
            problem, u, grad, row, upstream.normalizers, upstream.grad_means, VARIANT
        )
        if VARIANT.normalize and FOR_ROWS:
            grad = tl.where(center < problem.center_count, grad, 0.0)
    return grad


@triton.jit
def _sum_by_product(
    problem: Problem,
    upstream: Upstream,
    outer: Block,
    feature: tl.tensor,
    first_column: tl.tensor,
    split_size: tl.tensor,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return Σ w·∂u/∂point and Σ w·∂u/∂log σ for each feature, both over twice the basis's gain."""
    moments = tl.zeros(outer.high.shape, tl.float32)
    total = tl.zeros(outer.indices.shape, tl.float32)
    norm_moment = total
    inner_count = problem.center_count if FOR_ROWS else problem.row_count
    first_block, end_block = tiles.get_block_range(inner_count, split_size, INNER)
    # Triton's own prefetch would transpose the gradient one element at a time.
    PREFETCHES: tl.constexpr = (
        OUTPUTS == 0 and not FOR_ROWS and VARIANT.depth == VARIANT.block_depth
    )
    if PREFETCHES:
        next_grad = tiles.load_tile(
            problem, upstream.grad, outer, first_block * INNER, False, INNER
        )
    for block in range(first_block, end_block):
        inner = tiles.load_block(problem, block * INNER, first_column, VARIANT, not FOR_ROWS, INNER)
        grad = None
        if PREFETCHES:
            grad = next_grad
            next_grad = tiles.load_tile(
                problem, upstream.grad, outer, inner.start + INNER, False, INNER
            )
        w = _compute_argument_gradient(
            problem, upstream, outer, inner, VARIANT, FOR_ROWS, OUTPUTS, False, grad
        )
        scaled = w * inner.scale[None, :]
        total += tl.sum(scaled if FOR_ROWS else w, 1)
        if not FOR_ROWS:
            norm_moment += tl.sum(w * inner.offset[None, :], 1)
        # Each tile has a scale and a product of its own, and only float32 adds the tiles up.
        scale, inverse_scale = compute_scale(tl.max(tl.abs(scaled), 1))
        high, low = split_parts(scaled * inverse_scale[:, None])
        product = multiply_parts(high, low, inner.high, inner.low, tl.zeros_like(moments))
        moments += product * scale[:, None]
    return _apply_chain_rule(
        problem, outer, feature, moments, total[:, None], norm_moment[:, None], VARIANT, FOR_ROWS
    )


@triton.jit
def _apply_chain_rule(
    problem: Problem,
    outer: Block,
    feature: tl.tensor,
    moments: tl.tensor,
    total: tl.tensor,
    norm_moment: tl.tensor,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    points, scale = outer.high.to(tl.float32) + outer.low.to(tl.float32), outer.scale[:, None]
    if VARIANT.is_anisotropic:
        first, second = tl.split(tl.reshape(moments, (moments.shape[0], feature.shape[1], 2)))
        points, of_squares = tl.split(tl.reshape(points, (moments.shape[0], feature.shape[1], 2)))
    else:
        first, second = moments, tl.where(feature == 0, norm_moment * -2, 0.0)
    # A row's scale has a factor of −2, so a centre's `first` is −2 Σ w·x and `second` −2 Σ w·x².
    if FOR_ROWS:
        points *= scale * -0.5
        point_gradient = points * (second * -2 if VARIANT.is_anisotropic else total) - first
        width_gradient = point_gradient
    else:
        if VARIANT.is_anisotropic:
            points = points / tl.where(of_squares == 0, 1.0, of_squares * -2)
            scale = of_squares * (scale * -2)
        point_gradient = scale * (points * total + first * 0.5)
        width_gradient = scale * (second * 0.5 - points * (points * total + first))
    return point_gradient * tl.load(problem.units + feature), width_gradient


@triton.jit
def _sum_by_differences(
    problem: Problem,
    upstream: Upstream,
    outer: Block,
    feature: tl.tensor,
    split_size: tl.tensor,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INNER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return what `_sum_by_product` does, one feature at a time."""
    point_gradient = tl.zeros((outer.indices.shape[0], feature.shape[1]), tl.float32)
    width_gradient = point_gradient
    first_feature = tl.min(feature)
    end_feature = tl.minimum(first_feature + feature.shape[1], problem.feature_count)
    inner_count = problem.center_count if FOR_ROWS else problem.row_count
    first_block, end_block = tiles.get_block_range(inner_count, split_size, INNER)
    for block in range(first_block, end_block):
        inner = tiles.load_block(problem, block * INNER, 0, VARIANT, not FOR_ROWS, INNER)
        w = _compute_argument_gradient(
            problem, upstream, outer, inner, VARIANT, FOR_ROWS, OUTPUTS, True
        )
        row, center = tiles.orient_vectors(outer.indices, inner.indices, FOR_ROWS)
        inverse_sigma = operands.load_inverse_sigma(problem, center, 0, VARIANT)
        for current in range(first_feature, end_feature):
            if VARIANT.is_anisotropic:
                inverse_sigma = operands.load_inverse_sigma(problem, center, current, VARIANT)
            difference = (
                tiles.compute_differences(problem, row, center, current, VARIANT) * inverse_sigma
            )
            weighted = w * difference
            point_gradient += tl.where(
                feature == current, tl.sum(weighted * inverse_sigma, 1)[:, None], 0.0
            )
            if not FOR_ROWS:
                width_gradient += tl.where(
                    feature == current, tl.sum(weighted * difference, 1)[:, None], 0.0
                )
    return point_gradient * (
        VARIANT.scale if FOR_ROWS else -VARIANT.scale
    ), width_gradient * -VARIANT.scale


@define_kernel("x", "centers", "width")
def compute_gradients(
    x: tl.tensor,
    centers: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    coefficients: tl.tensor,
    # (N, T), or (N, M) without `weight`. Where K has several blocks it is the gradient of u,
    # which each block's program would otherwise compute again.
    grad: tl.tensor,
    weight: tl.tensor,  # (M, T) or None
    normalizers: tl.tensor,  # (N, 2) or None
    grad_means: tl.tensor,  # (N,) or None: Σ grad · output
    grad_points: tl.tensor,  # (splits, N or M, D)
    grad_width: tl.tensor,  # (splits, M, D or the blocks of K), or None if FOR_ROWS
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    width_stride: tl.int32,
    split_size: tl.int32,
    output_count: tl.int32,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # T padded, or 0 without `weight`
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    DEPTH_BLOCKS: tl.constexpr = VARIANT.depth // VARIANT.block_depth
    FEATURES: tl.constexpr = VARIANT.block_depth // (2 if VARIANT.is_anisotropic else 1)
    problem = operands.locate_problem(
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
    upstream = Upstream(grad, weight, normalizers, grad_means, output_count)
    depth_block = tl.program_id(0) % DEPTH_BLOCKS
    feature = (depth_block * FEATURES + tl.arange(0, FEATURES))[None, :]
    start = tl.program_id(0) // DEPTH_BLOCKS * OUTER
    if operands.needs_differences(problem, VARIANT):
        for first in range(start, start + OUTER, tiles.DIFFERENCE_BLOCK):
            block = tiles.load_block(problem, first, 0, VARIANT, FOR_ROWS, tiles.DIFFERENCE_BLOCK)
            sums = _sum_by_differences(
                problem, upstream, block, feature, split_size, VARIANT, FOR_ROWS, OUTPUTS, INNER
            )
            _store_gradients(problem, block, feature, grad_points, grad_width, sums, VARIANT)
    else:
        first_column = depth_block * VARIANT.block_depth
        outer = tiles.load_block(problem, start, first_column, VARIANT, FOR_ROWS, OUTER)
        gradients = _sum_by_product(
            problem,
            upstream,
            outer,
            feature,
            first_column,
            split_size,
            VARIANT,
            FOR_ROWS,
            OUTPUTS,
            INNER,
        )
        _store_gradients(problem, outer, feature, grad_points, grad_width, gradients, VARIANT)


@triton.jit
def _store_gradients(
    problem: Problem,
    outer: Block,
    feature: tl.tensor,
    grad_points: tl.tensor,
    grad_width: tl.tensor,
    gradients: tl.tuple,
    VARIANT: tl.constexpr,
) -> None:
    point_gradient, width_gradient = gradients
    DEPTH_BLOCKS: tl.constexpr = VARIANT.depth // VARIANT.block_depth
    count = problem.row_count if grad_width is None else problem.center_count
    index, lane = outer.indices[:, None], tl.arange(0, outer.indices.shape[0])[:, None]
    plane = tl.program_id(1).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    first = plane * count + outer.start
    offsets = lane * problem.feature_count + feature
    mask = (index < count) & (feature < problem.feature_count)
    pointers = grad_points + first * problem.feature_count + offsets
    tl.store(pointers, point_gradient * (2 * VARIANT.gain), mask)
    if grad_width is not None:
        if not VARIANT.is_anisotropic:
            width_gradient = tl.sum(width_gradient, 1)[:, None]
        width = operands.load_width(problem, index, feature, VARIANT)
        if VARIANT.is_log_width:
            is_clamped = (width <= operands.MIN_LOG_SIGMA) | (width >= operands.MAX_LOG_SIGMA)
            width_gradient = tl.where(is_clamped, 0.0, width_gradient * (2 * VARIANT.gain))
        else:
            width_gradient = width_gradient * (2 * VARIANT.gain) / width
        if VARIANT.is_anisotropic:
            tl.store(grad_width + first * problem.feature_count + offsets, width_gradient, mask)
        else:
            column = tl.program_id(0) % DEPTH_BLOCKS
            tl.store(
                grad_width + (first + lane) * DEPTH_BLOCKS + column, width_gradient, index < count
            )
