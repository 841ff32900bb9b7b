"""What training learns about a table's columns, and how a new table is matched to it."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rbf_torch.tables import ambiguities, encoders, target_means, type_inference
from rbf_torch.tables.encoders import Feature
from rbf_torch.tables.parsing import MISSING_TOKENS, format_list, quote
from rbf_torch.tables.readers import OneOrMany, convert_to_texts
from rbf_torch.tables.table import LAYOUT_REMEDY, Table, find_decimal_marks
from rbf_torch.tables.target import Target, keep_rows, learn_target

# Version 2 adds fields that have defaults.
_VERSION = 2
MAX_REPORTED_COLUMNS = 40


@dataclass(frozen=True)
class Schema:
    """The encoding of a table's columns. Make one with `learn` or `from_dict`."""

    columns: list[str]
    has_header: bool
    inputs: list[Feature]
    output: Target | None
    left_out: dict[str, str]
    n_rows: int
    notes: list[str]
    missing: list[str]
    separator: str | None
    decimal: str | None
    scaling: dict[str, list[float]] | None = None  # a `mean` and a `deviation` for each feature

    @classmethod
    def learn(
        cls,
        table: Table,
        target: str | int | None = None,
        *,
        task: str = "auto",
        y: np.ndarray | None = None,
        ignore: OneOrMany = None,
        categorical: OneOrMany = None,
        numeric: OneOrMany = None,
    ) -> "Schema":
        """Learn from the training rows `table`, all of which must have a target.

        Args:
            target: The column to predict, by name or position (from 0, or -1). None for clustering.
            task: "regression", "classification" or "auto".
            y: The targets, if they are no column of the table. `task` says what they are.
            ignore: Columns to leave out.
            categorical: Columns to encode as categories whatever they hold.
            numeric: Columns to keep as numbers, even if they look like identifiers or dates.
        """
        if not len(table):
            raise ValueError(f"{table.source} has no rows left to learn from.")
        named = _find_named_columns(table, categorical=categorical, numeric=numeric, ignore=ignore)
        output, index = None, None if target is None else table.find_column(target, "target")
        if index is not None:
            if index in named:
                problem = f"The target {quote(table.names[index])} cannot be in `{named[index]}`"
                raise ValueError(f"{problem}. To predict classes or numbers, set `task`.")
            output = learn_target(table, index, task)
            y, task = output.encode(table, index), "classification" if output.classes else task
        y = y if y is None else target_means.make_target_matrix(y, task == "classification")
        names = list(table.names[: table.width])
        columns = [column for column in range(len(names)) if column != index]
        learned = {c: encoders.learn_feature(table, c, named.get(c), y) for c in columns}
        inputs = {c: feature for c, feature in learned.items() if isinstance(feature, Feature)}
        left_out = {names[c]: reason for c, reason in learned.items() if isinstance(reason, str)}
        if not inputs:
            reasons = "".join(f"; {quote(n)}: {reason}" for n, reason in list(left_out.items())[:5])
            raise ValueError(
                f"{table.source} has no column to use as a feature{reasons}. Check `separator` and "
                "`ignore`, or keep a column with `categorical`."
            )
        unnamed: dict[int, Any] = {c: feature for c, feature in inputs.items() if c not in named}
        lines = _describe_ambiguities(table, ({} if index is None else {index: output}) | unnamed)
        notes = list(filter(None, lines))[:MAX_REPORTED_COLUMNS]
        for note in notes:
            warnings.warn(note, stacklevel=2)
        marks = table.decimal or find_decimal_marks(table.columns)
        reading = list(table.missing), table.separator, marks if len(marks) == 1 else None
        learned_parts = list(inputs.values()), output, left_out, len(table), [*table.notes, *notes]
        return cls(names, table.has_header, *learned_parts, *reading)

    @property
    def target(self) -> str | None:
        """The name of the target column."""
        return self.output.name if self.output else None

    @property
    def task(self) -> str:
        """One of "regression", "classification" and, without a target, "clustering"."""
        return "classification" if self.classes else "regression" if self.output else "clustering"

    @property
    def classes(self) -> list[str]:
        """The labels as written, in the order of their indices. Empty unless classifying."""
        return list(self.output.classes) if self.output else []

    @property
    def feature_names(self) -> list[str]:
        """A name for each of the D columns of `features`, such as `area` or `city=Oslo`."""
        return [name for feature in self.inputs for name in feature.outputs]

    def features(self, table: Table, y: np.ndarray | None = None, groups: Any = None) -> np.ndarray:
        """Encode every row of `table`, in order, as finite float64 (N, D).

        For the training rows, pass their targets `y`, which are integers only if they are classes.
        A row's target means then leave out its own target, and those of its `groups` (N,).
        """
        table, columns = self._match_columns(table, [feature.name for feature in self.inputs])
        result, start = np.zeros((len(table), len(self.feature_names)), order="F"), 0
        encoded_by_target = []
        for feature, column in zip(self.inputs, columns):
            out = result[:, start : (start := start + len(feature.fill))]
            feature.encode(table, column, out)
            if feature.target_means and y is not None:
                indices = type_inference.match_labels(table, column, feature.categories)[0]
                encoded_by_target.append((indices, out))
        if y is not None and encoded_by_target:
            target_means.write_out_of_fold_means(result, encoded_by_target, y, groups)
        return (
            (result - self.scaling["mean"]) / self.scaling["deviation"] if self.scaling else result
        )

    def targets(self, table: Table, *, allow_unseen: bool = False) -> np.ndarray:
        """The targets (N,): float64 values, or int64 indices into `classes`.

        A label that training never saw is an error, or -1 with `allow_unseen`.
        """
        output, table, column = self._match_target(table)
        return output.encode(table, column, allow_unseen=allow_unseen)

    def drop_missing_target(self, table: Table) -> tuple[Table, int]:
        """The rows of a new `table` that have a target, and the number dropped."""
        output, table, column = self._match_target(table)
        return keep_rows(table, column, output.find_present_rows(table, column))

    def describe(self) -> str:
        """Several lines on what was read: rows, columns, their kinds, the task and why."""
        lines = [*self.notes, f"Learned from {self.n_rows:,} rows of {len(self.columns)} columns."]
        lines += ["The file has no header, so columns match by position."] * (not self.has_header)
        reason = (
            f"of {quote(self.target)} ({self.output.reason})"
            if self.output
            else "(there is no target)"
        )
        lines.append(f"Task: {self.task} {reason}.")
        lines += [f"Classes: {format_list(self.classes)}."] * bool(self.classes)
        if doubtful := [label for label in self.classes if label.lower() in MISSING_TOKENS]:
            lines.append(f"To drop the rows labelled {format_list(doubtful)}, set `missing`.")
        lines.append(f"Features: {len(self.inputs)} columns, {len(self.feature_names)} encoded.")
        listed = self.inputs
        if len(numbers := [f.name for f in listed if f.summary == "numbers"]) > 16:
            lines.append(f"  {len(numbers):,} of numbers: {format_list(numbers, 4)}")
            listed = [feature for feature in listed if feature.summary != "numbers"]
        lines += [f"  {quote(f.name)}: {f.summary}" for f in listed[:MAX_REPORTED_COLUMNS]]
        lines += [f"  and {len(listed) - MAX_REPORTED_COLUMNS:,} more"] * (
            len(listed) > MAX_REPORTED_COLUMNS
        )
        lines += [f"Left out {quote(name)}: {reason}." for name, reason in self.left_out.items()]
        return "\n".join(lines)

    def notices(self, table: Table) -> list[str]:
        """Lines for the user on a new `table`: what reading skipped and what is filled in."""
        matched, columns = self._match_columns(table, [feature.name for feature in self.inputs])
        lines = ["Matched columns by position."] * (self.has_header != table.has_header)
        # Row numbers in front of the features make a table as wide as one with the target.
        may_be_shifted = not table.has_header and self.output and table.width == len(self.columns)
        if (
            may_be_shifted
            and 0 in columns
            and ambiguities.are_row_numbers(table.get_numbers(0).values)
        ):
            name = quote(self.inputs[0].name)
            lines.append(
                f"The first column may only number the rows, but is read as {name}. If so, drop it."
            )
        filled = {f.name: f.describe_filled_cells(matched, c) for f, c in zip(self.inputs, columns)}
        lines += [f"Filled in {quote(name)}: {text}." for name, text in filled.items() if text]
        return [*table.notes, *lines[:MAX_REPORTED_COLUMNS]]

    def to_dict(self) -> dict[str, Any]:
        """The schema as plain Python values, fit for JSON and `torch.load(weights_only=True)`."""
        inputs, output = (
            [dict(vars(f)) for f in self.inputs],
            self.output and dict(vars(self.output)),
        )
        return vars(self) | {"version": _VERSION, "inputs": inputs, "output": output}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Schema":
        """The inverse of `to_dict`."""
        values = dict(state)
        if (version := values.pop("version", None)) not in range(1, _VERSION + 1):
            expected = f"Expected a table schema of version {_VERSION} or older"
            raise ValueError(f"{expected}, received {version!r}. Upgrade rbf-torch.")
        try:
            values["inputs"] = [Feature(**feature) for feature in values["inputs"]]
            values["output"] = values["output"] and Target(**values["output"])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise ValueError(f"The stored table schema is damaged ({error}).") from None

    def _match_target(self, table: Table) -> tuple[Target, Table, int]:
        if self.output is None:
            raise ValueError("This model was fitted without `target`, so it has no targets.")
        table, (column,) = self._match_columns(table, [self.output.name])
        return self.output, table, column

    def _match_columns(self, table: Table, names: list[str]) -> tuple[Table, list[int]]:
        """Return `table` with training's reading options, and the column indices of `names`."""
        missing = tuple(dict.fromkeys([*self.missing, *table.missing]))
        decimal = self.decimal if table.separator == self.separator else None
        table = replace(table, missing=missing, default_decimal=decimal)
        has_names = self.has_header or all(feature.name in table.names for feature in self.inputs)
        indices = (
            self._match_names(table)
            if table.has_header and has_names
            else self._match_positions(table)
        )
        if absent := [name for name in names if name not in indices]:
            raise ValueError(
                f"{table.source} lacks the column{'s' * (len(absent) > 1)} {format_list(absent)}. "
                f"It has {format_list(table.names)}"
                f"{f'; {LAYOUT_REMEDY}' * (table.separator != '')}."
            )
        return table, [indices[name] for name in names]

    def _match_names(self, table: Table) -> dict[str, int]:
        exact = {name: index for index, name in enumerate(table.names)}
        indices = {name: exact[name] for name in self.columns if name in exact}
        for name in (n for n in self.columns if n not in indices and n not in self.left_out):
            # A table with both T and t must not get one column for the two.
            if (index := table.match_name(name)) is not None and index not in indices.values():
                indices[name] = index
        return indices

    def _match_positions(self, table: Table) -> dict[str, int]:
        without_target = [name for name in self.columns if name != self.target]
        matches = [
            {name: index for index, name in enumerate(names)}
            for names in (self.columns, without_target)
            if table.width <= len(names) <= len(table.columns)
        ]
        if not matches:
            raise ValueError(
                f"{table.source} has {table.width} columns, to be matched by position, but the "
                f"model needs {len(without_target)}{' and perhaps the target' * bool(self.target)}"
                f": {format_list(self.columns)}. Check `separator` and `header`."
            )
        if any(matches[0][f.name] != matches[-1][f.name] for f in self.inputs):
            raise ValueError(
                f"{table.source} has no header and an empty last column, so it may or may not "
                "hold the target. Add a header, or remove the separators at the ends of rows."
            )
        if table.has_header and any(
            table.names[matches[0][f.name]] in f.categories for f in self.inputs
        ):
            raise ValueError(f"{table.source}: the first row is data. Set `header` to false.")
        return matches[0]


def _find_named_columns(table: Table, **arguments: OneOrMany) -> dict[int, str]:
    """Return the last argument that names each column, as in `["id", 3]` or `"id,date"`."""
    return {
        table.find_column(name, argument): argument
        for argument, columns in arguments.items()
        for text in convert_to_texts(columns)
        for name in (
            [text] if table.match_name(text) is not None else filter(None, text.split(","))
        )
    }


def _describe_ambiguities(table: Table, encodings: dict[int, Any]) -> Iterator[str | None]:
    for column, encoding in encodings.items():
        is_feature = isinstance(encoding, Feature)
        if labels := encoding.categories if isinstance(encoding, Feature) else encoding.classes:
            yield ambiguities.describe_similar_labels(encoding.name, labels)
        elif not getattr(encoding, "date_format", ""):
            yield ambiguities.describe_missing_code(table, column)
            yield ambiguities.describe_ambiguous_feature(table, column) if is_feature else None
