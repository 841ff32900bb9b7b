"""K-means and the batch SOM beside their peers."""

from functools import partial

import torch

from rbf_torch import SOM, KMeans
from scripts.gpu.run import OURS, installed

# N, D, k and the rows' dtype.
KMEANS = [
    (1_000_000, 64, 64, torch.bfloat16),
    (1_000_000, 64, 64, torch.float32),
    (1_000_000, 128, 1024, torch.float16),
    (100_000, 16, 256, torch.float32),
    (200_000, 784, 256, torch.float32),
]
DEFAULT_FITS = [(100_000, 16, 256), (1_000_000, 128, 1024)]
# Rows that the mean squared distance is measured on.
CHECKED_ROWS = 20_000


def mean_squared_distance(x, centers):
    rows = x[:CHECKED_ROWS].double()
    centers = torch.as_tensor(centers).to(rows).reshape(-1, rows.shape[1])
    return torch.cdist(rows, centers).amin(1).square().mean()


def kmeans(run):
    for sizes in [(40, 16, 3, torch.float32)] if run.is_small else KMEANS:
        with run.attempt(case := "{} × {} × {} {}".format(*sizes)):
            _kmeans(run, case, *sizes)
    for sizes in [(12, 2, 2)] if run.is_small else DEFAULT_FITS:
        with run.attempt(case := "{} × {} × {}, default fit".format(*sizes)):
            _fit_default(run, case, *sizes)


def _kmeans(run, case, n_rows, depth, count, dtype):
    # Rows with no clusters in them keep moving, so that no contender stops early.
    x, steps = run.randn(n_rows, depth, dtype=dtype), 2 if run.is_small else 25
    start = x[None, :count].clone()

    def fit():
        model = KMeans(count, init=start[0], algorithm="lloyd", max_iter=steps, tol=0)
        return model.fit(x).centers

    def flash():
        from flash_kmeans import batch_kmeans_Euclid

        return batch_kmeans_Euclid(x[None], count, steps, init_centroids=start.clone())[1]

    def flashlib():
        from flashlib import flash_kmeans

        return flash_kmeans(x[None], count, max_iters=steps, init_centroids=start.clone())[1]

    peers = installed(flash_kmeans=flash, flashlib=flashlib)
    run.contest(f"{case}, {steps} steps", {OURS: fit} | peers, partial(mean_squared_distance, x), 5)


def _fit_default(run, case, row_count, feature_count, cluster_count):
    x = run.randn(row_count, feature_count)
    contenders = {OURS: lambda: KMeans(cluster_count, seed=0).fit(x).centers}
    run.contest(case, contenders, partial(mean_squared_distance, x), 3)


def som(run):
    n_rows, side, epochs = (40, 3, 2) if run.is_small else (480_000, 100, 10)
    # A curved sheet of few dimensions, which is what maps are used on.
    x = (run.randn(n_rows, 4) @ run.randn(4, 34)).tanh() + 0.1 * run.randn(n_rows, 34)

    def fit():
        return SOM((side, side), epochs=epochs, seed=0).fit(x).centers

    def fastersom():
        import fastersom

        return fastersom.SOM(side, side, epochs, random_state=0, device=run.device).fit(x).weights_

    run.contest(
        f"{n_rows} × 34 on {side}×{side}, {epochs} epochs",
        {OURS: fit} | installed(fastersom=fastersom),
        lambda centers: mean_squared_distance(x, centers),
        3,
    )
