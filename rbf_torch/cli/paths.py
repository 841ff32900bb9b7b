"""Checks of the paths that a command is given."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".parquet", ".npz", ".yaml", ".yml")


def check_checkpoint_path(path: str | os.PathLike[str] | None) -> None:
    if path is None:
        raise ValueError("Give the model that fit saved with --ckpt_path.")
    if not Path(path).expanduser().is_file():
        raise FileNotFoundError(f"There is no file {path}. Check --ckpt_path.")


def is_one_of(path: Path, candidates: Iterable[Any]) -> bool:
    """Whether `path` exists and is the same file as one of `candidates`, under any name or link."""
    paths = [Path(candidate).expanduser() for candidate in candidates if candidate is not None]
    return path.exists() and any(other.exists() and path.samefile(other) for other in paths)


def is_writable_file(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK | os.W_OK)


def check_writable(path: Path, input_paths: Iterable[Any]) -> None:
    """Refuses, before any work, what could not be written or would replace an input."""
    if is_one_of(path, input_paths):
        raise ValueError(f"Cannot write {path}: it is also an input. Choose another --output.")
    if path.exists() and not is_writable_file(path):
        raise ValueError(
            f"Cannot write {path}: it is read-only, or not a file. Choose another --output."
        )
    for location in (path.absolute(), path.resolve()):
        directory = next(parent for parent in location.parents if parent.exists())
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise ValueError(
                f"Cannot write {path}: {directory} is not a folder that you can write to."
            )


def check_model_name(path: Path) -> None:
    if path.suffix.lower() in TABLE_SUFFIXES:
        raise ValueError(f"--output of fit is the model, not a table: {path} should end in .ckpt.")
