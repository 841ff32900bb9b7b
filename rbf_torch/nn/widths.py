"""Rules for the width σ."""

import math
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.ops.neighbors.metrics import nearest
from rbf_torch.ops.neighbors.search import squared_distances
from rbf_torch.ops.precision import cast_to_float64

SIGMA_PER = ("layer", "center", "feature", "center_feature", "center_covariance")

# Unit-variance rows lie about √(2D) from such centres, which gives activations near exp(−4).
DEFAULT_SHARE = 0.5
# A width from data is this share of the geometric mean of the centres' spacing and the data's
# extent: near the extent in many dimensions, and a few spacings in one or two.
DATA_SHARE = 0.7
# Wider than this many spacings, the design gains no rank that float32 could use.
MAX_SPACINGS = 2.5
# A centre's spacing is the distance to this neighbour. The nearest is often close by mere chance.
NEIGHBOR = 4
# Rows and centres that are looked at to measure the extent.
PROBES = 256
# A centre this near a row, relative to the median distance, is that row after rounding.
COINCIDENT_FRACTION = 1e-5
# Neighbours are searched within the leaves of a k-d tree, so the cost is linear in the centres.
LEAF_SIZE = 4096
# Rows whose distance to the nearest centre is measured. Their median needs few, so with many
# centres their number falls to keep the pairs within MEASURED_PAIRS.
MAX_MEASURED_ROWS, MIN_MEASURED_ROWS, MEASURED_PAIRS = 2048, 64, 2**24


def get_shape(sigma_per: str, center_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the widths for centres `(M, D)` or `(G, M, D)`."""
    if sigma_per == "layer":
        return ()
    if sigma_per == "feature":
        return (*center_shape[:-2], center_shape[-1])
    return center_shape[:-1] if sigma_per == "center" else center_shape


def convert_sigma(value: Any, sigma_per: str, center_shape: tuple[int, ...]) -> Tensor:
    """Return a float64 copy of a user's widths that broadcasts to their shape."""
    sigma, shape = (
        convert_to_tensor("sigma", value).cpu().double(),
        get_shape(sigma_per, center_shape),
    )
    checks.check_widths(sigma)
    if sigma.numel() == 1:
        return sigma.reshape(()).clone()
    # Widths without the axis of the groups are shared by them.
    has_axes = sigma.ndim in (len(shape), len(get_shape(sigma_per, center_shape[-2:])))
    if has_axes and all(size in (1, full) for size, full in zip(sigma.shape[::-1], shape[::-1])):
        return sigma.clone()
    expected = f"a number or shape {shape}, for sigma_per={sigma_per!r}"
    raise checks.make_argument_error(
        "sigma", expected, tuple(sigma.shape), "Change sigma or sigma_per"
    )


def default_width(in_features: int) -> float:
    return DEFAULT_SHARE * math.sqrt(in_features)


def from_data(centers: Tensor, x: Tensor, sigma_per: str) -> Tensor:
    """Gaussian widths for `centers`, `(M, D)`, among the rows `x`, `(N, D)`. Always positive.

    Both may have a leading dimension of groups.
    """
    if centers.ndim == 3:
        widths = torch.stack([from_data(*group, sigma_per) for group in zip(centers, x)])
        return widths.median() if sigma_per == "layer" else widths
    centers, x = cast_to_float64(centers), cast_to_float64(x)
    units = _feature_units(x) if sigma_per not in ("layer", "center") else centers.new_ones(())
    widths = _per_center(centers / units, x / units)
    if "center" not in sigma_per:
        return widths.median() * units
    return widths if sigma_per == "center" else widths[:, None] * units


def extent(centers: Tensor, x: Tensor) -> Tensor:
    """The median distance between a row and a centre, leaving out those that coincide."""
    rows, points = (p[:: -(-len(p) // PROBES)] for p in (x, centers))
    distances = torch.cdist(rows, points, compute_mode="donot_use_mm_for_euclid_dist")
    distances = distances[distances > COINCIDENT_FRACTION * distances.median()]
    return _positive_median(distances, math.sqrt(x.shape[1]))


def _per_center(centers: Tensor, x: Tensor) -> Tensor:
    overall = extent(centers, x)
    row_count = min(max(MEASURED_PAIRS // len(centers), MIN_MEASURED_ROWS), MAX_MEASURED_ROWS)
    x = x[:: -(-len(x) // row_count)]
    gaps = _measure_spacing(centers)
    # In many dimensions K-means' centres huddle, and rows lie farther from them than they do
    # from each other.
    reach = _distance_to_nearest(x, centers, 1).median()
    typical = _positive_median(gaps, float(overall)).maximum(reach)
    spacing = gaps.maximum(typical)
    return (DATA_SHARE * (spacing * overall).sqrt()).minimum(MAX_SPACINGS * spacing)


def _measure_spacing(centers: Tensor) -> Tensor:
    """Return each centre's distance to its `NEIGHBOR`-th neighbour in its leaf, `(M,)`."""
    if len(centers) <= LEAF_SIZE:
        return _distance_to_nearest(centers, centers, min(NEIGHBOR + 1, len(centers)))
    order = centers[:, centers.var(0).argmax()].argsort(stable=True)
    spacing = torch.cat([_measure_spacing(centers[half]) for half in order.chunk(2)])
    return spacing[order.argsort()]


def _distance_to_nearest(x: Tensor, centers: Tensor, place: int) -> Tensor:
    labels = nearest(x[None], centers[None], place)[-1]
    return squared_distances(x[None], centers[None], labels)[0].sqrt()


def _positive_median(values: Tensor, fallback: float) -> Tensor:
    positive = values[values > 0]
    # Of two middle values, the upper.
    return -positive.neg().median() if len(positive) else values.new_tensor(fallback)


def _feature_units(x: Tensor) -> Tensor:
    # Subtracting a row makes a constant column exactly zero.
    spread = (x - x[0]).std(0, correction=0)
    return torch.where(spread > 0, spread, _positive_median(spread, 1.0))
