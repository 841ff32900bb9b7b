"""The library in scikit-learn's conventions."""

from rbf_torch.sklearn.clusterers import SOM, KMeans
from rbf_torch.sklearn.features import RBFFeatures
from rbf_torch.sklearn.kernel_regression import GRNN, PNN
from rbf_torch.sklearn.predictors import RBFClassifier, RBFRegressor

__all__ = ["GRNN", "PNN", "SOM", "KMeans", "RBFClassifier", "RBFFeatures", "RBFRegressor"]
