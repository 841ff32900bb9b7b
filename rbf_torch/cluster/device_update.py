"""`OnlineKMeans.partial_fit` on a tensor, with all of its bookkeeping on the device."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, Source, move_to_device
from rbf_torch.cluster.base import check_no_overflow
from rbf_torch.cluster.rows import Points, Rows
from rbf_torch.cluster.state import FIRST_CLUSTER, ITERATION_COUNT
from rbf_torch.distributed import Group
from rbf_torch.ops.dispatch import can_check_values
from rbf_torch.ops.neighbors.metrics import compute_assigned_distances, nearest_without_sync
from rbf_torch.ops.precision import (
    cast_to_float64,
    get_compute_dtype,
    get_float64_device,
    without_autocast,
)

if TYPE_CHECKING:
    from rbf_torch.cluster.kmeans import OnlineKMeans


def update_on_device(model: "OnlineKMeans", data: Tensor, sample_weight: Any, group: Group) -> None:
    """Take one pass. Where values cannot be read, invalid rows are skipped instead of refused."""
    device, dtype = model._select_placement(data)
    checks_values, group = can_check_values(device), distributed.bind_device(group, device)
    feature_count = model.centers.shape[-1]
    source = distributed.run_on_all_ranks(
        group if checks_values else None,
        lambda: Source(
            data, None, sample_weight, n_features=feature_count, checks_values=checks_values
        ),
    )
    assert source.full_batch is not None
    batch = source.full_batch.to(device)
    if group is None:
        checks.check_nonempty(len(batch.x))
    # Inference mode takes a quarter off the cost of a small operation.
    with without_autocast(device), torch.inference_mode():
        running = model._projected(model._get_running_centers().to(get_float64_device(device)))
        old_statistics = model.statistics[0].to(running.device, torch.float64)
        filler = running[0, :1].to(get_compute_dtype(dtype)).to(device)
        x, weight = _replace_invalid_rows(batch, filler, checks_values)
        iteration_count, old_count, old_mean = old_statistics[ITERATION_COUNT:FIRST_CLUSTER]
        count, total = distributed.sum_tensors(group, (weight > 0).sum().double(), weight.sum())
        has_rows, row_count = count > 0, old_count + count
        mean = torch.where(
            has_rows, old_mean * (old_count / row_count) + total / row_count, old_mean
        )
        rows = Rows.of(Points(x[None], move_to_device(weight[None] / mean, device)), dtype)
        rows = model._partition(rows.checked() if checks_values and group is None else rows).rows
        mass = old_statistics[None, FIRST_CLUSTER:] * (old_mean / mean)
        running, mass = model._run_pass(rows, running, mass, iteration_count, group=group)
        centers = running.to(dtype).to(device)
        labels, inertia = _score_rows(batch, weight, centers, model.metric)
        (inertia,) = distributed.sum_tensors(group, inertia)
        summary = torch.stack([inertia, iteration_count + 1, row_count, mean])
        statistics = torch.where(has_rows, torch.cat([summary, mass[0]]), old_statistics)
        if checks_values:
            checksum = cast_to_float64(centers).sum() + inertia / mean
            check_no_overflow(checksum.numpy(), dtype)
    model._store_state(centers, running, statistics[None], labels.view(source.leading_shape))


def _replace_invalid_rows(batch: Batch, filler: Tensor, is_checked: bool) -> tuple[Tensor, Tensor]:
    """Return at least one row, and float64 weights. A row without weight becomes `filler`."""
    x, _, weight = batch
    if not len(x):
        return filler, cast_to_float64(filler.new_zeros(1))
    if weight is None and is_checked:
        return x, cast_to_float64(filler.new_ones(len(x)))
    is_valid = x.isfinite().all(1)
    if weight is not None:
        is_valid &= (weight > 0) & weight.isfinite()
    weight = is_valid if weight is None else torch.where(is_valid, weight, 0.0)
    return torch.where(is_valid[:, None], x, filler), cast_to_float64(weight)


def _score_rows(
    batch: Batch, weight: Tensor, centers: Tensor, metric: str
) -> tuple[Tensor, Tensor]:
    """Return the labels, `(1, N)`, and the inertia."""
    x = batch.x[None]
    if not x.numel():
        return x.new_empty(1, 0, dtype=torch.long), weight.sum()
    labels = nearest_without_sync(x, centers, metric, False)
    costs = compute_assigned_distances(x, centers, labels, metric, False)[0]
    costs = costs.square() if metric == "euclidean" else costs
    return labels, torch.where(weight > 0, costs, 0.0) @ weight
