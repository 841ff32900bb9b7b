"""How each feature column becomes numbers."""

from dataclasses import dataclass, field, replace

import numpy as np

from rbf_torch.tables import ambiguities, type_inference
from rbf_torch.tables.parsing import format_list, quote
from rbf_torch.tables.table import Table
from rbf_torch.tables.target_means import compute_target_means

# Room for the US states. Each one-hot category is a dimension, and distances blur as those add up.
MAX_CATEGORIES = 64
# With fewer missing cells, a model could not learn what their absence means.
MIN_MISSING_CELLS = 10
# Periods in days. A cycle is encoded if the dates vary within it and span a quarter of it.
CYCLES = {"hour": 1.0, "weekday": 7.0, "day of the year": 365.2425}


@dataclass(frozen=True)
class Feature:
    """A column of numbers, of dates if it has a `date_format`, or else of `categories`.

    `fill` has a value for each output, which stands in for a missing or unknown cell.
    """

    name: str
    fill: list[float]
    summary: str
    categories: list[str] = field(default_factory=list)
    unit: str = ""
    target_means: list[list[float]] = field(default_factory=list)  # by category; else one-hot
    date_format: str = ""
    cycles: list[str] = field(default_factory=list)
    dtype: str = (
        ""  # "bool", "int64" or "float64", for a column of that type that is no plain number
    )

    @property
    def outputs(self) -> list[str]:
        """The names of the K columns that this one becomes."""
        if self.target_means:
            return [f"{self.name} (target mean {index})" for index in range(len(self.fill))]
        suffixes = [f"={category}" for category in self.categories] or ["", " (missing)"]
        if self.date_format:
            suffixes = ["", *(f" ({f} {cycle})" for cycle in self.cycles for f in ("sin", "cos"))]
        return [self.name + suffix for suffix in suffixes[: len(self.fill)]]

    def encode(self, table: Table, column: int, out: np.ndarray) -> None:
        """Write the column into the zeros of `out` (N, K)."""
        if self.categories:
            indices = type_inference.match_labels(table, column, self.categories)[0]
            is_filled = indices < 0
            if self.target_means:
                out[:] = np.array(self.target_means)[indices]
            else:
                out[np.arange(len(out)), indices] = 1
        else:
            values = self._read_values(table, column)
            out[:, 0], is_filled = values, np.isnan(values)
            for index, cycle in enumerate(self.cycles):
                angles = (
                    2
                    * np.pi
                    * ((values if cycle == "hour" else np.floor(values)) / CYCLES[cycle] % 1)
                )
                out[:, 2 * index + 1], out[:, 2 * index + 2] = np.sin(angles), np.cos(angles)
        out[is_filled] = self.fill

    def describe_filled_cells(self, table: Table, column: int) -> str:
        if self.categories:
            indices, is_present = type_inference.match_labels(table, column, self.categories)
            unknown_count = (is_present & (indices < 0)).sum()
        else:
            is_present, unknown_count = ~np.isnan(self._read_values(table, column)), 0
        counts = {"missing": (~is_present).sum(), "in unknown categories": unknown_count}
        return ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)

    def _read_values(self, table: Table, column: int) -> np.ndarray:
        if self.dtype == "bool" and type_inference.infer_type(table, column) == "text":
            indices = type_inference.match_labels(table, column, ["false", "true"])[0]
            return np.where(indices < 0, np.nan, indices)
        if not self.date_format:
            return type_inference.read_numbers(table, column, self.unit)
        dates = _read_dates(table, column, self.date_format)
        if isinstance(dates, str):
            raise ValueError(f"{table.source}: the column {quote(self.name)} has {dates}.")
        return dates[1]


def learn_feature(
    table: Table, column: int, argument: str | None, y: np.ndarray | None
) -> Feature | str:
    """Return the encoding of a column, or the reason to leave it out.

    `argument` is the one that names the column, if any does, and `y` is `make_target_matrix`'s.
    """
    if argument == "ignore":
        return "named in `ignore`"
    kind = "text" if argument == "categorical" else type_inference.infer_type(table, column)
    if kind == "empty":
        return "no values"
    if kind == "numbers" or argument == "numeric":
        return _learn_numbers(table, column, is_forced=argument == "numeric")
    if kind == "text":
        return _learn_categories(table, column, y, is_forced=argument == "categorical")
    # Without a target to weigh them, thousands of days would decide every distance.
    return "dates" if y is None else _learn_dates(table, column)


