"""The command replaces or deletes only a file that it wrote for that purpose."""

import os
import shlex
import shutil
import signal
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.serialization import config as serialization_config

import rbf_torch
from rbf_torch.cli import main
from rbf_torch.cli.callbacks import Saver
from tests.cli.helpers import HOUSES, QUICK, ROOT

FIT = f"{HOUSES} {QUICK} --data.holdout 0"
REFINE = f"{HOUSES} --model.n_centers 8 --model.solver gradient --model.steps 6 --data.holdout 0"
PREDICT = "predict --ckpt_path model.ckpt --data.path houses.csv"
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, sheet_name="predictions"),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.fixture
def interrupt(capsys, monkeypatch):
    """Stops a fit after its first step, and returns the command that resumes it."""

    def interrupt(line):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(
                Saver, "on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGINT)
            )
            main(shlex.split(line))
        return capsys.readouterr().err.split("rbf-torch ")[1]

    return interrupt


def read_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("suffix", WRITERS)
def test_predict_replaces_only_predictions(run, refused, suffix):
    run(FIT)
    path = Path(f"table.{suffix}")
    WRITERS[suffix](pd.DataFrame({"prediction": [1], "std": [1], "novelty": [1], "y": [2]}), path)
    before = path.read_bytes()
    message = refused(f"{PREDICT} --output {path}")
    assert str(path) in message and "--overwrite" in message and path.read_bytes() == before
    run(f"{PREDICT} --output {path} --overwrite")
    assert path.read_bytes() != before
    run(f"{PREDICT} --output {path}")


def test_predict_keeps_a_workbook_that_was_extended(run, refused):
    run(FIT)
    for extend in (lambda book: book.create_sheet(), lambda book: book.active.cell(5, 9, "note")):
        run(f"{PREDICT} --output p.xlsx --overwrite true")
        extend(book := openpyxl.load_workbook("p.xlsx"))
        book.save("p.xlsx")
        assert "--overwrite" in refused(f"{PREDICT} --output p.xlsx")


def test_predict_keeps_the_target_of_a_link_and_every_input(run, refused):
    run(FIT)
    shutil.copy("houses.csv", "other.csv")
    os.symlink("other.csv", "predictions.csv")
    before = read_directory()
    assert "--overwrite" in refused(PREDICT)
    assert "also an input" in refused(f"{PREDICT} --output houses.csv --overwrite")
    assert read_directory() == before


def test_an_empty_file_is_replaced(run):
    Path("model.ckpt").touch()
    Path("predictions.csv").touch()
    run(FIT)
    assert "Wrote 90" in run(PREDICT)


@pytest.mark.parametrize("kind", ["text", "model_file", "callback_checkpoint", "unfinished"])
def test_fit_replaces_only_its_own_model(run, refused, interrupt, kind):
    if kind == "text":
        Path("kept.ckpt").write_text("notes")
    elif kind == "model_file":
        rbf_torch.save(rbf_torch.RBFLayer(2, 3), "kept.ckpt")
    elif kind == "unfinished":
        interrupt(REFINE)
        os.rename("model.last.ckpt", "kept.ckpt")
    else:
        options = "--trainer.callbacks.dirpath . --trainer.callbacks.filename kept"
        run(f"{FIT} --trainer.callbacks+=ModelCheckpoint {options}")
    before = read_directory()
    assert "--overwrite" in refused(f"{FIT} --output kept.ckpt")
    assert read_directory() == before
    run(f"{FIT} --output kept.ckpt --overwrite")
    run(f"{FIT} --output kept.ckpt")
    assert isinstance(rbf_torch.load("kept.ckpt"), rbf_torch.RBFModel)


def test_a_repeated_fit_replaces_its_own_files_even_without_the_old_model(run):
    run(FIT, pictures=True)
    before = read_directory()
    os.remove("model.ckpt")
    run(f"{FIT} --model.n_centers 5", pictures=True)
    after = read_directory()
    assert after.keys() == before.keys()
    assert [name for name in after if after[name] == before[name]] == ["houses.csv"]
    with Image.open("model.predicted.png") as image:
        image.verify()


