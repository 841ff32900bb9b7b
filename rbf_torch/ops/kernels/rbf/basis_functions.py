"""The built-in bases of `rbf_torch.basis_functions`, inside a kernel."""

import triton
import triton.language as tl

from rbf_torch import basis_functions

LOG2E, LN2 = map(tl.constexpr, (basis_functions.LOG2E, basis_functions.LN2))


@triton.jit
def evaluate_basis(u: tl.tensor, VARIANT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`(e, v, s)`: the basis is `2**e · v`, and its slope in u is `2**e · s` times its gain.

    The exponent is kept apart so that normalising can shift it before it underflows.
    """
    BASIS: tl.constexpr = VARIANT.basis
    # Rounding may have pushed u past zero, which only the Gaussian tolerates.
    if BASIS != "gaussian":
        u = tl.maximum(u, 0.0, propagate_nan=tl.PropagateNan.ALL)
    exponent = tl.zeros(u.shape, tl.float32)
    value = exponent + 1
    slope = value
    if BASIS == "gaussian":
        exponent = u
    elif BASIS == "inverse_quadratic":
        value = 1 / (1 + u)
        slope = value * value
    elif BASIS == "multiquadric":
        value = tl.sqrt(1 + u)
        slope = 1 / value
    elif BASIS == "inverse_multiquadric":
        value = tl.rsqrt(1 + u)
        slope = value * value * value
    elif BASIS == "thin_plate":
        logarithm = tl.log(tl.where(u > 0, 2 * u, 1.0))
        value = u * logarithm
        slope = logarithm + 1
    else:
        exponent, value, slope = _evaluate_rooted(tl.sqrt(u), exponent, value, BASIS)
    if VARIANT.is_logarithm:
        slope = tl.where(value == 0, 0.0, slope / value)
        exponent, value = tl.zeros_like(exponent), exponent * LN2 + tl.log(value)
    return exponent, value, slope


@triton.jit
def _evaluate_rooted(
    r: tl.tensor, exponent: tl.tensor, value: tl.tensor, BASIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    # On a centre, a cusp's slope counts as zero.
    slope = 1 / tl.where(r > 0, r, float("inf"))
    if BASIS == "laplacian":
        exponent = -r
    elif BASIS == "linear":
        value = r
    elif BASIS == "matern32":
        exponent = r * -LOG2E
        slope = value
        value = 1 + r
    elif BASIS == "matern52":
        exponent = r * -LOG2E
        slope = 1 + r
        value = slope + r * r * (1 / 3)
    elif BASIS == "cubic":
        slope = r
        value = r * r * r
    elif BASIS == "quintic":
        slope = r * r * r
        value = slope * r * r
    else:
        tl.static_assert(BASIS == "wendland")
        rest = tl.where(r > 1, 0.0, 1 - r)
        slope = -rest * rest * rest
        value = slope * rest * (4 * rest - 5)
    return exponent, value, slope
