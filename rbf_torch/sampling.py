"""A uniform sample of bounded size, from one pass over any source on any number of ranks."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, concatenate_batches
from rbf_torch.distributed import Group
from rbf_torch.randomness import draw_seed, make_generator

CPU = torch.device("cpu")


class Sample(NamedTuple):
    rows: Batch  # on the CPU, in the order of the data; none has weight 0
    n_rows: int  # rows in all the data, not counting those of weight 0


def sample_rows(
    batches: Iterable[Batch],
    size: int,
    generator: Generator,
    group: Group = None,
    max_cells: int = 2**62,
) -> Sample:
    """At most `size` rows and `max_cells` cells, without replacement, the same on every rank."""
    own = make_generator(draw_seed(generator) + distributed.get_rank(group))
    shares = distributed.gather_results(
        group, lambda: _sample_reservoir(batches, size, max_cells, own)
    )
    kept = [part for parts, _, _ in shares for part in parts]
    checks.check_nonempty(len(kept), weighted=any(n_seen for _, _, n_seen in shares))
    size = _limit_sample_size(size, max_cells, kept[0][1])
    return Sample(_select_lowest_keys(kept, size)[1], sum(n_counted for _, n_counted, _ in shares))


def _sample_reservoir(
    batches: Iterable[Batch], size: int, max_cells: int, generator: Generator
) -> tuple[list[tuple[Tensor, Batch]], int, int]:
    """The rows with the lowest random keys, the number that have weight, and the number seen."""
    kept: list[tuple[Tensor, Batch]] = []
    n_counted, n_seen, key_threshold = 0, 0, 1.0
    for batch in batches:
        size = _limit_sample_size(size, max_cells, batch)
        weighted_count = batch.count_weighted_rows()
        n_counted, n_seen = n_counted + weighted_count, n_seen + len(batch.x)
        # Rows of weight 0 draw no key, so that they do not change which other rows are sampled.
        keys = torch.rand(weighted_count, generator=generator, dtype=torch.float64, device=CPU)
        if batch.weight is not None and weighted_count < len(batch.x):
            keys = keys.new_ones(len(batch.x)).masked_scatter_(batch.weight.cpu() != 0, keys)
        if len(keys) > size:
            key_threshold = min(key_threshold, float(keys.kthvalue(size + 1).values))
        if len(chosen := (keys < key_threshold).nonzero()[:, 0]):
            kept.append((keys[chosen], batch.take(chosen.to(batch.x.device)).to(CPU)))
        if sum(len(part) for part, _ in kept) > 2 * size:
            kept = [_select_lowest_keys(kept, size)]
            key_threshold = float(kept[0][0].max())
    return ([_select_lowest_keys(kept, size)] if kept else []), n_counted, n_seen


def _limit_sample_size(size: int, max_cells: int, batch: Batch) -> int:
    return min(size, max(max_cells // batch.x.shape[1], 1))


def _select_lowest_keys(parts: list[tuple[Tensor, Batch]], size: int) -> tuple[Tensor, Batch]:
    keys, rows = (
        torch.cat([keys for keys, _ in parts]),
        concatenate_batches([rows for _, rows in parts]),
    )
    if len(keys) <= size:
        return keys, rows
    chosen = keys.topk(size, largest=False, sorted=False).indices.sort().values
    return keys[chosen], rows.take(chosen)
