"""Starting centres, and the weighted samples that stand in for large data."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.ops import dispatch
from rbf_torch.ops.neighbors.cluster_sums import cluster_mass, take
from rbf_torch.ops.neighbors.search import FEW_ROWS, TRUSTED_ERROR
from rbf_torch.ops.neighbors.selection import make_search, make_test_rows
from rbf_torch.ops.precision import cast_like, cast_to_float64, full_precision, get_float64_device
from rbf_torch.randomness import make_generator, sample_indices, sample_uniform

# k-means++ runs on this many rows a centre; more changed the final inertia by under 0.3%.
ROWS_PER_CENTER = 16
MIN_ROWS = 256
# Random rows whose distances decide which rows that sample must not miss.
MAX_SCOUTS = 64
# A rough round chooses one seed for this many that are chosen, and that are still to come. Some
# land in the same gap; after relocation, the inertia was 0.1% higher on five sets.
APART = 8
MAX_AT_ONCE = 24
ROUGH_TRIALS = 3


def random_rows(points: Points, count: int, generator: Generator) -> Tensor:
    """`count` different rows of each problem, `(B, count, D)`, drawn in proportion to weight."""
    like = torch.empty(0, dtype=torch.float64, device=get_float64_device(points.x.device))
    # An exponential race: the first to arrive are a weighted sample without replacement.
    arrival = -torch.log1p(-sample_uniform(generator, *points.x.shape[:2], like=like))
    if points.weight is not None:
        arrival = (arrival / cast_to_float64(points.weight)).nan_to_num(math.inf, math.inf)
    return take(points.x, arrival.topk(count, largest=False).indices.to(points.x.device))


def kmeans_plus_plus(rows: Rows, count: int, generator: Generator, rough: bool) -> Tensor:
    """Greedy k-means++, `(B, count, D)`, on an importance sample where the data is large."""
    points, size = rows.sample, max(ROWS_PER_CENTER * count, MIN_ROWS)
    if points.x.shape[1] > 2 * size and points.x.shape[:2].numel() > FEW_ROWS:
        mass = points.weighted(rows.origin.new_ones(points.x.shape[:2]))
        scouts = sample_indices(
            mass, sample_uniform(generator, len(mass), min(count, MAX_SCOUTS), like=mass)
        )
        search = make_search(points.x, rows.origin, reused=False)
        labels, distances = search.quick(take(points.x, scouts).to(rows.dtype))
        points = importance_sample(points, labels, distances, scouts.shape[1], size, generator)
    return greedy_seeds(points.x.to(rows.dtype), points.weight, count, generator, rough=rough)


def importance_sample(
    points: Points, labels: Tensor, distances: Tensor, count: int, size: int, generator: Generator
) -> Points:
    """`size` rows, weighted so that they estimate any inertia without bias.

    Given a rough clustering into `count`, it favours rows that are far from their centre or in a
    small cluster. Those are the ones that a uniform sample misses.
    """
    mass = cast_like(cluster_mass(labels, points.weight, count), distances)
    tiny = torch.finfo(distances.dtype).tiny
    error = points.weighted(distances).sum(1, keepdim=True).to(distances.dtype)
    favor = distances / error.clamp(min=tiny) + 0.5 / mass.sum(1, keepdim=True)
    favor += torch.where(mass > 0, 0.5 / (count * mass), 0.0).gather(1, labels)
    chance = points.weighted(favor)
    # Evenly spaced draws take no row much more often than its chance asks for.
    offsets = cast_to_float64(sample_uniform(generator, len(chance), size, like=chance))
    index = sample_indices(chance, (offsets + torch.arange(size, device=offsets.device)) / size)
    weight = chance.sum(1, keepdim=True).to(favor.dtype) / size / favor.gather(1, index)
    return Points(take(points.x, index), weight)


def greedy_seeds(
    x: Tensor,
    weight: Tensor | None,
    count: int,
    generator: Generator,
    given: Tensor | None = None,
    rough: bool = False,
) -> Tensor:
    """`count` rows of `x`, `(B, N, D)`: each the best of a few drawn by squared distance.

    With `given` centres, `(B, k, D)`, the choice goes on from them. `rough` seeds are quicker to
    find, and serve as well where centres will be relocated.
    """
    rounds = list(_rounds(count, rough))
    # The first seed has no rival: it is drawn by weight alone.
    rounds[0] = (1, 1) if given is None else rounds[0]
    uniforms = sample_uniform(generator, len(x), sum(map(math.prod, rounds)), like=x)
    weight = x.new_ones(x.shape[:2]) if weight is None else weight.to(x.dtype)
    origin = x.mean(1, keepdim=True)
    closest = None if given is None else make_search(x, origin, reused=False).quick(given)[1]
    if (kernels := _select_kernels(x)) is not None:
        return take(x, kernels.run_greedy_rounds(x, weight, uniforms, rounds, closest))
    with full_precision(x.device):
        chosen, is_trusted = _greedy_indices(x - origin, weight, uniforms, rounds, closest)
        if not is_trusted and x.dtype != torch.float64:
            wide = cast_to_float64(x) - cast_to_float64(origin)
            closest = None if closest is None else cast_to_float64(closest)
            weight, uniforms = cast_to_float64(weight), cast_to_float64(uniforms)
            chosen = _greedy_indices(wide, weight, uniforms, rounds, closest)[0]
    return take(x, chosen.to(x.device))


def _select_kernels(x: Tensor) -> Any:
    """Return the module of the seeding kernels, or None where torch ops have to seed."""
    if x.dtype != torch.float32 or not dispatch.are_kernels_enabled(x.device):
        return None
    from rbf_torch.ops.kernels.neighbors import seeding as kernels

    def test_kernels() -> None:
        rows, _, weight = make_test_rows(x.new_empty(0, 0, 11), x)
        rounds = [(1, 1), (1, 5), (7, 3)]
        uniforms = sample_uniform(make_generator(0), 1, 27, like=rows)
        expected, _ = _greedy_indices(rows.double(), weight.double(), uniforms, rounds, None)
        rows, weight, uniforms = (tensor.to(x.device) for tensor in (rows, weight, uniforms))
        dispatch.check_agreement(
            kernels.run_greedy_rounds(rows, weight, uniforms, rounds, None), expected
        )

    is_covered = x.shape[1] <= kernels.MAX_ROW_COUNT
    return (
        kernels
        if is_covered and dispatch.verify_kernel("seeding", x.device, test_kernels)
        else None
    )


def _rounds(count: int, rough: bool) -> Iterator[tuple[int, int]]:
    """The seeds that each round chooses at once, and the candidates for each of them."""
    chosen = 0
    while chosen < count:
        seeds = min(max(min(chosen, count - chosen) // APART, 1), MAX_AT_ONCE if rough else 1)
        yield seeds, ROUGH_TRIALS if seeds > 1 else 2 + int(math.log(count))
        chosen += seeds


def _greedy_indices(
    x: Tensor,
    weight: Tensor,
    uniforms: Tensor,
    rounds: list[tuple[int, int]],
    closest: Tensor | None,
) -> tuple[Tensor, bool]:
    """The chosen rows, `(B, count)`, and whether the distances stayed clear of rounding."""
    norms, ones = x.square().sum(2, keepdim=True), torch.ones_like(x[..., :1])
    as_center = torch.cat([x * -2, ones, norms], 2)
    as_row = torch.cat([x.mT, norms.mT, ones.mT], 1)
    chosen = []
    for (seeds, trials), points in zip(rounds, uniforms.split([math.prod(r) for r in rounds], 1)):
        if closest is None:
            candidates = sample_indices(weight, points)
        else:
            candidates = sample_indices(closest * weight, points)
        distances = torch.bmm(take(as_center, candidates), as_row)
        if closest is not None:
            torch.minimum(distances, closest.unsqueeze(1), out=distances)
        best = torch.bmm(weight.unsqueeze(1), distances.mT).view(len(x), seeds, -1).argmin(2)
        if seeds > 1:
            best += torch.arange(0, seeds * trials, trials, device=best.device)
        closest = take(distances, best).amin(1).clamp_min_(0)
        chosen.append(candidates.gather(1, best))
        del distances  # so that the next round's take the same pages
    assert closest is not None
    rounding = torch.finfo(x.dtype).eps * (norms[..., 0] * weight).sum(1)
    return torch.cat(chosen, 1), bool((rounding <= TRUSTED_ERROR * (closest * weight).sum(1)).all())
