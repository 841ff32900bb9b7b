"""Lloyd's iteration, as in the textbook and with momentum."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.refill import refilled
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.ops import dispatch
from rbf_torch.ops.neighbors import selection
from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.progress import track_progress

if TYPE_CHECKING:
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums

# Each search is made this fraction of the last move ahead of the means.
MOMENTUM = 0.7
# Once this fraction of a batch's problems has converged, the rest go on without them.
DROPPED_FRACTION = 0.4

# One number for each problem. They steer the loops, so they are kept on the host.
Numbers = npt.NDArray[Any]


class Stop(NamedTuple):
    """When a problem has converged."""

    shift: Numbers  # its centres' squared moves add up to no more than this,
    gain: float = 0.0  # or, with momentum, a step lowers its inertia by no more than this fraction

    def select_problems(self, mask: Numbers) -> "Stop":
        return Stop(self.shift[mask], self.gain)


class Step(NamedTuple):
    centers: Tensor  # (B, k, D): the means
    mass: Tensor  # (B, k, 1)
    inertia: Numbers  # of the step's partition about those means; not computed without momentum
    shift: Numbers  # from the centres that made the partition

    def replace_problems(self, mask: Numbers, other: "Step") -> "Step":
        """Return this step, with `other` for the problems in `mask`."""
        if mask.all() or not mask.any():
            return other if mask[0] else self
        centers, mass = (select_by_problem(mask, new, old) for new, old in zip(other[:2], self[:2]))
        inertia = np.where(mask, other.inertia, self.inertia)
        return Step(centers, mass, inertia, np.where(mask, other.shift, self.shift))


def run_lloyd(
    partition: Partition,
    centers: Tensor,
    max_iter: int,
    stop: Stop,
    momentum: float = MOMENTUM,
    keeps_labels: bool = False,
) -> tuple[Step, int]:
    """Return the best step, and the number of steps.

    Without `momentum` this is the textbook iteration, with exact labels in every step. With
    `keeps_labels`, the partition ends with the labels and distances of every problem's last step.
    """
    sums = partition.get_kernel_sums(centers.shape[1]) if partition.rows.group is None else None
    if sums is not None and _verify_kernels(sums, partition.metric):
        best, step_count, labels = _run_kernels(
            sums, centers, partition.metric, max_iter, stop, momentum
        )
        if keeps_labels:
            partition.labels = labels
            partition.distances = sums.search.compute_distances(best.centers, labels).float()
        return best, step_count
    best = _take_step(partition, centers, momentum == 0)
    is_done = best.shift <= stop.shift
    ahead, is_extrapolated, step_count = best.centers, np.zeros_like(is_done), 1
    for _ in track_progress(range(max_iter - 1), "K-means"):
        if is_done.all():
            break
        if not keeps_labels and is_done.sum() >= DROPPED_FRACTION * len(is_done):
            best, extra_count = _run_unfinished(
                partition, best, ~is_done, max_iter - step_count, stop, momentum
            )
            return best, step_count + extra_count
        step, step_count = _take_step(partition, ahead, momentum == 0), step_count + 1
        gain = best.inertia - step.inertia
        has_overshot, is_settled = is_extrapolated & (gain < 0), step.shift <= stop.shift
        previous, best = best, best.replace_problems(~is_done & ~has_overshot, step)
        ahead = best.centers
        if momentum:
            is_settled |= gain <= stop.gain * step.inertia
            extrapolated = torch.lerp(previous.centers, step.centers, 1 + momentum)
            # After a step that overshot, a plain one is taken from the best centres so far.
            ahead = select_by_problem(
                has_overshot, ahead, _project_centers(partition, extrapolated)
            )
            is_extrapolated = ~has_overshot
        if is_settled.any() and not partition.discard_stale_candidates():
            is_done = is_done | (is_settled & ~has_overshot)
    return best, step_count


def _take_step(partition: Partition, centers: Tensor, exact: bool) -> Step:
    """Assign the rows, reseed empty clusters, and take the means."""
    totals = partition.assign(centers, exact)
    means = _project_centers(partition, partition.means(totals, centers))
    moves = cast_to_float64(means - centers).square_()
    if partition.metric == "cosine":
        # On the sphere a centre is not the mean, but ‖x − c‖² = 2 − 2x·c still adds up.
        saved = (
            2 * (totals.sums + totals.mass * partition.origin) * cast_to_float64(means - centers)
        )
    else:
        saved = moves * totals.mass
    results = totals.inertia - saved.sum((1, 2)), moves.sum((1, 2)), totals.mass.amin((1, 2))
    inertia, shift, min_mass = torch.stack(results).cpu().numpy()
    if not min_mass.all():
        totals = refilled(partition, centers, totals)
        means = _project_centers(partition, partition.means(totals, centers))
        shift = cast_to_float64(means - centers).square_().sum((1, 2)).cpu().numpy()
    return Step(means, totals.mass, inertia, shift)


def _run_unfinished(
    partition: Partition, best: Step, mask: Numbers, max_iter: int, stop: Stop, momentum: float
) -> tuple[Step, int]:
    index = torch.from_numpy(np.flatnonzero(mask)).to(best.centers.device)
    rest, step_count = run_lloyd(
        partition.problems(index),
        best.centers[index],
        max_iter,
        stop.select_problems(mask),
        momentum,
    )
    inertia, shift = best.inertia.copy(), best.shift.copy()
    inertia[mask], shift[mask] = rest.inertia, rest.shift
    mass = best.mass.index_copy(0, index.to(best.mass.device), rest.mass)
    return Step(best.centers.index_copy(0, index, rest.centers), mass, inertia, shift), step_count


def _run_kernels(
    sums: "ClusterSums", centers: Tensor, metric: str, max_iter: int, stop: Stop, momentum: float
) -> tuple[Step, int, Tensor]:
    from rbf_torch.ops.kernels.neighbors.iteration import LloydIteration

    iteration = LloydIteration(sums, centers, metric == "cosine", *stop, momentum)
    inertia, shift, step_count = iteration.run(max_iter)
    return (
        Step(iteration.centers, iteration.mass[..., None], inertia, shift),
        step_count,
        iteration.labels,
    )


def _verify_kernels(sums: "ClusterSums", metric: str) -> bool:
    key = selection.get_variant_key(sums.search, sums.weight), metric
    return dispatch.verify_kernel("K-means", key, lambda: _test_kernels(sums, metric))


def _test_kernels(template: "ClusterSums", metric: str) -> None:
    """Compare three textbook steps, the first of which reseeds an empty cluster."""
    x, centers, weight = selection.make_test_rows(template.search.x, template.weight)
    x, centers = (
        (unit_rows(x - 50), unit_rows(centers - 50)) if metric == "cosine" else (x, centers)
    )
    # The copy of a centre loses every tie.
    centers, stop = centers[:, [0, 1, 2, 3, 3]], Stop(np.full(1, -1.0))
    rows, device = Rows.of(Points(x, weight), torch.float32), template.values.device
    rows.is_on_sphere = metric == "cosine"
    with dispatch.backend("torch"):
        expected, _ = run_lloyd(Partition(rows, metric), centers, 3, stop, momentum=0.0)
    search = type(template.search)(x.to(device), rows.origin.to(device))
    sums = type(template)(search, weight if weight is None else weight.to(device), search.origin, 5)
    actual, _, _ = _run_kernels(sums, centers.to(device), metric, 3, stop, 0.0)
    for actual_part, expected_part in zip(actual[:2], expected[:2]):
        dispatch.check_agreement(actual_part, expected_part)


def select_by_problem(mask: Numbers, where_true: Tensor, where_false: Tensor) -> Tensor:
    if mask.all() or not mask.any():
        return where_true if mask[0] else where_false
    shaped = torch.from_numpy(mask).view(-1, *[1] * (where_true.ndim - 1))
    return torch.where(shaped.to(where_true.device), where_true, where_false)


def _project_centers(partition: Partition, centers: Tensor) -> Tensor:
    return unit_rows(centers) if partition.metric == "cosine" else centers
