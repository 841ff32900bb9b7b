"""The rank and the ridge do not depend on rounding, the order of outputs or the weights' scale."""

import numpy as np
import pytest
import torch

from rbf_torch import LeastSquares, RBFNetwork
from rbf_torch.batches import Batch
from rbf_torch.nn.readout import readout_problem
from rbf_torch.solvers import gram, leave_one_out
from tests import reference
from tests.reference import assert_close

EPS = torch.finfo(torch.float64).eps
state_methods = pytest.mark.parametrize("method", ["lstsq", "gram"])


def perturb_rounding(monkeypatch, error_in_eps):
    """Shift the spectrum of every Gram matrix, as another device's arithmetic might."""
    initialize = gram.Normal.__init__

    def initialize_with_error(self, matrix, summary, noise):
        column_count, matrix = len(summary.design_mean), matrix.clone()
        norm = torch.linalg.matrix_norm(matrix[:column_count, :column_count], 2)
        matrix.diagonal()[:column_count] += error_in_eps * EPS * norm
        initialize(self, matrix, summary, noise)

    monkeypatch.setattr(gram.Normal, "__init__", initialize_with_error)


@pytest.mark.parametrize("error_in_eps", [-32, -1, 0, 0.5, 1, 4, 32])
@pytest.mark.parametrize(("row_count", "center_count"), [(3, 2), (400, 12)])
def test_rank_is_independent_of_rounding(
    error_in_eps, row_count, center_count, dtype, device, monkeypatch
):
    perturb_rounding(monkeypatch, error_in_eps)
    x = torch.randn(row_count, 4, dtype=dtype, device=device)
    centers = torch.cat([x[:center_count], x[:1]])
    network = RBFNetwork.from_centers(centers, sigma=1.5, bias=False)
    assert network.solve(x, x[:, 0], ridge=0, method="gram").rank == center_count
    design = reference.activations(x, centers, 1.5).cpu()
    expected = torch.linalg.pinv(design, rtol=1e-10) @ x[:, 0].cpu().double()
    assert_close(network.linear.weight[0], expected, 1e-4)


@state_methods
@pytest.mark.parametrize("bias", [True, False])
def test_rank_is_independent_of_column_units(method, bias):
    design, y = torch.randn(50, 5, dtype=torch.float64), torch.randn(50, 2, dtype=torch.float64)
    expected_weight, expected_bias = reference.ridge_solution(design, y, 0.0, bias=bias)
    scaled = torch.cat([design * torch.logspace(-12, 12, 5).double(), design[:, 2:3]], 1)
    solution = LeastSquares(method=method, bias=bias).update(scaled, y).solve()
    assert solution.report.rank == 5
    expected = design @ expected_weight + expected_bias
    assert_close(scaled @ solution.weight + solution.bias, expected, 1e-6)


def make_problem(output_count):
    x = torch.randn(120, 2, dtype=torch.float64)
    y = (x @ torch.randn(2, output_count, dtype=torch.float64)).sin()
    return x, reference.activations(x, x[:30], 1.0), y + 0.1 * torch.randn_like(y)


@state_methods
def test_auto_ridge_minimizes_generalized_cross_validation(method):
    _, design, y = make_problem(3)
    centered = design - design.mean(0)
    eigenvalues = torch.linalg.svdvals(centered).square()

    def compute_score(ridge):
        weight, bias = reference.ridge_solution(design, y, ridge)
        spare_rows = len(y) - 1 - 1.4 * (eigenvalues / (eigenvalues + ridge)).sum()
        return (design @ weight + bias - y).square().sum(0).log().mean() - 2 * spare_rows.log()

    ridge = LeastSquares(method=method).update(design, y).solve("auto").report.ridge
    assert min(ridge * 10 ** (np.arange(-16, 17) / 4), key=compute_score) == ridge


@state_methods
def test_constant_outputs_do_not_affect_the_ridge(method):
    _, design, y = make_problem(1)
    padded = torch.cat([torch.full((len(y), 40), 0.1, dtype=y.dtype), y], 1)
    expected, actual = (
        LeastSquares(method=method).update(design, targets).solve("auto").report.ridge
        for targets in (y, padded)
    )
    assert actual == expected


def solve_leave_one_out(x, y, ridge):
    network, rows = RBFNetwork.from_centers(x[:30], y.shape[1], sigma=1.0), Batch(x, y)
    with torch.no_grad():
        problem = readout_problem(network.rbf, network.linear, [rows], None)
        return leave_one_out.solve(problem, rows, len(x), ridge)


@pytest.mark.parametrize("output_count", [3, 32, 33, 200])
def test_leave_one_out_selects_the_ridge_from_all_outputs(output_count):
    x, _, y = make_problem(output_count)
    y[:, : output_count // 3] = torch.randn(len(x), output_count // 3)
    result = solve_leave_one_out(x, y, "auto")
    order = torch.randperm(output_count)
    assert_close(
        solve_leave_one_out(x, y[:, order], "auto").outputs, result.outputs[:, order], 1e-9
    )
    errors = [(solve_leave_one_out(x, y, r).outputs - y).norm() for r in np.logspace(-6, 3, 19)]
    assert (result.outputs - y).norm() < 1.01 * min(errors)
