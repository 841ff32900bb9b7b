"""Where the centres go, and an unsolved network on them."""

import copy
import warnings
from typing import Any

import torch
from torch import Generator, Tensor

from rbf_torch import checks
from rbf_torch.batches import Batch, Source
from rbf_torch.cluster.base import Clusterer
from rbf_torch.cluster.kmeans import KMeans
from rbf_torch.cluster.placement import Method, place_centers
from rbf_torch.fitting import tasks
from rbf_torch.fitting.kernel_search import Kernel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.splits import VALIDATION_ROWS, Grouping, find_first_rows
from rbf_torch.nn.layer import RBFLayer
from rbf_torch.nn.network import RBFNetwork

# Up to here every row is a centre. Beyond, the eigendecomposition would dominate the fit.
MAX_CENTERS = 2048
# With more rows than this for each centre, neither the centres nor the best ridge improve.
ROWS_PER_CENTER = 12


def select_centers(
    rows: Batch,
    times: Tensor,
    grouping: Grouping,
    count: int,
    options: Options,
    task: tasks.Task,
    kernel: Kernel,
    generator: Generator,
) -> Tensor:
    """Return the centres that `options` ask for, among shuffled `rows` as `kernel` sees them."""
    if options.has_given_centers:
        checks.check_feature_count("centers", options.centers, len(kernel.scaler.unit))
        return kernel.transform(options.centers.to(rows.x.device))
    method = options.centers
    if isinstance(method, Clusterer):
        # It may take the rows in the order of the data, and its start is in raw units.
        rows, method = rows.take(times.argsort().to(rows.x.device)), copy.deepcopy(method)
        if isinstance(method.init, Tensor):
            method.init = kernel.transform(method.init.to(rows.x.device)).cpu()
    elif grouping.has_duplicates:
        distinct = grouping.find_distinct_rows()
        count = min(count, len(distinct)) if is_auto(options.n_centers) else count
        rows = rows.take(distinct) if count <= len(distinct) else rows
    points = place_by_method(rows, count, method, task, generator)
    if not is_auto(options.n_centers):
        return points
    # Repeated centres are dropped, and the others stay shuffled.
    ids = points.unique(dim=0, return_inverse=True)[1]
    return points[find_first_rows(ids).sort().values]


def place_by_method(
    rows: Batch, count: int, method: Method, task: tasks.Task, generator: Generator
) -> Tensor:
    """Return `count` centres. K-means runs on each class apart, so that a rare one gets some."""
    checks.check_row_count("n_centers", count, len(rows.x))
    if method not in ("kmeans", "random"):
        return _run_placement(rows, count, method, generator)
    if method == "random" or count == len(rows.x):
        return rows.x[:count].clone()
    if task.classes is None or 2 * len(task.classes) > count:
        return _run_kmeans(rows, count, generator)
    # Classes are taken in the order of their first rows, so that their labels have no effect.
    labels = tasks.decode_labels(rows).unique(return_inverse=True)[1]
    order = find_first_rows(labels).argsort()
    counts = _allocate_centers(labels.bincount()[order].cpu(), count).tolist()
    parts = (_run_kmeans(rows.take(labels == c), n, generator) for c, n in zip(order, counts))
    return torch.cat(list(parts))


def make_network(centers: Tensor, output_count: int, **options: Any) -> RBFNetwork:
    """Return a network on `centers` with a readout of zeros. It draws no random numbers."""
    with torch.device("meta"):
        network = RBFNetwork(
            centers.shape[1], len(centers), output_count, dtype=centers.dtype, **options
        )
    zeros = {k: centers.new_zeros(t.shape, dtype=t.dtype) for k, t in network.state_dict().items()}
    network.load_state_dict(zeros, assign=True)
    network.rbf.sigma = options["sigma"]
    network.rbf.set_centers(centers)
    return network


def _allocate_centers(class_sizes: Tensor, center_count: int) -> Tensor:
    """Return the centres for each class: at least one, at most its rows, and otherwise as √rows."""
    limits = class_sizes.clamp(max=center_count)
    class_indices = torch.repeat_interleave(limits)
    rank_in_class = torch.cat([torch.arange(n, device="cpu") for n in limits.tolist()])
    priorities = rank_in_class / class_sizes[class_indices].sqrt()
    selected_indices = priorities.argsort(stable=True)[:center_count]
    return class_indices[selected_indices].bincount(minlength=len(class_sizes))


def _run_kmeans(rows: Batch, count: int, generator: Generator) -> Tensor:
    rows = rows.take(slice(max(ROWS_PER_CENTER * count, VALIDATION_ROWS)))
    if count == len(rows.x):
        return rows.x.clone()
    # From random rows, K-means keeps the centres dense where the rows are. They need to be spread
    # well, not optimally, so a few passes are enough.
    template = KMeans(count, init=rows.x[:count], max_iter=4, algorithm="lloyd")
    return _run_placement(rows, count, template, generator)


def _run_placement(rows: Batch, count: int, method: Method, generator: Generator) -> Tensor:
    with warnings.catch_warnings():
        # Repeated rows give repeated centres, which the solve tolerates.
        warnings.filterwarnings("ignore", "n_clusters is")
        # Outliers have weight 0, but their inputs are valid and may be needed to make up the count.
        weight = (
            rows.weight
            if rows.weight is None
            else rows.weight.where(rows.weight > 0, rows.weight.mean())
        )
        return place_centers(Source(rows.x, None, weight), rows.x[:count], method, generator)


def make_kernel(points: Tensor, basis: Any, sigma: Tensor) -> RBFLayer:
    """Return a fixed layer with one width, whose activations are the kernel at `points`."""
    options = {"sigma_per": "layer", "learn_centers": False, "learn_sigma": False}
    return make_network(points, 1, basis=basis, sigma=sigma, **options).rbf
