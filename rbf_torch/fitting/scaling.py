"""Transforms of single columns that do not depend on a column's units or offset."""

from typing import Any

import torch
from torch import Tensor, nn

from rbf_torch.ops.precision import (
    cast_like,
    cast_to_float64,
    get_compute_dtype,
    promote_to_float,
    without_autocast,
)
from rbf_torch.ops.rbf import reference

# A column whose range is within this many ε of its magnitude is constant: summing a few dozen
# terms leaves that much rounding error.
CONSTANT_IN_EPS = 16.0
# Scaled values stay within this fraction of their dtype's range, so that products stay finite.
HEADROOM = 1e-8


class Scaler(nn.Module):
    """`z = gain · warp((x − shift) / unit)`, where `warp` is asinh in the `bent` columns.

    `shift` is the sum of its two rows, so that float32 can hold an offset such as 1e9.

    Shape:
        `(*, D)` to `(*, D)`.
    """

    shift: Tensor
    unit: Tensor
    gain: Tensor
    bent: Tensor

    def __init__(self, size: int, bends: bool = False, **factory: Any) -> None:
        super().__init__()
        self.bends = bends
        self.register_buffer("shift", torch.zeros(2, size, **factory))
        self.register_buffer("unit", torch.ones(size, **factory))
        self.register_buffer("gain", torch.ones(size, **factory))
        self.register_buffer("bent", torch.zeros(size, dtype=torch.bool, device=self.unit.device))

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize_columns(x) * self.gain

    def normalize_columns(self, x: Tensor) -> Tensor:
        """Return `z` before the gain, so that a constant column, whose gain is 0, still shows."""
        dtype = get_compute_dtype(self.unit.dtype)
        # Float64 rows lose their offset before they are cast.
        z = ((promote_to_float(x) - self.shift[0].to(dtype)).to(dtype) - self.shift[1]) / self.unit
        # A finite row stays finite, so that a gain of zero or a projection cannot make NaN of it.
        largest = torch.finfo(dtype).max * HEADROOM
        z = z.clamp(-largest, largest)
        return torch.where(self.bent, z.asinh(), z) if self.bends else z

    def inverse(self, z: Tensor) -> Tensor:
        """In the dtype of `z`. A column whose `gain` is 0 comes back as its shift."""
        z = torch.where(self.gain > 0, z / self.gain, 0.0)
        z = torch.where(self.bent, z.sinh(), z) if self.bends else z
        return z * self.unit + self.shift[1] + self.shift[0]


class Ramps(nn.Module):
    """The piecewise-linear encoding of some columns: one ramp from 0 to 1 for each bin, centred.

    Shape:
        `(*, D)` to `(*, column_count · bin_count)`.
    """

    columns: Tensor
    start: Tensor
    slope: Tensor
    mean: Tensor

    def __init__(self, column_count: int, bin_count: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.zeros(column_count, dtype=torch.long))
        for name in ("start", "slope", "mean"):
            self.register_buffer(name, torch.zeros(column_count, bin_count))

    def forward(self, z: Tensor) -> Tensor:
        offsets = z.index_select(-1, self.columns)[..., None] - self.start
        return ((offsets * self.slope).clamp(0, 1) - self.mean).flatten(-2)

    def get_options(self) -> dict[str, int]:
        return {"column_count": len(self.start), "bin_count": self.start.shape[1]}


def fit_ramps(z: Tensor, columns: Tensor, bin_count: int) -> Ramps:
    """Return ramps between the quantiles of `z[:, columns]`. An empty bin gets a slope of 0."""
    with torch.device(z.device):
        ramps = Ramps(len(columns), bin_count).to(z.dtype)
    edges = compute_quantiles(z[:, columns], bin_count).T
    widths = edges.diff()
    is_resolved = widths > torch.finfo(z.dtype).eps * (edges[:, -1:] - edges[:, :1])
    ramps.columns, ramps.start = columns, edges[:, :-1].clone()
    ramps.slope = torch.where(is_resolved, 1 / widths, 0.0).nan_to_num(posinf=0.0)
    ramps.mean = ramps(z).mean(0).view_as(widths)
    return ramps


def project_rows(z: Tensor, projection: Tensor | None) -> Tensor:
    if projection is None:
        return z
    with without_autocast(z.device):
        return reference.linear(z, projection.T)


def make_identity_scaler(size: int, like: Tensor) -> Scaler:
    return Scaler(size, dtype=like.dtype, device=like.device)


def make_scaler(shift: Tensor, unit: Tensor, gain: Tensor, warps: bool, like: Tensor) -> Scaler:
    """Return a scaler with these float64 values, `(D,)` each. A `gain` of 0 marks a constant."""
    is_constant, tiny = gain == 0, torch.finfo(like.dtype).tiny
    # A constant's unit is its value. For zeros, a tiny unit saturates any other value in any units.
    unit = torch.where(is_constant, shift.abs(), unit).clamp(min=tiny)
    bent = torch.where(is_constant, unit == tiny, warps)
    scaler = Scaler(len(shift), bool(bent.any()), dtype=like.dtype, device=like.device)
    coarse = shift.to(like.dtype)
    scaler.shift = cast_like(torch.stack([coarse, (shift - coarse).to(like.dtype)]), like)
    scaler.unit, scaler.gain = cast_like(unit, like), cast_like(gain, like)
    scaler.bent = bent.to(like.device)
    return scaler


def fit_standard_scaler(x: Tensor, weight: Tensor | None, like: Tensor) -> Scaler:
    """Return the scaler that gives each column of `x`, `(N, D)`, mean 0 and variance 1."""
    mean, deviation = compute_moments(x, weight)
    is_varying = find_varying_columns(x).to(mean.device) & (deviation > 0)
    return make_scaler(mean, deviation, is_varying.double(), False, like)


def compute_moments(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and standard deviation of each column, in float64."""
    x = cast_to_float64(x)
    fractions = torch.ones_like(x[:, 0]) if weight is None else cast_to_float64(weight)
    fractions = fractions / fractions.sum()
    mean = x[0] + fractions @ (x - x[0])
    return mean, (fractions @ (x - mean).square_()).sqrt()


def find_varying_columns(x: Tensor) -> Tensor:
    """Return a mask, `(D,)`, of the columns that are not constant."""
    eps = torch.finfo(get_compute_dtype(x.dtype)).eps if x.is_floating_point() else 0.0
    low, high = map(cast_to_float64, x.aminmax(dim=0))
    return high - low > CONSTANT_IN_EPS * eps * high.abs().maximum(low.abs())


def compute_quantiles(x: Tensor, bin_count: int) -> Tensor:
    """Return `bin_count + 1` evenly spaced order statistics of each column, extremes included."""
    ranks = torch.arange(bin_count + 1, device=x.device) * (len(x) - 1) // bin_count
    return x.T.contiguous().sort().values[:, ranks].T


def clip_outlying_cells(x: Tensor) -> Tensor:
    """Return `x` within two spans of each column's central 90%, unless that span is 0."""
    x = promote_to_float(x)
    low, high = compute_quantiles(x, 20)[[1, -2]]
    margin = torch.where(high > low, 2 * (high - low), torch.inf)
    return x.clamp(low - margin, high + margin)
