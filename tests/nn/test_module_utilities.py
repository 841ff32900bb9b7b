"""The layer under torch's utilities, and the record of where its centres came from."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

from rbf_torch import RBFLayer, RBFNetwork
from tests.stored.fixtures import STORED


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def take_step(module, x):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    optimizer.zero_grad()
    module(x).square().mean().backward()
    optimizer.step()


def get_status(layer):
    return layer.is_initialized, layer.is_trained


@pytest.mark.parametrize("shards_children", [False, True])
def test_sharded_network_trains_like_an_unsharded_one(mesh, shards_children):
    network, x = RBFNetwork(2, 16), torch.randn(50, 2)
    expected = copy.deepcopy(network)
    for module in [*network.children()] * shards_children + [network]:
        fully_shard(module, mesh=mesh)
    assert not network.rbf.is_initialized
    for module in (network, expected):
        module.init_from_data(x, seed=0)
        take_step(module, x)
    assert network.rbf.is_trained
    torch.testing.assert_close(network(x), expected(x))


def test_sharded_layer_materializes_from_the_meta_device(mesh):
    layer = RBFLayer(20, 16, device="meta")
    fully_shard(layer, mesh=mesh)
    layer.to_empty(device="cpu").reset_parameters()
    assert not layer.is_initialized and layer(torch.randn(50, 20)).std() > 1e-3


@pytest.mark.parametrize("learn_centers", [False, True])
def test_data_parallel_replica_uses_the_assigned_tensors(learn_centers):
    """The steps of `nn.parallel.replicate`, which itself needs GPUs."""
    layer, x = RBFLayer(2, 4, learn_centers=learn_centers), torch.randn(5, 2)
    replica = layer._replicate_for_data_parallel()
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        setattr(replica, name, broadcast := tensor * 1)
        assert getattr(replica, name) is broadcast
    assert torch.equal(replica(x), layer(x))
    replica(x).sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


@pytest.mark.parametrize("name", ["centers", "log_sigma"])
def test_pruned_layer_trains_and_solves(name):
    network, x = RBFNetwork(2, 8), torch.randn(60, 2)
    prune.random_unstructured(network.rbf, name, 0.5)
    assert not network.rbf.is_initialized
    take_step(network, x)
    assert network.refine(x, x[:, 0], steps=3).residual < 0.5
    expected = network(x)
    prune.remove(network.rbf, name)
    assert (getattr(network.rbf, name) == 0).float().mean() == 0.5
    torch.testing.assert_close(network(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["centers", "log_sigma"])
@pytest.mark.parametrize(
    "wrap",
    [prune.identity, lambda *target: parametrize.register_parametrization(*target, nn.Tanh())],
    ids=["pruned", "parametrized"],
)
def test_write_into_a_recomputed_tensor_is_refused(wrap, name):
    layer, x = RBFLayer(2, 4), torch.randn(30, 2)
    wrap(layer, name)
    expected = layer(x)
    with pytest.raises(ValueError, match=f"{name}: expected a parameter or buffer"):
        layer.init_from_data(x)
    assert torch.equal(layer(x), expected) and not layer.is_initialized


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_solve_into_a_pruned_readout_is_refused(name):
    network, x = RBFNetwork(2, 4), torch.randn(30, 2)
    state = network.least_squares(x, x[:, 0])
    prune.identity(network.linear, name)
    for data in ((x, x[:, 0]), state):
        with pytest.raises(ValueError, match=r"plain nn\.Linear"):
            network.solve(data)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn()},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn()},
    ],
    ids=["swa", "ema", "multi_ema"],
)
def test_averaging_of_buffers_preserves_outputs_and_status(options):
    network, x = RBFNetwork(2, 16), torch.randn(50, 2)
    average = swa_utils.AveragedModel(network, use_buffers=True, **options)
    network.init_from_data(x)
    for _ in range(5):
        average.update_parameters(network)
    torch.testing.assert_close(average(x), network(x))
    layer = average.module.rbf
    assert layer.is_initialized
    assert (layer.init_from_data(100 * x).sigma > 10 * network.rbf.sigma.min()).all()


def test_assigned_values_are_copied_into_the_parameters():
    layer, x = RBFLayer(2, 4), torch.randn(4, 2)
    parameters = list(layer.parameters())
    layer.centers, layer.sigma = x.double(), nn.Parameter(torch.tensor(2.0))
    assert list(map(id, layer.parameters())) == list(map(id, parameters))
    for bad in (torch.zeros(5, 2), x * torch.nan):
        with pytest.raises(ValueError, match="centers"):
            layer.centers = bad
    assert torch.equal(layer.centers, x) and layer.sigma.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("name", "shape"), [("centers", (10, 3)), ("centers", (8, 1)), ("log_sigma", (3,))]
)
def test_forward_refuses_a_parameter_of_another_shape(name, shape):
    network = RBFNetwork(3, 8)
    setattr(network.rbf, name, nn.Parameter(torch.randn(shape)))
    for module in (network, network.rbf):
        with pytest.raises(ValueError, match=r"expected shapes \(8, 3\) and \(8,\)"):
            module(torch.randn(5, 3))


CHANGES = {
    "none": (lambda network, x: None, (False, False)),
    "cast": (lambda network, x: network.bfloat16().double(), (False, False)),
    "sigma": (lambda network, x: setattr(network.rbf, "sigma", 2.0), (False, False)),
    "assignment": (lambda network, x: setattr(network.rbf, "centers", x[:5]), (True, False)),
    "data": (lambda network, x: network.init_from_data(x), (True, False)),
    "step": (take_step, (True, True)),
    "row": (lambda network, x: network.rbf.centers.data[3].zero_(), (True, True)),
    "column": (lambda network, x: network.rbf.centers.data[:, 2].zero_(), (True, True)),
    "solve": (lambda network, x: network.solve(x, x[:, 0]), (True, True)),
    "refine": (lambda network, x: network.refine(x, x[:, 0], steps=1), (True, True)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_status_follows_the_centers_through_a_state_dict(name):
    change, expected = CHANGES[name]
    network, restored = RBFNetwork(3, 5), RBFNetwork(3, 5, learn_centers=False)
    change(network, torch.randn(40, 3))
    restored.load_state_dict(network.state_dict())
    assert get_status(network.rbf) == get_status(restored.rbf) == expected
    network.rbf.reset_parameters()
    assert get_status(network.rbf) == (False, False)


def test_layer_of_an_older_format_counts_as_trained():
    directory = STORED / "format2" / "modules"
    unpickled = pickle.loads((directory / "layer.pkl").read_bytes())
    loaded = RBFLayer(**unpickled.options())
    loaded.load_state_dict(torch.load(directory / "layer.state_dict.pt"), assign=True)
    for layer in (unpickled, loaded):
        assert layer.is_trained and all(buffer.is_floating_point() for buffer in layer.buffers())
