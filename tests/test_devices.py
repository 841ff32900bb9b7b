"""The torch path puts every tensor where it belongs, and no global setting changes its results."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch

import rbf_torch
from tests.entry_points import CLUSTERERS, ENTRY_POINTS, Data, network
from tests.reference import assert_close
from tests.simulated_device import Simulated

CPU = torch.device("cpu")
ROWS = 420

every_entry_point = pytest.mark.parametrize("name", ENTRY_POINTS)


@cache
def plain_results(name):
    return list(ENTRY_POINTS[name](CPU, Data.of(ROWS)))


def assert_same_results(name, device, setting):
    expected, data = plain_results(name), Data.of(ROWS)
    with setting:
        results = list(ENTRY_POINTS[name](device, data))
        assert {result.device for result in results if torch.is_tensor(result)} <= {device}
    for result, plain in zip(results, expected, strict=True):
        # Conjugate gradients stop at a tolerance, and rounding decides at which step.
        assert_close(result, plain, 2e-2 if name == "solve-cg" else 2e-4)


@pytest.fixture
def simulate(monkeypatch):
    def simulated(kind, free=2**34):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
        for reading in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(torch.cuda, reading, lambda device: 0)
        return Simulated(kind)

    with rbf_torch.backend("torch"):
        yield simulated


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@contextmanager
def reduced_precision(device):
    """Autocast, and float32 products in TF32 or bfloat16."""
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting, value in zip(settings, ("tf32", "bf16", "bf16")):
            setting.fp32_precision = value
        with torch.autocast(device.type, torch.bfloat16):
            yield
    finally:
        for setting, value in zip(settings, before):
            setting.fp32_precision = value


@every_entry_point
def test_no_tensor_is_made_on_the_default_device(device, name):
    assert_same_results(name, device, torch.device("meta"))


@every_entry_point
def test_global_settings_change_no_result(device, deterministic, name):
    assert_same_results(name, device, reduced_precision(device))


@every_entry_point
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_an_accelerators_rules_are_kept(simulate, deterministic, kind, name):
    mode = simulate(kind)
    assert_same_results(name, mode.device, mode)


def gradients(model, x, as_layer):
    out = (model.rbf if as_layer else model)(x)
    inputs = (x, *(model.rbf if as_layer else model).parameters())
    # `backward` and `autograd.grad` would suspend the default device for the backward pass.
    return torch.autograd.graph._engine_run_backward(
        (out,), (out.detach(),), False, False, inputs, False, accumulate_grad=False
    )


@pytest.mark.parametrize("as_layer", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"sigma_per": "feature", "normalize": True}, {"basis": "laplacian"}], ids=str
)
def test_backward_passes(device, options, as_layer):
    data = Data.of(ROWS)
    expected = gradients(network(CPU, data, **options), data.x.clone().requires_grad_(), as_layer)
    model, x = network(device, data, **options), data.x.to(device).requires_grad_()
    with rbf_torch.tile_budget(2**14), reduced_precision(device), torch.device("meta"):
        found = gradients(model, x, as_layer)
    for gradient, plain in zip(found, expected, strict=True):
        assert_close(gradient, plain, 2e-4)


@pytest.mark.parametrize(
    "name", ["forward-center", "forward-custom", "solve-gram", "solve-lstsq", "som-fit", "read_map"]
)
def test_syncs_do_not_grow_with_the_number_of_tiles(simulate, name):
    data, syncs = Data.of(ROWS), []
    for budget in (2**14, 2**12):
        with simulate("cuda") as mode, rbf_torch.tile_budget(budget):
            ENTRY_POINTS[name](mode.device, data)
        syncs.append(mode.syncs)
    assert syncs[0] == syncs[1]


def test_a_layer_can_be_assigned_a_state_from_another_device(simulate):
    with simulate("cuda") as mode:
        source, layer = rbf_torch.RBFLayer(3, 5, device=mode.device), rbf_torch.RBFLayer(3, 5)
        layer.load_state_dict(source.state_dict(), assign=True)
        assert layer(source.centers).device == mode.device


def test_forward_never_syncs(simulate):
    data = Data.of(ROWS)
    with simulate("cuda") as mode:
        x = data.x.to(mode.device)
        models = [network(mode.device, data), CLUSTERERS["som"]().fit(x)]
        before = mode.syncs
        for model in (*models, models[0].rbf):
            model(x)
    assert mode.syncs == before > 0


@pytest.mark.parametrize("job", ["kmeans", "online", "som", "init", "solve"])
def test_data_larger_than_the_device_is_streamed(simulate, monkeypatch, job):
    monkeypatch.setattr("rbf_torch.batches.CHUNK_CELLS", 2**12)
    monkeypatch.setattr("rbf_torch.cluster.base.MIN_SAMPLE", 2**8)
    monkeypatch.setattr("rbf_torch.nn.layer.WIDTH_ROWS", 2**8)
    x = torch.randn(2**12, 32)
    with simulate("cuda", free=x.nbytes) as mode, rbf_torch.tile_budget(2**14):
        model = rbf_torch.RBFNetwork(32, 4, device=mode.device)
        if job == "solve":
            model.solve(x, x[:, 0])
        elif job == "init":
            model.init_from_data(x, "random")
        else:
            short = {"max_iter": 3} if job == "kmeans" else {}
            CLUSTERERS[job](device=mode.device, **short).fit(x).predict(x)
    assert 0 < mode.largest_bytes < x.nbytes
