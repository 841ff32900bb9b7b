"""The options of a fit. Each is automatic unless the user fixes it."""

from dataclasses import dataclass
from typing import Any

import torch

from rbf_torch import basis_functions, checks
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.placement import METHODS
from rbf_torch.conversion import convert_to_rows

SOLVERS = ("auto", "lstsq", "gradient", "varpro")
VALIDATIONS = ("auto", "random", "time")


@dataclass
class Options:
    n_centers: Any = "auto"
    centers: Any = "kmeans"
    basis: Any = "auto"
    sigma: Any = "auto"
    ridge: Any = "auto"
    bias: bool = True
    scale: bool = True
    solver: str = "auto"
    steps: Any = "auto"
    goal: float = 0.0
    validation: str = "auto"

    def __post_init__(self) -> None:
        self.sigma = checks.check_auto_or_number("sigma", self.sigma, positive=True)
        self.ridge = checks.check_auto_or_number("ridge", self.ridge)
        self.goal = checks.check_number("goal", self.goal)
        checks.check_choice("solver", self.solver, SOLVERS)
        checks.check_choice("validation", self.validation, VALIDATIONS)
        for name in ("n_centers", "steps"):
            if not is_auto(getattr(self, name)):
                setattr(self, name, checks.check_integer(name, getattr(self, name)))
        for name in ("bias", "scale"):
            if getattr(self, name) not in (True, False):
                raise checks.make_argument_error(name, "True or False", repr(getattr(self, name)))
        if not is_auto(self.basis):
            basis_functions.resolve_basis(self.basis)
        if isinstance(self.centers, str):
            checks.check_choice("centers", self.centers, (*METHODS, "greedy"))
            return
        if isinstance(self.centers, Clusterer):
            count = self.centers.n_clusters
        else:
            self.centers = convert_to_rows("centers", self.centers)
            checks.check_centers(self.centers)
            checks.check_finite("centers", self.centers)
            count = len(self.centers)
        if self.n_centers not in ("auto", count):
            raise checks.make_argument_error(
                "n_centers", f"'auto' or {count}, to match centers", self.n_centers
            )
        self.n_centers = count

    @property
    def has_given_centers(self) -> bool:
        return isinstance(self.centers, torch.Tensor)

    @property
    def is_greedy(self) -> bool:
        return isinstance(self.centers, str) and self.centers == "greedy"

    @property
    def allows_fine_tuning(self) -> bool:
        """Gradient steps would undo a chosen width, ridge or placement of the centres."""
        is_default = isinstance(self.centers, str) and self.centers == "kmeans"
        return is_default and is_auto(self.sigma) and is_auto(self.ridge)

    @property
    def has_automatic_size(self) -> bool:
        """Whether the model may have more parts than one network of the requested centres."""
        return is_auto(self.n_centers) and self.allows_fine_tuning

    @property
    def adapts_inputs(self) -> bool:
        """A given width is in standardised units, so it rules out any other transform."""
        return self.scale and is_auto(self.sigma)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"
