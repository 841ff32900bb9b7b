"""The linear system of an interpolator, and the selection of its parameters by leave-one-out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.basis_functions import Basis
from rbf_torch.ops.neighbors.metrics import nearest_other
from rbf_torch.ops.rbf.activations import compute_activations, compute_readout
from rbf_torch.ops.rbf.parameters import RBFParameters

EPS = torch.finfo(torch.float64).eps
# These are definite with a minus sign, which matters once smoothing is added to the diagonal.
NEGATED = ("multiquadric", "linear", "quintic")
# A solution has to meet its own equations to this fraction of the values' spread.
MAX_RESIDUAL = 1e-3
# Errors below this fraction of the spread count as none: a Gaussian system resolves about √ε.
NEGLIGIBLE_ERROR = 1e-8
# The search doubles the width until it is this many times the points' radius.
MAX_RADII = 8.0
# It halves the width at most this often, since the interpolant would decay between the points.
MAX_HALVINGS = 2
# Leave-one-out scores this many of the most isolated points, and as many of the others.
PROBE_COUNT = 128
SINGULAR_REMEDY = "Add smoothing, merge points that nearly coincide, or lower sigma"


class Factorization(NamedTuple):
    inputs: list[Tensor]  # copies of all that the matrix depends on
    factors: Tensor
    pivots: Tensor
    max_entry: Tensor


class InterpolationSystem(NamedTuple):
    """`[[Φ + diag(smoothing), Q], [Qᵀ, 0]] @ solution = [values, 0]`, in float64."""

    points: Tensor  # (P, D), distinct
    values: Tensor  # (P, T)
    smoothing: Tensor  # (P,)
    monomials: Tensor  # Q, (P, terms)
    basis: Basis

    def solve(
        self, sigma: Tensor, jitter: Tensor, cached: Factorization | None
    ) -> tuple[Tensor, Factorization | None]:
        """Return the weights and then the polynomial's coefficients, `(P + terms, T)`.

        Also returns the factorisation, which is `cached` if that is still valid.
        """
        inputs = [self.points, self.smoothing, self.monomials, sigma, jitter]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            matrix, cached = self._make_matrix(sigma, jitter), None
            solution, max_entry = (
                torch.linalg.solve_ex(matrix.T, self._make_rhs()).result,
                matrix.new_tensor(math.inf),
            )
        else:
            if cached is None or not all(map(torch.equal, inputs, cached.inputs)):
                cached = self._factorize(self._make_matrix(sigma, jitter), inputs)
            solution = torch.linalg.lu_solve(cached.factors, cached.pivots, self._make_rhs())
            max_entry = cached.max_entry
        # Measuring the residual costs several solves, so it is skipped where a bound suffices.
        weights = solution.detach().abs()
        bound = EPS * len(solution) * max_entry * weights.sum(0) + jitter * weights.amax(0)
        is_bounded = (bound <= MAX_RESIDUAL * measure_spread(self.values)).all()
        if not (is_bounded or self._measure_residual(sigma, solution) <= MAX_RESIDUAL):
            raise checks.make_argument_error(
                "points", "a solvable system", "one that is singular in float64", SINGULAR_REMEDY
            )
        return solution, cached

    @torch.no_grad()
    def compute_jitter(self, sigma: Tensor) -> Tensor:
        """Return the matrix's rounding error, which on the diagonal keeps a wide basis solvable."""
        return _estimate_rounding_error(self._compute_kernel(sigma))

    @torch.no_grad()
    def select_smoothing(self, sigma: Tensor) -> tuple[float, float]:
        """Return the factor for `smoothing` with the lowest leave-one-out error, and that error.

        One eigendecomposition, in the null space of Qᵀ, gives every point's error at any factor.
        """
        scale, term_count = self.smoothing.rsqrt()[:, None], self.monomials.shape[1]
        if len(scale) <= term_count + 1:
            return 0.0, 0.0
        null_space = torch.linalg.qr(self.monomials * scale, "complete").Q[:, term_count:] * scale
        kernel = self._get_sign() * null_space.T @ self._compute_kernel(sigma) @ null_space
        eigenvalues, vectors = torch.linalg.eigh(kernel)
        vectors, spread = null_space @ vectors, measure_spread(self.values)
        coordinates, squares = vectors.T @ (self.values / spread), vectors.square()
        # A point that alone determines a term of the polynomial cannot be left out.
        is_scored = squares.sum(1) > 1e-9 * scale[:, 0] ** 2
        errors = {}
        for step in range(-104, 17):
            factor = float(eigenvalues.abs().max()) * 10 ** (step / 8)
            inverses = 1 / (eigenvalues + factor)
            residuals = vectors @ (coordinates * inverses[:, None]) / (squares @ inverses)[:, None]
            errors[factor] = float(residuals[is_scored].square().mean().sqrt().nan_to_num(math.inf))
        return min(errors.items(), key=lambda item: item[1])

    def select_width(self, selects_smoothing: bool) -> Tensor:
        """Return the mean spacing times the power of two with the lowest leave-one-out error."""
        points, point_count = self.points, len(self.points)
        if point_count == 1:
            return points.new_ones(1, 1)
        gaps = (points - points[nearest_other(points.detach()[None])[0]]).norm(dim=1)
        start = (2 * self.basis.width * gaps.mean()).view(1, 1)
        with torch.no_grad():
            order = gaps.argsort(descending=True, stable=True)
            stride = max(point_count // PROBE_COUNT, 1)
            probes = torch.cat([order[:PROBE_COUNT], order[PROBE_COUNT::stride]])
            radius = (points - points.mean(0)).norm(dim=1).max()
            max_exponent = int((MAX_RADII * radius / (2 * gaps.mean())).log2())

            def score_width(sigma: Tensor) -> float:
                return (
                    self.select_smoothing(sigma)[1]
                    if selects_smoothing
                    else self._score_width(sigma, probes)
                )

            scores = {0: score_width(start)}
            for exponent in range(1, max_exponent + 1):
                # The score has local minima, and a wider basis may be solvable where this is not.
                if min(scores.values()) <= NEGLIGIBLE_ERROR:
                    break
                scores[exponent] = score_width(start * 2**exponent)
            for exponent in range(0, -MAX_HALVINGS, -1):
                if scores[exponent] > min(scores.values()):
                    break
                scores[exponent - 1] = score_width(start * 2 ** (exponent - 1))
        return start * 2 ** min(scores, key=scores.__getitem__)

    def _score_width(self, sigma: Tensor, probes: Tensor) -> float:
        """Return the relative leave-one-out error at `probes`, raised if the values are missed."""
        matrix = self._make_matrix(sigma, None)
        _, factors, pivots, _ = self._factorize(matrix, [])
        solution = torch.linalg.lu_solve(factors, pivots, self._make_rhs())
        unit_vectors = matrix.new_zeros(len(matrix), len(probes)).scatter_(0, probes[None], 1.0)
        inverse_diagonal = torch.linalg.lu_solve(factors, pivots, unit_vectors)[probes].diagonal()
        # Rippa's formula: a point's error without it is its weight over the inverse's diagonal.
        errors = solution[probes] / inverse_diagonal[:, None] / measure_spread(self.values)
        error = float(errors.square().mean().sqrt())
        residual = self._measure_residual(sigma, solution)
        if not (residual <= MAX_RESIDUAL and math.isfinite(error)):
            return math.inf
        return error * math.sqrt(1 + residual / NEGLIGIBLE_ERROR)

    def _factorize(self, matrix: Tensor, inputs: list[Tensor]) -> Factorization:
        # It is symmetric, and its transpose is laid out as LAPACK expects.
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrix.T)
        copies = [tensor.detach().clone() for tensor in inputs]
        return Factorization(copies, factors, pivots, torch.stack(matrix.aminmax()).abs().max())

    def _make_matrix(self, sigma: Tensor, jitter: Tensor | None) -> Tensor:
        """`jitter` is part of the diagonal but not of the equations. `None` computes it."""
        point_count, size = len(self.points), sum(self.monomials.shape)
        matrix = self.values.new_zeros(size, size)
        matrix[:point_count, :point_count] = self._compute_kernel(sigma)
        jitter = _estimate_rounding_error(matrix) if jitter is None else jitter
        matrix.diagonal()[:point_count] += self._get_sign() * (self.smoothing + jitter)
        matrix[:point_count, point_count:] = self.monomials
        matrix[point_count:, :point_count] = self.monomials.T
        return matrix

    def _compute_kernel(self, sigma: Tensor) -> Tensor:
        return compute_activations(self.points, RBFParameters(self.points, sigma, self.basis))

    def _get_sign(self) -> int:
        return -1 if self.basis.name in NEGATED else 1

    def _make_rhs(self) -> Tensor:
        return torch.nn.functional.pad(self.values, (0, 0, 0, self.monomials.shape[1]))

    @torch.no_grad()
    def _measure_residual(self, sigma: Tensor, solution: Tensor) -> float:
        """Return the largest error at the points, relative to the spread of its output."""
        weight, coefficients = solution.tensor_split([len(self.points)])
        parameters = RBFParameters(self.points, sigma, self.basis)
        out = compute_readout(self.points, parameters, weight.T, self.monomials @ coefficients)
        residuals = out + self._get_sign() * self.smoothing[:, None] * weight - self.values
        return float((residuals.abs() / measure_spread(self.values)).max())


def measure_spread(values: Tensor) -> Tensor:
    """Return a positive scale, `(T,)`, for the errors of `values`, `(P, T)`."""
    values = values.detach()
    spread = values.std(0, correction=0) + 1e-9 * values.abs().amax(0)
    return torch.where(spread > 0, spread, 1.0)


def _estimate_rounding_error(matrix: Tensor) -> Tensor:
    return EPS * torch.linalg.vector_norm(matrix.detach())
