"""Write predictions so that a spreadsheet shows labels and never runs them."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from numpy.typing import ArrayLike

from rbf_torch.atomic import replace_file
from rbf_torch.tables.limits import MAX_SHEET_ROWS
from rbf_torch.tables.parsing import quote

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
SHEET_NAME = "predictions"
_SHEET_COLUMNS = 2**14
# A spreadsheet set to another separator starts a new cell after any of these, quotes or not.
_FORMULA_START = re.compile(r'(^|[,;\t\r\n])(?=[\s"]*[-+=@＝＋－＠])')
_HARMLESS = re.compile(r"[-+]+|[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?%?")


def check_output(
    path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()
) -> None:
    """Refuse, before any work, a `path` of an unknown format or that is one of `inputs`."""
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(_SUFFIXES)}.")
    for source in inputs:
        if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
            raise ValueError(f"Cannot write {path}: it is also an input. Choose another name.")


def write_table(path: str | os.PathLike[str], columns: Mapping[str, ArrayLike]) -> None:
    """Write `columns`, each of shape (N,), to a .csv, .tsv, .xlsx or .parquet file, atomically.

    In .csv and .tsv, text that a spreadsheet would run gets a leading apostrophe: `'=1+1`.
    """
    check_output(path)
    shapes = {
        np.shape(np.asarray(v, object) if isinstance(v, list) else v) for v in columns.values()
    }
    if len(shapes) != 1 or len(min(shapes)) != 1:
        raise ValueError(f"Expected columns of one shape (N,), got {sorted(shapes)}.")
    table = pa.table({name: _convert_values(values) for name, values in columns.items()})
    suffix = Path(path).suffix.lower()
    with replace_file(path) as temporary:
        if suffix == ".parquet":
            pyarrow.parquet.write_table(table, temporary, write_page_checksum=True)
        elif suffix == ".xlsx":
            _write_workbook(table, temporary)
        else:
            _write_text(table, temporary, "\t" if suffix == ".tsv" else ",")


def _convert_values(values: ArrayLike) -> pa.Array:
    """Text of every Arrow type becomes `string`, so that none escapes `_escape_formula`."""
    array = pa.array(values, from_pandas=True)
    array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
    return array.cast(pa.string()) if re.search("string|binary", str(array.type)) else array


def _escape_formula(text: str) -> str:
    return text if _HARMLESS.fullmatch(text) else _FORMULA_START.sub(r"\1'", text)


def _write_text(table: pa.Table, path: Path, separator: str) -> None:
    columns, needs_quotes = table.columns, False
    for index, column in enumerate(columns):
        if pa.types.is_string(column.type):
            distinct = column.unique().drop_null()
            safe = list(map(_escape_formula, distinct.to_pylist()))
            columns[index] = pa.array(safe, pa.string()).take(pc.index_in(column, distinct))
            needs_quotes |= any(re.search(r'[,;"\t\r\n]|^$', text) for text in safe)
    header = io.StringIO()
    csv.writer(header, delimiter=separator).writerow(map(_escape_formula, table.column_names))
    style = "needed" if needs_quotes else "none"  # Arrow's "needed" quotes all text.
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style=style
    )
    with open(path, "wb") as file:
        file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        pyarrow.csv.write_csv(pa.table(columns, table.column_names), file, options)


def _write_workbook(table: pa.Table, path: Path) -> None:
    import openpyxl  # Slow to import, and most tables are not workbooks.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if len(table) >= MAX_SHEET_ROWS or table.num_columns > _SHEET_COLUMNS:
        raise ValueError(f"A table of shape {table.shape} does not fit a sheet. Write a .csv file.")
    texts = [column.unique().drop_null() for column in table.columns if column.type == pa.string()]
    for text in [*table.column_names, *(text for part in texts for text in part.to_pylist())]:
        if ILLEGAL_CHARACTERS_RE.search(text):
            raise ValueError(f"A workbook cannot hold the text {quote(text)}. Write a .csv file.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet(SHEET_NAME)

    def make_cell(value: object) -> object:
        if isinstance(value, float) and math.isinf(value):  # A workbook has no such number.
            value = str(value)
        if not isinstance(value, str):
            return value
        text = WriteOnlyCell(sheet, value)
        text.data_type, text.quotePrefix = "s", True  # Text now, and after the user edits it.
        return text

    sheet.append([make_cell(name) for name in table.column_names])
    for batch in table.to_batches(4096):
        for row in zip(*(column.to_pylist() for column in batch.columns)):
            sheet.append([make_cell(value) for value in row])
    book.save(path)
