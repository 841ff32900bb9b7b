"""The life cycle of online centres: decay of their weights, and reseeding of unused ones.

Nothing here reads a value, so that an update never makes the host wait for a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.cluster.rows import Points
from rbf_torch.distributed import Group
from rbf_torch.ops.precision import cast_to_float64, get_float64_device

# The weight of a centre that a first batch had no row for. It is below any `min_cluster_weight`.
UNSEEDED = -1.0
# A centre whose weight equals the minimum must not be reseeded because of rounding.
WEIGHT_TOLERANCE = 1e-9
# A sine of this frequency and amplitude, modulo 1, is a uniform hash of few operations.
HASH_FREQUENCY, HASH_AMPLITUDE = 12.9898, 43_758.5453
# Keys are spaced by an irrational number, so that no two passes hash the same arguments.
KEY_SPACING = 1000 * math.sqrt(2)
SEED_COUNT = 2**24


def check_decay(decay: Any, lr: float | None) -> float | None:
    if decay is None:
        return None
    if lr is not None:
        remedy = "Both set the size of a step, so pass one of them"
        raise checks.make_argument_error("decay", f"None beside lr={lr}", repr(decay), remedy)
    if (value := checks.check_number("decay", decay, maximum=1.0)) == 1:
        remedy = "Pass None to forget nothing"
        raise checks.make_argument_error("decay", "a number below 1", repr(decay), remedy)
    return value


def compute_decay_factors(decay: float | None, pass_count: Any) -> tuple[Any, Any]:
    """Return the factor of the old cluster weights in a pass, and the divisor of the new totals.

    With `decay`, a cluster's weight is the moving average of its weight in each pass. It is
    corrected for its start at zero, as Adam's moments are. Otherwise it is their plain sum.
    """
    if decay is None:
        return 1.0, 1.0
    factor = decay * (1 - decay**pass_count) / (1 - decay)
    return factor, factor + 1


def make_key(seed: int | None, pass_index: int | Tensor) -> Any:
    """Return the key of one pass. A generator would need `pass_index` on the host."""
    return (pass_index + (seed or 0) % SEED_COUNT * math.pi) * KEY_SPACING


def hash_permutation(key: Any, count: int, device: torch.device) -> Tensor:
    index = torch.arange(count, device=get_float64_device(device))
    return hash_uniform(index, key).argsort(stable=True).to(device)


def hash_uniform(index: Tensor, key: Any) -> Tensor:
    """Return a float64 number in [0, 1) for each of `index`. `key` may be on the device."""
    return (index.double() + key).mul_(HASH_FREQUENCY).sin_().mul_(HASH_AMPLITUDE).remainder_(1)


def reseed_unused_centers(
    centers: Tensor, mass: Tensor, points: Points, min_weight: float, key: Any, group: Group
) -> tuple[Tensor, Tensor]:
    """Move the centres, `(1, k, D)`, whose `mass` is below `min_weight` onto different rows.

    Rows are drawn in proportion to their weight. If they are too few, `mass` decides.
    """
    center_count, x = mass.shape[1], points.x[0]
    weight = points.weighted(mass.new_ones(1, len(x)))[0]
    # Rows of weight 0 take no number, so that they do not change which others are drawn.
    index = (weight > 0).cumsum(0)
    if group is not None:
        index = index * distributed.get_world_size(group) + distributed.get_rank(group)
    # In an exponential race, the first to arrive are a weighted sample without replacement.
    arrivals = hash_uniform(index, key).log_().abs_() / weight
    arrivals, index = arrivals.topk(min(center_count, len(x)), largest=False)
    candidates = torch.cat([arrivals[:, None], cast_to_float64(x[index.to(x.device)])], 1)
    if group is not None:
        padding = 0, 0, 0, center_count - len(candidates)
        candidates = torch.nn.functional.pad(candidates, padding, value=torch.inf)
        candidates = distributed.gather_tensors(group, candidates)
        candidates = candidates[candidates[:, 0].argsort(stable=True)[:center_count]]
    target_mass, targets = (part[: len(candidates)] for part in mass[0].sort(stable=True))
    is_unused = target_mass < min_weight * (1 - WEIGHT_TOLERANCE)
    is_moved = is_unused & (candidates[:, 0] < torch.inf)
    seeds = torch.where(is_moved[:, None], candidates[:, 1:], centers[0, targets])
    seed_mass = torch.where(is_moved, min_weight, target_mass)
    return centers.index_copy(1, targets, seeds[None]), mass.index_copy(1, targets, seed_mass[None])
