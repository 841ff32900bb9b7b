"""What a stage is given: its device, a place for results, and a way to time contenders."""

import importlib.util
import json
import os
import time
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import rbf_torch
from scripts.benchmarks.harness import race

OURS = "rbf_torch"


@dataclass
class Run:
    stage: str
    device: str
    folder: Path
    tests: list[str] | None

    @property
    def is_small(self):
        return self.device == "cpu"

    @property
    def log(self):
        return self.folder / f"{self.stage}.jsonl"

    def execute(self, function):
        """The body of a stage's process."""
        # A group of its own, so that a stage that is stopped takes its children with it.
        os.setpgid(0, 0)
        torch.manual_seed(0)
        # A kernel that fails its self-test must fail the stage, not fall back.
        warnings.filterwarnings("error", ".*self-test")
        with self.attempt("the rest"):
            function(self)

    def record(self, case, ok=True, **results):
        with self.log.open("a") as file:
            print(json.dumps({"stage": self.stage, "case": case, "ok": ok, **results}), file=file)

    @contextmanager
    def attempt(self, case):
        """An error in the block is recorded, and the stage goes on."""
        try:
            yield
        except Exception as error:
            self.record(case, ok=False, note=described(error), trace=traceback.format_exc())

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

    def finished(self, function):
        result = function()
        self.wait()
        return result

    def wait(self):
        if not self.is_small:
            torch.cuda.synchronize()

    def contest(self, case, contenders, quality, calls=1):
        """Times the contenders in turn, and records each one's `quality`, where lower is better.

        A contender that fails is left out. Only ours make the row a failure. With `calls=0`, for
        long jobs, the first call's time stands. On a GPU ours runs with default settings.
        """
        qualities, errors, seconds = {}, {}, {}
        if self.is_small:
            contenders = contenders | {OURS: rbf_torch.backend("triton")(contenders[OURS])}
        for name, function in contenders.items():
            try:
                self.wait()
                start = time.perf_counter()
                result, elapsed = self.finished(function), time.perf_counter() - start
                qualities[name], seconds[name] = float(quality(result)), elapsed
            except Exception as error:
                errors[name] = described(error)
        if calls:
            timed = {name: self._discarding(contenders[name]) for name in qualities}
            rounds, calls = (1, 1) if self.is_small else (3, calls)
            seconds = race(timed, rounds, calls, enough_seconds=1.0)[0]
        ok = OURS not in errors
        self.record(case, ok, seconds=seconds, quality=qualities, errors=errors)

    def _discarding(self, function):
        def timed():
            self.finished(function)

        return timed


def installed(**peers):
    """Those of the contenders whose keyword names a module that is present."""
    return {name: peer for name, peer in peers.items() if importlib.util.find_spec(name)}


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach()
    return float((actual.to(expected.device) - expected).norm() / expected.norm())


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
