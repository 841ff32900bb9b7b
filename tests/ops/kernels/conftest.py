"""These tests run compiled on a GPU, or in Triton's interpreter.

The interpreter is selected when Triton is imported, so test_interpreted_kernels.py runs this
directory in a process of its own.
"""

from typing import NamedTuple

import pytest
import torch

from rbf_torch.ops.dispatch import backend, find_obstacle

collect_ignore_glob = [] if find_obstacle() is None else ["test_*.py"]


class Launch(NamedTuple):
    name: str
    grid: tuple
    arguments: dict


@pytest.fixture(autouse=True)
def launches(device, monkeypatch):
    """Force the kernels, and list their launches."""
    if (reason := find_obstacle(device)) is not None:
        pytest.skip(reason)
    from rbf_torch.ops.kernels.launcher import Kernel

    recorded, launch, allocate = [], Kernel.launch, torch.Tensor.new_empty

    def record_launch(kernel, grid, config, *groups):
        values = [value for group in groups for value in group]
        recorded.append(Launch(kernel.name, grid, dict(zip(kernel.parameter_names, values))))
        launch(kernel, grid, config, *groups)

    def allocate_poisoned(*arguments, **options):
        # An element that a kernel reads or returns without writing it must show.
        tensor = allocate(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 77)

    monkeypatch.setattr(Kernel, "launch", record_launch)
    monkeypatch.setattr(torch.Tensor, "new_empty", allocate_poisoned)
    with backend("triton"):
        yield recorded
