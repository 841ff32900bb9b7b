import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, LightningDataModule
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, SubsetRandomSampler

import rbf_torch
from rbf_torch.batches import Source
from rbf_torch.fitting import calibration
from rbf_torch.fitting.pipeline import FitPipeline
from rbf_torch.lightning import RBFModule
from tests.lightning.helpers import NOISE, blobs, loader, rmse, same_state, trainer, wave

SMALL = {"n_centers": 20, "seed": 0}
GOOD = 4 * NOISE


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def test_the_closed_form_is_the_pipelines_even_if_the_loader_shuffles_and_drops_rows():
    x, y = wave(150)
    module = RBFModule(solver="lstsq", **SMALL)
    run = trainer(enable_checkpointing=True)
    run.fit(module, DataLoader(list(zip(x, y)), 64, shuffle=True, drop_last=True))
    expected = FitPipeline(Source(x, y, targets=True), module.options, seed=0).run()
    assert run.global_step == 1
    saved = rbf_torch.load(run.checkpoint_callback.best_model_path)
    assert same_state(saved, module.model)
    torch.testing.assert_close(saved(x), expected(x), atol=1e-3, rtol=0)


def test_a_sampler_decides_which_rows_are_fitted():
    x, y = wave(200)
    y[100:] = 1000
    module = RBFModule(solver="lstsq", **SMALL)
    trainer().fit(module, loader(x, y, sampler=SubsetRandomSampler(range(100))))
    assert rmse(module) < 2 * GOOD


def test_a_data_modules_batch_hooks_reach_the_closed_form():
    class Shifted(LightningDataModule):
        def train_dataloader(self):
            return loader(x - 100, y)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 100, batch[1]

    (x, y), module = wave(200), RBFModule(solver="lstsq", **SMALL)
    trainer().fit(module, Shifted())
    assert rmse(module) < GOOD


def test_any_integer_labels_come_back():
    x, index = blobs(90)
    labels = torch.tensor([-7, 3, 2**60 + 1])[index]
    module, run = RBFModule(**SMALL), trainer()
    run.fit(module, Unsized(list(zip(x.split(32), labels.split(32)))))
    assert module.model.classes == [-7, 3, 2**60 + 1]
    assert torch.equal(torch.cat(run.predict(module, loader(x))), labels)
    labels[:9] = 4
    (scores,) = run.test(module, loader(x, labels), verbose=False)
    assert scores["test_accuracy"] == pytest.approx(0.9)


def test_the_task_can_be_set():
    x, index = blobs(60)
    regressor, classifier = RBFModule("regression", **SMALL), RBFModule("classification", **SMALL)
    trainer().fit(regressor, loader(x, index))
    trainer().fit(classifier, loader(x, index / 2))
    assert (regressor.model.classes, classifier.model.classes) == (None, [0, 0.5, 1])


@pytest.mark.parametrize(
    ("limits", "is_sized", "steps"),
    [
        ({}, True, 40),
        ({"max_steps": 17}, True, 17),
        ({"max_epochs": 3}, True, 15),
        ({"max_epochs": 3}, False, 15),
        ({"max_epochs": 3, "accumulate_grad_batches": 2}, True, 9),
        ({"max_steps": 1}, True, 1),
        ({"precision": "bf16-mixed", "deterministic": "warn"}, True, 40),
    ],
)
def test_the_schedule_completes_within_the_trainers_limits(limits, is_sized, steps):
    batches = loader(*wave(300), shuffle=True)
    module = RBFModule(solver="gradient", steps=40, **SMALL)
    try:
        run = trainer(**limits)
        run.fit(module, batches if is_sized else Unsized(batches))
    finally:
        torch.use_deterministic_algorithms(False)
    assert run.global_step == module.progress.step == module.progress.steps == steps
    assert module.model.choices["solver"] == "gradient"
    assert rmse(module) < 0.5


def test_a_candidate_that_loses_leaves_the_closed_form(monkeypatch):
    monkeypatch.setattr(calibration, "_select_weight", lambda *_: 0.0)
    module, run = RBFModule(solver="gradient", steps=20, **SMALL), trainer()
    run.fit(module, loader(*wave(300)))
    assert run.global_step == module.progress.validation_step < 20
    assert same_state(module.model, module.closed_form)


def test_a_monitored_checkpoint_holds_the_model_that_was_scored():
    best = ModelCheckpoint("best", monitor="val_rmse")
    callbacks = [best, EarlyStopping("val_loss", min_delta=1, patience=2)]
    module = RBFModule(solver="gradient", **SMALL)
    run = trainer(enable_checkpointing=True, callbacks=callbacks)
    run.fit(module, loader(*wave(300)), loader(*wave(500, seed=9)))
    assert run.global_step == 15
    assert rmse(rbf_torch.load(best.best_model_path)) == pytest.approx(float(best.best_model_score))
    x, y = wave(500, seed=9)
    inside = (module(x)[:, 0] - y).abs() < 1.645 * module.model.std(x)[:, 0]
    assert 0.75 < inside.float().mean() < 0.99


