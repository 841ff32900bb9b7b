"""Whether an operation runs as torch ops or as a Triton kernel."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks

BACKENDS = ("auto", "torch", "triton")
# Triton does not use the tensor cores of earlier GPUs.
MIN_CAPABILITY = (8, 0)
# Rounding stays ten times below this relative error, and a single TF32 product exceeds it.
SELF_TEST_TOLERANCE = 1e-4

_backend = ContextVar("backend", default="auto")
_self_test_results: dict[Hashable, bool] = {}


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Within the block, chooses between torch ops and the Triton kernels, in this thread.

    `"auto"`, the default, uses a kernel on a supported GPU once it has passed a self-test.
    `"torch"` never uses one. `"triton"` uses one for all that the kernels cover, or raises a
    `RuntimeError` that says why it cannot. A backward pass follows its forward pass.
    """
    checks.check_choice("backend", name, BACKENDS)
    if name == "triton":
        _require_kernels(None)
    with override_setting(_backend, name):
        yield


@contextmanager
def override_setting(setting: ContextVar[Any], value: Any) -> Iterator[None]:
    token = setting.set(value)
    try:
        # On a GPU, autograd's own threads would repeat a checkpointed forward pass without it.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        setting.reset(token)


def are_kernels_enabled(device: torch.device) -> bool:
    """Whether the current back end allows kernels on `device`. If so, Triton can be imported."""
    name = _backend.get()
    if name == "triton":
        _require_kernels(device)
        return True
    return name == "auto" and _is_supported(device)


def can_check_values(device: torch.device) -> bool:
    """Whether a step of training may read values on `device`. Where kernels run, it would stall."""
    return device.type != "cuda" and _backend.get() != "triton"


def verify_kernel(name: str, variant: Hashable, self_test: Callable[[], None]) -> bool:
    """Return whether an enabled kernel may run, calling `self_test` on a variant's first use.

    A variant that raises in its test, by not compiling or by disagreeing, is never used.
    """
    if _backend.get() == "triton":
        return True
    if (passed := _self_test_results.get((name, variant))) is not None:
        return passed
    if _is_capturing():
        return False
    try:
        with torch.no_grad():
            self_test()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _self_test_results[name, variant] = False
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        message = f"The {name} kernel failed its self-test ({cause}). Torch ops are used instead."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _self_test_results.setdefault((name, variant), True)


def check_agreement(actual: Tensor, expected: Tensor) -> None:
    """Raise unless a kernel's result is within the self-test's tolerance of the torch path's."""
    expected = expected.cpu().double()
    error, norm = float((actual.cpu() - expected).norm()), float(expected.norm())
    if not error <= SELF_TEST_TOLERANCE * norm:
        raise ArithmeticError(f"an error of {error:.1e} in a result of norm {norm:.1e}")


def find_obstacle(device: torch.device | None = None) -> str | None:
    """Return why the kernels cannot run on `device`, or on any device, with the remedy."""
    if find_spec("triton") is None:
        return "Triton is not installed. Run pip install triton"
    if is_interpreted() and (device is None or device.type in ("cpu", "cuda")):
        return None
    if not torch.cuda.is_available() or torch.version.hip is not None:
        return "there is no NVIDIA GPU. Set TRITON_INTERPRET=1 to run them slowly on the CPU"
    if device is not None and device.type != "cuda":
        return f"the tensors are on {device}. Move the model to a GPU"
    if device is not None and torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        return f"{torch.cuda.get_device_name(device)} is too old. Use an A100 or later"
    return None


def is_interpreted() -> bool:
    """Whether Triton was started with TRITON_INTERPRET=1. Imports it."""
    from rbf_torch.ops.kernels.launcher import INTERPRETED

    return bool(INTERPRETED.value)


@cache
def _is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and find_obstacle(device) is None and not is_interpreted()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _require_kernels(device: torch.device | None) -> None:
    if device is not None and _is_supported(device):
        return
    if (reason := find_obstacle(device)) is not None:
        raise RuntimeError(
            f"backend('triton') cannot run the kernels: {reason}, or use backend('auto')."
        )
