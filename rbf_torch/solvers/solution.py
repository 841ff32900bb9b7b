"""What a solve returns, and the bookkeeping that every method shares."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Directions of the design weaker than this many ε of the strongest are rounding noise. Fitting
# them takes huge cancelling weights, which the dtype that predicts cannot serve.
CUTOFF_IN_EPS = 2.0
# Float64 QR leaves a repeated column a few ε of its own, so the cut-off stays above that.
MIN_CUTOFF = 32 * torch.finfo(torch.float64).eps


@dataclass(frozen=True)
class SolveReport:
    """What a solve did.

    Attributes:
        method: `"lstsq"`, `"gram"` or `"cg"`: the method that gave the weights.
        ridge: The penalty that was used.
        rank: Directions kept above the rounding cut-off. A ridge above it keeps all M.
        residual: The weighted root-mean-square error on the training rows.
        passes: Passes over the data, those of abandoned methods included.
    """

    method: str
    ridge: float
    rank: int
    residual: float
    passes: int = 1


class Solution(NamedTuple):
    """The model `design @ weight + bias`, in float64."""

    weight: Tensor  # (M, T)
    bias: Tensor  # (T,), zero when no bias was fitted
    report: SolveReport


class Summary(NamedTuple):
    """What is known about the rows apart from their second moments."""

    n_rows: float  # those of negligible weight may count as less than one
    total_weight: float
    design_mean: Tensor  # (M,), zero without a bias
    target_mean: Tensor  # (T,), zero without a bias
    has_bias: bool
    eps: float  # of the dtype that will predict
    mean_weight: float = 1.0  # of the rows whose weight is not negligible

    @property
    def cutoff(self) -> float:
        return max(CUTOFF_IN_EPS * self.eps, MIN_CUTOFF)

    def solution(
        self, weight: Tensor, method: str, ridge: float, rank: int, squared_error: Tensor
    ) -> Solution:
        residual = float((squared_error.clamp(min=0).mean() / self.total_weight).sqrt())
        bias = self.target_mean - self.design_mean @ weight
        return Solution(weight, bias, SolveReport(method, ridge, rank, residual))


def remove_null_components(weight: Tensor, null_space: Tensor) -> Tensor:
    """Return the shortest solution that differs from `weight` within `null_space`, `(M, k)`."""
    basis = torch.linalg.qr(null_space).Q
    return weight - basis @ (basis.T @ weight)


def largest_eigenvalue(matrix: Tensor, *, is_gram: bool, extra_row: Tensor | None = None) -> float:
    """Of `AᵀA + rrᵀ`, given `AᵀA` or `A`. Power iteration; a few per cent low at worst."""
    diagonal = matrix.diagonal() if is_gram else matrix.square().sum(0)
    extra = torch.zeros_like(diagonal) if extra_row is None else extra_row
    diagonal = diagonal + extra.square()
    vector = torch.zeros_like(diagonal).index_fill_(0, diagonal.argmax()[None], 1.0)
    length = diagonal.max()
    for _ in range(6):
        image = matrix @ vector if is_gram else (matrix @ vector) @ matrix
        image += extra * (extra @ vector)
        length = image.norm()
        vector = image / length.clamp(min=torch.finfo(length.dtype).tiny)
    return float(length)
