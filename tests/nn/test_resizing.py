"""Adding, removing and reviving centres in the middle of training."""

import copy

import pytest
import torch
from torch.nn.utils import prune

import rbf_torch
from rbf_torch import RBFNetwork
from tests.lightning.helpers import same_state
from tests.reference import assert_close

OPTIONS = [
    {},
    {"sigma_per": "layer", "learn_centers": False},
    {"sigma_per": "feature"},
    {"sigma_per": "center_covariance"},
    {"groups": 2, "sigma": [1.0, 1.2, 1.4, 1.6, 1.8, 2.0]},
]


def take_steps(network, optimizer, x, count=2):
    def compute_loss():
        optimizer.zero_grad()
        (loss := (network(x) - x[:, :2].sin()).square().mean()).backward()
        return loss

    return [optimizer.step(compute_loss) for _ in range(count)][-1]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_adding_preserves_predictions_and_removing_undoes_it(options, device, tmp_path):
    network, x = RBFNetwork(4, 6, 2, device=device, **options), torch.randn(50, 4, device=device)
    optimizer = torch.optim.Adam(network.parameters(), 0.05)
    take_steps(network, optimizer, x)
    twin, twin_optimizer = copy.deepcopy((network, optimizer))
    added = torch.randn(*network.rbf.centers.shape[:-2], 3, network.rbf.centers.shape[-1])
    network.add_centers(added, optimizer=optimizer)
    assert torch.equal(network.rbf.centers[..., 6:, :].cpu(), added)
    assert_close(network(x), twin(x), 1e-6)
    network(x).sum().backward()
    rbf_torch.save(network, tmp_path / "model.pt")
    assert torch.equal(rbf_torch.load(tmp_path / "model.pt")(x), network(x))
    copy.deepcopy(network).rbf.reset_parameters()
    network.remove_centers(torch.arange(9) >= 6, optimizer=optimizer)
    for pair in ((network, optimizer), (twin, twin_optimizer)):
        take_steps(*pair, x)
    assert torch.equal(network(x), twin(x))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor", "RMSprop", "LBFGS"])
def test_training_continues_after_each_change(name, device):
    network, x = RBFNetwork(4, 6, 2, device=device), torch.randn(50, 4, device=device)
    options = {"momentum": 0.5} if name == "SGD" else {}
    optimizer = getattr(torch.optim, name)(network.parameters(), lr=0.01, **options)
    take_steps(network, optimizer, x)
    network.remove_centers([True, False] * 3, optimizer=optimizer)
    first_loss = take_steps(network, optimizer, x, 1)
    network.add_centers(x[:5], optimizer=optimizer)
    assert take_steps(network, optimizer, x, 5) < first_loss
    assert network.linear.weight[:, 3:].all() and network.linear.in_features == 8


@pytest.mark.parametrize(("groups", "center_count"), [(2, 5), (1, 1)])
def test_several_optimizers_with_factored_state(groups, center_count):
    network, x = RBFNetwork(4, center_count, 2, groups=groups), torch.randn(50, 4)
    optimizers = [torch.optim.Adafactor(part.parameters()) for part in network.children()]
    for _ in range(2):
        losses = [take_steps(network, optimizer, x) for optimizer in optimizers]
        network.add_centers(network.rbf.centers + 0.1, optimizer=optimizers)
    assert losses[1] < losses[0] and network.rbf.n_centers == 4 * center_count


def test_a_stale_optimizer_or_graph_raises():
    network, x = RBFNetwork(4, 6, 2), torch.randn(50, 4)
    take_steps(network, optimizer := torch.optim.Adam(network.parameters(), fused=True), x)
    loss = network(x).sum()
    network.add_centers(x[:2])
    with pytest.raises(RuntimeError, match="Pass optimizer="):
        optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_only_a_resized_state_dict_changes_the_size(options):
    network, fresh = (torch.nn.Sequential(RBFNetwork(4, 6, **options)) for _ in range(2))
    x, original = torch.randn(9, 4), copy.deepcopy(network)
    with pytest.raises(RuntimeError, match="size mismatch"):
        RBFNetwork(4, 7).load_state_dict(RBFNetwork(4, 6).state_dict())
    network[0].remove_centers(torch.arange(6) < 2)
    for source in (network, original):
        fresh.load_state_dict(source.state_dict())
        assert torch.equal(fresh(x), source(x)) and fresh[0].options() == source[0].options()


