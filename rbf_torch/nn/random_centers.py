"""Where centres start before there is data."""

import math

import torch.nn.functional as F
from torch import Tensor

# Independent centres in many dimensions are all equally far apart. An encoder then sends each class
# to a single one, and two classes that pick the same never part: up to 30 points were lost on
# digits at 1,024 features. Centres that share a few directions have neighbours.
START_DIRECTIONS = 12
# The rest of the variance is in every direction, so that a solve on such centres sees them all.
OWN_VARIANCE = 0.05


def draw_centers(centers: Tensor) -> None:
    """In place. Each entry is standard normal, but most variance lies in shared directions."""
    *group_shape, center_count, feature_count = centers.normal_().shape
    if feature_count > START_DIRECTIONS:
        directions = centers.new_empty(*group_shape, START_DIRECTIONS, feature_count).normal_()
        coordinates = centers.new_empty(*group_shape, center_count, START_DIRECTIONS).normal_()
        shared = coordinates @ F.normalize(directions, dim=-2)
        centers.mul_(math.sqrt(OWN_VARIANCE)).add_(shared, alpha=math.sqrt(1 - OWN_VARIANCE))
