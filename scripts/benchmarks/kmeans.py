"""K-means beside scikit-learn, scikit-learn-intelex, faiss and SuperKMeans."""

import multiprocessing
import queue

import harness
import numpy as np
import sklearn.cluster
import torch
from harness import duration, header, lead, race, row

from rbf_torch import KMeans

faiss = harness.peer("faiss")
intelex = harness.peer("sklearnex.cluster")
superkmeans = harness.peer("superkmeans")

PATIENCE_SECONDS = 60


def inertia(x, centers):
    centers = torch.as_tensor(centers).double()
    tiles = torch.as_tensor(x).split(4096)
    return sum(float(torch.cdist(t.double(), centers).amin(1).square().sum()) for t in tiles)


def by_faiss(x, count, steps=25, start=None):
    # Left to itself, faiss would train on a subsample.
    model = faiss.Kmeans(
        x.shape[1], count, niter=steps, max_points_per_centroid=len(x), min_points_per_centroid=1
    )
    model.train(x, init_centroids=start)
    return model.centroids


def default_fits(x, count, seed=0):
    fits = {
        "ours": lambda: KMeans(count, seed=seed).fit(x).centers,
        "scikit-learn": lambda: (
            sklearn.cluster.KMeans(count, random_state=seed).fit(x).cluster_centers_
        ),
    }
    if intelex:
        fits["intelex"] = lambda: intelex.KMeans(count, random_state=seed).fit(x).cluster_centers_
    if faiss:
        fits["faiss"] = lambda: by_faiss(x, count)
    if superkmeans and x.shape[1] >= 128:
        fits["SuperKMeans"] = lambda: superkmeans.SuperKMeans(count, x.shape[1]).train(x)
    return fits


def mixture(rows, features, count):
    """Overlapping clusters of uneven size whose spread falls off across the features."""
    generator = np.random.default_rng(0)
    means = generator.standard_normal((count, features), dtype=np.float32)
    x = generator.standard_normal((rows, features), dtype=np.float32)
    x += means[generator.choice(count, rows, p=generator.dirichlet(np.full(count, 3.0)))]
    x *= np.arange(1, features + 1, dtype=np.float32) ** -0.5
    return x


def large_fit(name, results):
    x = mixture(1_000_000, 128, 2000)
    results.put("started")
    times, centers = race({name: default_fits(x, 1024)[name]}, rounds=1)
    results.put("finished")
    results.put((times[name], inertia(x, centers[name])))


def large(options):
    """Each contender has a process of its own, so that it can be stopped."""
    header("1,000,000 × 128, k = 1,024", "time", "inertia")
    context = multiprocessing.get_context("spawn")
    for name in harness.selected(options, list(default_fits(np.empty((1, 128)), 1))):
        results = context.Queue()
        process = context.Process(target=large_fit, args=(name, results))
        process.start()
        results.get(timeout=300)
        try:
            results.get(timeout=PATIENCE_SECONDS)
            seconds, total = results.get(timeout=300)
            row(name, duration(seconds), f"{total:.5g}")
        except queue.Empty:
            row(name, f"stopped after {PATIENCE_SECONDS} s", "")
        process.kill()


def default(options):
    print("Time (our lead), and inertia relative to ours.\n")
    header("data, k", "ours", "scikit-learn", "intelex", "faiss", "SuperKMeans")
    cases = [("small", 8), ("protein", 512), ("mnist", 256)]
    for name, count in harness.selected(options, cases):
        x = mixture(1000, 2, 8) if name == "small" else harness.features(options, name)
        # So small a fit takes 5 to 20 steps by luck, so its time is the mean over ten seeds.
        seeds, calls = (10, 5) if name == "small" else (1, 1)
        races = [race(default_fits(x, count, seed), calls=calls) for seed in range(seeds)]
        centers = races[0][1]
        times = {n: np.mean([own[n] for own, _ in races]) for n in centers}
        own = inertia(x, centers["ours"])
        cells = [
            f"{duration(times[n])} ({times[n] / times['ours']:.2f}×), "
            f"{inertia(x, centers[n]) / own - 1:+.1%}"
            for n in list(times)[1:]
        ]
        row(f"{name} {len(x):,} × {x.shape[1]}, {count}", duration(times["ours"]), *cells)


