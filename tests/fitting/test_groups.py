"""Dependent rows are found where they were planted, and do not inflate a model's confidence."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits, make_blobs
from sklearn.metrics import adjusted_rand_score, log_loss

from rbf_torch.batches import Batch
from rbf_torch.fitting import splits
from rbf_torch.fitting.groups import find_groups
from rbf_torch.lightning import RBFModule
from rbf_torch.sklearn import GRNN, PNN, RBFClassifier, RBFRegressor
from tests.lightning.helpers import loader, trainer

NOISE = 0.3


def signal(x):
    return np.sin(x[:, 0]) + x[:, -1] / 2


def scattered(count, depth=3, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(count, depth))
    return x, signal(x) + generator.normal(0, NOISE, count)


def repeated(x, y, jitter=0.01, least=2, most=10):
    """Each row several times, and the row that each copy came from."""
    generator = np.random.default_rng(1)
    origin = np.repeat(np.arange(len(x)), generator.integers(least, most + 1, len(x)))
    return x[origin] + generator.normal(0, jitter, x[origin].shape), y[origin], origin


def find_grouping(x, y):
    return find_groups(
        Batch(torch.tensor(x), torch.tensor(y)[:, None]), y.dtype.kind == "i", "auto"
    )


def scores(model):
    """The RMSE on new rows, and the coverage of the 90% intervals."""
    x, y = map(torch.tensor, scattered(2000, seed=2))
    errors = (model.predict(x)[:, 0] - y).abs()
    return errors.square().mean().sqrt(), (errors < 1.645 * model.std(x)[:, 0]).double().mean()


@pytest.mark.parametrize("target", ["same value", "same noise", "label"])
@pytest.mark.parametrize(("depth", "jitter"), [(2, 1e-7), (2, 0.002), (4, 0.02), (30, 0.3)])
def test_planted_groups_are_found(target, depth, jitter):
    x, y = scattered(200, depth)
    near, same, origin = repeated(x, y, jitter)
    noisy = same - signal(x)[origin] + signal(near)
    y = {"same value": same, "same noise": noisy, "label": (same > 0).astype(int)}[target]
    assert (
        adjusted_rand_score(origin, find_grouping(near * 10.0 ** (np.arange(depth) % 7), y).ids)
        > 0.97
    )


def test_groups_are_found_across_cells():
    x, y, origin = repeated(*scattered(1200, 5))
    assert adjusted_rand_score(origin, find_grouping(x, y).ids) > 0.97


def test_an_oversampled_class_is_found_beside_discrete_columns():
    x, y = scattered(400)
    x, y = np.c_[x, x[::-1] > 0], (y > 1).astype(int)
    near, labels, origin = repeated(x[y == 1], y[y == 1])
    group = find_grouping(np.r_[near, x[y == 0]], np.r_[labels, y[y == 0]]).ids
    assert adjusted_rand_score(origin, group[: len(near)]) > 0.97
    assert len(group[len(near) :].unique()) > 0.9 * np.sum(y == 0)


def test_pixels_that_hold_only_jitter_do_not_hide_the_groups():
    x, y, origin = repeated(*(part[:300] for part in load_digits(return_X_y=True)), jitter=0.1)
    assert adjusted_rand_score(origin, find_grouping(x, y).ids) > 0.97


def other_data():
    generator = np.random.default_rng(0)
    line = np.sort(generator.random((2000, 1)), 0)
    yield "dense", line, np.sin(60 * line[:, 0])
    yield "dense classes", line, (np.sin(60 * line[:, 0]) > 0).astype(int)
    mixed = np.c_[generator.normal(size=2000), generator.integers(2, size=(2000, 7))]
    yield "mixed", mixed, signal(mixed) + generator.normal(0, 0.1, 2000)
    x, cluster = make_blobs(400, 3, centers=80, cluster_std=0.05, random_state=0)
    yield "a cluster for each class", x, cluster
    x, _, _ = repeated(*scattered(200))
    yield "independent noise", x, signal(x) + generator.normal(0, NOISE, len(x))


@pytest.mark.parametrize(("x", "y"), [pytest.param(x, y, id=name) for name, x, y in other_data()])
def test_close_rows_that_are_not_copies_stay(x, y):
    assert find_grouping(x, y).validation == "random"


@pytest.mark.parametrize(
    "model",
    [RBFRegressor(), RBFRegressor(250), RBFRegressor(solver="gradient", steps=150), GRNN()],
    ids=str,
)
def test_regression_is_as_good_and_as_honest_as_without_copies(model):
    x, y, _ = repeated(*scattered(200))
    np.random.seed(0)
    error, coverage = scores(model.fit(x, y).model_)
    assert error < 1.3 * NOISE and 0.83 < coverage < 0.97


@pytest.mark.parametrize("model", [RBFClassifier(random_state=0), PNN()], ids=str)
def test_probabilities_are_as_good_as_without_copies(model):
    x_test, y_test = scattered(2000, seed=9)

    def loss(x, y, *_):
        return log_loss(y_test > 0, model.fit(x, y > 0).predict_proba(x_test))

    # Calibration on 200 rows varies by a tenth from one sample to the next.
    samples = [scattered(200, seed=seed) for seed in range(3)]
    plain = sum(loss(*rows) for rows in samples)
    assert sum(loss(*repeated(*rows, least=5, most=5)) for rows in samples) < 1.15 * plain


@pytest.mark.parametrize("model", [RBFClassifier(random_state=0), PNN()], ids=str)
def test_small_pure_clusters_are_learned_though_they_look_like_copies(model):
    x, cluster = make_blobs(600, 5, centers=60, cluster_std=0.5, random_state=0)
    y = cluster % 3
    assert find_grouping(x[:400], y[:400]).ids.max() < 100
    assert model.fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.98


def test_noisy_grid_is_learned_though_its_points_look_like_groups():
    generator = np.random.default_rng(0)
    grid = generator.integers(3, size=(900, 4))
    x, y = grid + generator.normal(0, 0.02, grid.shape), grid.sum(1) % 2
    assert RBFClassifier(random_state=0).fit(x[:600], y[:600]).score(x[600:], y[600:]) > 0.98


def test_items_that_are_measured_again_and_again_keep_their_own_values():
    x, y = scattered(60, 6)
    x, y, _ = repeated(x, y + np.random.default_rng(3).normal(size=60), 0.02, 10, 10)
    y = y + np.random.default_rng(4).normal(0, 0.05, 600)
    is_test = np.arange(600) % 3 == 0
    model = RBFRegressor(random_state=0).fit(x[~is_test], y[~is_test])
    assert model.score(x[is_test], y[is_test]) > 0.99
    lower, upper = model.predict_interval(x[is_test])
    assert 0.8 < np.mean((lower < y[is_test]) & (y[is_test] < upper)) < 0.98


def make_series(seed, noise_correlation, row_count=900):
    """Slowly moving inputs, and a noise with that correlation between consecutive rows."""
    rng, correlations = np.random.default_rng(seed), np.array([0.97] * 4 + [noise_correlation])
    states = rng.normal(size=(row_count, 5))
    for index in range(1, row_count):
        states[index] = (
            correlations * states[index - 1] + np.sqrt(1 - correlations**2) * states[index]
        )
    return states[:, :4], signal(states[:, :4]) + 0.7 * states[:, 4]


def test_serial_correlation_is_found_only_where_the_noise_has_it():
    assert find_grouping(*make_series(0, 0.97)).dependence == "serial correlation"
    assert find_grouping(*make_series(0, 0.0)).dependence == "none"
    x, y = scattered(900)
    assert find_grouping(x[y.argsort()], np.sort(y)).dependence == "none"
    grid = np.stack(np.meshgrid(*[np.linspace(0, 3, 25)] * 2), -1).reshape(-1, 2)
    assert find_grouping(grid, np.sign(np.sin(3 * grid[:, 0])) + grid[:, 1]).dependence == "none"


@pytest.mark.parametrize("validation", ["auto", "time"])
def test_intervals_cover_later_rows(validation):
    x, y = make_series(1, 0.95, 3000)
    model = RBFRegressor(solver="lstsq", validation=validation, random_state=0).fit(
        x[:800], y[:800]
    )
    lower, upper = model.predict_interval(x[800:])
    assert model.model_.choices["validation"] == "time"
    assert 0.8 < np.mean((lower < y[800:]) & (y[800:] < upper)) < 0.99


def test_given_groups_make_intervals_cover_new_subjects():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(440), 10)
    x = np.c_[rng.normal(size=(440, 3))[subjects], rng.normal(size=len(subjects))]
    y = signal(x) + rng.normal(size=440)[subjects] + rng.normal(0, 0.1, len(x))

    def compute_coverage(**options):
        model = RBFRegressor(random_state=0).fit(x[:400], y[:400], **options)
        lower, upper = model.predict_interval(x[400:])
        return np.mean((lower < y[400:]) & (y[400:] < upper))

    assert 0.8 < compute_coverage(groups=[f"subject {index}" for index in subjects[:400]]) < 0.98


@pytest.mark.parametrize(
    ("options", "groups", "message"),
    [
        ({}, [0] * 30, "at least 2 groups"),
        ({}, [0, 1] * 10, r"shape \(30,\)"),
        ({}, [0, 1] * 14 + [2, np.nan], "nan at row 29"),
        ({"validation": "time"}, [0, 1] * 15, "'auto' with groups"),
        ({"validation": "blocks"}, None, "validation"),
    ],
)
def test_invalid_groups_are_refused(options, groups, message):
    with pytest.raises(ValueError, match=message):
        RBFRegressor(**options).fit(*scattered(30), groups=groups)


@pytest.mark.parametrize("validation", ["groups", "time"])
def test_split_keeps_groups_whole_and_thins_large_ones(validation, monkeypatch):
    monkeypatch.setattr(splits, "VALIDATION_ROWS", 200)
    ids = torch.arange(30).repeat_interleave(torch.arange(1, 31))[torch.randperm(465)]
    split = splits.split_rows(splits.Grouping(validation, "given", ids))
    assert not set(ids[split.is_held_out].tolist()) & set(ids[~split.is_held_out].tolist())
    assert split.is_held_out[split.order[: split.held_out_count]].all()
    fold_groups = [set(ids[split.order[fold[fold >= 0]]].tolist()) for fold in split.folds]
    assert sum(map(len, fold_groups)) == len(set().union(*fold_groups))
    assert not set().union(*fold_groups) & set(ids[split.order[split.validation_count :]].tolist())
    torch.testing.assert_close(
        ids[split.order].bincount(split.multiplicity), ids.bincount().float()
    )
    assert validation != "time" or ids[split.is_held_out].min() > ids[~split.is_held_out].max()


def test_the_module_is_not_fooled_either():
    x, y, _ = repeated(*scattered(200))
    module = RBFModule(solver="gradient", steps=150, seed=0)
    trainer().fit(module, loader(torch.tensor(x), torch.tensor(y), batch_size=256, shuffle=True))
    error, coverage = scores(module.model)
    assert error < 1.3 * NOISE and 0.83 < coverage < 0.97
