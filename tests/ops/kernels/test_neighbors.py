"""The kernels for the nearest centre, the sums and K-means, against float64 and the torch path."""

import numpy as np
import pytest
import torch

import rbf_torch
from rbf_torch.cluster.lloyd import Stop, run_lloyd
from rbf_torch.cluster.partition import Partition
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.cluster.seeding import greedy_seeds
from rbf_torch.ops.dispatch import backend, is_interpreted
from rbf_torch.ops.kernels.neighbors.search import ClusterSums, KernelSearch
from rbf_torch.ops.neighbors.metrics import nearest_other
from rbf_torch.randomness import make_generator
from tests import reference
from tests.reference import assert_close

# The interpreter computes with NumPy, which warns of the NaN that some tests pass through.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HALVES = [torch.float16, torch.bfloat16]


def rank_centers(x, centers, count=1):
    order = reference.squared_distances(x, centers).argsort(dim=2, stable=True)
    return order[..., :count].movedim(2, 0)


def search_centers(x, centers, count=1):
    return KernelSearch(x, centers.mean(1, keepdim=True)).exact(centers, count)


@pytest.mark.parametrize(
    ("b", "n", "d", "k"),
    [(1, 1, 1, 1), (3, 131, 5, 67), (1, 260, 9, 2), (1, 70, 100, 130), (2, 9, 131, 5)],
)
@pytest.mark.parametrize("count", [1, 2])
def test_search(device, b, n, d, k, count):
    x, centers = (torch.randn(b, size, d, device=device) + 1e4 for size in (n, k))
    count = min(count, k)
    assert torch.equal(search_centers(x, centers, count), rank_centers(x, centers, count))


@pytest.mark.parametrize("d", [3, 20, 200])
@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6])
def test_near_ties_across_blocks_and_lanes(device, d, gap):
    # All terms are positive, so that the tensor cores' rounding towards zero adds up.
    x, centers = (torch.rand(1, size, d, device=device) for size in (60, 50))
    centers = centers.repeat(1, 3, 1) * (1 + gap * torch.randn(1, 150, d, device=device))
    labels = KernelSearch(x, torch.zeros_like(x[:, :1])).exact(centers)
    assert torch.equal(labels, rank_centers(x, centers))


def test_near_ties_between_blocks_of_one_class(device):
    x, centers = (torch.randn(1, size, 20, device=device) for size in (20, 2200))
    centers[:, 2048:2068] = x + 1e-4 * torch.randn_like(x)
    centers[:, :20] = x + 1e-4 * torch.randn_like(x)
    assert torch.equal(search_centers(x, centers), rank_centers(x, centers))


def test_a_remote_center_leaves_other_rows_unambiguous(device):
    x, centers = (torch.randn(1, size, 20, device=device) for size in (200, 30))
    centers[0, 7] = 1e6
    search = KernelSearch(x, x.mean(1, keepdim=True))
    search._candidates.zero_()
    assert torch.equal(search.exact(centers), rank_centers(x, centers))
    assert search._candidates[::2].count_nonzero() < 20


@pytest.mark.parametrize("rows", [torch.float32, torch.float64, torch.uint8, *HALVES], ids=str)
def test_ties_go_to_the_lower_index(device, rows):
    x, centers = (torch.randint(3, (2, size, 5), device=device) for size in (20, 80))
    assert torch.equal(search_centers(x.to(rows), centers.float(), 2), rank_centers(x, centers, 2))


@pytest.mark.parametrize("unit", [1e-25, 1e17, 1e25])
def test_search_in_units_whose_squares_leave_float32(device, unit):
    x, centers = (torch.randn(1, size, 5, device=device) * unit for size in (20, 9))
    assert torch.equal(search_centers(x, centers), rank_centers(x, centers))


def test_search_among_far_groups_nan_and_overflow(device):
    x, centers = (reference.far_groups(size).to(device)[None] for size in (30, 20))
    x[0, 0, 0], x[0, 1, 0], x[0, 2], centers[0, 3] = torch.nan, torch.inf, 9e29, 1e30
    labels = KernelSearch(x, x[:, 3:].mean(1, keepdim=True)).exact(centers)
    assert labels[0, 0, :2].tolist() == [-1, -1]
    assert torch.equal(labels[..., 2:], rank_centers(x, centers)[..., 2:])


