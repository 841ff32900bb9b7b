"""A quicker search for centres that move little: each row looks only near its last centre."""

import torch
from torch import Tensor

from rbf_torch.ops import allocation
from rbf_torch.ops.neighbors.row_candidates import RowCandidates
from rbf_torch.ops.neighbors.search import Search
from rbf_torch.ops.neighbors.top_k import first_maximum
from rbf_torch.ops.precision import full_precision
from rbf_torch.ops.tiling import make_row_slices

# A cluster's neighbours are as many as hold the second centre of this share of some probe rows.
# At 0.97 MNIST ended 0.07% higher; with a fixed 16 neighbours, data without structure 1% higher.
COVERED = 0.99
PROBES = 512
MIN_NEIGHBORS = 8
# A neighbour costs two to three times what a centre costs in a full search.
MAX_NEIGHBOR_SHARE = 1 / 4
# Below this k · (D + 12), a full search costs a row less than reordering it does.
MIN_WORK = 3000
MIN_PAIRS = 2**22
# Clusters are padded to whole blocks of about a third of their mean size.
BLOCK_RANGE = (32, 256)
# After this many searches, one is made in full, for the rows that have strayed.
SEARCHES_PER_GROUPING = 10
# From this k · D, each row's own candidates are cheaper than this fraction of the centres. They are
# renewed sooner, and after the first searches they no longer show whether a fit has converged.
MIN_ROW_CANDIDATE_WORK, MAX_WIDE_NEIGHBOR_FRACTION = 2**14, 1 / 16
SEARCHES_PER_RANKING, FRESH_SEARCHES = 6, 3


class NearbySearch:
    """`Search.quick` for one problem, where no row gets a centre farther than its last one."""

    def __init__(self, search: Search, after_jump: bool = False) -> None:
        """`after_jump`, the first search is made in full, and too few follow to repay a ranking."""
        self.search, self._age, self._may_rank = search, -int(after_jump), not after_jump
        self._filter: _Blocks | RowCandidates | None = None

    def quick(self, centers: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`labels`, `(1, N)`, are those that the last search gave."""
        is_ranked = isinstance(self._filter, RowCandidates)
        if self._age in (0, SEARCHES_PER_RANKING if is_ranked else SEARCHES_PER_GROUPING):
            self._filter, self._age = None, 0
            self._filter = self._make_filter(centers, labels)
        self._age += 1
        if self._age == SEARCHES_PER_GROUPING:
            self._filter = None
        return (self._filter or self.search).quick(centers)

    def discard_stale_candidates(self) -> bool:
        """Return whether the last search may have missed much. The next one is then in full."""
        if is_stale := isinstance(self._filter, RowCandidates) and self._age > FRESH_SEARCHES:
            self._age = 0
        return is_stale

    def _make_filter(self, centers: Tensor, labels: Tensor) -> "_Blocks | RowCandidates | None":
        (problems, n_rows, depth), count = self.search.x.shape, centers.shape[1]
        is_large = count * (depth + 12) >= MIN_WORK and n_rows * count >= MIN_PAIRS
        is_large &= count * MAX_NEIGHBOR_SHARE >= MIN_NEIGHBORS
        if not (is_large and problems == 1 and centers.is_cpu) or self.search.needs_rechecks:
            return None
        can_rank = self._may_rank and count * depth >= MIN_ROW_CANDIDATE_WORK
        max_count = count * (MAX_WIDE_NEIGHBOR_FRACTION if can_rank else MAX_NEIGHBOR_SHARE)
        if (neighbors := _neighbors(self.search, centers, max_count)) is not None:
            return _Blocks(self.search, labels[0], neighbors)
        return RowCandidates(self.search, centers) if can_rank else None


class _Blocks:
    """The rows in order of their cluster, in blocks that each have one list of candidates."""

    def __init__(self, search: Search, labels: Tensor, neighbors: Tensor) -> None:
        least, most = BLOCK_RANGE
        third = len(labels) // len(neighbors) // 3
        self.search, self.size = search, min(max(2 ** third.bit_length() // 2, least), most)
        counts = torch.bincount(labels, minlength=len(neighbors))
        padding = -counts % self.size
        self.candidates = neighbors.repeat_interleave((counts + padding) // self.size, 0)
        own, order = labels.int().sort(stable=True)
        places = (padding.cumsum(0) - padding).index_select(0, own)
        places += torch.arange(len(labels), device=labels.device)
        self.rows = order.new_zeros(len(self.candidates) * self.size).scatter_(0, places, order)
        self.places = torch.empty_like(order).scatter_(0, order, places)
        self.kept = None if search.kept is None else allocation.selected(search.kept[0], self.rows)

    def quick(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        columns = self.search.columns(centers)[0]
        labels = self.rows.new_empty(len(self.candidates), self.size)
        scores = columns.new_empty(labels.shape)
        width = self.size * max(self.candidates.shape[1], columns.shape[1])
        with full_precision(columns.device):
            for tile in make_row_slices(len(labels), width, columns.dtype, columns.device):
                candidates = self.candidates[tile]
                own = columns.index_select(0, candidates.flatten()).view(*candidates.shape, -1)
                scores[tile], best = first_maximum(self._scores(own, tile))
                torch.gather(candidates, 1, best, out=labels[tile])
        labels, scores = (part.view(-1).index_select(0, self.places) for part in (labels, scores))
        return labels[None], self.search.distances(scores[None])

    def _scores(self, columns: Tensor, blocks: slice) -> Tensor:
        rows, shape = slice(blocks.start * self.size, blocks.stop * self.size), (-1, self.size)
        if self.kept is not None:
            return torch.bmm(columns, self.kept[rows].unflatten(0, shape).mT)
        x, origin = self.search.x[0].index_select(0, self.rows[rows]), self.search.origin[0]
        x = (x.sub_(origin) if x.dtype == origin.dtype else x - origin).to(origin.dtype)
        return torch.bmm(columns[..., :-1], x.unflatten(0, shape).mT).add_(columns[..., -1:])


def _neighbors(search: Search, centers: Tensor, max_count: float) -> Tensor | None:
    """The centres nearest to each, itself included, `(k, n)`; None if n exceeds `max_count`."""
    n_rows, count = search.x.shape[1], centers.shape[1]
    columns = search.columns(centers)[0]
    points = torch.nn.functional.pad(columns[:, :-1], (0, 1), value=1.0)
    probes = Search(search.x[:, :: max(n_rows // PROBES, 1)], search.origin, reused=False)
    first, second = probes.exact(centers, 2).clamp_(min=0)[:, 0]
    with full_precision(columns.device):
        scores = points[first] @ columns.T
        ranks = (scores >= scores.gather(1, second[:, None])).sum(1)
        needed = max(int(ranks.kthvalue(int(COVERED * len(ranks))).values), MIN_NEIGHBORS)
        if needed > max_count:
            return None
        found = []
        for tile in make_row_slices(count, count, columns.dtype, columns.device):
            scores = points[tile] @ columns.T
            scores.diagonal(tile.start).fill_(torch.inf)
            found.append(scores.topk(needed, sorted=False).indices)
    return torch.cat(found)
