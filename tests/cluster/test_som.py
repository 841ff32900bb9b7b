import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rbf_torch import SOM, tile_budget
from rbf_torch.cluster.grid import NEIGHBORHOODS, Grid
from tests import reference
from tests.reference import assert_close, blobs, loader

GRIDS = [
    (shape, topology, periodic)
    for shape in [(2, 5), (5, 2), (1, 5), (4, 3), (6, 7), (1, 1)]
    for topology in ("rectangular", "hexagonal")
    for periodic in (False, True)
    if not (periodic and topology == "hexagonal" and shape == (5, 2))
]


def plane_distances(shape, topology, periodic):
    """Between all units: the least over the copies that tile the plane, if periodic."""
    (rows, cols), hexagonal = shape, topology == "hexagonal"
    pitch = math.sqrt(3) / 2 if hexagonal else 1
    points = np.array(
        [(c + hexagonal * (r % 2) / 2, r * pitch) for r in range(rows) for c in range(cols)]
    )
    copies = itertools.product((-1, 0, 1), repeat=2) if periodic else [(0, 0)]
    offsets = [(a * cols, b * rows * pitch) for a, b in copies]
    return torch.tensor(
        np.min([np.linalg.norm(points[:, None] - points - o, axis=2) for o in offsets], 0)
    )


@pytest.mark.parametrize("layout", GRIDS, ids=str)
def test_grid_geometry(layout):
    grid, expected = Grid(*layout), plane_distances(*layout)
    units, lookup = torch.arange(grid.size), grid.distances_from(torch.device("cpu"))
    assert_close(grid.squared_distances(units[:, None], units), expected**2, 1e-12)
    assert_close(torch.stack([lookup(u).flatten() for u in range(grid.size)]), expected**2, 1e-12)
    assert grid.edges().tolist() == ((expected - 1).abs() < 1e-9).triu().nonzero().tolist()
    values = torch.randn(grid.size, 3, dtype=torch.float64)
    for name, pull in NEIGHBORHOODS.items():
        assert_close(grid.smooth(values, name, 1.3), pull(expected**2, 1.3) @ values, 1e-12)


def twin(start, **options):
    minisom = pytest.importorskip("minisom")
    peer = minisom.MiniSom(*start.shape, **options)
    peer.get_weights()[:] = start.numpy()
    return peer


def test_a_batch_step_agrees_with_minisom(device):
    x, start = torch.randn(300, 4, dtype=torch.float64), torch.randn(5, 7, 4, dtype=torch.float64)
    peer = twin(start, sigma=1.5, learning_rate=1.0)
    peer.train_batch_offline(x.numpy(), 1)
    for method in (SOM.fit, SOM.partial_fit):
        som = method(SOM((5, 7), init=start, sigma=1.5, epochs=1, device=device), x)
        assert_close(som.centers, peer.get_weights().reshape(35, 4), 1e-12)
    assert som.quantization_error(x) == pytest.approx(peer.quantization_error(x.numpy()))
    assert som.topographic_error(x) == pytest.approx(peer.topographic_error(x.numpy()))
    assert som.hits(x).tolist() == peer.activation_response(x.numpy()).tolist()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_online_steps_agree_with_minisom(metric, device):
    x, start = torch.randn(100, 3, dtype=torch.float64), torch.randn(6, 4, 3, dtype=torch.float64)
    # MiniSom's default schedule is start / (1 + 2t / steps).
    fall = 1 + 2 * 199 / 200
    peer = twin(start, sigma=2.0, learning_rate=0.5, activation_distance=metric)
    peer.train(x.numpy(), 200)
    schedule = {
        "sigma": (2.0, 2.0 / fall),
        "lr": (0.5, 0.5 / fall),
        "decay": "inverse",
        "epochs": 2,
    }
    som = SOM(
        (6, 4),
        algorithm="online",
        batch_size=1,
        shuffle=False,
        init=start,
        metric=metric,
        device=device,
        **schedule,
    )
    assert_close(som.fit(x).centers, peer.get_weights().reshape(24, 3), 1e-10)


