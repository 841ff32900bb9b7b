"""What the benchmarks share: timing in turns, peak memory, data sets and tables."""

import argparse
import ctypes
import importlib
import math
import platform
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

# The benchmarks run from a clone, installed or not.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

# Thread pools spin for a while after their work, and would slow down the next contender.
SETTLE_SECONDS = 0.2


def run(description, **sections):
    """Runs the sections named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    parser.add_argument("--data", type=Path, help="folder of .npz sets; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", help="data sets or cases to keep")
    parser.add_argument("--splits", type=int, default=5, help="the most splits of a set to use")
    options = parser.parse_args()
    for name in options.sections or sections:
        print(f"\n## {name}\n", flush=True)
        sections[name](options)


def selected(options, cases):
    """The cases whose name, or first entry, `--only` allows."""
    names = [case[0] if isinstance(case, tuple) else case for case in cases]
    return [c for c, name in zip(cases, names) if not options.only or str(name) in options.only]


def race(contenders, rounds=3, calls=1, least_seconds=0.0, enough_seconds=8.0):
    """Runs the contenders in turn. Returns the best time of each, and its last result.

    A turn has at least `calls` calls and lasts at least `least_seconds`. One that has already used
    `enough_seconds` sits out the later rounds.
    """
    best, spent, results = dict.fromkeys(contenders, math.inf), dict.fromkeys(contenders, 0.0), {}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(SETTLE_SECONDS)
            left, until = calls, spent[name] + least_seconds
            while spent[name] < enough_seconds and (left > 0 or spent[name] < until):
                left -= 1
                start = time.perf_counter()
                results[name] = function()
                elapsed = time.perf_counter() - start
                best[name], spent[name] = min(best[name], elapsed), spent[name] + elapsed
    return best, results


def lead(times):
    """How many times faster "ours" is than the fastest of the others."""
    return min(seconds for name, seconds in times.items() if name != "ours") / times["ours"]


def peak_megabytes(function):
    """How far the process's resident memory rises while `function` runs."""
    # glibc keeps freed memory, which the function would reuse unseen.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    process, finished = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch():
        while not finished.wait(0.002):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        function()
    finally:
        finished.set()
        watcher.join()
    return (max(readings) - readings[0]) / 1e6


def peer(module):
    """The module, or None with a note if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"({module} is left out: {error})")
        return None


def dataset(options, name):
    if options.data is None:
        sys.exit("This benchmark needs --data FOLDER; docs/benchmarks.md lists the sets.")
    return np.load(options.data / f"{name}.npz")


def features(options, name):
    """A set's float32 rows: pixels scaled to [0, 1], and other columns standardised."""
    x = dataset(options, name)["X"]
    if x.dtype == np.uint8 and x.max() == 255:
        return x.astype(np.float32) / 255
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32)


def geometric_mean(values):
    return math.exp(np.mean(np.log(list(values))))


def duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")
