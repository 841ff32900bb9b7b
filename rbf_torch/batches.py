"""One way to walk tensors, arrays and loaders: as checked chunks of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbf_torch import checks
from rbf_torch.conversion import convert_to_rows, convert_to_tensor

# Cells in a chunk cut from a tensor: what is checked and moved to the device at a time.
CHUNK_CELLS = 2**23
# A loader's batches are joined up to this many rows, so that its batch size does not set the speed.
CONCATENATED_ROW_COUNT = 2**14
REREADABLE = "batches that can be read more than once"


class Batch(NamedTuple):
    x: Tensor  # (N, D), in the dtype that it came in
    y: Tensor | None = None  # (N, T)
    weight: Tensor | None = None  # (N,)

    def take(self, rows: Tensor | slice) -> "Batch":
        x, y, weight = (part if part is None else part[rows] for part in self)
        assert x is not None
        return Batch(x, y, weight)

    def to(self, device: torch.device) -> "Batch":
        x, y, weight = (part if part is None else move_to_device(part, device) for part in self)
        assert x is not None
        return Batch(x, y, weight)

    def count_weighted_rows(self) -> int:
        """The number of rows whose weight is not zero."""
        return len(self.x) if self.weight is None else int(self.weight.count_nonzero())


def move_to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`, as float32 if it is float64 and the device has none."""
    return (
        x.float().to(device) if device.type == "mps" and x.dtype == torch.float64 else x.to(device)
    )


