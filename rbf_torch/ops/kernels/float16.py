"""Float32 products on float16 tensor cores: each operand is a high and a low part under a scale."""

import triton
import triton.language as tl


@triton.jit
def compute_scale(magnitude: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the power of two that divides `magnitude` into [2¹³, 2¹⁴), and its inverse."""
    exponent = tl.maximum(magnitude, 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000
    bits = exponent - (13 << 23)
    return bits.to(tl.float32, bitcast=True), ((254 << 23) - bits).to(tl.float32, bitcast=True)


@triton.jit
def split_parts(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def multiply_parts(
    a_high: tl.tensor,
    a_low: tl.tensor,
    b_high: tl.tensor,
    b_low: tl.tensor,
    accumulator: tl.tensor,
    IS_TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Return `accumulator + a @ b` to 22 bits.

    Tensor cores round their sums towards zero, so the small terms come first. With `IS_TRANSPOSED`
    they are swapped, which gives exactly the transpose of the product with `a` and `b` swapped.
    """
    if IS_TRANSPOSED:
        accumulator = tl.dot(a_low, b_high, tl.dot(a_high, b_low, accumulator))
    else:
        accumulator = tl.dot(a_high, b_low, tl.dot(a_low, b_high, accumulator))
    return tl.dot(a_high, b_high, accumulator)


@triton.jit
def clamp_magnitude(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clamp to ±LIMIT. NaN passes through."""
    return tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
