import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
import torch
from sklearn.datasets import load_digits, make_blobs, make_friedman1, make_moons
from sklearn.metrics import log_loss, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline

import rbf_torch
from rbf_torch.fitting import sample
from rbf_torch.sklearn import GRNN, PNN, SOM, KMeans, RBFClassifier, RBFFeatures, RBFRegressor
from tests import reference
from tests.reference import assert_close
from tests.test_worked_examples import ONLINE_CENTERS, ROWS, SIGNS, START

AS_TAUGHT = {"basis": "gaussian", "sigma": 1.0, "ridge": 0, "bias": False, "scale": False}


def friedman(rows):
    """Five columns matter and five do not. The noise alone is an RMSE of 0.5."""
    x, y = make_friedman1(rows + 1000, noise=0.5, random_state=0)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def rmse(model, x, y):
    return float(np.sqrt(np.mean((model.predict(x) - y) ** 2)))


def weights(model):
    return model.model_.network.linear.weight[0].detach()


def test_the_worked_examples():
    x = np.arange(1, 11)[:, None] / 10
    curve = RBFRegressor(centers=x[1:8:2], **AS_TAUGHT).fit(x, np.sin(2 * np.pi * x[:, 0]))
    assert weights(curve).round(decimals=1).tolist() == [-3083.3, 8903.8, -8892.6, 3071.6]
    signs = RBFClassifier(centers=START, **AS_TAUGHT).fit(ROWS, SIGNS)
    assert weights(signs).round(decimals=4).tolist() == [-70.5912, -37.4476, 63.3062, 52.7027]
    assert signs.predict(ROWS).tolist() == np.sign(signs.decision_function(ROWS)).tolist() == SIGNS
    online = rbf_torch.OnlineKMeans(4, init=START, lr=0.05, epochs=50, batch_size=1, shuffle=False)
    placed = RBFClassifier(centers=online, **AS_TAUGHT).fit(ROWS, SIGNS)
    assert placed.centers_.round(4).tolist() == ONLINE_CENTERS


def test_units_and_offsets_do_not_matter(device):
    x, y, x_test, y_test = friedman(420)
    plain = RBFRegressor(random_state=0, device=device).fit(x, y)
    unit, offset = 10.0 ** np.arange(-5, 5), 1e9 * (np.arange(10) > 3)
    moved = RBFRegressor(random_state=0, device=device).fit(x * unit + offset, y / 100 + 1e9)
    error = rmse(plain, x_test, y_test)
    assert error < 0.7
    assert 100 * rmse(moved, x_test * unit + offset, y_test / 100 + 1e9) == pytest.approx(
        error, rel=0.05
    )


@pytest.mark.parametrize("solver", ["gradient", "varpro", "auto"])
def test_refining_beats_a_small_closed_form_network(solver, device):
    x, y, x_test, y_test = friedman(800)
    options = {"n_centers": 12, "random_state": 0, "steps": 300, "device": device}
    closed, refined = (RBFRegressor(solver=s, **options).fit(x, y) for s in ("lstsq", solver))
    assert rmse(refined, x_test, y_test) < 0.6 * rmse(closed, x_test, y_test)
    assert (refined.solver_, refined.n_centers_) == (solver.replace("auto", "gradient"), 12)


@pytest.mark.parametrize(
    "centers", ["random", "kmeans", "online_kmeans", "som", "greedy", KMeans(20)], ids=str
)
def test_every_way_to_place_centers(centers):
    x, y = make_moons(300, noise=0.1, random_state=0)
    model = RBFClassifier(20, centers=centers, random_state=0).fit(1000 * x, y)
    assert model.centers_.shape == (20, 2) and 500 < abs(model.centers_).max() < 2500
    assert model.score(1000 * x, y) > 0.98


def test_greedy_growth_stops_at_its_goal():
    x = np.linspace(0, 10, 200)[:, None]
    rough, fine = (
        RBFRegressor(centers="greedy", goal=g, random_state=0).fit(x, 50 * np.sin(x[:, 0]))
        for g in (10, 0.1)
    )
    assert rough.n_centers_ < fine.n_centers_ < 20 and rmse(fine, x, 50 * np.sin(x[:, 0])) < 0.12


def test_rows_beyond_the_sample_reach_the_solve(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 100)
    x, y, _, _ = friedman(900)
    model = RBFRegressor(15, ridge=0.1, random_state=0).fit(x, y)
    design = reference.layer_output(
        model.model_.network.rbf, model.model_.transform(torch.tensor(x))
    )
    w, b = reference.ridge_solution(design, torch.tensor(y), 0.1)
    assert_close(model.predict(x), (design @ w + b)[:, 0], 1e-4)


