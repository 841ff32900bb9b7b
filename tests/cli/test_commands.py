import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch

import rbf_torch
from rbf_torch.cli import main
from rbf_torch.fitting.pipeline import FitPipeline
from rbf_torch.sklearn import RBFRegressor
from tests.cli.helpers import HOUSES, LABELS, QUICK, ROOT, numbers, read, write


def test_the_digits_config_reaches_98_percent(run):
    config = f"--config {shlex.quote(str(ROOT / 'configs/digits.yaml'))}"
    (line,) = re.findall("Held-out accuracy.*", run(f"fit {config}", pictures=True))
    assert float(re.search(r"([\d.]+)%", line)[1]) >= 98
    assert line in Path("model.summary.txt").read_text()
    assert line in run(f"test {config} --ckpt_path model.ckpt")
    assert Path("model.confusion.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("diabetes", "Held-out RMSE"), ("kmeans", "3 clusters"), ("som", "topographic error")],
)
def test_the_other_configs(run, name, expected):
    assert expected in run(f"fit --config {shlex.quote(str(ROOT / 'configs' / name))}.yaml")


def test_regression_from_a_table_to_predictions(run):
    out = run(f"{HOUSES} {QUICK} --data.ignore 007 --output out/m.ckpt", pictures=True)
    assert "Read 90 rows" in out and "n_centers 12" in out
    names = {"m.ckpt", "m.summary.txt", "m.predicted.png", "m.curve.png", "m.importances.png"}
    assert set(os.listdir("out")) == names
    write("new.csv", ["other", "AREA"], [("a", 0.5), ("b", ""), ("c", 6.5), ("d", 60)])
    assert "1 missing" in run("predict --ckpt_path out/m.ckpt --data.path new.csv")
    columns = {name: numbers(cells) for name, cells in read().items()}
    assert list(columns) == ["prediction", "std", "novelty"]
    np.testing.assert_allclose(columns["prediction"][:3] - 1e9, [50, 350, 650], atol=8)
    assert columns["std"].argmax() == columns["novelty"].argmax() == 3


def test_the_saved_model_has_every_row_as_the_estimator_does(run):
    assert "No pictures" in run(f"{HOUSES} --data.ignore 007")
    table = read("houses.csv")
    x, y = numbers(table["area"])[:, None], numbers(table["price"])
    expected = RBFRegressor(random_state=0).fit(x, y).predict(x)
    found = rbf_torch.load("model.ckpt")(torch.from_numpy(x)).detach()[:, 0]
    np.testing.assert_allclose(found - 1e9, expected - 1e9, atol=0.5)
    assert "Training RMSE" in run("test --ckpt_path model.ckpt --data.path houses.csv")


def test_labels_come_through_as_written_after_a_second_fit_in_the_folder(run):
    run(f"{HOUSES} {QUICK}")
    run(f"fit --data.path houses.csv --data.target 007 {QUICK}", pictures=True)
    assert Path("model.regions.png").exists()
    run("predict --ckpt_path model.ckpt --data.path houses.csv")
    columns = read()
    assert columns["prediction"] == ["NA", "007", "'=1+1"] * 30
    np.testing.assert_allclose(sum(numbers(columns[f"probability_{c}"]) for c in LABELS), 1, 1e-6)
    write("test.csv", ["price", "area", "007"], [(1e9 + 50, 0.5, y) for y in ("NA", "new", "")])
    assert "accuracy: 50.00%" in run("test --ckpt_path model.ckpt --data.path test.csv")


