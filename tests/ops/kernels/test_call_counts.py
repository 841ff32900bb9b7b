"""On a GPU the host's time is the number of launches and reads, so those are held to limits."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rbf_torch import SOM, KMeans, OnlineKMeans, RBFNetwork
from rbf_torch.cluster import refinement, seeding
from rbf_torch.ops.kernels.launcher import Kernel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def count_calls(launches, monkeypatch):
    """Return a function that counts a job's launches of kernels and tensor ops, and its reads."""
    counts, launch = Counter(), Kernel.launch
    monkeypatch.delattr(torch.Tensor, "new_empty")

    class OperationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.__name__
            if name.startswith(("_local_scalar_dense", "nonzero")):
                counts["reads"] += 1
            elif not (
                operation.is_view or any(word in name for word in ("empty", "view", "squeeze_"))
            ):
                # A transfer to the host is counted as the read that follows it.
                is_transfer = args and getattr(args[0], "is_cuda", False) and "_to_copy" in name
                counts["launches"] += not (
                    is_transfer and str((kwargs or {}).get("device")) == "cpu"
                )
            return operation(*args, **kwargs or {})

    class ReadCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts["reads"] += function.__name__ in ("numpy", "tolist")
            return function(*args, **kwargs or {})

    def count_launch(*arguments):
        before = dict(counts)
        with _disable_current_modes():
            launch(*arguments)
        counts.clear()
        counts.update(before, launches=1)

    def count(job):
        counts.clear()
        with OperationCounter(), ReadCounter():
            job()
        return counts["launches"], counts["reads"]

    monkeypatch.setattr(Kernel, "launch", count_launch)
    return count


@pytest.mark.parametrize(
    "options", [{}, {"sigma_per": "feature", "basis": "matern32"}, {"normalize": True}], ids=str
)
def test_a_layer_step_and_a_prediction(device, count_calls, options):
    x = torch.randn(300, 16, device=device, requires_grad=True)
    network, grad = (
        RBFNetwork(16, 40, device=device, **options),
        torch.randn(300, 40, device=device),
    )
    layer = network.rbf
    launch_count, read_count = count_calls(
        lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)
    )
    assert launch_count <= 10 and read_count == 0
    launch_count, read_count = count_calls(torch.no_grad()(lambda: network(x)))
    assert launch_count <= 4 and read_count == 0


@pytest.mark.parametrize("options", [{}, {"metric": "cosine", "batched": True}], ids=str)
def test_a_lloyd_step_with_weights_and_an_empty_cluster(device, count_calls, options):
    x = torch.randn((1, 200, 4) if options else (200, 4), device=device)
    start, weight = x[..., [0, 0, *range(1, 9)], :], torch.rand(x.shape[:-1], device=device)
    models = [
        KMeans(10, init=start, algorithm="lloyd", max_iter=count, tol=0, **options)
        for count in (1, 5)
    ]
    short, long = (
        count_calls(lambda model=model: model.fit(x, sample_weight=weight)) for model in models
    )
    assert models[1].n_iter == 5
    assert long[0] - short[0] <= 6 * 4 and long[1] - short[1] <= 1


def test_a_default_fit(device, count_calls, monkeypatch):
    """Every stage of a large fit runs, on few rows. A large one only adds steps and seeds."""
    monkeypatch.setattr(refinement, "MIN_ROWS", 48)
    monkeypatch.setattr(refinement, "ROWS_PER_CENTER", 8)
    monkeypatch.setattr(refinement, "MAX_ROUNDS", 3)
    monkeypatch.setattr(seeding, "MIN_ROWS", 24)
    monkeypatch.setattr(seeding, "ROWS_PER_CENTER", 4)
    monkeypatch.setattr(seeding, "FEW_ROWS", 0)
    x, model = torch.randn(120, 3, device=device), KMeans(9, max_iter=6, seed=0)
    launch_count, read_count = count_calls(lambda: model.fit(x))
    extra_rounds = len(list(seeding._rounds(256, rough=True))) - 9
    # 100,000 × 16 rows without clusters take up to 32 final steps.
    assert launch_count + 2 * extra_rounds + 6 * 28 <= 1000 and read_count <= 30


def test_a_som_epoch(device, count_calls):
    x = torch.randn(60, 3, device=device)
    short, long = (
        count_calls(lambda count=count: SOM((3, 3), epochs=count).fit(x)) for count in (2, 3)
    )
    assert long[0] - short[0] <= 32 and long[1] == short[1]


@pytest.mark.parametrize("options", [{}, {"decay": 0.9, "min_cluster_weight": 2}], ids=str)
def test_a_codebook_update_reads_nothing(device, count_calls, options):
    x = torch.randn(60, 3, device=device)
    model = OnlineKMeans(4, seed=0, **options).partial_fit(x)
    launch_count, read_count = count_calls(lambda: model.partial_fit(x))
    assert launch_count <= (105 if options else 70) and read_count == 0
