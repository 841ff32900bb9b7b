"""`export`, which needs no Trainer."""

import argparse
from pathlib import Path
from typing import NoReturn

from rbf_torch import storage
from rbf_torch.cli.console import say
from rbf_torch.cli.paths import check_checkpoint_path, check_writable
from rbf_torch.export import PRODUCER_NAME, export_onnx


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See --help.")


def run_export(args: list[str]) -> None:
    parser = _Parser(allow_abbrev=False)
    parser.add_argument("--ckpt_path")
    parser.add_argument("--output", default="model.onnx")
    parser.add_argument("--overwrite", action="store_true")
    options = parser.parse_args(args[1:])
    output = Path(options.output).expanduser()
    check_checkpoint_path(options.ckpt_path)
    check_writable(output, [options.ckpt_path])
    if output.exists() and output.stat().st_size and not options.overwrite:
        # The producer's name is among the first fields of an ONNX file.
        with open(output, "rb") as file:
            if f"\x12{len(PRODUCER_NAME):c}{PRODUCER_NAME}".encode() not in file.read(32):
                raise FileExistsError(
                    f"--output: expected a new file or one that rbf-torch export wrote, received "
                    f"{output}. Choose another --output, or pass --overwrite to replace it."
                )
    export_onnx(storage.load(options.ckpt_path, "cpu"), output)
    say(f"Exported the model to {output}.")
