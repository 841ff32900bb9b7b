"""What reaches the terminal: the command's own lines from the first rank, and errors from any."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PACKAGE = str(Path(__file__).parents[1])
LONGEST_MESSAGE = 700
RANK_VARIABLES = ("RANK", "SLURM_PROCID", "LOCAL_RANK", "NODE_RANK")
_TABLE_ARGUMENT = re.compile(
    "`(path|dataset|target|task|ignore|categorical|numeric|separator|header|decimal|skip_rows"
    "|skip_footer|sheet|encoding|missing|holdout|groups|validation|batch_size|seed)`"
)
# Text from a user's file must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def get_rank() -> int:
    """From the launcher's variables, since it is asked before there is a Trainer.

    Without a global rank among them, it is nonzero on every process but the first.
    """
    values = (os.environ.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and int(value)), 0)


def is_first_rank() -> bool:
    return get_rank() == 0


def say(*lines: str) -> None:
    if lines and is_first_rank():
        print(_printable("\n".join(lines), sys.stdout), flush=True)


def complain(line: str) -> None:
    if is_first_rank():
        print(_printable(line, sys.stderr), file=sys.stderr, flush=True)


def report_failure(error: Exception) -> None:
    """Print `error` on any rank, because the first rank may never learn of it."""
    text = " ".join(str(error).split())[:LONGEST_MESSAGE]
    is_relayed = text.startswith("Rank ")
    if is_relayed and not is_first_rank():
        return  # The rank that failed prints it, and so does the first.
    is_mistake = (
        isinstance(error, ValueError | OSError | ImportError) or "Misconfig" in type(error).__name__
    )
    if not (is_mistake or is_relayed):
        text = f"{type(error).__name__}: {text} (RBF_TORCH_TRACEBACK=1 shows where)"
    location = "" if is_first_rank() else f" on rank {get_rank()}"
    line = f"rbf-torch: error{location}: {text}"
    print(_printable(line, sys.stderr), file=sys.stderr, flush=True)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides other libraries' tips and warnings. This one's warnings become a line each."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_own
            yield
    finally:
        logging.disable(before)


def _show_own(message: Any, category: Any, filename: str, *rest: Any, **more: Any) -> None:
    if category is RuntimeWarning and filename.startswith(PACKAGE):
        complain(f"Warning: {message}")


def translate_arguments(text: str) -> str:
    """Return `text` with each table argument in backticks, such as `header`, as its flag."""
    return _TABLE_ARGUMENT.sub(r"--data.\1", text)


def _printable(text: str, stream: Any) -> str:
    text = translate_arguments(text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return _CONTROL.sub("?", text).encode(encoding, "replace").decode(encoding)
