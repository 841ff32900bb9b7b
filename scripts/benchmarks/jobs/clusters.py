"""K-means, maps and the nearest-centre search."""

import sklearn.cluster
import torch
from kmeans import by_faiss, default_fits, faiss, inertia, intelex
from som import fastersom

import rbf_torch.sklearn
from jobs import Case, curved_rows, deviation_from, shape
from jobs.adapters import SEED, by_command, by_trainer
from rbf_torch import SOM, KMeans, OnlineKMeans, functional
from rbf_torch.lightning import KMeansModule, SOMModule

CLUSTERING = [(400, 3, 5), (40_000, 20, 150), (400_000, 20, 150)]


def clustering(size, dtype):
    n, d, k = CLUSTERING[size]
    x = curved_rows(n, d, dtype)
    return x, x.numpy(), k, shape(n, d, k)


def mean_inertia(x):
    return lambda centers: inertia(x, centers) / len(x)


def kmeans(size, dtype):
    x, rows, k, name = clustering(size, dtype)
    peers = default_fits(rows, k, SEED)
    if dtype == torch.float64:
        peers.pop("faiss", None)
    trained = by_trainer(lambda: KMeansModule(k, seed=SEED), x)
    command = by_command(x, "--model", "KMeansModule", "--model.n_clusters", k)
    ours = {
        "module": peers.pop("ours"),
        "scikit-learn": lambda: (
            rbf_torch.sklearn.KMeans(k, random_state=0).fit(rows).cluster_centers_
        ),
        "Lightning": lambda: trained().centers,
        "command": lambda: command().centers,
    }
    peers["sklearn"] = peers.pop("scikit-learn")
    return Case(name, ours, peers, mean_inertia(x))


def lloyd(size, dtype):
    """Twenty textbook steps from the same rows."""
    x, rows, k, name = clustering(size, dtype)
    options = {"init": rows[:k], "n_init": 1, "max_iter": 20, "tol": 0}
    peers = {"sklearn": lambda: sklearn.cluster.KMeans(k, **options).fit(rows).cluster_centers_}
    if intelex:
        peers["intelex"] = lambda: intelex.KMeans(k, **options).fit(rows).cluster_centers_
    if faiss and dtype == torch.float32:
        peers["faiss"] = lambda: by_faiss(rows, k, 20, rows[:k])
    ours = {"module": lambda: KMeans(k, algorithm="lloyd", **options).fit(x).centers}
    return Case(name, ours, peers, mean_inertia(x))


def online(size, dtype):
    x, rows, k, name = clustering(size, dtype)
    ours = {"module": lambda: OnlineKMeans(k, seed=0).fit(x).centers}
    options = {"MiniBatchKMeans": {}, "its 20 epochs": {"max_iter": 20, "max_no_improvement": None}}
    peers = {
        name: lambda own=own: (
            sklearn.cluster.MiniBatchKMeans(k, random_state=0, **own).fit(rows).cluster_centers_
        )
        for name, own in options.items()
    }
    return Case(name, ours, peers, mean_inertia(x))


def fitted_alike(rows, k):
    """Our estimator and the peers', each with the first `k` rows as its centres."""
    kinds = {"ours": rbf_torch.sklearn, "sklearn": sklearn.cluster, "intelex": intelex}
    return {
        name: kind.KMeans(k, init=rows[:k], n_init=1).fit(rows[:k].repeat(2, 0))
        for name, kind in kinds.items()
        if kind
    }


def nearest(size, dtype):
    x, rows, k, name = clustering(size, dtype)
    peers = {n: lambda e=e: e.predict(rows) for n, e in fitted_alike(rows, k).items()}
    if faiss and dtype == torch.float32:
        peers["faiss"] = lambda: faiss.knn(rows, rows[:k], 1)[1][:, 0]
    model = KMeans(k, init=x[:k]).fit(x[:k])
    ours = {
        "module": lambda: model.predict(x),
        "functional": lambda: functional.nearest(x, x[:k]).indices,
        "scikit-learn": peers.pop("ours"),
    }

    def error(labels):
        return float((x.double() - x[torch.as_tensor(labels).long()]).square().sum(1).mean())

    return Case(name, ours, peers, error)


def distances(size, dtype):
    x, rows, k, name = clustering(size, dtype)
    peers = {n: lambda e=e: e.transform(rows) for n, e in fitted_alike(rows, k).items()}
    exact = (x[:99, None].double() - x[:k]).norm(dim=2)
    return Case(name, {"scikit-learn": peers.pop("ours")}, peers, deviation_from(exact), 1e-3)


def som(size, dtype):
    n, d, side = [(400, 3, 5), (25_000, 20, 24), (250_000, 20, 24)][size]
    if fastersom is None:
        return None
    x, grid = curved_rows(n, d, dtype), (side, side)
    trained = by_trainer(lambda: SOMModule(grid, epochs=10, seed=SEED), x)
    flags = "--model", "SOMModule", "--model.shape", list(grid), "--model.epochs", 10
    command = by_command(x, *flags)
    estimator = rbf_torch.sklearn.SOM(grid, epochs=10, random_state=0)
    ours = {
        "module": lambda: SOM(grid, epochs=10, seed=SEED).fit(x).centers,
        "scikit-learn": lambda: estimator.fit(x.numpy()).cluster_centers_,
        "Lightning": lambda: trained().centers,
        "command": lambda: command().centers,
    }
    peer = fastersom.SOM(side, side, 10, random_state=0, device="cpu")
    peers = {"fastersom": lambda: peer.fit(x.numpy()).weights_.reshape(-1, d)}
    return Case(shape(n, d, side**2), ours, peers, mean_inertia(x))


JOBS = {job.__name__: job for job in (kmeans, lloyd, online, nearest, distances, som)}
