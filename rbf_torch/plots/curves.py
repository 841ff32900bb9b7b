"""A network of one feature, taken apart into its bumps."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from rbf_torch import checks
from rbf_torch.plots import canvas, inputs

CURVE_POINTS = 600
MAX_BUMPS = 200
# Bumps may be this many times as tall as the data before they would flatten the curve.
TALLEST = 1.5
BUMP_COLOR = "#e8872b"


def curve(model: Any, x: Any, y: Any = None, *, output: int = 0, ax: Axes | None = None) -> Axes:
    """The fitted curve over the range of `x`, its weighted bumps, and the rows if `y` is given.

    The bumps stand on the model's constant term, and add up to the curve. Large ones that cancel
    each other are divided by a power of ten, which the legend gives.

    Args:
        model: An `RBFNetwork` or `RBFModel` of one feature.
        x: `(N,)` or `(N, 1)`.
        y: `(N,)` or `(N, T)`.
        output: Which of the T outputs to draw.
    """
    predictor = _regressor(model, output)
    x = inputs.array(inputs.rows("x", x, 1))[:, 0]
    if y is not None:
        y = inputs.array(inputs.rows("y", y, predictor.n_outputs))[:, output]
        inputs.same_length("y", len(y), "x", len(x))
    grid = np.linspace(*inputs.padded_range(x, 0.02), CURVE_POINTS)
    fitted = predictor.outputs(grid[:, None])[:, output]
    bumps, constant = predictor.terms(grid[:, None], output)
    ax = canvas.axes(ax, 6.4)
    if y is not None:
        points = np.column_stack([x, y])
        shown = points[canvas.shown_rows(len(x), canvas.extremes(points))]
        canvas.scatter(ax, shown, "tab:blue", alpha=0.7, zorder=2.5, label="data")
        canvas.note_sample(ax, len(shown), len(x))
    ax.plot(grid, fitted, color=canvas.INK, linewidth=2, zorder=3, label="fit")
    _draw_bumps(ax, grid, bumps, constant, fitted if y is None else np.concatenate([fitted, y]))
    ax.set(xlim=grid[[0, -1]], xlabel="x", ylabel="y", title="Fitted curve")
    ax.legend(loc="best", fontsize=9, edgecolor="none")
    return ax


def _regressor(model: Any, output: int) -> inputs.Predictor:
    predictor = inputs.Predictor(model, 1)
    if predictor.classes is not None:
        raise checks.make_argument_error(
            "model", "a regression", "a classifier", "Use confusion_matrix"
        )
    if checks.check_integer("output", output, 0) >= predictor.n_outputs:
        raise checks.make_argument_error("output", f"an index below {predictor.n_outputs}", output)
    return predictor


def _draw_bumps(
    ax: Axes, grid: np.ndarray, bumps: np.ndarray, constant: float, values: np.ndarray
) -> None:
    heights = np.abs(bumps).max(0)
    room = TALLEST * (np.ptp(values) or np.abs(values).max() or 1.0)
    power = math.ceil(math.log10(heights.max() / room)) if heights.max() > room else 0
    tallest = np.sort(np.argsort(-heights)[:MAX_BUMPS])
    label = "weighted bumps" if len(tallest) == len(heights) else f"{len(tallest)} tallest bumps"
    label += f" ÷ {10**power:,}" if power else ""
    if abs(constant - values.mean()) > room:
        constant, label = values.mean(), f"{label}, shifted"
    lines: Any = [np.column_stack([grid, constant + bumps[:, i] / 10**power]) for i in tallest]
    alpha = float(np.clip(4 / math.sqrt(len(lines)), 0.3, 0.9))
    ax.axhline(constant, color="#bbbbbb", linewidth=0.8, zorder=1)
    ax.add_collection(LineCollection(lines, colors=BUMP_COLOR, lw=1.1, alpha=alpha, label=label))
    ax.autoscale_view()
