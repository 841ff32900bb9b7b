"""Pictures of maps, networks and predictions, drawn with matplotlib.

Each function draws on `ax`, or on a new figure if that is `None`, and returns the axes.
"""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'rbf_torch.plots needs matplotlib. In the project\'s folder, run: pip install ".[plots]"',
        name=error.name,
    ) from error

from rbf_torch.plots.canvas import save
from rbf_torch.plots.curves import curve
from rbf_torch.plots.maps import (
    component_planes,
    hits,
    labels,
    plot_mapping,
    plot_unit_values,
    u_matrix,
)
from rbf_torch.plots.regions import decision_regions
from rbf_torch.plots.scatters import clusters, lattice
from rbf_torch.plots.scores import confusion_matrix, feature_importances, predicted_vs_actual

__all__ = [
    "clusters",
    "component_planes",
    "confusion_matrix",
    "curve",
    "decision_regions",
    "feature_importances",
    "hits",
    "labels",
    "lattice",
    "plot_mapping",
    "plot_unit_values",
    "predicted_vs_actual",
    "save",
    "u_matrix",
]
