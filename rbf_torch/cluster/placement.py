"""Choosing the centres of an RBF layer from data."""

import math
from typing import Any

import torch
from torch import Generator, Tensor

from rbf_torch import checks
from rbf_torch.batches import Source
from rbf_torch.cluster.base import MIN_SAMPLE, SAMPLE_PER_CENTER, Clusterer
from rbf_torch.cluster.kmeans import KMeans, OnlineKMeans
from rbf_torch.cluster.rows import gather_rows
from rbf_torch.cluster.seeding import random_rows
from rbf_torch.cluster.som import SOM
from rbf_torch.distributed import Group, broadcast_result
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.randomness import draw_seed
from rbf_torch.sampling import sample_rows

Method = str | Clusterer
METHODS = ("random", "kmeans", "online_kmeans", "som")


def place_centers(
    source: Source, like: Tensor, method: Method, generator: Generator, group: Group = None
) -> Tensor:
    """Centres with the shape and device of `like`, `(M, D)` or `(G, M, D / G)`."""
    count = like.shape[-2]
    if not isinstance(method, Clusterer):
        checks.check_choice("method", method, METHODS)
    if like.ndim == 3:
        return _place_groups(source, like, method, generator, group)
    if group is None and source.full_batch is not None:
        checks.check_nonempty(len(source.full_batch.x))
        checks.check_nonempty(source.full_batch.count_weighted_rows(), weighted=True)
        checks.check_row_count("n_centers", count, source.full_batch.count_weighted_rows())
    if method == "random":
        rows = gather_rows(
            source, lambda _: (like.device, like.dtype), 4 * count, generator, group
        ).rows
        checks.check_row_count("n_centers", count, rows.n_rows)
        return broadcast_result(
            group, lambda: random_rows(rows.sample, count, generator)[0], like.device
        )
    template = _default(method, count) if isinstance(method, str) else method
    if template.n_clusters != count or template.batched:
        received = "a batched one" if template.batched else template.n_clusters
        raise checks.make_argument_error("method", f"a clusterer with {count} centres", received)
    options: dict[str, Any] = template.options() | {
        "device": like.device,
        "dtype": get_compute_dtype(like.dtype),
    }
    if template.seed is None:
        options["seed"] = draw_seed(generator)
    return type(template)(**options).fit(source, group=group).centers


def _place_groups(
    source: Source, like: Tensor, method: Method, generator: Generator, group: Group
) -> Tensor:
    """Fit each group of features to one sample, so that the data is read once for all of them."""
    size = max(SAMPLE_PER_CENTER * like.shape[1], MIN_SAMPLE)
    x, _, weight = sample_rows(source, size, generator, group).rows

    def place_all() -> Tensor:
        sources = (Source(part, None, weight) for part in x.split(like.shape[2], 1))
        return torch.stack([place_centers(part, like[0], method, generator) for part in sources])

    return broadcast_result(group, place_all, like.device)


def _default(method: str, count: int) -> Clusterer:
    if method == "som":
        rows = max(side for side in range(1, math.isqrt(count) + 1) if count % side == 0)
        # A narrow last neighbourhood lets the units spread out to the edges of the data.
        return SOM((rows, count // rows), sigma=(max(0.3 * count / rows, 1.0), 0.3))
    return KMeans(count) if method == "kmeans" else OnlineKMeans(count)