def test_fit_numbers_a_companion_whose_name_is_taken(run):
    run(f"{FIT} --output model.pt", pictures=True)  # Another model with the same stem.
    with open("model.summary.txt", "a") as summary:
        summary.write("notes")
    before = read_directory()
    for _ in range(2):
        output = run(FIT, pictures=True)
    added = {
        "model.ckpt",
        "model.summary-2.txt",
        "model.predicted-2.png",
        "model.importances-2.png",
    }
    assert read_directory().keys() - before.keys() == added
    assert all(name in output for name in added)
    assert read_directory().items() >= before.items()
    assert "model.summary-3.txt" in run(f"{FIT} --output model.pt")
    assert "model.summary.txt" in run(f"{FIT} --overwrite")


def test_overwrite_keeps_inputs_and_link_targets_that_have_a_companions_name(run):
    shutil.copy("houses.csv", "model.summary.txt")
    Path("photo.png").write_bytes(b"photo")
    os.symlink("photo.png", "model.predicted.png")
    before = read_directory()
    run(f"{FIT} --data.path model.summary.txt --overwrite", pictures=True)
    assert read_directory().items() >= before.items()


def test_fit_replaces_the_files_of_an_older_format(run):
    for name in ("kmeans.ckpt", "kmeans.summary.txt"):
        shutil.copy(ROOT / "tests/stored/format2/commands" / name, name)
    run(f"{FIT} --output kmeans.ckpt")
    assert "houses.csv" in Path("kmeans.summary.txt").read_text()


def test_fit_keeps_a_finished_model_named_last(run, interrupt):
    run(f"{FIT} --output run.last.ckpt")
    before = read_directory()
    resume = interrupt(f"{REFINE} --output run.ckpt --overwrite")
    assert "run.last-2.ckpt" in resume and "--overwrite" in resume
    run(resume)
    run("fit --ckpt_path run.last.ckpt --output run.ckpt")
    assert read_directory().items() >= before.items()
    assert not Path("run.last-2.ckpt").exists()


def test_fit_deletes_only_the_unfinished_checkpoint_of_the_same_fit(run, interrupt):
    interrupt(REFINE)
    before = Path("model.last.ckpt").read_bytes()
    run(FIT)
    assert Path("model.last.ckpt").read_bytes() == before
    run(REFINE)
    assert not Path("model.last.ckpt").exists()


def test_a_resumed_fit_replaces_its_checkpoint_but_not_through_a_link(run, refused, interrupt):
    interrupt(REFINE)
    os.rename("model.last.ckpt", "best.ckpt")
    os.symlink("best.ckpt", "last.ckpt")
    assert "--overwrite" in refused("fit --ckpt_path last.ckpt --output last.ckpt")
    run("fit --ckpt_path best.ckpt --output best.ckpt")


def test_resuming_reads_the_verified_checkpoint(run, interrupt, monkeypatch, tmp_path):
    interrupt(REFINE)
    contents = bytearray(Path("model.last.ckpt").read_bytes())
    with zipfile.ZipFile("model.last.ckpt") as archive:
        offset = archive.start_dir
        for record in archive.infolist():
            contents[offset + 38] ^= 0x10 * ("/data/" in record.filename)  # The directory flag.
            offset += 46 + len(record.filename) + len(record.extra)
    Path("flagged.ckpt").write_bytes(contents)
    run("fit --ckpt_path model.last.ckpt")
    monkeypatch.setenv("HOME", str(tmp_path))
    with serialization_config.patch({"load.mmap": True}):
        run("fit --ckpt_path ~/flagged.ckpt --output other.ckpt")
    actual, expected = (rbf_torch.load(name).state_dict() for name in ("other.ckpt", "model.ckpt"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
