"""Learn a pair potential from molecules' total energies, with an RBF layer as distance expansion.

As in molecular networks, a fixed one-feature layer turns each distance between two atoms into
smooth features. A small network maps these to the pair's energy, and the pairs' energies are added.
"""

import torch
from torch import Tensor, nn

from rbf_torch import RBFLayer

NEAREST, FARTHEST = 0.8, 3.5


def morse(distance: Tensor) -> Tensor:
    """The true potential: a well of depth 1 at distance 1.2."""
    return (1 - torch.exp(-2 * (distance - 1.2))) ** 2 - 1


def pair_distances(count: int, atoms: int = 4) -> Tensor:
    """Those of random molecules whose atoms neither overlap nor stray: `(count, pairs, 1)`."""
    positions = 0.8 * torch.randn(4 * count, atoms, 3)
    first, second = torch.triu_indices(atoms, atoms, 1)
    distances = (positions[:, first] - positions[:, second]).norm(dim=2, keepdim=True)
    return distances[((distances > NEAREST) & (distances < FARTHEST)).all(1)[:, 0]][:count]


def main() -> None:
    torch.manual_seed(0)
    centers = torch.linspace(0.5, FARTHEST + 0.3, 20)[:, None]
    expansion = RBFLayer.from_centers(centers, sigma=0.2, learn_centers=False, learn_sigma=False)
    pair_energy = nn.Sequential(expansion, nn.Linear(20, 16), nn.SiLU(), nn.Linear(16, 1))
    train, test = pair_distances(600).split(400)
    optimizer = torch.optim.LBFGS(
        pair_energy.parameters(), max_iter=200, history_size=20, line_search_fn="strong_wolfe"
    )

    def squared_error(distances: Tensor) -> Tensor:
        return nn.functional.mse_loss(pair_energy(distances).sum(1), morse(distances).sum(1))

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = squared_error(train)
        loss.backward()
        return loss

    optimizer.step(closure)
    with torch.no_grad():
        distance = torch.linspace(NEAREST, FARTHEST, 200)[:, None]
        worst = (pair_energy(distance) - morse(distance)).abs().max()
        print(f"energy error on {len(test)} new molecules (RMS): {squared_error(test).sqrt():.1e}")
        print(f"largest error of the pair potential, whose well is 1 deep: {worst:.1e}")


if __name__ == "__main__":
    main()
