"""Inputs on which the obvious implementation goes wrong, at every entry point that takes them."""

import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from rbf_torch import SOM, KMeans, LeastSquares, OnlineKMeans, RBFInterpolator, RBFLayer, RBFNetwork
from rbf_torch import functional as F
from rbf_torch import sklearn as estimators
from rbf_torch.sklearn import GRNN, PNN, RBFClassifier, RBFFeatures, RBFRegressor
from tests import reference
from tests.nn.test_layer import Watcher
from tests.reference import assert_close

DIRECT = ["auto", "lstsq", "gram", "kept state"]
every_solve = pytest.mark.parametrize("method", [*DIRECT, "cg"])
every_direct_solve = pytest.mark.parametrize("method", DIRECT)


def solve(network, x, y, ridge, method):
    if method == "kept state":
        return network.solve(network.least_squares(x, y), ridge=ridge)
    return network.solve(x, y, ridge=ridge, method=method)


def rmse(network, x, y):
    return float((network(x).detach()[:, 0] - y).square().mean().sqrt())


def test_identical_solves_of_a_deficient_design_give_one_answer():
    a, b = torch.randn(40, 3).repeat(1, 3), torch.randn(40)
    network = RBFNetwork.from_centers(a[:4].repeat(3, 1), sigma=9.0)
    answers = set()
    for _ in range(50):
        network.solve(a, b, ridge=0, method="lstsq")
        answers.add((*F.lstsq(a, b).flatten().tolist(), *network.linear.weight[0].tolist()))
    assert len(answers) == 1


@every_direct_solve
@pytest.mark.parametrize("ridge", [0, 1e-6])
def test_more_float32_rows_fit_no_worse(method, ridge):
    x = torch.rand(60_000, 1)
    y, errors = (9 * x[:, 0]).sin(), []
    network = RBFNetwork.from_centers(torch.linspace(0, 1, 30), sigma=0.3)
    for count in (600, len(x)):
        solve(network, x[:count], y[:count], ridge, method)
        errors.append(rmse(network, x, y))
    assert errors[1] < max(1.5 * errors[0], 1e-3) < 0.02


@every_direct_solve
@pytest.mark.parametrize("ridge", [0, "auto"])
def test_weights_do_not_cancel_beyond_what_float32_can_serve(method, ridge):
    x = torch.rand(2000, 2)
    y = (3 * x[:, 0]).sin() * x[:, 1]
    network = RBFNetwork.from_centers(x[:80], sigma=1.0)
    solve(network, x, y, ridge, method)
    exact = reference.network_output(network, x)
    assert rmse(network, x, y) < 5e-3 and (network(x) - exact).abs().max() < 5e-4


@every_solve
def test_no_gradient_flows_through_a_solve(method):
    x, network = torch.randn(50, 2, requires_grad=True), RBFNetwork(2, 5)
    solve(network, 2 * x, x.sum(1), 0.1, method)
    network(torch.randn(3, 2)).sum().backward()
    assert x.grad is None and network.linear.weight.is_leaf


@every_solve
@pytest.mark.parametrize("ridge", [0, "auto"])
def test_a_nearly_dead_center_does_not_blow_up_beside_it(method, ridge, dtype):
    x = torch.randn(200, 1, dtype=dtype).clamp(-2, 2)
    y = x[:, 0].sin() + 0.1 * torch.randn(200)
    network = RBFNetwork.from_centers([-1, 0, 1, 12], sigma=1.0, dtype=dtype)
    solve(network, x, y, ridge, method)
    assert network(torch.linspace(2, 14, 25, dtype=dtype)[:, None]).abs().max() < 2


@pytest.mark.parametrize(
    "fit",
    [
        lambda x: RBFInterpolator(x, x),
        lambda x: RBFNetwork.from_centers(x, sigma=1.0).solve(x, x, method="lstsq"),
        lambda x: RBFNetwork(1, len(x)).least_squares(x, x),
        lambda x: RBFRegressor(len(x), centers="random").fit(x, x[:, 0]),
        lambda x: RBFRegressor(centers=x, basis="gaussian", sigma=1.0, ridge=0).fit(x, x[:, 0]),
        lambda x: LeastSquares().update(x.T, [1.0]),
    ],
)
def test_a_system_too_large_for_memory_is_refused_with_its_size(fit):
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GB"):
        fit(torch.arange(200_000.0)[:, None])


@pytest.mark.parametrize("offset", [100, 1000])
@pytest.mark.parametrize("make", [KMeans, OnlineKMeans, SOM])
def test_labels_are_exact_at_an_offset_and_under_autocast(make, offset):
    x = torch.randn(2000, 8) + offset
    with torch.autocast("cpu", torch.bfloat16):
        model = make(30, seed=0).fit(x)
        found = model.labels, model.predict(x), model(x)
    expected = reference.squared_distances(x, model.centers).argmin(1)
    assert all(torch.equal(labels, expected) for labels in found)


def test_the_table_of_distances_is_right_within_far_groups():
    x = reference.far_groups(500)
    model = estimators.KMeans(8, random_state=0).fit(x.numpy())
    expected = reference.squared_distances(x, model.model_.centers).sqrt()
    np.testing.assert_allclose(model.transform(x.numpy()), expected, rtol=1e-5)


@pytest.mark.parametrize("basis", reference.BASES)
def test_normalized_activations_are_never_zero_over_zero(basis):
    x = torch.cat([torch.randn(3, 2) + 1e4, torch.zeros(1, 2)]).requires_grad_()
    out = RBFLayer.from_centers(torch.zeros(2, 2), basis=basis, sigma=0.1, normalize=True)(x)
    out[:, 0].sum().backward()
    assert out.isfinite().all() and x.grad.isfinite().all()


