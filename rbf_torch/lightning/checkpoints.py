"""What makes a checkpoint safe to write and to open."""

import os
import secrets
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from rbf_torch import checks, storage


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a local checkpoint in one step, and verifies its checksums when it is loaded.

    The library's modules use it by themselves. Lightning writes to the system's temporary directory
    and moves the file, which across file systems is a copy over the old checkpoint. As in
    Lightning, a symbolic link is replaced.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not is_local_path(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            storage.write(checkpoint, path)
            return
        # With `save_last="link"`, the target of the link is the best checkpoint.
        temporary = path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
        try:
            storage.write(checkpoint, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not is_local_path(path):
            return super().load_checkpoint(path, map_location, weights_only)
        archive = storage.read_verified(path)
        return torch.load(archive, map_location, weights_only=weights_only, mmap=False)


def is_local_path(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


def plain(argument: str, value: Any) -> Any:
    """`value` in the built-in types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Enum):
        return plain(argument, value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return plain(argument, value.tolist())
    if isinstance(value, list | tuple):
        return [plain(argument, part) for part in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    remedy = "A checkpoint holds nothing else; give a basis of your own a name with register_basis"
    raise checks.make_argument_error(
        argument, "a number, a name or a list", type(value).__name__, remedy
    )


def plain_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as hyperparameters."""
    return {k: plain(k, v) for k, v in given.items() if k not in ("self", "__class__")}
