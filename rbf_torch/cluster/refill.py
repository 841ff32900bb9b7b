"""Moving empty clusters onto the rows that are served worst."""

from itertools import chain

import torch
from torch import Tensor

from rbf_torch import distributed
from rbf_torch.cluster.partition import Partition, Totals
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.neighbors.search import squared_distances
from rbf_torch.ops.precision import cast_to_float64


def refilled(partition: Partition, centers: Tensor, totals: Totals) -> Totals:
    """Gives each empty cluster one of the rows that are farthest from their own centres."""
    sums, mass = totals.sums.clone(), totals.mass.clone()
    empty = mass[..., 0] == 0
    most = int(empty.sum(1).max())
    shares = distributed.gather_results(
        partition.rows.group, lambda: _farthest(partition, centers, most)
    )
    distances, x, weight, labels = (p.to(sums.device) for p in _top(list(chain(*shares)), most))
    # A row that lies on its centre to within rounding has nothing to gain.
    size = x.square().sum(2) + partition.origin.square().sum(2) * 2.0**-40
    worthwhile = distances > torch.finfo(centers.dtype).eps ** 2 * size
    for problem in empty.any(1).nonzero()[:, 0].tolist():
        rows = worthwhile[problem].nonzero()[:, 0]
        targets = empty[problem].nonzero()[: len(rows), 0]
        rows = rows[: len(targets)]
        share = weight[problem, rows, None]
        moved = (x[problem, rows] - partition.origin[problem]) * share
        for total, part in ((sums[problem], moved), (mass[problem], share)):
            total.index_add_(0, labels[problem, rows], part, alpha=-1)
            total[targets] = part
    # A donor that gave its only row keeps no crumbs of its weight.
    return Totals(sums, torch.where(mass > 1e-12 * totals.mass, mass, 0.0), totals.inertia)


def _farthest(partition: Partition, centers: Tensor, count: int) -> list[tuple[Tensor, ...]]:
    """Squared distance, values, weight and label of this rank's farthest rows, on the CPU."""
    found: list[tuple[Tensor, ...]] = []
    for points in partition.rows:
        labels = partition.labels
        labels = nearest(points.x, centers)[0] if labels is None else labels
        distances = squared_distances(points.x, centers, labels)
        if points.weight is not None:
            distances *= cast_to_float64(points.weight) > 0
        distances, index = distances.topk(min(count, distances.shape[1]))
        far = points.rows(index.to(labels.device))
        weight = far.weighted(torch.ones_like(distances))
        parts = (
            distances,
            cast_to_float64(far.x),
            weight,
            labels.gather(1, index.to(labels.device)),
        )
        found = [_top([*found, tuple(part.cpu() for part in parts)], count)]
    return found


def _top(candidates: list[tuple[Tensor, ...]], count: int) -> tuple[Tensor, ...]:
    parts = [torch.cat(column, 1) for column in zip(*candidates)]
    order = parts[0].argsort(dim=1, descending=True, stable=True)[:, :count]
    problem = torch.arange(len(order), device="cpu")[:, None]
    return tuple(part[problem, order] for part in parts)
