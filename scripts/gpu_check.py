"""Tests, checks and times the library on a GPU, in under 10 minutes and with no install.

    python scripts/gpu_check.py results/

Each stage runs in a process of its own, so a crash or a hang costs only the rest of that stage.
With `--device cpu` it runs at small sizes in Triton's interpreter, where times mean nothing.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.gpu import accuracy, clusters, integration, layers, solves, suite, summary
from scripts.gpu.run import Run

# Each stage's seconds. What one does not use goes to the next, and they add up to 9 min 30 s.
STAGES = {
    "machine": (suite.machine, 20),
    "tests": (suite.tests, 220),
    "accuracy": (accuracy.check, 45),
    "integration": (integration.run_jobs, 70),
    "layer": (layers.training, 60),
    "prediction": (layers.prediction, 30),
    "kmeans": (clusters.kmeans, 60),
    "som": (clusters.som, 20),
    "solve": (solves.solve, 45),
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where gpu_check.json and the test log go")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", nargs="+", choices=STAGES, help="stages to run")
    parser.add_argument("--tests", nargs="+", help="default: each file with a test on a device")
    parser.add_argument("--timeout-factor", type=float, default=1, help="scales the time limits")
    return parser.parse_args()


def run_stage(function, run, seconds):
    """The rows that the stage recorded, and one more if it did not finish."""
    run.log.write_text("")
    # A fork imports nothing again. It is safe, since this process never touches the GPU.
    process = multiprocessing.get_context("fork").Process(target=run.execute, args=(function,))
    process.start()
    try:
        process.join(seconds)
    finally:
        if late := process.is_alive():
            process.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if process.exitcode:
        reason = f"stopped after {seconds:.0f} s" if late else f"exit code {process.exitcode}"
        run.record("the rest", ok=False, note=reason)
    rows = [json.loads(line) for line in run.log.read_text().splitlines()]
    run.log.unlink()
    return rows


def main():
    options = parse_arguments()
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["TRITON_INTERPRET"] = "1" if options.device == "cpu" else "0"
    # Deterministic mode needs this in some releases of torch.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    rows, start, allowed = [], time.monotonic(), 0
    for name, (function, seconds) in STAGES.items():
        allowed += seconds * options.timeout_factor
        if options.only and name not in ("machine", *options.only):
            continue
        print(f"[{time.monotonic() - start:4.0f} s] {name}", flush=True)
        run = Run(name, options.device, options.folder, options.tests)
        rows += run_stage(function, run, start + allowed - time.monotonic())
        results = {"seconds": time.monotonic() - start, "rows": rows}
        (options.folder / "gpu_check.json").write_text(json.dumps(results, indent=1))
    summary.print_summary(rows)
    return int(not all(row["ok"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
