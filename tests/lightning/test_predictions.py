import os
import tempfile

import pytest
import torch
from pytorch_lightning import LightningModule
from torch.utils.data import DataLoader, DistributedSampler

from rbf_torch.lightning import OrderedPredictions
from tests.lightning.helpers import trainer

ROWS = torch.arange(11.0)
LOADERS = {
    "sequential": (lambda: DataLoader(ROWS, 4), ROWS),
    "shuffled": (lambda: DataLoader(ROWS, 4, shuffle=True), ROWS),
    "distributed": (lambda: DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0)), ROWS),
    "custom": (lambda: DataLoader(ROWS, 2, sampler=[7, 2, 9]), ROWS[[7, 2, 9]]),
    "prebatched": (lambda: DataLoader(ROWS.split(2), None), ROWS),
}


class Echo(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def predict_step(self, batch):
        return batch, {"negated": -batch, "list": batch.tolist()}


def assert_predictions_match(callback, rows):
    expected = rows, {"negated": -rows, "list": rows.tolist()}
    torch.testing.assert_close(callback.predictions, expected)


@pytest.mark.parametrize("name", LOADERS)
def test_nested_outputs_are_joined_in_row_order(name):
    make_loader, expected = LOADERS[name]
    callback = OrderedPredictions()
    trainer(callbacks=[callback]).predict(Echo(), make_loader())
    assert_predictions_match(callback, expected)


@pytest.mark.skipif(os.name != "posix", reason="fork")
def test_predictions_reach_the_main_process_under_ddp_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    callback = OrderedPredictions()
    for name in ("sequential", "custom", "prebatched"):
        make_loader, expected = LOADERS[name]
        run = trainer(strategy="ddp_fork", devices=2, callbacks=[callback])
        run.predict(Echo(), make_loader(), return_predictions=False)
        assert_predictions_match(callback, expected)
    assert not list(tmp_path.glob("rbf-torch-*"))
