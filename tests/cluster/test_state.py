"""The running state of the clusterers: its precision, its identity and its migration."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rbf_torch
from rbf_torch import SOM, KMeans, NotFittedError, OnlineKMeans
from tests.reference import assert_close

CLUSTERERS = {
    "kmeans": KMeans,
    "online_kmeans": OnlineKMeans,
    "constant_rate": partial(OnlineKMeans, lr=1e-3),
    "one_row": partial(OnlineKMeans, batch_size=1),
    "batch_som": partial(SOM, epochs=1),
    "online_som": partial(SOM, algorithm="online", lr=1e-3, batch_size=8),
}
each_clusterer = pytest.mark.parametrize("make_model", CLUSTERERS.values(), ids=CLUSTERERS)


def fit_batches(model, batches):
    for batch in batches:
        model.partial_fit(batch)
    return model


@each_clusterer
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 2.0**22), (torch.bfloat16, 64.0)])
def test_updates_below_the_resolution_of_the_centers_accumulate(make_model, dtype, offset, device):
    batches = [torch.full((400, 1), offset), *torch.full((80, 8, 1), offset + 4)]
    expected = fit_batches(make_model(1, dtype=torch.float64, seed=0), batches).centers
    actual = fit_batches(make_model(1, dtype=dtype, device=device, seed=0), batches).centers
    assert expected > offset + 1
    assert torch.equal(actual.cpu(), expected.to(dtype))


def reload_file(model, path):
    rbf_torch.save(model, path)
    return rbf_torch.load(path)


def reload_state_dict(model, path):
    loaded = type(model)(**model.options())
    loaded.load_state_dict(model.state_dict())
    return loaded


ROUND_TRIPS = {
    "file": reload_file,
    "state_dict": reload_state_dict,
    "pickle": lambda model, path: pickle.loads(pickle.dumps(model)),
    "cast": lambda model, path: nn.Sequential(model).bfloat16().float()[0],
    "type": lambda model, path: nn.Sequential(model).type(torch.half).type(torch.float32)[0],
}


@each_clusterer
@pytest.mark.parametrize("round_trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_round_trips_preserve_the_running_state(make_model, round_trip, tmp_path):
    batches = torch.randn(4, 24, 2) + 1000
    expected = fit_batches(make_model(3, seed=0), batches)
    actual = round_trip(fit_batches(make_model(3, seed=0), batches[:2]), tmp_path / "model.pt")
    fit_batches(actual, batches[2:])
    assert torch.equal(actual.running_centers, expected.running_centers)
    assert (actual.inertia, actual.n_iter) == (expected.inertia, expected.n_iter)


WRITES = {
    "assign": lambda model, values: setattr(model, "centers", values),
    "copy": lambda model, values: model.centers.copy_(values),
    "data": lambda model, values: model.centers.data.copy_(values),
    "load": lambda model, values: model.load_state_dict({"centers": values}, strict=False),
}


@each_clusterer
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_partial_fit_continues_from_written_centers(make_model, write):
    model = fit_batches(make_model(1, seed=0), torch.randn(2, 24, 2) + 1e5)
    write(model, torch.zeros(1, 2))
    assert model.double().partial_fit(torch.zeros(8, 2)).centers.abs().max() < 1e-12


@each_clusterer
def test_centers_assigned_before_a_fit_act_as_init(make_model, tmp_path):
    x, model = torch.randn(40, 2), make_model(3, seed=0)
    model.centers = x[:3].clone()
    model = reload_file(model, tmp_path / "model.pt")
    with pytest.raises(NotFittedError, match="inertia_of"):
        _ = model.inertia
    assert model.n_iter == 0
    expected = make_model(3, init=x[:3], seed=0).partial_fit(x)
    assert torch.equal(model.partial_fit(x).centers, expected.centers)


def test_partial_fit_checks_assigned_centers():
    model = OnlineKMeans(2, lr=0.5).fit(torch.randn(9, 3))
    model.centers = torch.tensor([[0], [10]])
    assert model.partial_fit([[1.0]]).centers.tolist() == [[0.5], [10.0]]
    model.centers = torch.zeros(3, 1)
    with pytest.raises(ValueError, match=r"centers: expected shape \(2, features\)"):
        model.partial_fit([[1.0]])


@each_clusterer
def test_centers_are_float32_under_autocast(make_model):
    batches = [torch.full((8, 1), 4.0), *torch.full((20, 8, 1), 6.0)]
    expected, model = fit_batches(make_model(1, seed=0), batches), make_model(1, seed=0)
    with torch.autocast("cpu", torch.bfloat16):
        fit_batches(model, [batch @ torch.eye(1) for batch in batches])
    assert model.centers.dtype == torch.float32 and model.centers > 4.2
    assert torch.equal(model.centers, expected.centers)


@each_clusterer
@pytest.mark.parametrize("multi_avg_fn", [None, get_ema_multi_avg_fn(0.5)], ids=["swa", "ema"])
def test_averaged_model_averages_the_state(make_model, multi_avg_fn):
    x = torch.randn(3, 40, 2)
    model = make_model(3, seed=0).partial_fit(x[0])
    first = copy.deepcopy(model)
    average = AveragedModel(model, multi_avg_fn=multi_avg_fn, use_buffers=True)
    average.update_parameters(model)
    average.update_parameters(fit_batches(model, x[1:]))
    actual = reload_state_dict(average.module, None)
    assert_close(actual.centers, (first.centers + model.centers) / 2, 1e-6)
    assert actual.inertia == pytest.approx((first.inertia + model.inertia) / 2)
    assert actual.n_iter == 2 and actual.partial_fit(x[0]).centers.abs().max() < 4


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (SOM((6, 4)), SOM((4, 6)), r"shape=\(4, 6\).*received.*shape=\(6, 4\)"),
        (SOM((6, 4)), SOM(24), r"shape=\(1, 24\)"),
        (SOM((6, 4)), SOM((6, 4), topology="hexagonal"), "hexagonal.*received.*rectangular"),
        (SOM(24, periodic=True), SOM(24), "periodic=False.*received.*periodic=True"),
        (SOM(24, metric="manhattan"), SOM(24), "euclidean.*received.*manhattan"),
        (KMeans(24), OnlineKMeans(24, metric="cosine"), "cosine.*received.*euclidean"),
        (KMeans(24), SOM(24), "a SOM.*received.*K-means"),
    ],
)
def test_state_of_another_geometry_is_rejected(source, target, message):
    x = torch.randn(100, 2)
    expected = target.fit(x).centers.clone()
    with pytest.raises(RuntimeError, match=message):
        nn.Sequential(target).load_state_dict(nn.Sequential(source.fit(x)).state_dict())
    assert torch.equal(target.centers, expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [(KMeans(5), OnlineKMeans(5)), (SOM(5), SOM((1, 5), topology="hexagonal", algorithm="online"))],
)
def test_state_of_the_same_geometry_loads(source, target):
    target.load_state_dict(source.fit(torch.randn(50, 2)).state_dict())
    assert torch.equal(target.centers, source.centers)


@pytest.mark.parametrize("container", ["state_dict", "pickle"])
def test_format_2_record_is_migrated(container):
    record = torch.tensor([[7.5, 4, 3, 1]], dtype=torch.float64).view(torch.long)
    buffers = {"centers": torch.tensor([[0.0], [10.0]]), "record": record}
    model = KMeans(2)
    if container == "pickle":
        model._buffers = buffers
        model = pickle.loads(pickle.dumps(model))
    else:
        model.load_state_dict(buffers)
    assert (model.inertia, model.n_iter) == (7.5, 4)
    model.partial_fit([[2.0], [14.0]], sample_weight=[1, 3])
    assert model.centers.tolist() == [[0.5], [13.0]]


def test_unfitted_format_2_state_is_migrated():
    model = SOM(3).fit(torch.randn(9, 2))
    model.load_state_dict({"centers": torch.empty(0), "record": torch.empty(0)})
    assert not model.is_fitted and model.partial_fit(torch.randn(9, 2)).n_iter == 1