def test_optimizer_state_follows_the_remaining_centers():
    network, x, mask = RBFNetwork(4, 6, 2), torch.randn(50, 4), torch.arange(6) % 3 == 0
    optimizer = torch.optim.Adam(network.parameters())
    take_steps(network, optimizer, x)
    centers, weight = (optimizer.state[p] for p in (network.rbf.centers, network.linear.weight))
    expected = centers["exp_avg"][~mask], weight["exp_avg_sq"][:, ~mask]
    network.remove_centers(mask.numpy(), optimizer=optimizer).add_centers(x[0], optimizer=optimizer)
    centers, weight = (optimizer.state[p] for p in (network.rbf.centers, network.linear.weight))
    assert torch.equal(centers["exp_avg"], torch.cat([expected[0], torch.zeros(1, 4)]))
    assert torch.equal(weight["exp_avg_sq"][:, :4], expected[1]) and centers["step"] == 2


def test_a_new_center_takes_the_width_of_its_nearest_one():
    network = RBFNetwork.from_centers([0.0, 10.0], sigma=[1.0, 3.0]).add_centers([9.0, -1.0])
    assert_close(network.rbf.sigma, [1.0, 3.0, 3.0, 1.0], 1e-6)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_reviving_preserves_predictions(options, device):
    network, x = RBFNetwork(4, 6, 2, device=device, **options), torch.randn(200, 4, device=device)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    take_steps(network, optimizer, x)
    network.rbf.centers.data[..., :2, :] += 100
    expected = network(x).detach()
    mask = network.revive_centers(x, optimizer=optimizer, seed=0)
    assert mask[..., :2].all() and not mask[..., 2:].any() and not network.rbf.dead_centers(x).any()
    assert_close(network(x), expected, 1e-6)
    moments = optimizer.state[network.linear.weight]["exp_avg"]
    assert torch.equal(moments[0] == 0, mask.flatten())


@pytest.mark.parametrize(("basis", "weight"), [("inverse_multiquadric", 1.0), ("gaussian", 1e6)])
def test_a_far_center_that_affects_the_outputs_is_not_revived(basis, weight):
    network, x = RBFNetwork.from_centers([0.0, 5.0], basis=basis, sigma=1.0), torch.rand(50, 1)
    network.linear.weight.data = torch.tensor([[1.0, weight]])
    expected = network(x)
    assert network.rbf.dead_centers(x)[1] and not network.revive_centers(x).any()
    assert torch.equal(network(x), expected)


def test_a_compiled_network_follows_its_new_size():
    network, x = RBFNetwork(4, 6), torch.randn(9, 4)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    compiled(x).sum().backward()
    network.add_centers(x[:2])
    compiled(x).sum().backward()
    assert network.linear.weight.grad[:, 6:].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: n.add_centers(torch.ones(2, 3)), r"centers: expected shape \(\*, 4\).*\(2, 3\)"),
        (lambda n: n.add_centers(torch.ones(2, 2, 4)), r"\(new centres, 4\), received \(2, 2, 4\)"),
        (lambda n: n.add_centers(torch.full((1, 4), torch.nan)), "NaN at row 0"),
        (lambda n: n.add_centers(torch.ones(4), optimizer="adam"), "optimizer.*str"),
        (
            lambda n: n.revive_centers(torch.ones(1, 4), optimizer=make_foreign_optimizer()),
            "trains",
        ),
        (lambda n: n.remove_centers(torch.arange(6)), r"booleans of shape \(6,\).*int64"),
        (lambda n: n.remove_centers([True]), r"booleans of shape \(6,\).*\(1,\)"),
        (lambda n: n.remove_centers([True] * 6), "at least one centre to keep"),
        (lambda n: n.revive_centers(torch.ones(0, 4)), "at least one row"),
    ],
)
def test_invalid_arguments_change_nothing(call, message):
    network = RBFNetwork(4, 6)
    expected = copy.deepcopy(network)
    with pytest.raises(ValueError, match=message):
        call(network)
    assert same_state(network, expected)


def make_foreign_optimizer():
    return torch.optim.SGD(RBFNetwork(4, 6).parameters())


def test_a_pruned_network_is_refused():
    network = RBFNetwork(4, 6)
    prune.random_unstructured(network.linear, "weight", 0.5)
    with pytest.raises(ValueError, match="pruned"):
        network.add_centers(torch.ones(1, 4))
