"""Every public way into the library, as a function of the device and of data on the host.

Each returns tensors that belong on that device, and plain numbers.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import rbf_torch
from rbf_torch import SOM, KMeans, LeastSquares, OnlineKMeans, RBFLayer, RBFNetwork, functional
from tests import reference

FEATURES, CENTERS = 4, 48


class Data(NamedTuple):
    x: Tensor
    y: Tensor
    weight: Tensor
    centers: Tensor
    readout: Tensor

    @classmethod
    def of(cls, count):
        torch.manual_seed(0)
        x = reference.blobs(6, count // 6, FEATURES, spread=4.0)[0]
        weight, readout = torch.rand(len(x)) + 0.5, torch.randn(2, CENTERS)
        return cls(x, (x[:, :2] / 3).sin(), weight, x[:CENTERS] + 0.1, readout)

    def on(self, device):
        return Data(*(part.to(device) for part in self))

    def batches(self):
        return list(zip(*(part.split(100) for part in self[:3])))


def network(device, data, **options):
    model = RBFNetwork.from_centers(data.centers, 2, device=device, **options)
    with torch.no_grad():
        model.linear.weight.copy_(data.readout)
        model.linear.bias.zero_()
    return model


def forward(device, data, **options):
    model, x = network(device, data, **options), data.x.to(device)
    return model(x), model.rbf(x), model.rbf(x[:2])


def far_forward(device, data):
    x = data.x.clone()
    x[::2] += 1e3
    return forward(device, data._replace(x=x, centers=x[:CENTERS]), sigma=3.0)


def functions(device, data):
    x, _, _, centers, readout = data.on(device)
    return functional.rbf(x, centers, 3.0), functional.rbf_linear(x, centers, 3.0, readout)


def nearest(device, data, metric):
    return functional.nearest(data.x, data.centers.to(device), metric=metric)


def least_squares(device, data, method):
    state = LeastSquares(method=method, device=device).update(data.x, data.y, data.weight)
    state.merge(LeastSquares(method=method).update(*data.on(device)[:2]))
    return functional.lstsq(*data.on(device)[:2]), float(state.solve("auto").weight.norm())


def initialize(device, data, method):
    layer = RBFLayer(FEATURES, 6, sigma_per="center_feature", device=device)
    return [layer.init_from_data(data.x, method, seed=0).sigma.mean()]


def revive(device, data):
    layer = RBFLayer.from_centers(data.centers, sigma=1.0).to(device)
    layer.centers = torch.cat([data.centers[:-1], data.centers[-1:] + 30])
    return layer.revive_centers(data.x, seed=0), layer.dead_centers(data.batches())


def solve(device, data, method, ridge=0.1, streamed=False):
    model = network(device, data)
    if streamed:
        model.solve(data.batches(), ridge=ridge, method=method)
    else:
        model.solve(data.x, data.y, ridge=ridge, method=method, sample_weight=data.weight)
    return [model(data.x.to(device))]


def solve_later(device, data):
    model = network(device, data, normalize=True)
    model.solve(model.least_squares(data.x, data.y), ridge=0.1)
    return [model(data.x.to(device))]


def resize_network(device, data, **options):
    x, y = data.on(device)[:2]
    model = rbf_torch.RBFNetwork(FEATURES, CENTERS, y.shape[1], device=device, **options)
    model.init_from_data(data.x, "random", seed=0).solve(x, y, ridge=1.0)
    model.remove_centers([True] + [False] * (CENTERS - 1))
    model.add_centers(model.rbf.centers[..., :2, :] + 99).revive_centers(x, seed=0)
    out = model(x)
    return (
        out,
        model.rbf.covariance,
        torch.autograd.grad(out.square().sum(), model.linear.weight)[0],
    )


def differentiate_lstsq(device, data):
    x, y = (part.view(3, -1, part.shape[1]) for part in data.on(device)[:2])
    a = torch.cat([x[:1, :, :1].expand_as(x[:1]), x[1:]]).requires_grad_()
    weight = rbf_torch.functional.lstsq(a, y)
    return weight, torch.autograd.grad(weight.square().sum(), a)[0]


def interpolate(device, data):
    x, y = data.on(device)[:2]
    models = [
        rbf_torch.RBFInterpolator(x[:CENTERS], y[:CENTERS], smoothing=0.1, neighbors=count)
        for count in (None, CENTERS - 1)
    ]
    return [models[0](x), *(model.replace_values(-y[:CENTERS])(x) for model in models)]


def update_recursively(device, data):
    model = rbf_torch.RecursiveLeastSquares(
        network(device, data), ridge=0.1, forgetting_factor=0.99
    )
    model.update_weights(data.x, data.y).update_weights(*(part[:2] for part in data.on(device)[:2]))
    return [model(data.x.to(device))]


def estimate(device, data):
    from rbf_torch.sklearn import RBFRegressor

    # Left automatic, a near tie between two choices could go either way on another device.
    fixed = {"basis": "gaussian", "sigma": 1.0, "ridge": 0.1, "solver": "lstsq"}
    regressor = RBFRegressor(centers=data.centers.numpy(), random_state=0, device=device, **fixed)
    regressor.fit(data.x.numpy(), data.y.numpy(), sample_weight=data.weight.numpy())
    regressor.partial_fit(data.x.numpy()[:9] + 1, data.y.numpy()[:9])
    model, x = regressor.model_, data.x.to(device)
    return model(x), model.std(x), model.centers, float(regressor.predict(data.x.numpy()).std())


def cluster(device, data, kind, how):
    model = kind(seed=0, device=device)
    if how == "fit":
        model.fit(data.x, sample_weight=data.weight)
    elif how == "loader":
        model.fit(data.batches())
    else:
        model.partial_fit(data.x).partial_fit(data.x.to(device), sample_weight=data.weight)
    labels = model.predict(data.x)
    return model.inertia, model.centers.mean(0), labels == model(data.x.to(device))


def cluster_batches(device, data):
    x = data.x.view(3, -1, FEATURES).to(device)
    model = KMeans(6, batched=True, seed=0).fit(x)
    return float(model.inertia.sum()), model.predict(x) == model.labels, model(x) == model.labels


def read_map(device, data):
    x = data.x.clone()
    x[::5, 0] = torch.nan
    som = SOM((3, 4), epochs=2, allow_nan=True, seed=0, device=device).fit(x)
    classes = (data.y[:, 0] > 0).long()
    maps = som.target_map(x, data.y, fill=True), som.label_map(x, classes, fill=True)
    errors = som.quantization_error(data.batches()), som.topographic_error(x)
    return (
        som.u_matrix(),
        som.hits(x),
        som.coordinates(x),
        som.impute(x),
        som.cluster_units(2),
        *maps,
        *errors,
    )


def reload(device, data):
    models = network(device, data), SOM((2, 3), epochs=1, seed=0, device=device).fit(data.x)
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            rbf_torch.save(model, path := Path(folder, "model.pt"))
            yield rbf_torch.load(path, "cpu").to(device)(data.x.to(device))
    fresh = SOM((2, 3), device=device)
    fresh.load_state_dict(models[1].state_dict())
    yield fresh.centers


CLUSTERERS = {
    "kmeans": partial(KMeans, 6, n_init=2),
    "lloyd": partial(KMeans, 6, algorithm="lloyd", init="random", max_iter=3),
    "cosine": partial(KMeans, 3, metric="cosine"),
    "online": partial(OnlineKMeans, 6, epochs=1, batch_size=100),
    "codebook": partial(OnlineKMeans, 6, epochs=2, decay=0.5, min_cluster_weight=70),
    "som": partial(SOM, (2, 3), epochs=2, topology="hexagonal"),
    "online_som": partial(SOM, 5, epochs=1, algorithm="online", batch_size=100, init="sample"),
}

ENTRY_POINTS = {
    **{f"forward-{per}": partial(forward, sigma_per=per) for per in reference.SIGMA_PER},
    "forward-normalized": partial(forward, basis="matern32", normalize=True),
    "forward-cusp": partial(forward, basis="laplacian"),
    "forward-custom": partial(forward, basis=reference.BASES["gaussian"]),
    "forward-far": far_forward,
    "resize-covariance": partial(resize_network, sigma_per="center_covariance"),
    "resize-groups": partial(resize_network, groups=FEATURES, log_output=True),
    "lstsq-gradient": differentiate_lstsq,
    "functions": functions,
    **{f"nearest-{m}": partial(nearest, metric=m) for m in ("euclidean", "cosine", "manhattan")},
    **{f"least_squares-{m}": partial(least_squares, method=m) for m in ("lstsq", "gram")},
    **{
        f"init-{m}": partial(initialize, method=m)
        for m in ("random", "kmeans", "online_kmeans", "som")
    },
    "revive": revive,
    **{f"solve-{m}": partial(solve, method=m) for m in ("auto", "lstsq", "gram", "cg")},
    **{
        f"solve-{m}-loader": partial(solve, method=m, ridge="auto", streamed=True)
        for m in ("lstsq", "gram")
    },
    "solve-later": solve_later,
    "interpolate": interpolate,
    "update_recursively": update_recursively,
    "estimate": estimate,
    **{
        f"{name}-{how}": partial(cluster, kind=kind, how=how)
        for name, kind in CLUSTERERS.items()
        for how in ("fit", "loader", "partial_fit")
    },
    "kmeans-batched": cluster_batches,
    "kmeans-refilled": lambda device, data: cluster(
        device, data, partial(KMeans, 3, init=data.x[[0, 0, 0]], algorithm="lloyd"), "fit"
    ),
    "one_row-kmeans": partial(cluster, kind=partial(CLUSTERERS["online"], batch_size=1), how="fit"),
    "one_row-som": partial(
        cluster, kind=partial(CLUSTERERS["online_som"], batch_size=1), how="fit"
    ),
    "som-manhattan": partial(
        cluster,
        kind=partial(SOM, 5, epochs=2, metric="manhattan", neighborhood="bubble", init="random"),
        how="fit",
    ),
    "read_map": read_map,
    "reload": reload,
}
