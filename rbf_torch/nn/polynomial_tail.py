"""The polynomial of an interpolator, in the affine subspace that its points span."""

import itertools
import math

import torch
from torch import Tensor

from rbf_torch import checks

# Points that leave a subspace by less than this fraction of their extent lie in it.
SUBSPACE_TOLERANCE = 1e-6
# So do those that leave it by this many ε of their coordinates, as a rotation would make them.
ROUNDING_IN_EPS = 2.0
# A query may be this many times as far from the subspace as a point.
QUERY_MARGIN = 8.0


def compute_frame(points: Tensor, eps: float) -> Tensor:
    """Return the map, `(D, d)`, from centred points to whitened coordinates in their subspace.

    So a constant coordinate, or points on a line, leave the polynomial no undetermined term. `eps`
    is that of the dtype in which the points were given.
    """
    centered, root_count = points - points.mean(0), math.sqrt(len(points))
    extents = centered.abs().amax(0)
    rounding = ROUNDING_IN_EPS * eps * (points.abs().amax(0) + extents.max())
    scale = torch.where(points.amax(0) - points.amin(0) > 2 * rounding, 1 / extents, 0.0)
    _, singular_values, axes = torch.linalg.svd(centered * scale, full_matrices=False)
    noise = (axes * rounding * scale).norm(dim=1) * root_count / 4
    is_kept = singular_values > noise.maximum(SUBSPACE_TOLERANCE * singular_values[0])
    return scale[:, None] * axes[is_kept].T * (root_count / singular_values[is_kept])


def compute_monomials(coordinates: Tensor, degree: int) -> Tensor:
    """Return the terms of the polynomial, `(*, terms)`, at `coordinates`, `(*, d)`."""
    ones = coordinates.new_ones(*coordinates.shape[:-1], 1)
    columns = [
        math.prod((coordinates[..., axis : axis + 1] for axis in axes), start=ones)
        for order in range(degree + 1)
        for axes in itertools.combinations_with_replacement(range(coordinates.shape[-1]), order)
    ]
    return torch.cat(columns, -1) if columns else ones[..., :0]


def check_point_count(argument: str, count: int, frame: Tensor, degree: int) -> None:
    if degree >= 0 and (term_count := math.comb(frame.shape[1] + degree, degree)) > count:
        expected = f"at least {term_count} distinct points for degree {degree}"
        raise checks.make_argument_error(
            argument, expected, count, "Add points or lower the degree"
        )


def check_rank(monomials: Tensor, degree: int) -> None:
    """Raise unless the points at which `monomials` were computed determine the polynomial."""
    if monomials.numel() and torch.linalg.matrix_rank(monomials) < monomials.shape[1]:
        received = "points that all lie on a curve or surface of that degree"
        raise checks.make_argument_error(
            "points", f"enough spread for degree {degree}", received, "Lower the degree"
        )


def is_outside_subspace(queries: Tensor, points: Tensor, frame: Tensor, eps: float) -> Tensor:
    """Return a mask, `(N,)`, of the `queries` that are off the points' subspace beyond rounding."""
    origin = points.mean(0)
    points, offsets = points - origin, queries - origin
    projection = frame @ ((points @ frame).T @ points) / points.shape[0]
    thickness = (points - points @ projection).norm(dim=1).max()
    extent = points.norm(dim=1).max()
    rounding = (SUBSPACE_TOLERANCE + eps) * (extent + offsets.norm(dim=1)) + eps * origin.norm()
    # The subspace's tilt is uncertain too, which matters more the farther a query is.
    reach = (offsets @ frame).norm(dim=1).clamp(min=1)
    distances = (offsets - offsets @ projection).norm(dim=1)
    return distances > QUERY_MARGIN * (thickness * reach + rounding)


def make_subspace_error(frame: Tensor, row: int) -> ValueError:
    subspace = {1: "line", 2: "plane"}.get(frame.shape[1], "subspace")
    expected = (
        f"queries in the {subspace} in which all the interpolation points lie "
        f"({frame.shape[1]} of {frame.shape[0]} dimensions)"
    )
    remedy = f"Add a point off that {subspace}, or use basis='linear', which fits no slope"
    return checks.make_argument_error("x", expected, f"one off it at row {row}", remedy)
