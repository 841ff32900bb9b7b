"""The Euclidean nearest-centre search, for B problems at once."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from rbf_torch.ops import allocation
from rbf_torch.ops.matmul import prefers_onednn, product
from rbf_torch.ops.neighbors.cluster_sums import take
from rbf_torch.ops.neighbors.top_k import BLOCK, by_differences, highest
from rbf_torch.ops.precision import (
    cast_like,
    cast_to_float64,
    full_precision,
    get_compute_dtype,
    get_float64_device,
)
from rbf_torch.ops.tiling import get_tile_bytes, get_tile_row_count, make_row_slices

# Below this depth, blocks that stay in one cache gain more than oneDNN's wider registers do.
ONEDNN_DEPTH = 32
# So few rows make one block, which takes fewer calls.
FEW_ROWS = 2048
# Lifted rows are kept between searches while they take no more than this many tiles.
KEPT_TILES = 16
# A search without rechecks is trusted while its rounding error is this far below the distances.
TRUSTED_ERROR = 1e-3
# Up to this many differences, doubtful rows skip the float64 product and are settled directly.
FEW_DIFFERENCES = 2**18


class Search:
    """Rows `(B, N, D)`, prepared once and searched for any number of sets of centres.

    A row's score for a centre is x·c − ‖c‖² / 2, taken about `origin`, `(B, 1, D)`.
    """

    def __init__(self, x: Tensor, origin: Tensor, reused: bool = True) -> None:
        self.x, self.origin = x, origin.to(get_compute_dtype(origin.dtype))
        problems, self._count, depth = x.shape
        is_blocked = x.is_cpu and self._count > BLOCK and problems * self._count > FEW_ROWS
        self._block = BLOCK if is_blocked else max(self._count, 1)
        self._padded = -(-self._count // self._block) * self._block
        # Bounds the error of a difference of scores, as a share of ‖x‖² + ‖x − c‖².
        self._rounding = (8 + 2 * math.sqrt(depth)) * torch.finfo(self.origin.dtype).eps
        self._norms = self.origin.new_empty(problems, self._count)
        self._has_norms = self.needs_rechecks = False
        self._least_trusted: Tensor | None = None
        self.kept: Tensor | None = None
        size = problems * self._count * (depth + 1) * self.origin.element_size()
        self._keeps = reused and size <= KEPT_TILES * get_tile_bytes(x.device)

    def quick(self, centers: Tensor) -> tuple[Tensor, Tensor]:
        """Labels and squared distances, `(B, N)`, where a near tie may go either way."""
        if not self.needs_rechecks:
            (labels,), (scores,) = self.rank_centers(centers, 1, 1)
            if self._trusts(distances := self.distances(scores)):
                return labels, distances
        labels = self.exact(centers)[0]
        return labels, cast_like(squared_distances(self.x, centers, labels), self.origin)

    def exact(self, centers: Tensor, count: int = 1) -> Tensor:
        """The `count` nearest centres, `(count, B, N)`. Ties go to the lower index, NaN to −1."""
        ranked, scores = self.rank_centers(centers, count, min(count + 1, centers.shape[1]))
        bound = self.distances(scores[-1]).add_(self._norms).mul_(self._rounding)
        # Written so that NaN and overflow count as doubt.
        sure = bound < math.inf
        for first, second in pairwise(scores):
            sure &= first - second > bound
        labels, doubtful = torch.stack(ranked), ~sure
        for problem in doubtful.any(1).nonzero()[:, 0].tolist():
            rows = doubtful[problem].nonzero()[:, 0]
            labels[:, problem, rows] = self._rechecked(problem, rows, centers[problem], count)
        return labels

    def compute_distances(self, centers: Tensor, labels: Tensor) -> Tensor:
        """Return each row's squared distance to its centre, `(B, N)`, in float64."""
        return squared_distances(self.x, centers, labels)

    def _trusts(self, distances: Tensor) -> bool:
        if self._least_trusted is None:
            self._least_trusted = self._norms.sum(1) * (self._rounding / TRUSTED_ERROR)
        self.needs_rechecks = not all((distances.sum(1) >= self._least_trusted).tolist())
        return not self.needs_rechecks

    def columns(self, centers: Tensor) -> Tensor:
        """`(B, k, D + 1)`, whose product with `[x − origin, 1]` is the scores."""
        shifted = (centers - self.origin).to(self.origin.dtype)
        return torch.cat([shifted, (shifted * shifted).sum(2, keepdim=True).mul_(-0.5)], 2)

    def distances(self, scores: Tensor) -> Tensor:
        """Squared distances from each row's score, `(B, N)`, once the rows have been searched."""
        return torch.add(self._norms, scores, alpha=-2).clamp_min_(0)

    def _rechecked(self, problem: int, rows: Tensor, centers: Tensor, count: int) -> Tensor:
        centers, found = cast_to_float64(centers), []
        for tile in make_row_slices(len(rows), self.x.shape[2], torch.float64, centers.device):
            x = cast_to_float64(self.x[problem, rows[tile]])
            if self.origin.dtype == torch.float64 or len(x) * centers.numel() <= FEW_DIFFERENCES:
                found.append(by_differences(x, centers, count))
            else:
                search = Search(x[None], cast_to_float64(self.origin[problem, None]), reused=False)
                found.append(search.exact(centers[None], count)[:, 0])
        return torch.cat(found, 1).to(rows.device)

    def lift_rows(self, problems: slice, rows: slice) -> Tensor:
        """`[x − origin, 1]` for a tile, padded with rows at the origin to whole blocks."""
        if self.kept is not None:
            return self.kept[problems, rows]
        x = self.x[problems, rows]
        lifted = allocation.empty(self.origin, x.shape[0], rows.stop - rows.start, x.shape[2] + 1)
        centered = torch.sub(x, self.origin[problems], out=lifted[:, : x.shape[1], :-1])
        lifted[:, x.shape[1] :] = 0
        lifted[..., -1] = 1
        if not self._has_norms:
            self._norms[problems, rows] = torch.linalg.vector_norm(centered, dim=2).square_()
        return lifted

    def _tiles(self, n_centers: int) -> list[tuple[slice, slice]]:
        """Whole problems while they fit in a tile, and otherwise runs of one problem's rows."""
        width = max(n_centers // 2, self.x.shape[2] // 2, 8)
        step = get_tile_row_count(width, self.origin.dtype, self.x.device)
        if self.x.is_cpu:
            step = max(step // self._block, torch.get_num_threads()) * self._block
        together = max(step // max(self._padded, 1), 1)
        return [
            (slice(first, first + together), slice(start, min(start + step, self._padded)))
            for first in range(0, self.x.shape[0], together)
            for start in range(0, self._padded, step)
        ]

    def rank_centers(
        self, centers: Tensor, n_labels: int, n_scores: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The best `n_labels` centres and the best `n_scores` scores, each `(B, N)`."""
        if self._keeps and self.kept is None:
            self.kept = self.lift_rows(slice(None), slice(0, self._padded))
        columns = self.columns(centers)
        tiles, shape = self._tiles(centers.shape[1]), (self.x.shape[0], self._padded)
        kinds = [torch.long] * n_labels + [columns.dtype] * n_scores
        found = (
            []
            if len(tiles) == 1
            else [allocation.empty(columns, *shape, dtype=kind) for kind in kinds]
        )
        buffer = columns.new_empty(0)
        with full_precision(self.x.device):
            for problems, rows in tiles:
                lifted = self.lift_rows(problems, rows)
                # The scores get no name: kept past the next product, they cost it fresh pages.
                best = highest(self._scores(columns[problems], lifted, buffer), n_labels, n_scores)
                parts = [part.view(lifted.shape[:2]) for part in best]
                if len(tiles) == 1:
                    found = parts
                    break
                for whole, part in zip(found, parts):
                    whole[problems, rows] = part
        self._has_norms = True
        if self._padded > self._count:
            found = [whole[:, : self._count] for whole in found]
        return found[:n_labels], found[n_labels:]

    def _scores(self, columns: Tensor, lifted: Tensor, buffer: Tensor) -> Tensor:
        """`(blocks, k, rows in a block)`, perhaps in `buffer`, which grows to fit."""
        problems, count, depth = lifted.shape
        if problems == 1 and depth >= ONEDNN_DEPTH and prefers_onednn(columns[0], count, count):
            return product(columns[0], lifted[0], n_rows=count)[None]
        if count > self._block:
            lifted = lifted.reshape(-1, self._block, depth)
            columns = columns[:, None].expand(-1, count // self._block, -1, -1).flatten(0, 1)
        shape = (*columns.shape[:2], lifted.shape[1])
        return torch.bmm(columns, lifted.mT, out=buffer.resize_(shape))


def residuals(x: Tensor, centers: Tensor, labels: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Tiles of `x − centers[labels]`, `(B, n, D)`, in the wider of their dtypes."""
    centers = centers.to(
        get_compute_dtype(torch.promote_types(x.dtype, centers.dtype))
    ).contiguous()
    for tile in make_row_slices(x.shape[1], len(x) * x.shape[2], centers.dtype, x.device):
        own = take(centers, labels[:, tile].clamp(min=0))
        yield tile, torch.sub(x[:, tile], own, out=own)


def squared_distances(x: Tensor, centers: Tensor, labels: Tensor) -> Tensor:
    """From each row to its own centre, `(B, N)`, in float64 and free of cancellation."""
    norms = torch.empty(labels.shape, dtype=torch.float64, device=get_float64_device(x.device))
    for tile, difference in residuals(x, centers, labels):
        norms[:, tile] = torch.linalg.vector_norm(difference, dim=2).to(norms.device)
    return norms.square_()