def test_clusters_and_grid_cells(run):
    fit = "fit --data.path houses.csv --data.target 007 --data.standardize true"
    write("new.csv", ["area", "price"], zip(*map(read("houses.csv").get, ("area", "price"))))
    run(f"{fit} --model KMeansModule --model.n_clusters 3", pictures=True)
    run("predict --ckpt_path model.ckpt --data.path new.csv")
    clusters = read()["prediction"]
    assert clusters == clusters[:3] * 30 and len(set(clusters)) == 3
    assert "Test quantization error" in run("test --ckpt_path model.ckpt --data.path new.csv")
    run(f"{fit} --model SOMModule --model.shape [2,5]", pictures=True)
    run("predict --ckpt_path model.ckpt --data.path new.csv")
    cells = {name: numbers(texts) for name, texts in read().items()}
    assert (cells["prediction"] == 5 * cells["row"] + cells["column"]).all()
    assert all(
        Path(f"model.{n}.png").exists() for n in ("clusters", "u_matrix", "labels", "planes")
    )


def test_reading_options_stay_text_and_are_remembered(run):
    rows = [(i + 10, "é" if i % 2 else "007", i / 9) for i in range(30)]
    write("t.csv", ["5", "NaN", "null"], rows, encoding="latin-1")
    options = "--data.encoding latin-1 --data.header true --data.missing 007 --data.target null"
    out = run(f"fit --data.path t.csv {options} --data.categorical 5,NaN {QUICK} --data.holdout 0")
    assert "'5': 30 categories" in out and "15 missing" in out
    write("new.csv", ["5", "NaN"], [(1, "é")], encoding="latin-1")
    assert "Wrote 1 " in run("predict --ckpt_path model.ckpt --data.path new.csv")


def test_another_sheet_of_the_fitted_workbook_is_scored_whole(run):
    book = openpyxl.Workbook()
    for name, count in (("old", 40), ("new", 25)):
        sheet = book.create_sheet(name)
        for row in [("a", "y"), *((i, i + 0.5) for i in range(count))]:
            sheet.append(row)
    book.save("t.xlsx")
    run(f"fit --data.path t.xlsx --data.sheet old --data.target y --data.holdout 0.2 {QUICK}")
    test = "test --ckpt_path model.ckpt --data.path t.xlsx"
    assert re.search(r"Held-out .*\(8 rows", run(test))
    assert re.search(r"Test .*\(25 rows", run(f"{test} --data.sheet new"))


def test_a_printed_config_repeats_the_command(run, capsys):
    line = f"fit --data.path houses.csv --data.target 007 --data.ignore price {QUICK}"
    with pytest.raises(SystemExit, match="0"):
        main([*line.split(), "--print_config"])
    Path("config.yaml").write_text(capsys.readouterr().out)
    assert run("fit --config config.yaml") == run(line)


def test_every_row_can_be_a_centre(run):
    assert "n_centers 90" in run(f"{HOUSES} --model.n_centers 90 --model.solver lstsq")


def test_ctrl_c_leaves_the_old_model_and_a_checkpoint_to_resume_from(run, capsys, monkeypatch):
    run(f"{HOUSES} {QUICK}")
    old, steps, loss = Path("model.ckpt").read_bytes(), [], FitPipeline.compute_loss

    def interrupted(self, batch):
        steps.append(step := self.state.step)
        if step == 5:
            signal.raise_signal(signal.SIGINT)
        return loss(self, batch)

    monkeypatch.setattr(FitPipeline, "compute_loss", interrupted)
    with pytest.raises(SystemExit, match="130"):
        main(f"{HOUSES} --model.solver gradient --model.steps 20 --data.holdout 0.2".split())
    assert Path("model.ckpt").read_bytes() == old
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert "Held-out" in run(capsys.readouterr().err.split("rbf-torch ")[1])
    assert steps == list(range(20))
    assert not Path("model.last.ckpt").exists()


