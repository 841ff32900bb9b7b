"""`neighbors`, `smoothing="auto"` and `replace_values` of the interpolator."""

import pickle

import numpy as np
import pytest
import torch
from scipy import interpolate

import rbf_torch
from rbf_torch import RBFInterpolator
from tests.reference import assert_close

RNG = np.random.default_rng(0)
POINTS, QUERIES = RNG.random((300, 2)), torch.tensor(RNG.random((60, 2)))
NOISE = RNG.normal(size=300)


def compute_values(points):
    return np.sin(4 * np.asarray(points)).sum(1)


VALUES = compute_values(POINTS)


@pytest.mark.parametrize("feature_count", [1, 3, 10])
@pytest.mark.parametrize("smoothing", [0.0, 0.01])
@pytest.mark.parametrize("basis", ["thin_plate", "linear", "cubic", "multiquadric"])
def test_neighbors_agree_with_scipy(basis, smoothing, feature_count):
    rng = np.random.default_rng(1)
    points, queries = rng.random((2, 80, feature_count))
    values, sigma = np.cos(points @ rng.normal(size=(feature_count, 2))), 1.0
    sigma = 0.01 * feature_count**2 if basis == "multiquadric" else sigma
    options = {"neighbors": 20, "smoothing": smoothing * (1 + rng.random(80))}
    kernel = basis.replace("plate", "plate_spline")
    peer = interpolate.RBFInterpolator(points, values, kernel=kernel, epsilon=1 / sigma, **options)
    with rbf_torch.tile_budget(2**15):
        actual = RBFInterpolator(points, values, basis=basis, sigma=sigma, **options)(
            torch.tensor(queries)
        )
    np.testing.assert_allclose(actual, peer(queries), atol=1e-7)


def test_smoothed_copies_of_a_point_are_separate_neighbors():
    points, options = np.r_[POINTS, POINTS[:5]], {"neighbors": 500, "smoothing": 0.1}
    values = np.r_[VALUES, NOISE[:5]]
    expected = interpolate.RBFInterpolator(points, values, **options)(QUERIES[:3])
    assert_close(
        RBFInterpolator(points, values, **options)(QUERIES[:3])[:, 0], torch.tensor(expected), 1e-9
    )


@pytest.mark.parametrize("basis", ["thin_plate", "gaussian"])
def test_map_coordinates_and_uneven_density(basis):
    # A smooth basis cannot resolve both scales within one neighbourhood.
    offsets = np.r_[POINTS * 1e4 + 1e4 * (basis == "gaussian"), POINTS * 0.1]
    values = np.r_[VALUES, VALUES]
    model = RBFInterpolator(5e6 + offsets, values, basis=basis, neighbors=20)
    assert_close(model(torch.tensor(5e6 + offsets))[:, 0], torch.tensor(values), 1e-3)
    assert (
        model(5e6 + 0.1 * QUERIES)[:, 0] - torch.tensor(compute_values(QUERIES))
    ).abs().mean() < 0.01


def test_gradients_in_queries_values_and_points():
    inputs = [
        torch.tensor(t, requires_grad=True) for t in (POINTS[:12], VALUES[:12], POINTS[20:23])
    ]

    def evaluate(points, values, queries):
        return RBFInterpolator(points, values, neighbors=6, smoothing=0.01)(queries)

    assert torch.autograd.gradcheck(evaluate, inputs)
    assert torch.autograd.gradgradcheck(evaluate, inputs, fast_mode=True)
    model = RBFInterpolator(POINTS, VALUES, neighbors=10)
    expected = torch.autograd.functional.jacobian(model, QUERIES[:2])
    assert_close(torch.func.jacrev(model)(QUERIES[:2]), expected, 1e-9)


def test_collinear_neighbors_serve_their_line_and_refuse_other_queries():
    t = np.linspace(0, 1, 50)
    points = np.r_[np.c_[t, 0.3 * t], np.c_[t, 0.3 * t + 1]]
    model = RBFInterpolator(points, points @ [2.0, 1.0], neighbors=8)
    assert float(model(torch.tensor([0.5, 0.15], dtype=torch.float64))) == pytest.approx(1.15)
    with pytest.raises(
        ValueError, match=r"row 1 whose neighbours lie on one line.*Raise neighbors"
    ):
        model(torch.tensor([[0.5, 0.15], [0.5, 0.2]], dtype=torch.float64))


def test_nan_and_empty_queries():
    model = RBFInterpolator(POINTS.astype("f4"), VALUES, neighbors=10)
    out = model(torch.tensor([[np.nan, 0.5], [0.5, 0.5]]))
    assert out.dtype == torch.float32 and out.isnan().flatten().tolist() == [True, False]
    assert model(torch.empty(0, 2)).shape == (0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbors": 0}, "neighbors.*at least 1"),
        ({"neighbors": 2}, "neighbors.*at least 3"),
        ({"smoothing": "high"}, "smoothing.*'auto'"),
        ({"neighbors": 40, "basis": "gaussian", "sigma": 1e3}, "singular"),
    ],
)
def test_invalid_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        RBFInterpolator(POINTS, NOISE, **options)(QUERIES)


