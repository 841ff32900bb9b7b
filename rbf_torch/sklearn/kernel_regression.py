"""Specht's general regression and probabilistic neural networks."""

from typing import Any, Self

import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from torch import Tensor

from rbf_torch.batches import Source
from rbf_torch.fitting import kernel_regression
from rbf_torch.fitting.model import RBFModel
from rbf_torch.sklearn.base import ScoreMixin, encoded, plain_labels
from rbf_torch.sklearn.frames import SupervisedAdapter


class _KernelAverage(SupervisedAdapter):
    def __init__(self, sigma: Any = "auto", *, scale: bool = True, device: Any = None) -> None:
        self.sigma, self.scale, self.device = sigma, scale, device

    def _run(self, x: Tensor, y: Any, classes: list[Any] | None) -> RBFModel:
        rows = Source(x, y, targets=True).full_batch
        assert rows is not None
        x, y, _ = rows.to(torch.device(self.device or "cpu"))
        model = kernel_regression.fit_kernel_average(x, y, self.sigma, self.scale, classes)
        self.sigma_ = model.choices["sigma"]
        return model


class GRNN(ScoreMixin, MultiOutputMixin, RegressorMixin, _KernelAverage):
    """The mean of the training targets, weighted by a Gaussian of each row's distance.

    `sigma="auto"` chooses the width by leave-one-out. With `scale`, it is in standard deviations.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is `(N, D)`, and `y` is `(N,)` or `(N, T)`."""
        return self._fit_model(X, y, lambda x, values, *_: self._run(x, values, None))

    def predict(self, X: Any) -> Any:
        """`(N, D)` to predictions shaped like `y`, `(N,)` or `(N, T)`."""
        out = self._apply(lambda x: self.model_(x), X)
        return out[:, 0] if self._is_flat else out


class PNN(ScoreMixin, ClassifierMixin, _KernelAverage):
    """Each class's share of the training rows, weighted by a Gaussian of their distance.

    `sigma="auto"` chooses the width by leave-one-out. With `scale`, it is in standard deviations.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is `(N, D)`, and `y` is `(N,)` labels of any type."""

        def fit(x: Tensor, labels: Any, *_: Any) -> RBFModel:
            self.classes_, index = encoded(labels)
            one_hot = kernel_regression.encode_indicators(
                torch.from_numpy(index), len(self.classes_)
            )
            return self._run(x, one_hot, plain_labels(self.classes_))

        return self._fit_model(X, y, fit)

    def predict_proba(self, X: Any) -> Any:
        """`(N, C)`, in the order of `classes_`."""
        return self._apply(lambda x: self.model_.log_probabilities(x).exp(), X)

    def predict(self, X: Any) -> Any:
        """Labels, `(N,)`."""
        index = self._apply(lambda x: self.model_.predict(x), X)
        return self.classes_[index]
