"""Whole jobs with default settings: estimators, the command, compiling, CUDA graphs and NCCL."""

import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rbf_torch
from rbf_torch import KMeans, RBFLayer, RBFNetwork
from scripts.gpu.run import relative_error
from tests import reference

TOLERANCE = 1e-4


def run_jobs(run):
    jobs = {"estimators": _fit_estimators, "command": _run_command, "compile": _compile_network}
    if not run.is_small:
        jobs |= {"CUDA graph": _capture_training_step}
    for case, job in (jobs | {"one-rank group": _run_in_group}).items():
        with run.attempt(case):
            start = time.perf_counter()
            ok, note = job(run)
            run.record(case, bool(ok), note=f"{note}; {time.perf_counter() - start:.1f} s in all")


def _fit_estimators(run):
    from rbf_torch.sklearn import RBFClassifier, RBFRegressor

    row_count = 300 if run.is_small else 5000
    x = torch.randn(2 * row_count, 3).numpy()
    y, scores = x[:, 0] * x[:, 1] + x[:, 2], []
    for estimator, target in ((RBFRegressor, y), (RBFClassifier, y > 0)):
        model = estimator(device=run.device, random_state=0).fit(x[:row_count], target[:row_count])
        scores.append(model.score(x[row_count:], target[row_count:]))
    return min(scores) > 0.9, "R² {:.4f}, accuracy {:.4f}".format(*scores)


def _run_command(run):
    from sklearn.datasets import load_iris

    from rbf_torch.cli import main

    with tempfile.TemporaryDirectory() as directory:
        path = str(Path(directory) / "iris.ckpt")
        accelerator = "cpu" if run.is_small else "gpu"
        main(
            [
                "fit",
                "--data.dataset",
                "iris",
                "--output",
                path,
                "--trainer.accelerator",
                accelerator,
            ]
        )
        x, y = load_iris(return_X_y=True)
        accuracy = float((rbf_torch.load(path).predict(x).cpu().numpy() == y).mean())
    return accuracy > 0.9, f"accuracy {accuracy:.3f}"


def _compute_gradients(network, out):
    gradients = torch.autograd.grad(out.square().mean(), [*network.parameters()])
    return torch.cat([gradient.flatten() for gradient in gradients])


def _compile_network(run):
    row_count, center_count = (40, 9) if run.is_small else (500_000, 4096)
    network, x = RBFNetwork(16, center_count, device=run.device), run.randn(row_count, 16)
    # Generating C++ would take longer than the rest of a CPU run.
    compiled = torch.compile(
        network, fullgraph=True, backend="aot_eager" if run.is_small else "inductor"
    )
    expected = _compute_gradients(network, network(x))
    if not run.is_small:
        torch.cuda.reset_peak_memory_stats()
    error = relative_error(_compute_gradients(network, compiled(x)), expected)
    peak_bytes = 0 if run.is_small else torch.cuda.max_memory_allocated()
    start = time.perf_counter()
    run.finished(lambda: _compute_gradients(network, compiled(x)))
    seconds = time.perf_counter() - start
    note = f"error {error:.0e}, a step in {seconds:.4f} s and {peak_bytes / 2**30:.2f} GiB"
    return error < TOLERANCE and peak_bytes < row_count * center_count, note


def _capture_training_step(run):
    """The first basis has passed its self-test before the capture. The second first runs in it."""
    errors = []
    for basis, is_warm in (("gaussian", True), ("inverse_quadratic", False)):
        network, x = RBFNetwork(16, 256, 3, basis=basis, device=run.device), run.randn(4096, 16)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)

        def take_step(network=network, optimizer=optimizer, x=x):
            optimizer.zero_grad()
            (out := network(x)).square().mean().backward()
            optimizer.step()
            return out.detach()

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), rbf_torch.backend("auto" if is_warm else "torch"):
            take_step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = take_step()
        for log_sigma in (1.0, -6.0):
            # The replayed kernels have to follow widths that change their arithmetic.
            torch.nn.init.constant_(network.rbf.log_sigma, log_sigma)
            x.copy_(network.rbf.centers.detach().repeat(16, 1) + run.randn(4096, 16) * 1e-3)
            expected = reference.network_output(network, x).detach()
            graph.replay()
            errors.append(relative_error(out, expected))
    return all(error < TOLERANCE for error in errors), f"error {max(errors):.0e}"


def _run_in_group(run):
    with tempfile.TemporaryDirectory() as directory:
        name = "gloo" if run.is_small else "nccl"
        dist.init_process_group(name, f"file://{directory}/store", rank=0, world_size=1)
        try:
            x, results = run.randn(5000, 8), []
            centers = RBFLayer(8, 32, device=run.device).init_from_data(x, seed=0).centers.detach()
            for group in (None, dist.group.WORLD):
                network = RBFNetwork.from_centers(centers)
                network.solve(x, x[:, 0].sin(), ridge=1e-2, group=group)
                model = KMeans(32, init=centers, algorithm="lloyd", max_iter=3)
                results.append((network(x), model.fit(x, group=group).centers))
        finally:
            dist.destroy_process_group()
    errors = [relative_error(actual, expected) for expected, actual in zip(*results)]
    return all(error < TOLERANCE for error in errors), f"error {max(errors):.0e}"
