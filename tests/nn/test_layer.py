import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from rbf_torch import SOM, KMeans, OnlineKMeans, RBFLayer, RBFNetwork, functional, tile_budget
from tests import reference
from tests.reference import BASES, SIGMA_PER, assert_close


class Watcher(TorchDispatchMode):
    """Records the number of elements of the largest tensor that is created."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.largest = max(self.largest, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


def test_sigma_survives_a_huge_step(device):
    layer = RBFLayer.from_centers(torch.zeros(1, 1, device=device), sigma=2.0)
    out = layer(torch.full((1, 1), 2.0, device=device))
    assert out.item() == pytest.approx(math.exp(-0.5))
    out.backward()
    for rate in (10, 1e6):
        torch.optim.SGD([layer.log_sigma], lr=rate).step()
        assert layer.sigma.item() > 0 and layer(layer.centers).item() == 1


@pytest.mark.parametrize("features", [1, 64, 1024])
@pytest.mark.parametrize("basis", ["gaussian", "laplacian", "wendland"])
def test_default_activations_vary(features, basis):
    out = RBFLayer(features, 32, basis=basis)(torch.randn(200, features))
    assert 0.01 < out.mean() < 0.8 and out.std() > 1e-3


@pytest.mark.parametrize("shape", [(3,), (0, 3), (2, 0, 3), (4, 5, 3), (2, 3000, 3)])
def test_leading_dimensions(shape, device):
    network = RBFNetwork(3, 6, 2, normalize=True, device=device)
    x = torch.randn(shape[::-1], device=device).permute(*reversed(range(len(shape))))
    torch.testing.assert_close(network(x), reference.network_output(network, x).float())
    network(x).sum().backward()
    assert network.rbf(x).shape == (*shape[:-1], 6) and network.rbf.centers.grad.isfinite().all()


@pytest.mark.parametrize("rows", [4, 9000])
@pytest.mark.parametrize("basis", BASES)
def test_nan_stays_in_its_row(rows, basis):
    x = torch.randn(rows, 3)
    x[1, 2] = math.nan
    assert RBFLayer(3, 5, basis=basis)(x).isnan().sum(1).tolist() == [0, 5] + [0] * (rows - 2)


@pytest.mark.parametrize("rows", [4, 9000])
@pytest.mark.parametrize("basis", ["gaussian", "laplacian", "matern32", "matern52"])
def test_normalized_activations_far_from_every_center(rows, basis):
    layer, x = RBFLayer(3, 5, basis=basis, sigma=1.0, normalize=True), torch.randn(rows, 3) + 300
    out = layer(x)
    assert_close(out.sum(1), torch.ones(rows), 1e-5)
    assert torch.equal(out.argmax(1), reference.squared_distances(x, layer.centers).argmin(1))


def test_float64_rows_are_centered_before_they_are_narrowed():
    layer = RBFLayer.from_centers(torch.randn(8, 2) + 1e5, sigma=1.0)
    x = torch.randn(5000, 2, dtype=torch.float64) + 1e5
    assert_close(layer(x), reference.layer_output(layer, x), 1e-5)


def test_integer_rows_do_not_wrap():
    layer = RBFLayer.from_centers(torch.tensor([[200], [10]], dtype=torch.uint8), sigma=100.0)
    x = torch.tensor([[0], [255]], dtype=torch.uint8)
    assert_close(layer(x), reference.layer_output(layer, x), 1e-6)


@pytest.mark.parametrize("basis", ["gaussian", "cubic", torch.cos])
def test_training_keeps_no_matrix_of_activations(basis):
    network, x = RBFNetwork(4, 200, basis=basis), torch.randn(4000, 4)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    )
    with tile_budget(2**17), Watcher() as watcher:
        with hooks:
            out = network(x)
        out.sum().backward()
    assert max(watcher.largest, sum(saved)) < 4000 * 200 / 8


@pytest.mark.parametrize("seed", range(2))
def test_a_default_head_behind_a_wide_encoder_loses_no_class(seed):
    pixels, digits = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1024))
    model = nn.Sequential(encoder, RBFLayer(1024, 64), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for rows in torch.randint(len(x), (450, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    right = model(x).argmax(1) == y
    assert min(right[y == digit].float().mean() for digit in range(10)) > 0.8


def test_default_centers_have_unit_variance_and_span_every_direction():
    centers = RBFLayer(100, 5000).centers.detach()
    assert (centers.var(0) - 1).abs().max() < 0.15
    assert torch.linalg.eigvalsh(centers.T.cov()).min() > 0.02


def test_hooks_and_replaced_children_are_respected():
    network, x = RBFNetwork(3, 6), torch.randn(5, 3)
    handle = network.rbf.register_forward_hook(lambda module, args, out: 0 * out)
    assert torch.equal(network(x), network.linear.bias.expand(5, 1))
    handle.remove()
    network.linear = nn.Identity()
    assert torch.equal(network(x), network.rbf(x))


def test_fixed_and_learnable_layers_share_state_dicts():
    learned, fixed = RBFLayer(3, 4), RBFLayer(3, 4, learn_centers=False, learn_sigma=False)
    assert not list(fixed.parameters())
    fixed.load_state_dict(learned.state_dict())
    other, x = RBFLayer(3, 4), torch.randn(5, 3)
    other.load_state_dict(fixed.state_dict())
    assert torch.equal(other(x), learned(x)) and other.centers.requires_grad


@pytest.mark.parametrize(
    "method",
    ["random", "kmeans", "online_kmeans", "som", KMeans(12, algorithm="lloyd"), SOM((3, 4))],
    ids=lambda m: str(m)[:13],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_init_from_data_gives_a_good_fit(method, streamed, device):
    x = 1000 * torch.rand(600, 2) + 5000
    y = torch.sin(x[:, 0] / 300) + x[:, 1] / 1000
    network = RBFNetwork(2, 12, device=device)
    parameter = network.rbf.centers
    network.init_from_data(reference.loader(x, y) if streamed else x, method, seed=0)
    assert network.rbf.centers is parameter
    assert network.solve(x, y).residual < 0.2 * y.std()
    assert isinstance(method, str) or not method.is_fitted


@pytest.mark.parametrize("sigma_per", SIGMA_PER)
def test_automatic_widths_follow_the_units(sigma_per):
    x = torch.randn(300, 3, dtype=torch.float64)
    small, large = (
        RBFLayer(3, 8, sigma_per=sigma_per).double().init_from_data(s * x, "random", seed=1)
        for s in (1, 50)
    )
    assert_close(large.sigma, 50 * small.sigma, 1e-9)


def test_a_given_sigma_is_kept_after_a_reload():
    fresh = RBFLayer(2, 3)
    fresh.load_state_dict(RBFLayer(2, 3, sigma=0.25).state_dict())
    assert_close(fresh.init_from_data(torch.randn(50, 2)).sigma, torch.full((3,), 0.25), 1e-6)


def test_a_constant_column_changes_nothing():
    x, y = np.array([[0.0, 7], [1, 7], [2, 7]]), np.array([0.0, 1, 0])
    fits = []
    for data in (x, x[:, :1]):
        network = RBFNetwork(data.shape[1], 3).init_from_data(data, seed=0)
        network.solve(data, y, ridge=1e-3)
        fits.append(network(torch.tensor(data)))
    assert_close(*fits, 1e-5)


@pytest.mark.filterwarnings("ignore:n_clusters is")
@pytest.mark.parametrize("x", [[0, 0, 0, 1, 1, 1], [5, 5, 5, 5]])
@pytest.mark.parametrize("sigma_per", SIGMA_PER)
def test_widths_stay_positive_on_repeated_rows(x, sigma_per):
    sigma = RBFLayer(1, 3, sigma_per=sigma_per).init_from_data(x).sigma
    assert ((sigma > 0.1) & (sigma < 10)).all()


def test_a_seed_leaves_the_global_generator_alone():
    layer, x = RBFLayer(2, 5), torch.randn(200, 2)
    before = torch.get_rng_state()
    first, again, other = (
        layer.init_from_data(x, "random", seed=s).centers.clone() for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_dead_centers_are_moved_into_the_data(device):
    x = torch.randn(400, 2, device=device)
    layer = RBFLayer.from_centers(torch.cat([x[:5], x[:3] + 100]), sigma=1.0)
    assert layer.dead_centers(x).tolist() == [False] * 5 + [True] * 3
    assert layer.revive_centers(reference.loader(x), seed=0).sum() == 3
    assert not layer.dead_centers(x).any() and torch.equal(layer.centers[:5], x[:5])
    assert len(layer.centers.unique(dim=0)) == 8


@pytest.mark.parametrize("sigma_shape", [(), (6,), (1, 4), (6, 4)])
def test_functional_forms(sigma_shape, dtype, device):
    x, centers, weight, bias = (
        torch.randn(s, dtype=dtype, device=device) for s in [(3, 900, 4), (6, 4), (2, 6), (2,)]
    )
    sigma = 1 + torch.rand(sigma_shape, dtype=dtype, device=device)
    expected = reference.activations(x, centers, sigma[:, None] if sigma.ndim == 1 else sigma)
    assert_close(functional.rbf(x, centers, sigma), expected, 1e-5)
    with tile_budget(4096):
        out = functional.rbf_linear(x, centers, sigma, weight, bias)
    assert_close(out, expected @ weight.double().T + bias, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: RBFLayer(3, 4)(torch.zeros(5, 2)),
            r"x: expected shape \(\*, 3\), received \(5, 2\)",
        ),
        (lambda: RBFLayer(3, 0), "n_centers: expected an integer"),
        (lambda: RBFLayer(3, 4, basis="gauss"), "basis: expected a callable or one of gaussian"),
        (lambda: RBFLayer(3, 4, sigma=0), "sigma: expected finite values above 0"),
        (lambda: RBFLayer(3, 4, sigma=torch.ones(3)), r"sigma: expected a number or shape \(4,\)"),
        (lambda: RBFLayer(1, 4).init_from_data([1, 2, 3]), "n_centers: expected at most"),
        (lambda: RBFLayer(2, 1).init_from_data(torch.empty(0, 2)), "at least one row"),
        (lambda: RBFLayer(2, 1).init_from_data([[0, 1], [2, math.inf]]), "row 1, column 1"),
        (lambda: RBFLayer(1, 2).init_from_data([1, 2, 3], OnlineKMeans(3)), "with 2 centres"),
        (lambda: functional.rbf(torch.zeros(2, 3), torch.zeros(4, 3), torch.ones(3)), "sigma"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
