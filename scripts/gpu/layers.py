"""The layer's forward and backward passes, and prediction, beside their peers."""

import torch

from rbf_torch import RBFLayer, RBFNetwork
from scripts.gpu.run import OURS, installed, relative_error
from scripts.gpu.summary import BASELINE
from tests import reference

# N, D and M.
TRAINING = [
    (256, 16, 128),
    (4096, 16, 1024),
    (65_536, 16, 1024),
    (65_536, 64, 4096),
    (16_384, 784, 1024),
]
PREDICTION = [(100_000, 9, 1024), (1_000_000, 16, 4096), (1_000_000, 64, 4096)]
SMALL = [(20, 3, 9)]
# Rows whose outputs are compared with float64.
CHECKED_ROWS = 128
TILE_ELEMENTS = 2**26


def expanded(x, centers, log_sigma):
    squares = x.square().sum(1, keepdim=True) + centers.square().sum(1) - 2 * x @ centers.T
    return torch.exp(squares.clamp(min=0) * (-0.5 * torch.exp(-2 * log_sigma)))


def training(run):
    # Generating C++ would take longer than the rest of a CPU run.
    compiler = "eager" if run.is_small else "inductor"
    compiled = torch.compile(expanded, backend=compiler, dynamic=False)
    for sizes in SMALL if run.is_small else TRAINING:
        with run.attempt(case := "{} × {} × {}".format(*sizes)):
            _train(run, case, compiled, *sizes)


def _train(run, case, compiled, n_rows, depth, count):
    layer, x = RBFLayer(depth, count, device=run.device), run.randn(n_rows, depth).requires_grad_()
    tensors, grad = (x, layer.centers, layer.log_sigma), run.randn(n_rows, count)
    head = x[:CHECKED_ROWS].detach().requires_grad_()
    reference.layer_output(layer, head).backward(grad[:CHECKED_ROWS].double())

    def step(forward):
        return lambda: torch.autograd.grad(forward(), tensors, grad)[0]

    contenders = {OURS: step(lambda: layer(x))}
    linear = torch.nn.Linear(depth, count, device=run.device)
    contenders[BASELINE] = lambda: torch.autograd.grad(linear(x), (x, *linear.parameters()), grad)[
        0
    ]
    contenders["expanded"] = step(lambda: expanded(*tensors))
    contenders["compiled"] = step(lambda: compiled(*tensors))
    run.contest(case, contenders, lambda d_x: relative_error(d_x[: len(head)], head.grad), 30)


@torch.no_grad()
def prediction(run):
    for sizes in SMALL if run.is_small else PREDICTION:
        with run.attempt(case := "{} × {} × {}".format(*sizes)):
            _predict(run, case, *sizes)


def _predict(run, case, n_rows, depth, count):
    network, x = RBFNetwork(depth, count, bias=False, device=run.device), run.randn(n_rows, depth)
    layer, weight = network.rbf, network.linear.weight.T
    expected = reference.network_output(network, x[:CHECKED_ROWS])

    def tiled():
        parts = x.split(TILE_ELEMENTS // count)
        return torch.cat([expanded(p, layer.centers, layer.log_sigma) @ weight for p in parts])

    def keops():
        from pykeops.torch import LazyTensor

        squares = LazyTensor(x[:, None]).sqdist(LazyTensor(layer.centers[None]))
        scale = LazyTensor((-0.5 / layer.sigma**2)[None, :, None])
        return (squares * scale).exp() @ weight.contiguous()

    contenders = {OURS: lambda: network(x), "tiled": tiled} | installed(pykeops=keops)
    run.contest(case, contenders, lambda out: relative_error(out[:CHECKED_ROWS], expected), 10)
