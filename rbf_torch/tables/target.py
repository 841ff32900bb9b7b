"""The column to predict: its task, its classes and the rows that lack it."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from rbf_torch.limits import MAX_CLASSES
from rbf_torch.tables import type_inference
from rbf_torch.tables.parsing import format_list, parse_number, quote
from rbf_torch.tables.table import Table
from rbf_torch.tables.type_inference import MAX_CODES

TASKS = ("auto", "regression", "classification")


@dataclass(frozen=True)
class Target:
    """A column of numbers to predict or, if it has `classes`, of labels."""

    name: str
    reason: str
    classes: list[str] = field(default_factory=list)
    unit: str = ""

    def find_present_rows(self, table: Table, column: int) -> np.ndarray:
        mask = _find_present_rows(table, column, has_labels=False)
        if not self.classes:
            return mask
        indices, is_filled = type_inference.match_labels(table, column, self.classes)
        return (indices >= 0) | (is_filled & mask)

    def encode(self, table: Table, column: int, *, allow_unseen: bool = False) -> np.ndarray:
        """Return values as float64 (N,), or class indices as int64 (N,)."""
        _check_present(table, column, self.find_present_rows(table, column))
        if not self.classes:
            return type_inference.read_numbers(table, column, self.unit)
        indices, _ = type_inference.match_labels(table, column, self.classes)
        if not allow_unseen and (indices < 0).any():
            raise ValueError(
                f"{table.describe_cell(column, int(indices.argmin()))} is not among the classes "
                f"seen in training: {format_list(self.classes)}. Correct it, or set `missing`."
            )
        return indices


def drop_missing_target(table: Table, target: str | int, task: str = "auto") -> tuple[Table, int]:
    """The rows of `table` that have a target, and the number dropped. Call it before splitting."""
    column = table.find_column(target, "target")
    return keep_rows(
        table, column, _find_present_rows(table, column, _has_labels(table, column, task))
    )


def keep_rows(table: Table, column: int, is_present: np.ndarray) -> tuple[Table, int]:
    name, dropped_count = quote(table.names[column]), int((~is_present).sum())
    if not is_present.any():
        raise ValueError(f"{table.source}: the target {name} has no values. Check `target`.")
    notes = [f"Dropped {dropped_count:,} of {len(table):,} rows with no {name}."] * bool(
        dropped_count
    )
    return replace(table.take(is_present), notes=(*table.notes, *notes)), dropped_count


def learn_target(table: Table, column: int, task: str) -> Target:
    """Decide the task, and for classification list the classes."""
    name, has_labels = table.names[column], _has_labels(table, column, task)
    _check_present(table, column, _find_present_rows(table, column, has_labels))
    reason = "as `task` says" if task != "auto" else "the target holds labels"
    if task == "classification" or has_labels:
        return Target(name, reason, _list_classes(table, column, is_forced=task != "auto"))
    unit = type_inference.find_unit(table.get_numbers(column))
    remedy = "set `task` to classification if they are labels"
    distinct = np.unique(type_inference.read_numbers(table, column, unit, f"; {remedy}"))
    if task == "regression" or (distinct % 1).any():
        return Target(name, reason.replace("labels", "numbers with fractions"), unit=unit)
    reason = f"the target holds {len(distinct):,} distinct whole numbers in {len(table):,} rows"
    if 1 < len(distinct) <= min(MAX_CODES, len(table) / 2):
        reason += "; set `task` to regression if they are amounts"
        return Target(name, reason, _list_classes(table, column, is_forced=False))
    return Target(name, f"{reason}; {remedy}", unit=unit)


def _has_labels(table: Table, column: int, task: str) -> bool:
    """Whether the target is text or codes like 007, among which NA is a label like any other."""
    if task not in TASKS:
        raise ValueError(f"`task` must be one of {', '.join(TASKS)}, not {task!r}.")
    if task == "regression" or type_inference.infer_type(table, column) != "numbers":
        return task != "regression"
    if (table.get_numbers(column).values % 1 > 0).any():
        return False
    distinct = table.get_labels(column)[1]
    is_few = task == "classification" or len(distinct) <= min(len(table) / 2, 5 * MAX_CODES)
    return is_few and any(
        re.fullmatch("0[0-9]+|true|false", text) for text in distinct[:MAX_CLASSES].to_pylist()
    )


def _find_present_rows(table: Table, column: int, has_labels: bool) -> np.ndarray:
    if has_labels:
        return table.get_labels(column)[0] >= 0
    # A word was perhaps meant as a number, so it is reported rather than dropped.
    numbers = table.get_numbers(column)
    return numbers.is_word | ~np.isnan(numbers.values)


def _check_present(table: Table, column: int, is_present: np.ndarray) -> None:
    if not is_present.all():
        cell = table.describe_cell(column, int(is_present.argmin()))
        raise ValueError(f"{cell} is no target value. Fill it in, or drop such rows first.")


def _list_classes(table: Table, column: int, *, is_forced: bool) -> list[str]:
    distinct = table.get_labels(column)[1]
    problem = f"{table.source}: the target {quote(table.names[column])} has"
    is_unique = not is_forced and type_inference.is_nearly_unique(len(distinct), len(table))
    if len(distinct) > MAX_CLASSES or is_unique:
        raise ValueError(
            f"{problem} {len(distinct):,} labels in {len(table):,} rows, such as "
            f"{quote(distinct[0])}. Check `target`, or set `task` (classification takes up to "
            f"{MAX_CLASSES:,} classes)."
        )
    if len(labels := type_inference.count_labels(table, column)) < 2:
        raise ValueError(f"{problem} only the class {format_list(list(labels))}. Check `target`.")
    return sorted(labels, key=lambda label: ((parse_number(label) or [np.inf])[0], label))
