"""The library's operations as functions of tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rbf_torch import basis_functions, checks
from rbf_torch.conversion import convert_to_rows, convert_to_tensor
from rbf_torch.ops.neighbors import metrics as searches
from rbf_torch.ops.precision import (
    cast_like,
    cast_to_float64,
    get_compute_dtype,
    get_float64_device,
    is_traced,
    promote_to_float,
)
from rbf_torch.ops.rbf.activations import compute_activations, compute_readout
from rbf_torch.ops.rbf.parameters import RBFParameters
from rbf_torch.solvers.differentiable import solve_least_squares

__all__ = ["Nearest", "lstsq", "nearest", "rbf", "rbf_linear"]


def rbf(
    x: Tensor,
    centers: Tensor,
    sigma: float | Tensor = 1.0,
    *,
    basis: str | basis_functions.Function = "gaussian",
    normalize: bool = False,
    log_output: bool = False,
) -> Tensor:
    """`basis(‖x − c‖ / σ)` for every row and centre, or its logarithm; differentiable in all three.

    Shape:
        `x` is `(*, D)` and `centers` is `(M, D)`. `sigma` is a number, `(M,)` for a width per
        centre, `(1, D)` per feature, or `(M, D)`. The result is `(*, M)`, in the centres' dtype.

        For B problems, `centers` is `(B, M, D)` and `x` is `(B, *, D)`. They share a `sigma` of
        those shapes, or have their own in `(B, M)` or in `(B, M or 1, D or 1)`.
    """
    rows, parameters = _prepare_inputs(x, centers, sigma, basis, normalize, log_output)
    out = compute_activations(rows, parameters)
    return out.to(centers.dtype).reshape(*x.shape[:-1], out.shape[-1])


def rbf_linear(
    x: Tensor,
    centers: Tensor,
    sigma: float | Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    basis: str | basis_functions.Function = "gaussian",
    normalize: bool = False,
) -> Tensor:
    """`F.linear(rbf(x, centers, sigma), weight, bias)` without storing N × M, backward included.

    Shape:
        As `rbf`, with `weight` `(T, M)` and `bias` `(T,)`. The result is `(*, T)`. B problems share
        those, or have their own in `(B, T, M)` and `(B, T)`.
    """
    rows, parameters = _prepare_inputs(x, centers, sigma, basis, normalize, False)
    checks.check_tensor("weight", weight)
    batch_shape, center_count = tuple(centers.shape[:-2]), centers.shape[-2]
    if (
        weight.ndim < 2
        or weight.shape[:-2] not in ((), batch_shape)
        or weight.shape[-1] != center_count
    ):
        expected = _describe_shapes(batch_shape, f"outputs, {center_count}")
        raise checks.make_argument_error("weight", expected, tuple(weight.shape))
    output_count = weight.shape[-2]
    if bias is not None:
        checks.check_tensor("bias", bias)
        if bias.shape not in ((output_count,), (*batch_shape, output_count)):
            expected = _describe_shapes(batch_shape, f"{output_count},")
            raise checks.make_argument_error("bias", expected, tuple(bias.shape))
        bias = bias.unsqueeze(-2)
    out = compute_readout(rows, parameters, weight.expand(*batch_shape, -1, -1), bias)
    return out.to(centers.dtype).reshape(*x.shape[:-1], output_count)


class Nearest(NamedTuple):
    """The index of each row's nearest centre and the distance to it, `(*,)` each."""

    indices: Tensor
    distances: Tensor


def nearest(x: Any, centers: Any, *, metric: str = "euclidean") -> Nearest:
    """Each row's nearest centre and its distance to it. Exact, with ties to the lower index.

    `metric` is `"euclidean"`, `"cosine"` (1 − cos) or `"manhattan"`. The distances are
    differentiable in `x` and `centers`. NaN is refused; in a traced graph its row gets index −1.

    Shape:
        `x` is `(*, D)` and `centers` is `(M, D)`, or they are `(B, *, D)` and `(B, M, D)` for B
        problems. Both results have the shape of `x` without its last dimension.
    """
    checks.check_choice("metric", metric, searches.METRICS)
    centers = convert_to_rows("centers", centers, detach=False)
    checks.check_centers(centers, allow_batch=True)
    x = convert_to_rows("x", x, centers.shape[-1], detach=False)
    rows, has_values = _flatten_problems(x, centers), not is_traced(x, centers)
    if has_values:
        checks.check_finite("centers", centers.detach())
        checks.check_finite("x", x.detach())
    rows, centers = promote_to_float(rows).to(centers.device), promote_to_float(centers)
    centers = centers.to(get_compute_dtype(torch.promote_types(rows.dtype, centers.dtype)))
    if centers.ndim == 2:
        rows, centers = rows[None], centers[None]
    if has_values:
        labels = searches.nearest(rows.detach(), centers.detach(), 1, metric)[0]
    else:
        labels = searches.nearest_without_sync(rows.detach(), centers.detach(), metric, False)
    distances = searches.compute_assigned_distances(rows, centers, labels, metric, False)
    return Nearest(
        labels.reshape(x.shape[:-1]), cast_like(distances, centers).reshape(x.shape[:-1])
    )


