"""A model's raw tables in, and its named columns out. `tables` is imported only when one is met."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbf_torch import checks


def is_table(value: Any) -> bool:
    """Return whether `value` is a data frame, an Arrow table, a dict of columns or a `Table`."""
    # A sparse matrix can be a dict too.
    return (isinstance(value, dict) and not hasattr(value, "shape")) or hasattr(value, "columns")


def convert_to_table(value: Any, source: str) -> Any:
    """Return the `Table` of a file name or of anything that `is_table`."""
    from rbf_torch import tables
    from rbf_torch.tables.readers.typed import convert_frame

    if isinstance(value, str | os.PathLike):
        return tables.read_table(value)
    if not is_table(value):
        received = type(value).__name__
        raise TypeError(f"{source}: expected a data frame, a table or a path, received {received}.")
    return value if isinstance(value, tables.Table) else convert_frame(value, source)


def has_numbered_columns(table: Any) -> bool:
    return hasattr(table, "isna") and not any(isinstance(name, str) for name in table.columns)


def encode_table(argument: str, value: Any, schema: dict[str, Any]) -> Tensor:
    """Return the features, `(N, D)`, under a stored `schema`. Unnamed columns match by position."""
    from rbf_torch import tables

    names = schema["columns"]
    if not is_table(value) or (has_numbered_columns(value) and set(map(str, value)) != set(names)):
        array = np.asarray(value)
        if array.shape[1:] != (len(names),):
            raise checks.make_argument_error(
                argument, f"a table or shape (N, {len(names)})", array.shape
            )
        value = dict(zip(names, array.T))
    table = convert_to_table(value, argument)
    return torch.from_numpy(tables.Schema.from_dict(schema).features(table))


def insert_empty_rows(columns: dict[str, Any], table: Any) -> dict[str, np.ndarray]:
    """Return `columns` as arrays, with NaN or None where `table` skipped an empty row."""
    arrays = {
        name: values.cpu().numpy()
        if isinstance(values, Tensor)
        else np.array(values, object if isinstance(values[0] if values else "", str) else None)
        for name, values in columns.items()
    }
    if getattr(table, "output_rows", None) is None:
        return arrays
    for name, values in arrays.items():
        is_float = values.dtype.kind == "f"
        shape = len(table.output_rows), *values.shape[1:]
        arrays[name] = np.full(
            shape, np.nan if is_float else None, values.dtype if is_float else object
        )
        arrays[name][table.rows - table.output_rows.start] = values
    return arrays
