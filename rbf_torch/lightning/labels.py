"""Whether a loader's targets are classes, and their labels as indices and back."""

from typing import Any

import torch
from torch import Tensor

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, MappedBatches, Source
from rbf_torch.distributed import Group
from rbf_torch.limits import MAX_CLASSES

TASKS = ("auto", "regression", "classification")


def find_classes(source: Source, task: str, group: Group) -> list[Any] | None:
    """The sorted labels of every rank's rows, or `None` for regression."""
    if task == "regression":
        return None
    shares = distributed.gather_results(group, lambda: _own_labels(source, task))
    if None in shares:
        return None
    classes = sorted({label for share in shares for label in share or ()})
    checks.check_nonempty(len(classes))
    return classes


def with_indices(source: Source, classes: list[Any] | None) -> Source:
    """`source`, with its labels replaced by indices into `classes`."""
    if source.full_batch is not None:
        return Source(*indexed(source.full_batch, classes), targets=True)
    return Source(MappedBatches(source, lambda batch: indexed(batch, classes)), targets=True)


def indexed(batch: Batch, classes: list[Any] | None) -> Batch:
    """An unknown label gets −1. Classes that are text come from a table, which gives indices."""
    if classes is None or isinstance(classes[0], str):
        return batch
    assert batch.y is not None
    known = _as_tensor(classes)
    y = batch.y.cpu().contiguous()
    y = y.double() if y.is_floating_point() else y.long()
    index = torch.searchsorted(known, y.to(known.dtype)).clamp(max=len(classes) - 1)
    return batch._replace(y=index.where(known[index] == y, -1).to(batch.y.device))


def labelled(index: Tensor, classes: list[Any]) -> Any:
    """The labels at `index`, `(N,)`: a tensor, or a list if they are text."""
    if isinstance(classes[0], str):
        return [classes[at] for at in index.tolist()]
    return _as_tensor(classes)[index.cpu()]


def _as_tensor(classes: list[Any]) -> Tensor:
    is_whole = not any(isinstance(label, float) for label in classes)
    return torch.tensor(classes, dtype=torch.long if is_whole else torch.float64, device="cpu")


def _own_labels(source: Source, task: str) -> set[Any] | None:
    labels: set[Any] = set()
    for batch in source:
        assert batch.y is not None
        if task == "auto" and (batch.y.is_floating_point() or batch.y.shape[1] > 1):
            return None
        if batch.y.shape[1] > 1:
            raise checks.make_argument_error("y", "one label a row", f"{batch.y.shape[1]} columns")
        labels.update(batch.y.unique().tolist())
        if len(labels) > MAX_CLASSES:
            expected, remedy = f"at most {MAX_CLASSES:,} classes", "Pass task='regression'"
            raise checks.make_argument_error("y", expected, "more", remedy)
    return labels
