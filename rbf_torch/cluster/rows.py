"""The rows of a clustering job: kept on the device where they fit, and streamed otherwise."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Generator, Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, Source
from rbf_torch.cluster.weights import (
    WeightSummary,
    compact_problems,
    drop_zero_weight_rows,
    normalize_weights,
    summarize_weights,
)
from rbf_torch.distributed import Group
from rbf_torch.ops.neighbors.cluster_sums import take
from rbf_torch.ops.neighbors.metrics import unit_rows
from rbf_torch.ops.precision import cast_to_float64, get_compute_dtype, promote_to_float
from rbf_torch.ops.tiling import fits_on, make_row_slices
from rbf_torch.sampling import sample_rows

# Rows that the origin of the distances is taken from. Any point amid the data will do.
ORIGIN_ROWS = 1024
# The data has to span this many steps of the centres' dtype.
MIN_STEPS = 16


class Points(NamedTuple):
    """Rows of B problems."""

    x: Tensor  # (B, N, D)
    weight: Tensor | None  # (B, N)

    def problems(self, index: Tensor) -> "Points":
        x = self.x[:1].expand(len(index), -1, -1) if self.x.stride(0) == 0 else self.x[index]
        return Points(x, None if self.weight is None else self.weight[index])

    def rows(self, index: Tensor) -> "Points":
        return Points(
            take(self.x, index), None if self.weight is None else self.weight.gather(1, index)
        )

    def repeated(self, times: int) -> "Points":
        """Every problem `times` times over. A single problem's rows are not copied."""
        if times == 1:
            return self
        return self.problems(
            torch.arange(len(self.x), device=self.x.device).repeat_interleave(times)
        )

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weight is None else values * self.weight.to(values.device)


