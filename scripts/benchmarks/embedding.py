"""The building blocks of larger models, beside what users would write or install instead."""

import itertools

import harness
import torch
from harness import duration, header, lead, race, row

from rbf_torch import OnlineKMeans, RBFLayer, functional


def race_steps(forwards, leaves, upstream):
    """Time each forward pass with its backward pass. Returns the times, and the first gradients."""

    def take_step(forward):
        return torch.autograd.grad(forward(), leaves, upstream)[0]

    steps = {name: lambda f=forward: take_step(f) for name, forward in forwards.items()}
    return race(steps, rounds=5, least_seconds=0.3)


def print_times(name, times, *cells):
    row(name, *map(duration, times.values()), f"{lead(times):.2f}×", *cells)


def time_groups(options):
    header("N × G × M, features of a group", "ours", "broadcast formula", "tuned formula", "lead")
    for sizes in [(256, 64, 8, 1), (256, 64, 8, 4), (4096, 100, 16, 1), (2048, 8, 256, 16)]:
        time_grouped_layer(*sizes)


def time_grouped_layer(row_count, group_count, center_count, feature_count):
    layer = RBFLayer(group_count * feature_count, center_count, groups=group_count)
    x = torch.randn(row_count, layer.in_features, requires_grad=True)

    def broadcast():
        differences = x.view(row_count, group_count, 1, -1) - layer.centers
        scaled = differences / layer.log_sigma.exp()[..., None]
        return torch.exp(-0.5 * scaled.square().sum(3)).flatten(1)

    def broadcast_tuned():
        squares = (x.view(row_count, group_count, 1, -1) - layer.centers).square()
        squares = squares.squeeze(3) if feature_count == 1 else squares.sum(3)
        return torch.exp(squares * (-0.5 * torch.exp(-2 * layer.log_sigma))).flatten(1)

    forwards = {"ours": lambda: layer(x), "broadcast": broadcast, "tuned": broadcast_tuned}
    upstream = torch.randn(row_count, layer.out_features)
    times, _ = race_steps(forwards, [x, *layer.parameters()], upstream)
    print_times(f"{row_count} × {group_count} × {center_count}, {feature_count}", times)


def time_covariances(options):
    header("N × D × M", "ours", "einsum formula", "lead")
    for sizes in [(4096, 3, 256), (2048, 16, 128), (1024, 64, 64)]:
        time_covariance_layer(*sizes)


def time_covariance_layer(row_count, feature_count, center_count):
    layer = RBFLayer(feature_count, center_count, sigma_per="center_covariance")
    x = torch.randn(row_count, feature_count, requires_grad=True)

    def whiten():
        matrices = (layer.shear.tril(-1) + torch.eye(feature_count)) / layer.sigma[:, None]
        whitened = torch.einsum("nmd,med->nme", x[:, None] - layer.centers, matrices)
        return torch.exp(-0.5 * whitened.square().sum(2))

    forwards = {"ours": lambda: layer(x), "einsum": whiten}
    times, _ = race_steps(forwards, [x, *layer.parameters()], torch.randn(row_count, center_count))
    print_times(f"{row_count} × {feature_count} × {center_count}", times)


def time_lstsq(options):
    header("B × N × M", "ours", "torch.linalg.lstsq", "lead", "gradient error, ours / peer")
    for shape in [(64, 100, 64), (32, 25, 512), (4, 5000, 200), (1, 30, 5)]:
        time_lstsq_batch(*shape)


def time_lstsq_batch(problem_count, row_count, column_count):
    a = torch.randn(problem_count, row_count, column_count, requires_grad=True)
    b = torch.randn(problem_count, row_count, 5, requires_grad=True)
    upstream = torch.randn(problem_count, column_count, 5)
    forwards = {
        "ours": lambda: functional.lstsq(a, b),
        "peer": lambda: torch.linalg.lstsq(a, b).solution,
    }
    times, gradients = race_steps(forwards, [a, b], upstream)
    wide = a.double()
    (exact,) = torch.autograd.grad(torch.linalg.pinv(wide) @ b.double(), wide, upstream.double())
    errors = (f"{(gradient - exact).norm() / exact.norm():.0e}" for gradient in gradients.values())
    print_times(f"{problem_count} × {row_count} × {column_count}", times, " / ".join(errors))


def time_codebook(options):
    if (peer := harness.peer("vector_quantize_pytorch")) is None:
        return
    header("N × D × k", "ours", "vector-quantize-pytorch", "lead", "error, ours / peer")
    for sizes in [(8192, 64, 1024), (2048, 256, 512), (16384, 8, 256)]:
        time_codebook_update(peer, *sizes)


@torch.no_grad()
def time_codebook_update(peer, row_count, feature_count, code_count):
    """Both start from the same codes, and are scored on new rows after 30 updates."""
    means = 2 * torch.randn(200, feature_count)
    *batches, test_rows = means[torch.randint(200, (31, row_count))] + torch.randn(
        31, row_count, feature_count
    )
    start = batches[0][:code_count]
    min_weight = 0.1 * row_count / code_count
    codebook = OnlineKMeans.from_centers(start, decay=0.8, min_cluster_weight=min_weight)
    quantizer = peer.VectorQuantize(
        feature_count, code_count, decay=0.8, dead_code_threshold_ratio=0.1
    )
    quantizer.codebook = start
    quantizer._codebook.embed_avg.copy_(start)
    updates = {
        "ours": lambda x: (codebook.centers[codebook(x)], codebook.partial_fit(x)),
        "peer": lambda x: quantizer(x[None])[0],
    }
    for x, update in itertools.product(batches, updates.values()):
        update(x)
    errors = (
        torch.cdist(test_rows.double(), codes.double()).amin(1).square().mean()
        for codes in (codebook.centers, quantizer.codebook)
    )
    errors = " / ".join(f"{error:.4g}" for error in errors)
    times, _ = race({name: lambda f=f: f(batches[0]) for name, f in updates.items()}, calls=8)
    print_times(f"{row_count} × {feature_count} × {code_count}", times, errors)


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.run(
        __doc__,
        groups=time_groups,
        covariances=time_covariances,
        lstsq=time_lstsq,
        codebook=time_codebook,
    )
