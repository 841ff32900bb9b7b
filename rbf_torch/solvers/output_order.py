"""Random combinations of outputs that do not depend on the order of the outputs."""

import torch
from torch import Tensor

from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.randomness import make_generator, sample_uniform


def compute_output_ranks(y: Tensor) -> Tensor:
    """Return a rank, `(T,)`, for each column of `y`, `(N, T)`, that depends only on the values."""
    values = cast_to_float64(y)
    keys = (sample_uniform(make_generator(0), len(y), like=values) - 0.5) @ values
    return keys.argsort(stable=True).argsort().to(y.device)


def make_output_sketch(y: Tensor, column_count: int) -> Tensor:
    """Return a count sketch `S`, `(T, column_count)`, of the columns of `y`, `(N, T)`.

    `‖r @ S‖²` is an unbiased estimate of `‖r‖²`, and exact if T is at most `column_count`.
    """
    ranks, output_count = compute_output_ranks(y), y.shape[1]
    signs = torch.where(sample_uniform(make_generator(0), output_count, like=y) < 0.5, -1, 1)
    sketch = y.new_zeros(output_count, min(column_count, output_count))
    return sketch.scatter_(1, ranks[:, None] % column_count, signs[ranks, None].to(y.dtype))
