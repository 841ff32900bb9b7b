"""The library under PyTorch Lightning: modules, a data module, callbacks and metrics."""

from rbf_torch.lightning.checkpoints import AtomicCheckpointIO
from rbf_torch.lightning.clusterers import KMeansModule, SOMModule
from rbf_torch.lightning.data import TableDataModule
from rbf_torch.lightning.initialization import InitFromData
from rbf_torch.lightning.metrics import (
    ClassificationScores,
    QuantizationError,
    RegressionScores,
    TopographicError,
)
from rbf_torch.lightning.predictions import OrderedPredictions
from rbf_torch.lightning.predictor import RBFModule

__all__ = [
    "AtomicCheckpointIO",
    "ClassificationScores",
    "InitFromData",
    "KMeansModule",
    "OrderedPredictions",
    "QuantizationError",
    "RBFModule",
    "RegressionScores",
    "SOMModule",
    "TableDataModule",
    "TopographicError",
]
