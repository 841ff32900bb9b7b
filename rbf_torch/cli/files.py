"""The checkpoints that a command opens."""

import os
from typing import Any

from rbf_torch import checks, storage
from rbf_torch.cli.paths import check_checkpoint_path
from rbf_torch.lightning import AtomicCheckpointIO, KMeansModule, RBFModule, SOMModule
from rbf_torch.lightning.base import MODULE_KEY, FittedModule

# A checkpoint chooses among these by name. Nothing that it names is ever imported.
MODULES: dict[str, Any] = {kind.__name__: kind for kind in (RBFModule, KMeansModule, SOMModule)}


class VerifiedCheckpointIO(AtomicCheckpointIO):
    """Gives a resumed fit the same verified contents as `open_module`."""

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return storage.read(path, "cpu")


def open_module(path: str | os.PathLike[str] | None) -> FittedModule:
    """The fitted module in a checkpoint, on the CPU."""
    check_checkpoint_path(path)
    assert path is not None
    contents = storage.read(path, "cpu")
    module = None
    if MODULE_KEY in contents:
        try:
            module = MODULES[contents[MODULE_KEY]](**contents["hyper_parameters"])
            module.load_state_dict(contents["state_dict"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            received = f"a damaged or foreign one ({type(error).__name__}: {error})"
            raise checks.make_argument_error(
                str(path), "a checkpoint of rbf-torch fit", received
            ) from error
    if module is None or module.table is None:
        raise ValueError(
            f"{path} was not fitted on a table, so it knows no columns. Open it in Python with "
            "rbf_torch.load, or fit a model with rbf-torch fit."
        )
    return module