def lstsq(a: Any, b: Any, *, ridge: float | str | Tensor = 0.0) -> Tensor:
    """Minimises `‖a @ w − b‖² + ridge · ‖w‖²`; of equally good solutions, gives the shortest.

    The work is in float64. A well-conditioned problem is solved from its Gram matrix and corrected
    once. Any other takes QR, then `torch.linalg.lstsq` on the triangle with its columns scaled, so
    the result is repeatable and safe when `a` is rank-deficient. It is differentiable in `a`, `b`
    and a tensor `ridge`, in reverse mode. `ridge="auto"` cross-validates each problem.

    Shape:
        `a` is `(*, N, M)`, `b` is `(*, N, T)` or `(*, N)`, and a tensor `ridge` is `()` or `(*,)`.
        The result is `(*, M, T)`. Leading dimensions broadcast, and each index in them is a
        problem of its own.
    """
    a, b = convert_to_rows("a", a, detach=False), convert_to_tensor("b", b, detach=False)
    b = (b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b).to(a.device)
    batch_shape = _broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch_shape is None or b.ndim < 2 or b.shape[-2] != a.shape[-2]:
        expected = f"shape (*, {a.shape[-2]}, outputs) that broadcasts with a, {tuple(a.shape)}"
        remedy = "Pass a row of b for each of a"
        raise checks.make_argument_error("b", expected, tuple(b.shape), remedy)
    ridges = _convert_ridge(ridge, batch_shape, a.device)
    dtype = torch.promote_types(*(promote_to_float(part[:0]).dtype for part in (a, b)))
    a, b = (part.expand(*batch_shape, -1, -1) for part in (a, b))
    weight = solve_least_squares(a, b, ridges)
    return weight.to(get_compute_dtype(dtype)).to(a.device)


def _convert_ridge(ridge: Any, batch_shape: tuple[int, ...], device: torch.device) -> Tensor | None:
    """Return a float64 ridge for each problem, or None for `"auto"`."""
    device = get_float64_device(device)
    if not isinstance(ridge, Tensor):
        value = checks.check_auto_or_number("ridge", ridge)
        if isinstance(value, str):
            return None
        return torch.full(batch_shape, value, dtype=torch.float64, device=device)
    checks.check_tensor("ridge", ridge)
    # A single number adds no dimension to the result.
    ridge = ridge.reshape(()) if ridge.numel() == 1 else ridge
    if _broadcast_shapes(batch_shape, ridge.shape) != batch_shape:
        expected = f"a number, or one for each problem in shape {batch_shape}"
        raise checks.make_argument_error("ridge", expected, tuple(ridge.shape))
    return cast_to_float64(ridge).to(device).expand(batch_shape)


def _broadcast_shapes(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """`torch.broadcast_shapes`, which takes a second to import sympy, or None if they conflict."""
    length = max(len(first), len(second))
    pairs = list(zip(*((1,) * (length - len(shape)) + tuple(shape) for shape in (first, second))))
    if any(one != other and 1 not in (one, other) for one, other in pairs):
        return None
    return tuple(other if one == 1 else one for one, other in pairs)


def _flatten_problems(x: Tensor, centers: Tensor) -> Tensor:
    """Return the rows as `(N, D)`, or as `(B, N, D)` for a batch of centres."""
    if centers.ndim == 2:
        return x.reshape(-1, x.shape[-1])
    if x.ndim < 3 or x.shape[0] != centers.shape[0]:
        expected = f"shape ({centers.shape[0]}, rows, {x.shape[-1]}), to match centers"
        remedy = "To give every problem the same rows, pass x.expand(len(centers), -1, -1)"
        raise checks.make_argument_error("x", expected, tuple(x.shape), remedy)
    return x.flatten(1, -2)


def _describe_shapes(batch_shape: tuple[int, ...], sizes: str) -> str:
    return f"shape ({sizes})" + "".join(
        f" or ({size}, {sizes.rstrip(',')})" for size in batch_shape
    )


def _prepare_inputs(
    x: Tensor, centers: Tensor, sigma: Any, basis: Any, normalize: bool, log_output: bool
) -> tuple[Tensor, RBFParameters]:
    checks.check_centers(centers, allow_batch=True)
    if not centers.is_floating_point():
        raise checks.make_argument_error(
            "centers", "a floating-point tensor", centers.dtype, "Use .float()"
        )
    checks.check_feature_count("x", x, centers.shape[-1])
    if not isinstance(sigma, Tensor):
        value = checks.check_number("sigma", sigma, positive=True)
        sigma = centers.new_full((), value, dtype=get_compute_dtype(centers.dtype))
    elif not is_traced(sigma, centers):
        checks.check_widths(sigma)
    width = _reshape_sigma(sigma, tuple(centers.shape)).to(centers.device)
    resolved = basis_functions.resolve_basis(basis, log_output)
    return _flatten_problems(x, centers), RBFParameters(centers, width, resolved, normalize)


def _reshape_sigma(sigma: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `sigma` with an axis for each of those of the centres, whose `shape` this is."""
    shaped = sigma.reshape(-1, 1) if sigma.ndim < 2 else sigma
    is_valid = shaped.ndim <= len(shape) and _broadcast_shapes(shaped.shape, shape) == shape
    if len(shape) == 3 and sigma.shape == shape[:2] and sigma.numel() > 1:
        if is_valid:
            expected = f"shape {(*shape[:2], 1)} or {(1, *sigma.shape)}"
            received = f"{tuple(sigma.shape)}, which could be either"
            raise checks.make_argument_error("sigma", expected, received, "Add the missing axis")
        shaped, is_valid = sigma[..., None], True
    if not is_valid:
        forms = [shape[-2:-1], (1, shape[-1]), shape[-2:]] + [shape[:2], shape] * (len(shape) == 3)
        expected = f"a number, or shape {', '.join(map(str, forms[:-1]))} or {forms[-1]}"
        raise checks.make_argument_error("sigma", expected, tuple(sigma.shape))
    return shaped.expand(*shape[:-2], -1, -1)
