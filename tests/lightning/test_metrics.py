import copy
import pickle

import pytest
import torch
from sklearn import metrics
from torchmetrics import MetricCollection

from rbf_torch import SOM, KMeans
from rbf_torch.lightning import (
    ClassificationScores,
    QuantizationError,
    RegressionScores,
    TopographicError,
)


def streamed(metric, *tensors):
    torch.nn.Sequential(metric).half()
    for parts in zip(*(tensor.split(37) for tensor in tensors)):
        metric.update(*parts)
    return metric.compute()


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (1e9, 1), (0, 1e-8)])
def test_regression_scores_at_any_offset_and_scale(offset, scale):
    actual = torch.randn(200, 2, dtype=torch.float64) * scale + offset
    predicted, weight = (
        actual + 0.5 * scale * torch.randn(200, 2).double(),
        torch.rand(200).double(),
    )
    scores = streamed(RegressionScores(2), predicted, actual, weight)
    peers = {"r2": metrics.r2_score, "mae": metrics.mean_absolute_error}
    for name, peer in (peers | {"loss": metrics.mean_squared_error}).items():
        assert scores[name] == pytest.approx(peer(actual, predicted, sample_weight=weight), 1e-5, 0)


def test_calling_a_metric_scores_the_batch_and_keeps_the_total():
    metric = RegressionScores()
    assert metric(torch.tensor([1.0, 2]), torch.tensor([1.0, 4]))["mae"] == 1
    assert metric(torch.tensor([0.0]), torch.tensor([7.0]))["mae"] == 7
    assert metric.compute()["mae"] == pytest.approx(3)


def test_accuracy_counts_rows_and_not_classes():
    log_p, index = (
        torch.randn(200, 3).double().log_softmax(1),
        (torch.arange(200) % 40).clamp(max=2),
    )
    scores = streamed(ClassificationScores(), log_p, index)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(index, log_p.argmax(1)))
    assert scores["loss"] == pytest.approx(metrics.log_loss(index, log_p.exp()))


def test_map_errors_stream_to_those_of_all_rows():
    x = torch.randn(300, 4)
    som, kmeans = SOM((4, 5), seed=0).fit(x), KMeans(5, seed=0).fit(x)
    for model in (som, kmeans):
        expected = torch.cdist(x.double(), model.centers.double()).amin(1).mean().item()
        assert streamed(QuantizationError(model), x) == pytest.approx(expected, 1e-5)
    assert streamed(TopographicError(som), x) == pytest.approx(som.topographic_error(x))
    assert som.centers.dtype == torch.float32


@pytest.mark.parametrize("wrap", [lambda metric: metric, lambda metric: MetricCollection([metric])])
def test_clone_scores_the_current_model(wrap):
    x = torch.randn(100, 2)
    model = KMeans(3, seed=0).fit(x[:5])
    metric = wrap(QuantizationError(model))
    clone = metric.clone().clone()
    model.fit(x)
    assert clone(x) == metric(x)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copied_parent_scores_its_own_model(order, duplicate):
    x = torch.randn(100, 2)
    model = KMeans(3, seed=0).fit(x[:5])
    parent = torch.nn.ModuleList([model, QuantizationError(model)][::order])
    copied_model, copied_metric = list(duplicate(parent))[::order]
    copied_model.fit(x)
    assert copied_metric(x) == QuantizationError(copied_model)(x) != QuantizationError(model)(x)


def test_collection_does_not_merge_metrics_that_agree_on_the_first_batch():
    x = torch.randn(100, 2)
    models = {"near": KMeans(3, seed=0).fit(x), "far": KMeans(3, seed=0).fit(x)}
    models["far"].centers[1:] += 50
    collection = MetricCollection({name: QuantizationError(m) for name, m in models.items()})
    batches = models["near"].centers[:1], x
    for batch in batches:
        collection.update(batch)
    for name, model in models.items():
        expected = QuantizationError(model)(torch.cat(batches))
        assert collection.compute()[name] == pytest.approx(float(expected))


def test_nan_log_probabilities_spoil_the_scores():
    log_p = torch.tensor([[0.0, -9.0], [torch.nan, torch.nan]])
    scores = ClassificationScores()(log_p, torch.tensor([0, 0]))
    assert scores["accuracy"] == 0.5 and not scores["loss"].isfinite()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(6, 3), (6, 3)], "n_outputs"), ([(6,), (1,)], "actual"), ([(6,), (6,), (1,)], "weight")],
)
def test_regression_scores_refuse_mismatched_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        RegressionScores().update(*map(torch.rand, shapes))
