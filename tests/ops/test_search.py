import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rbf_torch
from rbf_torch import functional, tile_budget
from rbf_torch.ops import matmul
from rbf_torch.ops.neighbors import cluster_sums
from rbf_torch.ops.neighbors.candidate_search import NearbySearch
from rbf_torch.ops.neighbors.metrics import nearest, nearest_without_sync
from rbf_torch.ops.neighbors.pairwise import all_distances
from rbf_torch.ops.neighbors.row_candidates import RowCandidates
from rbf_torch.ops.neighbors.search import Search
from tests import reference
from tests.reference import assert_close


@given(
    st.integers(1, 3), st.integers(1, 1100), st.integers(1, 70), st.integers(2, 40),
    st.sampled_from([0.0, 1e2, 1e4]), st.sampled_from([2**10, 2**22]),
)  # fmt: skip
def test_the_best_two_are_exact(dtype, device, problems, rows, features, count, gap, budget):
    x, centers = (
        torch.stack([reference.far_groups(n, features, gap) for _ in range(problems)]).to(
            device, dtype
        )
        for n in (rows, count)
    )
    expected = reference.squared_distances(x, centers).argsort(dim=2, stable=True)
    with tile_budget(budget):
        assert torch.equal(nearest(x, centers, 2), expected[..., :2].movedim(2, 0))


def test_ties_go_to_the_lower_index(dtype, device):
    x, centers = (torch.randint(4, (1, n, 3)).to(device, dtype) for n in (3000, 50))
    expected = reference.squared_distances(x, centers).argmin(2)
    assert torch.equal(nearest(x, centers)[0], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("masked", [False, True])
def test_metrics_and_missing_cells(metric, masked, device):
    x, centers = torch.randn(700, 5, device=device) + 1, torch.randn(9, 5, device=device)
    seen = torch.rand_like(x) > 0.3 * masked
    seen[:, :2] = True
    rows, units = (x * seen)[:, None].double(), (centers * seen[:, None]).double()
    expected = {
        "euclidean": (rows - units).square().sum(2),
        "manhattan": (rows - units).abs().sum(2),
        "cosine": -torch.cosine_similarity(rows, units, dim=2),
    }[metric].argmin(1)
    x, centers = x.masked_fill(~seen, math.nan)[None], centers[None]
    assert torch.equal(nearest(x, centers, 1, metric, masked)[0, 0], expected)
    traced = torch.func.vmap(lambda rows: nearest_without_sync(rows, centers, metric, masked))
    assert torch.equal(traced(x[None])[0, 0], expected)


def test_nan_has_no_nearest_center_and_overflow_has_one():
    x = torch.tensor([[[0.1], [math.nan], [3e25], [-3e25]]])
    centers = torch.tensor([[[0.0], [2e25]]])
    assert nearest(x, centers).flatten().tolist() == [0, -1, 1, 0]


def test_functional_nearest(device):
    x, centers = (
        torch.randn(4, 50, 3, device=device) + 1000,
        torch.randn(7, 3, device=device) + 1000,
    )
    expected = reference.squared_distances(x, centers).min(2)
    found = functional.nearest(x, centers)
    assert torch.equal(found.indices, expected.indices)
    assert_close(found.distances, expected.values.sqrt(), 1e-6)


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_nearby_search_is_nearly_exact_and_never_worse_than_the_last_label(is_kept, dtype):
    x = (torch.randn(20_000, 3) + 50).to(dtype)
    centers = x[:300].float()
    search = Search(x[None], centers.mean(0)[None, None], reused=is_kept)
    nearby, labels = NearbySearch(search), search.quick(centers[None])[0]
    for step in range(12):
        centers = centers + 0.02 * torch.randn_like(centers)
        table = torch.cdist(x.double(), centers.double()).square()
        before = table.gather(1, labels.T)[:, 0]
        labels, distances = nearby.quick(centers[None], labels)
        own = table.gather(1, labels.T)[:, 0]
        assert (nearby._filter is None) == (step == 9)
        assert (distances[0] - own).abs().max() < 1e-4 and (own <= before + 1e-4).all()
        assert own.sum() < 1.005 * table.amin(1).sum()


def test_a_nearby_search_stands_aside_where_neighbors_mean_nothing():
    x = torch.randn(1, 20_000, 100)
    centers, search = x[:, :256], Search(x, x.mean(1, keepdim=True))
    labels = search.quick(centers)[0]
    moved = centers + 0.3 * torch.randn_like(centers)
    assert torch.equal(NearbySearch(search).quick(moved, labels)[0], search.quick(moved)[0])


def test_all_distances_within_two_tight_groups_far_apart(dtype):
    x = torch.randn(3000, 5, dtype=dtype) + 1e5 * (torch.arange(3000)[:, None] % 2)
    x[::7] *= 1.5
    exact = (x[:, None].double() - x[:40]).norm(dim=2)
    tolerance = 1e-6 if dtype == torch.float32 else 1e-10
    assert torch.allclose(all_distances(x, x[:40], "euclidean").double(), exact, tolerance, 0)


def test_the_onednn_route(monkeypatch):
    monkeypatch.setattr(matmul, "_mkl_is_held_back", lambda: True)
    x, centers = torch.randn(2048, 64), torch.randn(100, 64)
    assert matmul.prefers_onednn(x, 100, 2048) and not matmul.prefers_onednn(x[1:], 100, 2047)
    assert_close(matmul.product(x, centers), x.double() @ centers.double().T, 1e-6)
    expected = reference.squared_distances(x, centers).argmin(1)
    assert torch.equal(functional.nearest(x, centers).indices, expected)
    assert_close(functional.rbf(x, centers, 8.0), reference.activations(x, centers, 8.0), 1e-5)


@pytest.mark.parametrize("features", [2, 40])
def test_sums_follow_the_rows_that_moved(features, device):
    x, weight = torch.randn(2, 500, features, device=device), torch.rand(2, 500, device=device)
    old, origin = torch.randint(7, (2, 500), device=device), x[:, :1]
    new = torch.where(weight > 0.9, 6 - old, old)
    members = torch.nn.functional.one_hot(new, 7).double() * weight[..., None]
    found = cluster_sums.move_rows(
        cluster_sums.cluster_sums(x, old, weight, origin, 7), x, old, new, weight, origin
    )
    assert_close(found, members.mT @ (x.double() - origin), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reused", [True, False])
def test_row_candidates_give_the_nearest_of_each_rows_earlier_centers(dtype, reused):
    generator = torch.Generator().manual_seed(0)
    x, centers, moves = (
        torch.randn(1, n, 40, generator=generator).to(dtype) for n in (2500, 30, 30)
    )
    x, centers = x + 100, centers + 100
    with rbf_torch.tile_budget(2**16):
        candidates = RowCandidates(Search(x, x.mean(1, keepdim=True), reused), centers)
        labels, distances = candidates.quick(centers + moves / 4)
    before, after = (torch.cdist(x.double(), c.double())[0] for c in (centers, centers + moves / 4))
    expected = after.gather(1, before.topk(4, largest=False).indices).amin(1)
    torch.testing.assert_close(after.gather(1, labels.T)[:, 0], expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(distances[0].double(), expected.square(), rtol=1e-4, atol=0)


def test_fit_does_not_stop_on_stale_candidates():
    x = torch.randn(20_000, 64, generator=torch.Generator().manual_seed(0))
    model = rbf_torch.KMeans(256, seed=0).fit(x)
    further = rbf_torch.KMeans(256, init=model.centers, algorithm="lloyd", max_iter=1).fit(x)
    assert further.inertia > model.inertia * (1 - 3 * model.tol)
