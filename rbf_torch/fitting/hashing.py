"""Recognising a row by its values, in any batch of any loader on any rank."""

import torch
from torch import Tensor

from rbf_torch.batches import Batch
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.randomness import make_generator

# A prime below 2³¹, so that products of two residues fit in int64.
PRIME = 2**31 - 1


def compute_row_keys(rows: Batch) -> Tensor:
    """Return a hash of each row's x and y, `(N,)`. Checkpoints store it, so it must not change."""
    assert rows.y is not None
    return (hash_values(rows.x, 0) + hash_values(rows.y, 1)) % PRIME


def hash_values(values: Tensor, seed: int) -> Tensor:
    """Return an integer below `PRIME` for each row of `values`, `(N, D)`."""
    generator = make_generator(seed)
    factors = torch.randint(1, PRIME, values.shape[1:], generator=generator, device="cpu")
    sums = values.new_empty(len(values), dtype=torch.long)
    for tile in make_row_slices(len(values), values.shape[1], torch.long, values.device):
        bits = cast_to_float64(values[tile]).contiguous().view(torch.long)
        # Each seed has its own modulus, or values with one remainder would match under all seeds.
        mixed = (bits % (PRIME - 18 - 2 * seed) + 1) * factors.to(bits.device) % PRIME
        sums[tile] = (mixed * mixed % PRIME).sum(1) % PRIME
    return sums


def has_key(rows: Batch, sorted_keys: Tensor) -> Tensor:
    """Return a mask, `(N,)`, of the raw `rows` whose key is among `sorted_keys`."""
    if not len(sorted_keys):
        return torch.zeros_like(rows.x[:, 0], dtype=torch.bool)
    keys, sorted_keys = compute_row_keys(rows), sorted_keys.to(rows.x.device)
    return sorted_keys[torch.searchsorted(sorted_keys[:-1], keys)] == keys
