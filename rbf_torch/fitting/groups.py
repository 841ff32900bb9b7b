"""Finding the rows that depend on each other, and so must not validate each other."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Batch
from rbf_torch.fitting import hashing, kernel_search, scaling
from rbf_torch.fitting.kernel_objective import BLOCK_ROWS
from rbf_torch.fitting.splits import FOLD_COUNT, VALIDATION_ROWS, Grouping, find_first_rows
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.randomness import make_generator, sample_permutation

# The neighbours that are examined for each row. A larger group is a cluster, in which new rows
# will fall too.
NEIGHBOR_COUNT = 32
# The chance that a test of this module finds a group in independent rows.
SIGNIFICANCE = 0.1
# With a smaller fraction of its rows in groups, a random split is hardly biased.
MIN_GROUPED_FRACTION = 0.1
# Nats a row that noise correlated in time has to add to the likelihood.
MIN_SERIAL_GAIN = 0.25


class _Neighbors(NamedTuple):
    """For each of `rows`, the other rows that are nearest to it, nearest first."""

    rows: Tensor  # (n,)
    indices: Tensor  # (n, k)
    distances: Tensor  # (n, k)


def find_groups(
    rows: Batch, is_classification: bool, validation: str, group_ids: Tensor | None = None
) -> Grouping:
    """Return the groups of the raw `rows`, which are on the CPU and in the order of the data.

    `validation` is an option of the estimators, or `"duplicates"` to look for nothing else.
    """
    assert rows.y is not None
    row_count = len(rows.x)
    if group_ids is not None:
        return _check_given_groups(group_ids, validation)
    if validation == "time":
        return Grouping("time", "given", _assign_blocks(torch.zeros_like(rows.y[:, 0]).long()))
    independent = Grouping("random", "none", torch.arange(row_count, device="cpu"))
    if validation == "random":
        return independent
    labels = rows.y[:, 0].long() if is_classification else torch.zeros_like(independent.ids)
    y = labels[:, None] if is_classification else _standardize(rows.y)
    grouping = Grouping("groups", "duplicates", _find_duplicates(rows.x))
    distinct = find_first_rows(grouping.ids)
    if len(distinct) > NEIGHBOR_COUNT:
        z = _standardize(rows.x)[distinct]
        probes = _probe_neighbors(z)
        # A column in which neighbours agree tells more than one that holds only jitter.
        jitter = (z[probes.rows] - z[probes.indices[:, 0]]).square().mean(0).sqrt()
        z = z / jitter.clamp(min=0.2)
        probes = _probe_neighbors(z)
        if (ids := _find_near_duplicates(z, y[distinct], probes)) is not None:
            return Grouping("groups", "near duplicates", ids[grouping.ids])
        if validation == "auto" and _has_serial_correlation(rows, is_classification, probes):
            return Grouping("time", "serial correlation", _assign_blocks(labels))
    is_grouped = grouping.ids.bincount()[grouping.ids] > 1
    is_common = is_grouped.double().mean() >= MIN_GROUPED_FRACTION
    return (
        grouping
        if is_common and not _is_repetition_by_chance(rows, distinct[grouping.ids])
        else independent
    )


def _check_given_groups(group_ids: Tensor, validation: str) -> Grouping:
    if validation != "auto":
        remedy = "Groups decide the split, so drop one of the two"
        raise checks.make_argument_error(
            "validation", "'auto' with groups", repr(validation), remedy
        )
    distinct, ids = group_ids.unique(return_inverse=True)
    if len(distinct) < 2:
        remedy = "A group is validated by the others, so drop groups if there is only one"
        raise checks.make_argument_error("groups", "at least 2 groups", len(distinct), remedy)
    return Grouping("groups", "given", ids)


def _assign_blocks(strata: Tensor) -> Tensor:
    """Return ids that cut the rows of each stratum into `FOLD_COUNT` consecutive blocks."""
    sizes, ranks = strata.bincount(), strata.argsort(stable=True).argsort()
    blocks = (ranks - (sizes.cumsum(0) - sizes)[strata]) * FOLD_COUNT // sizes[strata]
    return blocks.unique(return_inverse=True)[1]


def _standardize(values: Tensor) -> Tensor:
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    sample = values[:: math.ceil(len(values) / VALIDATION_ROWS)]
    like = like.double() if values.dtype == torch.float64 else like
    # The clamp keeps squared distances finite in float32.
    return scaling.fit_standard_scaler(sample, None, like)(values).clamp(-1e9, 1e9).float()


def _find_duplicates(x: Tensor) -> Tensor:
    """Return ids, in order of appearance, that join equal rows."""
    keys = hashing.hash_values(x, 0)
    _, ids, sizes = keys.unique(return_inverse=True, return_counts=True)
    # A second hash separates the rows that merely share the first.
    is_shared = sizes[ids] > 1
    keys[is_shared] += hashing.PRIME * (1 + hashing.hash_values(x[is_shared], 2))
    ids = keys.unique(return_inverse=True)[1]
    return find_first_rows(ids).argsort().argsort()[ids]


def _is_repetition_by_chance(rows: Batch, first: Tensor) -> bool:
    """Return whether rows would equal their `first` occurrences, given independent columns."""
    assert rows.y is not None
    repeats = (first != torch.arange(len(first), device=first.device)).nonzero()[:, 0]
    repeats = repeats[:: math.ceil(len(repeats) / NEIGHBOR_COUNT)]
    others = rows.take(
        sample_permutation(make_generator(0), len(first), first.device)[:VALIDATION_ROWS]
    )
    assert others.y is not None
    matches = torch.stack([(others.x == rows.x[row]).sum(0) for row in repeats])
    log_chance = (matches.clamp(min=1) / len(others.x)).log().sum(1)
    matches = torch.stack([(others.y == rows.y[row]).all(1).sum() for row in repeats])
    has_same_target = (rows.y[repeats] == rows.y[first[repeats]]).all(1)
    log_chance += has_same_target * (matches.clamp(min=1) / len(others.x)).log()
    return bool(len(first) * log_chance.median().exp() > SIGNIFICANCE)


def _find_neighbors(z: Tensor, rows: Tensor, candidates: Tensor) -> _Neighbors:
    count, origin = min(NEIGHBOR_COUNT, len(candidates) - 1), z[rows].median(0).values
    points, parts = z[candidates] - origin, []
    for tile in make_row_slices(len(rows), len(points), z.dtype, z.device, NEIGHBOR_COUNT):
        distances = torch.cdist(z[rows[tile]] - origin, points)
        distances[rows[tile, None] == candidates] = math.inf
        parts.append(distances.topk(count, largest=False))
    distances, indices = (torch.cat(part) for part in zip(*parts))
    # Smaller distances are the rounding error of the expanded square.
    resolution = math.sqrt(16 * torch.finfo(z.dtype).eps * z.shape[1])
    return _Neighbors(rows, candidates[indices], distances.clamp(min=resolution))


def _probe_neighbors(z: Tensor) -> _Neighbors:
    probes = sample_permutation(make_generator(0), len(z), z.device)[:BLOCK_ROWS]
    return _find_neighbors(z, probes, torch.arange(len(z), device=z.device))


def _count_linked_neighbors(neighbors: _Neighbors, dimension: float, max_radius: float) -> Tensor:
    """Return how many of each row's neighbours lie before its widest significant gap, `(n,)`.

    Among independent rows, k · dimension · log(dₖ₊₁ / dₖ) is exponential with mean 1.
    """
    gaps = neighbors.distances.log().diff()
    counts = torch.arange(1, gaps.shape[1] + 1, device=gaps.device)
    is_significant = counts * dimension * gaps > math.log(gaps.shape[1] / SIGNIFICANCE)
    widest, indices = (gaps * (is_significant & (neighbors.distances[:, :-1] <= max_radius))).max(1)
    return counts[indices] * (widest > 0)


def _find_near_duplicates(z: Tensor, y: Tensor, probes: _Neighbors) -> Tensor | None:
    """Return ids that join rows across no gap, if such groups are common and share targets.

    `y` is standardised values, or one column of integer labels.
    """
    # The intrinsic dimension, from the volume that doubles the number of neighbours.
    growth = probes.distances[:, -1] / probes.distances[:, NEIGHBOR_COUNT // 2 - 1]
    dimension = min(math.log(2) / max(float(growth.log().median()), 1e-9), z.shape[1])
    counts = _count_linked_neighbors(probes, dimension, math.inf)
    rows, indices, distances, counts = (part[counts > 0] for part in (*probes, counts))
    if len(rows) < (SIGNIFICANCE + MIN_GROUPED_FRACTION) * len(probes.rows):
        return None
    # The last row before each gap, and the first after it.
    ranks = torch.stack([counts - 1, counts], 1)
    differences = y[indices.gather(1, ranks)] - y[rows, None]
    inside, outside = (differences**2 if y.is_floating_point() else differences != 0).sum((0, 2))
    if 3 * inside >= outside:
        return None
    max_radius = 3 * float(distances.gather(1, ranks)[:, 0].median())
    labels = torch.zeros_like(y[:, 0], dtype=torch.long) if y.is_floating_point() else y[:, 0]
    links = _link_rows(z, dimension, max_radius)
    ids = _label_components(links[:, labels[links[0]] == labels[links[1]]], len(z))
    # Links that chain through much of the data follow a lattice, and a class that is only a few
    # groups is made of clusters.
    group_counts = labels[find_first_rows(ids)].bincount()
    is_plausible = ids.bincount().max() * FOLD_COUNT <= len(z)
    return (
        ids if is_plausible and 2 * group_counts[group_counts > 0].median() >= FOLD_COUNT else None
    )


def _link_rows(z: Tensor, dimension: float, max_radius: float) -> Tensor:
    """Return the pairs of rows, `(2, E)`, that each lie before the other's gap."""
    # Neighbours are searched within cells, so the cost is linear. A second set of cells joins the
    # groups that the first one cuts.
    cell_count, generator, links = len(z) // 2048 + 1, make_generator(0), []
    for _ in range(min(cell_count, 2)):
        pivots = z[sample_permutation(generator, len(z), z.device)[:cell_count]]
        cells = nearest(z[None], pivots[None])[0, 0]
        for members in cells.argsort(stable=True).split(cells.bincount().tolist()):
            if len(members) > 2:
                neighbors = _find_neighbors(z, members, members)
                counts = _count_linked_neighbors(neighbors, dimension, max_radius)
                rows, ranks = (
                    (torch.arange(NEIGHBOR_COUNT, device=z.device) < counts[:, None]).nonzero().T
                )
                links.append(torch.stack([members[rows], neighbors.indices[rows, ranks]]))
    first, second = pairs = torch.cat(links, 1)
    return pairs[:, torch.isin(first * len(z) + second, second * len(z) + first)]