def compare_wide_rows(options):
    """Shapes are drawn anew on each run, so that none can have been tuned to."""
    header("N × D, k", "ours", "faiss", "lead", "its inertia")
    rng = np.random.default_rng()
    for _ in range(3):
        row_count, feature_count, count = map(
            int, rng.integers((150_000, 96, 500), (350_000, 224, 1100))
        )
        fits = default_fits(x := mixture(row_count, feature_count, 2 * count), count)
        times, centers = race({name: fits[name] for name in ("ours", "faiss")}, rounds=1)
        excess = inertia(x, centers["faiss"]) / inertia(x, centers["ours"]) - 1
        row(
            f"{row_count:,} × {feature_count}, {count}",
            *map(duration, times.values()),
            f"{lead(times):.1f}×",
            f"{excess:+.2%}",
        )


def same_start_row(name, x, start):
    count = len(start)

    def ours(steps):
        return KMeans(count, init=start, max_iter=steps, seed=0).fit(x).centers

    lloyd = sklearn.cluster.KMeans(count, init=start, n_init=1, max_iter=50, tol=0)
    goal = inertia(x, lloyd.fit(x).cluster_centers_)
    steps = next((n for n in range(1, 50) if inertia(x, ours(n)) <= goal), 300)
    fits = {"ours": lambda: ours(steps), "scikit-learn": lambda: lloyd.fit(x).cluster_centers_}
    if faiss:
        fits["faiss"] = lambda: by_faiss(x, count, lloyd.n_iter_, start)
    times, centers = race(fits | {"whole": lambda: ours(300)})
    whole = f"{duration(times.pop('whole'))}, {inertia(x, centers['whole']) / goal - 1:+.1%}"
    row(f"{name}, {count}", *map(duration, times.values()), f"{lead(times):.1f}×", steps, whole)
    return lead(times)


def same_start(options):
    """Ours stops at the first `max_iter` that reaches the inertia of 50 Lloyd steps."""
    header("data, k", "ours", "scikit-learn", "faiss", "lead", "max_iter", "our whole fit, inertia")
    cases = [("birch1", 100), ("protein", 512), ("letter", 1024), ("mnist", 256)]
    for kind in ("random rows", "k-means++"):
        leads = []
        for name, count in harness.selected(options, cases):
            x = harness.features(options, name)
            start = x[np.random.default_rng(0).permutation(len(x))[:count]]
            if kind == "k-means++":
                start = sklearn.cluster.kmeans_plusplus(x, count, random_state=0)[0]
            leads.append(same_start_row(name, x, start))
        row(f"geometric mean, from {kind}", "", "", "", f"{harness.geometric_mean(leads):.1f}×")


def finds_all(centers, truth):
    distances = torch.cdist(torch.as_tensor(centers).double(), torch.as_tensor(truth).double())
    return all(len(distances.argmin(axis).unique()) == len(truth) for axis in (0, 1))


def true_clusters(options):
    header("seeds of 10 that give each true cluster one centre", "ours", "scikit-learn")
    for name in harness.selected(options, ["s1", "s3", "a3", "unbalance", "birch1"]):
        data = harness.dataset(options, name)
        x, truth = data["X"].astype(np.float32), data["centres"]
        ours = (KMeans(len(truth), seed=s).fit(x).centers for s in range(10))
        theirs = (
            sklearn.cluster.KMeans(len(truth), random_state=s).fit(x).cluster_centers_
            for s in range(10)
        )
        row(name, *(sum(finds_all(c, truth) for c in fits) for fits in (ours, theirs)))


def batched(options):
    header("256 problems of 1,000 × 16, k = 16", "ours", "scikit-learn loop", "lead", "its inertia")
    for name, x in (
        ("noise", torch.randn(256_000, 16).numpy()),
        ("mixture", mixture(256_000, 16, 16)),
    ):
        x = x.reshape(256, 1000, 16)
        times, totals = race(
            {
                "ours": lambda x=x: float(KMeans(16, batched=True, seed=0).fit(x).inertia.sum()),
                "loop": lambda x=x: sum(
                    sklearn.cluster.KMeans(16, random_state=0).fit(p).inertia_ for p in x
                ),
            }
        )
        row(
            name,
            *map(duration, times.values()),
            f"{lead(times):.1f}×",
            f"{totals['loop'] / totals['ours'] - 1:+.2%}",
        )


def memory(options):
    header("N × D, k", "data", "peak memory beyond it")
    for rows in (1_000_000, 10_000_000):
        x = torch.randn(rows, 32)
        peak = harness.peak_megabytes(lambda x=x: KMeans(256, max_iter=5, seed=0).fit(x))
        row(f"{rows:,} × 32, 256", f"{x.nbytes / 1e6:.0f} MB", f"{peak:.0f} MB")


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.run(
        __doc__,
        memory=memory,
        default=default,
        large=large,
        wide=compare_wide_rows,
        same_start=same_start,
        true_clusters=true_clusters,
        batched=batched,
    )
