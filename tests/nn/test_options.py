"""`groups`, `log_output` and full covariances, under the same contract as a plain layer."""

import math

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import rbf_torch
from rbf_torch import RBFLayer, RBFNetwork
from tests import reference
from tests.nn.test_transforms import load_onnx_model
from tests.reference import assert_close

COVARIANCE = {"sigma_per": "center_covariance"}
OPTIONS = {
    "groups": {"groups": 3},
    "log": {"log_output": True},
    "covariance": COVARIANCE,
    "all": {"groups": 2, "log_output": True, "normalize": True, "basis": "matern32", **COVARIANCE},
}
VARIANTS = [
    *OPTIONS.values(),
    *({"groups": 2, "sigma_per": per} for per in reference.SIGMA_PER),
    *({"groups": 3, "basis": basis, "normalize": True} for basis in ("laplacian", "multiquadric")),
    *({"basis": basis, **COVARIANCE} for basis in ("laplacian", "thin_plate", "wendland")),
    *({"basis": b, "log_output": True, "sigma": 9.0} for b in reference.BASES if b != "thin_plate"),
]
TOLERANCE = {torch.float32: 3e-5, torch.float64: 1e-11}


@pytest.fixture(params=["tiny", "product", "differences"])
def route(request, monkeypatch):
    if request.param != "tiny":
        monkeypatch.setattr("rbf_torch.ops.rbf.autograd.MAX_TINY_SIZE", 0)
    if request.param == "differences":
        monkeypatch.setattr("rbf_torch.ops.rbf.distances.select_precision", lambda *_: "direct")
    with rbf_torch.tile_budget(2**20 if request.param == "tiny" else 512):
        yield


@pytest.fixture(params=OPTIONS)
def network(request, device):
    return make_network(device=device, **OPTIONS[request.param])


def make_network(output_count=2, **options):
    network = RBFNetwork(6, 5, output_count, **options)
    with torch.no_grad():
        for name, parameter in network.rbf.named_parameters():
            parameter += torch.rand_like(parameter) / 2 * (name != "centers")
    return network


def compute_gradients(module, out, *inputs):
    upstream = torch.arange(out.numel(), device=out.device).view_as(out).cos().to(out.dtype)
    gradients = torch.autograd.grad(out, [*inputs, *module.parameters()], upstream)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_values_and_gradients_match_float64(options, route, dtype, device):
    network = make_network(dtype=dtype, device=device, **options)
    x = torch.randn(2, 9, 6, dtype=dtype, device=device, requires_grad=True)
    for module, formula in (
        (network.rbf, reference.layer_output),
        (network, reference.network_output),
    ):
        outputs = module(x), formula(module, x)
        assert outputs[0].dtype == dtype
        assert_close(*outputs, TOLERANCE[dtype])
        assert_close(*(compute_gradients(module, out, x) for out in outputs), 10 * TOLERANCE[dtype])


