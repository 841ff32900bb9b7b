"""Model files: tensors and plain values under a format version, written atomically."""

import io
import os
import pickle
import zipfile
from typing import IO, Any

import torch
from torch import nn
from torch.utils.serialization import config as serialization_config

from rbf_torch import checks
from rbf_torch.atomic import replace_file
from rbf_torch.cluster.kmeans import KMeans, OnlineKMeans
from rbf_torch.cluster.som import SOM
from rbf_torch.fitting.model import RBFModel
from rbf_torch.nn.interpolator import RBFInterpolator
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.network import RBFNetwork
from rbf_torch.nn.recursive import RecursiveLeastSquares
from rbf_torch.solvers.state import LeastSquares

# 2 adds the counts of weights to a `LeastSquares`, which fills them in when it loads format 1.
# 3 adds state to several modules, each of which fills it in when it loads an older format.
FORMAT_VERSION = 3
# The entry that describes the model, in a model file and in a Lightning checkpoint alike.
KEY = "rbf_torch"
_CORRUPT = "a truncated or damaged file, or one of another kind"
KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        RBFLayer,
        RBFNetwork,
        RBFModel,
        RBFInterpolator,
        KMeans,
        OnlineKMeans,
        SOM,
        LeastSquares,
        RecursiveLeastSquares,
    )
}


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes any of the library's modules to `path`. A failed write leaves the old file."""
    contents = {KEY: describe(model), "state_dict": dict(model.state_dict())}
    # What could not be loaded must not replace a file that can.
    try:
        rebuild(contents[KEY], dict(model.state_dict()))
    except (RuntimeError, TypeError) as error:
        received = f"one that was altered ({' '.join(str(error).split())})"
        raise checks.make_argument_error(
            "model", "a stock module", received, "Save its state_dict"
        ) from error
    write(contents, path)


def load(path: str | os.PathLike[str], map_location: Any = None) -> Any:
    """The module in a file that `save` wrote, or the model inside a Lightning checkpoint.

    No code in the file is run. The model keeps its dtype. It goes to `map_location`, or else to
    the device that it was saved from if this machine has it, and to the CPU if not.
    """
    if isinstance(map_location, str | torch.device):
        _require_usable(map_location)
        # The module moves its own tensors, since it keeps float64 state off devices without it.
        return _load_module(path, "cpu").to(map_location)
    return _load_module(path, map_location)


def _load_module(path: str | os.PathLike[str], map_location: Any) -> Any:
    contents = read(path, map_location)
    try:
        prefix = contents[KEY].get("prefix", "")
        state = {
            k.removeprefix(prefix): v
            for k, v in contents["state_dict"].items()
            if k.startswith(prefix)
        }
        model = rebuild(contents[KEY], state)
        # Before format 3, only a checkpoint's data module held the encoding of its table.
        if isinstance(model, RBFModel) and (table := contents.get("TableDataModule")):
            model.schema = get_table_schema(table)
        return model
    except ValueError as error:  # Such as a basis that this process has not registered.
        raise ValueError(f"Cannot load {path}: {error}") from error
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise _unreadable(path, f"a damaged one ({' '.join(str(error).split())})") from error


