"""Typed Arrow columns under their names, with what reading found out about them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbf_torch.tables import parsing
from rbf_torch.tables.column import Column, Numbers
from rbf_torch.tables.parsing import Mark, format_list, normalize_name, quote

LAYOUT_REMEDY = "if these are not its columns, set `separator`, `header`, `skip_rows` or `sheet`"


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """What `read_table` returns: `len(table)` rows under `names`.

    `has_header` is False where the file gives no names, and `notes` says what reading skipped.
    """

    source: str
    names: tuple[str, ...]
    has_header: bool
    columns: tuple[Column, ...]
    rows: np.ndarray  # Indices into the columns, which subsets share so as to parse them once.
    first_row_number: int = 1
    separator: str | None = None
    decimal: str | None = None
    default_decimal: str | None = None  # Used only where neither `decimal` nor the file tells.
    missing: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    output_rows: range | None = None  # `rows` with the empty rows among them, if there are any

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"Table({self.source!r}, {len(self):,} rows, columns {format_list(self.names)})"

    def take(self, rows: np.ndarray | list[int] | slice) -> "Table":
        """The table of `rows`: indices, a mask of shape (N,) or a slice. No cell is copied."""
        return replace(self, rows=self.rows[rows], output_rows=None)

    @property
    def width(self) -> int:
        """The number of columns, not counting a headerless file's empty ones at the right."""
        is_used = [self.has_header or c.data.null_count < len(c.data) for c in self.columns]
        return int(max(np.flatnonzero(is_used), default=0)) + 1

    def match_name(self, name: str) -> int | None:
        """Return the index of the column `name`, in any letter case; None if there is none."""
        if name in self.names:
            return self.names.index(name)
        matches = [other for other in self.names if normalize_name(other) == normalize_name(name)]
        if len(matches) > 1:
            problem = f"{quote(name)} could be any of the columns {format_list(matches)}"
            raise ValueError(f"{self.source}: {problem}. Spell it exactly, or rename a column.")
        return self.names.index(matches[0]) if matches else None

    def find_column(self, column: str | int, argument: str) -> int:
        """Return the index of the column that `argument` gives by name or by position."""
        name = str(column).strip()
        if (index := self.match_name(name)) is not None:
            return index
        if name.removeprefix("-").isdecimal() and -self.width <= int(name) < self.width:
            return int(name) % self.width
        remedy = "Give a name, or" if self.has_header else "It has no header, so give"
        raise ValueError(
            f"`{argument}` {quote(name)} is not among the columns of {self.source}: "
            f"{format_list(self.names[: self.width])}. {remedy} a position from 0 (-1 is the "
            f"last); {LAYOUT_REMEDY}."
        )

    def describe_cell(self, column: int, row: int) -> str:
        """Return a cell's location and text, for an error message."""
        text = self.columns[column].data[self.rows[row]].as_py()
        location = (
            f"row {self.rows[row] + self.first_row_number}, column {quote(self.names[column])}"
        )
        return f"{self.source}, {location}: {quote('' if text is None else text)}"

    def get_labels(self, column: int) -> tuple[np.ndarray, pa.Array]:
        """Return a column as indices (N,) into its distinct texts, with -1 for a missing cell."""
        codes, distinct = self.columns[column].labels
        codes = np.where(self.find_missing_cells(column), -1, codes[self.rows])
        is_used = np.bincount(codes + 1, minlength=len(distinct) + 1)[1:] > 0
        is_used &= ~pc.is_in(distinct, pa.array(parsing.SPREADSHEET_ERRORS)).to_numpy(False)
        return np.r_[np.where(is_used, is_used.cumsum() - 1, -1), -1][codes], distinct.filter(
            is_used
        )

    def get_numbers(self, column: int) -> Numbers:
        """Return a column as numbers, with ambiguous marks still taken as decimal."""
        numbers, is_missing = (
            self.columns[column].numbers.take(self.rows),
            self.find_missing_cells(column),
        )
        for array, value in zip(numbers[:4], (np.nan, False, 0, 0)):
            array[is_missing] = value
        return numbers

    def resolve_marks(self, column: int, numbers: Numbers) -> np.ndarray:
        """Return the values (N,) of `numbers`, once it is known if 1,234 is about 1 or 1000."""
        if not (is_ambiguous := numbers.marks >= Mark.AMBIGUOUS_POINT).any():
            return numbers.values
        marks = find_decimal_marks([self.columns[column]]) or find_decimal_marks(self.columns)
        decimal = self.decimal or (
            marks if len(marks) == 1 else None if marks else self.default_decimal
        )
        # Where commas or spaces separate the cells, 1.234 is how any program writes a fraction.
        if not (decimal or marks or Mark.AMBIGUOUS_COMMA in numbers.marks):
            decimal = "." if self.separator in (",", " ", "") else None
        if not decimal:
            remedy = "Set `decimal` to . or , whichever is the decimal mark"
            remedy = remedy if self.separator != "" else "Convert the column to numbers"
            cell = self.describe_cell(column, int(is_ambiguous.argmax()))
            raise ValueError(f"{cell} could have a decimal mark or a thousands mark. {remedy}.")
        thousands = Mark.AMBIGUOUS_COMMA if decimal == "." else Mark.AMBIGUOUS_POINT
        return np.where(
            numbers.marks == thousands, (numbers.values * 1000).round(6), numbers.values
        )

    def find_missing_cells(self, column: int) -> np.ndarray:
        """Return the cells (N,) that `missing` names, by text or, as -200 and -200.0, by value."""
        cells, mask = self.columns[column], np.zeros(len(self), bool)
        if self.missing and pa.types.is_large_string(cells.data.type):
            mask = pc.is_in(cells.data, pa.array(self.missing, pa.large_string())).to_numpy()[
                self.rows
            ]
        if codes := [n.value for n in map(parsing.parse_number, self.missing) if n and not n.unit]:
            # A float32 column holds the code as float32 rounds it.
            dtype = np.float32 if cells.data.type == pa.float32() else np.float64
            mask = mask | np.isin(cells.numbers.values[self.rows], np.array(codes, dtype))
        return mask


def find_decimal_marks(columns: Iterable[Column]) -> str:
    """Return the decimal marks that the columns of numbers show: none, one or both."""
    parsed = [column.numbers for column in columns if pa.types.is_large_string(column.data.type)]
    numeric = [n for n in parsed if n.is_word.sum() <= np.isfinite(n.values).sum()]
    marks = {".": Mark.POINT, ",": Mark.COMMA}
    return "".join(text for text, mark in marks.items() if any(mark in n.marks for n in numeric))


def make_distinct_names(names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` on one line each, with blanks filled in and repeats numbered."""
    result: dict[str, None] = {}
    for index, name in enumerate(names):
        name = unique = " ".join(name.split()) or f"column {index}"
        copy_count = 1
        while unique in result:
            unique = f"{name} ({(copy_count := copy_count + 1)})"
        result[unique] = None
    return tuple(result)