@given(st.integers(0, 99), st.sampled_from(GRIDS))
def test_batch_training_ignores_shifts_order_tiles_streaming_and_repeats(seed, layout):
    torch.manual_seed(seed)
    x, repeats = torch.randn(120, 3, dtype=torch.float64), torch.randint(4, (120,))
    shape, topology, periodic = layout

    def centers(data, offset=0.0, **options):
        start = x[: math.prod(shape)] + offset
        som = SOM(
            shape, topology=topology, periodic=periodic, init=start, epochs=3, sigma=(0.9, 0.6)
        )
        return som.fit(data, **options).centers - offset

    expected, order = centers(x.repeat_interleave(repeats, 0)), torch.randperm(120)
    with tile_budget(2048):
        assert_close(centers(x[order] + 1e5, 1e5, sample_weight=repeats[order]), expected, 1e-8)
    assert_close(centers(loader(x, x, repeats, shuffle=True)), expected, 1e-10)


@pytest.mark.parametrize("seed", range(10))
def test_defaults_unfold_over_a_square(seed, device):
    x = torch.rand(4000, 2, generator=torch.Generator().manual_seed(seed)).to(device)
    som = SOM((20, 20), seed=seed).fit(x)
    assert som.topographic_error(x) < 0.02 and som.quantization_error(x) < 0.021


@pytest.mark.parametrize(
    "options",
    [
        {"topology": "hexagonal"},
        {"neighborhood": "bubble"},
        {"neighborhood": "triangle"},
        {"init": "random"},
        {"init": "sample"},
        {"metric": "manhattan"},
        {"decay": "linear"},
        {"algorithm": "online", "init": "random"},
        {"algorithm": "online", "neighborhood": "mexican_hat"},
    ],
    ids=str,
)
def test_every_option_gives_an_ordered_map(options):
    x = torch.rand(1500, 2)
    som = SOM((8, 10), seed=0, **options).fit(x)
    assert som.topographic_error(x) < 0.06 and som.quantization_error(x) < 0.075


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_partial_fit_unfolds_a_map(algorithm):
    x, som = torch.rand(8000, 2), SOM((8, 8), algorithm=algorithm, seed=0)
    for batch in x.split(200):
        som.partial_fit(batch)
    assert som.topographic_error(x) < 0.05 and som.quantization_error(x) < 0.06


@pytest.mark.parametrize("algorithm", ["batch", "online"])
def test_a_periodic_chain_closes_around_a_circle(algorithm):
    angles = 2 * math.pi * torch.rand(1000)
    x = torch.stack([angles.cos(), angles.sin()], 1)
    units = SOM(30, periodic=True, algorithm=algorithm, seed=0).fit(x).centers
    points = torch.view_as_complex(units)
    turns = (points.roll(1) / points).angle()
    assert abs(turns.sum()) == pytest.approx(2 * math.pi) and abs(turns.sign().sum()) == 30
    assert points.abs().min() > 0.95


def test_u_matrix_shows_the_gaps_between_clusters():
    x, means = blobs(7, 60, 3)
    som = SOM((12, 14), topology="hexagonal").fit(x)
    touching = (plane_distances((12, 14), "hexagonal", False) - 1).abs() < 1e-9
    lengths = reference.squared_distances(som.centers, som.centers).sqrt()
    assert_close(som.u_matrix().flatten(), (lengths * touching).sum(1) / touching.sum(1), 1e-6)
    is_between = reference.squared_distances(som.centers, means).amin(1) > 9
    assert (
        som.u_matrix().flatten()[is_between].min() > som.u_matrix().flatten()[~is_between].median()
    )


def test_diagonal_units_touch():
    som = SOM((2, 3), init=torch.zeros(6, 1), epochs=1).fit([0.0])
    som.centers = torch.tensor([[0.0], [50], [10], [11], [1], [60]])
    assert som.topographic_error([0.4]) == 0 and som.topographic_error([10.4]) == 1


