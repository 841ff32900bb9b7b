"""`OnlineKMeans` as the codebook of a larger model."""

import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import rbf_torch
from rbf_torch import OnlineKMeans
from tests import reference
from tests.lightning.helpers import same_state
from tests.reference import assert_close


@pytest.fixture(params=["tensor", "array"])
def convert(request):
    """A tensor is updated on its device. Any other input takes the route of `fit`."""
    return (lambda x: x) if request.param == "tensor" else (lambda x: x.cpu().numpy())


@pytest.mark.parametrize("decay", [0.0, 0.8])
def test_decay_gives_moving_averages_of_sums_and_counts(decay, convert, dtype, device):
    centers = torch.randn(6, 3, dtype=dtype, device=device)
    model = OnlineKMeans.from_centers(centers, decay=decay)
    expected, sums, counts = centers.double(), 0, 0
    for step in range(6):
        x, weight = torch.randn(2, 350, 3).to(centers) + step / 4, torch.rand(2, 350).to(centers)
        model.partial_fit(convert(x), sample_weight=weight * 10**step)
        x, weight = x.flatten(0, 1).double(), (weight * 10**step).flatten().double()
        labels = reference.squared_distances(x, expected).argmin(1)
        members = torch.nn.functional.one_hot(labels, 6).T * weight
        sums = decay * sums + (1 - decay) * members @ x
        counts = decay * counts + (1 - decay) * members.sum(1, keepdim=True)
        expected = torch.where(counts > 0, sums / counts, expected)
        assert_close(model.centers, expected, 1e-5)
    distances, labels = reference.squared_distances(x, model.centers).min(1)
    assert torch.equal(model.labels.flatten(), labels) and model.n_iter == 6
    assert model.inertia == pytest.approx(float(distances @ weight), rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"decay": 0.5}, {"metric": "cosine"}], ids=str)
def test_both_routes_give_the_same_result(options, device):
    start = torch.randn(20, 3, device=device) * 3
    models = [OnlineKMeans.from_centers(start, min_cluster_weight=9, **options) for _ in range(2)]
    for x in torch.randn(3, 700, 3, device=device):
        models[0].partial_fit(x)
        padded = torch.cat([x.new_full((5, 3), 1e9), x]).cpu().numpy()
        models[1].partial_fit(padded, sample_weight=[0] * 5 + [7] * 700)
    assert_close(models[0].centers, models[1].centers, 1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_only_unused_codes_are_reseeded(metric, convert, device):
    x, means = reference.blobs(4, 100, 8, device=device)
    start = torch.cat([means, -1e3 * means.mean(0).expand(4, -1)])
    plain, reseeded = (
        OnlineKMeans.from_centers(start, decay=0.99, metric=metric, min_cluster_weight=weight)
        for weight in (0, 2)
    )
    for model in (plain, reseeded):
        model.partial_fit(convert(x))
    assert torch.equal(reseeded.centers[:4], plain.centers[:4])
    distances = rbf_torch.functional.nearest(reseeded.centers[4:], x, metric=metric).distances
    assert distances.max() < 1e-6 and len(reseeded.labels.unique()) == 8


def test_a_codebook_follows_drifting_data():
    model = OnlineKMeans(16, decay=0.8, min_cluster_weight=1, seed=0)
    for offset in [0] * 5 + [100] * 40:
        model.partial_fit(x := torch.randn(256, 2) + offset)
    assert len(model.labels.unique()) == 16 and model.inertia_of(x) / 256 < 0.35


@pytest.mark.parametrize("options", [{}, {"decay": 0.9}, {"batch_size": 1}], ids=str)
def test_a_first_batch_may_have_fewer_rows_than_centers(options, convert, device):
    model, batches = OnlineKMeans(16, device=device, **options), torch.randn(9, 5, 8, device=device)
    assert model.partial_fit(convert(batches[0])).inertia == 0
    assert model.centers.shape == (16, 8)
    model, first = OnlineKMeans(16, device=device, **options), model
    model.load_state_dict(first.state_dict())
    for x in batches[1:]:
        model.partial_fit(convert(x))
    assert len(model.centers.unique(dim=0)) == 16 and (model.statistics >= 0).all()


def test_rows_of_zeros_seed_no_cosine_code():
    model = OnlineKMeans.from_centers(torch.randn(16, 4), metric="cosine", min_cluster_weight=9)
    model.partial_fit(torch.cat([torch.zeros(60, 4), torch.randn(20, 4)]))
    assert_close(model.centers.norm(dim=1), torch.ones(16), 1e-6)


def test_an_update_inside_compiled_code():
    model = OnlineKMeans.from_centers(torch.randn(8, 2), decay=0.9)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    quantize = torch.compile(lambda z: model.partial_fit(2 * z)(2 * z), backend="eager")
    for z in torch.randn(3, 30, 2):
        assert torch.equal(quantize(z), twin.partial_fit(2 * z).labels)


def test_a_batch_without_weight_changes_nothing():
    model = OnlineKMeans(4, decay=0.5, min_cluster_weight=99, seed=0).partial_fit(torch.randn(9, 2))
    expected = copy.deepcopy(model)
    assert same_state(model.partial_fit(torch.randn(9, 2), sample_weight=torch.zeros(9)), expected)


def test_a_given_start_serves_before_the_first_update(device, tmp_path):
    start, x = torch.randn(5, 3, device=device), torch.randn(40, 3, device=device)
    model = OnlineKMeans(5, init=start, decay=0.9)
    assert torch.equal(model(x), reference.squared_distances(x, start).argmin(1))
    with pytest.raises(rbf_torch.NotFittedError):
        _ = model.inertia
    averaged = AveragedModel(model, use_buffers=True)
    history = []
    for _ in range(2):
        averaged.update_parameters(model.partial_fit(x))
        history.append(model.centers)
    assert_close(averaged.module.centers, sum(history) / 2, 1e-6)
    rbf_torch.save(model, tmp_path / "codebook.pt")
    restored = rbf_torch.load(tmp_path / "codebook.pt")
    assert same_state(restored.partial_fit(x), model.partial_fit(x))


def test_data_sets_the_dtype_unless_the_centers_do():
    start, x = torch.randn(5, 3), torch.randn(40, 3).double()
    assert OnlineKMeans(5, init=start).partial_fit(x).centers.dtype == torch.float64
    assert OnlineKMeans.from_centers(start).partial_fit(x).centers.dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OnlineKMeans(2, decay=1), "decay: expected a number below 1, received 1"),
        (lambda: OnlineKMeans(2, decay=-0.1), "decay.*-0.1"),
        (lambda: OnlineKMeans(2, decay=0.9, lr=0.1), "decay: expected None beside lr=0.1"),
        (lambda: OnlineKMeans(2, min_cluster_weight=-1), "min_cluster_weight.*-1"),
        (lambda: OnlineKMeans.from_centers(torch.ones(2, 2, 2)), r"centers.*\(2, 2, 2\)"),
        (lambda: OnlineKMeans.from_centers([[0, torch.nan]]), "centers.*NaN"),
    ],
)
def test_invalid_options_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "value", [torch.ones(4, 3), torch.full((4, 2), torch.nan), torch.ones(0, 2)]
)
def test_an_invalid_batch_changes_nothing(value):
    model = OnlineKMeans.from_centers(torch.randn(3, 2), decay=0.9)
    expected = copy.deepcopy(model)
    with pytest.raises(ValueError, match="data: expected"):
        model.partial_fit(value)
    assert same_state(model, expected)
