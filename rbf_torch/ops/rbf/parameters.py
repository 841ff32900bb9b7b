"""The tensors and options that define a set of activations, and their limits."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rbf_torch.basis_functions import Basis
from rbf_torch.ops.precision import Precision, get_compute_dtype

# σ stays above the smallest normal number to this power, where 1 / σ³ is finite.
MIN_SIGMA_POWER = 0.32
# It stays below the inverse of that number to this power, where 1 / σ² does not underflow.
MAX_SIGMA_POWER = 0.45
# A basis that decays is zero from this |u| on. Clamping there keeps ∞ · 0 out of its formula.
MAX_ARGUMENT = 1e36
LOG_TINY = {dtype: math.log(torch.finfo(dtype).tiny) for dtype in (torch.float32, torch.float64)}


def get_log_sigma_range(dtype: torch.dtype) -> tuple[float, float]:
    log_tiny = LOG_TINY[dtype]
    return MIN_SIGMA_POWER * log_tiny, -MAX_SIGMA_POWER * log_tiny


def convert_log_sigma(log_sigma: Tensor) -> Tensor:
    """Return σ in the compute dtype, clamped to `get_log_sigma_range`."""
    dtype = get_compute_dtype(log_sigma.dtype)
    # `hardtanh` is `clamp` with a backward pass of one operation instead of four.
    return F.hardtanh(log_sigma.to(dtype), *get_log_sigma_range(dtype)).exp()


class RBFParameters(NamedTuple):
    """For B independent problems, both tensors and the rows have the leading dimension B."""

    centers: Tensor  # (M, D)
    width: Tensor  # σ or log σ: (1, 1), (M, 1), (1, D) or (M, D). Or whitening matrices, (M, D, D)
    basis: Basis
    normalize: bool = False
    is_log_width: bool = False
    precision: Precision | None = None  # of the torch path; None selects it on each call

    @property
    def sigma(self) -> Tensor:
        return convert_log_sigma(self.width) if self.is_log_width else self.width

    @property
    def has_covariances(self) -> bool:
        return self.width.ndim > self.centers.ndim

    @property
    def is_plain_exponential(self) -> bool:
        """Whether the activations are 2ᵘ, which with its derivative is right at u = −∞."""
        return self.basis.scale < 0 and not (self.normalize or self.basis.is_logarithm)

    @property
    def is_log_softmax(self) -> bool:
        """Whether logarithms are normalised, which the engines leave to their caller."""
        return self.normalize and self.basis.is_logarithm

    @property
    def total_center_count(self) -> int:
        """The number of centres of all problems."""
        return self.centers.numel() // self.centers.shape[-1]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which activations are computed."""
        return get_compute_dtype(self.centers.dtype)

    @property
    def is_wide(self) -> bool:
        """Whether the products for u are in float64."""
        return self.precision in ("wide", "wide_values", "split")
