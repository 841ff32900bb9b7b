"""The layer, the network, the solve and interpolation."""

import harness
import numpy as np
import scipy.interpolate
import torch
from layer import by_cdist, expanded
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel

from jobs import Case, curved_rows, deviation_from, noisy_targets, rmse, shape
from rbf_torch import RBFInterpolator, RBFLayer, RBFNetwork, functional
from rbf_torch.sklearn import RBFFeatures, RBFRegressor

torchrbf = harness.peer("torchrbf")

TRAINING = [(48, 5, 24), (6000, 24, 700), (60_000, 24, 700)]
PREDICTING = [(20, 5, 24), (30_000, 14, 600), (300_000, 14, 600)]
ROUNDING = 1e-4


def training_steps(forwards, parameters, upstream):
    def step(forward):
        out = forward()
        torch.autograd.grad(out, parameters, upstream)
        return out.detach()[:99].clone()

    return {name: lambda forward=forward: step(forward) for name, forward in forwards.items()}


def layer(size, dtype):
    n, d, m = TRAINING[size]
    x, rbf = curved_rows(n, d, dtype), RBFLayer(d, m, dtype=dtype)
    ours = {
        "module": lambda: rbf(x),
        "functional": lambda: functional.rbf(x, rbf.centers, rbf.log_sigma.exp()),
    }
    peers = {"expanded": lambda: expanded(rbf, x, dtype), "cdist": lambda: by_cdist(rbf, x)}
    rest = list(rbf.parameters()), torch.randn(n, m, dtype=dtype)
    error = deviation_from(expanded(rbf, x[:99], torch.float64).detach())
    steps = (training_steps(forwards, *rest) for forwards in (ours, peers))
    return Case(shape(n, d, m), *steps, error, ROUNDING)


def network(size, dtype):
    """As a head: five outputs, and a gradient for the rows too."""
    n, d, m = TRAINING[size]
    x, model = curved_rows(n, d, dtype).requires_grad_(), RBFNetwork(d, m, 5, dtype=dtype)
    rbf, linear = model.rbf, model.linear
    ours = {
        "module": lambda: model(x),
        "functional": lambda: functional.rbf_linear(
            x, rbf.centers, rbf.log_sigma.exp(), linear.weight, linear.bias
        ),
    }
    peers = {
        "expanded": lambda: linear(expanded(rbf, x, dtype)),
        "cdist": lambda: linear(by_cdist(rbf, x)),
    }
    rest = [x, *model.parameters()], torch.randn(n, 5, dtype=dtype)
    error = deviation_from(linear(expanded(rbf, x[:99], torch.float64)).detach())
    steps = (training_steps(forwards, *rest) for forwards in (ours, peers))
    return Case(shape(n, d, m), *steps, error, ROUNDING)


def textbook_regressor(centers, sigma):
    options = {"basis": "gaussian", "ridge": 0.1, "scale": False, "solver": "lstsq"}
    return RBFRegressor(centers=centers.numpy(), sigma=sigma, **options)


def predict(size, dtype):
    n, d, m = PREDICTING[size]
    x, seen, sigma = curved_rows(n, d, dtype), curved_rows(4 * m, d, dtype, seed=1), d**0.5 / 2
    estimator = textbook_regressor(seen[:m], sigma).fit(seen.numpy(), noisy_targets(seen).numpy())
    model = estimator.model_.network.requires_grad_(False)
    tensors = x, model.rbf.centers, model.linear.weight, model.linear.bias
    rows, centers, weight, bias = (tensor.numpy() for tensor in tensors)

    def by_kernel(rows):
        return rbf_kernel(rows, centers, gamma=0.5 / sigma**2) @ weight.T + bias

    ours = {
        "module": lambda: model(x),
        "functional": lambda: functional.rbf_linear(*tensors[:2], sigma, *tensors[2:]),
        "scikit-learn": lambda: estimator.predict(rows),
    }
    error = deviation_from(torch.as_tensor(by_kernel(rows[:99].astype(float))))
    return Case(shape(n, d, m), ours, {"rbf_kernel": lambda: by_kernel(rows)}, error, ROUNDING)


