"""Grouping weighted points by density: a spanning tree as in HDBSCAN, cut by persistence.

Campello, Moulavi and Sander, "Density-based clustering based on hierarchical density estimates",
2013. Chazal and others, "Persistence-based clustering in Riemannian manifolds", 2013.
"""

import math

import torch
from torch import Tensor

from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.ops.tiling import make_row_slices

# A point's radius covers this fraction of the rows, and at least this many. With less, chance gaps
# between units split a cluster; with more, small clusters vanish.
RADIUS_FRACTION, MIN_RADIUS_ROWS = 0.02, 10
# A cut has to be about 1.4 times as long as the links on either side. Uniform data stays below.
MIN_PERSISTENCE = 0.35
# A cut that is four times as long is always made, however much longer others are.
MAX_PERSISTENCE = 1.4


def segment_points(
    points: Tensor, mass: Tensor, metric: str, segment_count: int | None, spread: float
) -> Tensor:
    """Return labels `(U,)`, heaviest segment first, for float64 `points` `(U, D)` on the CPU.

    `mass`, `(U,)`, is the positive number of rows at each, and `spread` is their typical distance
    from it. `segment_count=None` selects the count.
    """
    points, order = unit_rows(points) if metric == "cosine" else points, 1 + (metric != "manhattan")
    radius_mass = max(RADIUS_FRACTION * float(mass.sum()), MIN_RADIUS_ROWS)
    edges = _build_spanning_tree(points, _measure_radii(points, mass, radius_mass, order), order)
    persistences = _measure_persistences(edges, mass.tolist(), radius_mass / 2, spread)
    # Of equal persistences, the longer edge is cut first.
    ranking = sorted(range(len(edges)), key=lambda index: (-persistences[index], -index))
    if segment_count is None:
        values = mass.new_tensor([math.inf, *(persistences[index] for index in ranking), 0])
        gaps = -values.clamp(MIN_PERSISTENCE, MAX_PERSISTENCE).diff()[1:]
        segment_count = int(gaps.argmax()) + 2 if gaps.any() else 1
    parents = list(range(len(points)))
    for _, first, second in (edges[index] for index in ranking[segment_count - 1 :]):
        parents[_find_root(parents, first)] = _find_root(parents, second)
    roots = torch.tensor([_find_root(parents, index) for index in range(len(points))], device="cpu")
    return roots.bincount(mass).argsort(descending=True, stable=True).argsort()[roots]


def _compute_distances(rows: Tensor, points: Tensor, order: int) -> Tensor:
    return torch.cdist(rows, points, order, "donot_use_mm_for_euclid_dist")


def _measure_radii(points: Tensor, mass: Tensor, radius_mass: float, order: int) -> Tensor:
    """Return each point's root-mean-square distance to the nearest `radius_mass` rows."""
    count, radii = min(math.ceil(4 * RADIUS_FRACTION * len(points)) + 32, len(points)), []
    for tile in make_row_slices(len(points), len(points), points.dtype, points.device):
        distances, indices = _compute_distances(points[tile], points, order).topk(
            count, largest=False
        )
        weights = (
            (radius_mass - mass[indices].cumsum(1) + mass[indices])
            .clamp(min=0)
            .minimum(mass[indices])
        )
        radii.append(((weights * distances.square()).sum(1) / weights.sum(1)).sqrt())
    return torch.cat(radii)


def _build_spanning_tree(points: Tensor, radii: Tensor, order: int) -> list[tuple[float, int, int]]:
    """Return the length and the ends of each edge, shortest first, by Prim's algorithm.

    An edge's length is the radius at which balls around its ends are dense enough and touch.
    """
    edges, current = [], 0
    lengths, sources = torch.full_like(radii, math.inf), torch.zeros_like(radii, dtype=torch.long)
    floors = radii.clone()
    for _ in range(len(points) - 1):
        floors[current] = lengths[current] = math.inf
        distances = _compute_distances(points[current, None], points, order)[0]
        # The last term decides between the edges of a sparse point, which all have its radius.
        candidates = (distances / 2).maximum(floors).maximum(radii[current]) + 1e-9 * distances
        sources.masked_fill_(candidates < lengths, current)
        lengths = lengths.minimum(candidates)
        current = int(lengths.argmin())
        edges.append((float(lengths[current]), int(sources[current]), current))
    return sorted(edges)


def _measure_persistences(
    edges: list[tuple[float, int, int]], mass: list[float], min_mass: float, spread: float
) -> list[float]:
    """Return, for each edge, how much longer it is than the mean link of the two parts it joins.

    That is in logarithms, for the part where it is less, and 0 if a part is under `min_mass`.
    """
    parents, persistences = list(range(len(mass))), []
    log_sums: dict[int, float] = {}
    for length, *ends in edges:
        log_length = math.log(max(length, 1e-300))
        first, second = roots = [_find_root(parents, end) for end in ends]
        # A point that is a cluster by itself has no links, so its rows' spread stands for them.
        own_links = [
            math.log(max(min(length, 4 * spread), 1e-300)) if mass[root] >= min_mass else log_length
            for root in roots
        ]
        sums = [log_sums.get(root, mass[root] * link) for root, link in zip(roots, own_links)]
        excesses = [
            (log_length - total / mass[root]) * (mass[root] >= min_mass)
            for root, total in zip(roots, sums)
        ]
        persistences.append(min(excesses))
        parents[first], mass[second], log_sums[second] = (
            second,
            mass[first] + mass[second],
            sum(sums),
        )
    return persistences


def _find_root(parents: list[int], index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index
