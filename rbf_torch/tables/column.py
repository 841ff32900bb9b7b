"""One Arrow column, and its values as labels, numbers or dates. Each is computed once."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbf_torch.tables.parsing import AMBIGUOUS, MISSING_TOKENS, Mark, parse_number

# It spares `parse_number` the millions of distinct dates and identifiers that a table can hold.
_MAY_BE_NUMBER = r"^(\PN{0,9}|(\PN{0,6}[^\pL\pN]|[A-Z]{3}|kr|Rs)?\pN[^-:/]*([eE]-\d+|/\pL.*)?|#.*)$"
_TIME = r"[ T](?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>[\d.]+))? ?(?P<pm>[AP]?).*"
_TICKS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
DATE_FORMATS = (
    *("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y"),
    *("%d-%b-%Y", "%d-%b-%y", "%b-%d-%Y"),
)


class Numbers(NamedTuple):
    """Cells as numbers. Every array has shape (N,)."""

    values: np.ndarray  # NaN where there is no number
    is_word: np.ndarray  # neither a number nor missing
    marks: np.ndarray  # a `Mark` for each cell
    unit_codes: np.ndarray  # indices into `units`, where 0 is no unit
    units: list[str]

    def take(self, rows: np.ndarray) -> "Numbers":
        return Numbers(*(array[rows] for array in self[:4]), self.units)  # type: ignore[call-arg]


class Column:
    """`data` keeps its type, and is null where a cell is empty. Text loses its outer spaces."""

    def __init__(self, data: pa.Array | pa.ChunkedArray) -> None:
        data, types = (
            pa.chunked_array(data if isinstance(data, pa.ChunkedArray) else [data]),
            pa.types,
        )
        self.is_categorical = types.is_dictionary(data.type)
        if self.is_categorical:
            data = pa.chunked_array([_decode_dictionary(data.combine_chunks())])
        if types.is_duration(data.type):
            data = pc.divide(
                data.cast(pa.int64()).cast(pa.float64(), safe=False), _TICKS[data.type.unit]
            )
        if types.is_decimal(data.type) or types.is_float16(data.type):
            data = data.cast(pa.string()).cast(pa.float64())  # A direct cast is inexact.
        self.is_date = types.is_timestamp(data.type) or types.is_date(data.type)
        self.is_boolean, self.is_integer = types.is_boolean(data.type), types.is_integer(data.type)
        self.is_number = self.is_integer or types.is_floating(data.type)
        if types.is_floating(data.type):
            data = pc.if_else(pc.is_nan(data), None, data)
        elif not (self.is_number or self.is_date or self.is_boolean):
            data = pc.utf8_trim_whitespace(data.cast(pa.large_string()))
            data = pc.if_else(pc.equal(data, ""), None, data)
        self.data = data

    @cached_property
    def labels(self) -> tuple[np.ndarray, pa.Array]:
        """Each cell's index (N,) into the distinct texts, with -1 for an empty cell."""
        encoded = self.data.combine_chunks().dictionary_encode()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.cast(pa.string())

    @cached_property
    def numbers(self) -> Numbers:
        if self.is_number or self.is_boolean:
            return _make_numbers(self.data)
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            # One cast is enough if the first cells show that the point is the decimal mark.
            head = self.data[:256].drop_null()
            if (_match(head, r"^-?\d*\.\d+$") & ~_match(head, f"^{AMBIGUOUS}$")).any():
                return _make_numbers(self.data, Mark.POINT)
        codes, distinct = self.labels
        return _parse_numbers(pa.concat_arrays([distinct, pa.array([""])])).take(codes)

    def parse_dates(self, missing: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Return local days since 1970 (N,) by each of `DATE_FORMATS` that fits every cell."""
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if not self.is_number:
                return {DATE_FORMATS[0]: _convert_to_days(self.data)}
        codes, distinct = self.labels
        parts = pc.extract_regex(pc.utf8_upper(distinct), f"^(?P<date>.+?)(?:{_TIME})?$")
        hour, minute, second = (_parse_numbers(parts.field(name)).values for name in "hms")
        hour = np.where(
            _match(parts.field("pm"), "."), hour % 12 + 12 * _match(parts.field("pm"), "P"), hour
        )
        time = np.nansum([hour / 24, minute / 1440, second / 86400], 0)
        dates = pc.replace_substring_regex(parts.field("date"), "[-/., ]+", "-")
        is_missing = pc.is_in(
            pc.utf8_lower(distinct), pa.array([*MISSING_TOKENS, *map(str.lower, missing)])
        ).to_numpy(False)
        days = {
            f: _convert_to_days(pc.strptime(dates, f, "s", error_is_null=True))
            for f in DATE_FORMATS
        }
        # %Y also reads a year of two digits, as one before 1000.
        return {
            f: np.r_[d + time, np.nan][codes]
            for f, d in days.items()
            if ((d > -354_000) | is_missing).all()
        }


def _decode_dictionary(data: pa.DictionaryArray) -> pa.Array:
    values = data.dictionary
    # Arrow can neither select from string views, nor cast the intervals of `pandas.cut`.
    if pa.types.is_string_view(values.type) or isinstance(values.type, pa.BaseExtensionType):
        values = pa.array(map(str, values.to_pylist()), pa.large_string())
    return values.take(data.indices)


def _convert_to_days(data: pa.Array | pa.ChunkedArray) -> np.ndarray:
    data = data if pa.types.is_timestamp(data.type) else data.cast(pa.timestamp("us"))
    data = pc.local_timestamp(data).cast(pa.timestamp("ms"), safe=False)
    return data.cast(pa.int64()).to_numpy(zero_copy_only=False) / 86_400_000


def _match(text: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False).astype(bool)


def _make_numbers(data: pa.Array | pa.ChunkedArray, mark: Mark = Mark.NONE) -> Numbers:
    values = data.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    is_word, codes = np.isinf(values), np.zeros(len(values), np.int32)
    return Numbers(
        np.where(is_word, np.nan, values), is_word, np.full(len(values), mark, np.int8), codes, [""]
    )


def _parse_numbers(text: pa.Array) -> Numbers:
    is_plain = _match(text, r"^-?[0-9]{1,100}([.,][0-9]+)?$")
    result = _make_numbers(pc.if_else(is_plain, pc.replace_substring(text, ",", "."), None))
    marks = np.where(_match(text, ","), Mark.COMMA, _match(text, r"\.") * Mark.POINT)
    result.marks[:] = is_plain * (marks + 2 * _match(text, f"^{AMBIGUOUS}$"))
    result.is_word[:], units = ~is_plain, {"": 0}
    for index in np.flatnonzero(~is_plain & _match(text, _MAY_BE_NUMBER)):
        if number := parse_number(cell := text[index].as_py()):
            result.values[index], result.marks[index] = number.value, number.mark
            result.unit_codes[index] = units.setdefault(number.unit, len(units))
        result.is_word[index] = not number and cell.lower() not in MISSING_TOKENS
    return result._replace(units=list(units))