def test_far_empty_units_keep_their_vectors():
    start = torch.arange(200.0)[:, None]
    som = SOM(200, init=start, sigma=0.5, epochs=2).fit([0.0, 1.0])
    assert torch.equal(som.centers[50:], start[50:])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init": "sample"},
        {"algorithm": "online"},
        {"algorithm": "online", "batch_size": 1, "epochs": 2},
    ],
    ids=str,
)
def test_missing_values_are_left_out_and_imputed(options, device):
    t = torch.rand(600, 1, device=device)
    full = torch.cat([t, 1 - t, 100 + t, t**2, 2 * t], 1)
    x = full.masked_fill(torch.rand_like(full) < 0.2, math.nan)
    x[0] = math.nan
    som = SOM(25, allow_nan=True, seed=0, **options).fit(x)
    filled = som.impute(x)
    assert som.labels[0] == -1 and som.hits(x).sum() == (som.labels >= 0).sum()
    assert torch.equal(filled[~x.isnan()], x[~x.isnan()])
    assert (filled - full)[x.isnan()].abs().mean() < 0.05 and som.quantization_error(x) < 0.06


def test_label_and_target_maps(device):
    x, means = blobs(3, 100, 4, device=device)
    y = reference.squared_distances(x, means).argmin(1)
    som = SOM((6, 7)).fit(x)
    labels = som.label_map(x, y)
    assert torch.equal(labels < 0, som.hits(x) == 0) and (labels < 0).any()
    row, col = som.coordinates(x).T
    assert torch.equal(labels[row, col], y)
    assert torch.equal(
        som.label_map(loader(x, y), fill=True).flatten()[som.predict(means)].cpu(), torch.arange(3)
    )
    unit = som.labels[0]
    assert_close(som.target_map(x, x).flatten(0, 1)[unit], x[som.labels == unit].mean(0), 1e-6)
    assert torch.equal(som.target_map(x, y).isnan(), labels < 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighborhood": "mexican_hat"}, "cancel to zero"),
        ({"topology": "hexagonal", "periodic": True}, "even number of rows"),
        ({"sigma": (2, 0)}, "sigma: expected a finite number above 0"),
        ({"init": torch.zeros(8, 2)}, r"init: expected shape \(9, features\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        SOM((3, 3), **options)


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize("shape", [2, 3, 5, (2, 2), np.array([3, 3])])
def test_a_default_bubble_spreads_a_small_map(shape, periodic):
    som = SOM(shape, neighborhood="bubble", periodic=periodic).fit(torch.rand(500, 2))
    assert len(som.labels.unique()) > som.n_clusters / 2


def test_a_label_map_of_many_rows_and_classes():
    x = torch.rand(200_000, 1)
    som = SOM(4).fit(x)
    assert som.label_map(x, som.labels * 20_000).tolist() == [[0, 20_000, 40_000, 60_000]]


def test_label_map_breaks_ties_by_distance_then_by_class_index():
    som = SOM(2)
    som.centers = torch.tensor([[0.0], [10.0]])
    assert som.label_map([-2.0, 1.0, 9.0, 11.0], [0, 1, 3, 2]).tolist() == [[1, 2]]


@pytest.mark.parametrize("name", ["quantization_errors", "topographic_errors"])
def test_row_errors_accept_arrays_and_leading_dimensions(name):
    x = torch.randn(60, 3, dtype=torch.float64)
    compute_errors = getattr(SOM((3, 4)).fit(x), name)
    expected = compute_errors(x)
    assert torch.equal(compute_errors(x.tolist()), expected)
    assert torch.equal(compute_errors(x.view(6, 10, 3).numpy()), expected.view(6, 10))
    with pytest.raises(ValueError, match=r"x: expected shape \(\*, 3\)"):
        compute_errors(x[:, :2])


def test_a_small_batch_does_not_collapse_a_mexican_hat_map():
    x = torch.rand(300, 2)
    som = SOM((5, 5), algorithm="online", neighborhood="mexican_hat", epochs=3, seed=0).fit(x)
    expected = som.centers.clone()
    assert (som.partial_fit(x[:1]).centers - expected).abs().max() < 0.02