def test_the_trainers_callbacks_and_loggers_apply(run):
    callback = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor val_loss"
    run(
        f"{HOUSES} --model.solver gradient --trainer.max_steps 3 {callback}"
        " --trainer.logger CSVLogger --trainer.logger.save_dir logs"
    )
    assert "val_r2" in next(Path("logs").rglob("metrics.csv")).read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train", "fit, test, export, predict"),
        ("fit", "--data.path"),
        ("fit --data.path houses.csv", "--data.target"),
        ("fit --data.path none.csv --data.target price", "no file none.csv"),
        ("fit --data.path houses.csv --data.target cost", "'price'"),
        ("fit --config none.yaml", "none.yaml"),
        (f"{HOUSES} --colour red", "--colour"),
        (f"{HOUSES} --model.bias perhaps", "perhaps"),
        (f"{HOUSES} --model.n_centers 0", "n_centers"),
        (f"{HOUSES} --model.n_centers 500", "n_centers"),
        (f"{HOUSES} --trainer.accelerator abacus", "abacus"),
        (f"{HOUSES} --output houses.csv", "also an input"),
        (f"{HOUSES} --output houses.csv/m.ckpt", "not a folder"),
        (f"{HOUSES} --output other.csv", ".ckpt"),
        ("predict --data.path houses.csv", "--ckpt_path"),
        ("predict --data.path houses.csv --ckpt_path houses.csv", "model file"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(refused, line, expected):
    assert expected in refused(line)
    assert os.listdir() == ["houses.csv"]


def test_mistakes_with_a_fitted_model(run, refused):
    run(f"{HOUSES} {QUICK}")
    os.symlink("houses.csv", "link.csv")
    write("new.csv", ["007", "price"], [("NA", 1)])
    predict = "predict --ckpt_path model.ckpt --data.path"
    assert "also an input" in refused(f"{predict} houses.csv --output link.csv")
    assert "also an input" in refused(f"{predict} houses.csv --output model.ckpt")
    assert "'area'" in refused(f"{predict} new.csv")
    assert "began with" in refused("fit --ckpt_path model.ckpt --data.path new.csv")
    assert "--model.n_centers" in refused("fit --ckpt_path model.ckpt --model.n_centers 5")


@pytest.mark.parametrize(
    "change",
    [
        {"rbf_torch_module": "planted.Module"},
        {"hyper_parameters": {"_class_path": "planted.Module", "_instantiator": "planted.make"}},
        {"hyper_parameters": {"basis": {"class_path": "planted.Module"}}},
    ],
)
def test_a_checkpoint_imports_nothing(run, refused, monkeypatch, change):
    run(f"{HOUSES} {QUICK} --data.holdout 0")
    Path("planted.py").write_text("")
    monkeypatch.syspath_prepend(".")
    torch.save(torch.load("model.ckpt") | change, "odd.ckpt")
    for command in ("fit", "test", "predict"):
        assert "foreign" in refused(f"{command} --ckpt_path odd.ckpt --data.path houses.csv")
    assert "planted" not in sys.modules


@pytest.mark.parametrize("command", ["", "fit", "test", "predict"])
def test_help_is_short(run, command):
    assert 5 < len(run(f"{command} --help").splitlines()) < 40


def test_help_waits_for_neither_lightning_nor_torch():
    command = [sys.executable, "-X", "importtime", "-m", "rbf_torch", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "usage: rbf-torch" in done.stdout and "pytorch_lightning" not in done.stderr
    assert " torch\n" not in done.stderr


def test_a_process_of_its_own_ends_without_noise(tmp_path):
    stored = ROOT / "tests" / "stored" / "format1"
    flags = "--ckpt_path", stored / "kmeans.ckpt", "--data.path", stored / "table.csv"
    command = [sys.executable, "-m", "rbf_torch", "predict", *flags, "--output", tmp_path / "p.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stderr == "" and (tmp_path / "p.csv").exists()


def test_quoted_list_item_keeps_its_comma(run):
    write("t.csv", ["a", "y"], [("5,NaN" if i == 3 else i / 7, i % 2) for i in range(30)])
    options = """--data.missing '["-200", "5,NaN"]'"""
    assert "1 missing" in run(f"fit --data.path t.csv --data.target y {QUICK} {options}")
