"""Triton's mode is fixed when it is imported, so tests of the kernels start a process."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
needs_interpreter = pytest.mark.skipif(
    find_spec("triton") is None
    or (version("triton").startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0"),
    reason="needs Triton's interpreter, which in 3.6 needs numpy<2.4",
)


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout
