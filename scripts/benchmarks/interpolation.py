"""Global and local interpolation beside SciPy and torchrbf, and online updates beside padasip."""

import itertools

import harness
import numpy as np
import torch
from harness import duration, header, race, row
from scipy import interpolate

from rbf_torch import RBFInterpolator, RBFNetwork, RecursiveLeastSquares

torchrbf = harness.peer("torchrbf")


def surface(x):
    return (4 * x[:, 0]).sin() * (3 * x[:, -1]).cos()


@torch.no_grad()
def case(features, dtype):
    points, queries = (torch.rand(n, features, dtype=dtype) for n in (3000, 200_000))
    values = surface(points)
    fits = {"ours": lambda: RBFInterpolator(points, values)(queries)}
    # SciPy always computes in float64, and torchrbf in float32.
    if dtype == torch.float64:
        fits["SciPy"] = lambda: interpolate.RBFInterpolator(points.numpy(), values.numpy())(
            queries.numpy()
        )
    elif torchrbf:
        fits["torchrbf"] = lambda: torch.cat(
            [*map(torchrbf.RBFInterpolator(points, values), queries.split(2000))]
        )
    times, outputs = race(fits, rounds=2, enough_seconds=4)
    errors = (
        np.sqrt(np.mean((np.ravel(out) - surface(queries).numpy()) ** 2))
        for out in outputs.values()
    )
    peer = list(times)[-1]
    shown = f"{peer} {duration(times[peer])}", f"{times[peer] / times['ours']:.1f}×"
    row(
        f"D = {features}, {dtype}",
        duration(times["ours"]),
        *shown,
        " / ".join(f"{e:.1e}" for e in errors),
    )


def speed(options):
    header("thin-plate spline", "ours", "peer", "lead", "RMSE, ours / peer")
    for features in (2, 3):
        for dtype in (torch.float64, torch.float32):
            case(features, dtype)


def race_locally(point_count, query_count, feature_count, neighbor_count, has_peer=True):
    points, queries = (torch.rand(n, feature_count).double() for n in (point_count, query_count))
    values = surface(points)
    fits = {"ours": lambda: RBFInterpolator(points, values, neighbors=neighbor_count)(queries)}
    if has_peer:
        fits["SciPy"] = lambda: interpolate.RBFInterpolator(
            points.numpy(), values.numpy(), neighbors=neighbor_count
        )(queries.numpy())
    times, outputs = race(fits, rounds=2)
    cells = [
        f"{point_count:,}; {query_count:,}",
        feature_count,
        neighbor_count,
        *map(duration, times.values()),
    ]
    if has_peer:
        cells += (
            f"{harness.lead(times):.1f}×",
            f"{abs(outputs['ours'].numpy()[:, 0] - outputs['SciPy']).max():.0e}",
        )
    row(*cells)


def compare_local_interpolation(options):
    header("points; queries", "D", "neighbours", "ours", "SciPy", "lead", "largest difference")
    for feature_count, neighbor_count in ((2, 15), (2, 30), (3, 30), (3, 50)):
        race_locally(150_000, 150_000, feature_count, neighbor_count)
    race_locally(150_000, 20_000, 3, 100)
    for count in (100_000, 1_000_000):
        race_locally(count, count, 2, 30, has_peer=False)


def measure_replaced_values(options):
    points = torch.rand(3000, 3).double()
    model = RBFInterpolator(points, surface(points))
    fits = {
        "constructor": lambda: RBFInterpolator(points, points),
        "replace_values": lambda: model.replace_values(points),
    }
    print({name: duration(seconds) for name, seconds in race(fits)[0].items()})


def race_online(padasip, forgetting_factor, batch_size):
    x = torch.rand(1024, 4).double()
    y, network = surface(x), RBFNetwork(4, 256, dtype=x.dtype).init_from_data(x, seed=0)
    # The peer is given the activations, which we compute.
    design, batches = (
        network.rbf(x).detach().numpy(),
        list(zip(x.split(batch_size), y.split(batch_size))),
    )

    def update_rows():
        model = RecursiveLeastSquares(network, forgetting_factor=forgetting_factor)
        for batch in batches:
            model.update_weights(*batch)

    times = race(
        {
            "ours": update_rows,
            "padasip": lambda: padasip.filters.FilterRLS(256, mu=forgetting_factor).run(
                y.numpy(), design
            ),
        }
    )[0]
    row(
        forgetting_factor,
        batch_size,
        *(duration(t / len(x)) for t in times.values()),
        f"{harness.lead(times):.1f}×",
    )


def compare_online_updates(options):
    header("forgetting factor", "rows a call", "ours, a row", "padasip", "lead")
    if padasip := harness.peer("padasip"):
        for arguments in itertools.product((1, 0.999, 0.99), (1, 8, 1024)):
            race_online(padasip, *arguments)


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.run(
        __doc__,
        speed=speed,
        local=compare_local_interpolation,
        replace=measure_replaced_values,
        online=compare_online_updates,
    )
