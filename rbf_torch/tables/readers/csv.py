"""Text files whose cells are separated by a character or aligned with spaces."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rbf_torch.tables.column import Column
from rbf_torch.tables.limits import MAX_COLUMNS, MAX_LINE_LENGTH, check_limit
from rbf_torch.tables.readers.header import SAMPLE_ROWS, find_header, is_number
from rbf_torch.tables.readers.layout import Grid, collect_columns

# ASCII's unit separator, which no cell holds, reads a file as one column.
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": "\x1f"}


def read_csv(
    path: Path, separator: str | None, header: bool | None, skip_rows: int | None, encoding: str
) -> Grid:
    """Read a text file, finding what the options leave open from its top rows."""
    sample = _sample_lines(_read_lines(path, encoding, skip_rows or 0))
    if sample and 4 * sample[0].count("\0") > len(sample[0]):
        raise ValueError(f"{path} is not {encoding} text. Set `encoding`, perhaps to utf-16-le.")
    if any(line.lower().startswith("@relation ") for line in sample):
        raise ValueError(f"{path}: ARFF is not supported. Save the table as .csv.")
    separator = _find_separator(sample) if separator is None else separator
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(
            f"`separator` must be one character, tab, space or none, not {separator!r}."
        )
    reader, line_numbers, rows = _split_lines(sample, separator), [skip_rows or 0], []
    for row in _check_quoting(path, reader, skip_rows or 0):
        check_limit(path, len(row), MAX_COLUMNS, "columns")
        rows.append([] if row and re.match("sep=|```", row[0]) else row)
        line_numbers.append(line_numbers[0] + reader.line_num)
    top = find_header(str(path), rows, header, skip_rows)
    start = top.start - line_numbers[0]
    first_row, skipped = next(filter(None, rows[start:]), [""]), line_numbers[start]
    if top.names and top.names[0] in ("#", "#n"):
        if any(top.names[len(first_row) :]):  # As in "# x y z".
            del top.names[0]
        elif separator == " " and not first_row[0].isdecimal():
            raise ValueError(
                f"{path}: {top.names[0]} could name a column or start a comment. Correct it."
            )
    if columns := _read_regular_rows(path, separator, encoding, skipped, len(first_row)):
        return Grid(top, columns, np.full(len(columns[0].data), len(first_row)), separator)
    body = _split_lines(_read_lines(path, encoding, skipped), separator, strict=True)
    chunks, lengths = collect_columns(
        path, _check_quoting(path, body, skipped), lambda cells: pa.array(cells, pa.string())
    )
    return Grid(top, [Column(pa.chunked_array(parts)) for parts in chunks], lengths, separator)


def _read_lines(path: Path, encoding: str, skip_count: int) -> Iterator[str]:
    try:
        with open(path, encoding=encoding) as file:
            for line in islice(
                iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), skip_count, None
            ):
                check_limit(path, len(line), MAX_LINE_LENGTH, "characters in a line")
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text. Set `encoding` (cp1252 for Excel's CSV in Western "
            "languages, utf-16 for its Unicode text), or save it as UTF-8."
        ) from None
    except LookupError:
        raise ValueError(f"`encoding` {encoding!r} is not a known text encoding.") from None


def _sample_lines(lines: Iterator[str]) -> list[str]:
    sample, length, filled_count = [], 0, 0
    for line in islice(lines, 50 * SAMPLE_ROWS):
        sample.append(line)
        length, filled_count = length + len(line), filled_count + (line.strip()[:1] not in "#")
        if filled_count >= (10 if length > 200_000 else SAMPLE_ROWS):  # Wide rows take long.
            break
    return sample


def _split_lines(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _check_quoting(path: Path, reader: Any, skipped: int) -> Iterator[list[str]]:
    line = skipped
    try:
        for row in reader:
            yield row
            line = skipped + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line + 1}: a quotation mark is misplaced or a cell is too long "
            f'({error}). Put the cell in quotes and write "" for a quote inside it.'
        ) from None


def _find_separator(sample: list[str]) -> str:
    """Dialect sniffers mistake a decimal comma for the separator, so numbers decide here."""
    lines = [line for line in sample if line.strip()]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\n?', lines[0])):
        return declared[1]
    lines = [line for line in lines if not line.startswith("#")] or lines
    # One column of decimal commas shows by its header, which has no comma.
    is_name = (
        lines[1:] and not re.search(r"[\t;|,]", lines[0]) and not is_number(lines[0].split()[0])
    )
    if is_name and all(map(is_number, lines[1:])):
        return "none"
    # In order of preference: the later ones also occur inside cells.
    scores = {separator: _score_separator(lines, separator) for separator in "\t;|, "}
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _score_separator(lines: list[str], separator: str) -> tuple[float, ...]:
    """Return how many rows `separator` gives one width, then the fraction of numbers in them."""
    try:
        rows = list(_split_lines(lines, separator))
    except csv.Error:
        return ()
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or 2 * widths.total() < len(rows[len(rows) // 2 :]):
        return ()
    width = max(widths, key=lambda width: (widths[width], width))
    cells = [cell for row in rows[-20:] if len(row) == width for cell in row[:100]]
    fraction = sum(map(is_number, cells)) / max(len(cells), 1)
    if separator != " ":
        return widths[width], fraction
    # Any sentence splits at spaces, so they must yield numbers, and clearly more of them.
    unsplit_count = sum(bool(re.fullmatch(r"\S*[,;|]\S*", c)) and not is_number(c) for c in cells)
    factor = 0.99 if fraction == 1 else 0.5
    return (
        (widths[width], factor * fraction)
        if fraction and 2 * unsplit_count * width < len(cells)
        else ()
    )


def _read_regular_rows(
    path: Path, separator: str, encoding: str, skipped: int, width: int
) -> list[Column] | None:
    """Read with Arrow, which is five times as fast, or return None if a row is irregular."""
    if separator == " " or not separator.isascii():
        return None
    names, arrow = list(map(str, range(width))), pyarrow.csv
    reading = arrow.ReadOptions(
        use_threads=False,
        block_size=4 * MAX_LINE_LENGTH,
        skip_rows=skipped,
        column_names=names,
        encoding=encoding,
    )
    parsing = arrow.ParseOptions(
        delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
    )
    conversion = arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        with pa.OSFile(str(path)) as file:
            data = arrow.read_csv(file, reading, parsing, conversion).columns
    except (pa.ArrowInvalid, UnicodeError):
        return None
    # Arrow cannot tell a blank line from a row of empty cells, which matters at either end.
    has_full_ends = len(data[0]) and all(
        any(c[end].as_py().strip() for c in data) for end in (0, -1)
    )
    if not has_full_ends or any(map(_may_be_misquoted, data)):
        return None
    return [Column(data.pop(0)) for _ in names]


def _may_be_misquoted(column: pa.ChunkedArray) -> bool:
    """Arrow lets an unclosed quote swallow lines, and keeps the quotes of `a, "b"`."""
    # Searching the text of all cells at once is many times faster than cell by cell.
    texts = (chunk.buffers()[2].to_pybytes() for chunk in column.chunks if chunk.buffers()[2])
    if not any(b'"' in text or b"\n" in text or b"\r" in text for text in texts):
        return False
    return bool(pc.any(pc.match_substring_regex(column, r'^ +"|[\r\n]')).as_py())
