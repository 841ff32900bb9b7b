"""`RBFRegressor.partial_fit` conditions the predictions and their uncertainty."""

import copy

import numpy as np
import pytest
import torch

import rbf_torch
from rbf_torch.fitting import conditioning
from rbf_torch.sklearn import RBFRegressor
from tests.frames import make_mixed_frame


def draw_rows(count, shift=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count, 2)) + np.array([shift, 0])
    return x, np.sin(3 * x[:, 0]) + x[:, 1] + 0.1 * rng.normal(size=count)


@pytest.fixture(scope="module")
def fitted():
    return RBFRegressor(random_state=0).partial_fit(*draw_rows(120))


def test_mean_equals_the_gaussian_process_on_all_rows(fitted):
    model, (x, y) = (
        copy.deepcopy(fitted),
        map(np.concatenate, zip(draw_rows(120), draw_rows(30, 1, 1))),
    )
    queries, core = torch.tensor(draw_rows(50, 0.5, 2)[0]), fitted.model_
    model.partial_fit(x[120:121], y[120:121]).partial_fit(x[121:], y[121:])
    z, layer = core.transform(torch.tensor(x)).detach(), core.network.rbf
    kernel = rbf_torch.RBFLayer.from_centers(z, basis=layer.basis, sigma=float(layer.sigma))
    covariance = kernel(z).detach().numpy() + 1 + core.choices["noise_ratio"] * np.eye(150)
    shift = float(core.output_shift)
    expected = (kernel(core.transform(queries)).detach().numpy() + 1) @ np.linalg.solve(
        covariance, y - shift
    )
    np.testing.assert_allclose(model.predict(queries), expected + shift, atol=1e-6)


@pytest.mark.parametrize("max_points", [80, 2048])
def test_new_region_is_learned_with_honest_intervals(fitted, max_points, monkeypatch, tmp_path):
    monkeypatch.setattr(conditioning, "MAX_CENTERS", max_points)
    model, (x, y) = copy.deepcopy(fitted), draw_rows(1000, 2, 2)
    before = model.predict(x, return_std=True)[1]
    for seed in (3, 4):
        model.partial_fit(*draw_rows(100, 2, seed))
    mean, std = model.predict(x, return_std=True)
    lower, upper = model.predict_interval(x)
    assert np.std(mean - y) < 0.15 and np.median(std) < np.median(before) / 3
    assert 0.8 < ((lower < y) & (y < upper)).mean() < 0.99 and np.median(model.novelty(x)) < 1
    assert model.score(*draw_rows(500, 0, 5)) > 0.97
    rbf_torch.save(model.model_, tmp_path / "model.pt")
    columns = rbf_torch.load(tmp_path / "model.pt").predict_table(x)
    np.testing.assert_allclose([columns["prediction"], columns["std"]], [mean, std], rtol=1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"basis": "thin_plate", "ridge": 0.1}, {"solver": "gradient", "steps": 20}]
)
def test_frames_and_other_networks_are_updated(options):
    frame, y = make_mixed_frame(200)
    model = RBFRegressor(random_state=0, dtype="float32", **options).fit(frame[:100], y[:100])
    before = model.score(frame[100:], y[100:] + 2)
    assert (
        model.partial_fit(frame[100:], y[100:] + 2).score(frame[100:], y[100:] + 2) > before + 0.2
    )


def test_failed_update_changes_nothing(fitted):
    model, (x, y) = fitted.model_, draw_rows(5)
    for arguments in ((x, y * np.nan), (x, x), (x[:, :1], y), (x, y[:2]), (x[:0], y[:0])):
        with pytest.raises(ValueError):
            fitted.partial_fit(*arguments)
    assert fitted.model_ is model and model.residual_process is None


def test_inconsistent_row_does_not_corrupt_a_noise_free_model():
    x = np.random.default_rng(0).random((300, 2))
    y = np.sin(4 * x).sum(1)
    model = RBFRegressor(random_state=0).fit(x[:30], y[:30]).partial_fit(x[:1], y[:1] + 0.05)
    mean, std = model.predict(x[30:], return_std=True)
    assert np.std(mean - y[30:]) < 0.02 and (abs(mean - y[30:]) < 2 * std).mean() > 0.9


def test_model_of_constant_targets_refuses_other_targets():
    x, y = draw_rows(20)
    model = RBFRegressor(random_state=0).partial_fit(x[:1], y[:1]).partial_fit(x[1:2], y[:1])
    with pytest.raises(ValueError, match="targets that vary"):
        model.partial_fit(x, y)
