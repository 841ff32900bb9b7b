"""The ways people spell numbers, missing values and names."""

import math
import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!")
# These mean "no value" among numbers and dates only: among labels, NA may be Namibia.
MISSING_TOKENS = {"", "na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "none", "missing", "\\n"}
MISSING_TOKENS |= {"nat", "?", ".", "..", "-", "--", "–", "—", *map(str.lower, SPREADSHEET_ERRORS)}

CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥₹₩₽₺₪₫฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|Rs\.?")
AMBIGUOUS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<currency>{CURRENCY.pattern})? ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,'’ ]*[0-9])?\.?)(?P<exponent>[eE][-+]?[0-9]+)?"
    rf" ?(?P<unit>%|(?:[^\W\d_]|{CURRENCY.pattern}|°)[^\d,;]{{0,14}}[23]?)?"
)
# Thousands come in threes, or in twos before the last three as in India.
_DIGITS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other}'’ ])(?:(?:[0-9]{{3}}(?P=gap))*"
        rf"|(?:[0-9]{{2}}(?<=,..)(?P=gap))*)[0-9]{{3}})(?:[{mark}]([0-9]*))?"
    )
    for mark, other in (".,", ",.")
}


class Mark(IntEnum):
    """What a number's spelling tells of the decimal mark. `1.234` and `1,234` are ambiguous."""

    NONE, POINT, COMMA, AMBIGUOUS_POINT, AMBIGUOUS_COMMA = range(5)


class Number(NamedTuple):
    value: float  # An ambiguous mark is taken as decimal, and 12% is 0.12.
    mark: Mark
    unit: str


def parse_number(text: str) -> Number | None:
    """Parse spellings such as `-1.5e3`, `1.234,5`, `($1,200)` and `12 kg`; None for other text."""
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-").replace("–", "-")
    text = re.sub(r'^="(.*)"$|^\'', r"\1", text)  # What keeps a cell as text in a spreadsheet.
    text = re.sub(r"^\((.*)\)$", r"-\1", text)  # An accountant's minus.
    parts = _QUANTITY.fullmatch(text)
    if parts is None or re.fullmatch(r"[0-9]+(st|nd|rd|th)", text):
        return None
    values, exponent = {}, parts["exponent"] or ""
    for mark, pattern in zip((Mark.POINT, Mark.COMMA), _DIGITS.values()):
        if digits := pattern.fullmatch(parts["digits"]):
            whole = digits[1].replace(digits["gap"] or " ", "")
            values[mark] = float(f"{whole}.{digits[3] or 0}{exponent}")
    if not values or not all(map(math.isfinite, values.values())):
        return None
    mark = next(iter(values)) if len(values) == 1 or "." in parts["digits"] else Mark.COMMA
    value = -values[mark] if "-" in (parts["sign"], parts["late_sign"]) else values[mark]
    if len(values) == 2 and (len(set(values.values())) == 1 or not exponent):
        mark = Mark.NONE if len(set(values.values())) == 1 else Mark(mark + 2)
    unit = (parts["currency"] or "") + (parts["unit"] or "")
    return Number(value / 100 if unit == "%" else value, mark, unit)


def is_decorated_number(text: str) -> bool:
    """Whether `text` is an amount with something around it, such as `Rp 1.5`, `2.5*` or `30,-`."""
    amount = r"(\D{0,4}[^\w.,])?([0-9]+([.,][0-9]{3})*[.,]([0-9]+|-))([^\d.,]\D{0,4})?"
    return re.fullmatch(amount, text) is not None


def is_date(text: str) -> bool:
    """Whether `text` begins like 2024-01-31, 31.1.2024, 31 Jan 2024 or Jan 31, 2024."""
    numeric = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?([-/.]\d{4}|[-/]\d\d)"
    named = r"\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4}"
    return re.match(rf"({numeric}|{named})($|[ T])", text) is not None


def normalize_label(label: str, *, is_loose: bool = False) -> str:
    """Return what `1` and `1.0` share; if `is_loose`, also `a` and `A`, or `7` and `007.00`."""
    # 3.10 and 3.1 may be two versions, and 1,000 a thousand.
    if number := re.fullmatch(r"\+?(-?(?:0|[1-9][0-9]*))([.,]00?)?", label):
        return number[1]
    if is_loose and re.fullmatch(r"[-+]?[0-9]+([.,][0-9]+)?", label):
        whole, _, fraction = label.replace(",", ".").lstrip("+0").partition(".")
        return f"{whole or 0}.{fraction.rstrip('0')}".removesuffix(".")
    is_loose = is_loose or label.lower() in ("true", "false", "yes", "no")
    return normalize_name(label) if is_loose else unicodedata.normalize("NFC", label)


def normalize_name(name: str) -> str:
    """Return what two spellings of a column's name share, such as `Lot Area` and `lot_area`."""
    return re.sub(r"^# |[\s_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def quote(text: object) -> str:
    """Return `text` for a message: in quotes, on one line and short."""
    return repr(str(text) if len(str(text)) <= 60 else str(text)[:57] + "...")


def format_list(texts: Sequence[str], max_count: int = 12) -> str:
    rest = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(map(quote, texts[:max_count])) + rest
