"""Rare columns, far rows, outliers, rows of low weight and many classes."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from rbf_torch.fitting import kernel_objective, pipeline, sample, tasks
from rbf_torch.fitting import model as model_module
from rbf_torch.sklearn import GRNN, PNN, RBFClassifier, RBFRegressor


def test_a_column_that_varies_only_beyond_the_scalers_rows_still_counts(monkeypatch):
    monkeypatch.setattr(kernel_objective, "VALIDATION_ROWS", 20)
    x = np.c_[np.linspace(0, 1, 300), np.arange(300) % 100 == 50]
    y = x[:, 0] + 10 * x[:, 1]
    model = RBFRegressor(random_state=0).fit(x, y)
    np.testing.assert_allclose(model.predict([[0.5, 0], [0.5, 1]]), [0.5, 10.5], atol=0.5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("far", [1e10, 1e30, 1e300])
def test_far_rows_get_the_target_of_the_nearest_row(dtype, far):
    x, y = np.c_[np.arange(60), np.zeros(60)].astype(dtype), np.arange(60) // 20
    queries = [[-far, 0], [far, 0], [30, far]]
    np.testing.assert_allclose(
        PNN(0.1).fit(x, y).predict_proba(queries), np.eye(3)[[0, 2, 1]], atol=1e-5
    )
    np.testing.assert_allclose(GRNN(0.1).fit(x, y).predict(queries), [0, 2, 1], atol=1e-5)


@pytest.mark.parametrize("options", [{"solver": "lstsq"}, {"steps": 200}], ids=str)
def test_far_rows_get_finite_answers_from_the_pipeline(options):
    x = np.c_[np.random.default_rng(0).normal(size=(700, 2)), np.zeros(700)]
    queries = [[1e30, -1e30, 0], [1e300, 1e300, 1e300], [0, 0, -1e300]]
    regressor = RBFRegressor(8, random_state=0, **options).fit(x, abs(x[:, 0]))
    classifier = RBFClassifier(8, random_state=0, **options).fit(x, x[:, 0] > 0)
    mean, std = regressor.predict(queries, return_std=True)
    assert np.isfinite(mean).all() and (std > 1).all()
    assert np.isfinite(classifier.predict_proba(queries)).all()
    assert (regressor.novelty(queries) > 1).all()


def test_rows_of_negligible_weight_do_not_affect_the_fit():
    generator = np.random.default_rng(0)
    x, is_real = generator.normal(size=(1000, 2)), np.arange(1000) < 100
    y = np.where(is_real, np.sin(x[:, 0]), 50) + generator.normal(0, 0.2, 1000)
    light, absent = (
        RBFRegressor(random_state=0, dtype="float64").fit(x, y, np.where(is_real, 1, weight))
        for weight in (1e-12, 0)
    )
    np.testing.assert_allclose(light.predict(x), absent.predict(x), atol=1e-4)


@pytest.mark.parametrize("kind", [RBFClassifier, PNN])
def test_too_many_classes_are_refused(kind):
    labels = np.arange(3 * 5001) // 3
    with pytest.raises(ValueError, match=r"at most 5,000 classes.*5,001"):
        kind().fit(labels[:, None], labels)


def test_tables_of_rows_by_classes_stay_within_their_budget(monkeypatch):
    sizes, encode = [], tasks.Classification.encode_targets
    monkeypatch.setattr(
        tasks.Classification,
        "encode_targets",
        lambda task, y: sizes.append(len(y)) or encode(task, y),
    )
    monkeypatch.setattr(sample, "MAX_CELLS", 10 * 200)
    for module in (pipeline, model_module):
        monkeypatch.setattr(module, "CHUNK_CELLS", 20 * 200)
    x, y = make_blobs(1000, 8, centers=20, random_state=0)
    assert RBFClassifier(60, solver="lstsq", random_state=0).fit(x, y).score(x, y) > 0.99
    assert max(sizes) == 200 and sum(sizes) > 1000


@pytest.mark.parametrize("typo", [80.0, -1e9, None])
def test_outlying_targets_do_not_spoil_a_regression(typo):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1400, 2))
    expected = np.sin(2 * x[:, 0]) + x[:, 1] / 2
    y = expected + 0.1 * (rng.normal(size=1400) if typo else rng.standard_cauchy(1400))
    y[5] = typo or 500
    model = RBFRegressor(random_state=0).fit(x[:400], y[:400])
    assert model.model_.choices["outliers"] >= 1
    assert np.sqrt(np.mean((model.predict(x[400:]) - expected[400:]) ** 2)) < (
        0.05 if typo else 0.2
    )


def test_rare_large_targets_stay_in_the_mean():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(500, 2)), (rng.random(500) < 0.05) * rng.uniform(50, 150, 500)
    assert RBFRegressor(random_state=0).fit(x, y).predict(x).mean() == pytest.approx(y.mean(), 0.1)


@pytest.mark.parametrize("estimator_class", [GRNN, PNN, RBFRegressor])
def test_one_outlying_cell_does_not_spoil_a_fit(estimator_class):
    x = np.random.default_rng(0).uniform(-2, 2, (900, 2))
    y = x[:, 0] * x[:, 1] > 0 if estimator_class is PNN else x[:, 0] * x[:, 1]
    x[3, 1] = -1e5
    np.random.seed(0)
    assert estimator_class().fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.92


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_constant_column_has_no_effect_that_depends_on_its_units(value):
    x = np.c_[np.random.default_rng(0).normal(size=(60, 2)), np.full(60, value)]
    queries, results = x[:5] + np.array([0, 0, 0.5]), []
    x[::2, 2] *= 1 + 1e-15
    for units in ([1, 1, 1], [1, 1, 1e5]):
        model = RBFRegressor(random_state=0).fit(x * units, x[:, 0] * x[:, 1] + np.sin(9 * x[:, 0]))
        results.append([*model.predict(queries * units, True), model.novelty(queries * units)])
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_outlying_target_beyond_the_sample_is_left_out(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 60)
    x = np.random.default_rng(0).uniform(-2, 2, (3000, 1))
    y = np.sin(x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, 3000)
    model = RBFRegressor(solver="lstsq", random_state=0).fit(x, np.r_[1e7, y[1:]])
    assert model.model_.choices["outliers"] == 0 and model.score(x, y) > 0.95
