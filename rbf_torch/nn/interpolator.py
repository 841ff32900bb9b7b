"""Interpolation of scattered data."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from rbf_torch import basis_functions, checks
from rbf_torch.nn import interpolation_inputs as inputs
from rbf_torch.nn import polynomial_tail
from rbf_torch.nn.interpolation_system import InterpolationSystem
from rbf_torch.nn.interpolator_state import BUFFER_NAMES, InterpolatorState
from rbf_torch.nn.local_interpolation import LocalSystem
from rbf_torch.nn.shapes import flatten_rows
from rbf_torch.ops.neighbors.spatial_index import SpatialIndex
from rbf_torch.ops.precision import (
    cast_to_float64,
    is_traced,
    leave_inference_mode,
    without_autocast,
)
from rbf_torch.ops.rbf import reference
from rbf_torch.ops.rbf.activations import compute_readout
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import require_memory

# The least degree of the tail that makes the system solvable; the other bases need none.
MIN_DEGREE = {"multiquadric": 0, "linear": 0, "thin_plate": 1, "cubic": 1, "quintic": 2}
# Powers of r: their interpolant does not depend on σ.
POWERS = {"linear": 1, "thin_plate": 2, "cubic": 3, "quintic": 5}
# The matrix, the system around it, and its LU factors.
LIVE_MATRICES = 3
# Float32 activations are used if they are within this fraction of the values' spread at the probes,
FLOAT32_TOLERANCE = 1e-4
PROBE_COUNT = 256
# and if there are enough queries to repay that check.
MIN_FLOAT32_ROWS = 16 * PROBE_COUNT


class RBFInterpolator(InterpolatorState):
    """`f(x) = Σ_i w_i · basis(‖x − p_i‖ / σ) + polynomial(x)`, through or near the given values.

    It is differentiable in `x`, and in `points`, `values`, `sigma` and `smoothing` if they require
    gradients. The system is solved in float64. Repeated points count once, with the mean of their
    values.

    Args:
        points: `(P, D)`.
        values: `(P, T)`, or `(P,)` for one output.
        basis: As for `RBFLayer`.
        sigma: The width. Powers of r do not need one. For the other bases, `None` selects it
            by leave-one-out.
        degree: Of the polynomial; −1 for none. By default the least that the basis needs, or 0.
        smoothing: A number or `(P,)`, added to the system's diagonal. 0 interpolates exactly, and
            `"auto"` selects it by leave-one-out. The attribute has it for each distinct point.
        neighbors: If given, each query is interpolated from only that many nearest points.

    Shape:
        `(*, D)` to `(*, T)`, in the dtype of `points`.
    """

    @leave_inference_mode
    def __init__(
        self,
        points: Any,
        values: Any,
        *,
        basis: str | basis_functions.Function = "thin_plate",
        sigma: float | Tensor | None = None,
        degree: int | None = None,
        smoothing: Any = 0.0,
        neighbors: int | None = None,
    ) -> None:
        super().__init__()
        basis_functions.resolve_basis(basis)
        x = inputs.convert_points(points)
        y, amounts = (
            inputs.convert_values(values, len(x), x.device),
            inputs.convert_smoothing(smoothing, x),
        )
        min_degree = MIN_DEGREE.get(basis, -1) if isinstance(basis, str) else -1
        self.basis = basis
        self.degree = (
            max(min_degree, 0) if degree is None else checks.check_integer("degree", degree, -1)
        )
        dtype = next((t.dtype for t in (x, y) if t.is_floating_point()), torch.float64)
        eps, x, is_auto = _get_eps(x), cast_to_float64(x), isinstance(smoothing, str)
        if neighbors is None or is_auto or not amounts.all():
            x, amounts, repeats = inputs.merge_repeated_points(x, amounts)
        else:  # As in SciPy, each copy of a point is then one of the neighbours.
            x, repeats = x.clone(), inputs.Repeats(x.new_empty(0).long(), x.new_empty(0))
        self._set_up(dtype, dict.fromkeys(BUFFER_NAMES, x.new_empty(0)) | repeats._asdict())
        self.points, self.smoothing, self.frame = (
            x,
            amounts,
            polynomial_tail.compute_frame(x.detach(), eps),
        )
        self.sigma = x.new_ones(1, 1) if sigma is None else inputs.convert_sigma(sigma, x)
        y, selects_sigma = repeats.average_rows(cast_to_float64(y)), sigma is None
        selects_sigma &= basis_functions.resolve_basis(basis).name not in POWERS
        self.is_sigma_auto = x.new_tensor(selects_sigma, dtype=torch.bool)
        if neighbors is None:
            self._fit_globally(y, is_auto)
        else:
            self.neighbors = checks.check_integer("neighbors", neighbors)
            self._fit_locally(y, is_auto)

    def forward(self, x: Tensor) -> Tensor:
        """The interpolant at `x`: `(*, D)` to `(*, T)`."""
        checks.check_feature_count("x", x, self.points.shape[1])
        interpolate = self._interpolate_locally if self.neighbors else self._interpolate_globally
        with without_autocast(x.device):
            out = interpolate(flatten_rows(x))
        return out.to(self.dtype).to(x.device).reshape(*x.shape[:-1], len(self.weight))

    @leave_inference_mode
    def replace_values(self, values: Any) -> Self:
        """Return a new interpolator of `values`, `(P, T)` or `(P,)`, at the same points.

        It keeps the smoothing, and shares the factorisation or the spatial index. An automatic
        width is selected again with `neighbors`, or if it cannot reproduce the new values.
        """
        if not len(self.smoothing):
            received, remedy = "one stored by release 0.2.0 or earlier", "Construct it again"
            raise checks.make_argument_error(
                "self", "an interpolator with its smoothing", received, remedy
            )
        y = inputs.convert_values(
            values, len(self.point_ids) or len(self.points), self.points.device
        )
        y = inputs.Repeats(self.point_ids, self.fractions).average_rows(cast_to_float64(y))
        other = copy.copy(self)
        other._set_up(self.dtype, {name: self.get_buffer(name).clone() for name in BUFFER_NAMES})
        other._cache = self._cache
        if not self.neighbors:
            other._solve(y, may_select_sigma=bool(self.is_sigma_auto))
            self._cache = self._cache or other._cache
        elif self.is_sigma_auto:
            other.sigma = torch.ones_like(self.sigma)
            other._fit_locally(y, False)
        else:
            other.weight = y.T
        return other

    def _fit_globally(self, values: Tensor, selects_smoothing: bool) -> None:
        points, row_count = self.points, len(self.point_ids) or len(self.points)
        job = f"Interpolating {row_count:,} points ({len(self.points):,} distinct)"
        remedy = "Pass neighbors, such as neighbors=50, or fit an RBFNetwork with fewer centres"
        matrix_count = LIVE_MATRICES * (1 + selects_smoothing)
        require_memory(matrix_count * 8 * len(points) ** 2, points.device, job, remedy)
        polynomial_tail.check_point_count("points", len(points), self.frame, self.degree)
        polynomial_tail.check_rank(self._compute_monomials(points.detach()), self.degree)
        self.diagonal_terms = points.new_tensor([1.0, 0.0])
        if power := self._get_power():
            # Solved at the points' own scale, which keeps the system balanced in any units.
            radius = float((points - points.mean(0)).detach().norm(dim=1).max()) or 1.0
            self.diagonal_terms = self.diagonal_terms * (self.sigma[0] / radius) ** power
            self.sigma = points.new_full((1, 1), radius)
        if self.is_sigma_auto:
            self._select_sigma(values, selects_smoothing)
        if selects_smoothing:
            system = self._make_system(values)
            self.smoothing = self.smoothing * system.select_smoothing(self.sigma)[0]
        self._solve(values)

    def _fit_locally(self, values: Tensor, selects_smoothing: bool) -> None:
        for argument, count in (("points", len(self.points)), ("neighbors", self.neighbors or 0)):
            polynomial_tail.check_point_count(argument, count, self.frame, self.degree)
        self.weight = values.T
        system = self._make_local_system()
        job, remedy = f"A system of {system.neighbor_count:,} neighbours", "Lower neighbors"
        require_memory(
            2 * LIVE_MATRICES * 8 * system.neighbor_count**2, self.points.device, job, remedy
        )
        factors = system.select_parameters(self._get_index(), selects_smoothing)
        self.sigma, self.smoothing = self.sigma * factors[0], self.smoothing * factors[1]

    def _get_power(self) -> int:
        """Return the basis's power of r if the interpolant does not depend on σ, else 0."""
        name = basis_functions.resolve_basis(self.basis).name
        return POWERS[name] if name in POWERS and self.degree >= MIN_DEGREE[name] else 0

    def _make_system(self, values: Tensor) -> InterpolationSystem:
        basis, monomials = (
            basis_functions.resolve_basis(self.basis),
            self._compute_monomials(self.points),
        )
        return InterpolationSystem(
            self.points, values, self.smoothing * self.diagonal_terms[0], monomials, basis
        )

    def _make_local_system(self) -> LocalSystem:
        tensors = self.points, self.weight.T, self.smoothing, self.sigma
        basis, count = (
            basis_functions.resolve_basis(self.basis),
            min(self.neighbors or 0, len(self.points)),
        )
        return LocalSystem(
            *tensors,
            basis,
            self.degree,
            count,
            bool(self.is_sigma_auto),
            self._get_power(),
            torch.finfo(self.dtype).eps,
        )

    def _select_sigma(self, values: Tensor, selects_smoothing: bool) -> None:
        if (values == values[0]).all():
            # Any width suits constant values, so it is selected for smooth ones that may follow.
            values = ((self.points - self.points.mean(0)).detach() @ self.frame).sin().sum(1, True)
        system = self._make_system(values)
        self.sigma = system.select_width(selects_smoothing)
        self.diagonal_terms[1] = system.compute_jitter(self.sigma)

    def _solve(self, values: Tensor, may_select_sigma: bool = False) -> None:
        jitter = self.diagonal_terms[1].detach()
        try:
            solution, self._cache = self._make_system(values).solve(self.sigma, jitter, self._cache)
        except ValueError:
            if not may_select_sigma:
                raise
            self._select_sigma(values, False)
            return self._solve(values)
        self.weight = solution[: len(values)].T.contiguous()
        self.tail = solution[len(values) :].T.contiguous()

    def _interpolate_globally(self, rows: Tensor) -> Tensor:
        dtype, queries = self._select_activation_dtype(rows), cast_to_float64(rows)
        out = self._sum_activations(rows if dtype == torch.float32 else queries, dtype)
        out = out + reference.linear(self._compute_monomials(queries), self.tail)
        if self.degree > 0 and self.frame.shape[1] < self.frame.shape[0]:
            out = self._reject_outside_subspace(out, rows)
        return out

    def _interpolate_locally(self, rows: Tensor) -> Tensor:
        return self._make_local_system().interpolate(cast_to_float64(rows), self._get_index())

    def _get_index(self) -> SpatialIndex:
        if self._cache is None or not self._cache.is_built_on(self.points):
            self._cache = SpatialIndex(self.points)
        return self._cache

    def _select_activation_dtype(self, rows: Tensor) -> torch.dtype:
        """Weights that cancel heavily need float64 activations, whatever the result's dtype."""
        if self.dtype == torch.float64 or not self._is_readable(rows):
            return torch.float64
        if len(rows) < MIN_FLOAT32_ROWS:
            return torch.float64
        with torch.no_grad():
            probes = self.points[:: -(-len(self.points) // PROBE_COUNT)]
            exact = self._sum_activations(probes, torch.float64)
            errors = (self._sum_activations(probes, torch.float32) - exact).abs().amax(0)
            spread = (exact + self._compute_monomials(probes) @ self.tail.T).std(0, correction=0)
        return torch.float32 if (errors <= FLOAT32_TOLERANCE * spread).all() else torch.float64

    def _reject_outside_subspace(self, out: Tensor, rows: Tensor) -> Tensor:
        """The points say nothing of the polynomial's slope away from their subspace."""
        is_outside = polynomial_tail.is_outside_subspace(
            cast_to_float64(rows.detach()), self.points.detach(), self.frame, _get_eps(rows)
        )
        if self._is_readable(rows) and is_outside.any():
            raise polynomial_tail.make_subspace_error(self.frame, int(is_outside.byte().argmax()))
        return out.masked_fill(is_outside[:, None], torch.nan)

    def _is_readable(self, rows: Tensor) -> bool:
        """Whether values can be read without stalling an accelerator or breaking a trace."""
        return self.points.is_cpu and not is_traced(rows, self.points)

    def _sum_activations(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        basis = basis_functions.resolve_basis(self.basis)
        parameters = RBFParameters(self.points.to(dtype), self.sigma.to(dtype), basis)
        return compute_readout(rows.to(self.points.device), parameters, self.weight, None).double()

    def _compute_monomials(self, x: Tensor) -> Tensor:
        coordinates = (x - self.points.mean(0)) @ self.frame
        return polynomial_tail.compute_monomials(coordinates, self.degree)


def _get_eps(x: Tensor) -> float:
    return torch.finfo(x.dtype if x.is_floating_point() else torch.float64).eps
