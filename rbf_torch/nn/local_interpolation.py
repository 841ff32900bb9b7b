"""Interpolation from each query's nearest points: one small system for each neighbourhood."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch import checks
from rbf_torch.basis_functions import Basis
from rbf_torch.nn.interpolation_system import (
    EPS,
    MAX_RESIDUAL,
    NEGATED,
    SINGULAR_REMEDY,
    measure_spread,
)
from rbf_torch.nn.polynomial_tail import compute_monomials
from rbf_torch.ops.neighbors.spatial_index import SpatialIndex
from rbf_torch.ops.precision import is_traced
from rbf_torch.ops.rbf.activations import compute_activations
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.ops.tiling import make_row_slices

# A term of the polynomial is undetermined if its square over the neighbours is below this.
MIN_TERM_SQUARE = 1e-12
# A query is refused if it depends on such a term by more than this fraction.
MAX_UNDETERMINED_FRACTION = 1e-4
# The points' rounding adds to both, up to this fraction of a neighbourhood's extent.
MAX_ROUNDING = 0.01
# The size of the `Patches` that are held at once. Their queries share equal neighbourhoods.
CHUNK_CELLS = 2**22
# Leave-one-out scores this many points.
PROBE_COUNT = 1024


class Patches(NamedTuple):
    """The interpolants of B neighbourhoods."""

    origin: Tensor  # (B, 1, D)
    extents: Tensor  # (B, 1, D): the units of the polynomial's coordinates
    width: Tensor  # (B, 1, 1)
    centers: Tensor  # (B, k, D): the neighbours, from `origin` and in units of `width`
    coefficients: Tensor  # (B, k + terms, T)
    # (B, terms, terms): onto the terms that the points do not determine, over the tolerance
    null_projector: Tensor
    residual: Tensor  # (B,), relative to the spread of the values


class LocalSystem(NamedTuple):
    """The arguments of `RBFInterpolator`, in float64."""

    points: Tensor
    values: Tensor
    smoothing: Tensor
    sigma: Tensor
    basis: Basis
    degree: int
    neighbor_count: int
    # Whether `sigma` is a multiple of each neighbourhood's radius.
    is_sigma_relative: bool
    # Of r, for a basis whose interpolant is the same at any width; else 0.
    power: int
    eps: float  # of the dtype in which the points were given

    def interpolate(self, queries: Tensor, index: SpatialIndex) -> Tensor:
        """Return the values, `(N, T)`, at `queries`, `(N, D)`."""
        feature_count, output_count = self.points.shape[1], self.values.shape[1]
        term_count = math.comb(feature_count + self.degree, feature_count)
        size = max(
            CHUNK_CELLS // (self.neighbor_count * (feature_count + output_count) + term_count**2), 1
        )
        parts, spread = [self.values[:0]], measure_spread(self.values)
        for start in range(0, len(queries), size):
            chunk = queries[start : start + size]
            neighbors, patch_ids = _FindNeighborhoods.apply(chunk, index, self.neighbor_count)
            out, is_undetermined, is_singular = self._evaluate(chunk, neighbors, patch_ids, spread)
            if (is_undetermined | is_singular).any():
                raise self._make_error(start, is_undetermined, is_singular)
            parts.append(out)
        return torch.cat(parts)

    @torch.no_grad()
    def select_parameters(
        self, index: SpatialIndex, selects_smoothing: bool
    ) -> tuple[float, float]:
        """Return the factors for `sigma` and `smoothing` with the lowest leave-one-out error."""
        count = min(self.neighbor_count, len(self.points) - 1)
        if not count or not (selects_smoothing or self.is_sigma_relative):
            return 1.0, float(not selects_smoothing)
        probes = torch.arange(len(self.points), device=self.points.device)
        probes = probes[:: -(-len(probes) // PROBE_COUNT)]
        neighbors = index.find_neighbors(self.points[probes], count + 1)
        neighbors = neighbors.gather(1, (neighbors == probes[:, None]).byte().argsort(stable=True))
        neighbors, spread = neighbors[:, :count], measure_spread(self.values)

        def measure_error(factors: tuple[float, float]) -> tuple[int, float]:
            system = self._replace(
                sigma=self.sigma * factors[0], smoothing=self.smoothing * factors[1]
            )
            out, is_undetermined, is_singular = system._evaluate(
                self.points[probes],
                neighbors,
                torch.arange(len(probes), device=probes.device),
                spread,
            )
            errors = ((out - self.values[probes]) / spread)[~is_undetermined]
            return int(is_singular.sum()), float(errors.square().nansum())

        widths = [2.0**exponent for exponent in range(-3, 4)] if self.is_sigma_relative else [1.0]
        if not selects_smoothing:
            return min(itertools.product(widths, [1.0]), key=measure_error)
        radius = (self.points[neighbors[:, -1]] - self.points[probes]).norm(dim=1).median()
        unit = float(radius / self.sigma) ** self.power
        amounts = [0.0, *(unit * 10.0**exponent for exponent in range(-8, 4))]
        width, amount = min(itertools.product(widths, amounts), key=measure_error)
        return min(((width, amount * 10 ** (step / 4)) for step in range(-3, 4)), key=measure_error)

    def _evaluate(
        self, queries: Tensor, neighbors: Tensor, patch_ids: Tensor, spread: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, and masks of the queries whose value is undetermined or inaccurate."""
        count, like = neighbors.shape[1], (queries.dtype, queries.device)
        tiles = make_row_slices(
            len(neighbors), count * (count + queries.shape[1]), *like, at_least=2
        )
        parts = [self._solve_patches(neighbors[tile], spread) for tile in tiles]
        patches = Patches(*map(torch.cat, zip(*parts)))
        results = [
            self._evaluate_patches(
                queries[tile], Patches(*(_gather_rows(p, patch_ids[tile]) for p in patches))
            )
            for tile in make_row_slices(len(queries), count * queries.shape[1], *like)
        ]
        out, is_undetermined = map(torch.cat, zip(*results))
        is_singular = ~(patches.residual <= MAX_RESIDUAL)[patch_ids] & queries.isfinite().all(1)
        return out, is_undetermined, is_singular

    def _solve_patches(self, neighbors: Tensor, spread: Tensor) -> Patches:
        points, count = _gather_rows(self.points, neighbors), neighbors.shape[1]
        origin = points.detach().mean(1, keepdim=True)
        points = points - origin
        squares = points.square().sum(2).amax(1)[:, None, None]
        radius = torch.where(squares > 0, squares, 1.0).sqrt()
        # An axis that varies only by rounding must not be magnified.
        extents = points.detach().abs().amax(1, keepdim=True)
        extents = torch.where(extents > 8 * EPS * origin.abs(), extents, radius.detach())
        width = self.sigma * (radius if self.is_sigma_relative else torch.ones_like(radius))
        smoothing = self.smoothing.take(neighbors) * (-1 if self.basis.name in NEGATED else 1)
        if self.power:  # Solved at its own scale, which keeps the system balanced at any density.
            width = radius.detach()
            smoothing = smoothing * (self.sigma / width[:, 0]) ** self.power
        monomials = compute_monomials(points / extents, self.degree)
        rounding = (self.eps * origin.abs() / extents).amax(2, keepdim=True).clamp(max=MAX_ROUNDING)
        null_projector = _compute_null_projector(monomials.detach(), rounding)
        # The padding becomes the polynomial's rows and columns, which saves a copy of the rest.
        padding, centers = (0, 0, 0, monomials.shape[2]), points / width
        matrix = self._compute_activations(padded := F.pad(centers, padding), padded)
        matrix.diagonal(0, 1, 2)[:, :count] += smoothing
        matrix[:, :count, count:], matrix[:, count:, :count] = monomials, monomials.mT
        matrix[:, count:, count:] = -null_projector
        rhs = F.pad(_gather_rows(self.values, neighbors), padding)
        # It is symmetric, and its transpose is laid out as LAPACK expects.
        coefficients = torch.linalg.solve_ex(matrix.mT, rhs).result
        with torch.no_grad():
            residual = ((coefficients.mT @ matrix - rhs.mT).abs().amax(2) / spread).amax(1)
        return Patches(
            origin,
            extents,
            width,
            centers,
            coefficients,
            null_projector / (MAX_UNDETERMINED_FRACTION + 4 * rounding),
            residual,
        )

    def _evaluate_patches(self, queries: Tensor, patches: Patches) -> tuple[Tensor, Tensor]:
        offsets = queries[:, None] - patches.origin
        activations = self._compute_activations(offsets / patches.width, patches.centers)
        monomials = compute_monomials(offsets / patches.extents, self.degree)
        out = (torch.cat([activations, monomials], 2).mT * patches.coefficients).sum(1)
        undetermined = (patches.null_projector * monomials.detach()).sum(2).norm(dim=1)
        return out, undetermined > monomials[:, 0].detach().norm(dim=1)

    def _compute_activations(self, x: Tensor, centers: Tensor) -> Tensor:
        """Return a new tensor `(B, n, k)`, for a width of 1."""
        basis, needs_grad = self.basis, x.requires_grad or centers.requires_grad or is_traced(x)
        if needs_grad or basis.slope is None or not x.is_cpu:
            parameters = RBFParameters(centers, x.new_ones(len(x), 1, 1), basis)
            return compute_activations(x, parameters).clone()
        # The general route spends most of its time on calls when problems are this small.
        if (
            x is centers and self.power and not basis.cusp
        ):  # Within a unit ball, a product is exact enough.
            squares = (x * x) @ x.new_ones(x.shape[2], 1)
            ones = torch.ones_like(squares)
            u = (torch.cat([x, squares, ones], 2) @ torch.cat([-2 * x, ones, squares], 2).mT).abs_()
        else:
            u = torch.cdist(x, centers, 2, "donot_use_mm_for_euclid_dist").square_()
        return basis.value(basis.argument(u if basis.scale == 1 else u.mul_(basis.scale)))

    def _make_error(
        self, first_row: int, is_undetermined: Tensor, is_singular: Tensor
    ) -> Exception:
        row = int((is_undetermined | is_singular).byte().argmax())
        expected = f"queries whose {self.neighbor_count} neighbours determine an interpolant"
        cause, remedy = "give a system that is singular in float64", SINGULAR_REMEDY
        if is_undetermined[row]:
            cause = f"lie on one line, plane or curve, which is degenerate for degree {self.degree}"
            remedy = "Raise neighbors, or use basis='linear', which fits no slope"
        received = f"one at row {first_row + row} whose neighbours {cause}"
        return checks.make_argument_error("x", expected, received, remedy)


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """`values[indices]`, several times faster."""
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def _compute_null_projector(monomials: Tensor, rounding: Tensor) -> Tensor:
    """Return the projector onto the null space of each of `monomials`, `(B, k, terms)`."""
    identity = torch.eye(monomials.shape[2], dtype=monomials.dtype, device=monomials.device)
    min_square = MIN_TERM_SQUARE + monomials.shape[1] * rounding.square()
    projector = torch.linalg.inv_ex(monomials.mT @ monomials / min_square + identity).inverse
    # A sound neighbourhood gets exactly zero, so that its system is the textbook one.
    is_degenerate = projector.diagonal(0, 1, 2).sum(1) > 0.5
    eigenvalues, vectors = torch.linalg.eigh(projector[is_degenerate])
    projector.zero_()[is_degenerate] = (vectors * (eigenvalues > 0.5)[:, None]) @ vectors.mT
    return projector


class _FindNeighborhoods(torch.autograd.Function):
    """Returns the distinct neighbourhoods `(B, k)`, and each query's index among them `(N,)`.

    As a `Function`, it is given plain tensors under `torch.func.jacrev` too.
    """

    @staticmethod
    def forward(queries: Tensor, index: SpatialIndex, count: int) -> tuple[Tensor, Tensor]:
        neighbors = index.find_neighbors(queries, count)
        # A sum of 64-bit hashes identifies a set, whatever its order.
        hashes = (neighbors + 1) * 0x2545F4914F6CDD1D
        hashes = (hashes ^ hashes >> 32) * 0x5851F42D4C957F2D
        keys, patch_ids = (hashes ^ hashes >> 29).sum(1).unique(return_inverse=True)
        rows = torch.arange(len(queries), device=keys.device)
        return neighbors[
            keys.scatter_reduce(0, patch_ids, rows, "amin", include_self=False)
        ], patch_ids

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output)
