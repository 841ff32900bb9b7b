"""The tests in tests/ops/kernels, in Triton's interpreter."""

import re

import pytest

from tests.ops.subprocesses import ROOT, needs_interpreter, run_python


@needs_interpreter
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/ops/kernels/test_*.py")), ids=lambda path: path.stem
)
def test_kernels_pass_their_tests_in_the_interpreter(path):
    output = run_python(
        "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path, interpret=True
    )
    # Only a test of offsets past 2³¹ needs a GPU.
    assert re.search(r"\d+ passed(, 1 skipped)?(, \d+ warnings?)? in ", output)
