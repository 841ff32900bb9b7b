import math

import numpy as np
import pytest
import sklearn.cluster
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rbf_torch import SOM, KMeans, NotFittedError, OnlineKMeans, tile_budget
from tests import reference
from tests.reference import assert_close, blobs, loader

both_algorithms = pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
every_clusterer = pytest.mark.parametrize(
    "make",
    [KMeans, OnlineKMeans, SOM, lambda n, **o: SOM(n, algorithm="online", epochs=3, **o)],
    ids=["KMeans", "OnlineKMeans", "SOM", "online SOM"],
)


def assert_exact(model, x, weight=1):
    distances = reference.squared_distances(x, model.centers)
    assert torch.equal(model.labels, distances.argmin(-1))
    assert_close(model.inertia, (weight * distances.amin(-1)).sum(-1), 1e-6)


def finds_all(model, means):
    distances = reference.squared_distances(model.centers, means)
    return all(len(distances.argmin(axis).unique()) == len(means) for axis in (0, 1))


@pytest.mark.parametrize("features", [2, 40])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"max_iter": 3}], ids=str)
def test_lloyd_agrees_with_scikit_learn(features, weighted, options, device):
    x = torch.randn(2500, features, dtype=torch.float64)
    weight = torch.rand(2500, dtype=torch.float64) if weighted else None
    start = torch.cat([x[:11], x[:1] + 1000])
    ours = KMeans(12, init=start, algorithm="lloyd", device=device, **options)
    theirs = sklearn.cluster.KMeans(12, init=start.numpy(), **options)
    ours.fit(x, sample_weight=weight)
    theirs.fit(x.numpy(), sample_weight=weight)
    assert_close(ours.centers, theirs.cluster_centers_, 1e-10)
    assert ours.labels.tolist() == theirs.labels_.tolist()
    assert (ours.n_iter, ours.inertia) == (theirs.n_iter_, pytest.approx(theirs.inertia_))


@given(
    st.integers(0, 99), st.sampled_from([1, 3, 30]), st.integers(1, 12), st.sampled_from([0, 1e6])
)
def test_lloyd_ignores_shifts_order_tiles_streaming_and_repeats(seed, features, count, shift):
    torch.manual_seed(seed)
    x, repeats = torch.randn(150, features, dtype=torch.float64), torch.randint(4, (150,))
    repeats[:count] = 1

    def centers(data, offset=0.0, **options):
        model = KMeans(count, init=x[:count] + offset, algorithm="lloyd", max_iter=4)
        return model.fit(data, **options).centers - offset

    expected, order = centers(x.repeat_interleave(repeats, 0)), torch.randperm(150)
    with tile_budget(2048):
        assert_close(centers(x[order] + shift, shift, sample_weight=repeats[order]), expected, 1e-8)
    assert_close(centers(loader(x, x, repeats, shuffle=True)), expected, 1e-10)


@pytest.mark.parametrize("streamed", [False, True])
def test_auto_gives_every_true_cluster_one_center(streamed, device):
    means = 8.0 * torch.cartesian_prod(torch.arange(7), torch.arange(7))
    x = (means.repeat(400, 1) + torch.randn(19600, 2)).to(device)
    for seed in range(3):
        model = KMeans(49, init="random", seed=seed).fit(list(x.split(999)) if streamed else x)
        assert finds_all(model, means.to(device))


@both_algorithms
def test_a_tiny_far_cluster_is_not_missed(algorithm):
    x = torch.cat([torch.randn(100_000, 2), torch.randn(4, 2) + 500])
    for seed in range(3):
        assert KMeans(3, algorithm=algorithm, seed=seed).fit(x).centers.max() > 490


@pytest.mark.parametrize(
    ("rows", "features", "count"), [(600, 2, 9), (3000, 10, 40), (20000, 3, 20)]
)
def test_auto_is_as_good_as_lloyd(rows, features, count):
    x = torch.randn(rows, features).exp()
    auto, lloyd = (
        KMeans(count, init=x[:count], algorithm=a, seed=0).fit(x) for a in ("auto", "lloyd")
    )
    assert auto.inertia <= lloyd.inertia
    assert_exact(auto, x)
    assert KMeans(count, init=auto.centers, seed=1).fit(x).inertia <= auto.inertia


@both_algorithms
@pytest.mark.parametrize("gap", [1e2, 1e4])
def test_two_far_groups(algorithm, gap, device):
    x = reference.far_groups(6000, gap=gap).to(device)
    model = KMeans(20, algorithm=algorithm, seed=0).fit(x)
    assert_exact(model, x)
    assert model.inertia < 1.15 * len(x)


@both_algorithms
def test_an_empty_cluster_is_moved(algorithm):
    for data in ([0, 1, 10, 11], loader(torch.tensor([[0], [1], [10], [11]]), batch_size=3)):
        assert KMeans(3, init=[0, 10, 1000], algorithm=algorithm).fit(data).inertia == 0.5


