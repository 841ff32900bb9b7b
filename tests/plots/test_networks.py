import numpy as np
import pytest
import torch
from matplotlib import pyplot as plt
from matplotlib.contour import ContourSet

from rbf_torch import KMeans, RBFNetwork, plots
from tests.plots.drawn import (
    AWKWARD,
    color_at,
    dots,
    labelled,
    legend,
    pairwise,
    places,
    shows_as_written,
)

CORNERS = np.array([[0.0, 0.0], [4.0, 0.0], [1.0, 3.0]])


def network(centers, weights, bias=0.0):
    model = RBFNetwork.from_centers(centers, len(weights), sigma=1.0, dtype=torch.float32)
    model.linear.weight.data[:] = torch.tensor(weights)
    model.linear.bias.data[:] = bias
    return model


class InRawUnits:
    """All that the pictures ask of an RBFModel."""

    def __init__(self, inner, classes=None):
        self.network, self.classes = inner, classes
        self.centers = 10 * inner.rbf.centers + 100
        count = inner.linear.out_features
        self.output_scale, self.output_shift = torch.full((count,), 3.0), torch.full((count,), 7.0)

    def transform(self, x):
        return (x - 100) / 10

    def __call__(self, x):
        return self.network(self.transform(x)) * self.output_scale + self.output_shift


def gaussians(x, centers):
    return np.exp(-((x - np.array(centers)[:, None]) ** 2) / 2)


def heights(ax, label="weighted bumps"):
    return np.stack(labelled(ax, label).get_segments())[..., 1]


def pixels(ax):
    """The middle of each pixel of the regions, and the class that it shows."""
    codes, (left, right, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    share = (np.arange(len(codes)) + 0.5) / len(codes)
    xs, ys = np.meshgrid(left + share * (right - left), bottom + share * (top - bottom))
    return np.c_[xs.ravel(), ys.ravel()], np.asarray(codes).ravel()


def shows_the_nearest_corner(ax):
    points, codes = pixels(ax)
    distances = pairwise(points, CORNERS)
    return np.allclose(distances[range(len(codes)), codes], distances.min(1))


def row_classes(ax):
    """The legend's name for the colour of each row."""
    keys = np.array([handle.get_color() for handle in ax.get_legend().legend_handles])
    return [legend(ax)[i] for i in pairwise(dots(ax).get_facecolors()[:, :3], keys).argmin(1)]


def test_curve_is_the_sum_of_its_bumps(device):
    model = network([[2], [5], [8]], [[1, -0.5, 2]], bias=0.25).to(device)
    x, y = torch.tensor([0.0, 4, 10], device=device), torch.tensor([1.0, 0, 1], requires_grad=True)
    ax = plots.curve(model, x, y)
    grid, fit = labelled(ax, "fit").get_data()
    bumps = np.array([[1], [-0.5], [2]]) * gaussians(grid, [2, 5, 8])
    assert np.allclose(heights(ax), bumps + 0.25, atol=1e-5)
    assert np.allclose(fit, bumps.sum(0) + 0.25, atol=1e-5)
    assert places(dots(ax)).tolist() == [[0, 1], [4, 0], [10, 1]]


def test_curve_of_a_model_is_in_raw_units():
    model = InRawUnits(network([[2], [5]], [[0, 0], [1, -1]], bias=0.5))
    ax = plots.curve(model, [100, 170], [[0, 8], [0, 9]], output=1)
    grid, fit = labelled(ax, "fit").get_data()
    bumps = np.array([[3], [-3]]) * gaussians((grid - 100) / 10, [2, 5])
    assert np.allclose(heights(ax), bumps + 8.5, atol=1e-5)
    assert np.allclose(fit, bumps.sum(0) + 8.5, atol=1e-5)
    assert places(dots(ax)).tolist() == [[100, 8], [170, 9]]


def test_bumps_that_cancel_are_scaled_down_and_say_so():
    ax = plots.curve(network([[0], [0.001]], [[1000, -1000]]), [-3, 3])
    bump = gaussians(labelled(ax, "fit").get_xdata(), [0])[0]
    assert np.allclose(heights(ax, "weighted bumps ÷ 1,000")[0], bump, atol=1e-5)
    assert max(ax.get_ylim()) < 2


def test_the_largest_output_decides():
    ax = plots.decision_regions(network(CORNERS, np.eye(3)), CORNERS, [0, 1, 2], AWKWARD)
    assert shows_the_nearest_corner(ax)
    assert np.array_equal(places(labelled(ax, "centres")), CORNERS)
    assert shows_as_written(ax, ax.get_legend().get_texts(), AWKWARD)
    assert row_classes(ax) == AWKWARD
    tints = 1 - color_at(ax, CORNERS + 0.2)
    assert np.allclose(tints, 0.22 * (1 - dots(ax).get_facecolors()[:, :3]), atol=0.02)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        ([1, -1, 1], ["1", "-1", "1"]),
        (torch.tensor([1.0, 0, 1]), ["1", "0", "1"]),
        (np.array([True, False, True]), ["True", "False", "True"]),
        (["yes", "no", "yes"], ["yes", "no", "yes"]),
        (None, ["1", "-1", "1"]),
    ],
)
def test_the_sign_of_one_output_decides(y, names):
    ax = plots.decision_regions(network(CORNERS[:2], [[1, -1]]), CORNERS, y)
    points, codes = pixels(ax)
    assert np.array_equal(codes, points[:, 0] < 2)
    assert row_classes(ax) == names
    assert legend(ax) == [names[1], names[0]]
    (border,) = [c for c in ax.collections if isinstance(c, ContourSet)]
    assert np.allclose(border.get_paths()[0].vertices[:, 0], 2, atol=1e-3)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (["c", "a", "a"], ["c", "a", "a"]),
        ([0, 2, 2], ["c", "b", "b"]),
        (np.eye(3), ["c", "a", "b"]),
        (["c", "a", "new"], ["c", "a", "new"]),
    ],
)
def test_a_models_own_classes_name_the_rows(y, names):
    model = InRawUnits(network(CORNERS, np.eye(3)), classes=["c", "a", "b"])
    ax = plots.decision_regions(model, 10 * CORNERS + 100, y)
    assert row_classes(ax) == names
    assert legend(ax)[:3] == model.classes
    assert np.array_equal(places(labelled(ax, "centres")), 10 * CORNERS + 100)


