"""Solve −Δu = f on the unit square, with u = g on its edge, through the layer's second derivatives.

u is a weighted sum of bumps, so Δu is the same sum of the bumps' Laplacians, and the equation at
each point is one row of a least-squares problem for the weights.
"""

import math

import torch
from torch import Tensor

from rbf_torch import RBFLayer, functional

# Rows for the edge are scaled up to count as much as those with second derivatives.
EDGE_WEIGHT = 100.0


def exact(points: Tensor) -> Tensor:
    x, y = points.T
    return torch.sin(math.pi * x) * torch.sin(2 * math.pi * y) + x * y


def source(points: Tensor) -> Tensor:
    x, y = points.T
    return 5 * math.pi**2 * torch.sin(math.pi * x) * torch.sin(2 * math.pi * y)


def square(count: int, margin: float = 0.0) -> Tensor:
    side = torch.linspace(-margin, 1 + margin, count, dtype=torch.float64)
    return torch.cartesian_prod(side, side)


def main() -> None:
    centers = square(12, margin=0.15)
    layer = RBFLayer.from_centers(centers, sigma=0.2, learn_centers=False, learn_sigma=False)
    points = square(24)
    on_edge = ((points == 0) | (points == 1)).any(1)
    inside, edge = points[~on_edge], points[on_edge]

    hessians = torch.func.vmap(torch.func.jacfwd(torch.func.jacfwd(layer)))(inside)  # (N, M, 2, 2)
    laplacians = hessians.diagonal(dim1=2, dim2=3).sum(2)
    design = torch.cat([-laplacians, EDGE_WEIGHT * layer(edge)])
    weights = functional.lstsq(design, torch.cat([source(inside), EDGE_WEIGHT * exact(edge)]))

    unseen = square(101)
    error = (layer(unseen) @ weights)[:, 0] - exact(unseen)
    print(f"{len(centers)} centres, {len(inside)} points inside and {len(edge)} on the edge")
    print(f"largest error on a 101 x 101 grid: {error.abs().max():.1e}")


if __name__ == "__main__":
    main()
