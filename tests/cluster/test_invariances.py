"""Properties of every clusterer: what must not affect a result, and what a fit must not change."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rbf_torch import SOM, KMeans, OnlineKMeans
from tests.reference import assert_close, loader

ROW_COUNT = 90
CLUSTERERS = {
    "kmeans": partial(KMeans, 4, n_init=2),
    "lloyd": partial(KMeans, 4, algorithm="lloyd", init="random"),
    "cosine": partial(KMeans, 4, metric="cosine"),
    "online_kmeans": partial(OnlineKMeans, 4, epochs=2, batch_size=32),
    "constant_rate": partial(OnlineKMeans, 4, epochs=2, batch_size=1, lr=0.05),
    "batch_som": partial(SOM, (2, 3), epochs=3),
    "masked_som": partial(SOM, 4, epochs=3, init="sample", allow_nan=True),
    "online_som": partial(SOM, (2, 3), epochs=2, algorithm="online", batch_size=16, init="random"),
    "mexican_hat": partial(
        SOM, 6, epochs=2, algorithm="online", batch_size=16, neighborhood="mexican_hat"
    ),
}
each_clusterer = pytest.mark.parametrize("make_model", CLUSTERERS.values(), ids=CLUSTERERS)
few_examples = settings(max_examples=8)
seeds = st.integers(0, 999)
methods = st.sampled_from(["fit", "partial_fit"])
dtypes = st.sampled_from([torch.float32, torch.float64])
weight_scales = st.sampled_from([1e-300, 1e-60, 0.3, 1e45, 1e300])


def make_data(seed, dtype=torch.float64):
    torch.manual_seed(seed)
    return torch.randn(ROW_COUNT, 3, dtype=dtype), torch.rand(ROW_COUNT, dtype=torch.float64) + 0.1


def fit_model(make_model, method, x, weight=None, is_streamed=False):
    model = make_model(seed=0)
    for _ in range(2 if method == "partial_fit" else 1):
        if is_streamed:
            getattr(model, method)(loader(x) if weight is None else loader(x, x, weight))
        else:
            getattr(model, method)(x, sample_weight=weight)
    return model


def insert_zero_weight_rows(x, weight, value, row_count=200):
    """Return rows, weights, and the mask of the original rows, which keep their order."""
    mask = torch.randperm(len(x) + row_count) < len(x)
    padded_x, padded_weight = x.new_full((len(mask), 3), value), weight.new_zeros(len(mask))
    padded_x[mask], padded_weight[mask] = x, weight
    return padded_x, padded_weight, mask


@each_clusterer
@few_examples
@given(seeds, methods, dtypes, st.booleans(), st.booleans(), st.sampled_from([0.5, -1e6, 1e30]))
def test_zero_weight_rows_have_no_effect(
    make_model, seed, method, dtype, is_streamed, is_weighted, value
):
    x, weight = make_data(seed, dtype)
    expected = fit_model(make_model, method, x, weight if is_weighted else None, is_streamed)
    x, weight, mask = insert_zero_weight_rows(x, weight if is_weighted else weight**0, value)
    actual = fit_model(make_model, method, x, weight, is_streamed)
    assert_close(actual.centers, expected.centers, 1e-12)
    assert actual.n_iter == expected.n_iter
    assert actual.inertia == pytest.approx(expected.inertia, rel=1e-12)
    assert actual.inertia_of(x, sample_weight=weight) == pytest.approx(expected.inertia, rel=1e-5)
    if not is_streamed:
        assert torch.equal(actual.labels[mask], expected.labels)
        assert torch.equal(actual.labels, actual.predict(x))


@each_clusterer
@few_examples
@given(seeds, methods, dtypes, st.booleans(), st.booleans(), weight_scales)
def test_weight_scale_affects_only_the_inertia(
    make_model, seed, method, dtype, is_streamed, is_weighted, scale
):
    x, weight = make_data(seed, dtype)
    expected = fit_model(make_model, method, x, weight if is_weighted else None, is_streamed)
    weight = scale * (weight if is_weighted else weight**0)
    actual = fit_model(make_model, method, x, weight, is_streamed)
    assert_close(actual.centers, expected.centers, 1e3 * torch.finfo(dtype).eps)
    for inertia in (actual.inertia, actual.inertia_of(x, sample_weight=weight)):
        assert inertia / scale == pytest.approx(expected.inertia, rel=1e-5)


@each_clusterer
@few_examples
@given(seeds, methods, st.sampled_from([2.0**-20, 2.0**20]))
def test_centers_are_equivariant_to_the_scale_of_the_data(make_model, seed, method, scale):
    x, weight = make_data(seed)
    expected = fit_model(make_model, method, x, weight)
    actual = fit_model(make_model, method, x * scale, weight)
    divisor = 1 if actual.metric == "cosine" else scale
    assert_close(actual.centers / divisor, expected.centers, 1e-9)


@each_clusterer
@few_examples
@given(seeds, methods, dtypes)
def test_fit_modifies_neither_inputs_nor_the_global_generator(make_model, seed, method, dtype):
    x, weight = make_data(seed, dtype)
    expected = x.clone(), weight.clone(), torch.get_rng_state()
    fit_model(make_model, method, x, weight).centers.zero_()
    assert all(map(torch.equal, (x, weight, torch.get_rng_state()), expected))


@each_clusterer
def test_partial_fit_skips_a_batch_of_zero_weights(make_model):
    x, weight = make_data(0)
    expected = fit_model(make_model, "partial_fit", x, weight)
    actual = fit_model(make_model, "partial_fit", x, weight)
    actual.partial_fit(x + 9, sample_weight=0 * weight)
    assert torch.equal(actual.labels, expected.predict(x + 9))
    assert torch.equal(actual.partial_fit(x).centers, expected.partial_fit(x).centers)


@given(seeds, st.lists(st.sampled_from([None, 1e-320, 1e-60, 0.3, 5.0, 1e45]), min_size=2))
def test_partial_fit_preserves_relative_weights_of_batches(seed, scales):
    x, weight = make_data(seed)
    models, weights = (KMeans(1), OnlineKMeans(1), SOM(1, epochs=1)), []
    for index, scale in enumerate([1.0, *scales]):
        weights.append(weight**0 if scale is None else weight * scale)
        for model in models:
            model.partial_fit(x + index, sample_weight=None if scale is None else weights[-1])
    weight = torch.cat(weights)
    expected = weight @ torch.cat([x + index for index in range(len(weights))]) / weight.sum()
    for model in models:
        assert_close(model.centers[0], expected, 1e-10)


def test_learning_rate_is_relative_to_the_running_mean_weight():
    model = OnlineKMeans(1, init=[0.0], lr=0.25).partial_fit([0.0], sample_weight=[100])
    assert model.partial_fit([8.0], sample_weight=[300]).centers.item() == 8 * 0.25 * 300 / 200


@few_examples
@given(seeds, methods)
def test_batched_problems_have_independent_weights(seed, method):
    x, weight = make_data(seed, torch.float32)
    x, weight = x.view(3, -1, 3), weight.view(3, -1)
    start = x[:, -2:].clone()
    weight *= torch.tensor([[1e-60], [1], [1e45]], dtype=torch.float64)
    for index, zero_count in enumerate((20, 3, 9)):
        x[index, :zero_count], weight[index, :zero_count] = 1e30, 0
    make_model = partial(KMeans, 2, algorithm="lloyd", tol=0)
    actual = fit_model(partial(make_model, init=start, batched=True), method, x, weight)
    assert torch.equal(actual.labels, actual.predict(x))
    for index, mask in enumerate(weight > 0):
        make_single = partial(make_model, init=start[index])
        expected = fit_model(make_single, method, x[index, mask], weight[index, mask])
        assert_close(actual.centers[index], expected.centers, 1e-6)
        assert actual.inertia[index] / expected.inertia == pytest.approx(1, rel=1e-5)


def test_batched_partial_fit_skips_a_problem_of_zero_weights():
    model = KMeans(1, batched=True).partial_fit(torch.ones(2, 2, 1))
    model.partial_fit(torch.full((2, 2, 1), 3.0), sample_weight=[[0, 0], [1, 1]])
    assert model.centers.flatten().tolist() == [1, 2]


def test_zero_weight_rows_do_not_affect_the_sample_of_a_stream(monkeypatch):
    monkeypatch.setattr("rbf_torch.cluster.base.MIN_SAMPLE", 16)
    monkeypatch.setattr("rbf_torch.cluster.base.SAMPLE_PER_CENTER", 4)
    x, weight = make_data(0)
    expected = fit_model(CLUSTERERS["kmeans"], "fit", x, weight, is_streamed=True)
    x, weight, _ = insert_zero_weight_rows(x, weight, 1e6)
    actual = fit_model(CLUSTERERS["kmeans"], "fit", x, weight, is_streamed=True)
    assert_close(actual.centers, expected.centers, 1e-12)
    with pytest.raises(ValueError, match="all zero weights"):
        KMeans(2).fit(loader(x, x, 0 * weight))


@given(seeds, weight_scales, st.booleans())
def test_label_map_is_invariant_to_class_order_and_weight_scale(seed, scale, fill):
    x, _ = make_data(seed)
    y, weight, permutation = torch.randint(5, (ROW_COUNT,)), x[:, 0].abs().ceil(), torch.randperm(5)
    som = SOM((5, 6), epochs=2).fit(x)
    expected = som.label_map((x, y, weight), fill=fill)
    actual = som.label_map((x, permutation[y], weight * scale), fill=fill)
    assert torch.equal(actual, torch.where(expected < 0, -1, permutation[expected]))


@few_examples
@given(seeds)
def test_zero_weight_rows_do_not_affect_map_statistics(seed):
    x, weight = make_data(seed)
    y, som = torch.randint(3, (ROW_COUNT,)), SOM((2, 3), epochs=2).fit(x)
    padded_x, padded_weight, mask = insert_zero_weight_rows(x, weight, 1e30)
    padded_y = torch.full(mask.shape, -100).masked_scatter(mask, y)
    for name in ("hits", "label_map", "target_map", "quantization_error", "topographic_error"):
        actual = getattr(som, name)(loader(padded_x, padded_y, padded_weight))
        assert_close(actual, getattr(som, name)(loader(x, y, weight)), 1e-6)
