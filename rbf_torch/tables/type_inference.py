"""Whether a column holds numbers, dates or text, and its values as each."""

import json
from collections import Counter
from typing import Literal

import numpy as np

from rbf_torch.tables import parsing
from rbf_torch.tables.column import Numbers
from rbf_torch.tables.parsing import normalize_label, quote
from rbf_torch.tables.table import Table

# Up to this many distinct whole numbers may be codes, of classes or of categories.
MAX_CODES = 20


def infer_type(table: Table, column: int) -> Literal["empty", "numbers", "dates", "text"]:
    """Return what a column is meant to hold. Numbers stay "numbers" despite invalid cells."""
    if (cells := table.columns[column]).is_date or cells.is_categorical:
        return "dates" if cells.is_date else "text"
    sample = table.take(slice(1000)).get_labels(column)[1] if not cells.is_number else []
    if 2 * sum(parsing.is_date(text.as_py()) for text in sample[:100]) > len(sample[:100]):
        return "dates"
    parsed = table.get_numbers(column)
    is_number, word_count = ~np.isnan(parsed.values), int(parsed.is_word.sum())
    count = int(is_number.sum())
    invalid_count = int(find_invalid_cells(parsed, find_unit(parsed)).sum())
    if not invalid_count or cells.is_number:
        return "numbers" if count or invalid_count else "empty"
    words = table.take(parsed.is_word).get_labels(column)[1]
    if len(words) > 2 and 2 * sum(map(parsing.is_decorated_number, words[:100].to_pylist())) > len(
        words[:100]
    ):
        return "numbers"
    # Numbers that are followed by many kinds of text are seats or addresses.
    unit_count, distinct = (
        len(np.unique(parsed.unit_codes[is_number])),
        np.unique(parsed.values[is_number]),
    )
    if not count or (unit_count > 5 and invalid_count > count / 2):
        return "text"
    if len(distinct) <= min(MAX_CODES, count / 2) and not (distinct % 1).any():
        # Among codes, frequent words are codes too (2, 4, "more") and not typos. So is a text of
        # each code's own ("1. Low", "2. High"), and any text that a data frame declares as such.
        are_codes = 4 * invalid_count >= max(8, word_count + count) or table.separator == ""
        return "text" if are_codes or 1 < len(distinct) <= unit_count else "numbers"
    return "text" if word_count >= max(count, 2) and len(words) >= len(distinct) else "numbers"


def find_unit(numbers: Numbers) -> str:
    """Return the unit that most of the numbers carry, "" for none."""
    codes = numbers.unit_codes[~np.isnan(numbers.values)]
    return numbers.units[int(np.bincount(codes, minlength=1).argmax())]


def read_numbers(table: Table, column: int, unit: str, remedy: str = "") -> np.ndarray:
    """Return a column in `unit` as float64 (N,), NaN where missing. Invalid cells are refused."""
    numbers = table.get_numbers(column)
    if not (is_invalid := find_invalid_cells(numbers, unit)).any():
        return table.resolve_marks(column, numbers)
    texts = [text[:60] for text in table.take(is_invalid).get_labels(column)[1][:5].to_pylist()]
    if table.has_header and is_invalid[0] and table.rows[0] == 0:
        remedy += "; if this row is the header, set `skip_rows`"
    markers = json.dumps(texts, ensure_ascii=False) if texts[1:] else texts[0]
    frame_remedy = ", or make the column categorical" if remedy else ""
    remedy = f", or set `missing` to {markers!r}{remedy}" if table.separator != "" else frame_remedy
    others = f" (nor are {is_invalid.sum() - 1:,} more)" if is_invalid.sum() > 1 else ""
    expected = f"a number in {quote(unit)}" if unit else "a plain, finite number"
    cell = table.describe_cell(column, int(is_invalid.argmax()))
    raise ValueError(
        f"{cell} is not {expected}{others} in a column of numbers. Correct it{remedy}."
    )


def find_invalid_cells(numbers: Numbers, unit: str) -> np.ndarray:
    """Return the cells (N,) that are words, or numbers in another unit than `unit`."""
    is_number = ~np.isnan(numbers.values)
    written = {
        numbers.units[code] for code in np.bincount(numbers.unit_codes[is_number]).nonzero()[0]
    }
    named = (written | {unit}) - {""}
    if not named or (len(named) == 1 and parsing.CURRENCY.fullmatch(named.pop())):
        return numbers.is_word
    # After 5k and 12k, a bare 900 is not in the same unit. Nor need a bare 12 be, after 12%.
    if written == {""} and unit not in ("k", "K", "M", "B", "bn"):
        return numbers.is_word | ((np.abs(numbers.values) > 1) & (unit == "%"))
    has_other_unit = np.array([other != unit for other in numbers.units])[numbers.unit_codes]
    is_plain_zero = (numbers.values == 0) & (numbers.unit_codes == 0)
    return numbers.is_word | (is_number & has_other_unit & ~is_plain_zero)


def count_labels(table: Table, column: int) -> Counter[str]:
    """Return the rows of each label, with spellings such as 1 and 1.0 under the commonest."""
    codes, distinct = table.get_labels(column)
    spellings: dict[str, str] = {}
    totals: Counter[str] = Counter()
    for count, label in sorted(
        zip((-np.bincount(codes[codes >= 0])).tolist(), distinct.to_pylist())
    ):
        totals[spellings.setdefault(normalize_label(label), label)] -= count
    return totals


def match_labels(table: Table, column: int, known: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's index (N,) in `known` or -1, and which cells (N,) are not missing."""
    codes, distinct = table.get_labels(column)
    labels, exact = distinct.to_pylist(), {label: index for index, label in enumerate(known)}
    indices = np.array([*(exact.get(label, -1) for label in labels), -1], np.int64)
    for is_loose in (False, True):
        if len(unmatched := np.flatnonzero(indices[:-1] < 0)):
            keys = [normalize_label(label, is_loose=is_loose) for label in known]
            counts = Counter(keys)
            unique = {key: index for index, key in enumerate(keys) if counts[key] == 1}
            indices[unmatched] = [
                unique.get(normalize_label(labels[i], is_loose=is_loose), -1) for i in unmatched
            ]
    return indices[codes], codes >= 0


def is_nearly_unique(distinct_count: int, row_count: int) -> bool:
    """Whether there are too many distinct values to learn from. Tiny tables get leeway."""
    is_many = distinct_count > MAX_CODES / 2 or distinct_count == row_count > 3
    return is_many and distinct_count > row_count / 2