@pytest.mark.parametrize(
    "make", [KMeans, lambda n: OnlineKMeans(n, epochs=1, batch_size=2**16), SOM]
)
def test_the_mean_of_a_million_copies_is_the_copy(make):
    x = torch.full((10**6, 1), 1000.1)
    assert make(1).fit(x).centers.item() == x[0].item()


def test_a_constant_float32_column_is_not_scaled_up():
    x = np.random.default_rng(0).normal(size=(90, 2)).astype(np.float32)
    x[:, 1] = 0.1
    nudged = x + np.float32([0, 1e-4])
    for model in (RBFRegressor(random_state=0), GRNN()):
        assert_close(model.fit(x, x[:, 0]).predict(nudged), model.predict(x), 1e-5)
    features = RBFFeatures(9, random_state=0).fit(x)
    assert_close(features.transform(nudged), features.transform(x), 1e-5)


@pytest.mark.parametrize("features", [64, 256])
def test_a_default_head_trains_behind_a_wide_encoder(features):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, model = x.float() / 16, nn.Sequential(nn.Linear(64, features), RBFNetwork(features, 64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(1400, (250, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    assert (model(x[1400:]).argmax(1) == y[1400:]).float().mean() > 0.8


def test_automatic_widths_reach_between_centers_in_many_dimensions():
    x = torch.randn(3000, 20)
    y = x[:, 0] + x[:, 1].tanh()
    network = RBFNetwork(20, 200).init_from_data(x[:2000], seed=0)
    network.solve(x[:2000], y[:2000])
    assert rmse(network, x[2000:], y[2000:]) < 0.3 * y.std()


def test_the_regressor_on_tiny_tables():
    x, y = np.array([[0.0, 7], [1, 7], [2, 7]]), [0.0, 1, 0]
    wide, narrow = (RBFRegressor(random_state=0).fit(rows, y) for rows in (x, x[:, :1]))
    assert wide.sigma_ > 0
    assert_close(wide.predict(x), narrow.predict(x[:, :1]), 1e-6)
    x = [[0.0], [0], [1]]
    repeated = RBFRegressor(centers=x, ridge=0).fit(x, [1, 3, 5])
    assert_close(repeated.predict(x), [2, 2, 5], 1e-6)


def test_the_regressor_stays_near_a_noisy_line():
    between = np.linspace(0.05, 0.95, 200)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.uniform(size=60)
        model = RBFRegressor(60, random_state=0).fit(x[:, None], 2 * x + rng.normal(0, 0.1, 60))
        assert np.abs(model.predict(between[:, None]) - 2 * between).max() < 0.2


def rows_and_classes():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    return x, (x[:, 0] > 0).long()


@pytest.mark.parametrize(
    "call",
    [
        lambda bad, x, y: RBFLayer.from_centers(bad),
        lambda bad, x, y: RBFLayer(3, 4).dead_centers(bad),
        lambda bad, x, y: RBFNetwork(3, 4).solve(bad, y),
        lambda bad, x, y: RBFNetwork(3, 4).refine(bad, y),
        lambda bad, x, y: RBFInterpolator(bad, y),
        lambda bad, x, y: F.lstsq(bad, y),
        lambda bad, x, y: SOM(3).fit(x).quantization_error(bad),
        lambda bad, x, y: RBFRegressor(4).fit(bad, y),
        lambda bad, x, y: RBFRegressor(4).fit(x, y).predict(bad),
        lambda bad, x, y: RBFClassifier(4).fit(x, y).predict_proba(bad),
        lambda bad, x, y: RBFClassifier(4).fit(x, y).novelty(bad),
        lambda bad, x, y: PNN().fit(bad, y),
        lambda bad, x, y: RBFFeatures(4).fit(bad),
        lambda bad, x, y: RBFFeatures(4).fit(x).transform(bad),
        lambda bad, x, y: estimators.KMeans(2).fit(bad),
        lambda bad, x, y: estimators.KMeans(2).fit(x).transform(bad),
    ],
)
def test_a_nan_cell_is_named(call):
    x, y = rows_and_classes()
    bad = x.clone()
    bad[17, 2] = math.nan
    with pytest.raises(ValueError, match="NaN at row 17, column 2"):
        call(bad, x, y)


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_a_large_map_makes_no_tensor_of_rows_by_units(algorithm):
    x, som = torch.rand(30_000, 2), SOM((50, 50), algorithm=algorithm, epochs=1)
    with Watcher() as watcher:
        som.fit(x).topographic_error(x)
        som(x)
    assert 0 < watcher.largest < len(x) * 2500 / 16


@pytest.mark.parametrize(
    "fitted",
    [
        lambda x, y, **o: RBFRegressor(5, solver="gradient", steps=3, **o).fit(x, y).centers_,
        lambda x, y, **o: RBFClassifier(6, centers="random", **o).fit(x, y).centers_,
        lambda x, y, **o: RBFFeatures(5, **o).fit(x).centers_,
        lambda x, y, **o: estimators.KMeans(5, **o).fit(x).cluster_centers_,
        lambda x, y, **o: estimators.SOM(5, init="sample", **o).fit(x).cluster_centers_,
    ],
)
def test_random_state_decides_and_leaves_the_global_generators_alone(fitted):
    before = torch.get_rng_state().numpy(), np.random.get_state()[1:3]
    first, again, other = (fitted(*rows_and_classes(), random_state=s) for s in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_equal((torch.get_rng_state().numpy(), np.random.get_state()[1:3]), before)
