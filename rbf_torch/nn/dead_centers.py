"""Finding the centres that no row reaches, and moving them back into the data."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from rbf_torch import basis_functions, checks
from rbf_torch.batches import Source
from rbf_torch.cluster.seeding import greedy_seeds
from rbf_torch.nn.shapes import split_groups
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices
from rbf_torch.sampling import sample_rows

CANDIDATES_PER_CENTER = 16


@torch.no_grad()
def find_dead_centers(source: Source, parameters: RBFParameters, threshold: float) -> Tensor:
    """Return a mask of the centres at which a Gaussian of their width is at most `threshold`."""
    threshold = checks.check_number("threshold", threshold, maximum=1.0)
    centers, power = parameters.centers, 1 if parameters.has_covariances else -1
    width = parameters.sigma * parameters.basis.width**power
    gaussian = RBFParameters(centers, width, basis_functions.BASES["gaussian"])
    peak = centers.new_zeros(centers.shape[:-1], dtype=parameters.dtype)
    for x in iterate_tiles(source, centers):
        phi = compute_activations(split_groups(x, centers.shape[:-2].numel()), gaussian)
        peak = peak.maximum(phi.amax(-2))
    return peak <= threshold


def iterate_tiles(source: Source, centers: Tensor) -> Iterator[Tensor]:
    """Yield the rows of positive weight, in tiles whose activations fit the budget."""
    row_count, dtype = 0, get_compute_dtype(centers.dtype)
    for chunk in source:
        x, _, weight = chunk.to(centers.device)
        x = x if weight is None else x[weight > 0]
        row_count += len(x)
        for rows in make_row_slices(len(x), centers.shape[:-1].numel(), dtype, x.device):
            yield x[rows]
    checks.check_nonempty(row_count)


def reseed_centers(
    centers: Tensor, is_dead: Tensor, source: Source, generator: Generator
) -> Tensor:
    """Return `centers` with the dead ones chosen anew, as k-means++ would after the others."""
    center_count, feature_count = centers.shape[-2:]
    rows = sample_rows(source, CANDIDATES_PER_CENTER * center_count, generator).rows
    x = rows.to(centers.device).x.to(get_compute_dtype(centers.dtype))
    reseeded = centers.detach().clone(memory_format=torch.contiguous_format)
    groups = reseeded.view(-1, center_count, feature_count), is_dead.view(-1, center_count)
    for points, mask, group_rows in zip(*groups, x.split(feature_count, 1)):
        if mask.any():
            active_centers = None if mask.all() else points[~mask][None].to(x.dtype)
            seeds = greedy_seeds(group_rows[None], None, int(mask.sum()), generator, active_centers)
            points[mask] = seeds[0].to(points.dtype)
    return reseeded
