"""How unusual a row is, and how far off its prediction is likely to be."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

from rbf_torch.fitting.scaling import clip_outlying_cells, find_varying_columns
from rbf_torch.ops.neighbors.metrics import nearest, nearest_without_sync
from rbf_torch.ops.neighbors.search import squared_distances
from rbf_torch.ops.precision import cast_like, cast_to_float64
from rbf_torch.randomness import sample_indices

# Points against which novelty is measured, so that it costs about as much as a prediction.
MAX_REFERENCES = 2048
# Novelty is 1 at this quantile of the training rows.
NOVELTY_QUANTILE = 0.95


class Uncertainty(nn.Module):
    """Works on scaled inputs and targets, before the projection, which may ignore a direction."""

    references: Tensor
    unit: Tensor
    noise: Tensor
    spread: Tensor

    def __init__(self, n_references: int, n_features: int, n_outputs: int, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("references", like.new_zeros(n_references, n_features))
        self.register_buffer("unit", like.new_ones(n_features))
        self.register_buffer("noise", like.new_ones(n_outputs))
        self.register_buffer("spread", like.new_ones(n_outputs))

    def novelty(self, z: Tensor) -> Tensor:
        rows = (z / self.unit).reshape(-1, z.shape[-1])
        labels = nearest_without_sync(
            rows.detach()[None], self.references[None], "euclidean", False
        )[0]
        return (rows - self.references[labels]).norm(dim=1).view(z.shape[:-1])

    def compute_std(self, novelty: Tensor, scale: Tensor | None) -> Tensor:
        """Return the noise times its relative `scale`, which by default grows with `novelty`."""
        novelty = novelty.unsqueeze(-1)
        # From novelty 1 to 4, half of the target's own variance is added. Neither root may reach 0,
        # where its gradient is not finite.
        excess = ((novelty - 1) / 3).clamp(0.0, 1 / torch.finfo(novelty.dtype).eps)
        scale = compute_growth(novelty) if scale is None else scale * compute_growth(excess)
        noise = (self.noise * scale).clamp(min=torch.finfo(self.noise.dtype).tiny)
        return torch.hypot(noise, self.spread * excess / compute_growth(excess))

    def learn(self, z: Tensor, keeps_rows: bool) -> Tensor:
        """Set the references from the shuffled training rows `z`, `(N, D)`.

        They are means of about four neighbouring rows, or with `keeps_rows` the rows themselves.
        Returns the novelty, `(N,)`, that each row would have if it had been left out.
        """
        max_count = min(MAX_REFERENCES, max(2**20 // z.shape[1], 64))
        low, high = clip_outlying_cells(z).aminmax(dim=0)
        unit = torch.where(find_varying_columns(z + 1).to(z.device), high - low, 1.0)
        distinct, groups, copy_counts = (z / unit).unique(
            dim=0, return_inverse=True, return_counts=True
        )
        if keeps_rows or len(distinct) == 1:
            references = distinct[groups[:max_count].unique()]
            distances = _measure_distances(distinct, references)
            left_out = torch.where(distances[0] > 0, distances[0], distances[1])
        else:
            count = min(max(len(distinct) // 4, 1), max_count)
            references, left_out = _average_neighbors(distinct, groups[:count].unique())
            distances = _measure_distances(distinct, references)
        threshold = compute_upper_bounds(left_out[groups, None], [NOVELTY_QUANTILE])[0, 0]
        threshold = torch.where(threshold > 0, threshold, 1.0)
        self.unit, self.references = unit * threshold, references / threshold
        # A point that the data visits again and again is a reference with or without one visit.
        return torch.where(copy_counts > 1, distances[0], left_out)[groups] / threshold

    def calibrate(self, errors: Tensor, weight: Tensor | None) -> None:
        """Set the noise so that ±1.645 of it covers 90% of the scaled `errors`, `(n, T)`."""
        bound = compute_upper_bounds(errors.abs(), [0.9], weight)[0]
        self.noise = (bound / NormalDist().inv_cdf(0.95)).clamp(min=torch.finfo(bound.dtype).tiny)


def _measure_distances(rows: Tensor, references: Tensor) -> Tensor:
    """Return the distances to the nearest and the second-nearest reference, `(2, N)`."""
    labels = nearest(rows[None], references[None], min(2, len(references)))
    squares = [squared_distances(rows[None], references[None], labels[i])[0] for i in (0, -1)]
    return cast_like(torch.stack(squares).sqrt(), rows)


def _average_neighbors(rows: Tensor, seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means of the distinct `rows` that are nearest to each of `rows[seeds]`.

    Also returns each row's distance to the nearest mean, had it been left out of its own.
    """
    labels = nearest(rows[None], rows[seeds][None])[0, 0]
    # The mean of a seed that is alone would be that row, so it joins another group.
    seeds = seeds[labels.bincount(minlength=len(seeds)) > 1]
    labels = nearest(rows[None], rows[seeds][None])[0, 0]
    sizes, values = labels.bincount(), cast_to_float64(rows)
    sums = values.new_zeros(len(seeds), rows.shape[1]).index_add_(
        0, labels.to(values.device), values
    )
    means = cast_like(sums, rows) / sizes[:, None]
    own = (rows - means[labels]).norm(dim=1) * (sizes / (sizes - 1))[labels]
    if len(means) == 1:
        return means, own
    first, second = nearest(rows[None], means[None], 2)[:, 0]
    other = (rows - means[torch.where(first == labels, second, first)]).norm(dim=1)
    return means, own.minimum(other)


def compute_upper_bounds(
    values: Tensor, levels: list[float], weight: Tensor | None = None
) -> Tensor:
    """Return conformal bounds, `(levels, T)`, on a further row of `values`, `(n, T)`."""
    columns, order = values.T.contiguous().sort(1)
    weights = (
        torch.ones_like(columns) if weight is None else (weight / weight.max()).to(columns)[order]
    )
    # The slack decides the ties that equal weights give, whatever the rounding.
    exceedances = [max(1 + 1e-6 - level * (len(values) + 1) / len(values), 0.0) for level in levels]
    return columns.gather(
        1, sample_indices(weights, columns.new_tensor(exceedances).repeat(len(columns), 1))
    ).T


def compute_growth(novelty: Tensor) -> Tensor:
    """Return the factor by which errors grow where rows are sparse."""
    return torch.hypot(novelty, torch.ones_like(novelty))
