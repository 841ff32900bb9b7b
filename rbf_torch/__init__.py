"""Radial basis function networks, K-means and self-organising maps for PyTorch."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.3.0"

__all__ = [
    "SOM",
    "KMeans",
    "LeastSquares",
    "NotFittedError",
    "OnlineKMeans",
    "RBFInterpolator",
    "RBFLayer",
    "RBFModel",
    "RBFNetwork",
    "RecursiveLeastSquares",
    "SolveReport",
    "backend",
    "export_onnx",
    "functional",
    "load",
    "register_basis",
    "save",
    "tile_budget",
]

# A name is imported on first use, so that the command's help and `rbf_torch.tables` do not wait a
# second for torch.
_MODULES = {
    "SOM": "cluster.som",
    "KMeans": "cluster.kmeans",
    "LeastSquares": "solvers.state",
    "NotFittedError": "checks",
    "OnlineKMeans": "cluster.kmeans",
    "RBFInterpolator": "nn.interpolator",
    "RBFLayer": "nn.layer",
    "RBFModel": "fitting.model",
    "RBFNetwork": "nn.network",
    "RecursiveLeastSquares": "nn.recursive",
    "SolveReport": "solvers.solution",
    "backend": "ops.dispatch",
    "export_onnx": "export",
    "load": "storage",
    "register_basis": "basis_functions",
    "save": "storage",
    "tile_budget": "ops.tiling",
}

if TYPE_CHECKING:
    from rbf_torch import functional
    from rbf_torch.basis_functions import register_basis
    from rbf_torch.checks import NotFittedError
    from rbf_torch.cluster.kmeans import KMeans, OnlineKMeans
    from rbf_torch.cluster.som import SOM
    from rbf_torch.export import export_onnx
    from rbf_torch.fitting.model import RBFModel
    from rbf_torch.nn.interpolator import RBFInterpolator
    from rbf_torch.nn.layer import RBFLayer
    from rbf_torch.nn.network import RBFNetwork
    from rbf_torch.nn.recursive import RecursiveLeastSquares
    from rbf_torch.ops.dispatch import backend
    from rbf_torch.ops.tiling import tile_budget
    from rbf_torch.solvers.solution import SolveReport
    from rbf_torch.solvers.state import LeastSquares
    from rbf_torch.storage import load, save
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        elif name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
            import_module(f"{__name__}.{name}")
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
