"""A map's segments follow the density of its rows."""

import numpy as np
import pytest
import torch
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

from rbf_torch import SOM, NotFittedError

CASES = {
    "moons": datasets.make_moons(1000, noise=0.05, random_state=1),
    "rings": datasets.make_circles(1000, noise=0.03, factor=0.4, random_state=1),
    "blobs": datasets.make_blobs(600, 6, centers=4, random_state=1),
    "uneven gaps": datasets.make_blobs(
        800, centers=[[0, 0], [10, 0], [0, 10], [50, 0]], random_state=1
    ),
    "repeated points": (np.repeat(np.eye(4), 100, 0), np.arange(400) // 100),
    "one blob": datasets.make_blobs(600, 3, centers=1, random_state=1),
}


@pytest.mark.parametrize("topology", ["rectangular", "hexagonal"])
@pytest.mark.parametrize("name", CASES)
def test_segments_recover_the_classes(name, topology):
    x, y = CASES[name]
    som = SOM((12, 12), topology=topology, seed=0).fit(x)
    segments = som.cluster_units()
    assert segments.shape == (12, 12) and torch.equal(segments, som.cluster_units(len(set(y))))
    labels = segments.flatten()[som.predict(x)]
    assert adjusted_rand_score(y, labels) > 0.95 and (labels.bincount().diff() <= 0).all()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_any_number_of_segments_survives_loading(metric):
    som, loaded = (
        SOM((5, 5), metric=metric, seed=0).fit(CASES["blobs"][0]),
        SOM((5, 5), metric=metric),
    )
    loaded.load_state_dict(som.state_dict())
    for count in (1, 3, 7):
        assert loaded.cluster_units(count).unique().tolist() == list(range(count))
        assert torch.equal(loaded.cluster_units(count), som.cluster_units(count))


def test_degenerate_maps_and_invalid_counts():
    som = SOM((3, 3))
    with pytest.raises(NotFittedError):
        som.cluster_units()
    assert not som.fit(torch.ones(5, 2)).cluster_units().any()
    for count in (0, 2, "many", 1.5):
        with pytest.raises(ValueError, match="n_clusters"):
            som.cluster_units(count)


def test_target_map_skips_missing_targets_in_each_output():
    x, y = (
        torch.tensor([[0.0], [0], [9], [9]]),
        torch.tensor([[1, np.nan], [np.nan, np.nan], [3, 5], [5, 7]]),
    )
    som = SOM(2, init=x[1:3], sigma=0.01).fit(x)
    np.testing.assert_equal(som.target_map(x, y)[0].numpy(), [[1, np.nan], [4, 6]])
    assert som.target_map(x, y, fill=True)[0].tolist() == [[1, 6], [4, 6]]
