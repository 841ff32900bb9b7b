"""The regressor and the classifier."""

from dataclasses import fields
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Source
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options
from rbf_torch.fitting.pipeline import FitPipeline
from rbf_torch.fitting.table_io import encode_table, is_table
from rbf_torch.fitting.updating import condition_model
from rbf_torch.sklearn.base import (
    ScoreMixin,
    as_array,
    encoded,
    plain_labels,
    seed_from,
)
from rbf_torch.sklearn.clusterers import as_method
from rbf_torch.sklearn.frames import SupervisedAdapter, warn_of_unknown_categories

PARAMETERS = """
    Args:
        n_centers: M, or `"auto"`.
        centers: `"kmeans"`, `"random"`, `"online_kmeans"`, `"som"`, `"greedy"`, a configured
            clusterer, or an array `(M, D)` in the data's own units.
        basis: A basis of `RBFLayer`, or `"auto"`.
        sigma: The width, in standard deviations if `scale`; or `"auto"`.
        ridge: The penalty on the weights, or `"auto"`.
        bias: Whether the network has a constant term.
        scale: Whether inputs and targets are scaled, and a transform of the inputs is learned.
        solver: `"lstsq"` is the closed form alone. `"gradient"` and `"varpro"` refine it. `"auto"`
            averages the closed form and `"gradient"`, with weights from held-out rows.
        steps: Gradient steps, or `"auto"`.
        goal: For `centers="greedy"`: stop once the training RMSE is this low.
        validation: `"random"` for independent rows, `"time"` for rows in time order, or `"auto"` to
            detect duplicates, near duplicates and serial correlation. `fit` also takes `groups`.
        random_state: Makes the fit repeatable.
        device: Where to fit and predict; by default, where `X` is.
        dtype: `"float32"` or `"float64"`. By default float32, but for small float64 data.

    Attributes:
        model_: The fitted `RBFModel`, a torch module from raw features to outputs.
        n_centers_, centers_, basis_, sigma_, ridge_, solver_: What was chosen.
        feature_importances_: A value for each column of `X`, with a sum of one.
"""


class _Predictor(SupervisedAdapter):
    # Estimators that were pickled before format 3 lack this attribute.
    validation = "auto"

    def __init__(
        self,
        n_centers: Any = "auto",
        *,
        centers: Any = "kmeans",
        basis: Any = "auto",
        sigma: Any = "auto",
        ridge: Any = "auto",
        bias: bool = True,
        scale: bool = True,
        solver: str = "auto",
        steps: Any = "auto",
        goal: float = 0.0,
        validation: str = "auto",
        random_state: Any = None,
        device: Any = None,
        dtype: str | None = None,
    ) -> None:
        self.n_centers, self.centers, self.basis = n_centers, centers, basis
        self.sigma, self.ridge, self.bias, self.scale = sigma, ridge, bias, scale
        self.solver, self.steps, self.goal, self.validation = solver, steps, goal, validation
        self.random_state, self.device, self.dtype = random_state, device, dtype

    def _run(
        self, X: Any, source: Source, classes: list[Any] | None, group_ids: Any, schema: Any
    ) -> RBFModel:
        given = {field.name: getattr(self, field.name) for field in fields(Options)}
        centers = as_method(self.centers)
        if schema is not None and (is_table(centers) or np.ndim(as_array(centers)) == 2):
            centers = encode_table("centers", as_array(centers), schema)
        options = Options(**given | {"centers": centers})
        device = X.device if self.device is None and isinstance(X, Tensor) else self.device
        dtype: Any = self.dtype and getattr(
            torch, checks.check_choice("dtype", self.dtype, ("float32", "float64"))
        )
        seed = seed_from(self.random_state)
        sample_options = {"group_ids": group_ids, "device": device, "dtype": dtype}
        model = FitPipeline(source, options, classes, seed=seed, **sample_options).run()
        self.centers_ = model.centers.cpu().numpy()
        for name in ("n_centers", "basis", "sigma", "ridge", "solver"):
            setattr(self, f"{name}_", model.choices[name])
        return model


