"""Every solver, for each task and through each interface, is about as accurate as it should be.

The columns have mixed units and half of them are irrelevant, so scaling and metric learning count.
With few centres the closed form is far from the noise level, so a gradient stage that does nothing
fails too. Each limit is about 1.3 times the worst value over three seeds.
"""

import os
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

from rbf_torch.lightning import RBFModule
from rbf_torch.sklearn import RBFClassifier, RBFRegressor
from tests.lightning.helpers import loader, trainer

TRAINING_ROW_COUNT, TEST_ROW_COUNT = 700, 2000
COLUMN_SCALES = np.array([100, 0.01, 1, 1000, 1, 10])
CLASS_BOUNDARIES = {"binary": [0.0], "multiclass": [-0.5, 0.5]}
NOISE = 0.05
CONFIGURATIONS = {
    "lstsq": {"solver": "lstsq"},
    "lstsq_few_centers": {"solver": "lstsq", "n_centers": 60},
    "gradient": {"solver": "gradient", "n_centers": 24, "steps": 300},
    "varpro": {"solver": "varpro", "n_centers": 24, "steps": 300},
    # "auto" has to keep the refined model in the first of these, and reject it in the second.
    "auto_refined": {"n_centers": 24, "steps": 300},
    "auto_closed_form": {"steps": 2},
}
# Regression: the RMSE over the target's standard deviation, and how far the 90% interval's coverage
# is from 90%. Classification: the error rate and the log loss.
LIMITS = {
    ("regression", "lstsq"): (0.08, 0.05),
    ("regression", "gradient"): (0.14, 0.08),
    ("regression", "varpro"): (0.21, 0.08),
    ("regression", "auto_refined"): (0.14, 0.08),
    ("regression", "auto_closed_form"): (0.08, 0.05),
    ("binary", "lstsq"): (0.07, 0.17),
    ("binary", "lstsq_few_centers"): (0.14, 0.31),
    ("binary", "gradient"): (0.075, 0.17),
    ("binary", "varpro"): (0.09, 0.21),
    ("binary", "auto_refined"): (0.075, 0.17),
    ("multiclass", "lstsq"): (0.14, 0.32),
    ("multiclass", "lstsq_few_centers"): (0.33, 0.75),
    ("multiclass", "gradient"): (0.14, 0.33),
    ("multiclass", "varpro"): (0.21, 0.49),
    ("multiclass", "auto_refined"): (0.14, 0.33),
    ("multiclass", "auto_closed_form"): (0.14, 0.32),
}


def make_dataset(task, seed):
    rng = np.random.default_rng(seed)
    z = rng.uniform(-2, 2, (TRAINING_ROW_COUNT + TEST_ROW_COUNT, len(COLUMN_SCALES)))
    y = np.sin(2 * z[:, 0]) + 0.4 * z[:, 1] * z[:, 2] + NOISE * rng.normal(size=len(z))
    x = ((z + 5) * COLUMN_SCALES).astype("float32")
    if task == "regression":
        return x, (1000 + 10 * y).astype("float32")
    return x, np.digitize(y, CLASS_BOUNDARIES[task])


def predict_with_estimator(task, options, x, y, queries, seed):
    """The predictions, and their standard deviations or the class probabilities."""
    if task == "regression":
        regressor = RBFRegressor(random_state=seed, **options).fit(x, y)
        return regressor.predict(queries, return_std=True)
    classifier = RBFClassifier(random_state=seed, **options).fit(x, y)
    return classifier.predict(queries), classifier.predict_proba(queries)


def predict_with_lightning(task, options, x, y, queries, seed):
    module = RBFModule(seed=seed, **options)
    batches = loader(torch.from_numpy(x), torch.from_numpy(y), batch_size=350)
    with mock.patch.dict(os.environ):
        trainer().fit(module, batches)
    with torch.no_grad():
        columns = module.columns(torch.from_numpy(queries))
    if task == "regression":
        return columns["prediction"].numpy(), columns["std"].numpy()
    probabilities = [columns[f"probability_{label}"] for label in module.model.classes]
    return np.asarray(columns["prediction"]), torch.stack(probabilities, 1).numpy()


def compute_errors(task, configuration, predict, seed=0):
    x, y = make_dataset(task, seed)
    (x, queries), (y, expected) = (np.split(a, [TRAINING_ROW_COUNT]) for a in (x, y))
    predicted, uncertainty = predict(task, CONFIGURATIONS[configuration], x, y, queries, seed)
    if task != "regression":
        return np.mean(predicted != expected), log_loss(expected, uncertainty)
    residuals = predicted - expected
    coverage = np.mean(np.abs(residuals) < 1.645 * uncertainty)
    return np.sqrt(np.mean(residuals**2)) / expected.std(), abs(coverage - 0.9)


@pytest.mark.parametrize("predict", [predict_with_estimator, predict_with_lightning])
@pytest.mark.parametrize(("task", "configuration"), LIMITS)
def test_errors_are_below_their_limits(task, configuration, predict):
    errors = compute_errors(task, configuration, predict)
    np.testing.assert_array_less(errors, LIMITS[task, configuration])
