"""How much is computed at a time, and whether a job fits in memory at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from rbf_torch import checks
from rbf_torch.ops.dispatch import override_setting

# Tiles of 2 to 8 MB stay in a CPU's last cache, and are large enough to hide the cost of a call.
CPU_TILE_BYTES = 2**22
# An accelerator wants few launches. A tile has several temporaries of its own size beside it.
ACCELERATOR_TILE_BYTES = 2**28
FREE_MEMORY_SHARE = 1 / 16

_budget: ContextVar[int | None] = ContextVar("tile_budget", default=None)


@contextmanager
def tile_budget(n_bytes: int) -> Iterator[None]:
    """Within the block, one tile of rows × centres takes about `n_bytes`, in this thread."""
    with override_setting(_budget, checks.check_integer("n_bytes", n_bytes)):
        yield


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return int(psutil.virtual_memory().available)


def get_tile_bytes(device: torch.device) -> int:
    if (budget := _budget.get()) is not None:
        return budget
    if device.type == "cpu":
        return CPU_TILE_BYTES
    # Asking torch's allocator what it has cached is slow, and needless while this much is free.
    plenty = ACCELERATOR_TILE_BYTES / FREE_MEMORY_SHARE
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] >= plenty:
        return ACCELERATOR_TILE_BYTES
    share = int(get_free_bytes(device) * FREE_MEMORY_SHARE)
    # A power of two, so that sums do not change their order with every change in free memory.
    return min(ACCELERATOR_TILE_BYTES, max(CPU_TILE_BYTES, 2 ** share.bit_length() // 2))


def get_tile_row_count(
    width: int, dtype: torch.dtype, device: torch.device, at_least: int = 1
) -> int:
    """Rows of `width` elements in a tile: a power of two, so that threads share it evenly."""
    rows = get_tile_bytes(device) // (max(width, 1) * dtype.itemsize)
    return max(2 ** (rows * 3 // 2).bit_length() // 2, at_least if _budget.get() is None else 1)


def make_row_slices(
    count: int, width: int, dtype: torch.dtype, device: torch.device, at_least: int = 1
) -> list[slice]:
    small = _budget.get() is None and count * width * dtype.itemsize <= CPU_TILE_BYTES
    step = max(count, 1) if small else get_tile_row_count(width, dtype, device, at_least)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def has_memory_for(n_bytes: int, device: torch.device) -> bool:
    if n_bytes <= ACCELERATOR_TILE_BYTES:
        return True
    # Asking torch's allocator what it has cached is slow, so the driver is asked first.
    if device.type == "cuda" and n_bytes <= torch.cuda.mem_get_info(device)[0]:
        return True
    return n_bytes <= get_free_bytes(device)


def require_memory(n_bytes: int, device: torch.device, job: str, remedy: str) -> None:
    """Refuses a job that cannot fit, before any work is done."""
    if not has_memory_for(n_bytes, device):
        raise MemoryError(
            f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory on {device}, "
            f"and {get_free_bytes(device) / 1e9:,.1f} GB is free. {remedy}."
        )


def fits_on(device: torch.device, x: torch.Tensor) -> bool:
    """Whether `x` can stay on `device` and leave room to work, or has to be streamed there."""
    return x.device == device or device.type != "cuda" or 2 * x.nbytes <= get_free_bytes(device)
