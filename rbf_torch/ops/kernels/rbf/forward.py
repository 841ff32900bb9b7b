"""Kernels that store the activations, or multiply them into a readout without storing them."""

import triton
import triton.language as tl

from rbf_torch.ops.kernels.launcher import define_kernel
from rbf_torch.ops.kernels.rbf import tiles
from rbf_torch.ops.kernels.rbf.basis_functions import evaluate_basis
from rbf_torch.ops.kernels.rbf.operands import Problem, locate_problem, needs_differences


@triton.jit
def _store_tiles(
    problem: Problem,
    start: tl.tensor,
    normalizers: tl.tensor,
    grad: tl.tensor,
    grad_means: tl.tensor,
    out: tl.tensor,
    split_size: tl.tensor,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    BY_DIFFERENCES: tl.constexpr,
) -> None:
    outer_count = problem.row_count if FOR_ROWS else problem.center_count
    inner_count = problem.center_count if FOR_ROWS else tl.cdiv(problem.row_count, 4) * 4
    outer = tiles.load_block(problem, start, 0, VARIANT, FOR_ROWS, OUTER)
    first_block, end_block = tiles.get_block_range(inner_count, split_size, INNER)
    for block in range(first_block, end_block):
        inner = tiles.load_block(problem, block * INNER, 0, VARIANT, not FOR_ROWS, INNER)
        row, _ = tiles.orient_vectors(outer.indices, inner.indices, FOR_ROWS)
        u = tiles.compute_arguments(problem, outer, inner, VARIANT, FOR_ROWS, BY_DIFFERENCES)
        if grad is None:
            values, _ = tiles.evaluate_tile(problem, u, row, normalizers, VARIANT)
            if VARIANT.basis == "gaussian":
                peak = 0.0 if VARIANT.is_logarithm else 1.0
                values = tl.minimum(values, peak, propagate_nan=tl.PropagateNan.ALL)
        else:
            values = tiles.load_tile(problem, grad, outer, inner.start, FOR_ROWS, INNER)
            values = tiles.backpropagate_tile(
                problem, u, values, row, normalizers, grad_means, VARIANT
            )
        pointers, mask = tiles.locate_tile(out, outer, inner.start, outer_count, inner_count, INNER)
        tl.store(pointers, values, mask)


