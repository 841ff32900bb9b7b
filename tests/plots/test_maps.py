import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt

from rbf_torch import SOM, KMeans, NotFittedError, plots
from tests.plots.drawn import AWKWARD, color_at, legend, pairwise, places, shows_as_written, written


@pytest.fixture
def x():
    return torch.rand(200, 3, dtype=torch.float64)


def fitted(x, shape=(4, 5), **options):
    return SOM(shape, epochs=4, seed=0, **options).fit(x)


def winners(som, x):
    return pairwise(x.cpu().numpy(), som.centers.cpu().numpy()).argmin(1)


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("shape", [(4, 5), (5, 2), 7])
def test_u_matrix_holds_the_mean_distance_to_the_cells_that_it_touches(x, shape, topology):
    som = fitted(x, shape, topology=topology)
    (cells,) = plots.u_matrix(som).collections
    touching = np.isclose(pairwise(places(cells), places(cells)), 1)
    distances = pairwise(som.centers.numpy(), som.centers.numpy())
    assert np.allclose(cells.get_array(), (distances * touching).sum(1) / touching.sum(1))


@pytest.mark.parametrize(("topology", "corners"), [("rectangular", 4), ("hexagonal", 6)])
def test_cells_are_regular_and_fill_their_own_places(x, topology, corners):
    ax = plots.u_matrix(fitted(x, topology=topology))
    (cells,) = ax.collections
    outline = cells.get_paths()[0].vertices[:-1]
    assert len(outline) == corners
    colors = cells.to_rgba(cells.get_array())[:, :3]
    for corner in outline:
        assert np.allclose(color_at(ax, places(cells) + 0.8 * corner), colors, atol=0.02)
    on_screen = cells.get_transform().transform(outline)
    assert np.allclose(np.hypot(*on_screen.T), np.hypot(*on_screen[0]))
    assert ax.yaxis_inverted()


def test_hits_are_coloured_and_written(x, device):
    som = fitted(x.to(device), topology="hexagonal")
    ax = plots.hits(som, x[:30].numpy())
    counts, (cells,) = np.bincount(winners(som, x[:30]), minlength=20), ax.collections
    assert cells.get_array().tolist() == counts.tolist()
    assert written(ax) == {tuple(p.round(6)): str(n) for p, n in zip(places(cells), counts) if n}


def test_a_large_map_is_one_shape_without_text(x):
    ax = plots.hits(SOM((100, 120), topology="hexagonal", epochs=1).fit(x), x)
    (cells,) = ax.collections
    assert (len(cells.get_paths()), len(places(cells)), len(ax.texts)) == (1, 12_000, 0)
    assert cells.get_rasterized()


@pytest.mark.parametrize(
    ("kinds", "shown"),
    [
        (["b", "a"], ["b", "a"]),
        ([-1.0, 2.5], ["-1", "2.5"]),
        ([True, False], ["True", "False"]),
        ([None, 7], ["None", "7"]),
        ([float("nan"), "x"], ["nan", "x"]),
        ([(0, 1), (1, 0)], ["(0, 1)", "(1, 0)"]),
    ],
)
def test_labels_of_any_type_go_to_their_units(x, kinds, shown):
    som = fitted(x)
    units = winners(som, x[:25])
    ax = plots.labels(som, x[:25], [kinds[unit % 2] for unit in units])
    assert written(ax) == {(unit % 5, unit // 5): shown[unit % 2] for unit in units}
    assert set(np.flatnonzero(~ax.collections[0].get_array().mask)) == set(units)


def test_the_commonest_label_wins():
    som = SOM(1).fit([0.0, 1.0, 2.0])
    assert written(plots.labels(som, [0.0, 1.0, 2.0], np.array(["a", "b", "b"]))) == {(0, 0): "b"}


def test_labels_that_do_not_fit_go_into_a_legend_as_written(x):
    som = fitted(x, (20, 20))
    ax = plots.labels(som, x, [AWKWARD[unit % 3] for unit in winners(som, x)])
    assert shows_as_written(ax, ax.get_legend().get_texts(), AWKWARD)
    first = winners(som, x)[0]
    key = ax.get_legend().legend_handles[legend(ax).index(AWKWARD[first % 3])]
    assert np.allclose(color_at(ax, [(first % 20, first // 20)]), key.get_color(), atol=0.02)


def test_many_labels_are_each_written_once(x):
    som = fitted(x, (20, 20))
    names = [f"class {unit % 30}" for unit in winners(som, x)]
    assert sorted(written(plots.labels(som, x, names)).values()) == sorted(set(names))


def test_component_planes_show_each_feature_under_its_name(x):
    som = fitted(x)
    planes = plots.component_planes(som, AWKWARD)
    values = np.stack([plane.collections[0].get_array() for plane in planes], 1)
    assert np.array_equal(values, som.centers)
    assert shows_as_written(planes[0], [plane.title for plane in planes], AWKWARD)


def test_component_planes_take_chosen_features_and_axes(x):
    given = plt.subplots(2, 1)[1]
    planes = plots.component_planes(fitted(x), features=[2, 0], ax=given)
    assert list(planes) == list(given)
    assert [plane.get_title() for plane in planes] == ["feature 2", "feature 0"]


def test_of_too_many_features_those_that_vary_most_are_drawn(x, monkeypatch):
    monkeypatch.setattr("rbf_torch.plots.maps.MAX_PLANES", 2)
    planes = plots.component_planes(fitted(x * torch.tensor([1, 0.01, 1])))
    assert [plane.get_title() for plane in planes] == ["feature 0", "feature 2"]
    assert "2 of 3" in planes[0].figure.get_suptitle()


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda som, x: plots.u_matrix(SOM(4)), NotFittedError, "not fitted"),
        (lambda som, x: plots.u_matrix(KMeans(2).fit(x)), ValueError, "expected a SOM"),
        (lambda som, x: plots.hits(som, x[:, :2]), ValueError, "3"),
        (lambda som, x: plots.labels(som, x, ["a"]), ValueError, "y: expected 200 rows"),
        (lambda som, x: plots.component_planes(som, ["a"]), ValueError, "3 names"),
        (lambda som, x: plots.component_planes(som, features=[3]), ValueError, "below 3"),
        (lambda som, x: plots.u_matrix(som, ax="left"), ValueError, "ax: expected"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_figure(x, draw, error, message):
    with pytest.raises(error, match=message):
        draw(fitted(x), x)
    assert plt.get_fignums() == []
