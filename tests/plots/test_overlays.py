"""Unit values, rows and segment borders on a map, and the bars of importances."""

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.collections import LineCollection

from rbf_torch import SOM, plots

X = np.random.default_rng(0).random((200, 2))


@pytest.fixture(params=["rectangular", "hexagonal"])
def som(request):
    yield SOM((4, 6), topology=request.param, periodic=True, seed=0).fit(X)
    plt.close("all")


def test_unit_values_keep_their_order_and_color_map(som):
    values = np.arange(24.0).reshape(4, 6)
    cells = plots.plot_unit_values(som, values, cmap="magma").collections[0]
    assert cells.get_array().tolist() == list(range(24)) and cells.cmap.name == "magma"
    with pytest.raises(ValueError, match=r"values.*\(4, 6\)"):
        plots.plot_unit_values(som, values.T)


def test_borders_enclose_a_segment(som):
    ax = plots.hits(som, X, segments=np.arange(24) == 8)
    lines = np.array(
        next(c for c in ax.collections if isinstance(c, LineCollection)).get_segments()
    )
    radius, side_count = (3**-0.5, 6) if som.grid.is_hexagonal else (0.5**0.5, 4)
    assert len(lines) == side_count
    np.testing.assert_allclose(
        np.linalg.norm(lines - som.grid.positions()[8].numpy(), axis=2), radius
    )


@pytest.mark.parametrize("y", [None, X[:, 0], np.where(X[:, 0] > 0.5, "$a$", "b")])
def test_rows_lie_apart_on_their_winners(som, y):
    points = plots.plot_mapping(som, X, y, segments=True).collections[-1].get_offsets().data
    assert len(np.unique(points, axis=0)) == len(X)
    assert np.linalg.norm(points - som.grid.positions()[som.predict(X)].numpy(), axis=1).max() < 0.5


def test_importances_are_bars_with_literal_names():
    ax = plots.feature_importances([0.2, 0.8], ["$a$", "b"])
    bars = zip((label.get_text() for label in ax.get_yticklabels()), ax.patches)
    assert {name: bar.get_width() for name, bar in bars} == pytest.approx({"$a$": 0.2, "b": 0.8})
    plt.close("all")
