"""Streaming torchmetrics that are right at any offset, scale and number of rows."""

import uuid
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from rbf_torch import checks, distributed
from rbf_torch.batches import move_to_device
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.som import SOM
from rbf_torch.ops.neighbors.metrics import compute_assigned_distances


class _Moments(Metric):
    """The weight, mean and squared deviations of `n_columns` values a row. NaN is left out.

    They stay in float64 on the CPU, wherever the parent module goes and whatever it is cast to.
    """

    full_state_update = False
    is_differentiable = False
    moments: Tensor
    # The device of the parent module or of the last rows, through which ranks exchange states.
    _collective_device = torch.device("cpu")

    def __init__(self, n_columns: int, **options: Any) -> None:
        super().__init__(**{"dist_sync_fn": _gathered} | options)
        self.add_state("moments", torch.zeros(3, n_columns, dtype=torch.float64), _merged)

    def _add(self, values: Tensor, weight: Tensor | None, device: torch.device) -> None:
        """Add float64 `values` on the CPU, `(N, C)`, that were computed from rows on `device`."""
        self._collective_device = self._collective_device if device.type == "cpu" else device
        mass = (~values.isnan()).double() * (1 if weight is None else _wide(weight).reshape(-1, 1))
        rows = torch.stack([mass, values.where(mass > 0, 0), torch.zeros_like(mass)], 1)
        self.moments = _merged(torch.cat([self.moments[None], rows]))

    @property
    def _means(self) -> Tensor:
        return self.moments[1].where(self.moments[0] > 0, torch.nan)

    def _apply(self, fn: Any, exclude_state: Any = "") -> Self:
        self._collective_device = fn(torch.empty(0, device=self._collective_device)).device
        return self

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        with distributed.select_device(self._collective_device):
            super()._sync_dist(*args, **kwargs)


class RegressionScores(_Moments):
    """`loss` (the mean squared error), `rmse`, `mae` and `r2`, each averaged over the outputs."""

    def __init__(self, n_outputs: int = 1, **options: Any) -> None:
        super().__init__(3 * n_outputs, **options)
        self.n_outputs = n_outputs

    def update(self, predicted: Tensor, actual: Tensor, weight: Tensor | None = None) -> None:
        """Adds predictions and targets, `(N, T)` or `(N,)`, with weights `(N,)`."""
        device = predicted.device
        predicted = self._convert_to_rows("predicted", predicted)
        actual = self._convert_to_rows("actual", actual)
        _check_row_counts(predicted, actual=actual, weight=weight)
        # A failed prediction must spoil the score, not drop out of it.
        error = (predicted - actual).where(~predicted.isnan(), torch.inf)
        self._add(torch.cat([error.square(), error.abs(), actual], 1), weight, device)

    def compute(self) -> dict[str, Tensor]:
        """`loss`, `rmse`, `mae` and `r2` of all the rows so far, as scalars."""
        squared, absolute, _ = self._means.view(3, -1)
        variance = (self.moments[2] / self.moments[0]).view(3, -1)[2]
        r2 = torch.where(variance > 0, 1 - squared / variance, (squared == 0).double())
        loss = squared.mean()
        return {"loss": loss, "rmse": loss.sqrt(), "mae": absolute.mean(), "r2": r2.mean()}

    def _convert_to_rows(self, argument: str, values: Tensor) -> Tensor:
        # Reshaping would pool the outputs, and inflate R² by the differences between their means.
        if values.ndim > 1 and values.shape[-1] != self.n_outputs:
            expected, remedy = f"shape (rows, {self.n_outputs})", "Set n_outputs to match"
            raise checks.make_argument_error(argument, expected, tuple(values.shape), remedy)
        return _wide(values).reshape(-1, self.n_outputs)


