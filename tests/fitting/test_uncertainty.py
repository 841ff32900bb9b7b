"""What a model keeps of its training rows, and the gradients of its uncertainty."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1

from rbf_torch.sklearn import RBFClassifier, RBFRegressor


@pytest.mark.parametrize(
    "options",
    [
        {"n_centers": 10, "solver": "lstsq"},
        {"n_centers": 10, "centers": "random"},
        {"solver": "gradient", "steps": 10},
    ],
)
@pytest.mark.parametrize("estimator_class", [RBFRegressor, RBFClassifier])
def test_novelty_references_are_not_training_rows(estimator_class, options):
    x = np.random.default_rng(0).normal(size=(2300, 4))
    x[:3] *= 4
    rows = np.r_[x[:300], x[:20]]
    model = estimator_class(random_state=0, **options).fit(rows, rows[:, 0] > 0).model_
    assert len(model.uncertainty.references) <= 300 / 4
    assert model.novelty(torch.tensor(rows)).min() > 1e-3
    assert 0.88 < (model.novelty(torch.tensor(x[300:])) < 1).double().mean() < 0.99


def test_intervals_of_a_small_model_cover():
    x, y = make_friedman1(3500, noise=0.5, random_state=0)
    model = RBFRegressor(20, random_state=0).fit(x[:500], y[:500])
    mean, std = model.predict(x[500:], return_std=True)
    assert 0.87 < np.mean(abs(mean - y[500:]) < 1.645 * std) < 0.94


@pytest.mark.parametrize("method", ["std", "novelty"])
def test_uncertainty_is_differentiable(method):
    x = torch.rand(100, 2, dtype=torch.float64)
    # Finite differences cannot follow the huge weights of a noise-free fit.
    y = x.sum(1).sin() + 0.01 * torch.randn(100)
    function = getattr(RBFRegressor(random_state=0).fit(x, y).model_, method)
    queries = torch.cat([torch.rand(5, 2), 3 * torch.randn(5, 2)]).double().requires_grad_()
    assert torch.equal(function(queries), function(queries.detach()))
    assert torch.autograd.gradcheck(function, queries)
    assert torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0].isfinite().all()


def test_std_follows_noise_that_varies_with_a_column_that_the_mean_ignores():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (4500, 2))
    y = np.sin(5 * x[:, 0]) + (0.05 + x[:, 1] ** 2) * rng.normal(size=4500)
    mean, std = RBFRegressor(random_state=0).fit(x[:590], y[:590]).predict(x[590:], return_std=True)
    thirds = (3 * x[590:, 1]).astype(int)
    coverages = np.bincount(thirds, abs(mean - y[590:]) < 1.645 * std) / np.bincount(thirds)
    assert (coverages > 0.8).all() and (coverages < 0.98).all()


def test_intervals_are_calibrated_in_each_tail_of_a_skewed_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 2))
    y = x + rng.exponential(size=(5000, 2)) * [1, -1]
    model = RBFRegressor(random_state=0).fit(x[:590], y[:590])
    for level in (0.5, 0.9):
        lower, upper = model.predict_interval(x[590:], level)
        misses = [(y[590:] < lower).mean(0), (y[590:] > upper).mean(0)]
        np.testing.assert_allclose(misses, (1 - level) / 2, rtol=0.3, atol=0.02)
    mean = model.predict(x[590:])
    assert (np.median((upper - mean) / (mean - lower), 0) ** [1, -1] > 1.5).all()
    widths = [np.subtract(*model.predict_interval(x[:3], p)[::-1]) for p in (0.9, 0.999, 1 - 1e-9)]
    assert (np.diff(widths, axis=0) > 0).all()
    for level in (0, 1, 90, "high"):
        with pytest.raises((TypeError, ValueError), match="confidence_level"):
            model.predict_interval(x[:3], level)


@pytest.mark.parametrize(("row_count", "feature_count"), [(12, 2), (50, 200)])
def test_intervals_cover_with_few_rows(row_count, feature_count):
    coverages = []
    for rng in map(np.random.default_rng, range(6)):
        x = rng.normal(size=(500, feature_count))
        y = 2 * x[:, 1] + rng.normal(size=500)
        lower, upper = (
            RBFRegressor(random_state=0)
            .fit(x[:row_count], y[:row_count])
            .predict_interval(x[row_count:])
        )
        coverages.append(np.mean((lower < y[row_count:]) & (y[row_count:] < upper)))
    assert np.mean(coverages) > 0.82


def measure_coverage(model, x, y):
    lower, upper = model.predict_interval(x)
    return ((lower <= y) & (y <= upper)).mean()


@pytest.mark.parametrize("slope", [0, 2])
def test_intervals_cover_where_few_rows_are_distinct(slope):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (3000, 1)).astype(float)
    y = slope * x[:, 0] + rng.normal(size=len(x))
    model = RBFRegressor(random_state=0).fit(x[:300], y[:300])
    assert measure_coverage(model, x[300:], y[300:]) == pytest.approx(0.9, abs=0.05)


def test_intervals_cover_the_rounding_error_of_float32():
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 1)).astype(np.float32)
    y = np.sin(3 * x[:, 0])
    model = RBFRegressor(random_state=0).fit(x[:300], y[:300])
    assert measure_coverage(model, x[300:], y[300:]) > 0.8


def test_rare_large_targets_stay_in_the_mean():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    y = 0.5 * rng.normal(size=300) + (rng.random(300) < 0.05) * rng.exponential(100, 300)
    mean = RBFRegressor(random_state=0).fit(x[:300], y).predict(x[300:]).mean()
    assert mean == pytest.approx(y.mean(), rel=0.3)
