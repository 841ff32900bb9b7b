"""The closed-form solve beside its peers."""

import torch

from rbf_torch import RBFNetwork
from scripts.gpu.layers import expanded
from scripts.gpu.run import OURS, installed
from tests import reference

# N, M and our method.
CASES = [
    (500_000, 1024, "auto"),
    (500_000, 1024, "cg"),
    (10_000_000, 4096, "auto"),
    (10_000_000, 4096, "cg"),
]
SMALL = [(30, 4, "auto"), (30, 2, "cg")]
FEATURES, SIGMA, RIDGE_PER_ROW = 9, 1.5, 1e-6
# `lstsq` holds the matrix several times over.
MAX_STORED = 2**30
CHECKED_ROWS = 4096


@torch.no_grad()
def solve(run):
    for sizes in SMALL if run.is_small else CASES:
        with run.attempt(case := "{} × {}, {}".format(*sizes)):
            _solve(run, case, *sizes)


def _solve(run, case, n_rows, count, method):
    x, unseen = run.randn(n_rows, FEATURES), run.randn(CHECKED_ROWS, FEATURES)
    y, ridge = _target(x) + 0.1 * run.randn(n_rows, 1), RIDGE_PER_ROW * n_rows
    network = RBFNetwork.from_centers(x[:count], sigma=SIGMA, bias=False)
    centers = network.rbf.centers.detach()

    def own():
        network.solve(x, y, ridge=ridge, method=method)
        return network.linear.weight.T

    def lstsq():
        penalty = ridge**0.5 * torch.eye(count, device=x.device)
        design = torch.cat([expanded(x, centers, network.rbf.log_sigma), penalty])
        return torch.linalg.lstsq(design, torch.cat([y, y.new_zeros(count, 1)])).solution

    def falkon():
        from falkon import Falkon, FalkonOptions, center_selection, kernels

        # It takes its data on the host, and penalises the function's norm, not the weights'.
        model = Falkon(
            kernel=kernels.GaussianKernel(SIGMA),
            penalty=RIDGE_PER_ROW,
            M=count,
            center_selection=center_selection.FixedSelector(centers.cpu()),
            options=FalkonOptions(use_cpu=run.is_small),
        )
        model.fit(x.cpu(), y.cpu())
        return model.alpha_

    def unseen_error(weight):
        phi = reference.activations(unseen, centers, SIGMA)
        return (phi @ weight.to(phi) - _target(unseen)).square().mean().sqrt()

    # A job too large to store is also too long to repeat.
    is_stored = n_rows * count <= MAX_STORED
    peers = installed(falkon=falkon) | ({"lstsq": lstsq} if is_stored else {})
    run.contest(case, {OURS: own} | peers, unseen_error, int(is_stored))


def _target(x):
    return x[:, :1].sin() + x[:, 1:2] * x[:, 2:3].tanh()
