"""From the cells of a sheet or a text file to a table: names, empty rows, totals and footnotes."""

import re
from collections.abc import Callable, Iterable
from itertools import batched, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rbf_torch.tables.column import Column
from rbf_torch.tables.limits import MAX_CELLS, MAX_COLUMNS, MAX_PADDING, check_limit
from rbf_torch.tables.parsing import format_list, quote
from rbf_torch.tables.readers.header import Header
from rbf_torch.tables.table import Table, make_distinct_names

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|totale|totaal|合计|合計|итого):?", re.I)
_MAX_FOOTNOTES = 20


class Grid(NamedTuple):
    """The cells below the header. `lengths` (N,) counts each row's cells."""

    header: Header
    columns: list[Column]
    lengths: np.ndarray
    separator: str | None = None  # None for a sheet, whose rows cannot shift
    notes: tuple[str, ...] = ()


def collect_columns(
    path: Path, rows: Iterable[list[Any]], convert: Callable[[Any], Any]
) -> tuple[list[list[Any]], np.ndarray]:
    """Return each column's chunks, padded with None and converted, and the rows' lengths."""
    chunks: list[list[Any]] = []
    lengths: list[int] = []
    cell_count = 0
    # A few rows at a time, so that few Python objects are alive at once.
    for batch in batched(rows, 2048):
        width = max(len(chunks), *map(len, batch))
        size, cell_count = width * (len(lengths) + len(batch)), cell_count + sum(map(len, batch))
        check_limit(path, width, MAX_COLUMNS, "columns")
        check_limit(path, size, MAX_CELLS, "cells")
        check_limit(path, size - cell_count, MAX_PADDING, "empty cells beside its longest row")
        chunks += [[convert([None] * len(lengths))] for _ in range(width - len(chunks))]
        for column, cells in zip_longest(chunks, zip_longest(*batch)):
            column.append(convert(cells or [None] * len(batch)))
        lengths += map(len, batch)
    return chunks, np.array(lengths)


def make_table(path: Path, grid: Grid, skip_footer: int | None) -> Table:
    """Name the columns of `grid` and keep the rows that are data."""
    first_number, notes, names = grid.header.start + 1, [*grid.notes], grid.header.names
    if skipped := [str(index + 1) for index in grid.header.skipped]:
        notes.append(
            f"Skipped as titles or units: row {', '.join(skipped[:10])}"
            f"{', ...' * (len(skipped) > 10)}."
        )
    masks = [column.data.is_valid().to_numpy() for column in grid.columns]
    filled_counts = sum(masks, np.zeros(1, np.int32))
    rows = np.flatnonzero(filled_counts)
    if skip_footer is None and (skip_footer := _count_footer_rows(grid, rows, filled_counts)):
        notes.append(
            f"Skipped as totals or notes: from row {first_number + rows[-skip_footer]} on."
        )
    if not len(rows := rows[: max(len(rows) - (skip_footer or 0), 0)]):
        raise ValueError(
            f"{path} has no data rows. If its only row is data, set `header` to false."
        )
    if grid.separator is not None:
        _check_lengths(path, grid, rows, masks)
    # Without names, empty columns stay, since positions matter.
    empty, is_used = (
        Column(pa.nulls(len(grid.lengths))),
        [mask[rows].any() or not names for mask in masks],
    )
    kept = [
        (n or "", c or empty)
        for n, c, used in zip_longest(names or [], grid.columns, is_used)
        if n or used
    ]
    # At either end, a row of separators is a row of missing values, and a blank line is not.
    ends = np.flatnonzero(grid.lengths > 1 if grid.separator else [True])
    span = range(
        min(rows[0], *ends[:1], rows[0]), max(rows[-1], *ends[-1:] * (not skip_footer), 0) + 1
    )
    columns, distinct_names = tuple(c for _, c in kept), make_distinct_names(n for n, _ in kept)
    options: dict[str, Any] = {
        "notes": tuple(notes),
        "output_rows": span if len(span) > len(rows) else None,
    }
    layout = bool(names), columns, rows, first_number, grid.separator
    return Table(str(path), distinct_names, *layout, **options)


def _check_lengths(path: Path, grid: Grid, rows: np.ndarray, masks: list[np.ndarray]) -> None:
    """Refuse a row with a cell too few or too many, since its values may have shifted."""
    lengths, names = grid.lengths[rows], grid.header.names
    max_length = len(names) if names else int(np.bincount(lengths).argmax())
    min_length = max(index for index, name in enumerate(names) if name) + 1 if names else max_length
    is_invalid = np.any([lengths < min_length, *(mask[rows] for mask in masks[max_length:])], 0)
    if is_invalid.any():
        index, remedy = int(is_invalid.argmax()), "Correct the row"
        expected = f"the header {format_list(names, 4)} has" if names else "most rows have"
        if names and is_invalid.all() and (lengths == max_length + 1).all():
            remedy = "If each row starts with its name, as R writes it, begin the header with id"
        raise ValueError(
            f"{path}, row {grid.header.start + 1 + rows[index]}: {lengths[index]} cells, but "
            f"{expected} {min_length} when split at {quote(grid.separator)}. {remedy}, or set "
            "`separator`, `skip_rows` or `skip_footer`."
        )


def _count_footer_rows(grid: Grid, rows: np.ndarray, filled_counts: np.ndarray) -> int:
    """Return how many of the last `rows` are notes below the table, or its totals."""

    def list_texts(row: int) -> list[str]:
        return [str(c.data[row]) for c in grid.columns if c.data[row].is_valid]

    end = len(rows)
    for index in range(len(rows) - 1, max(len(rows) - _MAX_FOOTNOTES, 0), -1):
        row = rows[index]
        if (
            filled_counts[row] > 1
            or len(grid.columns) < 2
            or not re.search(r"[^\W\d] |^#|^```", list_texts(row)[0])
        ):
            break
        if row - rows[index - 1] > 1 or (grid.separator and grid.lengths[row] == 1):
            end = index
    is_labelled = end > 2 and any(map(_TOTAL.fullmatch, list_texts(rows[end - 1])))
    return (
        len(rows)
        - end
        + (is_labelled and any(_is_total(c.numbers.values[rows[:end]]) for c in grid.columns))
    )


def _is_total(values: np.ndarray) -> bool:
    # The total is rounded, and may be the only value that is large enough for a thousands mark.
    totals = values[-1] * np.array([1, 1000, 0.001])
    return bool(values[-1] and np.isclose(np.nansum(values[:-1]), totals, 0.01, 0).any())
