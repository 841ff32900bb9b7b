"""Excel workbooks."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from rbf_torch.tables import limits
from rbf_torch.tables.column import Column
from rbf_torch.tables.parsing import AMBIGUOUS, format_list, quote
from rbf_torch.tables.readers.header import SAMPLE_ROWS, find_header
from rbf_torch.tables.readers.layout import Grid, collect_columns


def read_workbook(
    path: Path, sheet: str | int | None, header: bool | None, skip_rows: int | None
) -> Grid:
    """Read one sheet, taking the stored result of each formula."""
    import openpyxl  # Slow to import, and most tables are not workbooks.

    limits.check_unpacked_size(path, limits.MAX_WORKBOOK_BYTES)
    with warnings.catch_warnings(), open(path, "rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
        with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
            selected = _select_sheet(path, book.worksheets, sheet)
            rows = _iterate_rows(path, selected)
            sample = list(islice(rows, (skip_rows or 0) + SAMPLE_ROWS))
            width = max(map(len, sample), default=0)
            texts = [
                [_format_value(value) or "" for value in row] + [""] * (width - len(row))
                for row in sample
            ]
            top = find_header(str(path), texts[skip_rows:], header, skip_rows)
            chunks, lengths = collect_columns(path, chain(sample[top.start :], rows), list)
            notes = (f"Read the sheet {quote(selected.title)}.",) * (len(book.worksheets) > 1)
        columns = [_make_column(list(chain(*parts))) for parts in chunks]
        used = {index for index, c in enumerate(columns) if c.data.null_count < len(c.data)}
        if empty := [
            index for index, name in enumerate(top.names or []) if name and index not in used
        ]:
            # Formulas that a script wrote have no results yet, and would pass for empty columns.
            with closing(openpyxl.load_workbook(file, read_only=True)) as book:
                book[selected.title].reset_dimensions()
                for row in islice(
                    book[selected.title].iter_rows(), top.start, len(sample) + SAMPLE_ROWS
                ):
                    for cell in (row[i] for i in empty if i < len(row) and row[i].data_type == "f"):
                        problem = f"the formula in {cell.coordinate} has no stored result"
                        raise ValueError(
                            f"{path}: {problem}. Open it in a spreadsheet program and save it."
                        )
    return Grid(top, columns, lengths, notes=notes)


def _select_sheet(path: Path, sheets: list[Any], requested: str | int | None) -> Any:
    if not (titles := [sheet.title for sheet in sheets]):
        raise ValueError(
            f"{path} has no sheet that can be read. Save it as a plain, not a Strict, .xlsx file."
        )
    if requested is not None:
        keys = [title.casefold() for title in titles] + list(map(str, range(len(titles))))
        if str(requested).casefold() not in keys:
            raise ValueError(f"`sheet` {quote(requested)} is not in {path}: {format_list(titles)}.")
        return sheets[keys.index(str(requested).casefold()) % len(sheets)]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    # Sheets of notes have one column; a sheet with anything at all is the next best.
    counts = [
        [len(r) - r.count(None) for r in islice(_iterate_rows(path, s), SAMPLE_ROWS)]
        for s in visible
    ]
    tables = [sheet for sheet, top in zip(visible, counts) if sum(count > 1 for count in top) > 1]
    tables = tables or [sheet for sheet, top in zip(visible, counts) if any(top)] or visible[:1]
    if len(tables) > 1:
        names = format_list([sheet.title for sheet in tables])
        raise ValueError(f"{path} has tables on the sheets {names}. Choose one with `sheet`.")
    return tables[0]


def _iterate_rows(path: Path, sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table short.
    width = 0
    for count, row in enumerate(map(list, sheet.iter_rows(values_only=True)), 1):
        while row and row[-1] in (None, ""):
            row.pop()
        width = max(width, len(row))
        limits.check_limit(path, count, limits.MAX_SHEET_ROWS, "rows")
        limits.check_limit(
            path, count * width * bool(row), limits.MAX_SHEET_CELLS, "cells in a sheet"
        )
        yield row


def _make_column(values: list[Any]) -> Column:
    """Numbers and dates keep their type. Only a column that mixes types becomes text."""
    if (types := set(map(type, values)) - {type(None)}) <= {int, float} or types == {datetime}:
        return Column(pa.array(values, pa.timestamp("us") if datetime in types else pa.float64()))
    return Column(pa.array(map(_format_value, values), pa.string()))


def _format_value(value: object) -> str | None:
    if isinstance(value, float):
        # A fourth decimal keeps a stored 1.234 from reading as a thousand.
        return repr(value).removesuffix(".0") + "0" * bool(re.fullmatch(AMBIGUOUS, repr(value)))
    if value is None or isinstance(value, bool):
        return value if value is None else str(value).upper()
    return str(value).removesuffix(" 00:00:00")