def concatenate_batches(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    if len({tuple(p if p is None else p.shape[1:] for p in batch) for batch in batches}) > 1:
        raise checks.make_argument_error(
            "data", "batches with the same parts and columns", "mixed batches"
        )
    x, y, weight = (None if parts[0] is None else torch.cat(parts) for parts in zip(*batches))
    assert x is not None
    return Batch(x, y, weight)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not np.isscalar(value)


def _is_one_batch(data: Any, expects_targets: bool) -> bool:
    """Whether a list or tuple of arrays is `(x, y[, weight])`, not several batches or rows."""
    if not (isinstance(data, list | tuple) and 1 <= len(data) <= 3 and _is_array(data[0])):
        return False
    shapes = [tuple(np.shape(part)) for part in data if part is not None]
    if len(shapes) < len(data) or (expects_targets and len(data) > 1):
        return True
    if len({shape[1:] for shape in shapes}) > 1:
        return True
    if isinstance(data, list) or len({shape[:1] for shape in shapes}) > 1:
        return False
    if len(data) > 1 and len(shapes[0]) > 1:
        remedy = "Pass x alone if it is (x, y), or a list if these are batches"
        raise checks.make_argument_error(
            "data", "rows or batches", f"a tuple of like tensors {shapes}", remedy
        )
    return True


def _yields_batches(data: Any, expects_targets: bool) -> bool:
    if isinstance(data, list | tuple):
        first = data[0] if data else None
        if isinstance(first, list | tuple) and first:
            return _is_array(first[0])
        return getattr(first, "ndim", 0) > 1 and not _is_one_batch(data, expects_targets)
    if isinstance(data, torch.utils.data.Dataset):
        return True
    return isinstance(data, Iterable) and not (
        _is_array(data) or isinstance(data, str | Mapping) or hasattr(data, "toarray")
    )


class Source:
    """The rows of a tensor, an array, or anything that yields batches more than once.

    Iterating gives `Batch`es of checked values on the data's own device. `full_batch` holds every
    row when the data is a tensor or an array, and is None for a loader. Without `checks_values`,
    a `full_batch` is not read.
    """

    def __init__(
        self,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        n_features: int | None = None,
        targets: bool = False,
        allow_nan: bool = False,
        allow_nan_targets: bool = False,
        checks_values: bool = True,
    ) -> None:
        self.n_features, self.targets, self.allow_nan = n_features, targets, allow_nan
        self.allow_nan_targets = allow_nan_targets
        self.full_batch: Batch | None = None
        self.leading_shape: tuple[int, ...] = ()
        self._loader: Iterable[Any] = ()
        self._had_rows = False
        if _yields_batches(data, expects_targets=targets and y is None):
            self._loader = _check_loader(data, y, sample_weight)
            return
        if _is_one_batch(data, expects_targets=targets and y is None):
            data, own_y, own_weight = _unpack_batch(data)
            y = own_y if y is None else y
            sample_weight = own_weight if sample_weight is None else sample_weight
        x = convert_to_rows("data", data, n_features)
        self.leading_shape = tuple(x.shape[:-1])
        self.full_batch = self._make_batch(x, y, sample_weight)
        if checks_values:
            self._check_values(self.full_batch, 0)

    def __iter__(self) -> Iterator[Batch]:
        if self.full_batch is not None:
            yield from _split_into_chunks(self.full_batch)
            return
        first_row = 0
        for batch in self._iterate_loader():
            self._check_values(batch, first_row)
            first_row += len(batch.x)
            yield from _split_into_chunks(batch)
        if self._had_rows and not first_row:
            remedy = "Make its __iter__ start again from the first row"
            raise checks.make_argument_error(
                "data", REREADABLE, "ones that were used up by one pass", remedy
            )
        self._had_rows = first_row > 0

    @property
    def n_rows(self) -> int | None:
        """None for a loader, whose length only a pass can tell."""
        return None if self.full_batch is None else len(self.full_batch.x)

    def _iterate_loader(self) -> Iterator[Batch]:
        waiting: list[Batch] = []
        rows = 0
        for item in self._loader:
            x, y, weight = _unpack_batch(item)
            if self.n_features is None and getattr(x, "ndim", 2) < 2:
                # It could be one row, or rows of one feature.
                remedy = "Batch single rows with a DataLoader, or add the feature axis"
                raise checks.make_argument_error(
                    "data", "batches of shape (rows, features)", "flat ones", remedy
                )
            batch = self._make_batch(x, y, weight)
            rows += len(batch.x)
            if rows >= CONCATENATED_ROW_COUNT or rows * batch.x.shape[1] >= CHUNK_CELLS:
                yield concatenate_batches([*waiting, batch])
                waiting, rows = [], 0
            else:
                # A loader may refill the same buffer for its next batch.
                waiting.append(batch.take(torch.arange(len(batch.x), device=batch.x.device)))
        if waiting:
            yield concatenate_batches(waiting)

    def _make_batch(self, data: Any, y: Any, weight: Any) -> Batch:
        x = convert_to_rows("data", data, self.n_features)
        self.n_features = x.shape[-1]
        leading, count = tuple(x.shape[:-1]), x.shape[:-1].numel()
        y = _reshape_per_row("y", y, leading).to(x.device) if self.targets else None
        if weight is not None:
            weight = _reshape_per_row("sample_weight", weight, leading).to(x.device)
            if weight.shape[1] != 1:
                raise checks.make_argument_error(
                    "sample_weight", "one value a row", tuple(weight.shape)
                )
            weight = weight[:, 0] if weight.is_floating_point() else weight[:, 0].float()
        return Batch(x.reshape(count, self.n_features), y, weight)

    def _check_values(self, batch: Batch, first_row: int) -> None:
        # Every read stalls an accelerator, so chunks are searched there only to locate an error.
        if not batch.x.is_cpu and self._is_valid(batch):
            return
        for chunk in _split_into_chunks(batch):
            checks.check_finite("data", chunk.x, first_row=first_row, allow_nan=self.allow_nan)
            if chunk.y is not None:
                checks.check_finite(
                    "y", chunk.y, first_row=first_row, allow_nan=self.allow_nan_targets
                )
            if chunk.weight is not None:
                checks.check_weights(chunk.weight, first_row=first_row)
            first_row += len(chunk.x)

    def _is_valid(self, batch: Batch) -> bool:
        """One reduction of each part and one read. False also if a sum overflows."""
        flags = [checks.sum_values(batch.x, self.allow_nan).isfinite()]
        flags += [checks.sum_values(part).isfinite() for part in batch[1:] if part is not None]
        if batch.weight is not None:
            flags.append((batch.weight >= 0).all())
        return bool(torch.stack(flags).all())


class MappedBatches:
    """`batches` after `change`, as often as they are read."""

    def __init__(self, batches: Iterable[Batch], change: Callable[[Batch], Batch]) -> None:
        self.batches, self.change = batches, change

    def __iter__(self) -> Iterator[Batch]:
        return map(self.change, self.batches)


def _check_loader(data: Any, y: Any, sample_weight: Any) -> Iterable[Any]:
    kind = f"a {type(data).__name__}"
    if isinstance(data, Iterator):
        remedy = "Pass a DataLoader or a list of batches"
        raise checks.make_argument_error("data", REREADABLE, kind, remedy)
    if not isinstance(data, Iterable):
        raise checks.make_argument_error("data", "batches of rows", kind, "Wrap it in a DataLoader")
    for argument, value in (("y", y), ("sample_weight", sample_weight)):
        if value is not None:
            remedy = "Let the loader yield (x, y) or (x, y, weight)"
            raise checks.make_argument_error(
                argument, "None beside a loader", type(value).__name__, remedy
            )
    return data


def _unpack_batch(item: Any) -> tuple[Any, Any, Any]:
    if _is_array(item):
        return item, None, None
    if not isinstance(item, list | tuple) or not 1 <= len(item) <= 3:
        expected = "batches of the form x, (x, y) or (x, y, weight)"
        raise checks.make_argument_error(
            "data", expected, f"a {type(item).__name__} of another form"
        )
    x, y, weight = (*item, None, None)[:3]
    return x, y, weight


def _reshape_per_row(argument: str, value: Any, leading: tuple[int, ...]) -> Tensor:
    """`value`, given as `leading` or `(*leading, T)`, as `(N, T)`."""
    if value is None:
        raise checks.make_argument_error(argument, "targets", None, "Pass y, or batches of (x, y)")
    tensor = convert_to_tensor(argument, value)
    count = torch.Size(leading).numel()
    if tensor.shape in (leading, (count,)):
        return tensor.reshape(count, 1)
    if tensor.shape[:-1] in (leading, (count,)):
        return tensor.reshape(count, tensor.shape[-1])
    raise checks.make_argument_error(
        argument, f"an entry for each of the {count} rows", tuple(tensor.shape)
    )


def _split_into_chunks(batch: Batch) -> Iterator[Batch]:
    step = max(1, CHUNK_CELLS // batch.x.shape[1])
    for start in range(0, len(batch.x), step):
        yield batch.take(slice(start, start + step))