class Rows:
    """Iterates over `Points`. `resident` holds all of this rank's rows if they stay on the device.

    `sample` is what seeding sees: every row where that is possible, and a uniform sample of a
    stream or of all ranks otherwise.
    """

    def __init__(
        self,
        sample: Points,
        dtype: torch.dtype,
        resident: Points | None,
        stream: Callable[[], Iterator[Points]] | None = None,
        n_rows: int | None = None,
        group: Group = None,
        allow_nan: bool = False,
    ) -> None:
        self.sample, self.resident, self.group, self._stream = sample, resident, group, stream
        self.n_rows = sample.x.shape[1] if n_rows is None else n_rows
        self.dtype, self.device = get_compute_dtype(dtype), sample.x.device
        probes = sample.x[:, :: max(sample.x.shape[1] // ORIGIN_ROWS, 1)]
        if allow_nan:
            self.origin = probes.to(self.dtype).nanmean(1, keepdim=True).nan_to_num(0.0)
        else:
            self.origin = probes.to(self.dtype).mean(1, keepdim=True)
        self._probes, self._allow_nan, self.is_on_sphere = probes, allow_nan, False

    @cached_property
    def extents(self) -> npt.NDArray[np.float64]:
        """Each problem's largest difference of a coordinate among some rows, `(B,)`."""
        probes = promote_to_float(self._probes)
        differences = probes - probes[:, :1]
        if self._allow_nan:
            differences.nan_to_num_(0.0)
        return differences.abs_().amax((1, 2)).cpu().double().numpy()

    def checked(self) -> "Rows":
        """Refuses rows whose differences the centres' dtype would lose."""
        extent, info = float(self.extents.max()), torch.finfo(self.dtype)
        if 0 < extent < (least := info.tiny**0.4):
            remedy = "Scale the data up, or use float64"
            raise checks.make_argument_error(
                "data", f"a spread of at least {least:.0e}", f"{extent:.0e}", remedy
            )
        if promote_to_float(self._probes[:0]).dtype.itemsize > self.dtype.itemsize:
            offset = float(self.origin.abs().max())
            if 0 < extent < MIN_STEPS * info.eps * offset:
                received = f"a spread of {extent:g} at an offset of {offset:.3g}"
                remedy = "Subtract the offset, or use dtype=torch.float64"
                raise checks.make_argument_error(
                    "data", f"rows that {self.dtype} can tell apart", received, remedy
                )
        return self

    @classmethod
    def of(cls, points: Points, dtype: torch.dtype) -> "Rows":
        return cls(points, dtype, points)

    def __iter__(self) -> Iterator[Points]:
        if self.resident is None:
            assert self._stream is not None
            return self._stream()
        return iter([self.resident] if self.resident.x.shape[1] else [])

    @property
    def is_whole(self) -> bool:
        """Whether the sample is all the rows, here and now."""
        return self.sample is self.resident

    def mapped(self, change: Callable[[Points], Points]) -> "Rows":
        sample = change(self.sample)
        resident = sample if self.is_whole else self.resident and change(self.resident)
        stream = self._stream
        rows = Rows(
            sample,
            self.dtype,
            resident,
            stream and (lambda: map(change, stream())),
            self.n_rows,
            self.group,
            self._allow_nan,
        )
        rows.is_on_sphere = self.is_on_sphere
        return rows

    def part(self, points: Points, n_rows: int) -> "Rows":
        """This rank's share of a batch of `n_rows`, with the same origin and process group."""
        part = copy.copy(self)
        part.resident, part.n_rows = points, n_rows
        return part

    def on_sphere(self) -> "Rows":
        rows = self.mapped(lambda points: points._replace(x=unit_rows(points.x)))
        rows.is_on_sphere = True
        return rows

    def variance(self) -> Tensor:
        """The weighted variance of a feature, averaged over features, `(B,)`. Takes one pass."""
        sums = cast_to_float64(torch.zeros_like(self.origin[:, 0]))
        mass, squares = sums.new_zeros(2, len(sums))
        with distributed.all_reduce_sum(self.group, sums, mass, squares):
            for x, weight in self:
                for tile in make_row_slices(x.shape[1], len(x) * x.shape[2], self.dtype, x.device):
                    part = Points(
                        (x[:, tile] - self.origin), weight if weight is None else weight[:, tile]
                    )
                    lengths = cast_to_float64(torch.linalg.vector_norm(part.x, dim=2))
                    squares += part.weighted(lengths.square()).sum(1)
                    mass += part.weighted(torch.ones_like(lengths)).sum(1)
                    sums += cast_to_float64(part.weighted(part.x.movedim(2, 0)).sum(2).T)
        return ((squares - sums.square().sum(1) / mass) / mass / sums.shape[1]).clamp(min=0)


class GatheredRows(NamedTuple):
    rows: Rows  # without those of weight 0, and with weights in units of `weights.mean`
    dtype: torch.dtype  # of the centres
    weights: WeightSummary  # of these rows and the earlier ones


def gather_rows(
    source: Source,
    placement: Callable[[Tensor], tuple[torch.device, torch.dtype]],
    sample_size: int,
    generator: Generator,
    group: Group,
    batched: bool = False,
    earlier_weights: WeightSummary | None = None,
) -> GatheredRows:
    """Prepare the rows of `source` for the device and dtype that `placement` selects."""
    whole = source.full_batch
    problem_count = source.leading_shape[0] if batched else 1

    def make_points(batch: Batch) -> Points:
        # Uniform weights take the unweighted code path, and so give exactly its result.
        weight = None if is_unweighted else normalize_weights(batch, weights)
        x, _, weight = Batch(batch.x, None, weight).to(device)
        shape = problem_count, len(x) // problem_count
        return Points(x.reshape(*shape, x.shape[1]), None if weight is None else weight.view(shape))

    is_resident = False
    if whole is not None and group is None:
        checks.check_nonempty(len(whole.x))
        device, dtype = placement(whole.x)
        is_resident = batched or fits_on(device, whole.x)
    if is_resident:
        assert whole is not None
        summary = summarize_weights(whole, problem_count)
        # A resumed fit can leave some of its problems unchanged.
        required_count = (
            summary.row_count.min() if earlier_weights is None else summary.row_count.max()
        )
        checks.check_nonempty(int(required_count), weighted=True)
        sample = compact_problems(whole, summary)
    else:
        first_pass = _FirstPass(source)
        sample = sample_rows(first_pass, sample_size, generator, group).rows
        summaries = distributed.gather_results(group, lambda: first_pass.summary)
        summary = reduce(WeightSummary.merge, summaries)
        device, dtype = placement(sample.x[:0].to(first_pass.device))
    weights = summary if earlier_weights is None else earlier_weights.merge(summary)
    row_count = int(summary.row_count.min())
    has_padding = row_count < summary.row_count.max()
    is_unweighted = summary.is_uniform and not has_padding and (summary.mean == weights.mean).all()

    def stream_points() -> Iterator[Points]:
        return (make_points(batch) for batch in map(drop_zero_weight_rows, source) if len(batch.x))

    points = make_points(sample)
    resident = points if is_resident else None
    if not is_resident and whole is not None and fits_on(device, whole.x):
        resident = make_points(drop_zero_weight_rows(whole))
    stream = None if is_resident else stream_points
    rows = Rows(points, dtype, resident, stream, row_count, group, source.allow_nan)
    return GatheredRows(rows.checked(), dtype, weights)


class _FirstPass:
    """Yields a source's rows for sampling, and records their device and their weights."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.device = (
            torch.device("cpu") if source.full_batch is None else source.full_batch.x.device
        )
        self.summary = summarize_weights(Batch(torch.empty(0, 0, device="cpu")))

    def __iter__(self) -> Iterator[Batch]:
        batch = None
        for batch in self.source:
            self.device = batch.x.device
            self.summary = self.summary.merge(summarize_weights(batch))
            # The sampler draws a random key for every row, so a row of weight 0 would shift them.
            if len((positive := drop_zero_weight_rows(batch)).x):
                yield positive
        if batch is not None and not self.summary.row_count.any():
            yield batch  # so that the sampler reports zero weights, not empty data
