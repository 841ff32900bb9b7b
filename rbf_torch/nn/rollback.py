"""Undo the in-place writes of an operation that fails or is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def restore_on_failure(*modules: nn.Module) -> Iterator[None]:
    """Restore the parameters and buffers of `modules` on any exception, interrupts included."""
    tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    backups = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        with torch.no_grad():
            for tensor, backup in zip(tensors, backups):
                tensor.copy_(backup)
        raise
