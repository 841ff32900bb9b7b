"""Likelihood terms and leave-group-out outputs, against their definitions in float64."""

import pytest
import torch

from rbf_torch.batches import Batch
from rbf_torch.solvers import leave_one_out
from rbf_torch.solvers.gaussian_process import compute_likelihood_terms
from rbf_torch.solvers.problem import Problem
from tests import reference
from tests.reference import assert_close


def test_likelihood_terms_and_their_gradients():
    root, y = torch.randn(6, 9, dtype=torch.float64), torch.randn(6, 2, dtype=torch.float64)
    covariance = root @ root.T
    expected = covariance.inverse() @ y, covariance.inverse().diagonal(), covariance.logdet()
    torch.testing.assert_close(compute_likelihood_terms(covariance, y), expected)
    assert torch.autograd.gradcheck(
        lambda r: compute_likelihood_terms(r @ r.T, y), root.requires_grad_()
    )
    assert compute_likelihood_terms(-covariance, y)[2].isnan()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_fold_is_predicted_by_a_solve_without_it(dtype):
    rows = Batch(
        torch.randn(30, 5, dtype=dtype), torch.randn(30, 2, dtype=dtype), torch.rand(30) + 0.1
    )
    folds = torch.tensor([[0, 1, 2, 3], [4, -1, -1, -1], [5, 6, 7, -1]])
    problem = Problem(
        [rows], lambda x, _: [(slice(None), x.clone())], torch.eye(5, dtype=dtype), True, None, 2
    )
    outputs = leave_one_out.solve(problem, rows.take(slice(8)), 30, 0.3, folds).outputs
    for fold in (fold[fold >= 0] for fold in folds):
        weight = rows.weight.double().index_fill(0, fold, 0)
        w, b = reference.ridge_solution(rows.x.double(), rows.y.double(), 0.3, weight)
        assert_close(outputs[fold], rows.x[fold].double() @ w + b, 1e-5)
