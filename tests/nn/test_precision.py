"""Activations are right for the current values at any scale, and no global setting is touched."""

import math
import subprocess
import sys

import pytest
import torch
from torch import func

import rbf_torch
from rbf_torch import RBFLayer, RBFNetwork
from rbf_torch.ops.matmul import contraction, product
from tests import reference
from tests.reference import assert_close
from tests.simulated_device import Simulated

# Centring rounds a coordinate by ε times its size, which is up to 3e6 widths here.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-8}


@pytest.fixture(autouse=True)
def select_by_values(monkeypatch):
    """Small inputs would take differences whatever their values."""
    monkeypatch.setattr("rbf_torch.ops.rbf.autograd.MAX_TINY_SIZE", 0)


def run_on_simulated_gpu(layer, x):
    with rbf_torch.backend("torch"), Simulated("cuda") as mode:
        state = {name: tensor.to(mode.device) for name, tensor in layer.state_dict().items()}
        out = func.functional_call(layer, state, x.to(mode.device))
        assert mode.syncs == 0
        return out.cpu()


# Each prepares a function before the layer's values change.
ROUTES = {
    "eager": lambda layer, x: layer,
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
    "vmap": lambda layer, x: func.vmap(layer),
    "gpu": lambda layer, x: lambda rows: run_on_simulated_gpu(layer, rows),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("feature_count", "options"),
    [
        (2, {}),
        (9, {}),
        (9, {"basis": "laplacian", "sigma_per": "feature"}),
        (9, {"sigma_per": "center_feature"}),
    ],
    ids=str,
)
def test_values_written_in_place_are_followed(route, feature_count, options, dtype):
    torch.compiler.reset()
    layer = RBFLayer(feature_count, 130, dtype=dtype, **options)
    function = ROUTES[route](layer, torch.randn(130, feature_count, dtype=dtype))
    function(layer.centers.detach())
    for extent, sigma in ((1.0, 1.0), (30.0, 0.3), (1000.0, 1e-3)):
        layer.centers.data.uniform_(-extent, extent)
        layer.log_sigma.data.fill_(math.log(sigma))
        x = (layer.centers + sigma * torch.randn_like(layer.centers) / 3).detach()
        assert_close(function(x), reference.layer_output(layer, x), TOLERANCE[dtype])


@pytest.mark.parametrize("sigma", [1.0, 0.03, 1e-5])
@pytest.mark.parametrize("sigma_per", reference.SIGMA_PER)
@pytest.mark.parametrize("may_read_values", [False, True])
def test_gradients_at_every_spread(device, monkeypatch, sigma, sigma_per, may_read_values):
    monkeypatch.setattr("rbf_torch.ops.rbf.autograd.can_read_values", lambda x: may_read_values)
    network = RBFNetwork(6, 90, 2, sigma=sigma, sigma_per=sigma_per, device=device)
    x = (
        (network.rbf.centers + sigma * torch.randn(90, 6, device=device) / 2)
        .detach()
        .requires_grad_()
    )
    with rbf_torch.backend("torch"), rbf_torch.tile_budget(2**14):
        outputs = network(x), reference.network_output(network, x)
        gradients = [
            torch.autograd.grad(out.square().sum(), (x, *network.parameters())) for out in outputs
        ]
    for actual, expected in zip(*gradients):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("sigma", [1.0, 1e-3])
@pytest.mark.parametrize("row_count", [3, 400])
@pytest.mark.parametrize(
    "basis", ["gaussian", "laplacian", "matern52", "inverse_quadratic", "wendland"]
)
@pytest.mark.parametrize("sigma_per", ["center", "feature"])
def test_infinite_padding_adds_no_gradient(device, basis, sigma_per, row_count, sigma):
    layer = RBFLayer(3, 50, basis=basis, sigma=sigma, sigma_per=sigma_per, device=device)
    x = layer.centers.detach()[torch.arange(row_count) % 50] + sigma / 4
    padded = torch.cat([x, x.new_tensor([[1e20] * 3, [math.inf, 0, -math.inf]])])
    gradients = [
        torch.autograd.grad(layer(rows).sum(), [*layer.parameters()]) for rows in (padded, x)
    ]
    assert layer(padded)[-2:].abs().max() < 1e-30
    for actual, expected in zip(*gradients):
        assert_close(actual, expected, 1e-4)


def test_a_compiled_network_keeps_no_matrix_of_activations(device):
    torch.compiler.reset()
    network, x = RBFNetwork(4, 200, device=device), torch.randn(4000, 4, device=device)
    compiled, sizes = torch.compile(network, fullgraph=True, backend="aot_eager"), []
    compiled(x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        compiled(x).sum().backward()
    assert 0 < sum(sizes) < 4000 * 200 / 8


def test_transforms_inside_a_compiled_function_use_plain_ops(device):
    torch.compiler.reset()
    network, x = RBFNetwork(6, 20, device=device), torch.randn(5, 6, device=device)
    jacobian = func.vmap(func.jacrev(network))
    assert_close(torch.compile(jacobian, fullgraph=True, backend="aot_eager")(x), jacobian(x), 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_has_only_torchs_own_operators(strict):
    program = torch.export.export(RBFNetwork(6, 20), (torch.randn(5, 6),), strict=strict)
    assert not [node for node in program.graph.nodes if "rbf_torch" in str(node.target)]


def test_inherited_precision_settings_stay_inherited():
    code = """
import torch, rbf_torch
network, x = rbf_torch.RBFNetwork(64, 256), torch.randn(4096, 64)
expected = network(x)
with torch.backends.flags(fp32_precision="bf16"):
    assert (network(x) - expected).abs().max() < 1e-5
    network.solve(x, x[:, 0]), rbf_torch.KMeans(8).fit(x)
assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"
"""
    subprocess.run([sys.executable, "-c", code], cwd=rbf_torch.__path__[0] + "/..", check=True)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_long_products_keep_float32_accuracy(monkeypatch):
    # Only this route is the library's own summation. `torch.mm`'s error depends on the processor.
    monkeypatch.setattr("rbf_torch.ops.matmul._mkl_is_held_back", lambda: True)
    a, b = torch.rand(2, 64, 32768)
    expected = a.double() @ b.double().T
    assert_close(product(a, b), expected, 4 * torch.finfo(a.dtype).eps)
    assert_close(contraction(a.T, b.T), expected, 4 * torch.finfo(a.dtype).eps)
