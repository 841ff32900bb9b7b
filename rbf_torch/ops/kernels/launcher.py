"""Launches Triton kernels with little host time, and compiles them once for all sizes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The compiler refuses a product with a shorter inner dimension.
MIN_DEPTH = 16
# Four programs for each of an H100's 132 multiprocessors. The number is the same on every GPU, so
# that the order of the sums is too.
TARGET_PROGRAM_COUNT = 528


class BlockConfig(NamedTuple):
    outer: int  # points that one program owns
    inner: int  # points that it reads in one iteration
    num_warps: int = 4
    num_stages: int = 3

    @property
    def options(self) -> dict[str, int]:
        # Triton 3.9 announces that fusing multiplications and additions will be off by default.
        return {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": True,
        }


class Kernel:
    """A kernel whose compiled variant depends only on its constants and its tensors' dtypes.

    Triton inspects every argument of every launch to select a variant, which takes longer than a
    small kernel runs. Here integers are never specialised, and tensors are aligned to 16 bytes
    unless they are named in `unaligned`, so a variant is looked up directly.
    """

    def __init__(self, function: Callable[..., None], unaligned: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.name, self.parameter_names = function.__name__, [p.name for p in parameters]
        integers = [p.name for p in parameters if isinstance(p.annotation, tl.dtype)]
        self.function = triton.jit(
            function, do_not_specialize=integers, do_not_specialize_on_alignment=unaligned
        )
        self._variants: dict[tuple[Any, ...], Any] = {}

    def launch(
        self,
        grid: tuple[int, int, int],
        config: BlockConfig,
        tensors: tuple[Any, ...],
        scalars: tuple[Any, ...],
        constants: tuple[Any, ...] = (),
    ) -> None:
        """The kernel's parameters are `tensors`, `scalars`, `constants`, `OUTER` and `INNER`."""
        device = tensors[0].get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(grid, config, tensors, scalars, constants)
        key = (device, config, constants, *[t if t is None else t.dtype for t in tensors])
        arguments = (*scalars, *constants, config.outer, config.inner)
        if (variant := self._variants.get(key)) is not None:
            variant[grid](*[t if t is None else t.data_ptr() for t in tensors], *arguments)
        else:
            self._variants[key] = self.function[grid](*tensors, *arguments, **config.options)


def define_kernel(*unaligned: str) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, unaligned)


def align_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` or a copy that is contiguous and starts at a multiple of 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def count_blocks(size: int, block_size: int) -> int:
    # `triton.cdiv` takes microseconds a call.
    return -(-size // block_size)


def pad_size(size: int, max_block_size: int) -> int:
    """Round `size` up to a power of two of at least 16, or to a multiple of `max_block_size`."""
    block_size = min(max(1 << (size - 1).bit_length(), MIN_DEPTH), max_block_size)
    return count_blocks(size, block_size) * block_size


def split_range(size: int, block_size: int, program_count: int, min_blocks: int) -> tuple[int, int]:
    """Return the count and size of the splits of `size` that let `program_count` fill a GPU."""
    split_count = max(TARGET_PROGRAM_COUNT // program_count, 1)
    split_size = max(count_blocks(size, split_count * block_size), min_blocks) * block_size
    return count_blocks(size, split_size), split_size
