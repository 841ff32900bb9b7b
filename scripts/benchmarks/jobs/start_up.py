"""A new process that imports a part of the library, beside one that imports what it stands on."""

import subprocess
import sys

import torch

from jobs import Case


def python(*arguments):
    def run():
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    return run


def starting(ours, theirs):
    def job(size, dtype):
        if (size, dtype) != (0, torch.float32):
            return None
        return Case("", {" ".join(ours[1:]): python(*ours)}, {theirs: python("-c", theirs)})

    return job


JOBS = {
    "import": starting(("-c", "from rbf_torch import *"), "import torch"),
    "import_sklearn": starting(("-c", "import rbf_torch.sklearn"), "import torch, sklearn.base"),
    "import_lightning": starting(("-c", "import rbf_torch.lightning"), "import pytorch_lightning"),
    "help": starting(("-m", "rbf_torch", "--help"), "import torch"),
}
