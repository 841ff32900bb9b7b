"""What can be read off a fitted map."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Source, move_to_device
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.grid import Grid
from rbf_torch.cluster.segmentation import segment_points
from rbf_torch.cluster.state import MEAN_WEIGHT, ROW_COUNT
from rbf_torch.cluster.weights import drop_zero_weight_rows
from rbf_torch.conversion import convert_to_rows
from rbf_torch.ops.neighbors.cluster_sums import cluster_mass, sum_by_label
from rbf_torch.ops.neighbors.metrics import compute_assigned_distances, nearest
from rbf_torch.ops.precision import cast_like, cast_to_float64, get_compute_dtype

# A label map counts every class on every unit.
MAX_CLASSES = 2**16
# Sums that differ by less than this fraction are equal up to the rounding of their terms.
TIE_TOLERANCE = 1e-9


class MapReadings(Clusterer):
    """The part of `SOM` that reads a map rather than trains it. `x` is `(*, D)` or a loader."""

    grid: Grid

    def coordinates(self, x: Any) -> Tensor:
        """The winner's row and column for each row of `x`: `(*, 2)`."""
        return self.grid.coordinates(self.predict(x))

    def quantization_error(self, x: Any) -> float:
        """The mean distance, in the map's metric, from a row of `x`, `(*, D)`, to its winner."""
        return self._mean(x, self.quantization_errors)

    def topographic_error(self, x: Any) -> float:
        """The share of rows, `(*, D)`, whose two nearest units share no edge or corner."""
        return self._mean(x, self.topographic_errors)

    @torch.no_grad()
    def quantization_errors(self, x: Any) -> Tensor:
        """Each row's distance to its winner: `(*, D)` to `(*,)`, NaN for a row that has none."""
        x = self._convert_rows(x)
        rows = self._as_problems(x)
        winners = self._nearest(rows)[0]
        distances = self._compute_distances(rows, winners)
        return distances.masked_fill(winners.to(distances.device) < 0, math.nan).view(x.shape[:-1])

    @torch.no_grad()
    def topographic_errors(self, x: Any) -> Tensor:
        """1 where a row's two nearest units do not touch, else 0: `(*, D)` to `(*,)`."""
        x = self._convert_rows(x)
        best = cast_to_float64(self._nearest(self._as_problems(x), min(2, self.grid.size))[:, 0])
        apart = ~self.grid.are_adjacent(best[0], best[-1])
        return apart.double().masked_fill(best[0] < 0, math.nan).view(x.shape[:-1])

    @torch.no_grad()
    def u_matrix(self) -> Tensor:
        """Each unit's mean distance to the units one step away: `(rows, cols)`."""
        self._require_fit()
        centers, edges = self.centers[None], self.grid.edges().to(self.centers.device)
        lengths = compute_assigned_distances(
            centers[:, edges[:, 0]], centers, edges[None, :, 1], self.metric, False
        )
        ends = edges.T.reshape(1, -1)
        total, count = (cluster_mass(ends, w, self.grid.size) for w in (lengths.repeat(1, 2), None))
        return self._as_map(total[0] / count[0].clamp(min=1))

    @torch.no_grad()
    def cluster_units(self, n_clusters: int | str = "auto") -> Tensor:
        """A segment for each unit, `(rows, cols)`, numbered from the one with the most rows.

        Segments are connected regions, of any shape, in which the training rows are dense.
        `cluster_units().flatten()[som.predict(x)]` gives the segments of rows.
        """
        self._require_fit()
        mass = self._get_cluster_weights()
        indices = mass.nonzero()[:, 0]
        is_auto = isinstance(n_clusters, str) and checks.check_choice(
            "n_clusters", n_clusters, ["auto"]
        )
        count = None if is_auto else checks.check_integer("n_clusters", n_clusters)
        if (count or 1) > len(indices):
            expected = f"at most {len(indices)}, the number of units that have rows"
            raise checks.make_argument_error("n_clusters", expected, count)
        points, labels = cast_to_float64(self.centers).cpu()[indices], indices.new_zeros(len(mass))
        labels[indices] = segment_points(
            points, mass[indices], self.metric, count, self._estimate_unit_radius()
        )
        return (
            self._filled(labels, mass, True)
            .to(self.centers.device)
            .view(self.grid.rows, self.grid.cols)
        )

    def hits(self, x: Any) -> Tensor:
        """How many rows each unit wins, not counting those of weight 0: `(rows, cols)`."""
        batches = map(drop_zero_weight_rows, self._source_like_centers(x))
        chunks = [self._nearest(batch.x[None])[0, 0] for batch in batches if len(batch.x)]
        winners = torch.cat([self.centers.new_empty(0, dtype=torch.long), *chunks])
        counts = cluster_mass(winners[winners >= 0][None], None, self.grid.size)
        return counts.long().to(winners.device).view(self.grid.rows, self.grid.cols)

    def target_map(self, x: Any, y: Any = None, *, fill: bool = False) -> Tensor:
        """The mean of `y` over each unit's rows: `(rows, cols)`, or `(rows, cols, T)` if T > 1.

        A target that is NaN is skipped. A unit without targets has NaN or, with `fill`, the value
        of the most similar unit that has one.
        """
        sums, mass = self._per_unit(x, y, self._sum_targets, allow_nan_targets=True)[0].chunk(2, 1)
        if not mass.any():
            raise checks.make_argument_error("y", "at least one target", "only NaN")
        columns = [self._filled(s / m, m, fill and bool(m.any())) for s, m in zip(sums.T, mass.T)]
        return self._as_map(torch.stack(columns, 1).squeeze(1))

    def label_map(self, x: Any, y: Any = None, *, fill: bool = False) -> Tensor:
        """The commonest class index `y` among each unit's rows: `(rows, cols)`.

        A unit that wins no row has −1 or, with `fill`, the label of the most similar that does.
        `label_map(x, y, fill=True).flatten()[som.predict(new)]` classifies new rows.
        Of tied classes, the one whose rows are nearest to the unit on average wins.
        """
        sums, mass = self._per_unit(x, y, self._sum_votes)
        votes, distances = sums.unflatten(1, (-1, 2)).unbind(2)
        is_tied = votes >= votes.amax(1, keepdim=True) * (1 - TIE_TOLERANCE)
        distances = distances.masked_fill(~is_tied, math.inf)
        is_nearest = distances <= distances.amin(1, keepdim=True) * (1 + TIE_TOLERANCE)
        winning_classes = (is_tied & is_nearest).byte().argmax(1)
        labels = self._filled(torch.where(mass > 0, winning_classes, -1), mass, fill)
        return labels.to(self.centers.device).view(self.grid.rows, self.grid.cols)

    @torch.no_grad()
    def impute(self, x: Any) -> Tensor:
        """A copy of `x`, `(*, D)`, whose NaN cells hold the winner's values.

        A row with no known cell gets the mean of the units.
        """
        x = self._convert_rows(x)
        checks.check_finite("x", x, allow_nan=True)
        winners = nearest(self._as_problems(x), self.centers[None], 1, self.metric, masked=True)
        units = torch.cat([self.centers, self.centers.mean(0, keepdim=True)])
        return torch.where(x.isnan(), units[winners.view(x.shape[:-1])], x)

    def _estimate_unit_radius(self) -> float:
        """Return the typical Euclidean or Manhattan distance of a training row to its winner."""
        if not self.n_iter or not (
            total := float(self.statistics[0, ROW_COUNT : MEAN_WEIGHT + 1].prod())
        ):
            return math.inf
        cost = self.inertia / total
        return {"euclidean": cost**0.5, "cosine": abs(2 * cost) ** 0.5}.get(self.metric, cost)

    def _convert_rows(self, x: Any) -> Tensor:
        self._require_fit()
        return move_to_device(convert_to_rows("x", x, self.centers.shape[1]), self.centers.device)

    def _compute_distances(self, rows: Tensor, winners: Tensor) -> Tensor:
        """Return the distance from each of `rows`, `(1, N, D)`, to its winner: `(1, N)`."""
        centers = self.centers[None]
        return compute_assigned_distances(rows, centers, winners, self.metric, self.masked)

    def _mean(self, x: Any, errors: Callable[[Tensor], Tensor]) -> float:
        total = mass = 0.0
        for chunk in self._source_like_centers(x):
            values = errors(chunk.x)
            weight = ~values.isnan() * (
                1.0 if chunk.weight is None else chunk.weight.to(values.device)
            )
            total, mass = (
                total + float((values * weight).nansum()),
                mass + float(cast_to_float64(weight).sum()),
            )
        checks.check_nonempty(math.ceil(mass))
        return total / mass

    @torch.no_grad()
    def _per_unit(
        self,
        x: Any,
        y: Any,
        tally: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        allow_nan_targets: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The `tally` of `y` for each unit, `(units, C)`, and its weight, `(units,)`."""
        self._require_fit()
        size, sums = self.grid.size, cast_to_float64(self.centers.new_zeros(self.grid.size, 0))
        mass = sums.new_zeros(size)
        source = Source(
            x,
            y,
            n_features=self.centers.shape[1],
            targets=True,
            allow_nan=self.masked,
            allow_nan_targets=allow_nan_targets,
        )
        for batch in map(drop_zero_weight_rows, source):
            if not len(batch.x):
                continue
            assert batch.y is not None
            winners = self._nearest(batch.x[None])[0].to(sums.device)
            weight = (winners >= 0) * (
                1.0 if batch.weight is None else batch.weight.to(sums.device)
            )
            part = tally(batch.x, batch.y.to(sums.device), winners.clamp(min=0), weight)
            sums = torch.nn.functional.pad(sums, (0, max(part.shape[1] - sums.shape[1], 0)))
            sums[:, : part.shape[1]] += part
            mass += cluster_mass(winners.clamp(min=0), weight, size)[0]
        checks.check_nonempty(int(mass.count_nonzero()))
        return sums, mass

    def _sum_targets(self, x: Tensor, y: Tensor, winners: Tensor, weight: Tensor) -> Tensor:
        """Return Σ weight · y and Σ weight over each unit's known targets: `(units, 2 · T)`."""
        terms = torch.cat([cast_to_float64(y).nan_to_num(0.0), ~y.isnan()], 1)
        return sum_by_label(terms * weight[..., None], winners, self.grid.size)[0]

    def _sum_votes(self, x: Tensor, y: Tensor, winners: Tensor, weight: Tensor) -> Tensor:
        """Return Σ weight and Σ weight · distance for each unit and class: `(units, 2 · C)`."""
        _check_class_indices(y)
        class_count, device = int(y.max()) + 1, self.centers.device
        distances = self._compute_distances(move_to_device(x, device)[None], winners.to(device))
        cells = winners * class_count + y[:, 0].long()
        sums = [
            cluster_mass(cells, values, self.grid.size * class_count)
            for values in (weight, weight * distances)
        ]
        return torch.stack(sums, 2).view(self.grid.size, -1)

    def _filled(self, values: Tensor, mass: Tensor, fill: bool) -> Tensor:
        if not fill:
            return values
        known = (mass > 0).nonzero()[:, 0]
        similar = nearest(
            self.centers[None], self.centers[None, known.to(self.centers.device)], 1, self.metric
        )
        units = torch.arange(len(mass), device=mass.device)
        return values[torch.where(mass > 0, units, known[similar.flatten().to(mass.device)])]

    def _as_map(self, values: Tensor) -> Tensor:
        like = self.centers.new_empty(0, dtype=get_compute_dtype(self.centers.dtype))
        return cast_like(values, like).reshape(self.grid.rows, self.grid.cols, *values.shape[1:])


def _check_class_indices(y: Tensor) -> None:
    if y.shape[1] != 1 or bool(((y < 0) | (y.double() >= MAX_CLASSES) | (y != y.long())).any()):
        expected = f"one class index from 0 to {MAX_CLASSES - 1} for each row"
        raise checks.make_argument_error(
            "y", expected, "other values", "Number the classes, or use target_map"
        )
