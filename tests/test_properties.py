"""What must not change a result: how the rows are presented, and a trip through a file."""

import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rbf_torch
from rbf_torch import SOM, KMeans, LeastSquares, OnlineKMeans, RBFInterpolator, RBFLayer, RBFNetwork
from rbf_torch import sklearn as estimators
from rbf_torch.lightning import KMeansModule, RBFModule, SOMModule
from tests.lightning.helpers import trainer
from tests.reference import BASES, SIGMA_PER, assert_close, loader, squared_distances

ROWS = 90
seeds, flags, one_of = st.integers(0, 999), st.booleans(), st.sampled_from
dtypes = one_of([torch.float32, torch.float64])
presentations = st.fixed_dictionaries(
    {
        "shift": one_of([0.0, -1e3, 1e5]),
        "budget": one_of([2**9, 2**12, 2**22]),
        "batch_size": one_of([None, 1, 7, ROWS]),
    }
)


def sample(seed, dtype=torch.float64):
    torch.manual_seed(seed)
    x = torch.randn(ROWS, 3, dtype=dtype)
    return x, torch.stack([x[:, 0].sin(), x[:, 1] * x[:, 2]], 1)


def both_ways(fit, x, y, shift, budget, batch_size):
    """`fit(data, shift)` on repeated rows, and on weighted ones that are presented otherwise."""
    repeats, order = torch.randint(4, (ROWS,)), torch.randperm(ROWS)
    plain = fit((x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats, 0)), 0.0)
    parts = x[order] + shift, y[order], repeats[order]
    with rbf_torch.tile_budget(budget):
        data = parts if batch_size is None else loader(*parts, batch_size=batch_size)
        return plain, fit(data, shift)


@given(
    seeds, presentations, one_of(["auto", "lstsq", "gram", "cg", "state"]), one_of(list(BASES)),
    one_of([0, 1e-3, 5]),
)  # fmt: skip
def test_the_solve_of_any_basis_by_any_method(seed, presentation, method, basis, ridge):
    x, y = sample(seed)

    def predictions(data, shift):
        network = RBFNetwork.from_centers(x[:8] + shift, 2, sigma=1.5, basis=basis)
        if method == "state":
            network.solve(network.least_squares(data), ridge=ridge)
        else:
            network.solve(data, ridge=ridge, method=method)
        return network(x + shift)

    assert_close(*both_ways(predictions, x, y, **presentation), 1e-2 if method == "cg" else 1e-7)


@given(st.integers(0, 29), presentations, st.integers(1, 6))
def test_lloyd_run_to_the_end(seed, presentation, count):
    """No cluster empties here. One that does takes a weighted row whole, but only one repeat."""
    x, y = sample(seed)

    def outcome(data, shift):
        model = KMeans(count, init=x[:count] / 4 + shift, algorithm="lloyd", tol=0).fit(data)
        return torch.cat([(model.centers - shift).flatten(), x.new_tensor([model.inertia / ROWS])])

    assert_close(*both_ways(outcome, x, y, **presentation), 1e-8)


@given(
    seeds, presentations, one_of(["triangle", "bubble"]), one_of(["euclidean", "manhattan"]),
    one_of([(1, 9), (4, 3), (6, 7)]), one_of(["rectangular", "hexagonal"]),
)  # fmt: skip
def test_the_batch_som_until_two_units_coincide(seed, presentation, pull, metric, shape, topology):
    """Units that a bounded pull reaches from the same one cluster all become that cluster's mean.

    Rounding then chooses among them, so only the epochs up to that one can agree.
    """
    x, y = sample(seed)
    options = {"neighborhood": pull, "metric": metric, "topology": topology, "sigma": 1.1}
    start = x[: shape[0] * shape[1]]

    def epochs(data, shift):
        maps = (SOM(shape, init=start + shift, epochs=n, **options) for n in (1, 2, 3))
        return [som.fit(data).centers - shift for som in maps]

    for plain, presented in zip(*both_ways(epochs, x, y, **presentation)):
        assert_close(presented, plain, 1e-8)
        if squared_distances(plain, plain).fill_diagonal_(1).min() < 1e-20:
            break


def options(**strategies):
    return st.fixed_dictionaries(strategies)


