"""Rank-one updates of a least-squares solution, in Potter's square-root form."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.solvers import triangle
from rbf_torch.solvers.state import LeastSquares

# Forgetting shrinks the ridge inside the factor along with the rows. So that ridge starts this many
# times too large, and the factor expires when it is this many times too small.
RIDGE_DRIFT = 1.4
# `solve` corrects for the drift until this fraction of one row's change is left.
TOLERANCE = 1e-7
# The factor also expires after this many rows for each column, so that rounding cannot add up.
ROWS_PER_COLUMN = 4


@dataclass
class InverseFactor:
    """S with `scale · S Sᵀ = (Gram matrix + inner_ridge)⁻¹`, in the columns of `LeastSquares`."""

    matrix: Tensor  # S, (K, K), for [1, design − design_shift]; the 1 only with a bias
    inner_weight: Tensor  # (T, K): the solution with `inner_ridge`
    design_shift: Tensor
    target_shift: Tensor
    ridge: float
    forgetting_factor: float
    remaining_rows: float
    scale: float = 1.0
    correction: Tensor | None = None  # the last solution, minus its `inner_weight`

    @classmethod
    def from_state(cls, state: LeastSquares, ridge: float, forgetting_factor: float) -> Self | None:
        """Return `None` if the rows and the ridge leave a direction undetermined."""
        size = len(state.matrix) - len(state.target_shift)
        identity = torch.eye(
            size, len(state.matrix), dtype=torch.float64, device=state.matrix.device
        )
        drift = RIDGE_DRIFT if forgetting_factor < 1 else 1.0
        r = triangle.absorb(state.matrix, identity[int(state.bias) :] * math.sqrt(drift * ridge))
        inverse = torch.linalg.solve_triangular(r[:size, :size], identity[:, :size], upper=True)
        magnitude = (
            state.matrix[:, :size].norm() + state.matrix[0, 0].abs() * state.design_shift.norm()
        )
        # At a higher condition number, the state's own solve has to decide the rank.
        if not inverse.abs().max() * magnitude < 1e11:
            return None
        lifetime = (
            -2 * math.log(RIDGE_DRIFT) / math.log(forgetting_factor)
            if forgetting_factor < 1
            else math.inf
        )
        weight = (inverse @ r[:size, size:]).T.contiguous()
        shifts = state.design_shift, state.target_shift
        return cls(
            inverse,
            weight,
            *shifts,
            ridge,
            forgetting_factor,
            min(lifetime, ROWS_PER_COLUMN * size),
        )

    def can_add(self, row_count: int) -> bool:
        """Return whether the factor lasts for so many rows, and is faster than a new one."""
        return row_count <= min(self.remaining_rows, 8 + len(self.matrix) // 4)

    def add_rows(self, design: Tensor, y: Tensor) -> None:
        rows = cast_to_float64(design) - self.design_shift
        rows = torch.nn.functional.pad(rows, (len(self.matrix) - rows.shape[1], 0), value=1.0)
        for row, target in zip(rows, y - self.target_shift):
            self.scale /= self.forgetting_factor
            projection = row @ self.matrix
            direction = self.matrix @ projection
            variance = 1 + self.scale * float(projection @ projection)
            self.inner_weight.addr_(
                target - self.inner_weight @ row, direction, alpha=self.scale / variance
            )
            self.matrix.addcmul_(
                direction[:, None], projection, value=-self.scale / (variance + math.sqrt(variance))
            )
        self.remaining_rows -= len(rows)

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the weights `(M, T)` and the bias `(T,)` for `ridge`."""
        weight, first = self.inner_weight, len(self.matrix) - len(self.design_shift)
        if self.forgetting_factor < 1 and self.ridge:
            weight = self._correct_ridge(first)
        bias = self.target_shift + weight[:, :first].sum(1) - weight[:, first:] @ self.design_shift
        return weight[:, first:].T, bias

    def _correct_ridge(self, first: int) -> Tensor:
        """Solve `w + (ridge − inner_ridge) · scale · S Sᵀ w = inner_weight` by Richardson's method.

        The columns before `first` have no penalty. The operator's spectrum lies from 1 to `ratio`.
        """
        ratio, penalized = self.scale / RIDGE_DRIFT, self.matrix[first:]
        rate, step = abs(ratio - 1) / (ratio + 1), 2 / (ratio + 1)
        gain = self.ridge * (self.scale - RIDGE_DRIFT)
        weight = self.inner_weight + (0 if self.correction is None else self.correction)
        for _ in range(math.ceil(math.log(TOLERANCE) / math.log(max(rate, TOLERANCE)))):
            weight.lerp_(
                torch.addmm(
                    self.inner_weight, weight[:, first:] @ penalized, self.matrix.T, alpha=-gain
                ),
                step,
            )
        self.correction = weight - self.inner_weight
        return weight
