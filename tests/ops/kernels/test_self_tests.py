"""By default each kernel runs after a self-test, and a faulty one is replaced by torch ops."""

import warnings

import numpy as np
import pytest
import torch

import rbf_torch
from rbf_torch import KMeans, RBFLayer, RBFNetwork, functional
from rbf_torch.cluster.lloyd import Step
from rbf_torch.cluster.relocation import relocated
from rbf_torch.cluster.rows import Points
from rbf_torch.cluster.seeding import greedy_seeds
from rbf_torch.ops import dispatch, matmul
from rbf_torch.ops.kernels.launcher import Kernel
from rbf_torch.ops.neighbors.cluster_sums import cluster_mass
from rbf_torch.randomness import make_generator
from tests.reference import assert_close


@pytest.fixture(autouse=True)
def use_default_backend(device, launches, monkeypatch):
    """Treat the interpreter as a supported GPU, and forget earlier self-tests."""
    monkeypatch.setattr(dispatch, "_is_supported", device.__eq__)
    monkeypatch.setattr(dispatch, "_self_test_results", {})
    # Fewer rows than on a GPU, where a self-test's time is that of compiling.
    monkeypatch.setattr("rbf_torch.ops.neighbors.selection.TEST_ROW_COUNT", 80)
    with rbf_torch.backend("auto"):
        yield


def train_layer(x):
    layer = RBFLayer.from_centers(x[:8], sigma=2.0)
    return torch.autograd.grad(layer(x).square().sum(), layer.centers)[0]


def solve_network(x):
    network = RBFNetwork.from_centers(x[:3], sigma=2.0)
    network.solve(x, x[:, 0], ridge=0.1, method="cg")
    return network(x).detach()


def compute_gram(x):
    vectors = x.flatten().repeat(3)[:, None] * x[:9, 0]
    total = x.new_zeros(len(vectors), len(vectors), dtype=torch.float64)
    matmul.add_lower_gram(total, vectors, len(vectors))
    return total.tril()


def fit_lloyd(x):
    return KMeans(3, init=x[:3], algorithm="lloyd", max_iter=2).fit(x).centers


def select_seeds(x):
    return greedy_seeds(x[None], None, 4, make_generator(0))


def relocate_centers(x):
    """Two centres share one group of rows, and the third has two groups."""
    group = torch.arange(len(x), device=x.device)[None] % 4
    rows, labels = x[None] + 50 * (group - 1).clamp(min=0)[..., None], group.clamp(max=2)
    centers = torch.stack([rows[labels == label].mean(0) for label in range(3)])[None]
    distances = (rows - centers[:, labels[0]]).square().sum(2)
    step = Step(centers, cluster_mass(labels, None, 3)[..., None], None, None)
    return relocated(
        Points(rows, None), labels, distances, step, np.ones(1, int), make_generator(0)
    )[0]


# A job, and the output that a faulty kernel corrupts.
JOBS = {
    "store_activations": (train_layer, "out"),
    "compute_gradients": (train_layer, "grad_points"),
    "multiply_activations": (solve_network, "out"),
    "accumulate_gram": (compute_gram, "total"),
    "resolve_ambiguous_rows": (lambda x: functional.nearest(x, x[:5]).indices, "labels"),
    "update_sums": (fit_lloyd, "values"),
    "compute_means": (fit_lloyd, "means"),
    "select_seeds": (select_seeds, "selected"),
    "split_cluster": (relocate_centers, "halves"),
}


def run_twice(job, device):
    """Return the warnings of two runs, whose results must equal those of the torch path."""
    x = torch.randn(40, 3, device=device)
    with rbf_torch.backend("torch"):
        expected = job(x)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(job(x), expected, 1e-3)
    return [str(record.message) for record in records if "self-test" in str(record.message)]


@pytest.mark.parametrize("job", [*dict.fromkeys(job for job, _ in JOBS.values())])
def test_auto_selects_the_kernels_and_tests_each_once(device, launches, job):
    assert not run_twice(job, device)
    assert dispatch._self_test_results and all(dispatch._self_test_results.values())
    tested_count = len(dispatch._self_test_results)
    launches.clear()
    job(torch.randn(43, 3, device=device))
    assert launches and len(dispatch._self_test_results) == tested_count


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, "wrong") for name in JOBS),
        ("store_activations", "uncompilable"),
        ("update_sums", "uncompilable"),
    ],
)
def test_a_faulty_kernel_falls_back_with_one_warning(device, monkeypatch, name, fault):
    (job, output), launch = JOBS[name], Kernel.launch

    def launch_faulty(kernel, grid, config, tensors, *arguments):
        if kernel.name == name and fault == "uncompilable":
            raise RuntimeError("PassManager::run failed")
        launch(kernel, grid, config, tensors, *arguments)
        if kernel.name == name:
            corrupted = tensors[kernel.parameter_names.index(output)]
            corrupted.mul_(1.01 if corrupted.is_floating_point() else 0)

    monkeypatch.setattr(Kernel, "launch", launch_faulty)
    messages = run_twice(job, device)
    # The solve and the prediction use different variants of one kernel.
    assert len(messages) == (2 if job is solve_network else 1)
    assert ("PassManager" if fault == "uncompilable" else "an error of") in messages[0]


def test_no_self_test_runs_during_a_graph_capture(device, launches, monkeypatch):
    layer, x = (
        RBFLayer(3, 8, device=device).requires_grad_(False),
        torch.randn(40, 3, device=device),
    )
    with monkeypatch.context() as capture:
        capture.setattr(dispatch, "_is_capturing", lambda: True)
        expected = layer(x)
    assert not launches and not dispatch._self_test_results
    assert_close(layer(x), expected, 1e-5)
    launches.clear()
    monkeypatch.setattr(dispatch, "_is_capturing", lambda: True)
    layer(x)
    assert launches
