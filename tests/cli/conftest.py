import os
import shlex
import sys
from unittest import mock

import numpy as np
import pytest

# Before any test hides matplotlib, which torchmetrics would miss.
import rbf_torch.lightning  # noqa: F401
from rbf_torch.cli import main
from tests.cli.helpers import LABELS, write


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    area, kind = rng.uniform(0, 1, 90) + np.arange(90) % 3 * 3, np.arange(90) % 3
    price = 1e9 + 100 * area + rng.normal(size=90)
    write("houses.csv", ["area", "007", "price"], zip(area, np.take(LABELS, kind), price))
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command that has to succeed in silence on stderr, and returns what it printed."""

    def run(line, pictures=False):
        with monkeypatch.context() as patch:
            if not pictures:
                patch.setitem(sys.modules, "matplotlib", None)
            main(shlex.split(line))
        out, err = capsys.readouterr()
        assert err == ""
        return out

    return run


@pytest.fixture
def refused(capsys):
    def refused(line):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(line))
        (message,) = capsys.readouterr().err.splitlines()
        assert stop.value.code == 2
        return message

    return refused
