"""Fit the signed distance of a tilted box with rotated centres that are added and removed.

After each round of training, the centres that contribute least are removed, and new ones are added
at rows with large errors. One optimizer runs throughout.
"""

import math

import torch
from torch import Tensor

from rbf_torch import RBFNetwork

ROUND_COUNT, STEP_COUNT, ADDED_COUNT, REMOVED_COUNT = 5, 150, 8, 2


def compute_signed_distance(points: Tensor) -> Tensor:
    cosine, sine = math.cos(0.5), math.sin(0.5)
    rotated = points @ torch.tensor([[cosine, -sine], [sine, cosine]])
    excess = rotated.abs() - torch.tensor([0.7, 0.2])
    return excess.clamp(min=0).norm(dim=1, keepdim=True) + excess.amax(1, keepdim=True).clamp(max=0)


@torch.no_grad()
def resize_network(network: RBFNetwork, optimizer: torch.optim.Optimizer, x: Tensor) -> None:
    errors = (network(x) - compute_signed_distance(x))[:, 0].square()
    contributions = (network.rbf(x) * network.linear.weight).norm(dim=0)
    is_weak = contributions <= contributions.kthvalue(REMOVED_COUNT).values
    network.remove_centers(is_weak, optimizer=optimizer)
    network.add_centers(x[torch.multinomial(errors, ADDED_COUNT)], optimizer=optimizer)


def main() -> None:
    torch.manual_seed(0)
    x, test_points = 2 * torch.rand(2, 2000, 2) - 1
    y = compute_signed_distance(x)
    network = RBFNetwork(2, 8, sigma=0.3, sigma_per="center_covariance").init_from_data(x, seed=0)
    network.solve(x, y)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for round_index in range(ROUND_COUNT):
        if round_index:
            resize_network(network, optimizer, x)
        for _ in range(STEP_COUNT):
            optimizer.zero_grad()
            (network(x) - y).square().mean().backward()
            optimizer.step()
        error = (network(test_points) - compute_signed_distance(test_points)).square().mean().sqrt()
        print(f"RMS error with {network.rbf.n_centers} centres: {error:.4f}")
    variances = torch.linalg.eigvalsh(network.rbf.covariance)
    print(
        f"largest ratio of a centre's axes: {(variances[:, 1] / variances[:, 0]).max().sqrt():.1f}"
    )


if __name__ == "__main__":
    main()
