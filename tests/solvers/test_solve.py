import math
from fractions import Fraction

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st

from rbf_torch import LeastSquares, RBFNetwork, functional, tile_budget
from rbf_torch.solvers import choice
from tests import reference
from tests.reference import BASES, assert_close, loader

every_method = pytest.mark.parametrize("method", choice.METHODS)


def problem(rows, features=3, noise=0.1, dtype=torch.float64, device="cpu"):
    x = torch.randn(rows, features, dtype=torch.float64)
    y = torch.stack([x[:, 0].sin() * x[:, -1], x.sum(1).cos() + 5], 1)
    return x.to(device, dtype), (y + noise * torch.randn_like(y)).to(device, dtype)


def error(network, x, y):
    return float((network(x).detach() - y).square().mean().sqrt())


@every_method
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_method_minimizes_the_objective(method, bias, weighted, dtype, device):
    x, y = problem(20_000, dtype=dtype, device=device)
    weight = torch.rand(len(x), device=device) * (x[:, 1] > -1) if weighted else None
    network = RBFNetwork.from_centers(x[:64], 2, sigma=1.0, bias=bias)
    report = network.solve(x, y, ridge=0.1, method=method, sample_weight=weight)
    design = reference.layer_output(network.rbf, x).detach().cpu()
    w, b = reference.ridge_solution(design, y, 0.1, weight, bias)
    tolerance = 1e-2 if method == "cg" else 1e-4 if dtype == torch.float32 else 1e-8
    shares = torch.ones(len(x)) if weight is None else weight.cpu()
    assert_close(network(x).cpu()[shares > 0], (design @ w + b)[shares > 0], tolerance)
    expected = ((design @ w + b - y.cpu()).square().mean(1) @ shares.double() / shares.sum()).sqrt()
    assert report.residual == pytest.approx(float(expected), rel=1e-3)
    assert (report.method, report.ridge, report.rank) == (method.replace("auto", "gram"), 0.1, 64)


@pytest.mark.parametrize("sigma", [0.2, 1.0, 5.0, 100.0])
@pytest.mark.parametrize("ridge", [0, 1e-6, "auto"])
@pytest.mark.parametrize("noise", [0.1, 1e-3])
def test_auto_predicts_as_well_as_the_reference(sigma, ridge, noise, dtype, device):
    (x, y), test = (problem(n, 2, noise, dtype, device) for n in (9000, 2000))
    network = RBFNetwork.from_centers(torch.cat([x[:90], x[:10]]), 2, sigma=sigma)
    errors = []
    for method in ("auto", "lstsq"):
        network.solve(x, y, ridge=ridge, method=method)
        errors.append(error(network, *test))
    assert errors[0] < 1.01 * errors[1]


@given(
    st.integers(0, 99), st.sampled_from(["lstsq", "gram"]), st.booleans(), st.sampled_from([0, 1e6])
)
def test_the_solve_ignores_shifts_order_tiles_streaming_and_repeats(seed, method, bias, shift):
    torch.manual_seed(seed)
    (x, y), repeats, order = problem(120), torch.randint(4, (120,)), torch.randperm(120)

    def weights(data, targets=None, offset=0.0, **options):
        network = RBFNetwork.from_centers(x[:9] + offset, 2, sigma=1.0, bias=bias)
        network.solve(data, targets, ridge=0.01, method=method, **options)
        return network.linear.weight

    expected = weights(x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats, 0))
    with tile_budget(1024):
        moved = weights(
            x[order] + shift, y[order] + shift * bias, shift, sample_weight=repeats[order]
        )
    assert_close(moved, expected, 1e-7)
    assert_close(weights(loader(x, y, repeats, shuffle=True)), expected, 1e-9)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_targets_in_extreme_units(scale):
    x, y = problem(20_000, dtype=torch.float32)
    network = RBFNetwork.from_centers(x[:64], 2, sigma=1.0)
    plain, expected = network.solve(x, y), network(x).detach()
    scaled = network.solve(x, y * scale)
    assert_close(network(x).double() / scale, expected, 1e-4)
    assert scaled.residual / scale == pytest.approx(plain.residual, rel=1e-3)


