"""Launches the kernels of the nearest-centre search and of the sums for each cluster."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops.kernels.launcher import BlockConfig, Kernel, count_blocks, pad_size
from rbf_torch.ops.kernels.neighbors import assignment, points, sums
from rbf_torch.ops.kernels.neighbors.points import Variant

POINT_ALIGNMENT = points.POINT_ALIGNMENT.value
# Up to this D three terms fit in a short product. Few features leave small gaps between scores.
MAX_THREE_TERM_FEATURES = 10
MAX_FEATURE_BLOCK = 64
# The sums are spread over about this many table rows, in at most MAX_REPLICA_COUNT replicas.
TABLE_ROW_COUNT = 1024
MAX_REPLICA_COUNT = 16

# For K up to 64, up to 128 and beyond.
ASSIGN_CONFIGS = BlockConfig(128, 64, 4, 3), BlockConfig(128, 64, 4, 3), BlockConfig(128, 64, 8, 3)
# The rows that a program scans, and the elements of those that it handles at a time.
RESOLVE_BLOCK = (256, 2048)
SUMS_BLOCK = (256, 1024)
POINT_BLOCK_ELEMENTS = 2048


@cache
def get_variant(feature_count: int) -> Variant:
    term_count = 3 if feature_count <= MAX_THREE_TERM_FEATURES else 1
    return _make_variant(pad_size(feature_count * term_count, MAX_FEATURE_BLOCK), term_count)


@cache
def _make_variant(depth: int, term_count: int) -> Variant:
    return Variant(depth, term_count, min(depth, MAX_FEATURE_BLOCK))


def launch_blocks(
    kernel: Kernel, problem_count: int, count: int, config: BlockConfig, *arguments: Any
) -> None:
    """Launch one program for each block of `config.outer` of each problem's `count` points."""
    kernel.launch((problem_count * count_blocks(count, config.outer), 1, 1), config, *arguments)


