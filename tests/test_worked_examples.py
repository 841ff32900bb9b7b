"""Examples A to D of the lectures, to their printed digits."""

import math

import pytest
import torch

from rbf_torch import KMeans, OnlineKMeans, RBFNetwork

ROWS = [
    [0.5, 0.7], [0.4, 0.5], [0.6, 0.6], [0.6, 0.4], [0.8, 0.6],
    [0.2, 0.8], [0.1, 0.7], [0.9, 0.3], [0.8, 0.1], [0.3, 0.1],
]  # fmt: skip
SIGNS = [-1.0] * 5 + [1.0] * 5
START = [ROWS[i] for i in (0, 3, 5, 7)]
ONLINE_CENTERS = [[0.5883, 0.5573], [0.3533, 0.1533], [0.1490, 0.7490], [0.8490, 0.1980]]


def solved(centers, x, y, dtype):
    network = RBFNetwork.from_centers(torch.tensor(centers, dtype=dtype), sigma=1.0, bias=False)
    x = torch.tensor(x, dtype=dtype)
    network.solve(x, torch.tensor(y, dtype=dtype), ridge=0)
    return network.linear.weight[0].detach(), network(x)[:, 0].detach()


def test_a_curve_fit():
    x = [[i / 10] for i in range(1, 11)]
    case = [[0.2], [0.4], [0.6], [0.8]], x, [math.sin(2 * math.pi * v) for (v,) in x]
    weights, fitted = solved(*case, torch.float64)
    assert weights.round(decimals=1).tolist() == [-3083.3, 8903.8, -8892.6, 3071.6]
    assert (solved(*case, torch.float32)[1] - fitted).abs().max() < 5e-3


@pytest.mark.parametrize(
    ("centers", "expected"),
    [
        (START, [-70.5912, -37.4476, 63.3062, 52.7027]),
        (ONLINE_CENTERS, [-69.6812, -16.5973, 43.1749, 49.7755]),
    ],
    ids="BD",
)
def test_classifiers(centers, expected, dtype):
    weights, scores = solved(centers, ROWS, SIGNS, dtype)
    assert scores.sign().tolist() == SIGNS
    assert dtype == torch.float32 or weights.round(decimals=4).tolist() == expected


def test_c_online(dtype):
    x = torch.tensor(ROWS, dtype=dtype)
    model = OnlineKMeans(4, init=x[[0, 3, 5, 7]], lr=0.05, epochs=50, batch_size=1, shuffle=False)
    assert model.fit(x).centers.double().round(decimals=4).tolist() == ONLINE_CENTERS


@pytest.mark.parametrize("algorithm", ["lloyd", "auto"])
def test_c_batch(algorithm, dtype):
    x = torch.tensor(ROWS, dtype=dtype)
    model = KMeans(4, init=x[[0, 3, 5, 7]], algorithm=algorithm, seed=0).fit(x)
    expected = [[0.58, 0.56], [0.30, 0.10], [0.15, 0.75], [0.85, 0.20]]
    assert model.centers.double().round(decimals=4).tolist() == expected
    assert model.inertia == pytest.approx(0.175)
