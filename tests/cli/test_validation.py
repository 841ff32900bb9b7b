"""The command scores a model on rows that do not depend on its training rows."""

import re

import numpy as np
import pandas as pd
import pytest

import rbf_torch
from rbf_torch.lightning import TableDataModule

FIT = "fit --data.path t.csv --data.target y --model.solver lstsq"


def make_subject_table():
    """Targets that are pure noise, shared by each subject's six rows."""
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(40), 6)
    table = pd.DataFrame(rng.normal(size=(40, 3))[subjects]).add_prefix("x")
    return table.assign(
        subject=[f"s{index}" for index in subjects], y=rng.normal(size=40)[subjects]
    )


def read_r2(output):
    return float(re.search(r"R2: (-?[\d.]+)", output)[1])


@pytest.mark.parametrize("option", ["--data.ignore", "--data.groups"])
def test_subjects_are_held_out_whole(run, option):
    make_subject_table().to_csv("t.csv", index=False)
    output = run(f"{FIT} {option} subject --data.holdout 0.25")
    assert "in whole groups" in output and read_r2(output) < 0.3
    assert read_r2(run("test --ckpt_path model.ckpt --data.path t.csv")) == read_r2(output)
    model = rbf_torch.load("model.ckpt")
    assert model.in_features == 3 and model.choices["validation"] == "groups"
    assert read_r2(run(f"{FIT} --data.ignore subject --model.validation random")) > 0.9


def test_time_validation_holds_out_the_last_rows(run):
    pd.DataFrame({"x": np.arange(50) / 7, "y": np.arange(50) / 3}).to_csv("t.csv", index=False)
    training, held_out = TableDataModule("t.csv", "y", validation="time").split()
    assert len(held_out[0]) == 10 and training[1].max() < held_out[1].min()
    assert "validation time" in run(f"{FIT} --data.validation time")


def test_missing_group_label_is_refused(run):
    make_subject_table().replace("s3", "").to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match=r"row 20, column 'subject'.*`groups`"):
        TableDataModule("t.csv", "y", groups="subject").split()