def _label_components(edges: Tensor, node_count: int) -> Tensor:
    """Return the connected component of each node, `(node_count,)`, for `edges`, `(2, E)`."""
    roots = torch.arange(node_count, device=edges.device)
    while True:
        ends = roots[edges]
        merged = roots.scatter_reduce(0, ends.amax(0), ends.amin(0), "amin")
        if torch.equal(merged[merged], roots):
            return roots.unique(return_inverse=True)[1]
        roots = merged[merged]


def _has_serial_correlation(rows: Batch, is_classification: bool, probes: _Neighbors) -> bool:
    """Return whether rows follow a trajectory along which the noise is correlated."""
    lags = (probes.indices - probes.rows[:, None]).abs()
    is_trajectory = (lags[:, :2].amin(1) == 1).double().mean() > 0.5
    # If the trajectory never returns, as with sorted rows, time is just another function of x.
    returns = (lags[:, : NEIGHBOR_COUNT // 2].amax(1) > NEIGHBOR_COUNT).double().mean() > 0.5
    if not (is_trajectory and returns):
        return False
    window = rows.take(slice(-BLOCK_ROWS // 2, None))
    assert window.y is not None
    y = window.y
    if is_classification:
        y = (y == y.unique()).double()
    return kernel_search.measure_serial_gain(window._replace(y=_standardize(y))) > MIN_SERIAL_GAIN
