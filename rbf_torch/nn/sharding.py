"""Read and write whole tensors, including those that `fully_shard` has split over the ranks."""

from typing import Any

import torch
from torch import Tensor


def gather_shards(tensor: Any) -> Tensor:
    """Return all the values of `tensor`, detached. For a `DTensor` this is a collective."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


@torch.no_grad()
def copy_values(destination: Any, values: Tensor) -> None:
    """Write `values` in place. A `DTensor` receives the values of the first rank."""
    values = values.to(destination.dtype)
    if is_sharded(destination):
        from torch.distributed.tensor import distribute_tensor

        values = values.expand(destination.shape).contiguous()
        values = distribute_tensor(values, destination.device_mesh, destination.placements)
    destination.copy_(values)


def is_sharded(tensor: Tensor) -> bool:
    # Importing `DTensor` for `isinstance` would slow the first use of every layer.
    return hasattr(tensor, "device_mesh")
