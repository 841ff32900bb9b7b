"""A quicker search in many dimensions: each row is compared with its few nearest centres."""

import warnings
from functools import cache

import torch
from torch import Tensor

from rbf_torch.ops.neighbors.search import Search
from rbf_torch.ops.tiling import make_row_slices

# Two more made a pass a third slower, and saved no full search.
CANDIDATE_COUNT = 4


class RowCandidates:
    """The centres that were nearest to each row of one problem in a full search."""

    def __init__(self, search: Search, centers: Tensor) -> None:
        self.search = search
        labels = search.rank_centers(centers, CANDIDATE_COUNT, CANDIDATE_COUNT)[0]
        # A sparse matrix needs them in ascending order, which also gives ties to the lower index.
        self.candidates = torch.stack([part[0].int() for part in labels], 1).sort(1).values
        _silence_sparse_warning()

    def quick(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        """`Search.quick` among the candidates."""
        columns, row_count = self.search.columns(centers)[0], len(self.candidates)
        scores = columns.new_zeros(row_count, CANDIDATE_COUNT)
        for tile in make_row_slices(row_count, columns.shape[1], columns.dtype, columns.device):
            rows, indices = (
                self.search.lift_rows(slice(None), tile)[0],
                self.candidates[tile].flatten(),
            )
            offsets = torch.arange(
                0, len(indices) + 1, CANDIDATE_COUNT, dtype=indices.dtype, device=rows.device
            )
            pattern = torch.sparse_csr_tensor(
                offsets,
                indices,
                scores[tile].flatten(),
                (len(rows), len(columns)),
                device=rows.device,
                check_invariants=False,
            )
            # Gathering the candidates for a batched product takes twice as long.
            scores[tile] = (
                torch.sparse.sampled_addmm(pattern, rows, columns.T).values().view(len(rows), -1)
            )
        best_scores, positions = scores.max(1, keepdim=True)
        return self.candidates.gather(1, positions).long().T, self.search.distances(best_scores.T)


@cache
def _silence_sparse_warning() -> None:
    """The first sparse tensor of a process warns that their support is in beta."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
