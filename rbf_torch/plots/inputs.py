"""Users' rows and models, as the arrays that matplotlib draws."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import move_to_device
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.som import SOM
from rbf_torch.conversion import convert_to_rows, convert_to_tensor
from rbf_torch.nn.network import RBFNetwork


def array(value: Any) -> np.ndarray:
    """`value` in float64 on the CPU."""
    return convert_to_tensor("value", value).cpu().double().numpy()


def rows(argument: str, value: Any, count: int | None = None, allow_nan: bool = False) -> Tensor:
    """`value`, `(*, D)`, as checked rows `(N, D)`, in its own dtype and place."""
    x = convert_to_rows(argument, value, count)
    x = x.reshape(-1, x.shape[-1])
    if len(x) == 0:
        raise checks.make_argument_error(argument, "at least one row", "none")
    checks.check_finite(argument, x, allow_nan=allow_nan)
    return x


def same_length(argument: str, received: int, other: str, expected: int) -> None:
    if received != expected:
        raise checks.make_argument_error(argument, f"{expected} rows, like {other}", received)


def cluster_centers(argument: str, model: Any) -> np.ndarray:
    """The centres, `(k, D)`, of a fitted clusterer."""
    if not isinstance(model, Clusterer):
        raise checks.make_argument_error(
            argument, "a KMeans, OnlineKMeans or SOM", type(model).__name__
        )
    if not model.is_fitted:
        raise checks.NotFittedError.of(model)
    if model.batched:
        remedy = "Fit the problem that you want to see on its own"
        raise checks.make_argument_error(argument, "one problem", "batched=True", remedy)
    return array(model.centers)


def map_units(som: Any) -> np.ndarray:
    """The units' vectors, `(units, D)`, of a fitted map."""
    if not isinstance(som, SOM):
        raise checks.make_argument_error("som", "a SOM", type(som).__name__)
    return cluster_centers("som", som)


class Predictor:
    """An `RBFNetwork` or an `RBFModel`, seen in the units of the user's data."""

    def __init__(self, model: Any, n_features: int) -> None:
        self.model, self.network = model, getattr(model, "network", model)
        if not isinstance(self.network, RBFNetwork):
            remedy = "For a scikit-learn estimator, pass its .model_"
            raise checks.make_argument_error(
                "model", "an RBFNetwork or RBFModel", type(model).__name__, remedy
            )
        if self.network.rbf.groups > 1:
            received = f"groups={self.network.rbf.groups}"
            raise checks.make_argument_error("model", "centres that span all features", received)
        self.is_bare = self.network is model
        self.centers = array(self.network.rbf.centers if self.is_bare else model.centers)
        self.classes = None if self.is_bare else model.classes
        self.n_outputs = self.network.linear.out_features
        require_features(self.centers, n_features)

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """`(N, D)` to `(N, T)`."""
        return self._run(self.model, x)

    def terms(self, x: np.ndarray, output: int) -> tuple[np.ndarray, float]:
        """Each centre's part in one output, `(N, M)`, and the constant that completes the sum."""
        if self.is_bare:
            return self._compute_terms(self.network, lambda rows: rows, x, output)
        model = self.model
        terms, bias = self._compute_terms(self.network, model.transform, x, output)
        if (second := getattr(model, "fine_tuned", None)) is not None:
            weight = float(model.fine_tuned_weight)
            second_terms, second_bias = self._compute_terms(
                second.network, second.transform, x, output
            )
            terms = np.hstack([(1 - weight) * terms, weight * second_terms])
            bias += weight * (second_bias - bias)
        scale, shift = (array(v)[output] for v in (model.output_scale, model.output_shift))
        return terms * scale, bias * scale + shift

    def _compute_terms(
        self, network: RBFNetwork, transform: Callable[[Tensor], Tensor], x: np.ndarray, output: int
    ) -> tuple[np.ndarray, float]:
        activations, linear = (
            self._run(lambda rows: network.rbf(transform(rows)), x),
            network.linear,
        )
        bias = 0.0 if linear.bias is None else array(linear.bias)[output]
        return activations * array(linear.weight)[output], bias

    @torch.no_grad()
    def _run(self, function: Callable[[Tensor], Tensor], x: np.ndarray) -> np.ndarray:
        values = array(
            function(move_to_device(torch.from_numpy(x), self.network.rbf.centers.device))
        )
        if not np.isfinite(values).all():
            raise checks.make_argument_error(
                "model", "finite outputs", "NaN or infinity", "Fit it again"
            )
        return values


def require_features(centers: np.ndarray, count: int) -> None:
    if centers.shape[1] != count:
        remedy = "Use predicted_vs_actual, confusion_matrix or clusters instead"
        raise checks.make_argument_error("model", f"in_features={count}", centers.shape[1], remedy)


def padded_range(values: np.ndarray, share: float) -> tuple[float, float]:
    """The least and greatest of `values`, moved apart by a `share` of their range."""
    low, high = float(values.min()), float(values.max())
    margin = share * ((high - low) or abs(high) or 1.0)
    return low - margin, high + margin