def _learn_numbers(table: Table, column: int, *, is_forced: bool) -> Feature | str:
    name, unit = table.names[column], type_inference.find_unit(table.get_numbers(column))
    remedy = "; or name the column in `categorical` or `ignore`"
    values = type_inference.read_numbers(table, column, unit, remedy)
    present = values[~np.isnan(values)]
    if (
        table.has_header
        and not is_forced
        and (reason := ambiguities.find_exclusion_reason(name, present))
    ):
        return f"{reason}; `numeric` keeps it"
    median, missing_count = float(np.median(present)), len(values) - len(present)
    summary = (
        "numbers"
        + f" in {quote(unit)}" * bool(unit)
        + f", always {median:g}" * (not np.ptp(present))
    )
    summary += f", {missing_count:,} missing filled with the median {median:g}" * bool(
        missing_count
    )
    fill = [median, 1.0][: 1 + (missing_count >= MIN_MISSING_CELLS)]
    return Feature(name, fill, summary, unit=unit, dtype="bool" * table.columns[column].is_boolean)


def _learn_categories(
    table: Table, column: int, y: np.ndarray | None, *, is_forced: bool
) -> Feature | str:
    (codes, distinct), cells = table.get_labels(column), table.columns[column]
    if not (present_count := int((codes >= 0).sum())):
        return "no values"
    if not (is_forced or cells.is_categorical) and type_inference.is_nearly_unique(
        len(distinct), present_count
    ):
        return f"text with nearly a value per row, such as {quote(distinct[0])}"
    counts = type_inference.count_labels(table, column)
    uses_target = y is not None and len(counts) > MAX_CATEGORIES
    categories = sorted(counts if uses_target else dict(counts.most_common(MAX_CATEGORIES)))
    summary = f"{len(counts):,} categories ({format_list(categories, 4)})"
    summary += f", the commonest {len(categories)} encoded" * (len(counts) > len(categories))
    summary += f", {len(table) - present_count:,} missing" * (present_count < len(table))
    dtype = "bool" * cells.is_boolean or "int64" * cells.is_integer or "float64" * cells.is_number
    fractions = [counts[label] / present_count for label in categories]
    feature = Feature(table.names[column], fractions, summary, categories, dtype=dtype)
    if y is None or not uses_target:
        return feature
    indices = type_inference.match_labels(table, column, categories)[0]
    *means, fill = compute_target_means(indices, y, len(categories)).tolist()
    return replace(feature, fill=fill, target_means=means, summary=f"{summary}, as target means")


def _learn_dates(table: Table, column: int) -> Feature | str:
    if isinstance(dates := _read_dates(table, column, ""), str):
        return dates
    if not len(days := dates[1][~np.isnan(dates[1])]):
        return "no values"
    cycles = [
        c for c, period in CYCLES.items() if np.ptp(days) > period / 4 and np.ptp(days % period)
    ]
    fill, summary = (
        [float(np.median(days))] + [0.0, 0.0] * len(cycles),
        ", ".join(["dates: trend", *cycles]),
    )
    return Feature(table.names[column], fill, summary, date_format=dates[0], cycles=cycles)


def _read_dates(table: Table, column: int, preferred: str) -> tuple[str, np.ndarray] | str:
    """Return a format and the days (N,) by it, or else what is wrong with the column."""
    readings = table.columns[column].parse_dates(table.missing)
    readings = {preferred: readings[preferred]} if preferred in readings else readings
    if not readings:
        return "dates that do not share one format; write them as 2024-01-31"
    (date_format, days), *others = readings.items()
    if not all(np.array_equal(days, other, equal_nan=True) for _, other in others):
        return "dates whose day and month could be swapped; write them as 2024-01-31"
    return date_format, days[table.rows]
