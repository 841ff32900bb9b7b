"""A result does not depend on the order of outputs or labels, the units of a column, the scale of
the weights or rows of weight zero, and inputs are never modified."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sklearn.base import clone, is_classifier

from rbf_torch import LeastSquares, RBFInterpolator, functional
from rbf_torch import sklearn as estimators
from rbf_torch.batches import Source
from rbf_torch.randomness import make_generator
from rbf_torch.sampling import sample_rows
from tests.reference import assert_close

ROW_COUNT, FEATURE_COUNT = 70, 3
TOLERANCE = 1e-6

# Shrinking a seed finds no simpler case.
few_examples = settings(max_examples=3, phases=[Phase.generate])
seeds = st.integers(1, 2**16)
scales = st.sampled_from([1e-45, 0.37, 3e5, 1e42])


def make_problem(seed, output_count=2, row_count=ROW_COUNT):
    """Rows, targets and weights, and queries."""
    rng = np.random.default_rng(seed)
    x, queries = (rng.normal(size=(count, FEATURE_COUNT)) for count in (row_count, 20))
    y = np.sin(x @ rng.normal(size=(FEATURE_COUNT, output_count)))
    y += rng.uniform(0, 1, output_count) ** 2 * rng.normal(size=y.shape)
    return x, y, rng.uniform(0.2, 3, row_count), queries


def make_units(seed):
    return 10 ** np.random.default_rng(seed).uniform(-6, 6, FEATURE_COUNT)


def pad_with_zero_weight_rows(seed, x, y, weight):
    rng = np.random.default_rng(seed)
    indices = np.r_[0, rng.integers(len(x), size=30)]
    outliers = 1e6 * rng.normal(size=(len(indices), x.shape[1]))
    return (
        np.insert(x, indices, outliers, 0),
        np.insert(y, indices, y[indices - 1], 0),
        np.insert(weight, indices, 0),
    )


def call_without_modifying(function, *arguments):
    copies = [None if argument is None else argument.copy() for argument in arguments]
    result = function(*arguments)
    for argument, copy in zip(arguments, copies):
        np.testing.assert_array_equal(argument, copy)
    return result


def predict_least_squares(method, ridge, x, y, weight, queries):
    solution = call_without_modifying(LeastSquares(method=method).update, x, y, weight).solve(ridge)
    return torch.tensor(queries) @ solution.weight + solution.bias


@pytest.mark.parametrize("method", ["lstsq", "gram"])
@pytest.mark.parametrize("ridge", [0.0, "auto"])
@few_examples
@given(seed=seeds, scale=scales)
def test_least_squares_is_invariant(method, ridge, seed, scale):
    x, y, weight, queries = make_problem(seed, 40)
    order, units = np.random.default_rng(seed).permutation(40), make_units(seed)

    def predict(*arguments):
        return predict_least_squares(method, ridge, *arguments)

    expected = predict(x, y, weight, queries)
    assert_close(predict(x, y[:, order], weight, queries), expected[:, order], TOLERANCE)
    assert_close(predict(x, y, scale * weight, queries), expected, TOLERANCE)
    padded = pad_with_zero_weight_rows(seed, x, y, weight)
    assert_close(predict(*padded, queries), expected, TOLERANCE)
    output_units = np.geomspace(1e-6, 1e6, 40)
    rescaled = predict(x, y * output_units, weight, queries) / torch.tensor(output_units)
    assert_close(rescaled, expected, TOLERANCE)
    if ridge == 0:  # A ridge penalises the weights in the columns' own units.
        assert_close(predict(x * units, y, weight, queries * units), expected, TOLERANCE)


@given(seed=seeds)
def test_functional_is_invariant(seed):
    (x, y, _, queries), units = make_problem(seed, 3), make_units(seed)
    expected = call_without_modifying(functional.lstsq, x, y)
    assert_close(functional.lstsq(x, y[:, ::-1]), expected.flip(1), TOLERANCE)
    assert_close(functional.lstsq(x * units, y) * torch.tensor(units)[:, None], expected, TOLERANCE)
    indices = call_without_modifying(functional.nearest, queries, x).indices
    assert torch.equal(functional.nearest(queries * units[0], x * units[0]).indices, indices)

    def compute_readout(*arrays):
        return functional.rbf_linear(*map(torch.from_numpy, arrays))

    sigma = np.ones((1, FEATURE_COUNT))
    expected = call_without_modifying(compute_readout, queries, x, sigma, y.T)
    actual = compute_readout(queries * units, x * units, sigma * units, y.T[::-1].copy())
    assert_close(actual, expected.flip(1), TOLERANCE)
    scaled = map(torch.from_numpy, (queries * units, x * units, sigma * units))
    assert_close(functional.rbf(*scaled) @ torch.tensor(y), expected, TOLERANCE)


@pytest.mark.parametrize("basis", ["thin_plate", "gaussian", "multiquadric"])
@few_examples
@given(seed=seeds)
def test_interpolator_is_invariant(basis, seed):
    x, y, _, queries = make_problem(seed, 3)
    # Its distance is Euclidean, so the coordinates share one unit. Each output has its own.
    units, order = make_units(seed), np.random.default_rng(seed).permutation(len(x))

    def predict(points, values, at):
        return RBFInterpolator(points, values, basis=basis)(torch.from_numpy(at))

    expected = call_without_modifying(predict, x, y, queries)
    assert_close(predict(x[order], y[order, ::-1], queries), expected.flip(1), TOLERANCE)
    rescaled = predict(x * units[0], y * units, queries * units[0]) / torch.tensor(units)
    assert_close(rescaled, expected, TOLERANCE)


REFINED = {"solver": "gradient", "steps": 5}
ESTIMATORS = {
    "regressor": estimators.RBFRegressor(random_state=0),
    "regressor_refined": estimators.RBFRegressor(8, random_state=0, **REFINED),
    "classifier": estimators.RBFClassifier(12, random_state=0),
    "classifier_refined": estimators.RBFClassifier(8, random_state=0, **REFINED),
    "classifier_balanced": estimators.RBFClassifier(class_weight="balanced", random_state=0),
    "grnn": estimators.GRNN(),
    "pnn": estimators.PNN(),
    "features": estimators.RBFFeatures(6, random_state=0),
    "kmeans": estimators.KMeans(3, random_state=0),
    "som": estimators.SOM((2, 3), random_state=0),
}
CLUSTERERS, UNWEIGHTED = ("kmeans", "som"), ("grnn", "pnn")
SUPERVISED = [name for name in ESTIMATORS if name not in ("features", *CLUSTERERS)]
WEIGHTED = [name for name in ESTIMATORS if name not in UNWEIGHTED]


def make_estimator_problem(name, seed, output_count=4):
    x, y, weight, queries = make_problem(seed, output_count)
    if is_classifier(ESTIMATORS[name]):
        y = y[:, 0].argsort().argsort() * output_count // len(y)
    return x, y, None if name in UNWEIGHTED else weight, queries


def fit_and_predict(name, x, y, weight, queries):
    """The outputs, `(N, T)`, stacked on their uncertainty. Predictors go through `RBFModel`."""
    estimator = clone(ESTIMATORS[name])
    call_without_modifying(estimator.fit, *((x, y) if weight is None else (x, y, weight)))
    if name not in SUPERVISED:
        return torch.tensor(call_without_modifying(estimator.transform, queries))
    model, rows = estimator.model_, torch.from_numpy(queries)
    outputs = call_without_modifying(model.predict, queries)
    outputs = [model.log_probabilities(rows).exp()] if model.classes else [outputs, model.std(rows)]
    return torch.cat([*outputs, model.novelty(rows)[:, None].expand_as(outputs[0])])


def test_every_estimator_is_covered():
    assert {type(e).__name__ for e in ESTIMATORS.values()} == set(estimators.__all__)


@pytest.mark.parametrize("name", SUPERVISED)
@pytest.mark.parametrize("output_count", [2, 35])
@settings(few_examples, max_examples=2)
@given(seed=seeds)
def test_estimator_is_invariant_to_the_order_of_outputs_and_labels(name, output_count, seed):
    x, y, weight, queries = make_estimator_problem(name, seed, output_count)
    order = np.roll(np.arange(output_count), 1)
    reordered = order.argsort()[y] if y.ndim == 1 else y[:, order]
    expected = fit_and_predict(name, x, y, weight, queries)[:, order]
    assert_close(fit_and_predict(name, x, reordered, weight, queries), expected, TOLERANCE)


@pytest.mark.parametrize("name", ESTIMATORS)
@few_examples
@given(seed=seeds)
def test_estimator_is_invariant_to_column_units(name, seed):
    x, y, weight, queries = make_estimator_problem(name, seed)
    # A clusterer's distance is in the data's units, so its columns share one.
    units = make_units(seed)[0] if name in CLUSTERERS else make_units(seed)
    actual = fit_and_predict(name, x * units, y, weight, queries * units)
    actual = actual / units if name in CLUSTERERS else actual
    assert_close(actual, fit_and_predict(name, x, y, weight, queries), TOLERANCE)


@pytest.mark.parametrize("name", WEIGHTED)
@few_examples
@given(seed=seeds, scale=scales)
def test_estimator_is_invariant_to_weight_scale_and_zero_weight_rows(name, seed, scale):
    x, y, weight, queries = make_estimator_problem(name, seed)
    expected = fit_and_predict(name, x, y, weight, queries)
    assert_close(fit_and_predict(name, x, y, scale * weight, queries), expected, TOLERANCE)
    padded = pad_with_zero_weight_rows(seed, x, y, weight)
    assert_close(fit_and_predict(name, *padded, queries), expected, TOLERANCE)


@pytest.mark.parametrize("scale", [1e-60, 1e45])
def test_float32_fit_is_invariant_to_weights_beyond_its_range(scale):
    x, y, weight, queries = make_problem(0, row_count=4200)
    regressor = estimators.RBFRegressor(
        256, centers="random", basis="gaussian", sigma=1.0, random_state=0
    )
    expected, actual = (
        np.r_[regressor.fit(x, y, factor * weight).predict(queries, return_std=True)]
        for factor in (1.0, scale)
    )
    assert_close(actual, expected, 1e-3)


@given(seed=seeds)
def test_zero_weight_rows_do_not_change_a_sample(seed):
    x, y, weight, _ = make_problem(seed)
    expected, actual = (
        sample_rows(Source(*rows), 10, make_generator(seed)).rows.x
        for rows in ((x, y, weight), pad_with_zero_weight_rows(seed, x, y, weight))
    )
    assert torch.equal(actual, expected)


def test_balanced_class_weights_include_the_sample_weights():
    x, y, weight, queries = make_estimator_problem("classifier", 0, 3)
    weight = weight * (1 + 8 * y)
    balanced = weight * weight.sum() / (3 * np.bincount(y, weight))[y]
    expected = estimators.RBFClassifier(random_state=0).fit(x, y, balanced).predict_proba(queries)
    classifier = clone(ESTIMATORS["classifier_balanced"])
    assert_close(classifier.fit(x, y, weight).predict_proba(queries), expected, TOLERANCE)
    assert np.isfinite(classifier.fit(x, y, weight * (y > 0)).predict_proba(queries)).all()