def test_skewed_and_constant_columns_and_several_outputs():
    z = np.random.default_rng(0).normal(size=(900, 3))
    x, y = (
        np.c_[np.exp(2 * z), np.full(900, 0.1)],
        np.c_[z[:, 0] + z[:, 1], 1e6 * np.sin(z[:, 2]), np.full(900, 3.0)],
    )
    model = RBFRegressor(random_state=0).fit(x[:300], y[:300])
    assert (abs(model.predict(x[300:]) - y[300:]).mean(0) <= [0.1, 5e4, 1e-9]).all()


def test_narrow_bumps_are_not_mistaken_for_a_perfect_fit():
    """With every row a centre, rounding can make leave-one-out errors look like zero."""
    x, y = make_blobs(500, n_features=8, centers=3, cluster_std=3.0, random_state=0)
    x = np.c_[x, y[:, None] == np.arange(3)]
    assert RBFClassifier(random_state=0).fit(x[:250], y[:250]).score(x[250:], y[250:]) > 0.98


def test_probabilities_are_calibrated_and_agree_with_predict():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(3500, 2))
    truth = torch.tensor(2 * np.c_[x, -x.sum(1)]).softmax(1).numpy()
    y = np.array(["NA", "b", "c"])[(generator.random((3500, 1)) > truth.cumsum(1)).sum(1)]
    model = RBFClassifier(random_state=0).fit(x[:500], y[:500])
    found = model.predict_proba(x[500:])
    assert (model.classes_[found.argmax(1)] == model.predict(x[500:])).all()
    assert log_loss(y[500:], found) < log_loss(y[500:], truth[500:]) + 0.05


def test_class_weights_rescue_a_rare_class():
    x, y = make_blobs([1900, 100], centers=[[0, 0], [1.5, 1.5]], random_state=0)
    plain, balanced = (
        RBFClassifier(class_weight=w, random_state=0).fit(x[:400], y[:400])
        for w in (None, "balanced")
    )
    recalls = [recall_score(y[400:], model.predict(x[400:])) for model in (plain, balanced)]
    assert recalls[1] > max(0.6, recalls[0] + 0.15)


def test_intervals_cover_and_widen_away_from_the_data():
    x, y, x_test, y_test = friedman(400)
    model = RBFRegressor(random_state=0).fit(x, y)
    mean, std = model.predict(x_test, return_std=True)
    assert 0.85 < np.mean(abs(mean - y_test) < 1.645 * std) < 0.95
    assert model.predict(x_test + 5, return_std=True)[1].min() > 5 * std.max()


def test_novelty_finds_an_unseen_digit():
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = RBFClassifier(100, solver="lstsq", random_state=0).fit(x[y != 4], y[y != 4])
    novelty = model.novelty(x_test)
    assert (
        roc_auc_score(y_test == 4, novelty) > 0.95
        and 0.9 < np.mean(novelty[y_test != 4] < 1) < 0.99
    )


def test_grnn_and_pnn_are_kernel_averages_at_the_leave_one_out_width():
    x = torch.randn(150, 2, dtype=torch.float64)
    y, queries = x[:, 0].sin() + 0.2 * torch.randn(150), torch.randn(20, 2, dtype=torch.float64)
    grnn, pnn = GRNN(scale=False).fit(x, y), PNN(0.4, scale=False).fit(x, y > 0)
    assert_close(
        grnn.predict(queries),
        reference.activations(queries, x, grnn.sigma_, normalize=True) @ y,
        1e-9,
    )
    expected = reference.activations(queries, x, 0.4, normalize=True) @ (y > 0).double()
    assert_close(pnn.predict_proba(queries)[:, 1], expected, 1e-9)

    def error(sigma):
        shares = reference.activations(x, x, sigma).fill_diagonal_(0)
        return float((shares @ y / shares.sum(1) - y).square().mean())

    assert error(grnn.sigma_) < 1.01 * min(map(error, np.geomspace(0.1, 3, 40)))


def test_frames_pipelines_and_searches():
    x, y = make_moons(120, noise=0.1, random_state=0)
    frame = pd.DataFrame(x, columns=["a", "b"])
    pipeline = make_pipeline(RBFFeatures(6, random_state=0), RBFClassifier(random_state=0))
    search = GridSearchCV(
        pipeline.set_output(transform="pandas"), {"rbfclassifier__n_centers": [1, 20]}, cv=2
    )
    assert search.fit(frame, y).best_params_ == {"rbfclassifier__n_centers": 20}
    assert list(search.best_estimator_[0].transform(frame))[:2] == ["rbffeatures0", "rbffeatures1"]
    with pytest.raises(ValueError, match="feature names"):
        search.predict(frame[["b", "a"]])


