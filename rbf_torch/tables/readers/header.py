"""Find the header and the first data row among the top rows of a sheet or a text file."""

import re
from itertools import pairwise
from statistics import median_high
from typing import NamedTuple

from rbf_torch.tables.parsing import CURRENCY, MISSING_TOKENS, format_list, is_date, parse_number

# Rows examined to find the separator and the header: well past any block of titles.
SAMPLE_ROWS = 200
_UNIT = re.compile(r"[\[(].*[\])]|[^\w\s].?|[kcmµ]?[gmsl][23²³]?|\w{1,3}/\w{1,3}|units?|USD|EUR")


class Header(NamedTuple):
    """The header's cells if there is one, the first data row and the skipped rows, from 0."""

    names: list[str] | None
    start: int
    skipped: list[int]


class _Row(NamedTuple):
    position: int
    cells: list[str]
    filled: int
    numbers: int  # Both are counted in the columns that hold numbers further down.
    words: int


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, and cannot be a name such as `2nd` or `2020 price`."""
    if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", cell):
        return True
    number = parse_number(cell)
    return number is not None and (number.unit in ("", "%") or bool(CURRENCY.match(number.unit)))


def find_header(
    source: str, rows: list[list[str]], header: bool | None, skip_rows: int | None
) -> Header:
    """Tell titles, header and units from the data in `rows`, which follow any `skip_rows`."""
    profiles = _profile_rows([[cell.strip() for cell in row] for row in rows])
    if not profiles:
        raise ValueError(f"{source} has no rows" + (" after `skip_rows`." if skip_rows else "."))
    typical = median_high(row.filled for row in profiles[len(profiles) // 2 :])
    names = None
    if header is not False:
        candidates = profiles[:1] if skip_rows is not None else _list_candidates(profiles, typical)
        names = max(candidates, key=_rank_as_header)
        if not header and not _is_header(source, names, profiles):
            names = None
    if names is None:
        titles = (row for row in profiles if skip_rows is not None or not _is_title(row, typical))
        start = next(titles, profiles[0]).position
    else:
        below = next((row for row in profiles if row.position > names.position), None)
        start = (below if below and _is_units(below) else names).position + 1
    skipped = [row.position for row in profiles if row.position < start and row is not names]
    offset = skip_rows or 0
    return Header(names and names.cells, offset + start, [offset + index for index in skipped])


def _profile_rows(rows: list[list[str]]) -> list[_Row]:
    """Count what each non-empty row holds in the columns of numbers."""
    votes = {
        index: [
            0 if cell.lower() in MISSING_TOKENS else 1 if is_number(cell) else -1 for cell in row
        ]
        for index, row in enumerate(rows)
        if any(row)
    }
    lower = list(votes.values())[len(votes) // 2 :]
    numeric = set()
    for column in range(max(map(len, lower), default=0)):
        cast = [row[column] for row in lower if column < len(row)]
        if 1 in cast and sum(cast) >= 0:
            numeric.add(column)
    profiles = []
    for index, row in votes.items():
        cast = [vote for column, vote in enumerate(row) if column in numeric]
        profiles.append(
            _Row(index, rows[index], sum(map(bool, rows[index])), cast.count(1), cast.count(-1))
        )
    return profiles


def _list_candidates(rows: list[_Row], typical: int) -> list[_Row]:
    """The rows that could be the header: down to the first full row that could be data."""
    has_numbers = any(row.numbers for row in rows)
    for index, row in enumerate(rows):
        if row.filled >= typical and (row.numbers > row.words or not has_numbers):
            above = rows[:index]
            wide = [other for other in above if 2 * other.filled > typical]
            if has_numbers:
                return [other for other in wide if other.words] or wide[:1] or [row]
            return [other for other in wide if other.filled >= typical - 1][:1] or [row]
    return rows[:1]


def _rank_as_header(row: _Row) -> tuple[int, int, int]:
    """Titles, groups and units have fewer distinct names than the header has."""
    names = {cell for cell in row.cells if cell and not (is_number(cell) or is_date(cell))}
    # Of equal rows the first wins, but a comment only if it is the last: NumPy writes names so.
    order = row.position - 10**6 if row.cells[0].startswith("# ") else -row.position
    return row.words, sum(not _UNIT.fullmatch(name) for name in names), order


def _is_header(source: str, row: _Row, rows: list[_Row]) -> bool:
    below = [other.cells for other in rows if other.position > row.position]
    if not any(other.numbers for other in rows):
        return not any(cell and cell == own for r in below for cell, own in zip(r, row.cells))
    if row.words and (not row.numbers or row.words > max(row.numbers, 1)):
        return True
    is_ambiguous = row.words or (
        below and _is_progression(row.cells) and not _is_progression(below[0])
    )
    if is_ambiguous:
        raise ValueError(
            f"{source}: the row {format_list(row.cells, 6)} could be column names or data. "
            "Set `header` to true or false."
        )
    return False


def _is_progression(cells: list[str]) -> bool:
    """Whether the numbers in a row go up in even steps, as years, wavelengths and positions do."""
    numbers = [number.value for number in map(parse_number, cells) if number and not number.unit]
    steps = {round(b - a, 9) for a, b in pairwise(numbers)}
    if len(steps) != 1 or min(steps) <= 0:
        return False
    return len(numbers) > 3 or (steps == {1} and (numbers[0] == 0 or 1900 <= numbers[0] <= 2100))


def _is_title(row: _Row, typical: int) -> bool:
    """Above a headerless table, only what cannot be one of its rows counts as a title."""
    alone = row.filled == 1 < typical and not row.numbers
    return alone and (row.words > 0 or len(row.cells) == 1)


def _is_units(row: _Row) -> bool:
    if row.numbers or not row.words:
        return False
    distinct = {cell for cell in row.cells if cell}
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in distinct)
    return 2 * units >= len(distinct)
