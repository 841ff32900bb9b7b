"""Each kernel's outputs and gradients against float64, at sizes that fill a GPU."""

import torch

import rbf_torch
from rbf_torch import functional
from scripts.gpu.run import relative_error
from tests import reference

# Features, the inputs' dtype and the options.
LAYERS = [
    (16, torch.float32, {}),
    (64, torch.float32, {"normalize": True}),
    (300, torch.float32, {}),
    (16, torch.float32, {"basis": "laplacian"}),
    (64, torch.bfloat16, {}),
]
SEARCHES = [
    (3, torch.float32),
    (34, torch.float32),
    (784, torch.float32),
    (64, torch.bfloat16),
    (64, torch.float16),
]
# One TF32 product would be off by about 3e-4.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2}
# The reference's differences, N · M · D, are made this many at a time.
DIFFERENCES = 2**27


def check(run):
    n_rows, count = (20, 9) if run.is_small else (20_011, 515)
    with rbf_torch.backend("triton"):
        for depth, dtype, options in LAYERS:
            for kernel in ("activations", "readout"):
                case = " ".join(map(str, (kernel, f"D={depth}", dtype, *options.items())))
                with run.attempt(case):
                    x, centers = (run.randn(size, depth) + 3 for size in (n_rows, count))
                    tensors = [x, centers, (1 + run.randn(count, 1).abs()) * depth**0.5]
                    tensors += [run.randn(3, count)] if kernel == "readout" else []
                    error = _layer_error([t.to(dtype).requires_grad_() for t in tensors], options)
                    run.record(case, error <= TOLERANCE[dtype], kernel=kernel, error=error)
        for depth, dtype in SEARCHES:
            with run.attempt(case := f"nearest D={depth} {dtype}"):
                error = _search_error(run, run.randn(1, n_rows, depth, dtype=dtype), count)
                run.record(case, error <= TOLERANCE[torch.float32], kernel="nearest", error=error)


def _layer_error(tensors, options):
    """The worst of the output's and the gradients'."""
    out = (functional.rbf if len(tensors) == 3 else functional.rbf_linear)(*tensors, **options)
    grad = torch.randn_like(out)
    out.backward(grad)
    wide, step = [t.detach().double().requires_grad_() for t in tensors], _step(tensors[1])
    parts = []
    for start in range(0, len(out), step):
        part = reference.activations(wide[0][start : start + step], *wide[1:3], **options)
        part = part if len(wide) == 3 else part @ wide[3].T
        part.backward(grad[start : start + step].double())
        parts.append(part.detach())
    pairs = [(out, torch.cat(parts)), *((t.grad, exact.grad) for t, exact in zip(tensors, wide))]
    return _worst([relative_error(*pair) for pair in pairs])


def _search_error(run, x, count):
    """The worst of the distances' and the sums' over two passes, and 1 for a wrong exact label."""
    from rbf_torch.ops.kernels.neighbors.search import ClusterSums, KernelSearch

    origin, weight = x.float().mean(1, keepdim=True), run.randn(*x.shape[:2]).abs()
    search, errors = KernelSearch(x, origin), []
    totals = ClusterSums(search, weight, origin, count)
    for _ in range(2):
        centers = run.randn(1, count, x.shape[2])
        parts = x.split(_step(centers), 1)
        table = torch.cat([reference.squared_distances(part, centers) for part in parts], 1)
        labels, distances = search.quick(centers)
        totals.update(labels)
        sums, _ = totals.compute_totals()
        members = torch.nn.functional.one_hot(labels, count).mT * weight.double()[:, None]
        errors.append(relative_error(sums, members @ (x.double() - origin)))
        errors.append(relative_error(distances, table.amin(2)))
        best_two = table.topk(2, largest=False).indices.movedim(2, 0)
        errors.append(float((search.exact(centers, 2) != best_two).any()))
    return _worst(errors)


def _step(centers):
    return max(DIFFERENCES // centers.numel(), 1)


def _worst(errors):
    # Python's `max` would pass over a NaN.
    return float(torch.tensor(errors).max())
