"""NCCL exchanges objects through the current device, which must be that of the model."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from rbf_torch import SOM, KMeans, RBFNetwork
from tests.test_devices import simulate  # noqa: F401

GROUP = object()
OPERATIONS = {
    "init_from_data": lambda network, x: network.init_from_data(x, group=GROUP),
    "solve": lambda network, x: network.solve(x, x[:, 0], group=GROUP),
    "state": lambda network, x: network.solve(
        network.least_squares(x, x[:, 0], group=GROUP), group=GROUP
    ),
    "refine": lambda network, x: network.refine(x, x[:, 0], steps=1, group=GROUP),
    "kmeans": lambda _, x: KMeans(3).fit(x.to("cuda:0"), group=GROUP).inertia_of(x, group=GROUP),
    "som": lambda _, x: SOM((2, 2), epochs=2, device="cuda:0").fit(x, group=GROUP),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_objects_are_exchanged_on_the_device_of_the_model(name, monkeypatch, simulate):  # noqa: F811
    selected, used = [None], set()

    @contextmanager
    def select_device(device):
        selected.append(device)
        yield
        selected.pop()

    def all_gather_object(outputs, value, group):
        outputs[0] = value
        used.add((selected[-1], group))

    monkeypatch.setattr("rbf_torch.distributed.select_device", select_device)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: used.add((tensor.device, group)))
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 1)
    x = torch.randn(60, 2)
    with simulate("cuda") as mode:
        OPERATIONS[name](RBFNetwork(2, 4, device=mode.device), x)
    assert used == {(mode.device, GROUP)}
