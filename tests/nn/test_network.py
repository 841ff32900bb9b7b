"""What `solve` and `refine` accept and report, and what an interrupted method leaves."""

import copy
import itertools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import rbf_torch
from rbf_torch import LeastSquares, RBFNetwork


def make_problem(center_count=30, **options):
    x = torch.randn(500, 3)
    return RBFNetwork(3, center_count, **options).init_from_data(x, seed=0), x, x[:, 0].sin()


def compute_rmse(network, x, y):
    return float((network(x).detach().double()[:, 0] - y).square().mean().sqrt())


CHANGES = {
    "one_center": lambda layer: layer.centers.data[7, 1].add_(1e-3),
    "widths": lambda layer: setattr(layer, "sigma", 2.0),
    "order": lambda layer: layer.set_centers(layer.centers.flip(0)),
    "basis": lambda layer: setattr(layer, "basis", "matern52"),
    "normalize": lambda layer: setattr(layer, "normalize", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_stale_state_is_refused_after_merge_save_and_load(change, tmp_path):
    network, x, y = make_problem()
    state = LeastSquares(scale_columns=False).merge(network.least_squares(x[:200], y[:200]))
    rbf_torch.save(state.merge(network.least_squares(x[200:], y[200:])), tmp_path / "state.pt")
    state = rbf_torch.load(tmp_path / "state.pt")
    CHANGES[change](network.rbf)
    expected = network(x)
    with pytest.raises(ValueError, match="current centres, widths and basis"):
        network.solve(state)
    with pytest.raises(ValueError, match="same centres"):
        state.merge(network.least_squares(x, y))
    assert torch.equal(network(x), expected) and state.n_rows == 500


def test_state_remains_valid_for_a_copy_of_the_network():
    network, x, y = make_problem()
    state = network.least_squares(x[:200], y[:200]).update(network.rbf(x[200:]), y[200:])
    network.solve(state)
    other = RBFNetwork(3, 30, learn_centers=False, dtype=torch.float64)
    other.load_state_dict(network.state_dict())
    assert other.solve(state).residual == pytest.approx(compute_rmse(other, x, y), rel=1e-2)


@pytest.mark.parametrize("route", ["rows", "state", "gram_state", "refine"])
@pytest.mark.parametrize(
    ("dtype", "offset", "bias"),
    [
        (torch.float32, 0, True),
        (torch.float32, 0, False),
        (torch.float32, 5e6, True),
        (torch.float32, 1e9, True),
        (torch.float32, 1e9 + 20, True),
        (torch.bfloat16, 100, True),
    ],
)
def test_residual_is_that_of_the_stored_readout(route, dtype, offset, bias):
    network, x, y = make_problem(dtype=dtype, bias=bias)
    y = y.double() + offset
    if route == "rows":
        report = network.solve(x, y)
    elif route == "refine":
        report = network.refine(x, y, steps=2)
    elif route == "state":
        report = network.solve(network.least_squares(x, y))
    else:
        state = LeastSquares(bias=bias, method="gram", scale_columns=False)
        report = network.solve(state.update(network.rbf(x), y))
    tolerance = 0.1 if "state" in route else 0.02
    assert report.residual == pytest.approx(compute_rmse(network, x, y), rel=tolerance)


@pytest.mark.parametrize("is_created_inside", [False, True])
def test_refine_in_inference_mode_matches_grad_mode(is_created_inside):
    network, x, y = make_problem(8)
    other = copy.deepcopy(network)
    expected = network.refine(x, y, steps=3)
    with torch.inference_mode():
        if is_created_inside:
            state, other = other.state_dict(), RBFNetwork(3, 8)
            other.load_state_dict(state)
        assert other.refine(x.clone(), y.clone(), steps=3) == expected
    assert is_created_inside or other(x).requires_grad


def test_refine_preserves_accumulated_gradients():
    network, x, y = make_problem(8)
    network(x).sum().backward()
    expected = network.rbf.centers.grad.clone()
    network.refine(x, y, steps=2)
    assert torch.equal(network.rbf.centers.grad, expected)


class InterruptAfterWrite(TorchFunctionMode):
    """Raises `KeyboardInterrupt` once, after `write_count` in-place writes into `module`."""

    def __init__(self, module, write_count):
        super().__init__()
        self.tensors, self.remaining = [*module.parameters(), *module.buffers()], write_count

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_write = function.__name__ in ("copy_", "fill_", "__setitem__")
        if is_write and any(args[0] is tensor for tensor in self.tensors):
            self.remaining -= 1
            if self.remaining == 0:
                raise KeyboardInterrupt
        return result


OPERATIONS = {
    "init_from_data": lambda network, x: network.init_from_data(x, "random"),
    "set_centers": lambda network, x: network.rbf.set_centers(x[:4]),
    "revive_centers": lambda network, x: network.rbf.revive_centers(x),
    "solve": lambda network, x: network.solve(x, x[:, 0]),
    "solve_state": lambda network, x: network.solve(network.least_squares(x, x[:, 0])),
    "refine": lambda network, x: network.refine(x, x[:, 0], steps=1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_interrupt_after_any_write_leaves_the_network_unchanged(name):
    x = torch.randn(40, 2)
    network = RBFNetwork.from_centers(torch.cat([x[-3:], x[:1] + 1e3]))
    network.rbf.log_sigma.data.zero_()
    expected = copy.deepcopy(network.state_dict())
    for write_count in itertools.count(1):
        try:
            with InterruptAfterWrite(network, write_count):
                OPERATIONS[name](network, x)
            break
        except KeyboardInterrupt:
            torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)
    assert write_count > 2
