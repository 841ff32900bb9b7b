import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rbf_torch
from rbf_torch.ops import dispatch, tiling
from rbf_torch.ops.dispatch import are_kernels_enabled, backend
from tests.reference import assert_close

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def simulate_machine(monkeypatch):
    def simulate(triton=True, capability=(9, 0), hip=None):
        dispatch._is_supported.cache_clear()
        monkeypatch.setattr(dispatch, "find_spec", lambda name: triton or None)
        monkeypatch.setattr(dispatch, "is_interpreted", lambda: False)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "The GPU")

    yield simulate
    dispatch._is_supported.cache_clear()


def test_the_torch_path_never_imports_triton():
    code = (
        "import sys, torch, rbf_torch; x = torch.randn(300, 9);"
        "rbf_torch.RBFNetwork(9, 40).init_from_data(x)(x).sum().backward();"
        "sys.exit('triton' in sys.modules)"
    )
    root = rbf_torch.__path__[0] + "/.."
    assert subprocess.run([sys.executable, "-c", code], cwd=root).returncode == 0


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"backend: expected .*triton"), backend("cuda"):
        pass


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (12, 0)])
def test_auto_enables_the_kernels_on_a_supported_gpu(simulate_machine, capability):
    simulate_machine(capability=capability)
    assert are_kernels_enabled(GPU) and not are_kernels_enabled(CPU)
    with backend("torch"):
        assert not are_kernels_enabled(GPU)


@pytest.mark.parametrize(
    "machine", [{"capability": (7, 5)}, {"triton": False}, {"hip": "7.0"}], ids=str
)
def test_auto_uses_torch_ops_on_other_gpus(simulate_machine, machine):
    simulate_machine(**machine)
    assert not are_kernels_enabled(GPU)


def test_blocks_nest_and_end_after_an_error(simulate_machine):
    simulate_machine()
    with pytest.raises(KeyError), backend("torch"):
        with backend("triton"):
            assert are_kernels_enabled(GPU)
        assert not are_kernels_enabled(GPU)
        raise KeyError
    assert are_kernels_enabled(GPU)


def test_settings_belong_to_one_thread(simulate_machine):
    simulate_machine()

    def read_settings():
        return are_kernels_enabled(GPU), tiling.get_tile_bytes(CPU)

    defaults = read_settings()
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(read_settings).result() == defaults
        with backend("torch"), rbf_torch.tile_budget(99):
            assert read_settings() == (False, 99)
            assert other_thread.submit(read_settings).result() == defaults


def test_a_checkpointed_forward_pass_is_repeated_with_the_same_settings(device):
    layer, x = rbf_torch.RBFLayer(9, 40, device=device), torch.randn(300, 9, device=device)
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.centers)
    with backend("torch"):
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert_close(layer.centers.grad, expected, 1e-5)


@pytest.mark.parametrize(
    ("lack", "reason"),
    [({"triton": False}, "not installed"), ({"capability": None}, "no NVIDIA GPU")],
)
def test_triton_says_at_once_why_it_cannot_run(simulate_machine, lack, reason):
    simulate_machine(**lack)
    with pytest.raises(RuntimeError, match=reason), backend("triton"):
        pass


def test_triton_refuses_tensors_that_it_cannot_reach(simulate_machine):
    simulate_machine(capability=(7, 5))
    with backend("triton"):
        with pytest.raises(RuntimeError, match="the tensors are on cpu"):
            rbf_torch.RBFLayer(2, 3)(torch.randn(4, 2))
        with pytest.raises(RuntimeError, match="The GPU is too old"):
            are_kernels_enabled(GPU)
