"""Validation of arguments and data, and the wording of its errors."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

COMPLEX_REMEDY = "Pass the real and imaginary parts as separate columns"


class NotFittedError(RuntimeError, ValueError):
    """A model was used before it was fitted."""

    @classmethod
    def of(cls, model: object, remedy: str = "Call fit first") -> "NotFittedError":
        """The error that names the class of `model`, and what to do."""
        return cls(f"This {type(model).__name__} is not fitted yet. {remedy}.")


def make_argument_error(
    argument: str, expected: str, received: object, remedy: str = ""
) -> ValueError:
    """The error for every bad argument: what was expected, what came, and what to do."""
    message = f"{argument}: expected {expected}, received {received}."
    return ValueError(f"{message} {remedy}." if remedy else message)


def check_integer(argument: str, value: Any, minimum: int = 1) -> int:
    """`value` as a plain int, since a NumPy one would not load from a model file."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise make_argument_error(argument, f"an integer of at least {minimum}", repr(value))
    return int(value)


def check_number(
    argument: str, value: Any, *, positive: bool = False, maximum: float = math.inf
) -> float:
    """`value` as a plain float that is finite and not negative."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    result = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(result) and 0 <= result <= maximum) or (positive and result == 0):
        bounds = "above 0" if positive else "of at least 0"
        bounds += f" and at most {maximum:g}" if maximum < math.inf else ""
        raise make_argument_error(argument, f"a finite number {bounds}", repr(value))
    return result


def check_auto_or_number(argument: str, value: Any, *, positive: bool = False) -> float | str:
    if isinstance(value, str):
        if value != "auto":
            raise make_argument_error(argument, "'auto' or a number", repr(value))
        return "auto"
    return check_number(argument, value, positive=positive)


def check_choice(argument: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise make_argument_error(argument, "one of " + ", ".join(map(repr, options)), repr(value))
    return str(value)


def check_floating_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise make_argument_error("dtype", "a floating-point torch.dtype", dtype)
    return dtype


def check_tensor(argument: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{argument}: expected a tensor, received {type(value).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if value.is_complex():
        raise make_argument_error(argument, "real numbers", value.dtype, COMPLEX_REMEDY)


def check_feature_count(argument: str, x: Tensor, count: int) -> None:
    """Checks that `x` is `(*, count)`. Looks at no value, so it is safe in `forward`."""
    check_tensor(argument, x)
    if x.ndim == 0 or x.shape[-1] != count:
        remedy = "Add the feature axis with x[..., None]" if count == 1 else "Put features last"
        raise make_argument_error(argument, f"shape (*, {count})", tuple(x.shape), remedy)


def sum_values(x: Tensor, allow_nan: bool = False) -> Tensor:
    """Return a sum that is finite only if every cell is. Float16 would overflow at 65,504."""
    dtype = torch.float32 if x.dtype == torch.float16 else None
    return x.nansum(dtype=dtype) if allow_nan and x.is_floating_point() else x.sum(dtype=dtype)


def check_finite(argument: str, x: Tensor, *, first_row: int = 0, allow_nan: bool = False) -> None:
    """Checks every cell of `x`, `(*, D)`, and names the first bad one."""
    if not x.is_floating_point() or x.numel() == 0:
        return
    # One read and no temporary. A sum that merely overflows is cleared by the search below.
    if math.isfinite(sum_values(x, allow_nan)):
        return
    rows = x.reshape(-1, x.shape[-1]) if x.ndim > 1 else x.reshape(-1, 1)
    bad = rows.isinf() if allow_nan else ~rows.isfinite()
    if bad.any():
        row = int(bad.any(1).byte().argmax())
        column = int(bad[row].byte().argmax())
        value = str(rows[row, column].item()).replace("nan", "NaN")
        received = f"{value} at row {first_row + row}, column {column}"
        remedy = "Drop that row, or fill in its missing, masked or infinite cells"
        raise make_argument_error(argument, "finite values", received, remedy)


def check_weights(weight: Tensor, *, first_row: int = 0) -> None:
    check_finite("sample_weight", weight, first_row=first_row)
    if weight.numel() and weight.min() < 0:
        row = int(weight.argmin())
        received = f"{weight[row].item()} at row {first_row + row}"
        raise make_argument_error("sample_weight", "no negative value", received)


def check_nonempty(count: int, weighted: bool = False) -> None:
    if count == 0 and weighted:
        raise make_argument_error(
            "sample_weight", "at least one non-zero weight", "all zero weights"
        )
    if count == 0:
        raise make_argument_error("data", "at least one row", "empty data")


def check_row_count(argument: str, requested: int, count: int) -> None:
    if requested > count:
        expected = f"at most the number of rows ({count}, not counting those of weight 0)"
        raise make_argument_error(
            argument, expected, requested, f"Lower {argument} or pass more rows"
        )


def check_centers(value: Tensor, allow_batch: bool = False) -> None:
    check_tensor("centers", value)
    if not 2 <= value.ndim <= 2 + allow_batch or value.numel() == 0:
        expected = "shape (centres, features)" + " or (batch, centres, features)" * allow_batch
        raise make_argument_error("centers", expected, tuple(value.shape))


def check_widths(sigma: Tensor) -> None:
    if not bool(((sigma > 0) & sigma.isfinite()).all()):
        received = f"values from {sigma.min().item()} to {sigma.max().item()}"
        raise make_argument_error("sigma", "finite values above 0", received)
