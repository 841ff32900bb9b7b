"""A checkpoint gives the command's predictions without the command."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rbf_torch
from tests.stored.fixtures import STORED
from tests.test_export import needs_runtime, run_session

FIT = "fit --data.path houses.csv --model.n_centers 8 --data.holdout 0.2"


@pytest.mark.parametrize("target", ["price", "007"])
def test_predict_table_matches_the_command_and_keeps_empty_rows(run, target):
    assert "Most important columns: '" in run(
        f"{FIT} --data.target {target} --data.standardize true"
    )
    header, *rows = Path("houses.csv").read_text().splitlines()
    Path("new.csv").write_text("\n".join([header, ",,", rows[0], "", rows[1], ",,", "", ""]))
    run("predict --ckpt_path model.ckpt --data.path new.csv")
    expected = pd.read_csv(
        "predictions.csv",
        keep_default_na=False,
        na_values="",
        dtype={"prediction": str if target == "007" else float},
    )
    actual = pd.DataFrame(rbf_torch.load("model.ckpt").predict_table("new.csv"))
    assert expected.novelty.isna().tolist() == [True, False, True, False, True]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-5)


@pytest.mark.parametrize("format_name", ["format1", "format2/commands"])
@pytest.mark.parametrize("name", ["regression", "classification"])
def test_stored_checkpoint_predicts_a_table(format_name, name):
    directory = STORED / format_name
    actual = rbf_torch.load(directory / f"{name}.ckpt").predict_table(directory / "table.csv")
    expected = pd.read_csv(directory / f"{name}.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(
        pd.DataFrame(actual)[expected.columns], expected, check_dtype=False, rtol=1e-4, atol=1e-6
    )


def test_predict_table_does_not_import_lightning():
    directory = STORED / "format2" / "commands"
    code = (
        "import sys, rbf_torch; rbf_torch.load(sys.argv[1]).predict_table(sys.argv[2]);"
        "assert not {'pytorch_lightning', 'sklearn'} & set(sys.modules)"
    )
    arguments = [directory / "regression.ckpt", directory / "table.csv"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=STORED.parents[1])


@needs_runtime
def test_export_writes_a_file_that_agrees_and_replaces_only_its_own(run, refused):
    run(f"{FIT} --data.target price --data.standardize true")
    Path("other.onnx").write_text("something else")
    assert "--overwrite" in refused("export --ckpt_path model.ckpt --output other.onnx")
    assert "--ckpt_path" in refused("export")
    run("export --ckpt_path model.ckpt")
    frame = pd.read_csv("houses.csv", dtype={"007": str}, keep_default_na=False)
    expected = rbf_torch.load("model.ckpt").predict_table(frame)["prediction"]
    np.testing.assert_allclose(run_session("model.onnx", frame)["prediction"], expected, 0, 1e-2)
    assert Path("model.onnx").read_bytes()[2:13] == b"\x12\x09rbf_torch"