@both_algorithms
@pytest.mark.parametrize("x", [[0, 0, 0, 1, 1, 1], [0.1] * 7 + [0.7] * 9])
def test_fewer_distinct_rows_than_clusters(algorithm, x):
    with pytest.warns(RuntimeWarning, match="only 2 distinct rows"):
        model = KMeans(3, algorithm=algorithm).fit(x)
    assert model.n_iter < 6 and model.inertia < 1e-30


@both_algorithms
def test_one_cluster_one_row_each_and_one_step(algorithm):
    x = torch.randn(30, 2)
    assert_close(KMeans(1, algorithm=algorithm).fit(x).centers[0], x.mean(0), 1e-6)
    assert KMeans(30, algorithm=algorithm).fit(x).inertia == 0
    model = KMeans(2, init=[0, 1], max_iter=1, algorithm=algorithm).fit([0, 1, 2, 10])
    assert model.labels.tolist() == model.predict([0, 1, 2, 10]).tolist() == [0, 0, 0, 1]


def test_more_rows_than_float32_can_count():
    x = torch.full((2**24 + 1000, 1), 1000.1)
    x[-1000:] = 2000.0
    model = KMeans(2, algorithm="lloyd", seed=0).fit(x)
    assert model.centers.flatten().sort().values.tolist() == [x[0].item(), 2000.0]
    assert model.labels.bincount().sort().values.tolist() == [1000, 2**24]


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_rows_without_weight_are_never_chosen(init):
    x = torch.cat([torch.randn(40, 2), torch.randn(9000, 2) + 100])
    model = KMeans(5, init=init, seed=0).fit(x, sample_weight=x[:, 0] < 50)
    assert model.centers.max() < 10
    assert_exact(model, x, x[:, 0] < 50)


def test_a_batch_is_its_problems_side_by_side(device):
    x, weight = torch.randn(7, 300, 4, dtype=torch.float64, device=device), torch.rand(7, 300)
    model = KMeans(5, init=x[:, :5], algorithm="lloyd", batched=True).fit(x, sample_weight=weight)
    for rows, own_weight, centers in zip(x, weight, model.centers):
        alone = KMeans(5, init=rows[:5], algorithm="lloyd").fit(rows, sample_weight=own_weight)
        assert_close(centers, alone.centers, 1e-10)
    assert torch.equal(model.predict(x), model.labels) and torch.equal(model(x), model.labels)


@pytest.mark.parametrize("size", [40, 900])
def test_a_batch_with_restarts_finds_every_cluster(size, device):
    problems = [blobs(10, size, 6, device=device) for _ in range(4)]
    x = torch.stack([rows for rows, _ in problems])
    model = KMeans(10, init="random", batched=True, n_init=2, seed=0).fit(x)
    assert_exact(model, x)
    assert (model.inertia < 6.6 * x.shape[1]).all()


@pytest.mark.parametrize("streamed", [False, True])
def test_restarts_keep_the_best(streamed):
    x, means = blobs(5, 50, 8)
    data = loader(x) if streamed else x
    assert finds_all(
        KMeans(5, init="random", algorithm="lloyd", n_init=40, seed=0).fit(data), means
    )


@pytest.mark.parametrize(
    "make", [KMeans, lambda n, **o: KMeans(n, algorithm="lloyd", **o), OnlineKMeans]
)
def test_cosine_sees_directions_only(make, device):
    x, means = blobs(4, 100, 8, device=device)
    model = make(4, metric="cosine", seed=0).fit(x * torch.rand(400, 1, device=device).mul(9).exp())
    cosines = torch.cosine_similarity(x[:, None], model.centers, dim=2)
    assert torch.equal(model.labels, cosines.argmax(1))
    assert model.inertia == pytest.approx(float((1 - cosines.amax(1)).sum()), rel=1e-3)
    assert_close(model.centers.norm(dim=1), torch.ones(4), 1e-6)
    assert torch.cosine_similarity(means[:, None], model.centers, dim=2).amax(1).min() > 0.999


@pytest.mark.parametrize("make", [KMeans, OnlineKMeans])
def test_partial_fit_keeps_running_means(make):
    x, means = blobs(3, 200, 5)
    model = make(3, init=torch.cat([means[:2], means[2:] + 1]))
    for batch in [x[:1], *x[1:].split(50)]:
        model.partial_fit(batch)
    assert_close(
        model.centers, torch.stack([x[model.predict(x) == j].mean(0) for j in range(3)]), 1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 16, 10_000])
@pytest.mark.parametrize("lr", [None, 0.02])
def test_online_centers_that_win_nothing_stay_put(batch_size, lr):
    x, means = blobs(3, 60, 5)
    start = torch.cat([means + 1, torch.full((1, 5), 999.0)])
    model = OnlineKMeans(4, init=start, batch_size=batch_size, lr=lr, epochs=5, seed=0).fit(x)
    assert torch.equal(model.centers[3], start[3]) and (model.centers[:3] - means).abs().max() < 0.5


