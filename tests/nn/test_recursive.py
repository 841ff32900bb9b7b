"""Recursive updates equal a weighted batch solve."""

import numpy as np
import pytest
import torch

import rbf_torch
from rbf_torch import RBFNetwork, RecursiveLeastSquares
from tests.reference import assert_close

X = torch.tensor(np.random.default_rng(0).random((400, 2)))
Y = (4 * X).sin() + 0.1 * torch.tensor(np.random.default_rng(1).normal(size=(400, 2)))


def make_model(bias=True, dtype=torch.float64, **options):
    network = RBFNetwork(2, 16, 2, bias=bias, dtype=dtype).init_from_data(X, seed=0)
    return RecursiveLeastSquares(network, **options)


def solve_batch(model, x, y):
    """Return the outputs on `X` of NumPy's solution of the same objective."""

    def compute_design(rows):
        design = model.network.rbf(rows).detach().double().numpy()
        return np.c_[design, np.full(len(rows), model.network.linear.bias is not None)]

    roots = model.forgetting_factor ** (np.arange(len(x))[::-1, None] / 2)
    a = np.r_[compute_design(x) * roots, model.ridge**0.5 * np.eye(16, 17)]
    weight = np.linalg.lstsq(a, np.r_[y.numpy() * roots, np.zeros((16, 2))])[0]
    return torch.tensor(compute_design(X) @ weight)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("ridge", "factor"), [(1e-3, 1), (1e-3, 0.99), (1, 0.8), (0, 0.97)])
def test_any_batching_equals_the_weighted_solve(bias, ridge, factor):
    model, stop = make_model(bias, ridge=ridge, forgetting_factor=factor), 0
    for size in [1] * 90 + [3, 0, 7, 200] + [2] * 50:
        rows = slice(stop, stop := stop + size)
        assert model.update_weights(X[rows], Y[rows]) is model
        if ridge or stop > 50:
            assert_close(model(X), solve_batch(model, X[:stop], Y[:stop]), 1e-7)


def test_float32_network_follows_a_drifting_target():
    model = make_model(dtype=torch.float32, forgetting_factor=0.97)
    for sign in (1, -1):
        for x, y in zip(X[:200].float(), sign * Y):
            model.update_weights(x, y)
        assert (model(X.float()) - sign * (4 * X).sin()).square().mean().sqrt() < 0.15


def test_long_stretch_without_excitation():
    model = make_model(forgetting_factor=0.95)
    rows = np.r_[:100, np.zeros(1000, int), 100:140]
    for row in rows[:-40]:
        model.update_weights(X[row], Y[row])
    model.update_weights(X[:1].expand(50_000, 2), Y[:1].expand(50_000, 2))
    for row in rows[-40:]:
        model.update_weights(X[row], Y[row])
    assert_close(model(X), solve_batch(model, X[rows], Y[rows]), 1e-7)


def test_saved_state_resumes_and_a_reused_buffer_is_harmless(tmp_path):
    model, buffer = make_model(forgetting_factor=0.99), torch.empty(2, dtype=torch.float64)
    with torch.inference_mode():
        for x, y in zip(X[:30], Y):
            model.update_weights(x, buffer.copy_(y))
    rbf_torch.save(model, tmp_path / "model.pt")
    fresh = (
        make_model(forgetting_factor=0.99).update_weights(X[-2:], Y[-2:]).update_weights(X[0], Y[1])
    )
    fresh.load_state_dict(model.state_dict())
    for resumed in (model, fresh, rbf_torch.load(tmp_path / "model.pt")):
        resumed.update_weights(X[30:35], Y[30:35])
        assert_close(resumed(X), solve_batch(model, X[:35], Y[:35]), 1e-7)


def test_failed_update_changes_nothing():
    model = (
        make_model(dtype=torch.float32).update_weights(X[:50], Y[:50]).update_weights(X[50], Y[50])
    )
    before = model(X)
    for y, message in (
        (Y[0] * np.nan, "finite"),
        (Y[0, :1], "2 outputs"),
        (Y[0] * 1e60, "overflow"),
    ):
        with pytest.raises(ValueError, match=message):
            model.update_weights(X[0], y)
        assert torch.equal(model(X), before)
    model.update_weights(X[51], Y[51])
    assert_close(model(X).double(), solve_batch(model, X[:52], Y[:52]), 1e-4)
    model.network.rbf.centers.data[0] += 1
    with pytest.raises(ValueError, match="centres, widths and basis of the earlier"):
        model.update_weights(X[0], Y[0])


@pytest.mark.parametrize(
    "options", [{"ridge": -1}, {"forgetting_factor": 0}, {"forgetting_factor": 2}]
)
def test_invalid_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make_model(**options)


@pytest.mark.parametrize("y", [0.3, [0.3, 0.5]])
def test_one_row_of_one_feature(y):
    model = RecursiveLeastSquares(RBFNetwork(1, 5, np.size(y))).update_weights(torch.ones(1), y)
    assert model(torch.ones(1, 1))[0].tolist() == pytest.approx(np.ravel(y))
