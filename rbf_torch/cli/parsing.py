"""The command's options, on LightningCLI."""

import csv
import inspect
import json
import re
import sys
from typing import Any, NoReturn

from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from rbf_torch.lightning import TableDataModule
from rbf_torch.lightning.base import FittedModule
from rbf_torch.lightning.data import COLUMN_LISTS

OUTPUTS = {"fit": "model.ckpt", "predict": "predictions.csv"}
TRAINER_DEFAULTS = {
    "devices": 1,
    "max_epochs": -1,  # The pipeline knows when it is done.
    "logger": False,
    "enable_checkpointing": None,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
LISTS = (*COLUMN_LISTS, "missing")
# YAML would turn a column called `007`, `no` or `null` into something else.
VERBATIM = ("path", "target", "separator", "decimal", "sheet", *LISTS)
HINT = ". See --help."
# The parser's wording, for someone who writes no Python.
PLAINER = {
    r'Parser key "([\w.]+)":': r"--\1:",
    r": --(?=[\w.]+:)": ".",
    r"Does not validate against any of the Union subtypes": "Not a value that it takes.",
    r"(?<=--model: )- Expected a path but (\S+) .*": r"\1 is not a kind of model",
    r"<class '(\w+)'>": r"\1",
}


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        message = message.removesuffix(HINT)  # A nested parser may have worded it already.
        # The later lines list how each member of a union failed.
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        given = [line for line in lines[2:] if line.startswith("Given value:")]
        text = " ".join([*lines[:2], *given[:1]]).rstrip(".")
        for pattern, wording in PLAINER.items():
            text = re.sub(pattern, wording, text)
        raise ValueError(text + HINT) from ex


class ParsedCommand(LightningCLI):
    """Parses `args` into `options`, and leaves making the data and the Trainer to the command."""

    def __init__(self, args: list[str]) -> None:
        self.command = args[0]
        args, self._verbatim = _without_verbatim(args)
        if self._verbatim and any(arg.startswith("--print_config") for arg in args):
            args += ["--config", json.dumps({"data": self._verbatim})]
        # LightningCLI warns when it has both; DDP starts its other ranks from `sys.argv`.
        self._outer_argv, sys.argv = sys.argv, sys.argv[:1]
        try:
            super().__init__(
                FittedModule,
                TableDataModule,
                save_config_callback=None,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={"prog": "rbf-torch"},
                parser_class=Parser,
                subclass_mode_model=True,
                args=args,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
        finally:
            sys.argv = self._outer_argv

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, as each takes a while to build."""
        arguments = set(inspect.signature(getattr(Trainer, self.command)).parameters)
        return {self.command: arguments - {"self", "ckpt_path"}}

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": v for name, v in TRAINER_DEFAULTS.items()})
        default = {"class_path": "rbf_torch.lightning.RBFModule"}
        parser.add_subclass_arguments(FittedModule, "model", default=default)
        parser.add_class_arguments(TableDataModule, "data", instantiate=False)
        parser.add_argument("--output", type=str | None, default=OUTPUTS.get(self.command))
        parser.add_argument("--overwrite", type=bool, nargs="?", const=True, default=False)

    def _parse_ckpt_path(self) -> None:
        """Lightning would parse the checkpoint's values, class paths too, over the user's flags."""

    def instantiate_classes(self) -> None:
        sys.argv = self._outer_argv
        self.options = self.config[self.command]
        self.data_options = self.options.data.as_dict() | self._verbatim
        self.config_init = self.parser.instantiate(self.config)
        self.model = self._get(self.config_init, "model")


def changed(kind: type, options: Any) -> dict[str, Any]:
    """Those of `options` that are not the defaults of the class `kind`."""
    defaults = {name: p.default for name, p in inspect.signature(kind).parameters.items()}
    defaults = {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items()}
    return {name: value for name, value in options.items() if value != defaults[name]}


def _without_verbatim(args: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The other arguments, and the data options that are taken as typed. `[a,b]` is a list."""
    rest: list[str] = []
    found: dict[str, Any] = {}
    waiting = list(args)
    while waiting:
        argument = waiting.pop(0)
        flag, has_value, value = argument.partition("=")
        name = flag.removeprefix("--data.")
        if name == flag or name not in VERBATIM or not (has_value or waiting):
            rest.append(argument)
            continue
        value = value if has_value else waiting.pop(0)
        if value.startswith("--") and not has_value:
            raise ValueError(f"{flag} needs a value. See --help.")
        if name not in LISTS:
            found[name] = value
        elif value.startswith("[") and value.endswith("]"):
            items = next(csv.reader([value[1:-1]], skipinitialspace=True))
            found.setdefault(name, []).extend(item.strip().strip("'") for item in items if item)
        else:
            found.setdefault(name, []).append(value)
    return rest, found