@pytest.mark.parametrize("method", ["auto", "gram"])
def test_repeated_centers(method, dtype):
    x = torch.tensor([[0.0], [0], [1]], dtype=dtype)
    network = RBFNetwork.from_centers(x, sigma=1.0, bias=False)
    assert network.solve(x, [1, 3, 5], ridge=0, method=method).rank == 2
    assert_close(network(x)[:, 0], [2, 2, 5], 1e-6)


def test_defaults_stay_near_a_noisy_line(dtype):
    between = torch.linspace(0.02, 0.98, 500, dtype=dtype)[:, None]
    for seed in range(10):
        x = torch.rand(60, 1, dtype=dtype, generator=torch.Generator().manual_seed(seed))
        network = RBFNetwork(1, 60, dtype=dtype).init_from_data(x, seed=0)
        network.solve(x, 2 * x + 0.1 * torch.randn_like(x))
        assert error(network, between, 2 * between) < 0.12


def test_auto_ridge_is_near_the_best():
    (x, y), test = problem(300, noise=0.5), problem(3000, noise=0)
    network, errors = RBFNetwork.from_centers(x[:150], 2, sigma=1.5), []
    for ridge in ["auto", *np.logspace(-8, 2, 21)]:
        network.solve(x, y, ridge=ridge)
        errors.append(error(network, *test))
    assert errors[0] < 1.1 * min(errors)


@pytest.mark.parametrize("basis", BASES)
def test_ridge_shrinks_the_weights(basis):
    x, y = problem(80)
    network, norms, residuals = RBFNetwork.from_centers(x[:12], 2, basis=basis), [], []
    for ridge in (0, 1e-3, 0.1, 10):
        residuals.append(network.solve(x, y, ridge=ridge).residual)
        norms.append(float(network.linear.weight.detach().norm()))
    assert norms == sorted(norms, reverse=True) and residuals == sorted(residuals)


def test_a_nearly_dead_center_gets_no_huge_weight():
    x, y = problem(200, 1, dtype=torch.float32)
    network = RBFNetwork.from_centers(torch.tensor([[-1.0], [0], [1], [12]]), 2, sigma=1.0)
    network.solve(x, y, ridge=0)
    assert network.linear.weight.abs().max() < 100


def test_a_kept_state_takes_more_rows(device):
    x, y = problem(300, device=device)
    network, whole = (RBFNetwork.from_centers(x[:10], 2) for _ in range(2))
    state = network.least_squares(x[:100], y[:100])
    state.update(network.rbf(x[100:150]), y[100:150]).merge(
        network.least_squares(loader(x[150:], y[150:]))
    )
    assert network.solve(state).ridge == whole.solve(x, y).ridge
    assert_close(network(x), whole(x), 1e-10)
    assert state.n_rows == 300 and state.matrix.shape == (13, 13)


@pytest.mark.parametrize("method", ["lstsq", "gram"])
def test_merged_states_with_large_offsets(method):
    design, y = (
        torch.randn(90, 4, dtype=torch.float64) + 1e5,
        torch.randn(90, dtype=torch.float64) + 1e8,
    )
    parts = [LeastSquares(method=method).update(d, t) for d, t in zip(design.split(2), y.split(2))]
    state = LeastSquares(method=method)
    for part in parts:
        state.merge(part)
    assert_close(state.solve(0.5).weight, reference.ridge_solution(design, y, 0.5)[0], 1e-6)
    with pytest.raises(ValueError, match="row 1, column 0"):
        state.update(design[:2], [0, math.nan])
    assert state.n_rows == 90


def test_lstsq_keeps_digits_on_a_badly_scaled_polynomial():
    """The shape of NIST's Filip problem, against exact rational arithmetic."""
    x = [Fraction(-9 * 16 + 3 * i, 16) for i in range(32)]
    y = [Fraction(round(1024 * math.sin(i)), 1024) for i in range(32)]
    design = sympy.Matrix([[v**p for p in range(11)] for v in x])
    exact = np.array((design.T * design).solve(design.T * sympy.Matrix(y)), dtype=float)
    found = functional.lstsq(np.array(design, dtype=float), np.array(y, dtype=float))
    np.testing.assert_allclose(found, exact, rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 6), (4, 9)])
