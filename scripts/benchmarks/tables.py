"""Tables: a million rows through the command and the encoder, and accuracy on mixed types."""

import contextlib
import io
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn import ensemble, model_selection, preprocessing

from rbf_torch.cli import commands, main  # noqa: F401  (so that no import is timed)
from rbf_torch.lightning import TableDataModule
from rbf_torch.sklearn import RBFClassifier, RBFRegressor
from rbf_torch.tables import Schema, write_table
from rbf_torch.tables.readers.typed import convert_frame

N_ROWS = 1_000_000
N_NUMBERS = 10
# File, target, and the columns that would reveal it.
MIXED_TABLES = [
    ("penguins", "body_mass_g", []),
    ("Bikeshare", "bikers", ["casual", "registered"]),
    ("Wage", "wage", ["logwage"]),
    ("Carseats", "Sales", []),
    ("Hitters", "Salary", []),
    ("OJ", "Purchase", []),
]


def write_rows(path):
    """Ten columns of numbers, one of text and a target. Returns the megabytes once encoded."""
    rng = np.random.default_rng(0)
    x, city = rng.normal(size=(N_NUMBERS, N_ROWS)).round(6), rng.integers(3, size=N_ROWS)
    y = np.sin(x[0]) + x[1] * x[2] + city + rng.normal(scale=0.1, size=N_ROWS)
    columns = {f"x{at}": column for at, column in enumerate(x)}
    names = pa.array(["Oslo", "Rome", "Lima"]).take(city)
    write_table(path, columns | {"city": names, "y": y.round(6)})
    return 8 * N_ROWS * (N_NUMBERS + 3 + 1) / 1e6


def measure(reading, args):
    """`reading` is the data module's method that takes the file to tensors."""
    original, spent = getattr(TableDataModule, reading), []

    def timed(self):
        start = time.process_time()
        rows = original(self)
        spent.append(time.process_time() - start)
        return rows

    setattr(TableDataModule, reading, timed)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        peak = harness.peak_megabytes(lambda: main(args))
    total = time.process_time() - start
    share = f"{harness.duration(max(spent))} ({max(spent) / total:.0%})"
    harness.row(args[0], harness.duration(total), share, f"{peak:,.0f} MB")


def in_new_process(function, *args):
    """So that no command reuses memory that an earlier one left behind."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(function, *args).result()


def million(options):
    with tempfile.TemporaryDirectory() as folder:
        table, model, out = (Path(folder, name) for name in ("rows.csv", "model.ckpt", "out.csv"))
        encoded = write_rows(table)
        print(f"{table.stat().st_size / 1e6:.0f} MB of text, {encoded:.0f} MB as float64.\n")
        harness.header("command", "CPU time", "reading and encoding", "peak memory added")
        sys.stdout.flush()
        fit = ("fit", "--data.path", table, "--data.target", "y", "--output", model)
        in_new_process(measure, "split", fit)
        predict = ("predict", "--data.path", table, "--ckpt_path", model, "--output", out)
        in_new_process(measure, "prediction_rows", predict)
        print("", *model.with_suffix(".summary.txt").read_text().splitlines()[-2:], sep="\n")


def make_mixed_frame(row_count):
    """Four columns of numbers, three small categories, a large one, booleans and dates."""
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.normal(size=row_count) for index in range(4)}
    columns["x0"][::20] = np.nan
    for count in (3, 8, 20, 2000):
        labels = np.array([f"label {index}" for index in range(count)], object)
        columns[f"text{count}"] = rng.choice(labels, row_count)
    columns["flag"] = rng.random(row_count) < 0.5
    columns["time"] = (1.6e9 + rng.integers(10**8, size=row_count)).astype("datetime64[s]")
    return pd.DataFrame(columns), rng.normal(size=row_count)


def encode_frame(frame, y):
    table = convert_frame(frame, "X")
    return Schema.learn(table, task="regression", y=y).features(table, y)


def measure_encoding(options):
    skrub = harness.peer("skrub")
    harness.header("rows", "ours", "skrub", "lead", "peak memory added", "of which the result")
    for row_count in (N_ROWS // 10, N_ROWS):
        frame, y = make_mixed_frame(row_count)
        contenders = {"ours": partial(encode_frame, frame, y)}
        if skrub:
            peer = skrub.TableVectorizer(high_cardinality=preprocessing.TargetEncoder())
            contenders["skrub"] = partial(peer.fit_transform, frame, y)
        peak = harness.peak_megabytes(contenders["ours"])
        times, results = harness.race(contenders)
        lead = f"{harness.lead(times):.1f}×" if skrub else ""
        sizes = f"{peak:,.0f} MB", f"{results['ours'].nbytes / 1e6:,.0f} MB"
        harness.row(f"{row_count:,}", *map(harness.duration, times.values()), lead, *sizes)


def compare_with_boosting(options):
    harness.header("table", "rows", "ours", "HistGradientBoosting", "ratio")
    ratios = []
    for name, target, ignored in harness.selected(options, MIXED_TABLES):
        frame = pd.read_csv(Path(options.data, f"{name}.csv")).dropna(subset=target)
        frame = frame.drop(columns=ignored).loc[:, lambda f: ~f.columns.str.startswith("Unnamed")]
        y = frame.pop(target).to_numpy()
        is_regression = y.dtype.kind in "if"
        ours, peer = RBFClassifier, ensemble.HistGradientBoostingClassifier
        if is_regression:
            ours, peer = RBFRegressor, ensemble.HistGradientBoostingRegressor
        typed = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
        folds, errors = model_selection.KFold(4, shuffle=True, random_state=0), []
        for estimator_class, x in ((ours, frame), (peer, typed)):
            out = model_selection.cross_val_predict(estimator_class(random_state=0), x, y, cv=folds)
            errors.append(np.mean((out - y) ** 2) ** 0.5 if is_regression else np.mean(out != y))
        ratios.append(errors[0] / errors[1])
        harness.row(name, len(y), *(f"{error:.4g}" for error in errors), f"{ratios[-1]:.2f}")
    print(f"Geometric mean: {harness.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    harness.run(__doc__, million=million, encoding=measure_encoding, mixed=compare_with_boosting)
