"""Reductions over a process group. Without a group they do nothing.

Those that run a block or a function also tell the other ranks if it fails, so that they raise
instead of waiting for ever. That makes the host wait for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

# A ProcessGroup, a `DeviceGroup` or None. Builds without torch.distributed lack the first type.
Group = Any


class DeviceGroup(NamedTuple):
    """A process group, and the device through which this rank exchanges objects."""

    process_group: Any
    device: torch.device


def bind_device(group: Group, device: torch.device) -> Group:
    """Return `group` with its collectives on `device`, which is that of the model.

    NCCL exchanges objects through the current device. That is the first GPU on every rank unless
    the program has selected another, and NCCL refuses two ranks on one GPU.
    """
    if group is None or device.type == "cpu":
        return group
    return DeviceGroup(_get_process_group(group), device)


def select_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which `device`, if it is a GPU, is this thread's current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def get_rank(group: Group) -> int:
    return 0 if group is None else dist.get_rank(_get_process_group(group))


def get_world_size(group: Group) -> int:
    return 1 if group is None else dist.get_world_size(_get_process_group(group))


@contextmanager
def all_reduce_sum(group: Group, first: Tensor, *others: Tensor) -> Iterator[None]:
    """The body adds this rank's share into the tensors; one reduction then sums them in place."""
    if group is None:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    *totals, failure_count = sum_tensors(
        group, first, *others, first.new_tensor(failure is not None)
    )
    if failure_count > 0:
        _exchange_outcomes(bind_device(group, first.device), None, failure)
    for tensor, total in zip((first, *others), totals):
        tensor.copy_(total)


def sum_tensors(group: Group, *tensors: Tensor) -> list[Tensor]:
    """Return the sums of `tensors` over the ranks, from one reduction."""
    if group is None:
        return list(tensors)
    packed = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(packed, group=_get_process_group(group))
    totals = packed.split([tensor.numel() for tensor in tensors])
    return [total.view(tensor.shape) for tensor, total in zip(tensors, totals)]


def gather_tensors(group: Group, tensor: Tensor) -> Tensor:
    """Concatenate every rank's `tensor`, which has the same shape on all, in rank order."""
    parts = [torch.empty_like(tensor) for _ in range(get_world_size(group))]
    dist.all_gather(parts, tensor.contiguous(), group=_get_process_group(group))
    return torch.cat(parts)


def gather_results[T](group: Group, compute: Callable[[], T]) -> list[T]:
    """What `compute` returns on each rank, in rank order. Tensors in it should be on the CPU."""
    if group is None:
        return [compute()]
    try:
        result = compute()
    except Exception as error:
        return _exchange_outcomes(group, None, error)
    return _exchange_outcomes(group, result, None)


def run_on_all_ranks[T](group: Group, compute: Callable[[], T]) -> T:
    """This rank's own result of `compute`, once it has succeeded on every rank."""
    results: list[T] = []
    gather_results(group, lambda: results.append(compute()))
    return results[0]


def broadcast_result[T](group: Group, compute: Callable[[], T], device: torch.device) -> T:
    """Runs `compute` on the first rank alone, and gives every rank its result.

    That is a tensor, a module, a plain value, or a tuple of them.
    """
    if group is None:
        return compute()
    group = bind_device(group, device)
    first = gather_results(
        group, lambda: _move_to_device(compute(), "cpu") if get_rank(group) == 0 else None
    )[0]
    return _move_to_device(first, device)


def _get_process_group(group: Group) -> Any:
    return group.process_group if isinstance(group, DeviceGroup) else group


def _move_to_device(value: Any, device: Any) -> Any:
    if type(value) is tuple:
        return tuple(_move_to_device(part, device) for part in value)
    return value.to(device) if isinstance(value, Tensor | torch.nn.Module) else value


def _exchange_outcomes(group: Group, result: Any, failure: Exception | None) -> list[Any]:
    outcomes: list[Any] = [None] * get_world_size(group)
    message = None if failure is None else f"{type(failure).__name__}: {failure}"
    with select_device(group.device) if isinstance(group, DeviceGroup) else nullcontext():
        dist.all_gather_object(outcomes, (result, message), group=_get_process_group(group))
    if failure is not None:
        raise failure
    for index, (_, message) in enumerate(outcomes):
        if message is not None:
            raise RuntimeError(f"Rank {index} failed with {message}")
    return [result for result, _ in outcomes]