@pytest.mark.parametrize(("solver", "step"), [("gradient", 10), ("gradient", 35), ("varpro", 10)])
def test_resuming_ends_where_an_unbroken_run_does(solver, step, monkeypatch):
    rows, options = loader(*wave(320)), {"solver": solver, "steps": 40, "n_centers": 20}
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1)
    unbroken, resumed = RBFModule(**options), RBFModule(**options)
    trainer(enable_checkpointing=True, callbacks=[saver]).fit(unbroken, rows)
    monkeypatch.setattr(FitPipeline, "start", lambda self: pytest.fail("initialised again"))
    run = trainer()
    run.fit(resumed, rows, ckpt_path=f"saved/step={step}.ckpt")
    assert run.global_step == 40
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())
    assert same_state(rbf_torch.load("saved/step=40.ckpt"), unbroken.model)


def test_a_shortened_run_goes_on_when_given_more_steps_and_a_finished_one_does_not():
    rows, module = loader(*wave(320)), RBFModule(solver="gradient", steps=60, **SMALL)
    for limit, start, end in (
        (10, None, "a.ckpt"),
        (-1, "a.ckpt", "b.ckpt"),
        (-1, "b.ckpt", "c.ckpt"),
    ):
        run = trainer(max_steps=limit)
        run.fit(module, rows, ckpt_path=start)
        run.save_checkpoint(end)
    short, full, again = map(rbf_torch.load, ("a.ckpt", "b.ckpt", "c.ckpt"))
    assert module.progress.step == 60
    assert rmse(full) < rmse(short)
    assert same_state(full, again)


def test_a_checkpoint_is_plain_and_keeps_float64():
    x, y = wave(100, dtype=torch.float64)
    module = RBFModule(n_centers=np.int64(20), centers=x[:20].numpy(), ridge=np.float32(0.5))
    run = trainer()
    run.fit(module, loader(x, y))
    run.save_checkpoint("model.ckpt")
    assert torch.load("model.ckpt", weights_only=True)["hyper_parameters"]["n_centers"] == 20
    loaded = RBFModule.load_from_checkpoint("model.ckpt")
    assert {p.dtype for p in loaded.parameters()} == {torch.float64}
    assert torch.equal(loaded(x), module(x))


def test_an_enum_is_stored_as_its_value():
    basis = enum.Enum("Basis", {"SMOOTH": "matern52"}, type=str).SMOOTH
    run = trainer()
    run.fit(RBFModule(basis=basis, solver="lstsq", **SMALL), loader(*wave(60)))
    run.save_checkpoint("model.ckpt")
    assert type(RBFModule.load_from_checkpoint("model.ckpt").hparams["basis"]) is str


def test_a_failed_save_leaves_the_old_checkpoint(monkeypatch):
    module, run = RBFModule(solver="lstsq", **SMALL), trainer()
    run.fit(module, loader(*wave(60)))
    run.save_checkpoint("model.ckpt")

    def fail_midway(contents, file):
        assert "partial" in file.name
        file.write(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(torch, "save", fail_midway)
    with pytest.raises(OSError, match="disk full"):
        run.save_checkpoint("model.ckpt")
    assert same_state(rbf_torch.load("model.ckpt"), module.model)


def test_a_failed_fit_leaves_the_model_and_a_new_one_replaces_it():
    (x, y), module = wave(60), RBFModule(solver="lstsq", **SMALL)
    trainer().fit(module, loader(x, y))
    before = module(x)
    with pytest.raises(ValueError, match="row 0, column 0"):
        trainer().fit(module, loader(x * torch.nan, y))
    assert torch.equal(module(x), before)
    trainer().fit(module, loader(x, -y))
    torch.testing.assert_close(module(x), -before)


def test_callbacks_see_the_gradient_steps():
    class Losses(Callback):
        def on_train_batch_end(self, trainer, *args):
            losses.append(float(trainer.callback_metrics["train_loss"]))

    losses, module = [], RBFModule(solver="gradient", steps=30, **SMALL)
    trainer(callbacks=[Losses()], enable_progress_bar=True).fit(module, loader(*wave(200)))
    assert len(losses) == 30


def test_loggers_get_the_loss_of_the_steps_that_they_log():
    logged = []
    for name, callbacks in (("alone", []), ("watched", [Callback()])):
        run = trainer(logger=CSVLogger(name), log_every_n_steps=4, callbacks=callbacks)
        run.fit(RBFModule(solver="gradient", steps=14, **SMALL), loader(*wave(200)))
        logged.append(Path(run.logger.log_dir, "metrics.csv").read_text())
    assert logged[0] == logged[1] and len(logged[0].splitlines()) == 5


def test_lightning_does_not_move_a_batch_that_may_be_float64():
    batch = wave(4, dtype=torch.float64)
    assert RBFModule()._apply_batch_transfer_handler(batch, torch.device("meta")) is batch


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="register_basis"):
        RBFModule(basis=torch.exp)
    with pytest.raises(ValueError, match="task"):
        RBFModule("ranking")
    with pytest.raises(rbf_torch.NotFittedError):
        RBFModule()(torch.zeros(1, 2))
    with pytest.raises(ValueError, match="targets"):
        trainer().fit(RBFModule(), loader(torch.zeros(9, 2)))
    with pytest.raises(ValueError, match="precision"):
        trainer(precision="bf16-true").fit(RBFModule(), loader(*wave(60)))
    with pytest.raises(ValueError, match="EMAWeightAveraging"):
        trainer(callbacks=[EMAWeightAveraging()]).fit(RBFModule(), loader(*wave(60)))
