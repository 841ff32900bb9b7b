"""The scores of one validation or test epoch."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torchmetrics import Metric

from rbf_torch.batches import Batch
from rbf_torch.lightning.loaders import unpadded_length


class Evaluation:
    """Keeps a set of metrics for each of `loaders`, and counts no row twice."""

    def __init__(self, loaders: Any, new_metrics: Callable[[], dict[str, Metric]]) -> None:
        loaders = list(loaders.values()) if isinstance(loaders, dict) else loaders
        self._loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        self._metrics: dict[int, dict[str, Metric]] = defaultdict(new_metrics)
        self._rows_seen: Counter[int] = Counter()

    def unrepeated(self, batch: Batch, index: int) -> Batch:
        """The next `batch` of a loader, without the rows that pad this rank's shard."""
        limit = unpadded_length(self._loaders[index])
        if limit is not None:
            batch = batch.take(slice(max(limit - self._rows_seen[index], 0)))
        self._rows_seen[index] += len(batch.x)
        return batch

    def update(self, index: int, *inputs: Any) -> None:
        for metric in self._metrics[index].values():
            metric.update(*inputs)

    def scores(self) -> dict[str, float]:
        """Over all ranks, under the names that Lightning gives each loader's."""
        scores: dict[str, float] = {}
        for index, metrics in self._metrics.items():
            suffix = f"/dataloader_idx_{index}" if len(self._metrics) > 1 else ""
            for name, metric in metrics.items():
                result = metric.compute()
                named = result if isinstance(result, dict) else {name: result}
                scores |= {key + suffix: float(score) for key, score in named.items()}
        return scores
