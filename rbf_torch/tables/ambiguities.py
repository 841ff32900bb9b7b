"""Values that may not mean what they seem: row numbers, identifiers, dates and missing-value codes.

A row number gives away the target of a sorted table, and new rows lie outside its range.
"""

import re

import numpy as np

from rbf_torch.tables.parsing import normalize_name, quote
from rbf_torch.tables.table import Table

_IDENTIFIER = r"(?i:(.*[ _.-])?id|id[ _.-].*|(row|user|order|record)id)|.*[a-z]I[dD]"
# Names, and the fraction of a column's values that must then differ. Joined frames repeat their row
# labels, a repeated row repeats its identifier, and a counter's name may also be a quantity's.
_MIN_DISTINCT_FRACTIONS = {
    r"column 0|Unnamed: 0([._]\w+)?|level_0|\.\.\.1|rownames": 0.0,
    _IDENTIFIER: 0.9,
    r"(?i)index|idx|key|obs|row|record|stt|序号|[#№]"
    r"|((row|record|serial|sample|case|s|sl|sr)[ _.]*)?(no|nr|num|number|index|#)\.?": 1.0,
}
_DATE = re.compile(
    r"(?i:(?<![a-z])(date(time)?|timestamp|dob|birth(day|date)|datum|fecha|ngày)(?![a-z])"
    r"|ed[ _](at|on)$|日期)|[a-z]Date(?![a-z])"
)
# Fewer values than this may fall into a pattern by chance.
_MIN_VALUES = 10
# 1927 to 2099 as a spreadsheet's day numbers, and 1973 to 2099 as Unix seconds and milliseconds.
_DATE_RANGES = ((10_000, 73_050), (1e8, 4.1e9), (1e11, 4.1e12))


def find_exclusion_reason(name: str, values: np.ndarray) -> str | None:
    """Return why a column is no feature, where its `name` and its `values` (n,) agree on that."""
    if _DATE.search(name) and _are_dates(values, *_DATE_RANGES):
        return "dates written as numbers"
    fraction = next(
        (f for names, f in _MIN_DISTINCT_FRACTIONS.items() if re.fullmatch(names, name)), None
    )
    if fraction is None or len(values) <= 3 or (values % 1).any():
        return None
    return "it numbers the rows" if len(np.unique(values)) >= fraction * len(values) else None


def describe_ambiguous_feature(table: Table, column: int) -> str | None:
    """Return what a column of numbers may be instead, where only its name or its values say so."""
    # The whole file is examined, since a subset of its row numbers has gaps.
    name, values = table.names[column], table.columns[column].numbers.values
    if len(values := values[~np.isnan(values)]) < _MIN_VALUES:
        return None
    suspicions = {
        # The day numbers of 2000 to 2035, a range that few quantities keep within.
        "may hold dates written as numbers": _are_dates(values, (36_526, 49_674)),
        "may only number the rows": are_row_numbers(values),
        "may hold identifiers": re.fullmatch(_IDENTIFIER, name),
    }
    remedy = "and is used as a feature. Name it in `ignore` if so, or else in `numeric`."
    return next(
        (f"{quote(name)} {text}, {remedy}" for text, holds in suspicions.items() if holds), None
    )


def describe_missing_code(table: Table, column: int) -> str | None:
    """Return a line on an extreme such as -200 or 9999 that repeats far from the other values."""
    values = table.get_numbers(column).values
    values = values[~np.isnan(values)]
    for code in (values.min(), values.max()) if len(values) >= _MIN_VALUES else ():
        if not re.fullmatch(r"-[1-9]0*|-?9{2,}(\.9+)?", f"{code:.10g}"):
            continue
        rest = values[values != code]
        if (count := len(values) - len(rest)) >= 3 and len(np.unique(rest[:1000])) > 2:
            is_only_negative = code < 0 <= rest.min() and rest.min() - code > 1
            if is_only_negative or np.abs(rest - code).min() > np.ptp(rest):
                return (
                    f"{quote(table.names[column])} is {code:.10g} in {count:,} rows, far from its "
                    f"other values. If that means no value, set `missing` to {code:.10g}."
                )
    return None


def describe_similar_labels(name: str, labels: list[str]) -> str | None:
    """Return a line on two `labels` of the column `name` that may be one, spelled two ways."""
    seen: dict[str, str] = {}
    for label in labels:
        if (other := seen.setdefault(normalize_name(label).removesuffix("."), label)) != label:
            both = f"{quote(name)} has both {quote(other)} and {quote(label)}"
            return f"{both}, which are kept apart. Spell them alike if they are the same."
    return None


def are_row_numbers(values: np.ndarray) -> bool:
    """Whether `values` (n,) are a run of whole numbers, each once, in any order."""
    is_run = len(values) >= _MIN_VALUES and np.ptp(values) == len(values) - 1
    return bool(is_run and not (values % 1).any() and len(np.unique(values)) == len(values))


def _are_dates(values: np.ndarray, *ranges: tuple[float, float]) -> bool:
    """Whether all `values` lie in one of the `ranges`, or read as YYYYMMDD."""
    low, high = values.min(), values.max()
    if 1900_01_01 <= low <= high <= 2099_12_31 and not (values % 1).any():
        return bool(
            ((values // 100 % 100 - 1) % 100 < 12).all() and ((values - 1) % 100 < 31).all()
        )
    return any(start <= low and high <= end for start, end in ranges)
