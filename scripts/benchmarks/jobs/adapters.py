"""A fit under a Lightning Trainer, and through the command line, as functions to time."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

import rbf_torch
from rbf_torch.cli import main
from rbf_torch.sklearn.base import seed_from

# What `random_state=0` stands for, so that every interface does the same work.
SEED = seed_from(0)
FOLDER = tempfile.TemporaryDirectory()


def by_trainer(new_module, *tensors):
    """The batches are cut beforehand, so that a loader's own work is not counted."""
    batches = DataLoader(list(zip(*(t.split(256) for t in tensors))), batch_size=None)

    def fit():
        module = new_module()
        quiet = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        Trainer(accelerator="cpu", **quiet).fit(module, batches)
        return module.model

    return fit


def by_command(columns, *flags):
    """From a CSV file to a saved model with its scores and pictures, without the start-up."""
    table, model = Path(FOLDER.name, "rows.csv"), Path(FOLDER.name, "model.ckpt")
    names = ",".join(f"c{index}" for index in range(columns.shape[1]))
    np.savetxt(table, columns.numpy(), "%.7g", ",", header=names, comments="")

    def fit():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            main(["fit", "--data.path", table, "--output", model, *flags])
        return rbf_torch.load(model)

    return fit
