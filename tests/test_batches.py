import numpy as np
import pytest
import torch

from rbf_torch import SOM, KMeans, RBFInterpolator, RBFLayer, RBFNetwork, functional
from rbf_torch.batches import Source, concatenate_batches
from tests.reference import assert_close, loader

X = torch.arange(24.0).view(12, 2)


@pytest.mark.parametrize(
    "data",
    [
        X.split(5),
        X.split(3),
        [*X.split(6)],
        (X,),
        (X, X[:, 0]),
        [X, X[:, 0]],
        [*X.numpy()],
        [(X, X)],
    ],
)
def test_every_container_gives_every_row_once(data):
    assert torch.equal(concatenate_batches(list(Source(data))).x, X)


def test_a_loaders_batch_keeps_its_targets():
    assert torch.equal(Source(next(iter(loader(X, -X))), targets=True).full_batch.y, -X)


def test_what_could_be_misread_is_refused():
    class Once:
        batches = iter([X])

        def __iter__(self):
            return self.batches

    for data, message in (
        (X.split(6), "a tuple of like tensors"),
        (Once(), "used up by one pass"),
        (loader(X, batch_size=None), "flat ones"),
        (1e-25 * X, "Scale the data up"),
    ):
        with pytest.raises(ValueError, match=message):
            KMeans(2).fit(data)


def test_booleans_are_zeros_and_ones():
    x, network = torch.rand(50, 6) > 0.5, RBFNetwork(6, 4)
    assert network.solve(x, x[:, 0]) == network.solve(x.float(), x[:, 0].float())
    assert torch.equal(network(x), network(x.float()))
    assert SOM(3).fit(x).quantization_error(x.numpy()) > 0


def test_large_integers_keep_their_digits():
    values = np.array([1, 2, 5, 9]) + 1_700_000_000
    assert (
        RBFInterpolator([0, 1, 2, 3], values)(torch.arange(4)[:, None]).round()[:, 0].tolist()
        == values.tolist()
    )


def test_tiny_widths_are_kept_or_refused():
    layer = RBFLayer.from_centers(torch.zeros(1, 1), sigma=1e-11)
    assert_close(layer(torch.tensor([1e-11])), [np.exp(-0.5)], 1e-5)
    with pytest.raises(ValueError, match="use float64"):
        layer.sigma = 1e-20


def test_online_training_ignores_the_units_of_weights():
    x, som = (
        torch.rand(300, 2, dtype=torch.float64),
        SOM((3, 3), algorithm="online", epochs=1, seed=0),
    )
    assert_close(
        som.fit(x, sample_weight=torch.full((300,), 1e-3)).centers, som.fit(x).centers, 1e-6
    )


def test_an_offset_that_float32_centers_cannot_hold_is_refused():
    x = 1_700_000_000 + np.r_[np.arange(20), 200 + np.arange(20)]
    with pytest.raises(ValueError, match="Subtract the offset"):
        KMeans(2).fit(x)
    assert KMeans(2, dtype=torch.float64).fit(x).inertia == pytest.approx(1330)
    assert functional.nearest([x[5] + 1], x).indices.item() == 6
