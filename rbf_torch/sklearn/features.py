"""RBF activations as features."""

from typing import Any, Self

import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from torch import Tensor

from rbf_torch import checks
from rbf_torch.batches import Batch, Source, move_to_device
from rbf_torch.conversion import select_columns
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.scaling import Scaler, fit_standard_scaler, make_identity_scaler
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.ops.precision import get_compute_dtype
from rbf_torch.sklearn.base import Adapter, by_chunks, seed_from, weights_for
from rbf_torch.sklearn.clusterers import as_method

DEFAULT_CENTERS = 100


class RBFFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Adapter):
    """Turns rows `(N, D)` into the activations `(N, M)` of centres placed in the data.

    Args:
        n_centers: M. `"auto"` is 100, or the number of rows if that is less.
        centers: A method of `RBFLayer.init_from_data`, or an array in the data's own units.
        basis: A basis of `RBFLayer`.
        sigma: The width, in standard deviations if `scale`; or `"auto"`.
        normalize: Whether each row's activations are divided by their sum.
        scale: Whether columns are standardised first.

    Attributes:
        model_: An `nn.Sequential` of the scaling and the `RBFLayer`.
        centers_: `(M, D)`, in the data's own units.
        sigma_: `(M,)`.
    """

    def __init__(
        self,
        n_centers: Any = "auto",
        *,
        centers: Any = "kmeans",
        basis: Any = "gaussian",
        sigma: Any = "auto",
        normalize: bool = False,
        scale: bool = True,
        random_state: Any = None,
        device: Any = None,
    ) -> None:
        self.n_centers, self.centers, self.basis, self.sigma = n_centers, centers, basis, sigma
        self.normalize, self.scale = normalize, scale
        self.random_state, self.device = random_state, device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is `(N, D)`, and `sample_weight` is `(N,)`."""
        return self._refit(lambda: self._fit(X, sample_weight))

    def transform(self, X: Any) -> Any:
        """`(N, D)` to `(N, M)`, in float32 if `X` is."""
        rows, device = self._rows(X), self.model_[1].centers.device

        def activations(x: Tensor) -> Tensor:
            out = self.model_(move_to_device(x, device))
            return out.float() if x.dtype == torch.float32 else out

        return by_chunks(activations, rows)

    def _fit(self, X: Any, sample_weight: Any) -> None:
        rows = self._training_rows(X, sample_weight)
        centers = select_columns("centers", as_method(self.centers), self._get_feature_names())
        options = Options(self.n_centers, centers, self.basis, self.sigma)
        if options.is_greedy:
            raise checks.make_argument_error(
                "centers", "a method that needs no targets", "'greedy'"
            )
        scaler = self._scaler(rows)
        layer = self._layer(rows._replace(x=scaler(rows.x)), scaler, options)
        self.model_ = torch.nn.Sequential(scaler, layer).eval()
        self.centers_ = scaler.inverse(layer.centers.detach()).cpu().numpy()
        self.sigma_, self._n_features_out = layer.sigma.detach().cpu().numpy(), layer.n_centers

    def _training_rows(self, X: Any, sample_weight: Any) -> Batch:
        x = self._rows(X, reset=True)
        rows = Source(x, None, weights_for(sample_weight, len(x))).full_batch
        assert rows is not None
        checks.check_nonempty(rows.count_weighted_rows(), weighted=True)
        rows = rows if rows.weight is None else rows.take(rows.weight > 0)
        return rows.to(torch.device(self.device or "cpu"))

    def _scaler(self, rows: Batch) -> Scaler:
        like = rows.x.new_empty(0, dtype=get_compute_dtype(rows.x.dtype))
        if self.scale:
            return fit_standard_scaler(rows.x, rows.weight, like)
        return make_identity_scaler(rows.x.shape[1], like)

    def _layer(self, scaled: Batch, scaler: Scaler, options: Options) -> RBFLayer:
        z, count = scaled.x, options.n_centers
        count = min(DEFAULT_CENTERS, len(z)) if is_auto(count) else count
        sigma = None if is_auto(options.sigma) else options.sigma
        bumps: dict[str, Any] = {"basis": self.basis, "sigma": sigma, "normalize": self.normalize}
        with torch.random.fork_rng(devices=[]):
            layer = RBFLayer(z.shape[1], count, **bumps, dtype=z.dtype, device=z.device)
        if not options.has_given_centers:
            return layer.init_from_data(scaled, options.centers, seed=seed_from(self.random_state))
        checks.check_feature_count("centers", options.centers, z.shape[1])
        layer.place(scaler(options.centers.to(z.device)), z)
        return layer

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
