"""Predictions beside the truth."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import PercentFormatter

from rbf_torch import checks
from rbf_torch.plots import canvas, classes, inputs

# Every class is named on the axes up to this many.
MAX_NAMED = 120
# Each count is a piece of text that takes about a millisecond, so only the largest are written.
MAX_COUNTS = 1000
# In points. Counts share one size down to the first; below it, only the long ones shrink.
EASY_FONT, SMALLEST_FONT = 7.0, 3.0
# Colours follow this power of a share, so that rare mistakes are still visible.
SHARE_POWER = 0.5


def predicted_vs_actual(actual: Any, predicted: Any, *, ax: Axes | None = None) -> Axes:
    """Predictions against targets, both `(N,)` or `(N, T)`, and the line on which they agree."""
    actual = inputs.array(inputs.rows("actual", actual))
    predicted = inputs.array(inputs.rows("predicted", predicted))
    if predicted.shape != actual.shape:
        raise checks.make_argument_error(
            "predicted", f"shape {actual.shape}, like actual", predicted.shape
        )
    count, outputs = actual.shape
    worst = canvas.extremes(np.hstack([actual, predicted - actual]))
    shown = canvas.shown_rows(count, worst)
    points = np.stack([actual[shown], predicted[shown]], -1).reshape(-1, 2)
    codes = np.tile(np.arange(outputs), len(shown))
    names = [f"output {i}" for i in range(outputs)] if outputs > 1 else []
    ax = canvas.axes(ax, 4.8 + canvas.key_inches(names), 4.8)
    limits = inputs.padded_range(points, 0.05)
    ax.plot(limits, limits, color=canvas.INK, linewidth=0.8, linestyle="--")
    canvas.scatter(ax, points, canvas.palette(outputs)[codes], alpha=0.65)
    canvas.note_sample(ax, len(shown), count)
    if names:
        canvas.class_key(ax, points, codes, names)
    ax.set(xlim=limits, ylim=limits, aspect="equal", xlabel="actual", ylabel="predicted")
    ax.set_title("Predicted against actual")
    return ax


def feature_importances(
    importances: Any, names: Any = None, *, max_count: int = 20, ax: Axes | None = None
) -> Axes:
    """The `max_count` largest importances, as bars.

    Args:
        importances: A fitted estimator, or its `feature_importances_`, `(columns,)`.
        names: The columns' names. By default the estimator's, or else their positions.
    """
    names = getattr(importances, "feature_names_in_", None) if names is None else names
    values = getattr(importances, "feature_importances_", importances)
    values = inputs.array(inputs.rows("importances", values, 1))[:, 0]
    names = [str(name) for name in (range(len(values)) if names is None else names)]
    inputs.same_length("names", len(names), "importances", len(values))
    order = np.argsort(-values, kind="stable")[: checks.check_integer("max_count", max_count)][::-1]
    shown = [names[index][:40] for index in order]
    ax = canvas.axes(ax, 4.2 + canvas.text_inches(shown), 1.2 + 0.28 * len(order))
    ax.barh(range(len(order)), values[order], color="tab:blue")
    ax.set_yticks(range(len(order)), shown, size=9, **canvas.LITERAL)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="fraction of the total", title="Feature importances")
    return ax


def confusion_matrix(
    actual: Any, predicted: Any, class_names: Any = None, *, ax: Axes | None = None
) -> Axes:
    """How often each class (a row) was predicted as each (a column).

    A cell's text is its count, and its colour is its share of the row, so that a rare class shows
    as clearly as a common one.

    Args:
        actual: Labels of any type, `(N,)`.
        predicted: Likewise.
        class_names: The classes in the order to show. The labels are among them, or are indices
            into them, or are as many and are named in sorted order.
    """
    actual = classes.as_labels("actual", actual)
    predicted = classes.as_labels("predicted", predicted)
    inputs.same_length("predicted", len(predicted), "actual", len(actual))
    checks.check_nonempty(len(actual))
    known, names = classes.named("actual and predicted", actual + predicted, class_names)
    counts = np.zeros((len(known), len(known)), dtype=int)
    np.add.at(counts, (classes.numbered(actual, known), classes.numbered(predicted, known)), 1)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = 2.6 + 0.17 * min(len(names), MAX_NAMED) + canvas.text_inches(names)
    ax = canvas.axes(ax, side + 1.6, side + 0.8)
    image = ax.imshow(shares, cmap="Blues", norm=PowerNorm(SHARE_POWER, 0, 1), interpolation="none")
    ax.figure.colorbar(
        image, ax=ax, label="share of the actual class", format=PercentFormatter(1), pad=0.02,
        ticks=[0, 0.05, 0.25, 0.5, 1], aspect=20 + len(names) / 2,
    )  # fmt: skip
    _name_axes(ax, names)
    _write_counts(ax, counts, shares)
    ax.set(xlabel="predicted", ylabel="actual", title="Confusion matrix")
    return ax


def _name_axes(ax: Axes, names: list[str]) -> None:
    ticks = range(0, len(names), math.ceil(len(names) / MAX_NAMED))
    shown = [names[tick] for tick in ticks]
    cell = canvas.cell_size(ax, len(shown), len(shown))
    size = min(0.8 * cell, 9)
    fits = canvas.fitting_font(cell, max(map(len, shown)) + 1) >= size
    ax.set_xticks(ticks, shown, size=size, rotation=0 if fits else 90, **canvas.LITERAL)
    ax.set_yticks(ticks, shown, size=size, **canvas.LITERAL)
    ax.tick_params(length=2)
    # Rules lead the eye from a cell to its two names.
    rules = np.arange(ticks.step, len(names), ticks.step) - 0.5
    for draw in (ax.hlines, ax.vlines):
        draw(rules, -0.5, len(names) - 0.5, colors="#d3dbe3", linewidths=0.4)


def _write_counts(ax: Axes, counts: np.ndarray, shares: np.ndarray) -> None:
    side = canvas.cell_size(ax, *counts.shape)
    usual = max(canvas.fitting_font(side, len(str(counts.max()))), EASY_FONT)
    for cell in np.argsort(-counts, axis=None)[: min(np.count_nonzero(counts), MAX_COUNTS)]:
        row, col = divmod(cell, len(counts))
        color = "white" if shares[row, col] ** SHARE_POWER > 0.6 else canvas.INK
        text = str(counts[row, col])
        if (size := min(usual, canvas.fitting_font(side, len(text)))) >= SMALLEST_FONT:
            canvas.write(ax, (col, row), text, size, color)
