"""Splitting groups of rows into validation folds and a held-out set."""

from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch.batches import Batch

# Rows in time order are cut into this many blocks, and no group outweighs such a block.
FOLD_COUNT = 10
# Rows that give a standard error of half a point to the coverage of a 90% interval.
VALIDATION_ROWS = 4000
# The rows that gradient steps leave out until the network has been validated.
HOLDOUT_FRACTION = 0.15


class Grouping(NamedTuple):
    """Rows with equal `ids` depend on each other."""

    validation: str  # "random", "groups" or "time"
    dependence: str  # "none", "given", "duplicates", "near duplicates" or "serial correlation"
    ids: Tensor  # (N,), from 0 without gaps; for "time", in the order of time

    @property
    def has_duplicates(self) -> bool:
        """Whether the rows of a group lie at about the same point."""
        return self.dependence.endswith("duplicates")

    def find_distinct_rows(self) -> Tensor:
        """Return the ascending indices of all rows, but of only one in a group of duplicates."""
        if self.has_duplicates:
            return find_first_rows(self.ids).sort().values
        return torch.arange(len(self.ids), device=self.ids.device)


class Split(NamedTuple):
    """Indices of shuffled rows."""

    grouping: Grouping
    order: Tensor  # the rows group by group, with large groups thinned; held-out groups first
    multiplicity: Tensor | None  # for each of `order`, the rows that it stands for
    validation_count: int  # the first of `order` are validated, each without its fold
    held_out_count: int  # and the first of those validate the gradient steps
    folds: Tensor | None  # (folds, size): positions in `order`, padded with −1. None: single rows
    is_held_out: Tensor  # (N,), thinned rows included

    def select_solved_rows(self, rows: Batch) -> Batch:
        """Return `rows` in `order`, with weights that make up for the thinning."""
        rows = rows.take(self.order)
        if self.multiplicity is None:
            return rows
        return rows._replace(weight=self.multiplicity * (1 if rows.weight is None else rows.weight))

    def select_validation_rows(self, rows: Batch) -> Batch:
        return rows.take(self.order[: self.validation_count])


def find_first_rows(ids: Tensor) -> Tensor:
    """Return the index at which each of `ids`, integers from 0 without gaps, first occurs."""
    indices = torch.arange(len(ids), device=ids.device)
    return indices[: int(ids.max()) + 1].scatter_reduce(0, ids, indices, "amin", include_self=False)


def split_rows(grouping: Grouping, is_held_out: Tensor | None = None) -> Split:
    """Split shuffled rows. A resumed fit passes the `is_held_out` that it began with."""
    ids, sizes = grouping.ids, grouping.ids.bincount()
    # The latest block is held out, or else the first groups of the shuffle.
    priorities = -ids if grouping.validation == "time" else find_first_rows(ids)[ids]
    if is_held_out is not None:
        priorities = priorities - 2 * len(ids) * ids.bincount(is_held_out.double()).bool()[ids]
    order = priorities.argsort(stable=True)
    starts = _find_run_starts(ids[order])
    if is_held_out is None:
        is_held_out = (starts < min(HOLDOUT_FRACTION * len(ids), VALIDATION_ROWS))[order.argsort()]
    max_size = VALIDATION_ROWS // min(FOLD_COUNT, len(sizes))
    order = order[torch.arange(len(ids), device=ids.device) - starts < max_size]
    multiplicity = (sizes[ids[order]] / max_size).clamp(min=1) if len(order) < len(ids) else None
    starts = _find_run_starts(ids[order])
    starts = starts[starts < VALIDATION_ROWS]
    held_out_count = int(is_held_out[order[: len(starts)]].sum())
    folds = None if len(sizes) == len(ids) else _pack_folds(starts)
    return Split(grouping, order, multiplicity, len(starts), held_out_count, folds, is_held_out)


def _find_run_starts(values: Tensor) -> Tensor:
    """Return, for each element, the index at which its run of equal `values` starts."""
    _, runs, sizes = values.unique_consecutive(return_inverse=True, return_counts=True)
    return (sizes.cumsum(0) - sizes)[runs]


def _pack_folds(starts: Tensor) -> Tensor:
    """Return folds of consecutive groups, each about as large as the largest group."""
    fold_ids = starts // starts.bincount().max()
    sizes = fold_ids.unique_consecutive(return_counts=True)[1]
    offsets = torch.arange(int(sizes.max()), device=starts.device)
    return torch.where(offsets < sizes[:, None], (sizes.cumsum(0) - sizes)[:, None] + offsets, -1)
