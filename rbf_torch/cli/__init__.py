"""The `rbf-torch` command."""

import atexit
import gc
import os
import sys
from typing import Any

from rbf_torch import __version__
from rbf_torch.cli import console
from rbf_torch.cli.usage import COMMANDS, OVERVIEW

MISTAKE, INTERRUPTED = 2, 130


def main(args: list[str] | None = None) -> None:
    """Runs the command on `args`, or on the process's own. A failure is one line and an exit."""
    owns_process = args is None
    args = sys.argv[1:] if args is None else [str(arg) for arg in args]
    if args[:1] == ["--version"]:
        print(f"rbf-torch {__version__}")
    elif not args or {"-h", "--help"} & set(args):
        print(COMMANDS.get(args[0], OVERVIEW) if args else OVERVIEW)
    else:
        _run(args, owns_process)


def _run(args: list[str], owns_process: bool) -> None:
    try:
        if args[0] not in COMMANDS:
            raise ValueError(f"The command is one of {', '.join(COMMANDS)}, not {args[0]!r}.")
        with console.quiet_libraries():
            if args[0] == "export":
                from rbf_torch.cli.export import run_export

                run_export(args)
            else:
                _import_commands(owns_process)(args)
    except KeyboardInterrupt:
        console.complain("Stopped.")
        sys.exit(INTERRUPTED)
    except Exception as error:
        if os.environ.get("RBF_TORCH_TRACEBACK"):
            raise
        console.report_failure(error)
        sys.exit(MISTAKE)


def _import_commands(owns_process: bool) -> Any:
    """Lightning takes seconds to import, which help and a mistyped command need not wait."""
    if owns_process:
        # Searching the imports' objects for garbage takes a fifth of a short run.
        gc.disable()
    from rbf_torch.cli.commands import Commands
    from rbf_torch.ops.allocation import keep_freed_tiles

    if owns_process:
        keep_freed_tiles()
        gc.freeze()
        gc.enable()
        # Triton would report the frozen objects as leaks.
        atexit.register(gc.unfreeze)
    return Commands
