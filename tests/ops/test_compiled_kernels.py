"""The kernels compile for GPUs that need not be present."""

import json

import pytest

from tests.ops.subprocesses import needs_triton, run_python

# A consumer GPU (sm_86, sm_89) has the least shared memory, and runs the layouts of sm_80.
SHARED_BYTES, HOPPER_SHARED_BYTES = 99 * 1024, 227 * 1024


@needs_triton
@pytest.mark.parametrize("capability", ["80", "90"])
def test_kernels_compile_once_for_any_size_and_fit_the_gpu(capability):
    report = json.loads(run_python("-m", "tests.ops.compiled_kernels", capability, interpret=False))
    for name, kernel in report.items():
        assert kernel["variant_count"] == 1 and not kernel["has_single_tf32"], name
        assert kernel["shared_bytes"] <= (
            HOPPER_SHARED_BYTES if capability == "90" else SHARED_BYTES
        ), name
        if not name.startswith("widest readout"):
            assert not kernel.get("spill_count"), name
        if kernel["instruction_limit"] is not None and capability == "90":
            assert kernel["instructions_per_pair"] <= kernel["instruction_limit"], name
