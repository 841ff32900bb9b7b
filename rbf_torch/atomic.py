"""Replace a file in one step, so that a failed or killed write leaves the old one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file beside `path`, and move it over `path` if the block succeeds.

    The temporary file has the suffix of `path`, for writers that pick a format from it. A new file
    gets the usual permissions and a replaced one keeps its own. A symbolic link is written through,
    and a read-only file is refused, as by `open`.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    # A rename needs permission for the directory only, so it would ignore that of the file.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it is read-only. Choose another name.")
    temporary = target.with_name(f".partial-{secrets.token_hex(8)}{Path(path).suffix}")
    temporary.touch(exist_ok=False)  # Unlike tempfile's 0600, this follows the umask.
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