@every_clusterer
@pytest.mark.parametrize(
    "kind", [torch.uint8, torch.bool, torch.half, torch.bfloat16, torch.float64]
)
def test_input_dtypes(make, kind, device):
    x = (torch.rand(300, 8) * (2 if kind == torch.bool else 255)).floor().to(device, kind)
    original, model = x.clone(), make(4, seed=0).fit(x)
    assert model.centers.dtype == (kind if kind.is_floating_point else torch.float32)
    assert_exact(model, x)
    assert torch.equal(x, original) and torch.equal(model.predict(x), model.labels)


@every_clusterer
def test_seeds(make):
    x = torch.randn(500, 3)
    before = torch.get_rng_state()
    first, again, other = (make(6, init="random", seed=s).fit(x).centers for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())
    unseeded = []
    for _ in range(2):
        torch.manual_seed(5)
        unseeded.append(make(6, init="random").fit(x).centers)
    assert torch.equal(*unseeded)


@every_clusterer
def test_a_fresh_one_loads_a_fitted_one_inside_a_parent(make):
    x = torch.randn(4, 50, 3, dtype=torch.float64)
    fitted, fresh = nn.Sequential(make(4, seed=0).fit(x)), nn.Sequential(make(4, seed=0))
    fresh.load_state_dict(fitted.state_dict())
    assert fresh[0].labels is None and torch.equal(fresh(x), fitted[0].labels)
    assert (fresh.half()[0].inertia, fresh[0].n_iter) == (fitted[0].inertia, fitted[0].n_iter)
    assert fitted[0].fit(loader(x[0])).labels is None
    with pytest.raises(RuntimeError, match="size mismatch"):
        make(5).load_state_dict(fitted[0].state_dict())


@every_clusterer
def test_a_failed_fit_loses_nothing(make):
    x = torch.randn(100, 3)
    model = make(4).fit(x)
    centers, x[70, 2] = model.centers.clone(), math.nan
    for call in (model.fit, model.partial_fit, model.predict):
        for data in (x, loader(x, batch_size=16)):
            with pytest.raises(ValueError, match="NaN at row 70, column 2"):
                call(data)
    assert torch.equal(model.centers, centers) and model(x)[70] == -1


def test_arrays_of_any_layout(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.save(tmp_path / "x.npy", x)
    expected = KMeans(3, seed=0).fit(x).centers
    for data in (
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        np.asfortranarray(x),
        x[::-1].copy()[::-1],
        x.astype(">f8"),
        x.tolist(),
    ):
        assert_close(KMeans(3, seed=0).fit(data).centers, expected, 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KMeans(3).fit([1, 2]), r"n_clusters: expected at most the number of rows \(2"),
        (lambda: KMeans(2).fit(torch.empty(0, 2)), "at least one row"),
        (lambda: KMeans(2).fit(loader(torch.empty(0, 2))), "at least one row"),
        (lambda: KMeans(2).fit([1, 2], sample_weight=[1, -1]), "no negative value"),
        (lambda: KMeans(2).fit([1, 2], sample_weight=[0, 0]), "non-zero weight"),
        (lambda: KMeans(2).fit([1, 2], sample_weight=[1]), "each of the 2 rows"),
        (lambda: KMeans(1).fit(loader(torch.ones(2, 1)), sample_weight=[1, 1]), "beside a loader"),
        (lambda: KMeans(1).fit(iter([torch.ones(2, 1)])), "more than once"),
        (lambda: KMeans(1).fit([["a"]]), "real numbers"),
        (lambda: KMeans(2, init=torch.ones(3, 2)), r"init: expected shape \(2, features\)"),
        (lambda: KMeans(1).fit(torch.ones(3, 2)).predict(torch.ones(3, 4)), r"shape \(\*, 2\)"),
        (lambda: KMeans(1, batched=True).fit(torch.ones(3, 2)), "problems, rows, features"),
        (lambda: KMeans(2).fit(1e30 * torch.randn(9, 2)), "overflow"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_unfitted():
    with pytest.raises(NotFittedError, match="Call fit first"):
        KMeans(2).predict([1.0])


@pytest.mark.parametrize("kind", [torch.half, torch.float32, torch.float64])
def test_a_parent_s_type_leaves_the_inertia_alone(kind):
    model = KMeans(3).fit(torch.randn(100, 2))
    before = model.inertia, model.n_iter
    torch.nn.Sequential(model).type(kind)
    assert (model.inertia, model.n_iter) == before and model.centers.dtype == kind


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_many_centers_end_below_lloyd_with_exact_labels(metric):
    x, weight = torch.randn(30_000, 4), torch.rand(30_000)
    auto, plain = (
        KMeans(250, algorithm=name, metric=metric, max_iter=40, seed=0).fit(x, sample_weight=weight)
        for name in ("auto", "lloyd")
    )
    assert auto.inertia < plain.inertia and torch.equal(auto.labels, auto.predict(x))


@pytest.mark.parametrize("options", [{}, {"max_iter": 1}, {"algorithm": "lloyd"}])
def test_hundreds_of_far_clusters_are_all_found(options):
    means = 100 * torch.randn(200, 10)
    x = means.repeat(10, 1) + torch.randn(2000, 10)
    centers = KMeans(200, seed=0, **options).fit(x).centers
    assert torch.cdist(means, centers).amin(1).max() < 5