def describe(model: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Plain values from which `rebuild` makes `model`, whose tensors are stored under `prefix`."""
    kind = type(model).__name__
    if KINDS.get(kind) is not type(model):
        remedy = "Save a larger model with torch.save(model.state_dict(), path)"
        remedy = remedy if isinstance(model, nn.Module) else "Of an estimator, save its .model_"
        raise checks.make_argument_error("model", "one of " + ", ".join(KINDS), kind, remedy)
    options = KINDS[kind].options(model)
    _require_plain(options)
    return {
        "format": FORMAT_VERSION,
        "kind": kind,
        "options": options,
        "prefix": prefix,
        "training": model.training,
    }


def get_table_schema(table: dict[str, Any]) -> dict[str, Any]:
    """Return the schema in the state of a `TableDataModule`, with that module's scaling."""
    return {**table["schema"], "scaling": table["scaling"]}


def rebuild(description: dict[str, Any], state: dict[str, Any]) -> Any:
    # On the meta device the constructor neither draws random numbers nor allocates what a
    # damaged file may ask for. The stored tensors then take their places as they are.
    with torch.device("meta"):
        kind = KINDS[description["kind"]]
        model = getattr(kind, "from_options", kind)(**description["options"])
    model.load_state_dict(state, assign=True)
    return model.train(bool(description["training"]))


def write(contents: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """`torch.save`, atomically and with checksums whatever `set_crc32_options` was given."""
    # Patched only if needed: on overlapping threads, one patch would restore the other's value.
    changes = {} if torch.serialization.get_crc32_options() else {"save.compute_crc32": True}
    config: Any = serialization_config
    with replace_file(path) as temporary, open(temporary, "wb") as file, config.patch(changes):
        torch.save(contents, file)


def read_verified(path: str | os.PathLike[str]) -> io.BytesIO:
    """The torch archive at `path`, for `torch.load`. Raises `ValueError` if it is corrupt."""
    with open(os.path.expanduser(path), "rb") as file:
        try:
            return _repack_archive(file)
        except MemoryError:
            raise
        except Exception as error:  # A corrupt header can make zipfile raise nearly anything.
            raise _unreadable(path, _CORRUPT) from error


def read(path: str | os.PathLike[str], map_location: Any = None) -> dict[str, Any]:
    """The contents of a model file or checkpoint whose format this release knows."""
    archive, device = read_verified(path), map_location or _available_device
    try:
        contents = torch.load(archive, device, weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        raise _unreadable(path, "one with more than tensors and plain values in it") from error
    except (EOFError, LookupError, RuntimeError, ValueError) as error:
        raise _unreadable(path, _CORRUPT) from error
    description = contents.get(KEY) if isinstance(contents, dict) else None
    if not isinstance(description, dict) or not isinstance(description.get("format"), int):
        raise _unreadable(path, "a torch file that holds something else")
    if description["format"] > FORMAT_VERSION:
        expected = f"format {FORMAT_VERSION} or older"
        raise checks.make_argument_error(
            str(path), expected, f"newer format {description['format']}", "Upgrade rbf-torch"
        )
    return contents


def _repack_archive(file: IO[bytes]) -> io.BytesIO:
    """Copy the records into a new archive, which verifies their checksums.

    torch ignores the checksums, and obeys header fields that no checksum covers: it returns
    uninitialised memory for a record that is flagged as a directory.
    """
    repacked = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(repacked, "w") as destination:
        # Under `set_crc32_options(False)`, torch writes 0 for every checksum.
        has_checksums = any(record.CRC for record in source.infolist())
        for record in source.infolist():
            if not has_checksums:
                del record.CRC
            destination.writestr(record.filename, source.read(record))
    repacked.seek(0)
    return repacked


def _require_usable(device: str | torch.device) -> None:
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise checks.make_argument_error(
            "map_location", "a device of this machine", repr(str(device)), "Pass 'cpu'"
        ) from error


def _require_plain(value: Any) -> None:
    if type(value) in (dict, list, tuple):
        for part in value.items() if isinstance(value, dict) else value:
            _require_plain(part)
    elif type(value) not in (str, int, float, bool, type(None), torch.Tensor):
        raise checks.make_argument_error(
            "model", "options that are plain Python values", repr(value)
        )


def _available_device(storage: Any, location: str) -> Any:
    """For `torch.load`: None restores the saved device, and the storage itself stays on the CPU."""
    device, own = (
        torch.device(location),
        torch.accelerator.current_accelerator(check_available=True),
    )
    is_here = own is not None and own.type == device.type
    return None if is_here and (device.index or 0) < torch.accelerator.device_count() else storage


def _unreadable(path: str | os.PathLike[str], received: str) -> ValueError:
    remedy = "Use a file written by rbf_torch.save or rbf-torch fit"
    return checks.make_argument_error(str(path), "an rbf_torch model file", received, remedy)
