"""Which arithmetic distances need, and how to get it whatever torch's global settings say."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from rbf_torch.basis_functions import Basis

# "product": ‖x‖² + ‖c‖² − 2x·c as one matrix product. "wide": that product in float64.
# "wide_values": likewise, but its gradients need only float32. "split": three float64 products,
# the largest of them exact. "direct": differences, which are right at any scale but cost D passes.
Precision = Literal["product", "wide_values", "wide", "split", "direct"]

# The product's error in r² is about ε · spread, with spread = max ‖c − mean‖² / σ². These limits
# keep activations within about 5e-5 in float32 (at the farthest centre) and 1e-11 in float64.
MAX_FLOAT32_SPREAD = 512.0
MAX_FLOAT64_SPREAD = 5e4
MAX_WIDE_SPREAD = 1e10
# At a cusp the error is the square root of that in r².
MAX_WIDE_CUSP_SPREAD = 1e6
# The torch functions whose float32 results the TF32 and bfloat16 settings round.
PRODUCT_NAMES = frozenset(
    ("mm", "bmm", "mv", "matmul", "__matmul__", "addmm", "addmm_", "baddbmm", "baddbmm_")
)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision cannot hold squared distances, and integer differences wrap."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def promote_to_float(x: Tensor) -> Tensor:
    """`x` in a dtype from which a float can be subtracted without losing digits of `x`."""
    if x.is_floating_point():
        return x
    return x.double() if x.dtype.itemsize >= 4 and not x.is_mps else x.float()


def get_float64_device(device: torch.device) -> torch.device:
    """Where float64 work for tensors on `device` is done."""
    return torch.device("cpu") if device.type == "mps" else device


def cast_to_float64(x: Tensor) -> Tensor:
    return (x.cpu() if x.is_mps else x).double()


def cast_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` with the dtype and device of `like`. It is cast first, for devices without float64."""
    return x.to(like.dtype).to(like.device) if like.is_mps else x.to(like.device, like.dtype)


def is_traced(*tensors: Tensor) -> bool:
    """Whether a compiler, an exporter or a transform is watching, so only plain ops will do."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(_has_no_values(tensor) for tensor in tensors)
    )


def is_compiled() -> bool:
    """Whether `torch.compile` alone is tracing, so that the graph may call custom operators."""
    return (
        torch.compiler.is_compiling()
        and not _is_exporting()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _has_no_values(tensor: Tensor) -> bool:
    return (
        tensor.is_meta
        or isinstance(tensor, torch._subclasses.FakeTensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def select_precision(offsets: Tensor, basis: Basis) -> Precision:
    """Return the cheapest arithmetic that is right for centres at `offsets` from their mean.

    `offsets` is `(*, M, D)`, in units of each centre's width.
    """
    radius = float(torch.linalg.vector_norm(offsets, dim=-1).max())
    spread = radius * radius
    if offsets.dtype == torch.float64:
        return "product" if spread <= MAX_FLOAT64_SPREAD else "direct"
    if spread <= MAX_FLOAT32_SPREAD and not basis.cusp:
        return "product"
    if offsets.is_mps or not spread <= (MAX_WIDE_CUSP_SPREAD if basis.cusp else MAX_WIDE_SPREAD):
        return "direct"
    return "wide_values" if spread <= MAX_FLOAT32_SPREAD else "wide"


def can_read_values(tensor: Tensor) -> bool:
    """Whether a forward pass may wait for the values of `tensor`. On CUDA that would stall it.

    MPS is read, since without float64 it has only differences as an alternative.
    """
    return tensor.is_cpu or tensor.is_mps


def are_products_reduced(device_type: str) -> bool:
    """Whether torch has been told that it may round the factors of a float32 product."""
    backends: Any = torch.backends
    if device_type not in ("cuda", "cpu"):
        return False
    # `allow_tf32` is not read: that raises once a user has set `fp32_precision`.
    setting = backends.cuda.matmul if device_type == "cuda" else backends.mkldnn.matmul
    return setting.fp32_precision in ("tf32", "bf16")


# What `torch.compiler.assume_constant_result` does, without importing the compiler. Compiled code
# is already guarded on the precision settings, and traced `is_exporting` is always true in 2.11.
for _function in (are_products_reduced, _is_exporting):
    _function._dynamo_marked_constant = True  # type: ignore[union-attr]


def multiply_unrounded(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the dtype of `a`, whatever TF32 setting a graph or its backward pass meets."""
    dtype = torch.float64 if are_products_reduced(a.device.type) else a.dtype
    return (a.to(dtype) @ b.to(dtype)).to(a.dtype)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def leave_inference_mode[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make tensors that autograd can use later. Leaving inference mode alone enables gradients."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            return function(*args, **kwargs)

    return call_function


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Within the block, float32 products ignore autocast, TF32 and bfloat16 settings."""
    if are_products_reduced(device.type):
        return _promote_products(device)
    return without_autocast(device)


@contextmanager
def _promote_products(device: torch.device) -> Iterator[None]:
    with without_autocast(device), _Float64Products():
        yield


class _Float64Products(TorchFunctionMode):
    """Computes float32 products in float64. Unlike torch's settings, a mode is for one thread."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", None), dict(kwargs or {})
        if name not in PRODUCT_NAMES or args[0].dtype != torch.float32:
            return function(*args, **options)
        out = args[0] if name in ("addmm_", "baddbmm_") else options.pop("out", None)
        result = function(*(argument.double() for argument in args), **options)
        return result.float() if out is None else out.copy_(result)
