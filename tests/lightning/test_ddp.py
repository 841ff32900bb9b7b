import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rbf_torch
from rbf_torch.cli import main
from tests.lightning import two_ranks
from tests.lightning.helpers import rmse, wave


def test_two_ranks_match_one(monkeypatch):
    x, y = wave(301, dtype=torch.float64)
    np.savetxt("t.csv", np.c_[x, y], delimiter=",", header="a,b,y", comments="")
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, two_ranks.__file__]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Held-out RMSE") == run.stdout.count("Wrote 301 predictions") == 1

    (first, first_states), (second, second_states) = map(torch.load, ("rank0.pt", "rank1.pt"))
    torch.testing.assert_close(first_states, second_states, rtol=0, atol=0)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, two_ranks.results(1), rtol=1e-6, atol=1e-6)

    model = rbf_torch.load("model.ckpt")
    written = np.loadtxt("predictions.csv", delimiter=",", skiprows=1)[:, 0]
    np.testing.assert_allclose(written, model(x).detach()[:, 0], atol=1e-9)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    main(["fit", *two_ranks.TABLE.split(), "--model.steps", "40", "--output", "one.ckpt"])
    assert rmse(model) == pytest.approx(rmse(rbf_torch.load("one.ckpt")), rel=0.25)
