"""The lower triangle of a float32 Gram matrix, from three float16 products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rbf_torch.ops.kernels.float16 import compute_scale, multiply_parts, split_parts
from rbf_torch.ops.kernels.launcher import BlockConfig, count_blocks, define_kernel, split_range

SPLIT_CONFIG = BlockConfig(1, 2048, 8, 1)
GRAM_CONFIG = BlockConfig(128, 32, 8, 3)
# Vectors are padded with zeros to a multiple of every block of their entries.
LENGTH_ALIGNMENT = tl.constexpr(128)
# A program that writes a partial sum iterates over at least this many blocks.
MIN_SUMMED_BLOCKS = 32


@define_kernel("vectors")
def split_vectors(
    vectors: tl.tensor,  # (K, n)
    parts: tl.tensor,  # (K, 2, n padded)
    scales: tl.tensor,  # (K,)
    length: tl.int32,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    padded_length = tl.cdiv(length, LENGTH_ALIGNMENT) * LENGTH_ALIGNMENT
    vectors += index * length
    parts += index * 2 * padded_length
    magnitudes = tl.zeros((INNER,), tl.float32)
    for start in range(0, length, INNER):
        entry = start + tl.arange(0, INNER)
        magnitudes = tl.maximum(magnitudes, tl.abs(tl.load(vectors + entry, entry < length, 0.0)))
    scale, inverse_scale = compute_scale(tl.max(magnitudes, 0))
    tl.store(scales + index, scale)
    for start in range(0, padded_length, INNER):
        entry = start + tl.arange(0, INNER)
        high, low = split_parts(tl.load(vectors + entry, entry < length, 0.0) * inverse_scale)
        tl.store(parts + entry, high, entry < padded_length)
        tl.store(parts + padded_length + entry, low, entry < padded_length)


@define_kernel("total")
def accumulate_gram(
    parts: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,  # (splits, K, K) float64
    vector_count: tl.int32,
    column_count: tl.int32,
    length: tl.int32,
    split_size: tl.int32,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    if tl.program_id(0) > tl.program_id(1):
        return
    row, column = (
        tl.program_id(1) * OUTER + tl.arange(0, OUTER),
        tl.program_id(0) * OUTER + tl.arange(0, OUTER),
    )
    padded_length = tl.cdiv(length, LENGTH_ALIGNMENT) * LENGTH_ALIGNMENT
    left, right = (
        _locate_parts(parts, row, vector_count, padded_length),
        _locate_parts(parts, column, vector_count, padded_length),
    )
    sums = tl.zeros((OUTER, OUTER), tl.float32)
    start = tl.program_id(2) * split_size
    for block in range(start // INNER, tl.cdiv(tl.minimum(start + split_size, length), INNER)):
        entry = (block * INNER + tl.arange(0, INNER))[None, :]
        a_high, a_low = tl.load(left + entry), tl.load(left + padded_length + entry)
        b_high, b_low = tl.load(right + entry), tl.load(right + padded_length + entry)
        # Tensor cores round towards zero, so only float32 additions carry the running sum.
        sums += multiply_parts(a_high, a_low, b_high.T, b_low.T, tl.zeros_like(sums))
    row_scale = tl.load(scales + row, row < vector_count, 0.0).to(tl.float64)
    column_scale = tl.load(scales + column, column < vector_count, 0.0).to(tl.float64)
    total += (tl.program_id(2).to(tl.int64) * vector_count + row[:, None]) * vector_count + column[
        None, :
    ]
    mask = (row < vector_count)[:, None] & (column < column_count)[None, :]
    tl.store(
        total,
        tl.load(total, mask) + sums.to(tl.float64) * row_scale[:, None] * column_scale[None, :],
        mask,
    )


@triton.jit
def _locate_parts(
    parts: tl.tensor, index: tl.tensor, count: tl.tensor, padded_length: tl.tensor
) -> tl.tensor:
    return parts + tl.minimum(index, count - 1).to(tl.int64)[:, None] * (2 * padded_length)


def add_lower_gram(total: Tensor, vectors: Tensor, column_count: int) -> None:
    """The twin of `matmul.add_lower_gram`, for float32 `vectors` and a contiguous `total`."""
    (vector_count, length), config = vectors.shape, GRAM_CONFIG
    padded_length = count_blocks(length, LENGTH_ALIGNMENT.value) * LENGTH_ALIGNMENT.value
    parts = vectors.new_empty(vector_count, 2, padded_length, dtype=torch.float16)
    scales = vectors.new_empty(vector_count)
    split_vectors.launch(
        (vector_count, 1, 1), SPLIT_CONFIG, (vectors.contiguous(), parts, scales), (length,)
    )
    grid = count_blocks(column_count, config.outer), count_blocks(vector_count, config.outer)
    split_count, split_size = split_range(
        length, config.inner, grid[0] * grid[1], MIN_SUMMED_BLOCKS
    )
    splits = total if split_count == 1 else total.new_zeros(split_count, *total.shape)
    sizes = vector_count, column_count, length, split_size
    accumulate_gram.launch((*grid, split_count), config, (parts, scales, splits), sizes)
    if split_count > 1:
        total += splits.sum(0)
