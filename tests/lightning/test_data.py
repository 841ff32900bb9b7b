from pathlib import Path

import numpy as np
import pytest
import torch

from rbf_torch.lightning import RBFModule, TableDataModule
from rbf_torch.lightning.holdout import hold_out_rows
from rbf_torch.lightning.tensor_batches import TensorBatches
from tests.lightning.helpers import trainer


def write(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return name


@pytest.mark.parametrize("share", [0.2, 0.9])
def test_each_class_gives_its_share_and_keeps_a_row(share):
    classes = np.repeat([0, 1, 2, 3], [200, 50, 2, 1])
    held = hold_out_rows(len(classes), share, 0, classes)
    counts = np.bincount(classes[held], minlength=4)
    assert np.abs(counts - share * np.bincount(classes)).max() <= 2
    assert set(classes[~held]) == {0, 1, 2, 3}
    assert (held != hold_out_rows(len(classes), share, 1, classes)).any()


def test_the_schema_knows_only_the_training_rows():
    rows = [(i**2 + 0.5, i + 0.5) for i in range(40)]
    tables = TableDataModule(write("t.csv", "a,y", rows), "y", holdout=0.4)
    (training, _), (held, _) = tables.split()
    assert sorted([*training[:, 0].tolist(), *held[:, 0].tolist()]) == [a for a, _ in rows]
    assert (
        tables.schema.inputs[0].fill == [np.median(training)] != [np.median(np.array(rows)[:, 0])]
    )


@pytest.mark.parametrize("n_rows", [2, 11, 100])
@pytest.mark.parametrize("seed", [None, 0])
def test_ranks_share_the_rows(n_rows, seed):
    ranks = [TensorBatches((torch.arange(n_rows),), 8, seed, rank, 3) for rank in range(3)]
    assert all(len(list(batches)) == len(batches) > 0 for batches in ranks)
    seen = torch.cat([rows for batches in ranks for (rows,) in batches]).tolist()
    if seed is None:
        assert seen == list(range(n_rows))
    else:
        assert len({len(batches) for batches in ranks}) == 1
        assert set(seen) == set(range(n_rows)) and len(seen) == max(n_rows, 3)


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_a_fitted_module_brings_its_schema_to_a_new_table(holdout):
    rows = [(i % 2 * 10 + i / 100, "pq"[i % 3 > 0], ["NA", "007"][i % 2]) for i in range(60)]
    tables = TableDataModule(Path(write("t.csv", "a,b,y", rows)), "y", holdout=holdout)
    run = trainer()
    run.fit(RBFModule(n_centers=8), tables)
    run.save_checkpoint("model.ckpt")
    assert ("val_accuracy" in run.callback_metrics) == (holdout > 0)
    assert len(tables.test_rows()[0]) == pytest.approx(60 * (holdout or 1), abs=1)
    new = write("new.csv", "y,B,A", [("007", "q", 10.2), ("NA", "r", 0.2), ("other", "p", 0.3)])
    loaded = RBFModule.load_from_checkpoint("model.ckpt")
    assert trainer().predict(loaded, TableDataModule(new)) == [["007", "NA", "NA"]]
    (scores,) = trainer().test(RBFModule(), TableDataModule(new), "model.ckpt", verbose=False)
    assert scores["test_accuracy"] == pytest.approx(2 / 3)
