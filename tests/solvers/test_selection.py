"""Leave-one-out, greedy growth and variable projection against brute force."""

import math
from pathlib import Path

import pytest
import torch

import rbf_torch
from rbf_torch import LeastSquares, RBFNetwork
from rbf_torch.batches import Batch
from rbf_torch.nn.readout import readout_problem
from rbf_torch.solvers import greedy, leave_one_out
from tests import reference
from tests.reference import assert_close


@pytest.mark.parametrize("bias", [True, False])
def test_leave_one_out_equals_refitting(bias, dtype):
    x, y, weight = (
        torch.randn(25, 2, dtype=dtype),
        torch.randn(25, 2, dtype=dtype),
        torch.rand(25) + 0.1,
    )
    network, rows = RBFNetwork.from_centers(x[:8], 2, sigma=1.0, bias=bias), Batch(x, y, weight)
    with torch.no_grad():
        found = leave_one_out.solve(
            readout_problem(network.rbf, network.linear, [rows], None), rows, 25, 0.1
        )
    design = reference.layer_output(network.rbf, x)
    for row in range(25):
        w, b = reference.ridge_solution(design, y, 0.1, weight * (torch.arange(25) != row), bias)
        assert (found.outputs[row] - (design[row] @ w + b)).abs().max() < 1e-4


@pytest.mark.parametrize("bias", [True, False])
def test_greedy_growth_equals_a_brute_force_search(bias):
    x = torch.randn(60, 2, dtype=torch.float64)
    y, design = torch.stack([x[:, 0].sin(), x.prod(1)], 1), reference.activations(x, x, 0.8)

    def error(columns):
        w, b = reference.ridge_solution(design[:, columns], y, 0.0, bias=bias)
        return float((design[:, columns] @ w + b - y).square().mean())

    expected = []
    for _ in range(8):
        expected.append(min(set(range(60)) - set(expected), key=lambda c: error([*expected, c])))
    normal = LeastSquares(bias=bias, method="gram").update(design, y).normal_equations()
    assert greedy.select(normal, 8).tolist() == expected
    assert greedy.select(normal, 8, goal=1.001 * error(expected[:5])).tolist() == expected[:5]


@pytest.mark.parametrize("unit", [1.0, 1e-4])
def test_variable_projection_finds_the_true_bumps(unit, device):
    x, centers = 10 * torch.rand(400, 1, device=device), torch.tensor([[2.0], [7.0]], device=device)
    y = reference.activations(x, centers, 0.8).float() @ torch.tensor([1.0, -2.0], device=device)
    network = RBFNetwork.from_centers(unit * (centers + 1), sigma=1.5 * unit)
    report = network.refine(reference.loader(unit * x, unit * y, batch_size=400), steps=80, ridge=0)
    assert report.residual < 5e-3 * unit
    assert_close(network.rbf.centers, unit * centers, 2e-3)
    assert_close(network.rbf.sigma, torch.full((2,), 0.8 * unit), 1e-2)


def test_a_failed_refinement_loses_nothing():
    class Spoiling:
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield x, x if self.passes < 8 else x * math.nan

    x, network = torch.randn(50, 1), RBFNetwork(1, 4)
    before = network(x)
    with pytest.raises(ValueError, match="finite"):
        network.refine(Spoiling())
    assert torch.equal(network(x), before)


def few_noisy_rows(n_more):
    """40 rows for 40 centres, and then more rows on the same curve."""
    x = torch.rand(40 + n_more, 1, dtype=torch.float64)
    return reference.activations(x, x[:40], 0.05), x + 0.3 * torch.randn_like(x)


@pytest.mark.parametrize("method", ["lstsq", "gram"])
@pytest.mark.parametrize("unit", [1.0, 1e-20, 1e9])
def test_rows_of_negligible_weight_do_not_sway_the_ridge(method, unit):
    design, y = few_noisy_rows(2000)
    heavy, light = (
        LeastSquares(method=method).update(design[rows], y[rows], torch.full_like(y[rows], weight))
        for rows, weight in ((slice(40), unit), (slice(40, None), 1e-12 * unit))
    )
    expected = heavy.solve("auto").report.ridge
    assert light.merge(heavy).solve("auto").report.ridge == pytest.approx(expected, rel=1e-6, abs=0)
    assert light.summary().n_rows == pytest.approx(40, abs=0.01) and light.n_rows == 2040


def test_uneven_weights_and_a_pinned_row_leave_every_row_counted():
    design, y = few_noisy_rows(60)
    weight = torch.logspace(-1, 1, 100).index_fill(0, torch.tensor(0), 1e6)
    assert LeastSquares().update(design, y, weight).summary().n_rows == 100


def test_a_stored_state_of_format_1_takes_more_rows():
    state = rbf_torch.load(Path(__file__).parents[1] / "stored" / "format1" / "least_squares.pt")
    count, expected = state.n_rows, state.solve("auto").report.ridge
    design, y = torch.rand(500, len(state.design_shift)), torch.rand(500, len(state.target_shift))
    state.update(design.double(), y, torch.full((500,), 1e-12))
    assert state.summary().n_rows == pytest.approx(count)
    assert state.solve("auto").report.ridge == expected
