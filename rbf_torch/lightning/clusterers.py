"""K-means and the self-organising map as Lightning modules."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from rbf_torch.batches import Batch
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.kmeans import KMeans
from rbf_torch.cluster.som import SOM
from rbf_torch.lightning import loaders
from rbf_torch.lightning.base import FittedModule
from rbf_torch.lightning.metrics import QuantizationError, TopographicError, distances_to_winners


class ClustererModule(FittedModule):
    """Fits a clusterer of type `kind`, whose options are the hyperparameters, in one go."""

    needs_target = False

    def __init__(self, kind: type[Clusterer], arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self._kind = kind
        self.model = kind(**self.hparams)

    @property
    def is_fitted(self) -> bool:
        """Whether there is a model, from a Trainer or a checkpoint."""
        return bool(self.model.is_fitted)

    def columns(self, x: Tensor) -> dict[str, Any]:
        """Of rows `(N, D)`: the nearest centre, `prediction`, and its `distance`, `(N,)` each."""
        return {"prediction": self._predict(x), "distance": distances_to_winners(self.model, x)}

    def _start(self, resumes: bool) -> None:
        if not resumes:
            fresh = self._kind(**self.hparams, device=self.device, dtype=self._wished_dtype)
            n_features = fresh.init.shape[-1] if isinstance(fresh.init, Tensor) else None
            rows = loaders.own_rows(self.trainer, n_features=n_features, allow_nan=fresh.masked)
            self.model = fresh.fit(rows, group=loaders.group_of(self.trainer))
            # They would be one rank's share, or in the order of a shuffle.
            self.model.labels = None

    def _compute_loss(self, batch: Batch) -> float:
        metric = QuantizationError(self.model)
        metric.update(batch.x, batch.weight)
        return float(metric.compute())

    def _as_batch(self, item: Any, scored: bool) -> Batch:
        model = self._fitted_model()
        return loaders.as_batch(item, model.centers.shape[1], targets=False, allow_nan=model.masked)

    def _predict(self, x: Tensor) -> Tensor:
        return self._fitted_model().predict(x)

    def _new_metrics(self) -> dict[str, Metric]:
        return {"quantization_error": QuantizationError(self.model)}

    def _metric_inputs(self, batch: Batch) -> tuple[Any, ...]:
        return (batch.x,)


class KMeansModule(ClustererModule):
    """`KMeans`, with its options, fitted to every training row of every rank.

    Attributes:
        model: The `KMeans`.

    Shape:
        Batches are `x`, `(x, y)` or `(x, y, weight)`, and `y` is ignored. `forward` and
        `predict_step` give the nearest centre of each row.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: str | list[list[float]] = "k-means++",
        n_init: int = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        algorithm: str = "auto",
        metric: str = "euclidean",
        seed: int | None = None,
    ) -> None:
        super().__init__(KMeans, locals())


class SOMModule(ClustererModule):
    """`SOM`, with its options, fitted to every training row of every rank.

    `epochs` are the map's own passes over the rows; the Trainer's limits do not shorten them.

    Attributes:
        model: The `SOM`.

    Shape:
        Batches are `x`, `(x, y)` or `(x, y, weight)`, and `y` is ignored. `forward` and
        `predict_step` give the winning unit of each row.
    """

    _segments: tuple[Tensor, Tensor] | None = None

    def __init__(
        self,
        shape: int | list[int] | tuple[int, ...] = (10, 10),
        *,
        topology: str = "rectangular",
        periodic: bool = False,
        neighborhood: str = "gaussian",
        algorithm: str = "batch",
        epochs: int = 20,
        sigma: float | list[float] | None = None,
        lr: float | list[float] | tuple[float, ...] = (0.5, 0.02),
        decay: str = "geometric",
        batch_size: int | None = None,
        shuffle: bool = True,
        init: str | list[list[float]] = "pca",
        metric: str = "euclidean",
        allow_nan: bool = False,
        shortcuts: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(SOM, locals())

    def columns(self, x: Tensor) -> dict[str, Any]:
        """Of rows `(N, D)`: the winner, `prediction`; `distance`, `row`, `column`, `segment`."""
        found = super().columns(x)
        row, column = self.model.grid.coordinates(found["prediction"]).unbind(-1)
        return found | {
            "row": row,
            "column": column,
            "segment": self._get_segments()[found["prediction"]],
        }

    def _get_segments(self) -> Tensor:
        """Return each unit's segment and then −1, computed once for all batches of one map."""
        state = torch.cat(
            [t.flatten().cpu().double() for t in (self.model.centers, self.model.statistics)]
        )
        if self._segments is None or not torch.equal(state, self._segments[0]):
            self._segments = state, F.pad(self.model.cluster_units().flatten(), (0, 1), value=-1)
        return self._segments[1].to(self.model.centers.device)

    def _new_metrics(self) -> dict[str, Metric]:
        return super()._new_metrics() | {"topographic_error": TopographicError(self.model)}