class ClassificationScores(_Moments):
    """`loss` (the log loss) and `accuracy`, the share of rows that are right.

    A row of class −1, which the model has never seen, is wrong and has no log loss.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(2, **options)

    def update(self, log_p: Tensor, index: Tensor, weight: Tensor | None = None) -> None:
        """Adds log-probabilities, `(N, C)`, and class indices, `(N,)`, with weights `(N,)`."""
        device, log_p, index = log_p.device, _wide(log_p), index.cpu().long().reshape(-1, 1)
        _check_row_counts(log_p, index=index, weight=weight)
        # A failed prediction must spoil the score, not drop out of it.
        is_valid = ~log_p.isnan().any(1, keepdim=True)
        log_p = log_p.where(is_valid, -torch.inf)
        loss = -log_p.gather(1, index.clamp(min=0)).where(index >= 0, torch.nan)
        is_correct = is_valid & (log_p.argmax(1, keepdim=True) == index)
        self._add(torch.cat([loss, is_correct], 1), weight, device)

    def compute(self) -> dict[str, Tensor]:
        """`loss` and `accuracy` of all the rows so far, as scalars."""
        return dict(zip(("loss", "accuracy"), self._means))


class _ModelReference:
    """A metric's link to its model, which keeps the model's tensors out of the metric's state.

    A deep copy refers to the same model, unless the model was copied in the same operation.
    """

    def __init__(self, model: Clusterer, memo: dict[int, Any] | None = None) -> None:
        self._model, self._memo = model, memo

    def get_model(self) -> Clusterer:
        # The memo is complete only now: a parent may copy the model after the metric.
        if self._memo is not None:
            self._model, self._memo = self._memo.get(id(self._model), self._model), None
        return self._model

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ModelReference":
        return _ModelReference(self.get_model(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelReference, (self.get_model(),)


class _ClustererMean(_Moments):
    higher_is_better = False

    def __init__(self, model: Clusterer, **options: Any) -> None:
        super().__init__(1, **options)
        self._reference = _ModelReference(model)
        self._assign_id()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_models" in state:  # Release 0.2 kept the model in a tuple.
            self._reference = _ModelReference(*self.__dict__.pop("_models"))
        self._assign_id()

    def update(self, x: Tensor, weight: Tensor | None = None) -> None:
        """Adds rows, `(*, D)`, with weights `(*,)`."""
        rows = x.reshape(-1, x.shape[-1])
        _check_row_counts(rows, weight=weight)
        model = self._reference.get_model()
        errors = self._errors(model, rows)[:, None] if len(rows) else rows[:, :1]
        self._add(_wide(errors), weight, model.centers.device)

    def compute(self) -> Tensor:
        """The weighted mean over all the rows so far, as a scalar."""
        return self._means[0]

    def _assign_id(self) -> None:
        """`MetricCollection` merges metrics whose states are equal after the first batch."""
        self.add_state("metric_id", torch.tensor(list(uuid.uuid4().bytes), device="cpu"), "max")

    def _errors(self, model: Any, x: Tensor) -> Tensor:
        raise NotImplementedError


class QuantizationError(_ClustererMean):
    """The mean distance from a row to the nearest centre of a `SOM`, `KMeans` or `OnlineKMeans`.

    Shape:
        `update` takes rows, `(*, D)`, and weights, `(*,)`.
    """

    def _errors(self, model: Clusterer, x: Tensor) -> Tensor:
        return distances_to_winners(model, x)


class TopographicError(_ClustererMean):
    """The share of rows whose two nearest units of a `SOM` do not touch.

    Shape:
        `update` takes rows, `(*, D)`, and weights, `(*,)`.
    """

    def __init__(self, model: SOM, **options: Any) -> None:
        if not isinstance(model, SOM):
            raise checks.make_argument_error("model", "a SOM", type(model).__name__)
        super().__init__(model, **options)

    def _errors(self, model: SOM, x: Tensor) -> Tensor:
        return model.topographic_errors(x)


def distances_to_winners(model: Clusterer, x: Tensor) -> Tensor:
    """`(N, D)` to `(N,)`, in the model's metric."""
    if isinstance(model, SOM):
        return model.quantization_errors(x)
    rows = move_to_device(x, model.centers.device)[None]
    return compute_assigned_distances(
        rows, model.centers[None], model.predict(rows), model.metric, False
    )[0]


def _check_row_counts(rows: Tensor, weight: Tensor | None, **others: Tensor) -> None:
    """Raise unless there is an entry for each of `rows`, since one entry would broadcast."""
    counts = {name: len(values) for name, values in others.items()}
    counts["weight"] = len(rows) if weight is None else weight.numel()
    for name, count in counts.items():
        if count != len(rows):
            raise checks.make_argument_error(name, f"an entry for each of {len(rows)} rows", count)


def _wide(values: Tensor) -> Tensor:
    return values.detach().cpu().double()


def _merged(parts: Tensor) -> Tensor:
    """The moments, `(3, C)`, of the union of several sets, `(K, 3, C)`."""
    mass, means, deviations = parts.unbind(1)
    total = mass.sum(0)
    mean = (mass * means).sum(0) / total.clamp(min=torch.finfo(total.dtype).tiny)
    return torch.stack([total, mean, (deviations + mass * (means - mean).square()).sum(0)])


def _gathered(state: Tensor, group: Any = None) -> list[Tensor]:
    """As objects, which reach every rank from the CPU whatever the back end."""
    return distributed.gather_results(group or dist.group.WORLD, lambda: state)
