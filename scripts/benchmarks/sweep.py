"""Every feature through every interface, at three sizes and in both dtypes, beside its peers."""

import argparse
import logging
import warnings

import harness
import torch
from harness import duration, header, row
from jobs import SIZES, clusters, estimators, networks, start_up

JOBS = networks.JOBS | clusters.JOBS | estimators.JOBS | start_up.JOBS
DTYPES = {"float32": torch.float32, "float64": torch.float64}
# A peer whose error is this far above ours has not done the same job.
SAME_QUALITY = 1.01
# Quick contenders are called again until about this much time has gone by in a round.
ROUND_SECONDS = 0.15


def report(name, dtype, case):
    """A row for each of our interfaces. The first is the one that the others wrap."""
    # Measuring the memory also warms each interface up.
    memory = {way: harness.peak_megabytes(function) for way, function in case.ours.items()}
    times, results = harness.race(
        case.ours | case.peers, rounds=2, least_seconds=ROUND_SECONDS, enough_seconds=2
    )
    errors = {way: case.error(result) for way, result in results.items() if result is not None}
    first = next(iter(case.ours))
    bar = max(SAME_QUALITY * errors.get(first, 0), case.rounding)
    equals = [peer for peer in case.peers if errors.get(peer, 0) <= bar] or list(case.peers)
    best = min(equals, key=times.get)
    rougher = [
        f"{peer} {duration(times[peer])}, {errors[peer] / errors[first] - 1:+.0%}"
        for peer in case.peers
        if times[peer] < times[best]
    ]
    for way in case.ours:
        row(
            *(name, case.shape, dtype, way, duration(times[way]), f"{memory[way]:.0f} MB"),
            f"{times[way] / times[first] - 1:+.0%}" if way != first else "",
            f"{best} {duration(times[best])}",
            f"{times[best] / times[way]:.2f}×",
            " / ".join(f"{errors[n]:.4g}" for n in (way, best) if n in errors),
            "; ".join(rougher) if way == first else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    options = parser.parse_args()
    header(
        *("job", "shape", "dtype", "interface", "time", "peak memory", "adds", "fastest peer"),
        *("lead", "error, ours / peer", "quicker peers, and their extra error"),
    )
    for name in options.jobs or JOBS:
        for size in options.sizes:
            for dtype in options.dtypes:
                torch.manual_seed(0)
                if case := JOBS[name](SIZES.index(size), DTYPES[dtype]):
                    report(name, dtype, case)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main()
