"""Two gloo processes with uneven or empty shards give what one process gives."""

import math
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rbf_torch import SOM, KMeans, OnlineKMeans, RBFLayer, RBFNetwork
from tests.reference import assert_close, blobs, loader

CUTS = {"uneven": 700, "empty": 0}


def data():
    torch.manual_seed(0)
    x, _ = blobs(6, 500, 3, spread=4.0, dtype=torch.float64)
    return x, x[:, 0].sin() + 1e6, torch.rand(len(x), dtype=torch.float64)


def exact_jobs(rows, group):
    """Results that do not depend on how the rows are divided."""
    x, y, weight = data()
    start, results = torch.cat([x[:5], x[:1] + 999]), {}
    for name, source, extra in (
        ("tensor", x[rows], {"sample_weight": weight[rows]}),
        ("loader", loader(x[rows], y[rows], weight[rows], batch_size=500), {}),
    ):
        for model in (KMeans(6, init=start, algorithm="lloyd"), SOM((2, 3), init=start, epochs=3)):
            model.fit(source, group=group, **extra)
            results[name, type(model).__name__] = torch.cat(
                [model.centers.flatten(), x.new_tensor([model.inertia / 1e4])]
            )
        for method, ridge in (("lstsq", "auto"), ("gram", "auto"), ("auto", 0.0), ("cg", 0.1)):
            network = RBFNetwork.from_centers(x[:20], sigma=2.0)
            network.solve(
                source, y[rows] if extra else None, method=method, ridge=ridge, group=group, **extra
            )
            results[name, method] = network(x).detach() - 1e6
    codebook = OnlineKMeans.from_centers(start, decay=0.9)
    for shift in (0, 1):
        codebook.partial_fit(x[rows] + shift, sample_weight=weight[rows], group=group)
    results["codebook"] = torch.cat([codebook.centers.flatten(), codebook.statistics[0].log1p()])
    return results


def random_jobs(rows, group):
    """Results that must at least be the same on every rank, and good."""
    x = data()[0]
    torch.manual_seed(dist.get_rank())
    models = (
        KMeans(6, n_init=2),
        OnlineKMeans(6, epochs=3),
        SOM(6, algorithm="online", epochs=2),
        SOM(6),
    )
    results = [model.fit(x[rows], group=group).centers for model in models]
    codebook = OnlineKMeans(40, decay=0.5, min_cluster_weight=60)
    results += [codebook.partial_fit(x[rows], group=group).centers for _ in range(3)]
    results.append(RBFLayer(3, 4, groups=3).init_from_data(x[rows], group=group).centers.detach())
    layer = RBFNetwork(3, 6).init_from_data(x[rows], "random", group=group).rbf
    return [*results, layer.centers.detach(), layer.sigma.detach()]


def failures(group):
    x, y, _ = data()
    x[5, 1] = math.nan if dist.get_rank() == 1 else 0
    messages = []
    for source, targets in ((x, y), (loader(x, y, batch_size=999), None)):
        for call in (
            lambda source=source: KMeans(3).fit(source, group=group),
            lambda source=source: OnlineKMeans.from_centers(x[:3], decay=0.5).partial_fit(
                source, group=group
            ),
            lambda source=source, targets=targets: RBFNetwork(3, 4).solve(
                source, targets, group=group
            ),
        ):
            with pytest.raises((ValueError, RuntimeError)) as caught:
                call()
            messages.append(str(caught.value))
    return messages


def gradient(rows, wrap):
    x = data()[0]
    network = RBFNetwork.from_centers(x[:20], sigma=2.0)
    model = wrap(network)
    for _ in range(2):
        model(x[rows]).square().mean().backward()
    return network.rbf.centers.grad


def worker(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    group, results = dist.group.WORLD, {}
    for name, cut in CUTS.items():
        rows = slice(cut, None) if rank else slice(cut)
        results[name] = exact_jobs(rows, group), random_jobs(rows, group)
    results["failures"] = failures(group)
    results["gradient"] = gradient(slice(rank, None, 2), DistributedDataParallel)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("cut", CUTS)
def test_two_ranks_match_one(ranks, cut):
    for key, expected in exact_jobs(slice(None), None).items():
        assert torch.equal(ranks[0][cut][0][key], ranks[1][cut][0][key])
        assert_close(ranks[0][cut][0][key], expected, 2e-2 if "cg" in key else 1e-7)


@pytest.mark.parametrize("cut", CUTS)
def test_random_choices_are_shared(ranks, cut):
    assert all(map(torch.equal, ranks[0][cut][1], ranks[1][cut][1]))
    assert torch.cdist(data()[0], ranks[0][cut][1][0]).amin(1).square().mean() < 3.1


def test_an_error_on_one_rank_ends_both(ranks):
    assert all("row 5, column 1" in message for rank in ranks for message in rank["failures"])
    assert all("Rank 1 failed" in message for message in ranks[0]["failures"])


def test_ddp_gradients(ranks):
    assert_close(ranks[0]["gradient"], gradient(slice(None), lambda network: network), 1e-10)
