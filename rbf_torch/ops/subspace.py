"""The directions in which rows vary most."""

import torch
from torch import Tensor

from rbf_torch.randomness import make_generator, sample_uniform

# Spare directions make a few rounds of subspace iteration enough.
SPARE_DIRECTIONS = 12
ROUNDS = 3


def principal_axes(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to `count` unit directions, `(D, count)`, and the rows' mean square along each, falling.

    The rows are taken as they are, not centred. Signs are fixed, so the result repeats.
    """
    depth = x.shape[1]
    basis = (
        sample_uniform(make_generator(0), depth, min(count + SPARE_DIRECTIONS, depth), like=x) - 0.5
    )
    for _ in range(ROUNDS if basis.shape[1] < depth else 0):
        basis = x.T @ (x @ torch.linalg.qr(basis).Q)
    basis = torch.linalg.qr(basis).Q
    projected = x @ basis
    variances, turns = torch.linalg.eigh(projected.T @ projected / len(x))
    axes = (basis @ turns).flip(1)[:, :count]
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return axes * signs, variances.flip(0)[:count].clamp(min=0)