@pytest.mark.parametrize("neighbors", [None, 30])
@pytest.mark.parametrize("basis", ["thin_plate", "gaussian", "linear"])
def test_automatic_smoothing_follows_the_noise(basis, neighbors):
    expected, options = (
        torch.tensor(compute_values(QUERIES)),
        {"basis": basis, "neighbors": neighbors},
    )
    for noise, tolerance in ((0.2, 0.11), (0.0, 0.02)):
        model = RBFInterpolator(POINTS, VALUES + noise * NOISE, smoothing="auto", **options)
        assert (model(QUERIES)[:, 0] - expected).square().mean().sqrt() < tolerance


def test_automatic_smoothing_minimises_the_leave_one_out_error():
    points, values = POINTS[:40], (VALUES + 0.3 * NOISE)[:40]
    smoothing = float(RBFInterpolator(points, values, smoothing="auto").smoothing[0])

    def measure_error(amount):
        fits = (
            interpolate.RBFInterpolator(points[mask], values[mask], smoothing=amount)
            for mask in ~np.eye(40, dtype=bool)
        )
        return sum((fit(points[[i]])[0] - values[i]) ** 2 for i, fit in enumerate(fits))

    assert measure_error(smoothing) < min(
        measure_error(smoothing / 2), measure_error(smoothing * 2)
    )


@pytest.mark.parametrize("neighbors", [None, 15])
def test_replaced_values_equal_a_new_interpolator_also_after_loading(neighbors, tmp_path):
    points, options = (
        np.r_[POINTS, POINTS[:9]],
        {"neighbors": neighbors, "smoothing": np.arange(309) % 2 * 0.1},
    )
    values = torch.tensor(np.random.default_rng(2).normal(size=(309, 3)), requires_grad=True)
    model = RBFInterpolator(points, compute_values(points), **options)
    before, expected = model(QUERIES), RBFInterpolator(points, values, **options)(QUERIES)
    (gradient,) = torch.autograd.grad(expected.sum(), values)
    rbf_torch.save(model, tmp_path / "model.pt")
    for source in (model, rbf_torch.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model))):
        actual = source.replace_values(values)(QUERIES)
        assert_close(actual, expected, 1e-8)
        assert_close(torch.autograd.grad(actual.sum(), values)[0], gradient, 1e-8)
        assert_close(source(QUERIES), before, 1e-12)


def test_replace_values_does_not_factorise_again(monkeypatch):
    model = RBFInterpolator(POINTS, VALUES)
    monkeypatch.delattr(torch.linalg, "lu_factor_ex")
    assert_close(model.replace_values(NOISE)(torch.tensor(POINTS))[:, 0], torch.tensor(NOISE), 1e-7)
    with pytest.raises(ValueError, match=r"values.*\(300,\)"):
        model.replace_values(NOISE[:5])


@pytest.mark.parametrize("neighbors", [None, 15])
def test_loading_other_points_leaves_nothing_stale(neighbors):
    model, other = (RBFInterpolator(p, VALUES, neighbors=neighbors) for p in (POINTS, 1 - POINTS))
    model.load_state_dict(other.state_dict())
    assert_close(model.replace_values(NOISE)(QUERIES), other.replace_values(NOISE)(QUERIES), 1e-9)


@pytest.mark.parametrize("neighbors", [None, 30])
def test_automatic_width_suits_the_replacing_values(neighbors):
    model = RBFInterpolator(POINTS, 0 * VALUES, basis="gaussian", neighbors=neighbors)
    errors = model.replace_values(VALUES)(QUERIES)[:, 0] - torch.tensor(compute_values(QUERIES))
    assert errors.abs().max() < 1e-2
    rough = torch.tensor(abs(POINTS[:, 0] - 0.5))
    assert_close(model.replace_values(rough)(torch.tensor(POINTS))[:, 0], rough, 1e-3)


def test_float32_rounding_does_not_hide_collinear_neighbors():
    t, rotation = np.linspace(0, 1000, 500), np.array([[0.8, 0.6], [-0.6, 0.8]])
    points = (np.r_[np.c_[t, 0 * t], np.c_[t, 0 * t + 100]] @ rotation + 1e4).astype("f4")
    model = RBFInterpolator(points, np.sin(np.r_[t, t] / 30), neighbors=20)
    assert float(model(torch.tensor([[300.0, 0]] @ rotation + 1e4))) == pytest.approx(
        np.sin(10), abs=1e-3
    )
    with pytest.raises(ValueError, match="lie on one line"):
        model(torch.tensor([[300.0, 30]] @ rotation + 1e4))