layers = options(
    basis=one_of(list(BASES)),
    sigma=one_of([None, 0.7]),
    sigma_per=one_of(SIGMA_PER),
    normalize=flags,
    learn_centers=flags,
    learn_sigma=flags,
)
kmeans = options(metric=one_of(["euclidean", "cosine"]), init=one_of(["k-means++", "random"]))
maps = options(
    shape=one_of([5, (2, 3)]),
    topology=one_of(["rectangular", "hexagonal"]),
    periodic=flags,
    algorithm=one_of(["batch", "online"]),
    metric=one_of(["euclidean", "cosine", "manhattan"]),
    allow_nan=flags,
    epochs=st.just(2),
    batch_size=st.just(30),
)
recipes = options(
    n_centers=st.just(6),
    centers=one_of(["kmeans", "random", "som", "greedy"]),
    basis=one_of(["gaussian", "matern32"]),
    sigma=one_of(["auto", 1.0]),
    bias=flags,
    scale=flags,
    solver=one_of(["lstsq", "gradient", "varpro"]),
    steps=st.just(3),
)
MODULES = {
    "layer": (layers, lambda x, y, o: RBFLayer(3, 5, dtype=x.dtype, **o).init_from_data(x)),
    "network": (layers, lambda x, y, o: RBFNetwork.from_centers(x[:5], 2, **o)),
    "kmeans": (kmeans, lambda x, y, o: KMeans(4, **o).fit(x)),
    "batched": (kmeans, lambda x, y, o: KMeans(4, batched=True, **o).fit(x.view(2, -1, 3))),
    "online": (kmeans, lambda x, y, o: OnlineKMeans(4, epochs=2, **o).fit(x)),
    "som": (maps, lambda x, y, o: SOM(**o).fit(x)),
    "interpolator": (
        options(basis=one_of(["thin_plate", "cubic", "gaussian"]), smoothing=one_of([0, 0.1])),
        lambda x, y, o: RBFInterpolator(x[:20], y[:20], **o),
    ),
    "least_squares": (
        options(bias=flags, method=one_of(["lstsq", "gram"])),
        lambda x, y, o: LeastSquares(**o).update(x, y),
    ),
}


def behaviour(model, x, y):
    """What a module gives, and what it gives after learning more, where it can."""
    if isinstance(model, LeastSquares):
        return model.update(2 * x, y).solve(0.1).weight
    x = x.view(2, -1, 3)
    if not hasattr(model, "partial_fit"):
        return model(x)
    torch.manual_seed(0)
    return model(x), model.inertia, model.partial_fit(2 * x).centers, model.n_iter


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", MODULES)
@settings(max_examples=8)
@given(st.data(), dtypes, one_of([1.0, 1e3]))
def test_a_saved_module_is_the_loaded_one(name, tmp_path, data, dtype, gap):
    (x, y), (strategy, make) = sample(0, dtype), MODULES[name]
    x[::2] += gap
    model = make(x, y, data.draw(strategy))
    rbf_torch.save(model, tmp_path / "model.pt")
    loaded = rbf_torch.load(tmp_path / "model.pt")
    assert repr(loaded) == repr(model)
    assert_identical(behaviour(loaded, x, y), behaviour(model, x, y))


def readings(model, x):
    if not isinstance(model, rbf_torch.RBFModel):
        return model(x)
    extra = model.std(x) if model.classes is None else model.log_probabilities(x)
    return model(x), model.novelty(x), extra


ESTIMATORS = {
    "RBFRegressor": recipes,
    "RBFClassifier": recipes,
    "RBFFeatures": options(n_centers=st.just(5), normalize=flags, scale=flags),
    "KMeans": kmeans,
    "SOM": maps,
    "GRNN": options(scale=flags),
    "PNN": options(scale=flags),
}


@pytest.mark.parametrize("name", estimators.__all__)
@settings(max_examples=4)
@given(st.data(), dtypes)
def test_a_saved_estimator_is_the_loaded_one(name, tmp_path, data, dtype):
    x, y = sample(0, dtype)
    np.random.seed(0)
    target = np.where(y[:, 0] > 0, "NA", "007") if name in ("RBFClassifier", "PNN") else y
    fitted = getattr(estimators, name)(**data.draw(ESTIMATORS[name])).fit(x, target)
    loaded = pickle.loads(pickle.dumps(fitted))
    for method in ("predict", "predict_proba", "transform", "novelty"):
        if hasattr(fitted, method):
            np.testing.assert_array_equal(getattr(loaded, method)(x), getattr(fitted, method)(x))
    if name != "RBFFeatures":
        rbf_torch.save(fitted.model_, tmp_path / "model.pt")
        stored = rbf_torch.load(tmp_path / "model.pt")
        assert_identical(readings(stored, x), readings(fitted.model_, x))


@pytest.mark.parametrize(
    ("kind", "strategy"), [(RBFModule, recipes), (KMeansModule, kmeans), (SOMModule, maps)]
)
@settings(max_examples=5)
@given(st.data(), dtypes, flags)
def test_a_checkpoint_is_the_lightning_module(kind, strategy, tmp_path, data, dtype, has_classes):
    (x, y), path = sample(0, dtype), tmp_path / "model.ckpt"
    module, run = kind(**data.draw(strategy)), trainer()
    run.fit(module, loader(x, 5 * (y[:, 0] > 0) if has_classes else y))
    run.save_checkpoint(path)
    torch.save(module.state_dict(), file := io.BytesIO())
    fresh = kind(**module.hparams)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for loaded in (kind.load_from_checkpoint(path), fresh):
        assert loaded.hparams == module.hparams
        assert_identical(loaded.columns(x), module.columns(x))
    assert_identical(readings(rbf_torch.load(path), x), readings(module.model, x))
