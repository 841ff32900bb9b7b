"""Slow float64 versions of the library's formulas, written from their definitions."""

import math

import torch
from torch.utils.data import DataLoader, TensorDataset

BASES = {
    "gaussian": lambda r: torch.exp(-(r**2) / 2),
    "laplacian": lambda r: torch.exp(-r),
    "matern32": lambda r: (1 + math.sqrt(3) * r) * torch.exp(-math.sqrt(3) * r),
    "matern52": lambda r: (1 + math.sqrt(5) * r + 5 * r**2 / 3) * torch.exp(-math.sqrt(5) * r),
    "inverse_quadratic": lambda r: 1 / (1 + r**2),
    "multiquadric": lambda r: torch.sqrt(1 + r**2),
    "inverse_multiquadric": lambda r: 1 / torch.sqrt(1 + r**2),
    "thin_plate": lambda r: torch.xlogy(r**2, r),
    "linear": lambda r: r,
    "cubic": lambda r: r**3,
    "quintic": lambda r: r**5,
    "wendland": lambda r: (1 - r).clamp(min=0) ** 4 * (4 * r + 1),
}
SIGMA_PER = ["layer", "center", "feature", "center_feature"]


def activations(x, centers, sigma, basis="gaussian", normalize=False):
    """`sigma` broadcasts against (M, D)."""
    r = ((x.double()[..., None, :] - centers.double()) / sigma).square().sum(-1).sqrt()
    phi = BASES[basis](r)
    return phi / phi.sum(-1, keepdim=True) if normalize else phi


def layer_output(layer, x):
    sigma = layer.log_sigma.double().exp()
    if layer.sigma_per in ("center", "feature"):
        sigma = sigma.unsqueeze(-1 if layer.sigma_per == "center" else -2)
    groups = x.double().unflatten(-1, (layer.groups, 1, -1))
    scaled = (groups - layer.centers.double()) / sigma
    if layer.sigma_per == "center_covariance":
        scaled = scaled + (layer.shear.double().tril(-1) @ scaled[..., None])[..., 0]
    phi = BASES[layer.basis](scaled.square().sum(-1).sqrt())
    phi = (phi / phi.sum(-1, keepdim=True) if layer.normalize else phi).flatten(-2)
    return phi.log() if layer.log_output else phi


def network_output(network, x):
    out = layer_output(network.rbf, x) @ network.linear.weight.double().T
    return out if network.linear.bias is None else out + network.linear.bias.double()


def squared_distances(x, centers):
    return (x.double()[..., :, None, :] - centers.double()[..., None, :, :]).square().sum(-1)


def ridge_solution(design, y, ridge, weight=None, bias=True):
    """Weights (M, T) and bias (T,) by the SVD, on the CPU."""
    design, y = design.detach().double().cpu(), y.double().cpu().reshape(len(design), -1)
    weight = torch.ones(len(y)).double() if weight is None else weight.double().cpu()
    design_mean, y_mean = (weight @ part / weight.sum() * bias for part in (design, y))
    root = weight.sqrt()[:, None]
    u, s, vh = torch.linalg.svd((design - design_mean) * root, full_matrices=False)
    w = vh.T @ ((s / (s**2 + ridge))[:, None] * (u.T @ ((y - y_mean) * root)))
    return w, y_mean - design_mean @ w


def blobs(count, size, features=2, spread=10.0, dtype=torch.float32, device="cpu"):
    """Shuffled rows of `count` unit-variance clusters, and the clusters' means."""
    means = spread * torch.randn(count, features, dtype=torch.float64)
    x = means.repeat(size, 1) + torch.randn(count * size, features, dtype=torch.float64)
    return x[torch.randperm(len(x))].to(device, dtype), means.to(device, dtype)


def far_groups(count, features=3, gap=1e4):
    """Rows in two tight groups, which centring alone cannot make safe for float32."""
    x = torch.randn(count, features)
    x[::2] += gap
    return x


def loader(*tensors, batch_size=64, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of the largest expected magnitude."""
    actual, expected = (torch.as_tensor(t).detach().cpu().double() for t in (actual, expected))
    scale = max(float(expected.abs().max()), 1e-30)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
