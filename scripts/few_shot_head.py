"""Train an encoder through a ridge regression, so that five examples teach it a new class.

Each episode solves a linear head on its support rows. The loss on its query rows reaches the
encoder and the ridge through `functional.lstsq` (Bertinetto et al., 2019, "Meta-learning with
differentiable closed-form solvers").

Every episode has new classes. They differ in 8 of 64 features, and the rest is stronger noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rbf_torch import functional

CLASS_COUNT, SUPPORT_COUNT, QUERY_COUNT = 4, 5, 10


class FewShotClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
        self.log_ridge, self.log_scale = nn.Parameter(torch.zeros(())), nn.Parameter(torch.ones(()))

    def forward(self, episodes: Tensor) -> Tensor:
        """Map `(episodes, rows, classes, 64)` to the queries' logits, `(queries, classes)`."""
        parts = self.encoder(episodes).split([SUPPORT_COUNT, QUERY_COUNT], 1)
        support, queries = (part.flatten(1, 2) for part in parts)
        targets = torch.eye(CLASS_COUNT).repeat(SUPPORT_COUNT, 1)
        weight = functional.lstsq(support, targets, ridge=self.log_ridge.exp())
        return (queries @ weight * self.log_scale.exp()).flatten(0, 1)


def sample_episodes(episode_count: int) -> tuple[Tensor, Tensor]:
    """Return episodes, and the labels of their queries."""
    rows = torch.randn(episode_count, SUPPORT_COUNT + QUERY_COUNT, CLASS_COUNT, 64)
    rows[..., :8] = 0.3 * rows[..., :8] + 0.7 * torch.randn(episode_count, 1, CLASS_COUNT, 8)
    return rows, torch.arange(CLASS_COUNT).repeat(episode_count * QUERY_COUNT)


@torch.no_grad()
def measure_error(model: nn.Module) -> float:
    episodes, labels = sample_episodes(200)
    return float((model(episodes).argmax(1) != labels).float().mean())


def main() -> None:
    torch.manual_seed(0)
    model = FewShotClassifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    print(f"error on new classes before training: {measure_error(model):.3f}")
    for _ in range(100):
        episodes, labels = sample_episodes(16)
        optimizer.zero_grad()
        F.cross_entropy(model(episodes), labels).backward()
        optimizer.step()
    print(f"error on new classes after training: {measure_error(model):.3f}")


if __name__ == "__main__":
    main()
