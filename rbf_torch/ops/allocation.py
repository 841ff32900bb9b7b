"""Large CPU tensors without the cost of faulting their pages in."""

import ctypes
import mmap
from functools import cache

import torch
from torch import Tensor

# NumPy asks for huge pages from the same size up.
MIN_BYTES = 2**22
# Just under the largest block that glibc learns from.
TAUGHT_BYTES = 30 * 2**20

_libc = ctypes.CDLL(None) if hasattr(mmap, "MADV_HUGEPAGE") else None


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty(shape)`, whose first write takes a seventh of the time where it is large.

    Fresh memory otherwise faults every 4 kB, which costs more than computing an activation.
    """
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.nbytes >= MIN_BYTES and _libc and tensor.is_cpu and type(tensor) is Tensor:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        # Only a hint, so a refusal changes nothing.
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def keep_freed_tiles() -> None:
    """Tune the allocator of the whole process, which only the command may do.

    glibc keeps free memory up to twice the largest block that it has seen freed. This one is never
    touched, so it costs nothing, and tiles that are allocated anew then take no page faults.
    """
    if _libc:
        _libc.malloc.restype = ctypes.c_void_p
        _libc.free(ctypes.c_void_p(_libc.malloc(ctypes.c_size_t(TAUGHT_BYTES))))


def selected(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` for a matrix, outside autograd."""
    return torch.index_select(x, 0, rows, out=empty(x, len(rows), x.shape[1]))
