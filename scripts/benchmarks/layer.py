"""The layer and prediction, beside the formulas that users write by hand."""

import math

import harness
import torch
from harness import duration, header, lead, race, row
from sklearn.metrics.pairwise import rbf_kernel

from rbf_torch import RBFLayer, RBFNetwork

# Functions of r². Those that need a root clamp it first, or their gradients would be NaN.
FORMULAS = {
    "gaussian": lambda s: torch.exp(-0.5 * s),
    "laplacian": lambda s: torch.exp(-root(s)),
    "matern32": lambda s: (1 + (r := root(3 * s))) * torch.exp(-r),
    "matern52": lambda s: (1 + (r := root(5 * s)) + s * (5 / 3)) * torch.exp(-r),
    "inverse_quadratic": lambda s: 1 / (1 + s),
    "multiquadric": lambda s: torch.sqrt(1 + s),
    "inverse_multiquadric": lambda s: torch.rsqrt(1 + s),
    "thin_plate": lambda s: 0.5 * s * torch.log(s.clamp(min=1e-12)),
    "linear": lambda s: root(s),
    "cubic": lambda s: s * root(s),
    "quintic": lambda s: s * s * root(s),
    "wendland": lambda s: (1 - (r := root(s))).relu() ** 4 * (4 * r + 1),
}


def root(squares):
    return squares.clamp(min=1e-12).sqrt()


def expanded(layer, x, dtype=torch.float32):
    x, centers, sigma = x.to(dtype), layer.centers.to(dtype), layer.log_sigma.exp().to(dtype)
    if layer.sigma_per == "center_feature":
        p = sigma**-2
        squares = x**2 @ p.T - 2 * x @ (centers * p).T + (centers**2 * p).sum(1)
    else:
        if layer.sigma_per == "feature":
            x, centers = x / sigma, centers / sigma
        squares = (x**2).sum(1, keepdim=True) + (centers**2).sum(1) - 2 * x @ centers.T
        squares = squares if layer.sigma_per == "feature" else squares / sigma**2
    return FORMULAS[layer.basis](squares.to(layer.centers.dtype))


def by_cdist(layer, x):
    if layer.sigma_per == "feature":
        sigma = layer.log_sigma.exp()
        return FORMULAS[layer.basis](torch.cdist(x / sigma, layer.centers / sigma) ** 2)
    r = torch.cdist(x, layer.centers) / layer.log_sigma.exp()
    of_r = {"laplacian": lambda: torch.exp(-r), "linear": lambda: r, "cubic": lambda: r**3}
    return of_r.get(layer.basis, lambda: FORMULAS[layer.basis](r**2))()


def training_race(layer, rows, calls, **forwards):
    x, upstream = torch.randn(rows, layer.in_features), torch.randn(rows, layer.n_centers)

    def step(forward):
        out = forward(layer, x)
        torch.autograd.grad(out, [layer.centers, layer.log_sigma], upstream)
        return out.detach()

    times, outputs = race({n: lambda f=f: step(f) for n, f in forwards.items()}, calls=calls)
    exact = expanded(layer, x, torch.float64).detach()
    errors = {n: float((out - exact).abs().max() / exact.abs().max()) for n, out in outputs.items()}
    return times, errors


def eager_row(name, layer, rows, calls=5):
    forwards = {"ours": RBFLayer.__call__, "expanded": expanded}
    forwards |= {} if layer.sigma_per == "center_feature" else {"cdist": by_cdist}
    times, errors = training_race(layer, rows, calls, **forwards)
    shown = [duration(times[n]) if n in times else "" for n in ("ours", "expanded", "cdist")]
    row(name, *shown, f"{lead(times):.2f}×", f"{errors['ours']:.0e} / {errors['expanded']:.0e}")


def shapes(options):
    header("N × D × M", "ours", "expanded", "cdist", "lead", "error, ours / expanded")
    for n, d, m in [
        (64, 8, 32),
        (256, 16, 128),
        (4096, 16, 1024),
        (20000, 3, 300),
        (4096, 128, 1024),
        (16384, 32, 2048),
    ]:
        eager_row(f"{n} × {d} × {m}", RBFLayer(d, m), n, calls=300 if n * m < 1e5 else 5)


def forms(options):
    header("4096 × 16 × 1024", "ours", "expanded", "cdist", "lead", "error, ours / expanded")
    for basis in harness.selected(options, list(FORMULAS)):
        eager_row(basis, RBFLayer(16, 1024, basis=basis), 4096)
    for sigma_per in harness.selected(options, ["layer", "feature", "center_feature"]):
        eager_row(f"σ per {sigma_per}", RBFLayer(16, 1024, sigma_per=sigma_per), 4096)


def compiled(options):
    header("4096 × 16 × 1024", "ours", "expanded", "lead")
    for basis, sigma_per in harness.selected(
        options,
        [
            ("gaussian", "center"),
            ("gaussian", "center_feature"),
            ("matern52", "center"),
            ("laplacian", "center"),
        ],
    ):
        layer = RBFLayer(16, 1024, basis=basis, sigma_per=sigma_per)
        # The same precision on both sides: a basis with a cusp has its product in float64.
        dtype = torch.float64 if layer.get_rbf_parameters().basis.cusp else torch.float32
        torch.compiler.reset()
        ours = torch.compile(lambda layer, x: layer(x), fullgraph=True)
        theirs = torch.compile(lambda layer, x, dtype=dtype: expanded(layer, x, dtype))
        for forward in (ours, theirs):
            training_race(layer, 4096, 1, warm=forward)
        times, _ = training_race(layer, 4096, 15, ours=ours, expanded=theirs)
        row(f"{basis}, σ per {sigma_per}", *map(duration, times.values()), f"{lead(times):.2f}×")


def prediction(options):
    header("N × D × M", "ours", "rbf_kernel @ w", "lead", "error, ours / peer", "our memory")
    for n, d, m in [(100_000, 9, 1024), (30_000, 100, 500), (1_000_000, 9, 1024)]:
        prediction_row(n, d, m)


@torch.no_grad()
def prediction_row(n, d, m):
    network = RBFNetwork(d, m, sigma=math.sqrt(d / 2), bias=False)
    x, centers, weight = torch.randn(n, d), network.rbf.centers, network.linear.weight.T
    memory = harness.peak_megabytes(lambda: network(x))
    arrays = [t.detach().numpy() for t in (x, centers, weight)]
    times, outputs = race(
        {
            "ours": lambda: network(x).numpy(),
            "peer": lambda: rbf_kernel(*arrays[:2], gamma=1 / d) @ arrays[2],
        }
    )
    exact = torch.exp(-(torch.cdist(x[:999].double(), centers.double()) ** 2) / d) @ weight.double()
    errors = " / ".join(f"{abs(out[:999] - exact.numpy()).max():.0e}" for out in outputs.values())
    row(
        f"{n} × {d} × {m}",
        *map(duration, times.values()),
        f"{lead(times):.1f}×",
        errors,
        f"{memory:.0f} MB",
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.run(__doc__, shapes=shapes, forms=forms, prediction=prediction, compiled=compiled)
