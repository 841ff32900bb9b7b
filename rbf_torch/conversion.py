"""The one conversion from users' arrays, lists and tables to tensors."""

import warnings
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbf_torch import checks

# torch has few operations for these dtypes.
COMPUTABLE_DTYPES = {torch.bool: torch.uint8} | dict.fromkeys(
    (torch.uint16, torch.uint32, torch.uint64), torch.float64
)


def has_mask(value: Any) -> bool:
    """Whether `value` is a masked array or tensor, or a list of them."""
    parts = value if isinstance(value, list | tuple) else (value,)
    masked_types = (np.ma.MaskedArray, torch.masked.MaskedTensor)
    return any(issubclass(part_type, masked_types) for part_type in set(map(type, parts)))


def convert_to_tensor(argument: str, value: Any, *, detach: bool = True) -> Tensor:
    """Return a real, dense tensor that shares memory with `value` where it can.

    Masked and missing cells become NaN. What a real tensor cannot represent is refused.
    """
    if isinstance(value, torch.masked.MaskedTensor):
        data, is_present = value.get_data(), value.get_mask()  # type: ignore[no-untyped-call]
        value = convert_to_tensor(argument, data, detach=detach)
        if not is_present.all():
            value = torch.where(
                is_present, value if value.is_floating_point() else value.double(), torch.nan
            )
    if not isinstance(value, Tensor):
        with warnings.catch_warnings():
            # A read-only array, such as a memory map, is safe here: inputs are never written to.
            warnings.filterwarnings("ignore", message=".*not writable")
            return torch.from_numpy(_convert_to_array(argument, value))
    checks.check_tensor(argument, value)
    if value.layout != torch.strided or value.is_quantized or value.is_nested:
        received, remedy = f"{value.layout} {value.dtype}", "Convert it to a plain tensor"
        raise checks.make_argument_error(argument, "a dense real tensor", received, remedy)
    value = value.detach() if detach else value
    return value.to(COMPUTABLE_DTYPES.get(value.dtype, value.dtype))


def _convert_to_array(argument: str, value: Any) -> Any:
    """Return a NumPy array that torch can share, with NaN in the masked cells."""
    try:
        array = _fill_missing_cells(value)
    except (RuntimeError, TypeError, ValueError) as error:
        received = f"a {type(value).__name__} that is not one ({error})"
        raise checks.make_argument_error(argument, "a dense array of numbers", received) from None
    if array.dtype.kind not in "biuf":
        remedy = checks.COMPLEX_REMEDY if array.dtype.kind == "c" else "Encode them first"
        raise checks.make_argument_error(argument, "real numbers", f"dtype {array.dtype}", remedy)
    if (array.dtype.kind == "u" and array.itemsize > 1) or array.itemsize > 8:
        array = array.astype(np.float64)  # torch computes with neither
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return array.view(np.uint8) if array.dtype.kind == "b" else array


def _fill_missing_cells(value: Any) -> Any:
    value = np.ma.asarray(value) if has_mask(value) else value
    array = np.asarray(value)
    if np.ma.is_masked(value) and array.dtype.kind in "biufO":
        array = np.where(value.mask, np.nan, array)
    if array.dtype.kind != "O":
        return array
    if hasattr(value, "isna"):  # The nullable dtypes of pandas hold NA, which is no float.
        array = np.where(np.asarray(value.isna()), np.nan, array)
    # NumPy would cast its own complex scalars to their real parts.
    is_complex = any(
        issubclass(t, complex | np.complexfloating) for t in set(map(type, array.flat))
    )
    return array.astype(np.complex128 if is_complex else np.float64)


def select_columns(argument: str, value: Any, names: list[str] | None) -> Any:
    """Return the columns `names` of a table, in that order, or `value` if either has no names."""
    if names is None:
        return value
    # pandas and mappings have keys, Arrow has column_names, and polars has columns.
    labels = value.keys() if hasattr(value, "keys") else getattr(value, "column_names", None)
    labels = list(getattr(value, "columns", ()) if labels is None else labels)
    if labels == names or not any(isinstance(label, str) for label in labels):
        return value
    counts = Counter(labels)
    if invalid := [name for name in names if counts[name] != 1]:
        expected = "one column for each name that the model was fitted with"
        received = f"{counts[invalid[0]]} named {invalid[0]!r}"
        remedy = "Rename the columns, or pass an array in the order of feature_names"
        raise checks.make_argument_error(argument, expected, received, remedy)
    return np.stack([_convert_to_array(argument, value[name]) for name in names], -1)


def convert_to_rows(
    argument: str, value: Any, n_features: int | None = None, *, detach: bool = True
) -> Tensor:
    """`value` as `(*, D)`. A flat input is one feature per row, unless D is known to be more."""
    x = convert_to_tensor(argument, value, detach=detach)
    if x.ndim == 1 and (n_features in (None, 1) or len(x) == 0):
        x = x.reshape(len(x), n_features or 1)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise checks.make_argument_error(
            argument, "shape (*, features), with a feature", tuple(x.shape)
        )
    checks.check_feature_count(argument, x, n_features or x.shape[-1])
    return x


def infer_placement(value: Any, tensor: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options`, with the dtype and device of `value`, as `tensor`, where it has none."""
    has_dtype = tensor.is_floating_point() and not isinstance(value, list | tuple)
    own = {
        "dtype": tensor.dtype if has_dtype else torch.get_default_dtype(),
        "device": tensor.device,
    }
    return options | {name: own[name] for name in own if options.get(name) is None}
