"""What `fit` and `test` say, and the pictures that `fit` saves."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from rbf_torch.cli.ownership import FitOutputs
from rbf_torch.cluster.som import SOM
from rbf_torch.fitting.importances import compute_importances, list_input_columns
from rbf_torch.fitting.model import RBFModel
from rbf_torch.lightning import TableDataModule
from rbf_torch.lightning.data import Rows
from rbf_torch.tables import Schema

# Distances hardly notice a column that varies this many times less than another.
UNEVEN_SPREAD = 10
# A figure of more component planes is slow to draw and hard to read.
MAX_PLANES = 16


def describe_table(tables: TableDataModule, needs_target: bool) -> list[str]:
    training, held = (len(rows[0]) for rows in tables.split())
    source = tables.hparams["dataset"] or tables.hparams["path"]
    held_out = f", and held out {held:,} of them" if held else ""
    if dependence := (state := tables.state_dict()).get("dependence"):
        how = "the latest" if state["validation"] == "time" else "in whole groups"
        held_out += f", {how}" + f", since the rows show {dependence}" * (dependence != "given")
    schema = tables.schema
    if schema.target is not None and not needs_target:
        left_out = schema.left_out | {schema.target: "a target is no feature to cluster by"}
        schema = replace(schema, output=None, left_out=left_out)
    return [f"Read {training + held:,} rows from {source}{held_out}.", schema.describe()]


def uneven_units(tables: TableDataModule) -> list[str]:
    """A hint, if some columns would decide a clusterer's distances alone."""
    spread = tables.split().training[0].std(0, correction=0)
    if spread.max() <= UNEVEN_SPREAD * spread[spread > 0].nanmedian().nan_to_num(np.inf):
        return []
    name = tables.schema.feature_names[int(spread.argmax())]
    return [
        f"{name!r} varies far more than most columns. To weigh all alike: --data.standardize true"
    ]


def describe_model(model: Any) -> str:
    if isinstance(model, RBFModel):
        shown = {k: f"{v:.3g}" if isinstance(v, float) else v for k, v in model.choices.items()}
        return "Chose " + ", ".join(f"{name} {value}" for name, value in shown.items()) + "."
    if isinstance(model, SOM):
        size = f"{model.grid.rows} x {model.grid.cols}"
        return f"Fitted a {model.topology} map of {size} units in {model.n_iter} epochs."
    return (
        f"Fitted {model.n_clusters} clusters in {model.n_iter} passes; inertia {model.inertia:.6g}."
    )


def rank_columns(model: Any, rows: Rows) -> dict[str, float]:
    """Return the largest importances by column, in descending order; none for a clusterer."""
    if not isinstance(model, RBFModel) or model.schema is None:
        return {}
    values, names = compute_importances(model, rows[0]).tolist(), list_input_columns(model.schema)
    return {name: value for value, name in sorted(zip(values, names), reverse=True)[:MAX_PLANES]}


def describe_importances(importances: dict[str, float]) -> str:
    largest = [f"{name!r} {value:.0%}" for name, value in importances.items() if value >= 0.005]
    return f"Most important columns: {', '.join(largest[:5])}."


def describe_scores(logged: Any, kind: str, n_rows: int) -> str:
    """Such as `Held-out accuracy: 98.61%, log loss: 0.0512 (360 rows)`."""
    scores = {name.removeprefix("test_"): value for name, value in logged.items()}
    if "accuracy" in scores:
        text = f"accuracy: {scores['accuracy']:.2%}, log loss: {scores['loss']:.4g}"
    elif "r2" in scores:
        text = f"RMSE: {scores['rmse']:.5g}, MAE: {scores['mae']:.5g}, R2: {scores['r2']:.4f}"
    else:
        text = ", ".join(f"{name.replace('_', ' ')}: {v:.4g}" for name, v in scores.items())
    return f"{kind} {text} ({n_rows:,} rows)"


def save_pictures(
    model: Any, schema: Schema, rows: Rows, importances: dict[str, float], outputs: FitOutputs
) -> str:
    """Draws what suits the model, on `rows`. Returns a line on what came of it."""
    if importlib.util.find_spec("matplotlib") is None:
        return "No pictures, since matplotlib is not installed: pip install matplotlib"
    from rbf_torch import plots

    saved = []
    draw = _of_predictor if isinstance(model, RBFModel) else _of_clusterer
    try:
        with torch.no_grad():
            pictures = draw(plots, model, schema, rows)
            if len(importances) > 1:
                bars = plots.feature_importances(list(importances.values()), list(importances))
                pictures = chain([("importances", bars)], pictures)
            for name, axes in pictures:
                with outputs.write_companion(f"{name}.png") as temporary:
                    plots.save(axes, temporary)
                saved.append(str(outputs.choose_companion_path(f"{name}.png")))
    except (OSError, ValueError) as error:  # The fit is worth more than its picture.
        saved.append(f"one could not be drawn ({error})")
    return f"Pictures: {', '.join(saved)}"


def _of_predictor(plots: Any, model: Any, schema: Schema, rows: Rows) -> Iterator[tuple[str, Any]]:
    x, y = rows
    if not schema.classes:
        yield "predicted", plots.predicted_vs_actual(y, model.predict(x)[:, 0])
        if x.shape[1] == 1:
            yield "curve", _named(plots.curve(model, x, y), schema.feature_names[0], schema.target)
        return
    names = np.array(schema.classes, dtype=object)
    actual, predicted = names[y.numpy()].tolist(), names[model.predict(x).numpy()].tolist()
    yield "confusion", plots.confusion_matrix(actual, predicted, schema.classes)
    if x.shape[1] == 2:
        axes = plots.decision_regions(model, x, actual, schema.classes)
        yield "regions", _named(axes, *schema.feature_names)


def _of_clusterer(plots: Any, model: Any, schema: Schema, rows: Rows) -> Iterator[tuple[str, Any]]:
    x = rows[0]
    if not isinstance(model, SOM):
        yield "clusters", plots.clusters(model, x)
        return
    yield "u_matrix", plots.u_matrix(model, segments=True)
    yield "hits", plots.hits(model, x)
    if schema.classes:
        yield "labels", plots.labels(model, x, [schema.classes[at] for at in rows[1].tolist()])
    widest = model.centers.var(0, correction=0).argsort(descending=True)[:MAX_PLANES]
    features = sorted(widest.tolist())
    yield "planes", plots.component_planes(model, schema.feature_names, features=features)


def _named(axes: Any, x_name: Any, y_name: Any) -> Any:
    axes.set_xlabel(x_name, parse_math=False)
    axes.set_ylabel(y_name, parse_math=False)
    return axes
