"""A loader for tensors in memory, without a DataLoader's cost for each row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from rbf_torch.randomness import make_generator

# Rows in a batch that no gradient step waits for.
READING_ROWS = 2**13


class TensorBatches:
    """One rank's batches of `tensors`, `(N, *)` each, cut out whole rather than row by row.

    With a `seed` they are for training: shuffled, and each batch shared among the ranks, so that
    more ranks take the same steps. Without, each rank has a run of rows in order, none repeated.
    """

    batch_sampler = None  # Lightning reads it from whatever has a `sampler`.

    def __init__(
        self,
        tensors: tuple[Tensor, ...],
        batch_size: int = READING_ROWS,
        seed: int | None = None,
        rank: int = 0,
        n_ranks: int = 1,
    ) -> None:
        self.tensors, self.batch_size, self.seed = tensors, batch_size, seed
        self.rank, self.n_ranks, self.epoch = rank, n_ranks, 0

    @property
    def sampler(self) -> "TensorBatches":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def own_rows(self) -> tuple[Tensor, ...]:
        return tuple(tensor.tensor_split(self.n_ranks)[self.rank] for tensor in self.tensors)

    def __len__(self) -> int:
        # A rank without rows still gets a batch, or it would skip the metrics' reduction.
        if self.seed is None:
            return max(math.ceil(len(self.own_rows()[0]) / self.batch_size), 1)
        return max(round(len(self.tensors[0]) / self.batch_size), 1)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        if self.seed is None:
            yield from zip(*(tensor.split(self.batch_size) for tensor in self.own_rows()))
            return
        generator = make_generator(self.seed + self.epoch)
        order = torch.randperm(len(self.tensors[0]), generator=generator)
        for rows in order.tensor_split(len(self)):
            own = rows[self.rank % len(rows) :: self.n_ranks]
            yield tuple(tensor.index_select(0, own) for tensor in self.tensors)
