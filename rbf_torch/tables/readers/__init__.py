"""Reading a user's file."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rbf_torch.tables.limits import MAX_BYTES, check_limit
from rbf_torch.tables.readers import csv, excel, layout, typed
from rbf_torch.tables.table import Table

OneOrMany = str | int | float | Iterable[str | int | float] | None

_TYPED_READERS = {".parquet": typed.read_parquet, ".pq": typed.read_parquet, ".npz": typed.read_npz}
_UNSUPPORTED = ".xls .xlsb .ods .numbers .json .jsonl .npy .pkl .gz .zip .feather .arrow .pdf .ckpt"
_UNSUPPORTED += " .arff .mat .h5 .hdf5 .sav .dta .rds .rdata .sas7bdat .xml .html .sqlite .libsvm"


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
    skip_footer: int | None = None,
    sheet: str | int | None = None,
    encoding: str = "utf-8",
    missing: OneOrMany = None,
) -> Table:
    """Read delimited or space-aligned text, .xlsx, .parquet or .npz (arrays `X` and `y`).

    An option left at None is worked out from the file; where that would be a guess, a ValueError
    names the option. Options that a format has no use for are ignored.

    Args:
        separator: One character, or "tab", "space" (any run of them) or "none" (one column).
        header: Whether the table has a row of column names.
        decimal: "." or ",". It settles whether 1,234 and 1.234 are about one or about a thousand.
        skip_rows: The number of lines above the header, or above the data if there is none.
        skip_footer: The number of non-empty rows below the data.
        sheet: A workbook's sheet, by name or by position from 0.
        encoding: The encoding of a text file.
        missing: More cell values that mean "no value" in any column, such as -200 or "unknown".
    """
    path = Path(path).expanduser()
    if header is not None and not isinstance(header, bool):
        raise ValueError(f"`header` must be true or false, not {header!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    for argument, count in {"skip_rows": skip_rows, "skip_footer": skip_footer}.items():
        if count is not None and (not isinstance(count, int) or count < 0):
            raise ValueError(f"`{argument}` must be a whole number from 0, not {count!r}.")
    _check_file(path, suffix := path.suffix.lower())
    try:
        if suffix in _TYPED_READERS:
            table = _TYPED_READERS[suffix](path)
        elif suffix in (".xlsx", ".xlsm"):
            table = layout.make_table(
                path, excel.read_workbook(path, sheet, header, skip_rows), skip_footer
            )
        else:
            table = layout.make_table(
                path, csv.read_csv(path, separator, header, skip_rows, encoding), skip_footer
            )
    except Exception as error:  # Each library fails in its own ways on a damaged or foreign file.
        if isinstance(error, MemoryError) or (
            type(error) is ValueError and (str(path) in str(error) or "`" in str(error))
        ):
            raise
        reason = " ".join(str(error).split())[:100]
        raise ValueError(
            f"{path} is damaged, locked or not a {suffix} file ({reason}). Save it again."
        ) from error
    return replace(table, decimal=decimal, missing=convert_to_texts(missing))


def convert_to_texts(values: OneOrMany) -> tuple[str, ...]:
    is_one = not isinstance(values, Iterable) or isinstance(values, str)
    items: Any = [values] if is_one else values
    return tuple(str(value).strip() for value in items if value is not None)


def _check_file(path: Path, suffix: str) -> None:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Check `path`.")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise ValueError(f"{path} is not a file that you can read. Check `path`.")
    if suffix in _UNSUPPORTED.split():
        problem = f"{suffix[1:].upper()} is not supported"
        raise ValueError(
            f"{path}: {problem}. Save the table as .csv, .tsv, .xlsx, .parquet or .npz."
        )
    check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")
