"""What the command does while a Trainer runs."""

import shlex
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from rbf_torch.cli import console
from rbf_torch.cli.ownership import MODEL_PURPOSE, PURPOSE_KEY, FitOutputs
from rbf_torch.fitting.table_io import insert_empty_rows
from rbf_torch.lightning import OrderedPredictions, RBFModule
from rbf_torch.tables import Table, write_table

# A run that is killed outright loses at most this much.
SAVE_SECONDS = 60.0
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Saver(Callback):
    """Saves the model at the end and, until then, a checkpoint to resume from beside it.

    Ctrl-C waits for the step to end, as the middle of one is no state to resume from.
    """

    monitor = None  # It reads no metric, so none has to be logged for it.

    def __init__(self, outputs: FitOutputs, unfinished_purpose: str) -> None:
        self.outputs, self.unfinished_purpose = outputs, unfinished_purpose
        # Set only during this callback's saves, since other callbacks save checkpoints too.
        self._purpose: str | None = None
        self._signal, self._saved_at = 0, time.monotonic()
        self._handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._on_signal) for n in STOPPING_SIGNALS}

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        is_due = trainer.is_global_zero and time.monotonic() - self._saved_at > SAVE_SECONDS
        wishes = torch.tensor([self._signal, is_due], device=trainer.strategy.root_device)
        stop, save = trainer.strategy.reduce(wishes, reduce_op="max").tolist()
        if not (stop or save):
            return
        path = self.outputs.choose_unfinished_path(self.unfinished_purpose)
        self._save_checkpoint(trainer, path, self.unfinished_purpose)
        if stop:
            arguments = ["--ckpt_path", str(path), "--output", str(self.outputs.model_path)]
            arguments += ["--overwrite"] * self.outputs.overwrite
            console.complain(f"Stopped. To go on: rbf-torch fit {shlex.join(arguments)}")
            # A rank that exits with an error would get the first one killed.
            sys.exit(128 + stop if trainer.is_global_zero else 0)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Resolved, so that a link is written through, as for the command's other outputs.
        self._save_checkpoint(trainer, self.outputs.model_path.resolve(), MODEL_PURPOSE)
        if trainer.is_global_zero:
            self.outputs.choose_unfinished_path(self.unfinished_purpose).unlink(missing_ok=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._purpose is not None:
            checkpoint[PURPOSE_KEY] = self._purpose

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.restore_handlers()
        if self._signal:
            raise KeyboardInterrupt

    def restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _save_checkpoint(self, trainer: Trainer, path: Path, purpose: str) -> None:
        self._purpose = purpose
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._purpose = None
        self._saved_at = time.monotonic()

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._signal and number == signal.SIGINT:
            console.complain("Stopped.")
            sys.exit(128 + number)
        self._signal = number
        console.complain("\nStopping once there is a checkpoint. Ctrl-C again stops at once.")


class StepBar(Callback):
    """One bar over all the gradient steps, in a terminal. Epochs may be a step or two long."""

    monitor = None
    _bar: Any = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, RBFModule) and not pl_module.progress.is_done:
            progress = pl_module.progress
            is_shown = trainer.is_global_zero and trainer.progress_bar_callback is None
            self._bar = tqdm(
                desc="Fine-tuning",
                total=progress.steps,
                initial=progress.step,
                leave=False,
                disable=None if is_shown else True,
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        if self._bar is not None and not self._bar.disable:
            self._bar.update(pl_module.progress.step - self._bar.n)

    def on_train_end(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()


class TableWriter(OrderedPredictions):
    def __init__(self, output: Path, table: Table) -> None:
        super().__init__()
        self.output, self.table = output, table

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self.output.parent.mkdir(parents=True, exist_ok=True)
            write_table(self.output, insert_empty_rows(self.predictions, self.table))
