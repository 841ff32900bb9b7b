"""The best few of a table of scores or distances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.ops import allocation
from rbf_torch.ops.matmul import product
from rbf_torch.ops.tiling import make_row_slices

# Scores are laid out as blocks of centres × BLOCK rows, each in one core's cache. 256 rows gave
# 0.26 ns a score at D = 9 and k = 512, against 0.39 for 64 rows and 0.41 for one plain product.
BLOCK = 256
# With this many values for each place, `topk` keeps a heap that seldom changes.
RANKED_PER_PLACE = 128


def highest(scores: Tensor, n_labels: int, n_scores: int) -> list[Tensor]:
    """The indices of the highest `n_labels` along axis 1, then the highest `n_scores` values."""
    labels: list[Tensor] = []
    values = []
    for place in range(n_scores):
        if labels:
            scores.scatter_(1, labels[-1].unsqueeze(1), -math.inf)
        if place < n_labels:
            value, index = first_maximum(scores)
            labels.append(index)
        values.append(value if place < n_labels else scores.amax(1))
    return labels + values


def first_maximum(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(1)`. On a CPU, channels-last pooling does that six to twenty times faster."""
    blocks, count, rows = scores.shape
    if not scores.is_cpu or rows < 32:
        return scores.max(1)
    # Threads share the columns of the image. A power of two of them spares a division.
    across = 1 if rows % BLOCK else math.gcd(rows // BLOCK, 2**16)
    image = scores.view(blocks, count, across, -1).permute(0, 3, 1, 2)
    value, index = F.max_pool2d_with_indices(image, (count, 1))
    if across == 1:
        return value.view(blocks, rows), index.view(blocks, rows)
    value, index = (part.permute(0, 2, 3, 1).reshape(blocks, rows) for part in (value, index))
    return value, index >> across.bit_length() - 1


def by_differences(x: Tensor, centers: Tensor, count: int, p: float = 2.0) -> Tensor:
    """The `count` nearest centres, `(count, N)`, from the differences themselves in the p-norm."""
    labels = x.new_empty(count, len(x), dtype=torch.long)
    for tile in make_row_slices(len(x), len(centers), x.dtype, x.device):
        distances = torch.cdist(x[tile], centers, p, "donot_use_mm_for_euclid_dist")
        labels[:, tile] = lowest(distances, count)
    return labels


def lowest(distances: Tensor, count: int) -> Tensor:
    """Columns of each row's `count` lowest values, `(count, N)`; −1 where none is finite."""
    found = []
    for place in range(count):
        value, index = distances.min(1)
        found.append(torch.where(value.isfinite(), index, -1))
        if place + 1 < count:
            distances = distances.scatter(1, index[:, None], math.inf)
    return torch.stack(found)


def nearest_of_many(probes: Tensor, x: Tensor, count: int) -> Tensor:
    """For a few `probes`, `(n, D)`, their `count` nearest rows of centred `x`, `(n, count)`.

    The arithmetic is that of the probes' dtype, and near ties may go either way.
    """
    tiles = make_row_slices(len(x), len(probes), probes.dtype, x.device, RANKED_PER_PLACE * count)
    buffer = allocation.empty(probes, len(probes) * tiles[0].stop)
    lifted, found = F.pad(probes, (0, 1), value=-0.5), []
    for tile in tiles:
        rows = x[tile].to(probes.dtype)
        columns = torch.cat([rows, rows.square().sum(1, keepdim=True)], 1)
        scores = product(lifted, columns, buffer[: len(probes) * len(rows)].view(len(probes), -1))
        values, indices = scores.topk(min(count, len(rows)), sorted=False)
        found.append((values, indices + tile.start))
    values, indices = (torch.cat(parts, 1) for parts in zip(*found))
    return indices.gather(1, values.topk(count).indices)
