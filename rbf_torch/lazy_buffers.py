"""Modules whose tensors get their shapes from the data."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rbf_torch import checks


class LazyBuffers(nn.Module):
    """Holds buffers that stay empty until fitted, and loads a fitted module's state dict.

    Device and dtype come from the first data, unless the constructor or `.to` has set them.
    """

    lazy_buffer_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._device_is_set = device is not None
        self._dtype_is_set = checks.check_floating_dtype(dtype) is not None
        for name in self.lazy_buffer_names:
            self.register_buffer(name, self._allocate_buffer(name, (0,), device, dtype))

    def _allocate_buffer(
        self, name: str, shape: tuple[int, ...], device: Any, dtype: torch.dtype | None
    ) -> Tensor:
        return torch.empty(shape, device=device, dtype=dtype)

    def _is_placed(self) -> bool:
        """Whether the buffers have received a device and a dtype that later data must follow."""
        return self.get_buffer(self.lazy_buffer_names[0]).numel() > 0

    def _get_device_and_dtype(self, data: Tensor) -> tuple[torch.device, torch.dtype]:
        own = self.get_buffer(self.lazy_buffer_names[0])
        device = own.device if self._device_is_set or self._is_placed() else data.device
        if self._dtype_is_set or self._is_placed():
            return device, own.dtype
        usable = data.is_floating_point() and (device.type, data.dtype) != ("mps", torch.float64)
        return device, data.dtype if usable else torch.float32

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # `.float()` and `.cpu()` change nothing on a fresh module, yet they do state a wish.
        probes = [fn(torch.empty(0, device="cpu", dtype=t)) for t in (torch.half, torch.float)]
        self._dtype_is_set |= probes[0].dtype == probes[1].dtype
        self._device_is_set |= probes[0].device.type != "cpu"
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        stored = {
            n: state_dict[prefix + n] for n in self.lazy_buffer_names if prefix + n in state_dict
        }
        if stored and (self.get_buffer(self.lazy_buffer_names[0]).numel() or _has_elements(stored)):
            device, dtype = self._get_device_and_dtype(next(iter(stored.values())))
            for name, tensor in stored.items():
                kind = dtype if tensor.is_floating_point() else tensor.dtype
                setattr(self, name, self._allocate_buffer(name, tensor.shape, device, kind))
        super()._load_from_state_dict(state_dict, prefix, *args)


def _has_elements(stored: dict[str, Tensor]) -> bool:
    return any(tensor.numel() for tensor in stored.values())
