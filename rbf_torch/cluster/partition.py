"""One pass of K-means or of a batch SOM: assign the rows, and total them per centre."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rbf_torch import distributed
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.ops.neighbors.candidate_search import NearbySearch
from rbf_torch.ops.neighbors.cluster_sums import (
    cluster_mass,
    cluster_sums,
    masked_sums,
    move_rows,
    sum_by_label,
    summands,
)
from rbf_torch.ops.neighbors.metrics import compute_assigned_distances, nearest, unit_rows
from rbf_torch.ops.neighbors.search import Search
from rbf_torch.ops.neighbors.selection import make_cluster_sums, make_search
from rbf_torch.ops.precision import cast_like, cast_to_float64

if TYPE_CHECKING:
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums, KernelSearch

# Below the normal range of float64 a quotient has lost its digits.
MIN_MASS = 1e-290
# Up to here, summing every row takes less time than finding those that moved.
FEW_CELLS = 2**15


class Totals(NamedTuple):
    """Float64 sums over the rows of every rank."""

    sums: Tensor  # (B, k, D): Σ weight · (x − origin)
    mass: Tensor  # (B, k, 1): Σ weight; (B, k, D) when missing cells are left out
    inertia: Tensor  # (B,): Σ weight · distance², from quick Euclidean passes only


class Partition:
    """Assigns the same rows to one set of centres after another.

    Resident rows are prepared once, and their sums are updated from the rows that changed centre.
    """

    def __init__(self, rows: Rows, metric: str = "euclidean", masked: bool = False) -> None:
        self.rows, self.metric, self.masked = rows, metric, masked
        self.origin = cast_to_float64(rows.origin)
        # Those of the latest pass, for resident rows: (B, N).
        self.labels: Tensor | None = None
        self.distances: Tensor | None = None
        self._search: Search | KernelSearch | None = None
        self._kernel_sums: ClusterSums | None = None
        self._nearby: NearbySearch | None = None
        self._sums: Tensor | None = None
        self._summands: Tensor | None = None

    def assign(self, centers: Tensor, exact: bool = False) -> Totals:
        """Without `exact`, a row that is within rounding of two centres may go to either."""
        rows = self.rows
        if rows.group is None and rows.resident is not None:
            return self._assign_part(rows.resident, centers, exact)
        sums = self.origin.new_zeros(centers.shape)
        mass = sums.new_zeros(centers.shape if self.masked else (*centers.shape[:2], 1))
        whole = Totals(sums, mass, sums.new_zeros(len(centers)))
        with distributed.all_reduce_sum(rows.group, *whole):
            for points in rows:
                for total, part in zip(whole, self._assign_part(points, centers, exact)):
                    total += part
        return whole

    @contextmanager
    def moving_little(self, after_jump: bool = False) -> Iterator[None]:
        """Within the block, a quick pass may miss a centre that is far from a row's last one."""
        if isinstance(self._search, Search):
            self._nearby = NearbySearch(self._search, after_jump)
        try:
            yield
        finally:
            self._nearby = None

    def discard_stale_candidates(self) -> bool:
        """Return whether the last pass compared too few centres to show convergence."""
        return self._nearby is not None and self._nearby.discard_stale_candidates()

    def _assign_part(self, points: Points, centers: Tensor, exact: bool) -> Totals:
        search = self._searching(points)
        labels, distances = self._labels(search, points, centers, exact)
        sums, mass = self._totals(search, points, labels, centers.shape[1])
        if points is self.rows.resident:
            self.labels, self.distances, self._sums = labels, distances, sums
        if distances is None:
            return Totals(sums, mass, sums.new_zeros(len(sums)))
        return Totals(sums, mass, cast_to_float64(points.weighted(distances)).sum(1))

    def means(self, totals: Totals, centers: Tensor) -> Tensor:
        """Each centre's mean row. A centre with no mass stays where it is."""
        means = cast_like(torch.addcdiv(self.origin, totals.sums, totals.mass), centers)
        return torch.where((totals.mass > MIN_MASS).to(centers.device), means, centers)

    def score(self, centers: Tensor, keep_labels: bool) -> tuple[Tensor | None, Tensor, Tensor]:
        """Exact labels `(B, N)`, mass `(B, k)` and inertia `(B,)`."""
        resident = self.rows.resident
        if self.rows.group is None and resident is not None:
            labels, mass, inertia = self._score_part(resident, centers)
            return labels if keep_labels else None, mass, inertia
        mass, inertia = (
            self.origin.new_zeros(centers.shape[:2]),
            self.origin.new_zeros(len(centers)),
        )
        parts = [centers.new_empty(len(centers), 0, dtype=torch.long)]
        with distributed.all_reduce_sum(self.rows.group, mass, inertia):
            for points in self.rows:
                labels, part_mass, part_inertia = self._score_part(points, centers)
                mass += part_mass
                inertia += part_inertia
                parts += [labels] if keep_labels else []
        return torch.cat(parts, 1) if keep_labels else None, mass, inertia

    def _score_part(self, points: Points, centers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        search = self._searching(points)
        labels = self._labels(search, points, centers, exact=True)[0]
        if search is not None and self.metric == "euclidean":
            costs = search.compute_distances(centers, labels)
        else:
            costs = compute_assigned_distances(points.x, centers, labels, self.metric, self.masked)
            costs = costs.square_() if self.metric == "euclidean" else costs
        weight = points.weighted(labels >= 0) if self.masked else points.weight
        mass = cluster_mass(labels.clamp(min=0), weight, centers.shape[1])
        return labels, mass, points.weighted(costs).sum(1)

    def problems(self, index: Tensor) -> "Partition":
        return Partition(self.rows.mapped(lambda p: p.problems(index)), self.metric, self.masked)

    def get_kernel_sums(self, center_count: int) -> "ClusterSums | None":
        """Return the kernel's running sums of resident rows, or None where torch ops sum them."""
        points = self.rows.resident
        if self._kernel_sums is None and points is not None:
            self._kernel_sums = self._make_kernel_sums(
                self._searching(points), points, center_count
            )
        return self._kernel_sums

    def _make_kernel_sums(
        self, search: object, points: Points, center_count: int
    ) -> "ClusterSums | None":
        # A cosine search holds directions, which are the rows only once those are on the sphere.
        if self.metric == "cosine" and not self.rows.is_on_sphere:
            return None
        return make_cluster_sums(search, points.weight, self.rows.origin, center_count)

    def _searching(self, points: Points) -> "Search | KernelSearch | None":
        """The search of these rows, or None for a distance that is not Euclidean at heart."""
        if self.masked or self.metric == "manhattan":
            return None
        is_resident = points is self.rows.resident
        search = self._search if is_resident else None
        if search is None:
            x, origin = points.x, self.rows.origin
            if self.metric == "cosine":
                x, origin = x if self.rows.is_on_sphere else unit_rows(x), unit_rows(origin)
            search = make_search(x, origin, reused=is_resident)
            self._search = search if is_resident else None
        return search

    def _labels(
        self, search: "Search | KernelSearch | None", points: Points, centers: Tensor, exact: bool
    ) -> tuple[Tensor, Tensor | None]:
        if search is None:
            return nearest(points.x, centers, 1, self.metric, self.masked)[0], None
        centers = unit_rows(centers) if self.metric == "cosine" else centers
        if exact:
            return search.exact(centers)[0], None
        if self._nearby is None or self.labels is None:
            return search.quick(centers)
        return self._nearby.quick(centers, self.labels)

    def _totals(
        self, search: object, points: Points, labels: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        x, weight = points
        if points is self.rows.resident:
            kernel_sums = self.get_kernel_sums(count)
        else:
            kernel_sums = self._make_kernel_sums(search, points, count)
        if kernel_sums is not None:
            kernel_sums.update(labels)
            return kernel_sums.compute_totals()
        if self.masked:
            return masked_sums(x, labels, weight, self.origin, count)
        if points is self.rows.resident and x.numel() <= FEW_CELLS:
            if self._summands is None:
                self._summands = summands(x, weight, self.origin)
            both = sum_by_label(self._summands, labels.to(self.origin.device), count)
            return both[..., :-1], both[..., -1:]
        mass = cluster_mass(labels, weight, count).unsqueeze(2)
        if self._sums is None or self.labels is None:
            return cluster_sums(x, labels, weight, self.origin, count), mass
        sums = move_rows(self._sums, x, self.labels, labels, weight, self.origin)
        # Rounding left in an emptied cluster would outweigh the faint pull of a SOM's far units.
        return sums.mul_(mass > 0), mass
