"""The whole table of distances, for callers that ask for it."""

import torch
from torch import Tensor

from rbf_torch.basis_functions import BASES
from rbf_torch.ops import allocation
from rbf_torch.ops.neighbors.metrics import compute_assigned_distances, unit_rows
from rbf_torch.ops.precision import Precision, cast_like, get_compute_dtype
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices

# Down to this share of the centres' extent, the product is right to 1e-7, or 1e-11 in float64.
RESOLVED = {torch.float32: 1e-4, torch.float64: 3e-3}


def all_distances(x: Tensor, centers: Tensor, metric: str) -> Tensor:
    """From rows `(N, D)` to centres `(k, D)`: `(N, k)`. NaN cells are left out."""
    centers = centers.to(get_compute_dtype(x.dtype))
    if metric == "manhattan" or x.isnan().any():
        first = torch.zeros(1, len(x), dtype=torch.long, device=x.device)
        columns = [
            compute_assigned_distances(x[None], c[None, None], first, metric, True)[0]
            for c in centers
        ]
        return cast_like(torch.stack(columns, 1), centers)
    if metric == "cosine":
        return all_distances(unit_rows(x), unit_rows(centers), "euclidean").square_() / 2
    return _euclidean(x, centers)


def _euclidean(x: Tensor, centers: Tensor) -> Tensor:
    """By a float64 product, and by differences for the rows where that has cancelled."""
    precision: Precision = "wide" if centers.dtype == torch.float32 else "product"
    if centers.is_mps:
        precision = "direct"
    parameters = RBFParameters(
        centers, centers.new_ones(1, 1), BASES["linear"], precision=precision
    )
    resolved = RESOLVED[centers.dtype] * (centers - centers.mean(0)).norm(dim=1).max()
    table = allocation.empty(centers, len(x), len(centers))
    for tile in make_row_slices(len(x), len(centers), centers.dtype, x.device):
        part = compute_activations(x[tile], parameters)
        if len(close := (part.amin(1) < resolved).nonzero()[:, 0]):
            part[close] = compute_activations(
                x[tile][close], parameters._replace(precision="direct")
            )
        table[tile] = part
    return table
