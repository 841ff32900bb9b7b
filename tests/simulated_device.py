"""An accelerator's rules, applied to CPU tensors.

A tensor "on the device" is a CPU tensor whose storage is marked. It reports the device as its own,
so the library takes its accelerator branches, and what such a device would refuse is refused.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
# These may take tensors from both sides.
CROSSING = {"copy_", "expand_as", "view_as", "__set__", "_has_compatible_shallow_copy_type"}
# The host has to wait for the device's values.
SYNCING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique"}
# CUDA has no repeatable version of these for floats.
UNREPEATABLE = {"cumsum", "bincount", "histc"}


def is_marked(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated", False)


class Simulated(TorchFunctionMode):
    """`kind` is "cuda" or "mps". Counts the syncs, and notes the largest tensor on the device."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.syncs, self.largest_bytes = torch.device(kind, 0), 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu"):
            return self._moved(name, *args, **kwargs)
        if name == "_parse_to":
            return function(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        on_device = any(map(is_marked, tensors))
        if on_device and name not in CROSSING:
            self._check(name, tensors, kwargs)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            on_device, kwargs["device"] = torch.device(kwargs["device"]).type != "cpu", HOST
            if on_device and kwargs.get("generator") is not None:
                raise RuntimeError(f"{name} on the device was given a CPU generator")
        result = function(*args, **kwargs)
        if name == "copy_":
            self.syncs += on_device and not is_marked(args[0])
        elif on_device:
            self._mark(result, name)
        return result

    def _attribute(self, getter, tensor):
        name = getter.__self__.__name__
        own = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return own[name] if name in own and is_marked(tensor) else getter(tensor)

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype = HOST, None
        if name == "to" and args and isinstance(args[0], Tensor):
            device, dtype = self.device if is_marked(args[0]) else HOST, args[0].dtype
        elif name == "to":
            device, dtype = torch._C._nn._parse_to(*args, **kwargs)[:2]
        on_device = is_marked(tensor) if device is None else device.type != "cpu"
        self.syncs += is_marked(tensor) and not on_device
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or on_device != is_marked(tensor),
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        if on_device:
            self._mark(result, name)
        return result

    def _check(self, name, tensors, kwargs):
        is_indexing = name in ("__getitem__", "__setitem__")
        # A tensor on the device may be indexed from the host, and a scalar goes anywhere.
        strays = [t for t in (tensors[:1] if is_indexing else tensors) if not is_marked(t)]
        if any(tensor.ndim for tensor in strays) or name in ("numpy", "__array__"):
            raise RuntimeError(f"{name} mixes the host and {self.device}")
        is_strict = self.device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
        if is_strict and name in UNREPEATABLE and any(t.is_floating_point() for t in tensors):
            raise RuntimeError(f"{name} has no deterministic implementation on CUDA")
        if name == "linalg_lstsq" and kwargs.get("driver", "gels") != "gels":
            raise RuntimeError("an accelerator's only least-squares driver is gels")
        by_mask = is_indexing and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        self.syncs += name in SYNCING or by_mask

    def _mark(self, result, name):
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError(f"{name} makes a float64 tensor, which MPS cannot hold")
            storage = tensor.untyped_storage()
            storage.is_simulated = True
            self.largest_bytes = max(self.largest_bytes, storage.nbytes())
