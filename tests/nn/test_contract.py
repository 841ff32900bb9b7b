"""Every basis and width form, on every route, against the float64 reference."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

from rbf_torch import RBFLayer, RBFNetwork, tile_budget
from tests import reference
from tests.reference import BASES, SIGMA_PER, assert_close

every_basis = pytest.mark.parametrize("basis", BASES)
every_width = pytest.mark.parametrize("sigma_per", SIGMA_PER)
TOLERANCE = {torch.float32: 3e-5, torch.float64: 1e-11}
# The second derivative at r = 0, for σ = 1.
CURVATURE = {
    "gaussian": -1,
    "matern32": -3,
    "matern52": -5 / 3,
    "inverse_quadratic": -2,
    "multiquadric": 1,
    "inverse_multiquadric": -1,
    "cubic": 0,
    "quintic": 0,
    "wendland": -20,
}


@pytest.fixture(params=["tiny", "tiled"])
def route(request, monkeypatch):
    """Small inputs take plain differences, unless they are sent through the fused tiles."""
    if request.param == "tiny":
        yield
        return
    monkeypatch.setattr("rbf_torch.ops.rbf.autograd.MAX_TINY_SIZE", 0)
    with tile_budget(128):
        yield


def network_with_uneven_widths(features, centers, **options):
    network = RBFNetwork(features, centers, 2, **options)
    network.rbf.sigma = network.rbf.sigma.detach() * (1 + torch.rand_like(network.rbf.sigma))
    return network


@every_basis
@every_width
@pytest.mark.parametrize("normalize", [False, True])
def test_values_and_gradients(basis, sigma_per, normalize, route, dtype, device):
    options = {"basis": basis, "sigma_per": sigma_per, "dtype": dtype, "device": device}
    network = network_with_uneven_widths(3, 7, normalize=normalize, **options)
    # Thin-plate values change sign, and a sum near zero has no digits to compare.
    x = torch.randn(2, 9, 3, dtype=dtype) + 9 * (normalize and basis == "thin_plate")
    x = x.to(device).requires_grad_()
    for module, formula in (
        (network.rbf, reference.layer_output),
        (network, reference.network_output),
    ):
        actual, expected = module(x), formula(module, x)
        assert actual.dtype == dtype
        assert_close(actual, expected, TOLERANCE[dtype])
        inputs, upstream = [x, *module.parameters()], torch.randn_like(actual)
        ours = torch.autograd.grad(actual, inputs, upstream)
        theirs = torch.autograd.grad(expected, inputs, upstream.double())
        for found, wanted in zip(ours, theirs):
            # Normalising cancels a common width out of the powers of r.
            scale = max(1.0, float(wanted.abs().max()))
            torch.testing.assert_close(found, wanted, rtol=0, atol=10 * TOLERANCE[dtype] * scale)


@every_basis
@every_width
def test_first_and_second_derivatives(basis, sigma_per, route, device):
    options = {"basis": basis, "sigma_per": sigma_per, "dtype": torch.float64, "device": device}
    network = network_with_uneven_widths(2, 5, **options)
    names, parameters = zip(*network.named_parameters())

    def both(x, *values):
        state = dict(zip(names, values))
        inner = {name.removeprefix("rbf."): v for name, v in state.items() if "rbf." in name}
        return functional_call(network, state, x), functional_call(network.rbf, inner, x)

    x = torch.randn(6, 2, dtype=torch.float64, device=device, requires_grad=True)
    assert gradcheck(both, (x, *parameters), fast_mode=True, check_batched_grad=True)
    assert gradgradcheck(both, (x, *parameters), fast_mode=True)


@every_basis
def test_rows_on_centers(basis, route, dtype, device):
    layer = RBFLayer(4, 6, basis=basis, sigma=2.0, dtype=dtype, device=device)
    x = layer.centers.detach().clone().requires_grad_()
    out = layer(x)
    assert_close(out, reference.layer_output(layer, x).nan_to_num(0.0), TOLERANCE[dtype])
    gradients = torch.autograd.grad(out.diagonal().sum(), [x, *layer.parameters()])
    assert all(gradient.abs().max() < 1e-4 for gradient in gradients)
    hessian = torch.autograd.functional.hessian(lambda rows: layer(rows)[1, 1], x)[1, :, 1]
    assert hessian.isfinite().all()
    if basis in CURVATURE:
        expected = CURVATURE[basis] / 4 * torch.eye(4, dtype=dtype, device=device)
        torch.testing.assert_close(
            hessian, expected, rtol=0, atol=5e-3 if dtype == torch.float32 else 1e-6
        )


@pytest.mark.parametrize("basis", ["laplacian", "linear"])
def test_rows_very_near_centers(basis, route, device):
    layer = RBFLayer(16, 40, basis=basis, sigma=1.0, device=device)
    x = layer.centers.detach() + 1e-4 * torch.randn(40, 16, device=device)
    expected = reference.layer_output(layer, x).diagonal().float()
    torch.testing.assert_close(layer(x).diagonal(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("rows", [2, 26, 3000])
def test_laplacian_of_the_output(rows, device):
    network = RBFNetwork(3, 5, sigma=1.5, dtype=torch.float64, device=device)
    x = torch.randn(rows, 3, dtype=torch.float64, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
    second = [
        torch.autograd.grad(slope[:, d].sum(), x, retain_graph=True)[0][:, d] for d in range(3)
    ]
    squares = reference.squared_distances(x, network.rbf.centers) / 1.5**2
    expected = ((squares - 3) / 1.5**2 * torch.exp(-squares / 2)) @ network.linear.weight[0]
    assert_close(sum(second), expected, 1e-10)


@every_width
@pytest.mark.parametrize("basis", ["gaussian", "laplacian", "matern52"])
@pytest.mark.parametrize("gap", [30.0, 1e4, 1e6])
def test_two_far_groups(sigma_per, basis, gap, route, dtype, device):
    centers, x = (reference.far_groups(n, gap=gap).to(device, dtype) for n in (8, 50))
    layer = RBFLayer.from_centers(centers, sigma=1.0, sigma_per=sigma_per, basis=basis)
    actual, expected = layer(x), reference.layer_output(layer, x)
    assert_close(actual, expected, 1e-4 if dtype == torch.float32 else 1e-10)
    gradients = (torch.autograd.grad(out.sum(), layer.centers)[0] for out in (actual, expected))
    assert_close(*gradients, 1e-3)


def test_a_users_function_is_a_basis(route, dtype, device):
    options = {"sigma": 1.5, "dtype": dtype, "device": device}
    own = RBFNetwork(3, 6, basis=lambda r: torch.exp(-(r**2) / 2), **options)
    stock = RBFNetwork(3, 6, **options)
    stock.load_state_dict(own.state_dict())
    x = torch.cat([own.rbf.centers.detach(), torch.randn(20, 3, dtype=dtype, device=device)])
    assert_close(own(x), stock(x), TOLERANCE[dtype])
    assert_close(*(torch.autograd.grad(n(x).sum(), n.rbf.centers)[0] for n in (own, stock)), 1e-4)
    hessians = [
        torch.autograd.functional.hessian(lambda r, n=n: n(r).sum(), x[:1]) for n in (own, stock)
    ]
    assert_close(*hessians, 5e-3)


def test_a_basis_with_parameters_trains(route):
    class Power(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.power = torch.nn.Parameter(torch.tensor(2.0))

        def forward(self, r):
            return (1 + r) ** -self.power

    network, x = RBFNetwork(3, 6, basis=Power(), sigma=1.0), torch.randn(30, 3)
    network(x).sum().backward()
    r = reference.squared_distances(x, network.rbf.centers).sqrt()
    expected = (-(1 + r).log() / (1 + r) ** 2 * network.linear.weight).sum()
    assert_close(network.rbf.basis.power.grad, expected, 1e-5)