def test_lstsq_gives_the_shortest_solution(shape, dtype, device):
    a, b = torch.randint(-4, 5, shape).to(device, dtype), torch.randn(shape[0], 2).to(device, dtype)
    a[:, 0], a[:, 1] = 8 * a[:, 2] - a[:, 3], 0
    assert_close(
        functional.lstsq(a, b), torch.linalg.pinv(a.double(), rtol=1e-10) @ b.double(), 1e-6
    )
    assert_close(
        functional.lstsq(a, b, ridge=2.0), reference.ridge_solution(a, b, 2.0, bias=False)[0], 1e-6
    )


def test_many_centers_take_conjugate_gradients(monkeypatch):
    monkeypatch.setattr(choice, "MANY_COLUMNS", 100)
    monkeypatch.setattr(choice, "RIDGE_COLUMNS", 64)
    (x, y), test = problem(8000, dtype=torch.float32), problem(2000, dtype=torch.float32)
    network = RBFNetwork.from_centers(x[:128], 2, sigma=1.2)
    report = network.solve(loader(x, y, batch_size=4000))
    found = error(network, *test)
    network.solve(x, y, ridge=report.ridge, method="lstsq")
    assert report.method == "cg" and found < 1.01 * error(network, *test)


def test_a_solve_that_cannot_fit_is_refused_at_once():
    x = torch.rand(200_000, 1)
    with pytest.raises(MemoryError, match=r"200,000 centres needs about [\d,.]+ GB.*fewer centres"):
        RBFNetwork(1, len(x)).solve(x, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": None}, "y: expected targets"),
        ({"y": torch.ones(5, 2)}, "y: expected 1 outputs"),
        ({"y": torch.ones(4)}, "each of the 5 rows"),
        ({"y": [0, 1, math.inf, 3, 4]}, "inf at row 2"),
        ({"ridge": -1}, "ridge: expected a finite number"),
        ({"method": "qr"}, "method: expected one of"),
        ({"sample_weight": torch.zeros(5)}, "non-zero weight"),
        ({"data": torch.empty(0, 2), "y": torch.empty(0)}, "at least one row"),
    ],
)
def test_a_failed_solve_loses_nothing(arguments, message):
    network = RBFNetwork(2, 3)
    before = network.linear.weight.clone()
    with pytest.raises(ValueError, match=message):
        network.solve(**{"data": torch.randn(5, 2), "y": torch.ones(5)} | arguments)
    assert torch.equal(network.linear.weight, before)


@pytest.mark.parametrize("ridge", [0.0, 1e-3])
@pytest.mark.parametrize("weakest", [1, 1e-3, 1e-6, 0])
def test_a_large_lstsq_has_the_digits_of_qr(weakest, ridge):
    a = torch.randn(4000, 40, dtype=torch.float64)
    a[:, 1] = a[:, 0] + weakest * a[:, 1]
    a *= torch.logspace(-3, 3, 40)
    b = a @ torch.randn(40, 2, dtype=torch.float64) + torch.randn(4000, 2)
    expected = LeastSquares(bias=False).update(a, b).solve(ridge).weight
    assert_close(functional.lstsq(a, b, ridge=ridge), expected, 1e-9)


def test_conjugate_gradients_report_the_residual_of_a_near_perfect_fit():
    x = torch.linspace(0, 1, 600)[:, None]
    y = (9 * x).sin()
    network = RBFNetwork.from_centers(torch.linspace(0, 1, 30), sigma=0.1).requires_grad_(False)
    report = network.solve(x, y, ridge=1e-4, method="cg")
    assert report.residual == pytest.approx(float((network(x) - y).square().mean().sqrt()), 1e-2)


@pytest.mark.parametrize("ridge", [0.1, "auto"])
def test_many_outputs_are_solved_as_the_reference_solves_them(ridge, dtype):
    x, weight = torch.randn(5000, 4, dtype=dtype), torch.rand(5000)
    y = (x @ torch.randn(4, 150, dtype=dtype)).sin() + 100
    networks = [RBFNetwork.from_centers(x[:70], 150, sigma=1.0) for _ in range(2)]
    fast, exact = (
        network.solve(x, y, ridge=ridge, method=method, sample_weight=weight)
        for network, method in zip(networks, ("auto", "lstsq"))
    )
    assert fast.method == "gram" and fast.residual == pytest.approx(exact.residual, 1e-5)
    assert_close(networks[0](x) - 100, networks[1](x) - 100, 1e-3)
