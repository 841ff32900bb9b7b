"""Whole fits with default settings, beside searches that tune a peer."""

import numpy as np
import torch
from accuracy import svm_search
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR

from jobs import Case, curved_rows, noisy_targets, rmse, shape
from jobs.adapters import SEED, by_command, by_trainer
from rbf_torch.lightning import RBFModule
from rbf_torch.sklearn import GRNN, RBFClassifier, RBFRegressor

ROWS, FEATURES = (100, 1000, 10_000), 7


def regression(size, dtype):
    x, x_test = curved_rows(ROWS[size], FEATURES, dtype), curved_rows(4000, FEATURES, dtype, 1)
    return x, noisy_targets(x), x_test, noisy_targets(x_test)


def contenders(x, y, estimator, blank_svm):
    """Each returns a function that predicts."""
    trained = by_trainer(lambda: RBFModule(seed=SEED), x, y)
    flags = "--data.target", f"c{FEATURES}", "--data.holdout", 0, "--model.seed", SEED
    command = by_command(torch.column_stack([x, y]), *flags)
    ours = {
        "scikit-learn": lambda: estimator(random_state=0).fit(x.numpy(), y.numpy()).predict,
        "Lightning": lambda: trained().predict,
        "command": lambda: command().predict,
    }
    search = svm_search(blank_svm, FEATURES).set_params(refit=True, n_jobs=-1)
    search.fit(x[:100].numpy(), y[:100].numpy())  # starts its worker processes
    return ours, {"SVM search": lambda: search.fit(x.numpy(), y.numpy()).predict}


def regress(size, dtype):
    x, y, x_test, y_test = regression(size, dtype)
    fits = contenders(x, y, RBFRegressor, SVR())
    return Case(shape(*x.shape), *fits, lambda predict: rmse(predict(x_test), y_test))


def classify(size, dtype):
    x, y, x_test, y_test = regression(size, dtype)
    y, y_test = (torch.bucketize(part, torch.tensor([0.3, 0.8, 1.3])) for part in (y, y_test))
    fits = contenders(x, y, RBFClassifier, SVC())

    def error(predict):
        return np.mean(np.asarray(predict(x_test)).astype(int) != y_test.numpy())

    return Case(shape(*x.shape), *fits, error)


def grnn(size, dtype):
    x, y, x_test, y_test = (part.numpy() for part in regression(size, dtype))

    def by_kernel():
        weight = rbf_kernel(x_test, x, gamma=2.0)
        return weight @ y / weight.sum(1)

    ours = {"scikit-learn": lambda: GRNN(0.5, scale=False).fit(x, y).predict(x_test)}
    name = shape(*x_test.shape, len(x))
    return Case(name, ours, {"rbf_kernel": by_kernel}, lambda out: rmse(out, y_test))


JOBS = {job.__name__: job for job in (regress, classify, grnn)}
