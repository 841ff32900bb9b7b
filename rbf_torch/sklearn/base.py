"""Conversions between scikit-learn's conventions and the library's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Source
from rbf_torch.conversion import convert_to_tensor, has_mask
from rbf_torch.ops.precision import get_float64_device


class Adapter(BaseEstimator):
    """Wraps a module, `model_`. Subclasses fit it in `_fit`."""

    model_: Any

    def _refit(self, fit: Callable[[], None]) -> Any:
        """Runs `fit`. If that fails, the estimator is left as it was."""
        before = dict(vars(self))
        try:
            with torch.inference_mode(False):
                fit()
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _rows(self, X: Any, reset: bool = False) -> Tensor:
        if not reset:
            check_is_fitted(self)
        return convert_to_tensor("X", self._validated(X, reset=reset))

    def _rows_and_targets(self, X: Any, y: Any, **options: Any) -> tuple[Tensor, Any]:
        X, y = self._validated(X, y=as_array(y, "y"), reset=True, **options)
        return convert_to_tensor("X", X), y

    def _get_feature_names(self) -> list[str] | None:
        names = getattr(self, "feature_names_in_", None)
        return None if names is None else [str(name) for name in names]

    def _validated(self, X: Any, **options: Any) -> Any:
        # The library's own check of the values names the row and column, so it is left to that.
        kinds = [np.float64, np.float32, np.uint8]
        return validate_data(self, as_array(X), dtype=kinds, ensure_all_finite=False, **options)

    def _apply(self, function: Callable[[Tensor], Tensor], X: Any) -> Any:
        """`function` on chunks of the rows, on the model's device."""
        return by_chunks(lambda x: function(self._place_rows(x)), self._rows(X))

    def _place_rows(self, x: Tensor) -> Tensor:
        device = next(self.model_.buffers()).device
        dtype = torch.float64 if get_float64_device(device) == device else torch.float32
        return x.to(dtype).to(device)


class ScoreMixin:
    """Converts the arguments of scikit-learn's own `score`, which would ignore their masks."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² for a regressor, and accuracy for a classifier."""
        weight = as_array(sample_weight, "sample_weight")
        return super().score(X, as_array(y, "y"), weight)  # type: ignore[misc]


@torch.no_grad()
def by_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, allow_nan: bool = False) -> Any:
    """What `function` gives for checked chunks of `rows`, `(N, D)`, as one array."""
    parts = [function(chunk.x).cpu() for chunk in Source(rows, allow_nan=allow_nan)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).detach().numpy()


def as_array(value: Any, argument: str = "X") -> Any:
    """Return `value` as scikit-learn can read it without loss: masked cells become NaN."""
    # Without a masked cell, labels of any type pass as they are.
    if has_mask(value) and (isinstance(value, Tensor) or np.ma.is_masked(np.ma.asarray(value))):
        value = convert_to_tensor(argument, value)
    if not isinstance(value, Tensor):
        return value
    value = value.detach().cpu()
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def seed_from(random_state: Any) -> int:
    """`None` draws from NumPy's global generator, as everywhere in scikit-learn."""
    return int(check_random_state(random_state).randint(2**31))


def encoded(y: Any) -> tuple[Any, Any]:
    """The sorted labels, and each row's index among them."""
    check_classification_targets(y)
    return np.unique(y, return_inverse=True)


def encode_groups(groups: Any, row_count: int | None) -> Tensor | None:
    """Return an integer for each of the labels `groups`, which may be of any hashable type."""
    if groups is None:
        return None
    labels = np.asarray(as_array(groups, "groups"), dtype=object)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise checks.make_argument_error("groups", f"shape ({row_count},)", labels.shape)
    indices: dict[Any, int] = {}
    ids = [indices.setdefault(label, len(indices)) for label in labels.ravel().tolist()]
    for label, index in indices.items():
        # pandas.NA has no truth value, so the comparison is read as text.
        if label is None or str(label == label) != "True":
            received, remedy = (
                f"{label} at row {ids.index(index)}",
                "Give such rows a group of their own",
            )
            raise checks.make_argument_error("groups", "a label for each row", received, remedy)
    return torch.tensor(ids, device="cpu")


def plain_labels(classes: Any) -> list[Any]:
    """Labels as a model file can hold them."""
    return [c if type(c) in (str, int, float, bool) else str(c) for c in classes.tolist()]


def weights_for(sample_weight: Any, count: int) -> Tensor | None:
    if sample_weight is None:
        return None
    weight = convert_to_tensor("sample_weight", sample_weight).cpu().double()
    if weight.shape not in ((), (count,)):
        raise checks.make_argument_error("sample_weight", f"shape ({count},)", tuple(weight.shape))
    checks.check_weights(weight.expand(count))
    return weight.expand(count)
