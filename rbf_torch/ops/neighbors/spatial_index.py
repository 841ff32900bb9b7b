"""The k nearest of many fixed points: by a k-d tree in low dimensions, else by the full search."""

from typing import Any

import torch
from torch import Tensor

from rbf_torch.ops.neighbors.metrics import nearest

# With more features, a tree visits too many of its leaves to beat a matrix product.
MAX_TREE_FEATURES = 8


class SpatialIndex:
    """Holds a copy of `points`, `(P, D)`, in float64. A tree is searched on the host."""

    def __init__(self, points: Tensor) -> None:
        self.points = points.detach().clone()
        self._tree: Any = None
        if points.shape[1] <= MAX_TREE_FEATURES:
            from scipy.spatial import KDTree

            self._tree = KDTree(self.points.cpu().numpy(), leafsize=32, balanced_tree=False)

    def is_built_on(self, points: Tensor) -> bool:
        return points.device == self.points.device and torch.equal(points, self.points)

    def find_neighbors(self, queries: Tensor, count: int) -> Tensor:
        """Return indices, `(N, count)`, nearest first. A query that is not finite gets any."""
        queries = torch.where(queries.abs() < 1e150, queries.detach(), self.points[0])
        if self._tree is None:
            return nearest(queries[None], self.points[None], count)[:, 0].T
        indices = self._tree.query(queries.cpu().numpy(), count, workers=torch.get_num_threads())[1]
        return torch.from_numpy(indices).view(-1, count).to(queries.device)
