"""The command under the environment variables that SLURM sets."""

import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pytorch_lightning.utilities import rank_zero_only

from tests.cli.helpers import HOUSES, QUICK, ROOT, read

FIT = f"{HOUSES} {QUICK} --data.holdout 0"
BATCH_SCRIPT = {"NTASKS": 4, "PROCID": 0, "JOB_NAME": "job", "JOB_ID": 1}


def make_task_variables(rank, task_count):
    task = {"NTASKS": task_count, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank, "NODEID": 0}
    return BATCH_SCRIPT | task


def format_variables(variables):
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


@pytest.mark.parametrize(
    "variables",
    [BATCH_SCRIPT, BATCH_SCRIPT | {"NTASKS_PER_NODE": 4}, make_task_variables(2, 4)],
    ids=["batch_script", "tasks_per_node", "independent_task"],
)
def test_a_single_device_run_is_its_own_first_rank(run, monkeypatch, variables):
    os.environ.update(format_variables(variables))
    monkeypatch.setattr(rank_zero_only, "rank", variables["PROCID"])
    assert "Saved" in run(f"{FIT} --trainer.logger CSVLogger --trainer.logger.save_dir logs")
    assert Path("model.ckpt").exists() and Path("model.summary.txt").exists()
    assert list(Path("logs").rglob("metrics.csv"))
    assert os.environ.items() >= format_variables(variables).items()


def test_another_jobs_requeue_checkpoint_is_not_loaded(run):
    predict = "predict --ckpt_path model.ckpt --data.path houses.csv"
    run(f"{FIT} --model.n_centers 3")
    shutil.move("model.ckpt", "hpc_ckpt_1.ckpt")
    run(FIT)
    run(predict)
    expected = read()
    os.environ.update(format_variables(make_task_variables(0, 1)))
    run(FIT)
    run(predict)
    assert read() == expected


def test_an_error_is_printed_on_any_rank(refused):
    os.environ.update(format_variables(make_task_variables(1, 2)))
    message = refused(f"{FIT} --data.path none.csv --trainer.devices 2 --trainer.accelerator cpu")
    assert "rank 1" in message and "none.csv" in message


def test_the_task_count_has_to_match_the_devices(refused):
    os.environ.update(format_variables(make_task_variables(0, 4)))
    assert "SLURM tasks, 4" in refused(f"{FIT} --trainer.devices 2 --trainer.accelerator cpu")


def test_two_tasks_are_the_ranks_of_one_fit():
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    arguments = shlex.split(f"{FIT} --trainer.devices 2 --trainer.accelerator cpu")
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "rbf_torch", *arguments],
            env={**os.environ, **shared, "PYTHONPATH": str(ROOT)}
            | format_variables(make_task_variables(rank, 2)),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [task.communicate(timeout=300)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0]
    assert ["Saved the model" in output for output in outputs] == [True, False]
