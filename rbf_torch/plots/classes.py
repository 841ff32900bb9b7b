"""Labels of any type, as class numbers and names."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from rbf_torch import checks

# More distinct labels than this are measurements or identifiers, and no picture could show them.
MAX_CLASSES = 1000
# A longer name would crowd the picture out, so its middle is left out.
LONGEST_NAME = 60


def as_labels(argument: str, values: Any) -> list[Any]:
    """`values`, `(*,)` or `(*, 1)`, as a flat list of plain values."""
    if isinstance(values, Tensor):
        labels = values.flatten().tolist()
    elif hasattr(values, "__array__"):
        flat = np.ravel(np.asarray(values))
        labels = (flat.astype(str) if flat.dtype.kind in "mM" else flat).tolist()
    elif isinstance(values, Iterable) and not isinstance(values, str):
        labels = []
        for value in values:
            is_nested = isinstance(value, list) or hasattr(value, "__array__")
            labels += as_labels(argument, value) if is_nested else [value]
    else:
        raise checks.make_argument_error(argument, "a sequence of labels", type(values).__name__)
    # One NaN object for all, so that they count as one label.
    return [math.nan if isinstance(v, float) and math.isnan(v) else v for v in labels]


def distinct(argument: str, labels: list[Any]) -> list[Any]:
    """Each label once: numbers by value, then the rest by their text."""
    found = dict.fromkeys(labels)
    if len(found) > MAX_CLASSES:
        remedy = "Pass class labels, not measurements"
        raise checks.make_argument_error(
            argument, f"at most {MAX_CLASSES} classes", len(found), remedy
        )
    return sorted(found, key=lambda v: (0, v) if isinstance(v, Real) and v == v else (1, str(v)))


def matched(found: list[Any], names: Sequence[Any]) -> list[Any] | None:
    """The label that each of `names` stands for: itself, its index, or the `found` in order."""
    for labels in (names, range(len(names))):
        if set(found) <= set(labels):
            return list(labels)
    return found if len(found) == len(names) else None


def named(argument: str, labels: list[Any], class_names: Any) -> tuple[list[Any], list[str]]:
    """The classes of `labels` in the order to show, and their names."""
    found = distinct(argument, labels)
    names = found if class_names is None else as_labels("class_names", class_names)
    known = matched(found, names)
    if known is None:
        expected = f"a name for each class ({len(found)} occur)"
        raise checks.make_argument_error(
            "class_names", expected, f"{len(names)} names that do not match them"
        )
    return known, spelled(names)


def numbered(labels: list[Any], classes: Sequence[Any]) -> np.ndarray:
    """The index in `classes` of each label, `(N,)`."""
    index = {label: number for number, label in enumerate(classes)}
    return np.array([index[label] for label in labels], dtype=int)


def spelled(labels: Iterable[Any]) -> list[str]:
    """Labels as text. The class 1.0 reads "1"."""
    return [_shortened(_text(label)) for label in labels]


def _text(label: Any) -> str:
    if not isinstance(label, float):
        return str(label)
    return f"{label:.0f}" if label.is_integer() else f"{label:.7g}"


def _shortened(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"
