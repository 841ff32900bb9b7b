"""A change of basis that turns a ridge into a penalty on a kernel expansion's norm."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from rbf_torch.ops.precision import cast_like, cast_to_float64, full_precision
from rbf_torch.solvers.problem import Problem
from rbf_torch.solvers.solution import Solution


class Whitening:
    """With `K = L Lᵀ` the design of the landmarks, `problem` has the design `Φ L⁻ᵀ`.

    Its ridge then penalises `wᵀ K w`, so its solution is the mean of a Gaussian process whose
    inducing points are the landmarks. Unless `is_enabled`, nothing changes.
    """

    def __init__(self, problem: Problem, is_enabled: bool) -> None:
        self.problem, self._original = problem, problem
        self._factor: Tensor | None = None
        if not is_enabled:
            return
        points = problem.landmarks
        kernel = torch.cat([tile.clone() for _, tile in problem.design(points, len(points))])
        matrix = cast_to_float64(kernel)
        # The jitter exceeds the rounding error of K, and keeps the weights small enough to serve.
        jitter = 4 * problem.eps * len(points)
        while True:
            matrix.diagonal().add_(jitter)
            factor, failure = torch.linalg.cholesky_ex(matrix)
            if not failure or jitter > 1:
                break
            jitter *= 16
        self._factor = cast_like(factor, kernel)
        self.problem = copy.copy(problem)
        self.problem.design = self._compute_design

    def restore_solution(self, solution: Solution) -> Solution:
        """Return a solution of `problem` as weights on the original design."""
        if self._factor is None:
            return solution
        factor = cast_to_float64(self._factor)
        weight = torch.linalg.solve_triangular(factor.T, solution.weight, upper=True)
        return solution._replace(weight=weight)

    def _compute_design(self, x: Tensor, min_row_count: int) -> Iterator[tuple[slice, Tensor]]:
        assert self._factor is not None
        for rows, tile in self._original.design(x, min_row_count):
            with full_precision(tile.device):
                whitened = torch.linalg.solve_triangular(self._factor, tile.T, upper=False).T
            yield rows, whitened
