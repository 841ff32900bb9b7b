"""The library's modules under Trainer options and callbacks that change the loop."""

import os
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch.utils.data import DataLoader, Dataset

import rbf_torch
from rbf_torch.fitting import calibration
from rbf_torch.lightning import KMeansModule, RBFModule, SOMModule, loaders
from tests.lightning.helpers import loader, rmse, same_state, trainer, wave

MODULES = {
    "lstsq": lambda: RBFModule(solver="lstsq", n_centers=10, seed=0),
    "gradient": lambda: RBFModule(solver="gradient", steps=7, n_centers=10, seed=0),
    "kmeans": lambda: KMeansModule(3, seed=0),
    "som": lambda: SOMModule((2, 2), epochs=2, seed=0),
}


@pytest.mark.parametrize("name", ["lstsq", "gradient", "kmeans"])
@pytest.mark.parametrize(
    ("trainer_options", "checkpoint_options"),
    [
        ({"accumulate_grad_batches": 3}, {}),
        ({"check_val_every_n_epoch": 5}, {}),
        ({"check_val_every_n_epoch": 5, "min_epochs": 3}, {}),
        ({}, {"every_n_epochs": 10}),
        ({}, {"every_n_train_steps": 5}),
    ],
    ids=str,
)
def test_final_model_is_validated_and_saved(name, trainer_options, checkpoint_options):
    module, callback = MODULES[name](), ModelCheckpoint("saved", **checkpoint_options)
    run = trainer(enable_checkpointing=True, callbacks=[callback], **trainer_options)
    run.fit(module, loader(*wave(300)), loader(*wave(50, seed=1)))
    assert same_state(rbf_torch.load(callback.best_model_path), module.model)
    assert any(key.startswith("val_") for key in run.callback_metrics)
    assert run.check_val_every_n_epoch == trainer_options.get("check_val_every_n_epoch", 1)


def test_monitored_checkpoint_is_saved_between_validation_epochs():
    callback = ModelCheckpoint("saved", monitor="val_loss", every_n_epochs=5)
    run = trainer(enable_checkpointing=True, callbacks=[callback], check_val_every_n_epoch=5)
    run.fit(MODULES["lstsq"](), loader(*wave(100)), loader(*wave(500, seed=9)))
    actual = rmse(rbf_torch.load(callback.best_model_path)) ** 2
    assert actual == pytest.approx(float(callback.best_model_score), rel=1e-4)


def test_checkpoint_path_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run = trainer()
    run.fit(MODULES["kmeans"](), loader(*wave(50)))
    run.save_checkpoint("~/model.ckpt")
    assert os.listdir() == ["home"] and os.listdir("home") == ["model.ckpt"]


@pytest.mark.skipif(os.name != "posix", reason="symbolic links")
def test_checkpoint_replaces_a_link_and_preserves_its_target():
    module, run = MODULES["kmeans"](), trainer()
    run.fit(module, loader(*wave(50)))
    Path("best.ckpt").write_text("best")
    Path("last.ckpt").symlink_to("best.ckpt")
    run.save_checkpoint("last.ckpt")
    assert Path("best.ckpt").read_text() == "best" and len(os.listdir()) == 2
    assert same_state(rbf_torch.load("last.ckpt"), module.model)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped_under_mixed_precision(algorithm):
    module = MODULES["gradient"]()
    options = {"gradient_clip_val": 1.0, "gradient_clip_algorithm": algorithm}
    trainer(precision="bf16-mixed", **options).fit(module, loader(*wave(300)))
    assert module.progress.is_done and rmse(module) < 0.7


@pytest.mark.parametrize("name", ["lstsq", "kmeans", "som"])
def test_idle_step_logs_the_training_loss(name):
    module, (x, y) = MODULES[name](), wave(60)
    run = trainer(callbacks=[EarlyStopping("train_loss")])
    run.fit(module, loader(x, y))
    if name == "lstsq":
        expected = ((module(x)[:, 0] - y) / module.model.output_scale).square().mean()
    else:
        expected = torch.cdist(x, module.model.centers).amin(1).mean()
    assert run.callback_metrics["train_loss"].item() == pytest.approx(expected.item(), rel=1e-3)


def test_early_stopping_ignores_validations_of_the_closed_form(monkeypatch):
    monkeypatch.setattr(calibration, "_select_weight", lambda *_: float(module.progress.step >= 20))
    module = RBFModule(solver="gradient", steps=200, n_centers=10, seed=0)
    run = trainer(callbacks=[EarlyStopping("val_loss", min_delta=10, patience=1)])
    run.fit(module, loader(*wave(300)), loader(*wave(50, seed=1)))
    assert run.global_step == 20


@pytest.mark.parametrize("name", ["lstsq", "gradient", "kmeans"])
def test_learning_rate_finder_does_not_change_the_result(name):
    expected, module, rows = MODULES[name](), MODULES[name](), loader(*wave(300))
    trainer().fit(expected, rows)
    finder = LearningRateFinder(min_lr=0.5, num_training_steps=4, update_attr=False)
    trainer(callbacks=[finder]).fit(module, rows)
    torch.testing.assert_close(module.model.state_dict(), expected.model.state_dict())


def test_stochastic_weight_averaging_is_refused():
    run = trainer(max_epochs=5, callbacks=[StochasticWeightAveraging(0.1)])
    with pytest.raises(ValueError, match="StochasticWeightAveraging"):
        run.fit(MODULES["gradient"](), loader(*wave(60)))


class RandomRows(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return wave(1, seed=index)[0][0]


def record_worker(worker_id):
    Path(f"{os.getpid()}.worker").touch()


@pytest.mark.skipif(os.name != "posix", reason="fork")
def test_streamed_fit_reuses_persistent_workers(monkeypatch):
    monkeypatch.setattr(loaders, "MAX_KEPT_BYTES", 0)
    options = {"worker_init_fn": record_worker, "multiprocessing_context": "fork"}
    rows = DataLoader(RandomRows(), 10, num_workers=1, persistent_workers=True, **options)
    trainer().fit(SOMModule((2, 2), epochs=5), rows)
    # One worker serves every pass of the fit, and one the Trainer's own step.
    assert len(list(Path().glob("*.worker"))) == 2


@pytest.mark.parametrize("name", ["lstsq", "kmeans"])
def test_a_checkpoint_with_a_flipped_bit_is_refused(name):
    module, run, path = MODULES[name](), trainer(), Path("model.ckpt")
    run.fit(module, loader(*wave(300)))
    run.save_checkpoint(path)
    assert same_state(type(module).load_from_checkpoint(path).model, module.model)
    centers = next(v for k, v in module.state_dict().items() if k.endswith(".centers"))
    contents = bytearray(path.read_bytes())
    contents[contents.index(centers.numpy().tobytes()) + 3] ^= 64
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=r"model\.ckpt.*damaged"):
        type(module).load_from_checkpoint(path)
    with pytest.raises(ValueError, match=r"model\.ckpt.*damaged"):
        trainer().fit(MODULES[name](), loader(*wave(300)), ckpt_path=path)
