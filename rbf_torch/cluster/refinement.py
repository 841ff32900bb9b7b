"""K-means' `"auto"` route: explore on a sample, relocate centres, and finish on every row."""

import numpy as np
from torch import Generator, Tensor

from rbf_torch import distributed
from rbf_torch.cluster.lloyd import Step, Stop, run_lloyd, select_by_problem
from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.relocation import relocated
from rbf_torch.cluster.rows import Rows
from rbf_torch.cluster.seeding import importance_sample

# Centres are relocated on a sample of this many rows each, where the data has several times more.
ROWS_PER_CENTER = 32
MIN_ROWS = 4096
SAMPLED_FROM = 2
STEPS_PER_ROUND = 3
MAX_ROUNDS = 24
# A round pays if it gains this share of the inertia, or this share of a cluster's for each move.
ROUND_PAYOFF = 0.02
MOVE_PAYOFF = 0.3
# A round that loses is undone and tried again with half the moves, this many times at most.
RETRIES = 2


def refine(
    partition: Partition, centers: Tensor, max_iter: int, stop: Stop, generator: Generator
) -> tuple[Tensor, int]:
    """Centres whose inertia is no higher than that of `centers`, and the passes over all rows."""
    rows, count = partition.rows, centers.shape[1]
    size = max(ROWS_PER_CENTER * count, MIN_ROWS)
    if rows.is_whole and rows.sample.x.shape[1] <= SAMPLED_FROM * size:
        best, passes = _explore(partition, centers, max_iter, stop, generator)
    else:
        best, passes = run_lloyd(partition, centers, 1, stop, keeps_labels=True)
        if max_iter > 1:
            explored = distributed.broadcast_result(
                rows.group,
                lambda: _explore_sample(partition, best.centers, size, max_iter, stop, generator),
                centers.device,
            )
            found, passes = run_lloyd(partition, explored, 1, stop)[0], 2
            best = best.replace_problems(found.inertia < best.inertia, found)
    if passes < max_iter:
        with partition.moving_little():
            best, more = run_lloyd(partition, best.centers, max_iter - passes, stop)
        passes += more
    return best.centers, passes


def _explore_sample(
    partition: Partition,
    centers: Tensor,
    size: int,
    max_iter: int,
    stop: Stop,
    generator: Generator,
) -> Tensor:
    rows = partition.rows
    points = rows.sample
    if rows.is_whole:
        assert partition.labels is not None and partition.distances is not None
        count = centers.shape[1]
        points = importance_sample(
            points, partition.labels, partition.distances, count, size, generator
        )
    sample = Partition(Rows.of(points, rows.dtype), partition.metric)
    sample.rows.is_on_sphere = rows.is_on_sphere
    # A small `max_iter` asks for little work, so it bounds the sample's passes in proportion.
    steps = max_iter * rows.n_rows // points.x.shape[1]
    return _explore(sample, centers, steps, stop, generator)[0].centers


def _explore(
    partition: Partition, centers: Tensor, max_iter: int, stop: Stop, generator: Generator
) -> tuple[Step, int]:
    """Rounds of relocation and a few steps, while they pay. A round that fails is undone."""
    count = centers.shape[1]
    best, passes = run_lloyd(partition, centers, min(2, max_iter), stop, keeps_labels=True)
    labels, distances = partition.labels, partition.distances
    most, retries = np.full(len(centers), count // 3), np.full(len(centers), RETRIES)
    for _ in range(MAX_ROUNDS):
        if passes >= max_iter or not most.any():
            break
        assert labels is not None and distances is not None
        moved, moves = relocated(partition.rows.sample, labels, distances, best, most, generator)
        if not moves.any():
            break
        steps = min(STEPS_PER_ROUND, max_iter - passes)
        with partition.moving_little(after_jump=True):
            now, more = run_lloyd(partition, moved, steps, stop, keeps_labels=True)
        gain = best.inertia - now.inertia
        won = gain > 0
        pays = gain >= best.inertia * np.minimum(ROUND_PAYOFF, MOVE_PAYOFF * moves / count)
        best, passes, retries = best.replace_problems(won, now), passes + more, retries - ~won
        assert partition.labels is not None and partition.distances is not None
        labels = select_by_problem(won, partition.labels, labels)
        distances = select_by_problem(won, partition.distances, distances)
        most = np.where(won, most * pays, (moves + 1) // 2 * (retries >= 0)) * (moves > 0)
    return best, passes