@define_kernel("x", "centers", "width")
def store_activations(
    x: tl.tensor,
    centers: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    coefficients: tl.tensor,
    normalizers: tl.tensor,  # (N, 2) or None
    grad: tl.tensor,  # (N, M) or None. If given, the gradient of u is stored instead
    grad_means: tl.tensor,  # (N,) or None
    out: tl.tensor,  # (N, M) if FOR_ROWS, else (M, N padded to a multiple of 4)
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    width_stride: tl.int32,
    split_size: tl.int32,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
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
    if needs_differences(problem, VARIANT):
        for first in range(start, start + OUTER, tiles.DIFFERENCE_BLOCK):
            _store_tiles(
                problem,
                first,
                normalizers,
                grad,
                grad_means,
                out,
                split_size,
                VARIANT,
                FOR_ROWS,
                tiles.DIFFERENCE_BLOCK,
                INNER,
                True,
            )
    else:
        _store_tiles(
            problem,
            start,
            normalizers,
            grad,
            grad_means,
            out,
            split_size,
            VARIANT,
            FOR_ROWS,
            OUTER,
            INNER,
            False,
        )


@triton.jit
def _sum_tiles(
    problem: Problem,
    start: tl.tensor,
    normalizers: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    split_size: tl.tensor,
    output_count: tl.tensor,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    BY_DIFFERENCES: tl.constexpr,
) -> None:
    FINDS_NORMALIZERS: tl.constexpr = VARIANT.normalize and FOR_ROWS
    outer_count = problem.row_count if FOR_ROWS else problem.center_count
    inner_count = problem.center_count if FOR_ROWS else problem.row_count
    output_blocks = tl.cdiv(output_count, OUTPUTS)
    output = (tl.program_id(0) % output_blocks * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    outer = tiles.load_block(problem, start, 0, VARIANT, FOR_ROWS, OUTER)
    sums = tl.zeros((OUTER, OUTPUTS), tl.float32)
    total = tl.zeros((OUTER,), tl.float32)
    max_exponent = tl.full((OUTER,), float("-inf") if VARIANT.has_exponent else 0.0, tl.float32)
    first_block, end_block = tiles.get_block_range(inner_count, split_size, INNER)
    for block in range(first_block, end_block):
        inner = tiles.load_block(problem, block * INNER, 0, VARIANT, not FOR_ROWS, INNER)
        row, center = tiles.orient_vectors(outer.indices, inner.indices, FOR_ROWS)
        u = tiles.compute_arguments(problem, outer, inner, VARIANT, FOR_ROWS, BY_DIFFERENCES)
        if FINDS_NORMALIZERS:
            exponent, values, _ = evaluate_basis(u, VARIANT)
            if VARIANT.has_exponent:
                # As in a streaming softmax, the sums follow the largest exponent so far.
                exponent = tl.where(center < inner_count, exponent, float("-inf"))
                new_max = tl.maximum(max_exponent, tl.max(exponent, 1))
                decay, max_exponent = tl.exp2(max_exponent - new_max), new_max
                sums, total = sums * decay[:, None], total * decay
                values *= tl.exp2(exponent - new_max[:, None])
            else:
                values = tl.where(center < inner_count, values, 0.0)
            total += tl.sum(values, 1)
        else:
            values, _ = tiles.evaluate_tile(problem, u, row, normalizers, VARIANT)
        if weight is not None:
            if OUTPUTS == 1:
                vector = tiles.load_vector(weight, inner.indices, inner_count)
                sums += tl.sum(values * vector[None, :], 1)[:, None]
            else:
                matrix = tiles.load_outputs(
                    weight, inner.indices[:, None], inner_count, output, output_count
                )
                sums = tl.dot(values, matrix, sums, input_precision="tf32x3")
    is_inside = outer.indices < outer_count
    if FINDS_NORMALIZERS:
        inverse_total = 1 / tl.where(total == 0, 1.0, total)
        sums *= inverse_total[:, None]
        pointers = normalizers + 2 * (tl.program_id(2).to(tl.int64) * outer_count + outer.indices)
        tl.store(pointers, max_exponent, is_inside)
        tl.store(pointers + 1, inverse_total, is_inside)
    if weight is not None:
        plane = tl.program_id(1).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
        offsets = (plane * outer_count + outer.indices[:, None]) * output_count + output
        tl.store(out + offsets, sums, is_inside[:, None] & (output < output_count))


@define_kernel("x", "centers", "width")
def multiply_activations(
    x: tl.tensor,
    centers: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    coefficients: tl.tensor,
    normalizers: tl.tensor,  # (N, 2) or None. Written if FOR_ROWS, and read otherwise
    weight: tl.tensor,  # (M, T) if FOR_ROWS, else (N, T). None writes only `normalizers`
    out: tl.tensor,  # (splits, N, T) if FOR_ROWS, else (splits, M, T)
    row_count: tl.int32,
    center_count: tl.int32,
    feature_count: tl.int32,
    width_stride: tl.int32,
    split_size: tl.int32,
    output_count: tl.int32,
    VARIANT: tl.constexpr,
    FOR_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,  # the block of T
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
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
    start = tl.program_id(0) // tl.cdiv(output_count, OUTPUTS) * OUTER
    if needs_differences(problem, VARIANT):
        for first in range(start, start + OUTER, tiles.DIFFERENCE_BLOCK):
            _sum_tiles(
                problem,
                first,
                normalizers,
                weight,
                out,
                split_size,
                output_count,
                VARIANT,
                FOR_ROWS,
                OUTPUTS,
                tiles.DIFFERENCE_BLOCK,
                INNER,
                True,
            )
    else:
        _sum_tiles(
            problem,
            start,
            normalizers,
            weight,
            out,
            split_size,
            output_count,
            VARIANT,
            FOR_ROWS,
            OUTPUTS,
            OUTER,
            INNER,
            False,
        )
