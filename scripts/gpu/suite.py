"""The machine, and the project's own tests on it."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[2]
# Each worker holds a CUDA context, and spends most of its time compiling.
MAX_WORKERS = 16


def machine(run):
    import triton

    name = "Triton's interpreter" if run.is_small else torch.cuda.get_device_name()
    capability = None if run.is_small else torch.cuda.get_device_capability()
    note = f"torch {torch.__version__}, Triton {triton.__version__}"
    run.record(name, note=note, capability=capability)


def files_with_device_tests():
    takes_device = re.compile(r"def \w+\([^)]*\bdevice\b")
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path) for path in paths if takes_device.search(path.read_text())]


def tests(run):
    report = run.folder.resolve() / "tests.xml"
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--device={run.device}", f"--junitxml={report}", "--continue-on-collection-errors"]
    if not run.is_small and importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count(), MAX_WORKERS))]
    with open(run.folder / "tests.log", "w") as log:
        command += run.tests or files_with_device_tests()
        subprocess.run(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT, check=False)
    outcomes = {"passed": [], "failed": [], "skipped": [], "lack a package": []}
    for case in ElementTree.parse(report).iter("testcase"):
        outcomes[_outcome(case)].append(f"{case.get('classname')}::{case.get('name')}")
    note = ", ".join(f"{len(names)} {outcome}" for outcome, names in outcomes.items() if names)
    ok = bool(outcomes.pop("passed")) and not outcomes["failed"]
    run.record(f"--device {run.device}", ok, note=note, **outcomes)


def _outcome(case):
    for problem in (*case.iter("error"), *case.iter("failure")):
        missing = re.search(r"No module named '(\w+)", problem.text or "")
        is_foreign = missing and not (ROOT / missing[1]).exists()
        return "lack a package" if is_foreign else "failed"
    return "passed" if case.find("skipped") is None else "skipped"