@pytest.mark.parametrize("y", [None, ["a", "b", "a"]])
def test_kmeans_shows_its_cells(y):
    ax = plots.decision_regions(KMeans(3, init=CORNERS).fit(CORNERS), CORNERS, y)
    assert shows_the_nearest_corner(ax)
    border = np.concatenate(ax.collections[0].get_segments())
    nearest, second = np.sort(pairwise(border, CORNERS))[:, :2].T
    assert (second - nearest).max() < 0.03
    assert y is None or row_classes(ax) == y


def test_sampling_keeps_a_rare_class():
    y = np.arange(50_000) == 31_415
    ax = plots.decision_regions(network(CORNERS[:2], [[1, -1]]), torch.rand(50_000, 2), y)
    assert len(places(dots(ax))) < 5010
    assert row_classes(ax).count("True") == 1


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda model: plots.curve(model, [0, 1]), "in_features=1"),
        (lambda model: plots.curve("model", [0, 1]), "an RBFNetwork or RBFModel"),
        (lambda model: plots.curve(RBFNetwork(1, 2), [0, 1], [0]), "y: expected 2 rows"),
        (lambda model: plots.curve(RBFNetwork(1, 2), [0, np.nan]), "row 1"),
        (lambda model: plots.curve(network([[0]], [[np.nan]]), [0, 1]), "finite outputs"),
        (lambda model: plots.curve(RBFNetwork(1, 2), []), "at least one row"),
        (lambda model: plots.curve(RBFNetwork(1, 2), [0], output=1), "index below 1"),
        (lambda model: plots.curve(InRawUnits(RBFNetwork(1, 2), [0, 1]), [0]), "a classifier"),
        (lambda model: plots.decision_regions(model, CORNERS, [0, 1]), "y: expected 3 rows"),
        (lambda model: plots.decision_regions(model, CORNERS, [0, 1, 2], ["a"]), "3 names"),
        (lambda model: plots.decision_regions(model, CORNERS, ["a", "b", "a"]), "3 classes"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw(network(CORNERS, np.eye(3)))
    assert plt.get_fignums() == []
