"""The bounded sample of the data on which the pipeline makes its choices."""

from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from rbf_torch import checks
from rbf_torch.batches import Batch, Source
from rbf_torch.distributed import Group
from rbf_torch.fitting import tasks
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.ops.precision import get_float64_device
from rbf_torch.sampling import sample_rows
from rbf_torch.solvers.leave_one_out import is_negligible

# The sample's inputs, and a classifier's targets, stay within a few hundred megabytes.
MAX_ROWS, MAX_CELLS = 2**19, 2**26
# Float64 data gets a float64 model up to this many rows, where that costs next to nothing.
FLOAT64_ROWS = 400


class Sample(NamedTuple):
    """The same on every rank."""

    rows: Batch  # raw, on the CPU, and in the order of the data
    group_ids: Tensor | None  # (n,), if the user gave groups
    like: Tensor  # empty, with the dtype and device of the model
    row_count: int  # of all the data, without those in the sample whose weight is negligible
    total_weight: float  # an estimate for all the data


def draw_sample(
    source: Source,
    options: Options,
    classes: list[Any] | None,
    generator: Generator,
    *,
    group_ids: Tensor | None = None,
    device: Any = None,
    dtype: torch.dtype | None = None,
    process_group: Group = None,
) -> Sample:
    """Read `source` once. `group_ids` has an integer for each row of this rank's `full_batch`."""
    size = MAX_ROWS
    if classes is not None:
        if len(classes) < 2:
            raise checks.make_argument_error("y", "at least two classes", f"{len(classes)} class")
        tasks.check_class_count(len(classes))
        size = min(size, 2 * MAX_CELLS // len(classes))
    batches = source if group_ids is None else _append_column(source, group_ids)
    rows, row_count = sample_rows(batches, size, generator, process_group, MAX_CELLS)
    total_weight = row_count * (1.0 if rows.weight is None else float(rows.weight.double().mean()))
    is_count_fixed = not (is_auto(options.n_centers) or options.has_given_centers)
    min_row_count = options.n_centers if is_count_fixed else 0
    checks.check_row_count("n_centers", min_row_count, len(rows.x))
    # Rows that have no effect on the solve should not place centres or set ranges either.
    if rows.weight is not None and (mask := ~is_negligible(rows.weight)).sum() >= min_row_count:
        rows, row_count = rows.take(mask), row_count - int((~mask).sum())
    if group_ids is not None:
        assert rows.y is not None and source.full_batch is not None
        y: Any = source.full_batch.y
        group_ids = rows.y[:, -1].long()
        rows = rows._replace(y=rows.y[:, :-1].to(y.dtype))
    if device is None:
        device = "cpu" if source.full_batch is None else source.full_batch.x.device
    device = torch.device(device)
    dtype = checks.check_floating_dtype(dtype) or _select_dtype(rows, row_count, options, device)
    like = torch.empty(0, dtype=dtype, device=device)
    return Sample(rows, group_ids, like, row_count, total_weight)


def _append_column(source: Source, column: Tensor) -> Source:
    """Return `source` with `column` after its targets, so that it is sampled with them."""
    assert source.full_batch is not None
    x, y, weight = source.full_batch.to(torch.device("cpu"))
    assert y is not None
    y = torch.cat([y.double(), column.cpu().double()[:, None]], 1)
    return Source(x, y, weight, targets=True, checks_values=False)


def _select_dtype(
    rows: Batch, row_count: int, options: Options, device: torch.device
) -> torch.dtype:
    if get_float64_device(device) != device:
        return torch.float32
    assert rows.y is not None
    extremes = [torch.stack(part.aminmax(dim=0)).double() for part in (rows.x, rows.y)]
    magnitudes = torch.cat(extremes, 1).abs().amax(0)
    # Float32 has to hold the square of a column's scale, and of its inverse.
    if (magnitudes[magnitudes > 0].square().log2().abs() > 126).any():
        return torch.float64
    # Unscaled rows keep their offset, which float32 centres might not hold.
    prefers_float64 = row_count <= FLOAT64_ROWS or not options.scale
    return torch.float64 if rows.x.dtype == torch.float64 and prefers_float64 else torch.float32
