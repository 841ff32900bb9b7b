"""Online training: the walk over rows or mini-batches that K-means and the SOM share."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from rbf_torch import distributed
from rbf_torch.cluster.partition import MIN_MASS, Partition
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.distributed import Group
from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.ops.precision import cast_like, cast_to_float64

# Rows that the one-row rule converts to float64 at a time.
ROWS_AT_A_TIME = 1024

# Maps a row count and a device to a permutation of the rows. None keeps their order.
Order = Callable[[int, torch.device], Tensor] | None


class Rule(Protocol):
    """How centres move towards rows."""

    metric: str
    masked: bool

    def row(self, centers: Tensor, differences: Tensor, winner: int, weight: float) -> None:
        """Moves `centers`, `(k, D)`, in place. `differences` is the row less each centre."""

    def batch(self, partition: Partition, centers: Tensor) -> Tensor:
        """The centres, `(B, k, D)`, after one step on all the partition's rows."""


class MeanRule:
    """The winner alone moves, at the rate `lr` or at 1 / count.

    With a `group`, each batch is joined with the other ranks' without the host waiting for them.
    """

    masked = False

    def __init__(self, mass: Tensor, lr: float | None, metric: str, group: Group = None) -> None:
        self.mass, self.lr, self.metric, self.group = mass, lr, metric, group

    def row(self, centers: Tensor, differences: Tensor, winner: int, weight: float) -> None:
        mass = self.mass[0, winner].add_(weight)
        rate = weight / float(mass) if self.lr is None else min(self.lr * weight, 1.0)
        center = centers[winner].add_(differences[winner], alpha=rate)
        if self.metric == "cosine":
            center.copy_(unit_rows(center))

    def batch(self, partition: Partition, centers: Tensor) -> Tensor:
        totals = partition.assign(cast_like(centers, partition.rows.origin))
        sums = torch.addcmul(totals.sums, totals.mass, partition.origin)
        sums, mass = distributed.sum_tensors(self.group, sums, totals.mass)
        self.mass += mass[..., 0]
        rate = mass / self.mass[..., None] if self.lr is None else (mass * self.lr).clamp(max=1)
        moved = torch.where(mass > MIN_MASS, torch.lerp(centers, sums / mass, rate), centers)
        return unit_rows(moved) if self.metric == "cosine" else moved


def epoch(rows: Rows, centers: Tensor, rule: Rule, size: int, order: Order) -> Tensor:
    """Float64 `centers`, `(1, k, D)`, after one pass in steps of `size` rows from each rank."""
    if size == 1 and rows.group is None:
        centers = centers.clone()
        for points in _mini_batches(rows, ROWS_AT_A_TIME, order):
            _one_by_one(points, centers[0], rule)
        return centers
    # The order of the rows does not affect a single step on all of them.
    is_single_step = rows.is_whole and rows.sample.x.shape[1] <= size
    steps = iter(rows) if is_single_step else _mini_batches(rows, size, order)
    for points, row_count in _synchronize_steps(rows, steps):
        part = rows.part(points, row_count)
        centers = rule.batch(Partition(part, rule.metric, rule.masked), centers)
    return centers


def _synchronize_steps(rows: Rows, steps: Iterator[Points]) -> Iterator[tuple[Points, int]]:
    """Yield this rank's rows for each step, and the step's row count over all ranks."""
    if rows.group is None:
        yield from ((points, points.x.shape[1]) for points in steps)
        return
    empty = Points(rows.sample.x[:, :0], None)
    while True:
        # Ranks step together, so one that has run out goes on with empty batches.
        points, row_count = empty, cast_to_float64(rows.origin.new_zeros(1))
        with distributed.all_reduce_sum(rows.group, row_count):
            points = next(steps, empty)
            row_count += points.x.shape[1]
        if not (total_row_count := int(row_count)):
            return
        yield points, total_row_count


def _mini_batches(rows: Rows, size: int, order: Order) -> Iterator[Points]:
    for points in rows:
        count = points.x.shape[1]
        index = (
            torch.arange(count, device=rows.device) if order is None else order(count, rows.device)
        )
        yield from (points.rows(part[None]) for part in index.split(size))


def _one_by_one(points: Points, centers: Tensor, rule: Rule) -> None:
    x = cast_to_float64(points.x[0])
    weight = points.weighted(x.new_ones(1, len(x)))[0]
    if rule.masked:
        weight = weight * ~x.isnan().all(1)
    cost = _cost(rule.metric, rule.masked)
    differences = torch.empty_like(centers)
    with torch.inference_mode():
        for row, own_weight in zip(x, weight.tolist()):
            if own_weight > 0:
                torch.sub(row, centers, out=differences)
                if rule.masked:
                    differences.nan_to_num_(0.0)
                rule.row(
                    centers, differences, int(cost(row, centers, differences).argmin()), own_weight
                )


def _cost(metric: str, masked: bool) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function of a row, the centres and their differences that is lowest for the winner."""
    if metric != "cosine":
        order = 2 if metric == "euclidean" else 1
        return lambda row, centers, differences: torch.linalg.vector_norm(differences, order, 1)

    def misalignment(row: Tensor, centers: Tensor, differences: Tensor) -> Tensor:
        if masked:
            row, centers = row.nan_to_num(0.0), centers * ~row.isnan()
        return -(centers @ row) / torch.linalg.vector_norm(centers, dim=1).clamp_(min=1e-300)

    return misalignment