class KernelSearch:
    """The twin of `Search`, for rows `(B, N, D)` of any dtype and float32 centres.

    Its labels are always exact, and it never waits for the device.
    """

    def __init__(self, x: Tensor, origin: Tensor) -> None:
        self.problem_count, self.row_count, self.feature_count = x.shape
        self.row_stride = int(x.stride(0) != 0 and self.problem_count > 1)
        if self.problem_count > 1 and not self.row_stride:
            x, origin = x[:1], origin[:1]
        self.x, self.origin = x.contiguous(), origin.contiguous()
        self.variant = get_variant(self.feature_count)
        self._rows = self.prepare_operands(self.x, True)
        self._candidates = x.new_empty(self.problem_count * self.row_count * 2, dtype=torch.long)

    def quick(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels and the float32 squared distances, `(B, N)` each."""
        labels = self.exact(centers)[0]
        return labels, self.compute_distances(centers, labels).float()

    def exact(self, centers: Tensor, count: int = 1, excluded: Tensor | None = None) -> Tensor:
        """Return the nearest one or two centres, `(count, B, N)`, other than `excluded`."""
        centers = centers.contiguous()
        operands, ranked = self.prepare_operands(centers), []
        for _ in range(count):
            labels = self.x.new_empty(1, self.problem_count, self.row_count, dtype=torch.long)
            self.assign_rows(centers, operands, labels, excluded)
            ranked.append(excluded := labels)
        return ranked[0] if count == 1 else torch.cat(ranked)

    def compute_distances(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Return each row's squared distance to its centre, `(B, N)`, in float64."""
        out, block = self.x.new_empty(labels.shape, dtype=torch.float64), self.variant.feature_block
        launch_blocks(
            points.store_distances,
            self.problem_count,
            self.row_count,
            BlockConfig(POINT_BLOCK_ELEMENTS // block, block),
            (self.x, centers.contiguous(), labels.contiguous(), out),
            self.get_sizes(centers.shape[1]),
        )
        return out

    def get_sizes(self, center_count: int) -> tuple[int, int, int, int]:
        return self.row_count, center_count, self.feature_count, self.row_stride

    def prepare_operands(self, values: Tensor, are_rows: bool = False) -> tuple[Tensor, Tensor]:
        """Return the operands and the coefficients of contiguous rows or centres."""
        problem_count, count, feature_count = values.shape
        slot_count, block = (
            count_blocks(count, POINT_ALIGNMENT) * POINT_ALIGNMENT,
            self.variant.feature_block,
        )
        operands = values.new_empty(
            problem_count * slot_count * self.variant.depth, dtype=torch.float16
        )
        coefficients = values.new_empty(problem_count * slot_count * 2, dtype=torch.float32)
        launch_blocks(
            points.prepare_points,
            problem_count,
            slot_count,
            BlockConfig(POINT_BLOCK_ELEMENTS // block, block),
            (values, self.origin, operands, coefficients),
            (count, feature_count, feature_count * self.row_stride),
            (self.variant, are_rows),
        )
        return operands, coefficients

    def assign_rows(
        self,
        centers: Tensor,
        operands: tuple[Tensor, Tensor],
        labels: Tensor,
        excluded: Tensor | None = None,
        is_done: Tensor | None = None,
    ) -> None:
        variant, center_count = self.variant, centers.shape[1]
        launch_blocks(
            assignment.assign_rows,
            self.problem_count,
            self.row_count,
            ASSIGN_CONFIGS[(variant.depth > 64) + (variant.depth > 128)],
            (*self._rows, *operands, excluded, labels, self._candidates, is_done),
            (self.row_count, center_count, self.row_stride),
            (variant,),
        )
        launch_blocks(
            assignment.resolve_ambiguous_rows,
            self.problem_count,
            self.row_count,
            BlockConfig(RESOLVE_BLOCK[0], min(RESOLVE_BLOCK[1] // variant.feature_block, 32), 4, 1),
            (self.x, centers, excluded, labels, self._candidates),
            self.get_sizes(center_count),
            (variant.feature_block,),
        )


class ClusterSums:
    """Float64 totals about `origin`, `(B, 1, D)`, of the rows of a search in each of k clusters.

    Additions are atomic, so their order, and the last bits of the totals, vary between runs.
    """

    def __init__(
        self, search: KernelSearch, weight: Tensor | None, origin: Tensor, center_count: int
    ) -> None:
        self.search, self.center_count = search, center_count
        shape = search.problem_count, search.row_count
        self.origin = origin.contiguous()
        self.weight = None if weight is None else weight.expand(shape).contiguous()
        self.replica_count = min(
            count_blocks(TABLE_ROW_COUNT, center_count * shape[0]), MAX_REPLICA_COUNT
        )
        column_count = search.feature_count + sums.EXTRA_COLUMN_COUNT.value
        self.values = search.x.new_zeros(
            shape[0], self.replica_count, center_count, column_count, dtype=torch.float64
        )
        self.summed_labels = search.x.new_full(shape, -1, dtype=torch.int32)

    def get_arguments(self, labels: Tensor) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        tensors = self.search.x, self.origin, self.weight, labels, self.summed_labels, self.values
        return tensors, (*self.search.get_sizes(self.center_count), self.replica_count)

    def update(self, labels: Tensor) -> None:
        search, block = self.search, self.search.variant.feature_block
        config = BlockConfig(SUMS_BLOCK[0], min(SUMS_BLOCK[1] // block, 32), 4, 1)
        launch_blocks(
            sums.update_sums,
            search.problem_count,
            search.row_count,
            config,
            *self.get_arguments(labels),
            (block,),
        )

    def compute_totals(self) -> tuple[Tensor, Tensor]:
        """Return Σ weight · (x − origin), `(B, k, D)`, and Σ weight, `(B, k, 1)`."""
        table, feature_count = self.values.sum(1), self.search.feature_count
        # A cluster that has lost all its rows keeps none of their rounding.
        table *= table[..., feature_count + sums.ROW_COUNT.value, None] > 0
        return table[..., :feature_count], table[..., feature_count + sums.MASS.value, None]
