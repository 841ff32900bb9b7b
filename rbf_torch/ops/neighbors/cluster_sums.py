"""Sums per cluster, for B problems at once."""

import torch
from torch import Tensor

from rbf_torch.ops.precision import cast_to_float64, get_float64_device
from rbf_torch.ops.tiling import make_row_slices

# Up to here a CPU scatters whole columns faster than whole rows: 8 against 24 ns a row at D = 9.
FEW_FEATURES = 24


def sum_by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Sums of `values`, `(B, N)` or `(B, N, D)`, for each of `count` labels, in their own dtype."""
    problems = labels.shape[0]
    if values.ndim == 2:
        return values.new_zeros(problems, count).scatter_add_(1, labels, values)
    depth = values.shape[2]
    if values.is_cpu and depth <= FEW_FEATURES:
        index = labels.unsqueeze(1).expand(-1, depth, -1)
        return values.new_zeros(problems, depth, count).scatter_add_(2, index, values.mT).mT
    flat = values.new_zeros(problems * count, depth)
    return flat.index_add_(0, flat_index(labels, count), values.flatten(0, 1)).view(
        problems, -1, depth
    )


def flat_index(index: Tensor, count: int) -> Tensor:
    """`index`, `(B, n)`, into B tables of `count` rows, as an index into their concatenation."""
    if index.shape[0] == 1:
        return index[0]
    return (index + count * torch.arange(len(index), device=index.device)[:, None]).flatten()


def take(table: Tensor, index: Tensor) -> Tensor:
    """The rows `index`, `(B, n)`, of `table`, `(B, N, D)`."""
    if table.shape[0] == 1 or table.stride(0) == 0:
        rows = table[0].index_select(0, index.flatten())
    else:
        rows = table.flatten(0, 1).index_select(0, flat_index(index, table.shape[1]))
    return rows.view(*index.shape, table.shape[2])


def cluster_mass(labels: Tensor, weight: Tensor | None, count: int) -> Tensor:
    """Total weight per cluster, `(B, k)`. In float64: float32 stops counting at 2²⁴."""
    labels = labels.to(get_float64_device(labels.device))
    one = torch.ones((), dtype=torch.float64, device=labels.device)
    return sum_by_label(
        (one if weight is None else cast_to_float64(weight)).expand(labels.shape), labels, count
    )


def summands(x: Tensor, weight: Tensor | None, origin: Tensor) -> Tensor:
    """`weight · [x − origin, 1]`, `(B, N, D + 1)`, whose `totals` are the sums and the mass."""
    rows = torch.nn.functional.pad(cast_to_float64(x) - origin, (0, 1), value=1.0)
    return rows if weight is None else rows.mul_(cast_to_float64(weight).unsqueeze(2))


def cluster_sums(
    x: Tensor, labels: Tensor, weight: Tensor | None, origin: Tensor, count: int
) -> Tensor:
    """Σ weight · (x − origin) per cluster, `(B, k, D)`, in float64. `origin` is `(B, 1, D)`."""
    problems, n_rows, depth = x.shape
    origin = cast_to_float64(origin)
    labels = labels.to(origin.device)
    sums = origin.new_zeros(problems, count, depth)
    for tile in make_row_slices(n_rows, problems * depth, torch.float64, x.device, at_least=count):
        rows = x[:, tile].to(origin.device).to(torch.float64, copy=True).sub_(origin)
        if weight is not None:
            rows *= cast_to_float64(weight[:, tile, None])
        sums += sum_by_label(rows, labels[:, tile], count)
    return sums


def move_rows(
    sums: Tensor, x: Tensor, old: Tensor, new: Tensor, weight: Tensor | None, origin: Tensor
) -> Tensor:
    """`cluster_sums` for the labels `new`, from those for `old`. Reads only the rows that moved."""
    problems, count, depth = sums.shape
    problem, row = (old != new).nonzero(as_tuple=True)
    if 3 * len(row) > new.numel():
        return cluster_sums(x, new, weight, origin, count)
    origin, flat = cast_to_float64(origin)[:, 0], sums.clone(memory_format=torch.contiguous_format)
    for tile in make_row_slices(len(row), depth, torch.float64, x.device):
        which, where = problem[tile], row[tile]
        moved = x[0].index_select(0, where) if problems == 1 else x[which, where]
        rows = cast_to_float64(moved) - (
            origin if problems == 1 else origin[which.to(origin.device)]
        )
        if weight is not None:
            rows *= cast_to_float64(weight[which, where, None])
        for labels, sign in ((new, 1), (old, -1)):
            index = (labels[which, where] + which * count).to(flat.device)
            if rows.is_cpu and depth <= FEW_FEATURES:
                flat += (
                    sum_by_label(rows[None], index[None], problems * count).reshape(flat.shape)
                    * sign
                )
            else:
                flat.view(-1, depth).index_add_(0, index, rows, alpha=sign)
    return flat


def masked_sums(
    x: Tensor, labels: Tensor, weight: Tensor | None, origin: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """`cluster_sums` without the NaN cells, and the weight behind each sum: `(B, k, D)` twice."""
    problems, n_rows, depth = x.shape
    both = origin.new_zeros(problems, count, 2 * depth)
    for tile in make_row_slices(
        n_rows, 2 * problems * depth, torch.float64, x.device, at_least=count
    ):
        rows = cast_to_float64(x[:, tile]) - origin
        cells = torch.cat([rows.nan_to_num(0.0), ~rows.isnan()], 2)
        if weight is not None:
            cells *= cast_to_float64(weight[:, tile, None])
        both += sum_by_label(cells, labels[:, tile].clamp(min=0).to(both.device), count)
    return both[..., :depth], both[..., depth:]
