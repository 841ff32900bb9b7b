"""What the supervised estimators share: encoding data frames, and ranking their columns."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from rbf_torch import checks
from rbf_torch.fitting import table_io
from rbf_torch.fitting.importances import compute_importances
from rbf_torch.fitting.model import RBFModel
from rbf_torch.sklearn.base import Adapter, as_array, encode_groups, encoded, weights_for


class SupervisedAdapter(Adapter):
    """An estimator whose `model_` is an `RBFModel`, with the encoding of its columns inside."""

    def novelty(self, X: Any) -> Any:
        """How far each row lies from the training rows, `(N,)`. Over 1 is unusual."""
        return self._apply(lambda x: self.model_.novelty(x), X)

    def _fit_model(
        self,
        X: Any,
        y: Any,
        fit: Callable[..., RBFModel],
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Set `model_` to `fit(x, y, weight, group_ids, schema)`, where `x` is `X` encoded."""
        is_regressor = not self.__sklearn_tags__().classifier_tags
        options = {"multi_output": True, "y_numeric": True} if is_regressor else {}

        def fit_encoded() -> None:
            table = table_io.convert_to_table(X, "X") if _needs_encoding(X) else None
            # scikit-learn checks the targets beside a placeholder, since it cannot read a table.
            x, targets = self._rows_and_targets(
                X if table is None else np.zeros((len(table), 1)), y, **options
            )
            weight, group_ids = weights_for(sample_weight, len(x)), encode_groups(groups, len(x))
            self._is_flat, schema = targets.ndim == 1, None
            if table is not None:
                values = targets.astype(np.float64) if is_regressor else encoded(targets)[1]
                x, schema = _encode_training_rows(table, values, weight, group_ids)
                names = X.keys() if hasattr(X, "keys") else getattr(X, "column_names", X.columns)
                self.feature_names_in_ = np.array(list(map(str, names)), dtype=object)
                self.n_features_in_ = len(table.names)
            self.model_ = fit(x, targets, weight, group_ids, schema)
            self.model_.schema, self.model_.feature_names = schema, self._get_feature_names()
            rows = x if weight is None else x[weight > 0]
            self.feature_importances_ = compute_importances(self.model_, rows).numpy()

        return self._refit(fit_encoded)

    def _rows(self, X: Any, reset: bool = False) -> Tensor:
        check_is_fitted(self)
        if (schema := self.model_.schema) is None:
            return super()._rows(X)
        x = table_io.encode_table("X", as_array(X), schema)
        checks.check_nonempty(len(x))
        return x


def warn_of_unknown_categories(schema: dict[str, Any] | None, X: Any) -> None:
    if schema is not None and table_io.is_table(X) and not table_io.has_numbered_columns(X):
        from rbf_torch.tables import Schema

        for line in Schema.from_dict(schema).notices(table_io.convert_to_table(X, "X")):
            if "unknown categories" in line:
                warnings.warn(f"{line} Call fit to learn them.", stacklevel=3)


def _needs_encoding(X: Any) -> bool:
    """A frame of complete numbers whose columns are only numbered is treated as an array."""
    if not table_io.is_table(X):
        return False
    if not table_io.has_numbered_columns(X):
        return True
    return bool(X.isna().any(axis=None)) or any(dtype.kind not in "biuf" for dtype in X.dtypes)


def _encode_training_rows(
    table: Any, y: np.ndarray, weight: Tensor | None, group_ids: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    from rbf_torch.tables import Schema

    checks.check_finite("y", torch.from_numpy(y.reshape(len(y), -1)))
    mask = np.ones(len(y), bool) if weight is None else weight.numpy() > 0
    checks.check_nonempty(int(mask.sum()), weighted=weight is not None)
    rows, columns = table.take(mask), table.columns
    # The caller has chosen these columns, so none is taken for an identifier.
    numeric = [
        name
        for name, c in zip(table.names, columns)
        if (c.is_number or c.is_boolean)
        and not c.is_categorical
        and c.data.null_count < len(c.data)
    ]
    task = "regression" if y.dtype.kind == "f" else "classification"
    schema = Schema.learn(rows, task=task, y=y[mask], numeric=numeric)
    if schema.left_out:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in schema.left_out.items())
        warnings.warn(
            f"Columns of X were left out. {reasons}. {' '.join(table.notes)}".strip(), stacklevel=2
        )
    x = schema.features(rows, y[mask], None if group_ids is None else group_ids.numpy()[mask])
    if not mask.all():
        x = x[np.maximum(mask.cumsum() - 1, 0)]
    dtype = (
        torch.float32 if all(column.data.type == "float" for column in columns) else torch.float64
    )
    return torch.from_numpy(x).to(dtype).contiguous(), schema.to_dict()
