import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from rbf_torch import SOM, KMeans, plots
from tests.plots.drawn import dots, labelled, pairwise, places


def links(ax, label):
    """The drawn links as pairs of units."""
    ends = np.concatenate(labelled(ax, label).get_segments())
    units = pairwise(ends, places(labelled(ax, "units"))).argmin(1)
    return {tuple(sorted(pair)) for pair in units.reshape(-1, 2).tolist()}


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (4, {}, {(0, 1), (1, 2), (2, 3)}),
        (4, {"periodic": True}, {(0, 1), (1, 2), (2, 3), (0, 3)}),
        ((2, 2), {}, {(0, 1), (2, 3), (0, 2), (1, 3)}),
        ((2, 2), {"topology": "hexagonal"}, {(0, 1), (2, 3), (0, 2), (1, 3), (1, 2)}),
    ],
)
def test_lattice_joins_neighbours_over_the_rows(shape, options, expected, device):
    x = torch.rand(100, 2, device=device)
    som = SOM(shape, sigma=0.5, seed=0, **options).fit(x)
    ax = plots.lattice(som, x)
    assert links(ax, "links") == expected
    assert np.array_equal(places(labelled(ax, "units")), som.centers.cpu())
    assert np.array_equal(places(dots(ax)), x.cpu())


def test_the_seams_of_a_torus_are_set_apart():
    ax = plots.lattice(SOM((3, 3), periodic=True, sigma=0.5, seed=0).fit(torch.rand(100, 4)))
    assert links(ax, "seams") == {(0, 2), (3, 5), (6, 8), (0, 6), (1, 7), (2, 8)}
    assert len(links(ax, "links")) == 12


def test_a_lattice_of_one_feature_is_drawn_against_the_unit():
    som = SOM(5).fit(torch.rand(50))
    assert np.allclose(places(labelled(plots.lattice(som), "units")), np.c_[som.centers, range(5)])


def test_missing_cells_are_filled_from_the_winner():
    x = torch.rand(50, 2)
    x[0, 1] = torch.nan
    som = SOM((3, 3), allow_nan=True, seed=0).fit(x)
    expected = [x[0, 0], som.centers[som.predict(x)[0], 1]]
    assert np.allclose(places(dots(plots.lattice(som, x)))[0], expected)


@pytest.mark.parametrize(
    ("model", "draw", "label"),
    [(KMeans(4, seed=0), plots.clusters, "centres"), (SOM(4, seed=0), plots.lattice, "units")],
)
def test_many_features_are_seen_along_the_principal_axes(model, draw, label):
    x = 1e4 + torch.randn(150, 6, dtype=torch.float64) * torch.tensor([1, 5, 1, 1, 3, 1])
    ax = draw(model.fit(x), x)
    expected = PCA(2).fit(x.numpy()).transform(np.vstack([x, model.centers]))
    drawn = np.vstack([places(dots(ax)), places(labelled(ax, label))])
    assert np.allclose(drawn * np.sign(drawn[0] * expected[0]), expected, atol=1e-6)


def test_rows_share_a_colour_exactly_when_they_share_a_cluster():
    x = torch.rand(300, 2, dtype=torch.float64)
    model = KMeans(25, seed=0).fit(x)
    colors = dots(plots.clusters(model, x)).get_facecolors()
    nearest = pairwise(x.numpy(), model.centers.numpy()).argmin(1)
    assert np.array_equal(pairwise(colors, colors) == 0, nearest[:, None] == nearest)


def test_cosine_rows_are_drawn_on_the_circle_with_their_centres():
    x = 50 * torch.randn(60, 2)
    ax = plots.clusters(KMeans(3, metric="cosine", seed=0).fit(x), x)
    assert np.allclose(np.hypot(*places(dots(ax)).T), 1)


def test_a_big_scatter_is_a_stated_sample_that_leaves_the_generator_alone():
    x = torch.rand(20_000, 2)
    model, state = KMeans(3, seed=0).fit(x), torch.get_rng_state()
    ax = plots.clusters(model, x)
    assert len(places(dots(ax))) == 5000
    assert "5,000 of 20,000 rows" in [text.get_text() for text in ax.texts]
    assert torch.equal(state, torch.get_rng_state())


def test_one_row_of_many_features_is_drawn():
    x = torch.rand(20, 4)
    assert places(dots(plots.clusters(KMeans(2).fit(x), x[:1]))).shape == (1, 2)


def test_batched_problems_are_refused():
    x = torch.rand(2, 20, 2)
    with pytest.raises(ValueError, match="batched=True"):
        plots.clusters(KMeans(2, batched=True).fit(x), x)
