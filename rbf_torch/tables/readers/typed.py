"""Data frames, Parquet and .npz files, whose columns have types already."""

import math
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from rbf_torch.tables import limits
from rbf_torch.tables.column import Column
from rbf_torch.tables.parsing import format_list, quote
from rbf_torch.tables.table import Table, make_distinct_names


def convert_frame(frame: Any, source: str) -> Table:
    """Return a pandas, Polars or Arrow table, or a dict of columns. Its `separator` is empty."""
    if not hasattr(frame, "items"):
        frame = pa.table(frame)
    pairs = frame.items() if hasattr(frame, "items") else zip(frame.column_names, frame.columns)
    table = _make_table(
        source, ((str(name), _convert_values(values)) for name, values in pairs), True
    )
    return replace(table, first_row_number=0, separator="")


def read_parquet(path: Path) -> Table:
    with pa.OSFile(str(path)) as handle:
        file = pyarrow.parquet.ParquetFile(handle, page_checksum_verification=True)
        _check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        limits.check_limit(path, size, limits.MAX_BYTES, "bytes when unpacked")
        data = file.read()
    # pandas stores its row labels under such names.
    pairs = (
        p for p in zip(data.column_names, data.columns) if not p[0].startswith("__index_level_")
    )
    return _make_table(str(path), pairs, True)


def read_npz(path: Path) -> Table:
    """Read `X` (N, *) as the columns x0, x1, ..., and `y` (N,), if there is one, as the last."""
    limits.check_unpacked_size(path, limits.MAX_BYTES)
    with zipfile.ZipFile(path) as archive:
        # NumPy reads only what an array's header declares, and so can stop before the checksum.
        if corrupt_name := archive.testzip():
            raise zipfile.BadZipFile(f"{corrupt_name} is corrupt")
    with np.load(path, allow_pickle=False) as file:
        if "X" not in file:
            raise ValueError(f"{path} needs an array called X, but has {format_list(list(file))}.")
        try:
            x, *targets = (np.atleast_1d(file[key]) for key in "Xy" if key in file)
        except ValueError:
            raise ValueError(
                f"{path}: X and y must hold numbers or text. Pickles are never loaded."
            ) from None
    _check_shape(path, len(x), math.prod(x.shape[1:]))
    if any(y.shape not in ((len(x),), (len(x), 1)) for y in targets):
        raise ValueError(
            f"{path}: y must have shape ({len(x)},) to match X, not {targets[0].shape}."
        )
    arrays = {f"x{index}": column for index, column in enumerate(x.reshape(len(x), -1).T)}
    arrays |= dict(zip("y", map(np.ravel, targets)))
    pairs = ((name, pa.array(a.astype(a.dtype.newbyteorder("=")))) for name, a in arrays.items())
    return _make_table(str(path), pairs, False)


def _convert_values(values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return (
            values
            if isinstance(values, pa.Array | pa.ChunkedArray)
            else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowException, TypeError):  # Python objects of several types.
        return pa.array(
            [None if pa.scalar(v, from_pandas=True).as_py() is None else str(v) for v in values]
        )


def _make_table(source: str, pairs: Iterable[tuple[str, Any]], has_header: bool) -> Table:
    names, columns, notes = [], [], []
    for name, values in pairs:
        names.append(name)
        try:
            columns.append(Column(values))
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            columns.append(Column(pa.nulls(len(values))))
            notes.append(f"Skipped the column {quote(name)}: it holds neither numbers nor text.")
    if len(lengths := {len(column.data) for column in columns}) != 1:
        raise ValueError(f"{source}: expected columns of one length, received {sorted(lengths)}.")
    rows = np.arange(lengths.pop())
    return Table(
        source, make_distinct_names(names), has_header, tuple(columns), rows, notes=tuple(notes)
    )


def _check_shape(path: Path, row_count: int, column_count: int) -> None:
    if not row_count or not column_count:
        raise ValueError(f"{path} has no data rows.")
    limits.check_limit(path, column_count, limits.MAX_COLUMNS, "columns")
    limits.check_limit(path, row_count * column_count, limits.MAX_CELLS, "cells")
