"""The closed-form solve: speed beside scikit-learn, accuracy beside QR, and scale."""

import time
import warnings

import harness
import numpy as np
import torch
from harness import duration, header, race, row
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from rbf_torch import RBFNetwork


def problem(rows, features, noise=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, features, generator=generator)
    y = x[:, 0].sin() * x[:, 1].cos() + 0.3 * x[:, -1] * x[:, 0]
    return x, y + noise * torch.randn(rows, generator=generator)


def rmse(predicted, y):
    return float(np.sqrt(np.mean((np.ravel(predicted).astype(float) - y.double().numpy()) ** 2)))


@torch.no_grad()
def solved(centers, sigma, x, y, **options):
    network = RBFNetwork.from_centers(centers, sigma=sigma).requires_grad_(False)
    return network, network.solve(x, y, **options)


def speed_row(count, sigma, ridge):
    (x, y), (x_test, y_test) = problem(100_000, 9), problem(20_000, 9, seed=1)
    centers, gamma = x[:count], 1 / (2 * sigma**2)

    def kernel(rows):
        return rbf_kernel(rows.numpy(), centers.numpy(), gamma=gamma)

    nystroem = make_pipeline(
        Nystroem(gamma=gamma, n_components=count, random_state=0), Ridge(ridge)
    )
    times, fits = race(
        {
            "ours": lambda: solved(centers, sigma, x, y, ridge=ridge),
            "auto": lambda: solved(centers, sigma, x, y),
            "kernel": lambda: Ridge(ridge).fit(kernel(x), y.numpy()),
            "nystroem": lambda: nystroem.fit(x.numpy(), y.numpy()),
        },
        enough_seconds=5,
    )
    exact = solved(centers.double(), sigma, x, y, ridge=ridge, method="lstsq")[0]
    predictions = fits["ours"][0](x_test), exact(x_test), fits["kernel"].predict(kernel(x_test))
    leads = [
        f"{duration(times[n])} ({times[n] / times['ours']:.2f}×)" for n in ("kernel", "nystroem")
    ]
    errors = " / ".join(f"{rmse(p, y_test):.5f}" for p in predictions)
    row(count, sigma, ridge, duration(times["ours"]), duration(times["auto"]), *leads, errors)


def speed(options):
    header(
        "M",
        "σ",
        "ridge",
        "ours",
        'ours, `"auto"` ridge',
        "rbf_kernel + Ridge",
        "Nystroem + Ridge",
        "test RMSE: ours / float64 QR / rbf_kernel",
    )
    for case in harness.selected(
        options, [(m, s, r) for m in (256, 1024, 2048) for s, r in ((1.5, 0.1), (3.0, 1e-3))]
    ):
        speed_row(*case)


def conditioning(options):
    header("D", "σ", "condition", 'worst test error of `"auto"` / `"lstsq"`', "methods (passes)")
    for features, sigma in [(2, 0.1), (2, 0.3), (2, 1), (2, 10), (8, 1), (8, 3), (8, 10), (8, 100)]:
        ratios, methods = [], set()
        for dtype in (torch.float32, torch.float64):
            (x, y), (x_test, y_test) = problem(12_000, features), problem(5000, features, seed=1)
            for centers in (x[:256].to(dtype), torch.cat([x[:224], x[:32]]).to(dtype)):
                for ridge in (0, 1e-8, 1e-3, "auto"):
                    fits = [
                        solved(centers, sigma, x, y, ridge=ridge, method=m)
                        for m in ("auto", "lstsq")
                    ]
                    ours, reference = (rmse(network(x_test), y_test) for network, _ in fits)
                    ratios.append(ours / reference)
                    methods.add(f"{fits[0][1].method} ({fits[0][1].passes})")
        design = solved(x[:256].double(), sigma, x, y)[0].rbf(x)
        row(
            features,
            sigma,
            f"{torch.linalg.cond(design):.0e}",
            f"{max(ratios):.4f}",
            ", ".join(sorted(methods)),
        )


class Stream:
    """Batches that are made as they are read, so that no more than one exists at a time."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (problem(10_000, 16, seed=seed + 1) for seed in range(self.rows // 10_000))


def scale(options):
    header("rows", "M", "time", "peak memory", "report")
    for rows, count in harness.selected(
        options, [(1_000_000, 1024), (10_000_000, 1024), (200_000, 10_000)]
    ):
        scale_row(rows, count)


def scale_row(rows, count):
    network, reports = RBFNetwork.from_centers(problem(count, 16)[0], sigma=3.0), []
    start = time.perf_counter()
    memory = harness.peak_megabytes(lambda: reports.append(network.solve(Stream(rows))))
    row(
        f"{rows:,}",
        count,
        duration(time.perf_counter() - start),
        f"{memory:.0f} MB",
        reports[0],
    )


def certified(options):
    from rbf_torch.functional import lstsq

    header("NIST set", "correct digits")
    for name in ("longley", "filip", "wampler1"):
        data = harness.dataset(options, f"nist_{name}")
        x, truth = data["X"].reshape(len(data["y"]), -1), data["certified_coef"]
        design = np.c_[np.ones(len(x)), x] if x.shape[1] > 1 else x ** np.arange(len(truth))
        error = abs(lstsq(design, data["y"])[:, 0].numpy() / truth - 1).max()
        row(name, f"{-np.log10(error):.1f}")


if __name__ == "__main__":
    # scikit-learn warns of ill-conditioning at every fit; the table shows its effect.
    warnings.simplefilter("ignore")
    harness.run(__doc__, speed=speed, conditioning=conditioning, certified=certified, scale=scale)
