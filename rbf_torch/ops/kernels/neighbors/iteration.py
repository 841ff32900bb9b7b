"""Launches Lloyd's iteration: six kernels a step, and one read of the state in four steps."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbf_torch.ops.kernels.launcher import BlockConfig, split_range
from rbf_torch.ops.kernels.neighbors import lloyd
from rbf_torch.ops.kernels.neighbors.search import ClusterSums, launch_blocks
from rbf_torch.progress import track_progress

# Steps after convergence change nothing and take little time, whereas a read drains the queue.
STEPS_PER_READ = 4
CENTER_BLOCK = 8
# Each program of the reseeding kernel looks for an empty cluster first, so there are few.
MIN_RESEED_BLOCKS = 128


class LloydIteration:
    """Runs steps from `centers`, `(B, k, D)`, until each problem meets its stopping rule.

    Attributes:
        centers: The best means so far.
        mass: Their clusters' total weights, `(B, k)`.
        labels: Those of the last step, `(B, N)`.
    """

    def __init__(
        self,
        sums: ClusterSums,
        centers: Tensor,
        is_spherical: bool,
        max_shift: Any,
        min_gain: float,
        momentum: float,
    ) -> None:
        self._sums, self._search, self._is_spherical = sums, sums.search, is_spherical
        problem_count, center_count, _ = centers.shape
        row_count = self._search.row_count
        self._next_centers = centers.clone(memory_format=torch.contiguous_format)
        self._operands = self._search.prepare_operands(self._next_centers)
        self.centers, self._means = (centers.new_empty(centers.shape) for _ in range(2))
        self.labels = centers.new_empty(problem_count, row_count, dtype=torch.long)
        self.mass = sums.values.new_empty(problem_count, center_count)
        self._statistics = sums.values.new_empty(problem_count, 3, center_count)
        self._flags = sums.summed_labels.new_zeros(2, problem_count)
        self._reseed_config = BlockConfig(1024 // self._search.variant.feature_block, 1, 4, 1)
        self._reseed_splits = split_range(
            row_count, self._reseed_config.outer, 4 * problem_count, MIN_RESEED_BLOCKS
        )
        self._distances = centers.new_empty(problem_count, row_count + self._reseed_splits[0])
        state = np.zeros((problem_count, lloyd.STATE_SIZE.value))
        state[:, lloyd.INERTIA.value], state[:, lloyd.MAX_SHIFT.value] = np.inf, max_shift
        state[:, lloyd.MIN_GAIN.value], state[:, lloyd.MOMENTUM.value] = min_gain, momentum
        self._states = (
            torch.from_numpy(state).to(centers.device),
            sums.values.new_empty(state.shape),
        )

    def run(self, max_iter: int) -> tuple[Any, Any, int]:
        """Return each problem's inertia and shift in its best step, and the number of steps."""
        for first in track_progress(range(0, max_iter, STEPS_PER_READ), "K-means"):
            for _ in range(min(STEPS_PER_READ, max_iter - first)):
                self._launch_step()
            state = self._states[0].cpu().numpy().T
            if state[lloyd.IS_DONE.value].all():
                break
        return (
            state[lloyd.INERTIA.value],
            state[lloyd.SHIFT.value],
            int(state[lloyd.STEP_COUNT.value].max()),
        )

    def _launch_step(self) -> None:
        search, sums, centers = self._search, self._sums, self._next_centers
        problem_count, center_count, feature_count = centers.shape
        block = search.variant.feature_block
        search.assign_rows(centers, self._operands, self.labels, None, self._flags)
        sums.update(self.labels)
        tensors, sizes = sums.get_arguments(self.labels)
        split_count, split_size = self._reseed_splits
        lloyd.reseed_empty_clusters.launch(
            (problem_count, split_count, 1),
            self._reseed_config,
            (*tensors, centers, self._distances, self._flags),
            (*sizes, split_size),
            (block,),
        )
        config = BlockConfig(CENTER_BLOCK, block, 4, 1)
        launch_blocks(
            lloyd.compute_means,
            problem_count,
            center_count,
            config,
            (sums.origin, sums.values, centers, self._means, self._statistics),
            (center_count, feature_count, sums.replica_count),
            (self._is_spherical,),
        )
        results = centers, self.centers, self.mass, *self._operands
        launch_blocks(
            lloyd.advance_centers,
            problem_count,
            center_count,
            config,
            (search.origin, self._means, self._statistics, *results, *self._states, self._flags),
            (center_count, feature_count, feature_count * search.row_stride),
            (search.variant, self._is_spherical),
        )
        self._states = self._states[::-1]
