"""K-means and the SOM."""

from typing import Any, ClassVar, Self

import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin

from rbf_torch.batches import move_to_device
from rbf_torch.cluster import kmeans, som
from rbf_torch.cluster.base import Clusterer
from rbf_torch.conversion import select_columns
from rbf_torch.ops.neighbors.pairwise import all_distances
from rbf_torch.sklearn.base import Adapter, as_array, by_chunks, seed_from, weights_for


class _Clusterer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Adapter):
    module: ClassVar[Any]

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`X` is `(N, D)`, and `sample_weight` is `(N,)`."""
        return self._refit(lambda: self._fit(X, sample_weight, is_partial=False))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One step on a batch, `(N, D)`."""
        return self._refit(lambda: self._fit(X, sample_weight, is_partial=True))

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre, `(N,)`."""
        rows = self._rows(X)
        return self.model_.predict(rows).cpu().numpy()

    def transform(self, X: Any) -> Any:
        """The distance from each row to each centre, `(N, k)`."""
        rows, model = self._rows(X), self.model_
        centers, device = model.centers, model.centers.device
        return by_chunks(
            lambda x: all_distances(move_to_device(x, device), centers, model.metric),
            rows,
            model.masked,
        )

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`, `(N, D)`."""
        rows = self._rows(X)
        return -self.model_.inertia_of(rows, sample_weight=weights_for(sample_weight, len(rows)))

    def _module(self) -> Clusterer:
        options = {
            name: as_array(value, name) for name, value in self.get_params(deep=False).items()
        }
        options["init"] = select_columns("init", options["init"], self._get_feature_names())
        if options.get("n_init") == "auto":
            options["n_init"] = 1
        return self.module(seed=seed_from(options.pop("random_state")), **options)

    def _fit(self, X: Any, sample_weight: Any, is_partial: bool) -> None:
        resumes = is_partial and hasattr(self, "model_")
        rows = self._rows(X, reset=not resumes)
        rows = rows.to(X.device) if isinstance(X, torch.Tensor) else rows
        model = self.model_ if resumes else self._module()
        fit = model.partial_fit if is_partial else model.fit
        self.model_ = fit(rows, sample_weight=weights_for(sample_weight, len(rows)))
        self.cluster_centers_ = self.model_.centers.cpu().numpy()
        self.labels_ = self.model_.labels.cpu().numpy()
        self.inertia_, self.n_iter_ = model.inertia, model.n_iter
        self._n_features_out = model.n_clusters

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        tags.input_tags.allow_nan = getattr(self, "allow_nan", False)
        return tags


class KMeans(_Clusterer):
    """`rbf_torch.KMeans`, whose options these are, as a scikit-learn estimator.

    Attributes:
        cluster_centers_: `(k, D)`.
        labels_, inertia_, n_iter_: As in scikit-learn.
        model_: The fitted module.
    """

    module = kmeans.KMeans

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: Any = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        algorithm: str = "auto",
        metric: str = "euclidean",
        random_state: Any = None,
        device: Any = None,
    ) -> None:
        self.n_clusters, self.init, self.n_init = n_clusters, init, n_init
        self.max_iter, self.tol, self.algorithm, self.metric = max_iter, tol, algorithm, metric
        self.random_state, self.device = random_state, device


class SOM(_Clusterer):
    """`rbf_torch.SOM`, whose options these are, as a scikit-learn estimator.

    Attributes:
        cluster_centers_: `(rows · cols, D)`, row by row.
        labels_, inertia_, n_iter_: As for K-means.
        model_: The fitted module, with the U-matrix, the errors and the other readings.
    """

    module = som.SOM

    def __init__(
        self,
        shape: Any = (10, 10),
        *,
        topology: str = "rectangular",
        periodic: bool = False,
        neighborhood: str = "gaussian",
        algorithm: str = "batch",
        epochs: int = 20,
        sigma: Any = None,
        lr: Any = (0.5, 0.02),
        decay: str = "geometric",
        batch_size: int | None = None,
        shuffle: bool = True,
        init: Any = "pca",
        metric: str = "euclidean",
        allow_nan: bool = False,
        shortcuts: bool = True,
        random_state: Any = None,
        device: Any = None,
    ) -> None:
        self.shape, self.topology, self.periodic = shape, topology, periodic
        self.neighborhood, self.algorithm, self.epochs = neighborhood, algorithm, epochs
        self.sigma, self.lr, self.decay = sigma, lr, decay
        self.batch_size, self.shuffle, self.init = batch_size, shuffle, init
        self.metric, self.allow_nan, self.shortcuts = metric, allow_nan, shortcuts
        self.random_state, self.device = random_state, device


def as_method(centers: Any) -> Any:
    """A `centers` option, with one of these estimators replaced by its module."""
    if not isinstance(centers, _Clusterer):
        return centers
    module = centers._module()
    module.seed = None if centers.get_params()["random_state"] is None else module.seed
    return module