class RBFRegressor(ScoreMixin, MultiOutputMixin, RegressorMixin, _Predictor):
    __doc__ = f"An RBF network for regression that needs no tuning.\n{PARAMETERS}"

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`X` is `(N, D)`; `y` is `(N,)` or `(N, T)`; `sample_weight` and `groups` are `(N,)`."""

        def fit(x: Tensor, values: Any, weight: Any, *arguments: Any) -> RBFModel:
            return self._run(X, Source(x, values, weight, targets=True), None, *arguments)

        return self._fit_model(X, y, fit, sample_weight, groups)

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Condition the predictions and their uncertainty on further rows. The first call fits.

        The kernel, the scaling and the encoding of a table stay as `fit` learned them.
        """
        if not hasattr(self, "model_"):
            return self.fit(X, y)
        rows = Source(self._rows(X), as_array(y, "y"), targets=True).full_batch
        assert rows is not None and rows.y is not None
        if rows.y.shape[1] != (output_count := len(self.model_.output_scale)):
            raise checks.make_argument_error("y", f"{output_count} outputs", rows.y.shape[1])
        warn_of_unknown_categories(self.model_.schema, X)
        with torch.inference_mode(False):
            condition_model(self.model_, self._place_rows(rows.x), self._place_rows(rows.y))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predictions, `(N,)` or `(N, T)`, and if asked their standard deviations, with noise."""
        if return_std:
            return self._apply_pair(lambda x: self.model_.compute_moments(x), X)
        outputs = self._apply(lambda x: self.model_(x), X)
        return outputs[:, 0] if self._is_flat else outputs

    def predict_interval(self, X: Any, confidence_level: float = 0.9) -> tuple[Any, Any]:
        """Lower and upper bounds, shaped like `predict`, that hold `y` with that probability."""
        return self._apply_pair(lambda x: self.model_.predict_interval(x, confidence_level), X)

    def _apply_pair(self, function: Any, X: Any) -> tuple[Any, Any]:
        pair = self._apply(lambda x: torch.stack(function(x), -1), X)
        pair = pair[:, 0] if self._is_flat else pair
        return pair[..., 0].copy(), pair[..., 1].copy()


class RBFClassifier(ScoreMixin, ClassifierMixin, _Predictor):
    __doc__ = f"""An RBF network for classification that needs no tuning.

    `class_weight` is `None`, a dict of weights by label, or `"balanced"`, which gives every class
    the same total weight.
    {PARAMETERS}"""

    def __init__(
        self,
        n_centers: Any = "auto",
        *,
        centers: Any = "kmeans",
        basis: Any = "auto",
        sigma: Any = "auto",
        ridge: Any = "auto",
        bias: bool = True,
        scale: bool = True,
        solver: str = "auto",
        steps: Any = "auto",
        goal: float = 0.0,
        validation: str = "auto",
        class_weight: Any = None,
        random_state: Any = None,
        device: Any = None,
        dtype: str | None = None,
    ) -> None:
        # scikit-learn reads the parameters from this signature, so it has to be spelled out.
        given = locals()
        super().__init__(**{name: given[name] for name in _Predictor._get_param_names()})
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """`X` is `(N, D)`; `y`, labels of any type, `sample_weight` and `groups` are `(N,)`."""

        def fit(x: Tensor, labels: Any, weight: Any, *arguments: Any) -> RBFModel:
            self.classes_, index = encoded(labels)
            if self.class_weight is not None:
                ones = torch.ones(len(x), dtype=torch.float64, device="cpu")
                weight = ones if weight is None else weight
                weight = weight * self._compute_class_weights(labels, index, weight)[index]
            source = Source(x, index, weight, targets=True)
            return self._run(X, source, plain_labels(self.classes_), *arguments)

        return self._fit_model(X, y, fit, sample_weight, groups)

    def _compute_class_weights(self, labels: Any, index: Any, weight: Tensor) -> Tensor:
        if self.class_weight != "balanced":
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=labels)
            return torch.from_numpy(by_class)
        # Each class gets the same total sample weight. One without any takes no part.
        totals = torch.from_numpy(np.bincount(index, weight.numpy()))
        return torch.where(totals > 0, totals.sum() / totals.count_nonzero() / totals, 0.0)

    def decision_function(self, X: Any) -> Any:
        """The network's outputs, `(N, C)`. For two classes `(N,)`, positive for the second."""
        scores = self._apply(lambda x: self.model_(x), X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> Any:
        """Labels, `(N,)`."""
        index = self._apply(lambda x: self.model_.predict(x), X)
        return self.classes_[index]

    def predict_log_proba(self, X: Any) -> Any:
        """Logarithms of `predict_proba`, `(N, C)`."""
        return self._apply(lambda x: self.model_.log_probabilities(x), X)

    def predict_proba(self, X: Any) -> Any:
        """Calibrated probabilities, `(N, C)`, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))
