"""`scripts/gpu_check.py`, at small sizes on the CPU."""

import json
import os
import sys
import time

import pytest

from scripts.gpu.run import OURS, Run
from scripts.gpu_check import run_stage
from tests.ops.subprocesses import needs_interpreter, run_python


@needs_interpreter
def test_gpu_check_runs_through(tmp_path):
    one_test = "tests/ops/kernels/test_neighbors.py::test_sums_count_past_float32"
    options = "--device", "cpu", "--timeout-factor", "10", "--tests", one_test
    printed = run_python("scripts/gpu_check.py", tmp_path, *options, interpret=False)
    results = json.loads((tmp_path / "gpu_check.json").read_text())
    timed = {row["stage"] for row in results["rows"] if OURS in row.get("seconds", ())}
    assert timed == {"layer", "prediction", "kmeans", "som", "solve"}
    assert "1 passed" in printed and "FAILED" not in printed


@pytest.mark.skipif(sys.platform != "linux", reason="stages are forked")
@pytest.mark.parametrize(
    ("fault", "seconds", "note"),
    [
        (lambda: 1 / 0, 600, "ZeroDivisionError"),
        (lambda: os._exit(3), 600, "exit code 3"),
        (lambda: time.sleep(600), 0, "stopped after"),
    ],
    ids=["error", "crash", "hang"],
)
def test_a_stage_that_fails_is_reported_and_survived(tmp_path, fault, seconds, note):
    def stage(run):
        run.record("first")
        fault()

    *earlier, last = run_stage(stage, Run("layer", "cpu", tmp_path, None), seconds)
    assert not last["ok"] and note in last["note"]
    assert not seconds or [row["case"] for row in earlier] == ["first"]
