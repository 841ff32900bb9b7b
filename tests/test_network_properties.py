"""Invariances of the layer, the network and the Lightning classes."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rbf_torch import SOM, RBFLayer, RBFNetwork
from rbf_torch.lightning import (
    ClassificationScores,
    InitFromData,
    KMeansModule,
    OrderedPredictions,
    QuantizationError,
    RBFModule,
    RegressionScores,
    SOMModule,
    TopographicError,
)
from tests.lightning.helpers import loader, same_state, trainer
from tests.lightning.test_initialization import Plain
from tests.reference import BASES, SIGMA_PER, assert_close

ROW_COUNT = 60
seeds = st.integers(0, 999)
weight_scales = st.sampled_from([1e-30, 1.0, 1e30])
layer_options = st.fixed_dictionaries(
    {"basis": st.sampled_from(list(BASES)), "sigma_per": st.sampled_from(list(SIGMA_PER))}
)
few_examples = settings(max_examples=4)


def make_rows(seed):
    torch.manual_seed(seed)
    x = torch.randn(ROW_COUNT, 3, dtype=torch.float64)
    y = torch.stack([x[:, 0].sin(), x[:, 1] * x[:, 2], x[:, 2]], 1)
    return x, y + 0.1 * torch.randn_like(y), 0.5 + torch.rand(ROW_COUNT, dtype=torch.float64)


def append_zero_weight_rows(x, y, weight, scale):
    """Return the rows with weights times `scale`, followed by outliers of weight 0."""
    return torch.cat([x, x + 1e3]), torch.cat([y, y]), torch.cat([weight * scale, 0 * weight])


@given(seeds, layer_options)
def test_layer_follows_in_place_writes(seed, options):
    x = make_rows(seed)[0].float()
    layer, source = RBFLayer(3, 6, **options), RBFLayer.from_centers(100 * x[:6], **options)
    layer(x)
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(source.get_parameter(name))
    assert torch.equal(layer(100 * x), source(100 * x)) and layer.is_initialized


@given(seeds, layer_options, st.sampled_from([1e-4, 1e4]))
def test_initialized_layer_is_invariant_to_units(seed, options, unit):
    x = make_rows(seed)[0]
    scale = torch.tensor([unit, 1, 1]) if "feature" in options["sigma_per"] else unit
    expected, actual = (
        RBFLayer(3, 6, **options).double().init_from_data(rows, "random", seed=seed)(rows)
        for rows in (x, (x + 5) * scale)
    )
    assert_close(actual, expected, 1e-6)


@given(seeds, st.sampled_from(["random", "kmeans", "online_kmeans", "som"]))
def test_layer_ignores_zero_weight_rows(seed, method):
    x, y, weight = make_rows(seed)
    padded = append_zero_weight_rows(x, y, weight, 1.0)
    layer = RBFLayer(3, 6).init_from_data(padded, method, seed=seed)
    assert layer.centers.abs().max() < 10 and layer.sigma.max() < 10
    layer.centers.data[0] = x[0] + 1e3
    assert layer.revive_centers(padded, seed=seed).tolist() == [True] + [False] * 5
    assert layer.centers.abs().max() < 10


@given(
    seeds, st.permutations(range(3)), weight_scales, st.sampled_from(["rows", "state", "refine"])
)
def test_network_is_invariant_to_output_order_and_weights(seed, order, scale, route):
    x, y, weight = make_rows(seed)

    def fit_network(*rows):
        network, backups = RBFNetwork.from_centers(x[:8], 3), copy.deepcopy(rows)
        if route == "refine":
            report = network.refine(rows, steps=2)
        else:
            report = network.solve(network.least_squares(rows) if route == "state" else rows)
        assert all(map(torch.equal, rows, backups))
        return network(x), report.residual

    expected, expected_residual = fit_network(x, y, weight)
    actual, residual = fit_network(*append_zero_weight_rows(x, y[:, order], weight, scale))
    assert_close(actual, expected[:, order], 1e-6)
    assert residual == pytest.approx(expected_residual)


@few_examples
@given(seeds, weight_scales, st.permutations(range(3)))
def test_rbf_module_is_invariant_to_units_output_order_and_weights(seed, scale, order):
    x, y, weight = make_rows(seed)
    units = torch.tensor([2.0**-10, 1, 2.0**10])
    expected, actual = (
        RBFModule(solver="lstsq", centers=c, seed=0) for c in (x[:9], x[:9] * units)
    )
    trainer().fit(expected, loader(x, y, weight))
    rows = append_zero_weight_rows(x * units, y[:, order], weight, scale)
    trainer().fit(actual, loader(*rows, batch_size=7))
    assert_close(actual(x * units), expected(x)[:, order], 1e-5)


@few_examples
@given(seeds, st.permutations([-4, 0, 9]))
def test_rbf_module_is_invariant_to_label_order(seed, labels):
    x, y, _ = make_rows(seed)
    index, labels, predictions = y.argmax(1), torch.tensor(labels), []
    for targets in (index, labels[index]):
        module, callback = RBFModule(solver="lstsq", centers=x[:9], seed=0), OrderedPredictions()
        run = trainer(callbacks=[callback])
        run.fit(module, loader(x, targets))
        run.predict(module, loader(x, batch_size=7))
        predictions.append(callback.predictions)
    assert torch.equal(predictions[1], labels[predictions[0]])


@few_examples
@given(seeds, weight_scales)
@pytest.mark.parametrize(("module_class", "size"), [(KMeansModule, 4), (SOMModule, (2, 2))])
def test_clusterer_module_is_invariant_to_weights(module_class, size, seed, scale):
    x, y, weight = make_rows(seed)
    expected, actual = (module_class(size, init=x[:4], seed=0) for _ in range(2))
    trainer().fit(expected, loader(x, y, weight))
    trainer().fit(actual, loader(*append_zero_weight_rows(x, y, weight, scale), batch_size=7))
    assert_close(actual.model.centers, expected.model.centers, 1e-9)


@few_examples
@given(seeds, st.permutations(range(3)))
def test_init_from_data_is_idempotent_and_invariant_to_output_order(seed, order):
    x, y, _ = make_rows(seed)
    expected, actual = (Plain(nn.Sequential(RBFNetwork(3, 8, 3))).double() for _ in range(2))
    callback = InitFromData(solve=True, seed=seed)
    for module, targets in ((expected, y), (actual, y[:, order])):
        trainer(max_steps=0, callbacks=[callback]).fit(module, loader(x, targets))
    assert_close(actual(x), expected(x)[:, order], 1e-8)
    before = copy.deepcopy(actual)
    trainer(max_steps=0, callbacks=[InitFromData(solve=True)]).fit(actual, loader(-x, y))
    assert same_state(actual, before)


@given(seeds, weight_scales, st.integers(1, ROW_COUNT), st.permutations(range(3)))
def test_metrics_are_invariant_to_batching_order_and_weights(seed, scale, batch_size, order):
    x, y, weight = make_rows(seed)
    som, log_p, index = SOM((2, 3), epochs=2, seed=0).fit(x), x.log_softmax(1), y.argmax(1)
    permuted_index = torch.tensor(order).argsort()[index]
    for metric, inputs, permuted in (
        (RegressionScores(3), (x, y), (x[:, order], y[:, order])),
        (ClassificationScores(), (log_p, index), (log_p[:, order], permuted_index)),
        (QuantizationError(som), (x,), (x,)),
        (TopographicError(som), (x,), (x,)),
    ):
        expected = metric.clone()(*inputs, weight)
        metric.update(permuted[0] + 1e3, *permuted[1:], 0 * weight)
        for batch in zip(*(part.flip(0).split(batch_size) for part in (*permuted, weight * scale))):
            metric.update(*batch)
        torch.testing.assert_close(metric.compute(), expected)