def features(size, dtype):
    n, d, m = PREDICTING[size]
    x, sigma = curved_rows(n, d, dtype), d**0.5 / 2
    rows, centers = x.numpy(), curved_rows(m, d, dtype, seed=1).numpy()
    estimator = RBFFeatures(centers=centers, sigma=sigma, scale=False).fit(rows)
    rbf = estimator.model_[1].requires_grad_(False)

    def by_kernel(rows):
        return rbf_kernel(rows, centers, gamma=0.5 / sigma**2)

    ours = {
        "module": lambda: rbf(x)[:99].clone(),
        "scikit-learn": lambda: estimator.transform(rows)[:99].copy(),
    }
    peers = {"rbf_kernel": lambda: by_kernel(rows)[:99].copy()}
    error = deviation_from(torch.as_tensor(by_kernel(rows[:99].astype(float))))
    return Case(shape(n, d, m), ours, peers, error, ROUNDING)


def solve(size, dtype):
    n, d, m = [(200, 5, 24), (30_000, 14, 600), (300_000, 14, 600)][size]
    x, x_test = curved_rows(n, d, dtype), curved_rows(2000, d, dtype, seed=1)
    y, y_test, sigma = noisy_targets(x), noisy_targets(x_test), d**0.5 / 2
    model = RBFNetwork.from_centers(x[:m], sigma=sigma).requires_grad_(False)

    def kernel(rows):
        return rbf_kernel(rows.numpy(), x[:m].numpy(), gamma=0.5 / sigma**2)

    def by_ridge():
        ridge = Ridge(0.1).fit(kernel(x), y.numpy())
        return lambda rows: ridge.predict(kernel(rows))

    ours = {
        "module": lambda: model.solve(x, y, ridge=0.1) and model,
        "scikit-learn": lambda: textbook_regressor(x[:m], sigma).fit(x.numpy(), y.numpy()).predict,
    }
    peers = {"rbf_kernel + Ridge": by_ridge}
    return Case(shape(n, d, m), ours, peers, lambda predict: rmse(predict(x_test), y_test))


def lstsq(size, dtype):
    """Beside solvers that are safe when the rank is deficient."""
    n, m = [(60, 6), (20_000, 150), (200_000, 150)][size]
    a = curved_rows(n, m, dtype)
    b = noisy_targets(a)[:, None]
    peers = {
        "torch gelsd": lambda: torch.linalg.lstsq(a, b, rcond=1e-6, driver="gelsd").solution,
        "NumPy": lambda: np.linalg.lstsq(a.numpy(), b.numpy(), rcond=1e-6)[0],
    }
    error = deviation_from(torch.linalg.lstsq(a.double(), b.double(), driver="gels").solution)
    ours = {"functional": lambda: functional.lstsq(a, b)}
    return Case(shape(n, m), ours, peers, error, ROUNDING)


def interpolate(size, dtype):
    count, n = [(30, 100), (1200, 20_000), (1200, 200_000)][size]
    points, queries = (torch.rand(rows, 3, dtype=dtype) for rows in (count, n))
    values, truth = ((3 * x).sin().prod(1) for x in (points, queries))
    peers = {
        "SciPy": lambda: scipy.interpolate.RBFInterpolator(points.numpy(), values.numpy())(
            queries.numpy()
        )
    }
    if torchrbf and dtype == torch.float32:
        peers["torchrbf"] = lambda: torch.cat(
            [*map(torchrbf.RBFInterpolator(points, values), queries.split(2000))]
        )
    ours = {"module": lambda: RBFInterpolator(points, values)(queries)}
    return Case(shape(n, 3, count), ours, peers, lambda out: rmse(out, truth))


JOBS = {job.__name__: job for job in (layer, network, predict, features, solve, lstsq, interpolate)}