def test_the_clusterers_follow_scikit_learn():
    x = np.random.default_rng(0).normal(size=(400, 3)) + 1e4
    ours, theirs = (
        KMeans(5, init=x[:5], algorithm="lloyd").fit(x),
        sklearn.cluster.KMeans(5, init=x[:5]).fit(x),
    )
    assert_close(ours.transform(x), theirs.transform(x), 1e-6)
    assert ours.score(x[:50]) == pytest.approx(theirs.score(x[:50]))
    for metric in ("euclidean", "cosine", "manhattan"):
        som = SOM((3, 4), metric=metric).fit(x - 1e4)
        assert (som.transform(x - 1e4).argmin(1) == som.labels_).all()


def test_a_failed_fit_leaves_the_estimator_as_it_was():
    x, y = make_moons(60, random_state=0)
    model = RBFClassifier(random_state=0).fit(x, y)
    bad = np.c_[x, np.where(np.arange(60) == 7, np.nan, 0)]
    with pytest.raises(ValueError, match="row 7, column 2"):
        model.fit(bad, y + 5)
    assert (model.predict(x) == y).all()


@pytest.mark.parametrize("kind", [RBFRegressor, GRNN])
def test_copies_of_rows_do_not_pass_for_skill(kind):
    x = np.random.default_rng(0).normal(size=(1150, 3))
    y = np.sin(x[:, 0]) + x[:, 1] / 2 + np.random.default_rng(1).normal(0, 0.3, 1150)
    once, twice = (kind().fit(np.tile(x[:150], (n, 1)), np.tile(y[:150], n)) for n in (1, 2))
    assert rmse(twice, x[150:], y[150:]) < 1.1 * rmse(once, x[150:], y[150:])
    std = twice.model_.std(torch.tensor(x[150:]))[:, 0].numpy()
    assert 0.8 < np.mean(abs(twice.predict(x[150:]) - y[150:]) < 1.645 * std) < 0.97


def test_discrete_inputs_are_learned_point_by_point():
    generator = np.random.default_rng(0)
    x = generator.integers(2, size=(1400, 4))
    parity = x.sum(1) % 2
    assert RBFClassifier(random_state=0).fit(x[:400], parity[:400]).score(x, parity) == 1
    y = parity + generator.normal(0, 0.3, 1400)
    mean, std = RBFRegressor(random_state=0).fit(x[:400], y[:400]).predict(x[400:], return_std=True)
    assert 0.87 < np.mean(abs(mean - y[400:]) < 1.645 * std) < 0.95


def test_integer_targets_keep_their_digits():
    x = np.linspace(0, 3, 450)[:, None]
    y = (20 * np.sin(x[:, 0])).round().astype(np.int64) + 1_700_000_000
    assert rmse(RBFRegressor(20, random_state=0).fit(x, y), x, y) < 0.5


def test_greedy_growth_narrows_its_bumps_to_reach_a_goal():
    x = np.random.default_rng(0).uniform(0, 10, (300, 1)).astype(np.float32)
    y = np.sin(x[:, 0] ** 2)
    assert rmse(RBFRegressor(centers="greedy", goal=0.05, random_state=0).fit(x, y), x, y) < 0.06
    with pytest.warns(RuntimeWarning, match="did not reach"):
        RBFRegressor(3, centers="greedy", goal=0.05).fit(x, y)


@pytest.mark.parametrize("unit", [1.0, 1e44, 1e-50])
def test_columns_across_many_decades(unit):
    u = np.random.default_rng(0).random((420, 2))
    x, y = np.c_[unit * u[:, 0], 10 ** (-60 * u[:, 1])], unit * np.sin(3 * u[:, 0])
    assert RBFRegressor(20, random_state=0).fit(x, y).score(x, y) > 0.99


def test_a_fixed_ridge_holds_under_gradient_steps():
    x, y, _, _ = friedman(300)
    assert RBFRegressor(8, solver="gradient", ridge=1e6, steps=60).fit(x, y).score(x, y) < 0.05


def test_probabilities_follow_uneven_class_shares():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(500, 2)), generator.choice(3, 500, p=[0.8, 0.17, 0.03])
    found = RBFClassifier(random_state=0).fit(x, y).predict_proba(x).mean(0)
    np.testing.assert_allclose(found, np.bincount(y) / 500, atol=0.015)


def test_noise_follows_the_weights_and_novelty_sees_a_constant_column():
    generator = np.random.default_rng(0)
    x, is_bad = np.c_[generator.normal(size=300), np.zeros(300)], np.arange(300) < 60
    y = x[:, 0] + generator.normal(0, 0.3, 300) + 20 * is_bad
    model = RBFRegressor(random_state=0).fit(x, y, sample_weight=np.where(is_bad, 1e-6, 1))
    assert 0.25 < np.median(model.predict(x, return_std=True)[1]) < 0.36
    assert model.novelty([[0, 0]]) < 1 < model.novelty([[0, 5]])