def test_nearest_other_point(device):
    points = torch.randn(2, 70, 5, device=device)
    assert torch.equal(nearest_other(points), rank_centers(points, points, 2)[1])


@pytest.mark.parametrize("rows", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_sums_follow_the_rows_that_move(device, is_weighted, rows):
    x = (torch.randn(1, 270, 5, device=device) + 2).to(rows).expand(2, -1, -1)
    weight = (torch.rand(2, 270, device=device) - 0.2).clamp(min=0) if is_weighted else None
    origin = x.float().mean(1, keepdim=True)
    search = KernelSearch(x, origin)
    totals = ClusterSums(search, weight, origin, 7)
    for step in range(3):
        centers = torch.randn(2, 7, 5, device=device) + 2
        centers[:, step] = 50
        labels, distances = search.quick(centers)
        totals.update(labels)
        sums, mass = totals.compute_totals()
        assert_close(distances, reference.squared_distances(x, centers).amin(2), 1e-6)
        members = torch.nn.functional.one_hot(labels, 7).mT.double()
        members = members if weight is None else members * weight[:, None]
        assert_close(sums, members @ (x.double() - origin), 1e-13)
        assert_close(mass, members.sum(2, keepdim=True), 1e-13)
        assert not sums[:, step].any() and not mass[:, step].any()


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_an_emptied_cluster_keeps_no_rounding(device, monkeypatch, name):
    monkeypatch.setattr("rbf_torch.cluster.partition.FEW_CELLS", 0)
    x, weight = torch.randn(1, 140, 5, device=device), torch.rand(1, 140, device=device).double()
    partition, centers = Partition(Rows.of(Points(x, weight), x.dtype)), x[:, :7].clone()
    with backend(name):
        for shift in (0, 0.3, 0.3, 100):
            centers[:, 0] += shift
            totals = partition.assign(centers)
    assert totals.sums[:, 1:].all() and not totals.sums[:, 0].any()


def test_sums_count_past_float32(device):
    x, weight = torch.ones(1, 140, 5, device=device), torch.ones(1, 140, device=device)
    weight[0, 0] = 2**24
    totals = ClusterSums(KernelSearch(x, 0 * x[:, :1]), weight, 0 * x[:, :1], 1)
    totals.update(torch.zeros_like(weight, dtype=torch.long))
    sums, mass = totals.compute_totals()
    assert mass.item() == sums[0, 0, 0].item() == 2**24 + 139


def fit_on_both_backends(make_model, x, **options):
    actual = make_model().fit(x, **options)
    with backend("torch"):
        return actual, make_model().fit(x, **options)


@pytest.mark.parametrize(
    ("d", "options"),
    [(5, {}), (70, {}), (5, {"metric": "cosine"}), (5, {"algorithm": "auto", "max_iter": 2})],
    ids=str,
)
def test_steps_equal_the_torch_path_after_reseeding(device, monkeypatch, d, options):
    monkeypatch.setattr("rbf_torch.ops.kernels.neighbors.iteration.MIN_RESEED_BLOCKS", 1)
    x = torch.randn(150, d, device=device) + (0 if "metric" in options else 1e3)
    start, weight = x[[0, 1, 2, 3, 4, 0, 0, 0, 1]], torch.rand(150, device=device)
    options = {"algorithm": "lloyd", "max_iter": 5, "tol": 0} | options
    actual, expected = fit_on_both_backends(
        lambda: rbf_torch.KMeans(9, init=start, **options), x, sample_weight=weight
    )
    assert_close(actual.centers - x.mean(0), expected.centers - x.mean(0), 1e-4)
    assert torch.equal(actual.labels, expected.labels) and actual.n_iter == expected.n_iter


@pytest.mark.parametrize("momentum", [0.0, 0.7])
def test_each_problem_stops_by_itself(device, momentum):
    x = torch.randn(3, 120, 5, device=device)
    stop, results = Stop(np.array([0.3, 1e-2, 1e-9]), 1e-4), []
    for name in ("triton", "torch"):
        with backend(name):
            partition = Partition(Rows.of(Points(x, None), x.dtype))
            results.append(
                run_lloyd(partition, x[:, :4].clone(), 30, stop, momentum, keeps_labels=True)
            )
    (actual, step_count), (expected, expected_count) = results
    assert_close(actual.centers, expected.centers, 1e-5)
    assert_close(actual.mass, expected.mass, 0)
    assert 4 < step_count == expected_count < 30
    if momentum:
        assert_close(actual.inertia, expected.inertia, 1e-5)


def test_too_few_distinct_rows_stop_the_iteration(device):
    x = torch.tensor([0.0, 0, 0, 1, 1, 1], device=device)
    with pytest.warns(RuntimeWarning, match="2 distinct rows"):
        model = rbf_torch.KMeans(3, algorithm="lloyd", seed=0).fit(x)
    assert model.inertia == 0 and model.n_iter <= 2


@pytest.mark.parametrize("has_centers", [False, True])
def test_seeds_equal_the_torch_path(device, has_centers):
    x, weight = torch.randn(2, 130, 11, device=device), torch.rand(2, 130, device=device) - 0.2
    seeds = []
    for name in ("triton", "torch"):
        with backend(name):
            given = x[:, :2] if has_centers else None
            seeds.append(
                greedy_seeds(x, weight.clamp(min=0), 36, make_generator(0), given, rough=True)
            )
    assert torch.equal(*seeds)


CLUSTERERS = {
    "kmeans": lambda: rbf_torch.KMeans(4, n_init=2, seed=0),
    "cosine": lambda: rbf_torch.KMeans(3, metric="cosine", seed=0),
    "online": lambda: rbf_torch.OnlineKMeans(4, epochs=1, batch_size=50, seed=0),
    "som": lambda: rbf_torch.SOM((3, 2), epochs=3, seed=0),
    "cosine-som": lambda: rbf_torch.SOM((3, 2), epochs=2, metric="cosine", seed=0),
}


@pytest.mark.parametrize("name", CLUSTERERS)
def test_clusterers_agree_with_the_torch_path(device, launches, name):
    x = reference.blobs(4, 25, 5, spread=4.0, device=device)[0]
    weight = torch.rand(len(x), device=device)
    actual, expected = fit_on_both_backends(CLUSTERERS[name], x, sample_weight=weight)
    assert any(launch.name == "update_sums" for launch in launches) == (name != "cosine-som")
    assert actual.inertia == pytest.approx(expected.inertia, rel=1e-5)
    assert torch.equal(actual.labels, actual.predict(x)) and torch.equal(actual.labels, actual(x))


@pytest.mark.parametrize("name", ["som", "kmeans"])
def test_deterministic_mode_uses_no_atomics(device, launches, request, name):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    x = reference.blobs(4, 25, 5, spread=4.0, device=device)[0]
    first, second = (CLUSTERERS[name]().fit(x).centers for _ in range(2))
    assert torch.equal(first, second)
    assert launches and all(launch.name != "update_sums" for launch in launches)


def test_offsets_past_int32(device):
    if is_interpreted() or torch.cuda.mem_get_info(device)[0] < 2**35:
        pytest.skip("needs a GPU with 32 GB free")
    x = torch.randn(2**25 + 70, 64, device=device, dtype=torch.bfloat16)
    x[-70:] += 50
    options = {"algorithm": "lloyd", "max_iter": 1, "tol": 0, "dtype": torch.float32}
    model = rbf_torch.KMeans(2, init=x[[0, -1]], **options).fit(x)
    assert model.labels.sum() == model.labels[-70:].sum() == 70
    assert_close(model.centers[1], x[-70:].double().mean(0), 1e-6)


def test_a_codebook_update_skips_invalid_rows(device):
    x = torch.randn(40, 3, device=device)
    start = torch.cat([x[:3], x[:2] + 99])
    expected, actual = (
        rbf_torch.OnlineKMeans.from_centers(start, decay=0.9, min_cluster_weight=1)
        for _ in range(2)
    )
    with rbf_torch.backend("torch"):
        expected.partial_fit(x)
    actual.partial_fit(torch.cat([x.new_tensor([[torch.nan] * 3, [torch.inf, 0, 0]]), x]))
    assert_close(actual.centers, expected.centers, 1e-6)
    assert actual.labels.tolist() == [-1, -1, *expected.labels.tolist()]
    assert actual.inertia == pytest.approx(expected.inertia)