def test_first_and_second_derivatives(network, route, device):
    names, parameters = zip(*network.double().named_parameters())

    def call_network(x, *values):
        return func.functional_call(network, dict(zip(names, values)), x)

    x = torch.randn(9, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(call_network, (x, *parameters), fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(call_network, (x, *parameters), fast_mode=True)


def test_compile_export_and_vmap(network, device):
    x = torch.randn(40, 6, device=device)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    program = torch.export.export(network, (x[:5],), dynamic_shapes=({0: torch.export.Dim("n")},))
    for call in (compiled, program.module(), func.vmap(network)):
        assert_close(call(x), reference.network_output(network, x), 1e-5)
    assert_close(*(compute_gradients(network, call(x)) for call in (compiled, network)), 1e-4)


@pytest.mark.parametrize("name", ["groups", "all"])
def test_onnx(name, tmp_path):
    pytest.importorskip("onnxscript")
    network, x, path = make_network(**OPTIONS[name]).eval(), torch.randn(40, 6), tmp_path / "m.onnx"
    shapes = ({0: torch.export.Dim("n")},)
    torch.onnx.export(network, (x[:5],), path, dynamic_shapes=shapes, verbose=False)
    assert_close(load_onnx_model(path).run(None, {"x": x.numpy()})[0], network(x), 1e-5)


def test_autocast_and_reduced_products_change_nothing(network, route, device):
    x = torch.randn(40, 6, device=device)
    expected = network(x)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(network(x), expected)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(network(x), expected, 1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_initialize_solve_save_and_load(network, device, tmp_path):
    x = torch.randn(400, 6, device=device)
    y = x[:, :2].sin()
    network.init_from_data(reference.loader(x), seed=0).solve(x, y, ridge=0.1)
    phi = reference.layer_output(network.rbf, x).cpu()
    weight, bias = reference.ridge_solution(phi, y, 0.1)
    assert_close(network(x), phi @ weight + bias, 1e-3)
    assert not network.rbf.dead_centers(x).any()
    rbf_torch.save(network, tmp_path / "model.pt")
    assert torch.equal(rbf_torch.load(tmp_path / "model.pt")(x), network(x))


def test_empty_input_and_infinite_rows(network, route, device):
    x = torch.randn(9, 6, device=device)
    assert network(x[:0]).shape == (0, 2)
    padded = torch.cat([x, x.new_full((1, 6), torch.inf)])
    gradients = [compute_gradients(network, network(rows)[:9]) for rows in (padded, x)]
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize("output_count", [1, 7])
def test_each_group_equals_a_layer_of_its_own(output_count, device):
    network, x = make_network(output_count, groups=3, device=device), torch.randn(9, 6).to(device)
    layer = network.rbf
    assert layer.centers.shape == (3, 5, 2) and layer.out_features == 15
    layers = [RBFLayer.from_centers(c, sigma=s) for c, s in zip(layer.centers, layer.sigma)]
    expected = torch.cat([own(part) for own, part in zip(layers, x.split(2, 1))], 1)
    assert_close(layer(x), expected, 1e-6)
    assert_close(network(x), network.linear(expected), 1e-5)
    assert torch.equal(
        RBFLayer.from_centers(layer.centers, sigma=layer.sigma).centers, layer.centers
    )


def test_each_group_is_initialized_from_its_own_columns():
    scales = torch.tensor([1e-3, 1.0, 1e3])
    layer = RBFLayer(3, 4, groups=3).init_from_data((torch.rand(200, 3) + 1) * scales, seed=0)
    relative_centers, relative_widths = layer.centers[..., 0].T / scales, layer.sigma.T / scales
    assert ((relative_centers > 1) & (relative_centers < 2)).all()
    assert ((relative_widths > 0.1) & (relative_widths < 1)).all()


@pytest.mark.parametrize("normalize", [False, True])
def test_logarithms_do_not_underflow(normalize, route, device):
    layer = RBFLayer(32, 10, sigma=0.3, log_output=True, normalize=normalize, device=device)
    x, labels = 3 * torch.randn(50, 32, device=device), torch.arange(50, device=device) % 10
    expected = -reference.squared_distances(x, layer.centers) / (2 * 0.3**2)
    assert not expected.float().exp().any()
    outputs = layer(x), expected.log_softmax(1) if normalize else expected
    assert_close(*outputs, 1e-5)
    losses = (torch.nn.functional.cross_entropy(out, labels) for out in outputs)
    assert_close(*(torch.autograd.grad(loss, layer.centers)[0] for loss in losses), 1e-3)


@pytest.mark.parametrize("normalize", [False, True])
def test_logarithm_of_zero_has_a_gradient_of_zero(normalize, route):
    options = {"basis": "wendland", "sigma": 1.0, "normalize": normalize, "log_output": True}
    layer = RBFLayer.from_centers([0.0, 0.5, 9.0], **options)
    x = torch.tensor([[0.2], [5.0]] * 20, requires_grad=True)
    out = layer(x)
    assert (out[0, :2] > -math.inf).all() and out[0, 2] == -math.inf and out[1].isneginf().all()
    assert compute_gradients(layer, out, x).isfinite().all()


def test_covariance_gives_the_mahalanobis_distance(route, device):
    layer, factor = RBFLayer(3, 4, sigma=2.0, device=device, **COVARIANCE), torch.randn(4, 3, 9)
    assert_close(layer.covariance, 4 * torch.eye(3).expand(4, 3, 3), 1e-6)
    layer.covariance = covariance = (factor @ factor.mT / 9).to(device)
    assert_close(layer.covariance, covariance, 1e-5)
    x = torch.randn(30, 3, device=device)
    differences = (x[:, None] - layer.centers).double()
    squares = torch.einsum(
        "nmd,mde,nme->nm", differences, covariance.double().inverse(), differences
    )
    assert_close(layer(x), (-squares / 2).exp(), 1e-5)
    layer.sigma = 3.0
    assert_close(layer.covariance, 9 * torch.eye(3).expand(4, 3, 3), 1e-6)


@pytest.mark.parametrize("aspect", [3.0, 300.0])
def test_a_long_rotated_covariance_is_accurate_along_its_axis(aspect, route, device):
    layer, axis = (
        RBFLayer.from_centers([[5.0, 5.0]], **COVARIANCE).to(device),
        torch.ones(2).double(),
    )
    layer.covariance = aspect**2 * torch.outer(axis, axis) + torch.eye(2)
    x = (5 + aspect * torch.randn(200, 1) + torch.randn(200, 2)).to(device)
    assert_close(layer(x), reference.layer_output(layer, x), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: RBFLayer(6, 2, groups=4),
            "groups: expected a divisor of in_features=6, received 4",
        ),
        (lambda: RBFLayer(6, 2, groups=0), "groups: expected an integer"),
        (lambda: RBFLayer(6, 2, groups=3, sigma=torch.ones(2, 2)), r"sigma.*\(3, 2\).*\(2, 2\)"),
        (lambda: RBFLayer.from_centers(torch.ones(4, 2), groups=2), r"centers.*\(4, 2\).*expand"),
        (lambda: RBFLayer(2, 2, basis="thin_plate", log_output=True), "never negative.*thin_plate"),
        (lambda: RBFLayer(2, 2, basis=torch.cos, log_output=True), "never negative"),
        (lambda: RBFLayer(4096, 1000, **COVARIANCE), "at most 128.*4096.*67,108.9 MB"),
        (lambda: setattr(RBFLayer(2, 2), "covariance", torch.eye(2)), "center_covariance"),
        (lambda: setattr(RBFLayer(2, 2, **COVARIANCE), "covariance", -torch.eye(2)), "definite"),
        (
            lambda: setattr(RBFLayer(2, 2, **COVARIANCE), "covariance", [[2, 1], [0, 2]]),
            "symmetric",
        ),
    ],
)
def test_invalid_options_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
