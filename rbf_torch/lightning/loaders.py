"""Reading a Trainer's loaders so that every row counts once, on one rank or many."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import CombinedLoader
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils import data

from rbf_torch import checks, distributed
from rbf_torch.batches import Batch, MappedBatches, Source, concatenate_batches
from rbf_torch.conversion import convert_to_tensor
from rbf_torch.distributed import Group
from rbf_torch.lightning.tensor_batches import TensorBatches
from rbf_torch.randomness import make_generator

# A DataLoader's pass costs as much as a whole fit in memory, so this much of one is read only once.
MAX_KEPT_BYTES = 2**27


def group_of(trainer: Trainer) -> Group:
    group = dist.group.WORLD if trainer.world_size > 1 else None
    return distributed.bind_device(group, trainer.strategy.root_device)


def as_batch(item: Any, n_features: int, *, targets: bool, allow_nan: bool = False) -> Batch:
    """What a loader yielded, checked and as rows."""
    is_sequence = isinstance(item, list | tuple) and 1 <= len(item) <= 3
    parts = Batch(*item) if is_sequence else item
    batch = Source(parts, n_features=n_features, targets=targets, allow_nan=allow_nan).full_batch
    if batch is None:
        expected = "the form x, (x, y) or (x, y, weight)"
        raise checks.make_argument_error(
            "batch", expected, f"a {type(item).__name__} of another form"
        )
    return batch


def training_loader(trainer: Trainer) -> Any:
    """The loader as the user gave it, before Lightning pads its shards or starts to read it."""
    loader = trainer.fit_loop._data_source.dataloader()
    if isinstance(loader, CombinedLoader | dict) or (
        isinstance(loader, list | tuple) and any(isinstance(p, data.DataLoader) for p in loader)
    ):
        raise checks.make_argument_error(
            "train_dataloaders", "one loader", "several", "Use a ConcatDataset"
        )
    return loader


def own_rows(trainer: Trainer, **form: Any) -> Any:
    """This rank's share of all the training rows, as `data` for the library's `fit` and `solve`.

    `form` holds the options of the `Source` that will read them.
    """
    group = group_of(trainer)
    rows = distributed.run_on_all_ranks(group, lambda: _own_share(trainer))
    loader = training_loader(trainer)
    if isinstance(rows, Batch) or not (_is_indexed(loader) or isinstance(loader, list | tuple)):
        return rows
    kept = distributed.run_on_all_ranks(group, lambda: _kept(Source(rows, **form)))
    return kept if all(distributed.gather_results(group, lambda: kept is not None)) else rows


def as_in_a_step(trainer: Trainer, batch: Any) -> Any:
    """A loader's batch after the hooks that Lightning applies before `training_step`."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def shuffled_batches(trainer: Trainer, seed: int) -> Iterable[Any]:
    """This rank's batches at their usual size, shuffled if the loader allows it."""
    loader = training_loader(trainer)
    if not _reads_every_row(loader):
        return _unless_repeated(trainer, loader)
    share, count = _share(trainer, loader), len(loader.dataset)
    # Equal shares, since synchronised batch normalisation needs every rank in every batch.
    order = torch.randperm(count, generator=make_generator(seed))[: count - count % share.step]
    return _reading(loader, order[share].tolist(), loader.drop_last)


def unpadded_length(loader: Any) -> int | None:
    """How many of this rank's rows come before those that a `DistributedSampler` repeats."""
    samplers = (getattr(part, "sampler", None) for part in (loader, _batch_sampler(loader)))
    for sampler in samplers:
        if isinstance(sampler, data.DistributedSampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return None


def _own_share(trainer: Trainer) -> Any:
    loader, is_raw = training_loader(trainer), not _has_batch_hooks(trainer)
    if is_raw and isinstance(loader, TensorBatches):
        return Batch(*loader.own_rows())
    if _reads_every_row(loader):
        # Consecutive rows, so that the ranks' rows together are in the order of the data.
        stride, count = _share(trainer, loader), len(loader.dataset)
        share = slice(*(count * rank // stride.step for rank in (stride.start, stride.start + 1)))
        if is_raw and (tensors := _tensors_behind(loader)):
            return Batch(*(tensor[share] for tensor in tensors))
        loader = _reading(loader, range(len(loader.dataset))[share], drop_last=False)
    else:
        loader = _unless_repeated(trainer, loader)
    return loader if is_raw else MappedBatches(loader, partial(as_in_a_step, trainer))


def _tensors_behind(loader: Any) -> tuple[Tensor, ...] | None:
    """The rows of a plain `TensorDataset`, or of a part of one such as `random_split` makes."""
    is_part = type(loader.dataset) is data.Subset
    whole = loader.dataset.dataset if is_part else loader.dataset
    is_stock = type(whole) is data.TensorDataset and loader.collate_fn is data.default_collate
    if not is_stock or len(whole.tensors) > len(Batch._fields):
        return None
    if not is_part:
        return whole.tensors
    fits = sum(tensor.nbytes for tensor in whole.tensors) <= MAX_KEPT_BYTES
    return whole[convert_to_tensor("indices", loader.dataset.indices).long()] if fits else None


def _kept(source: Source) -> Batch | None:
    """Every row, or None if there are too many or none."""
    batches, size = [], 0
    for batch in source:
        size += sum(part.nbytes for part in batch if part is not None)
        if size > MAX_KEPT_BYTES:
            return None
        # A loader may refill the same buffer for its next batch.
        batches.append(batch.take(torch.arange(len(batch.x), device=batch.x.device)))
    return concatenate_batches(batches) if batches else None


def _is_indexed(loader: Any) -> bool:
    is_loader = isinstance(loader, data.DataLoader)
    return is_loader and not isinstance(loader.dataset, data.IterableDataset)


def _has_batch_hooks(trainer: Trainer) -> bool:
    owners = filter(None, (trainer.lightning_module, getattr(trainer, "datamodule", None)))
    hooks = ("on_before_batch_transfer", "on_after_batch_transfer")
    return any(is_overridden(hook, owner) for owner in owners for hook in hooks)


def _batch_sampler(loader: Any) -> Any:
    return getattr(loader, "batch_sampler", None)


def _reads_every_row(loader: Any) -> bool:
    """Whether an epoch of `loader`, over all ranks, is its data set in some order."""
    if type(loader) is not data.DataLoader or type(_batch_sampler(loader)) is not data.BatchSampler:
        return False
    sampler = _batch_sampler(loader).sampler
    if loader.batch_size is None or not _is_indexed(loader):
        return False
    if type(sampler) is data.DistributedSampler:
        return sampler.dataset is loader.dataset
    is_plain = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler and not sampler.replacement
    )
    return is_plain and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]


def _is_on_every_rank(trainer: Trainer, loader: Any) -> bool:
    """Whether each rank holds all the rows, for Lightning to share out."""
    return (
        trainer.world_size > 1
        and trainer._accelerator_connector.use_distributed_sampler
        and _is_indexed(loader)
        and unpadded_length(loader) is None
    )


def _share(trainer: Trainer, loader: Any) -> slice:
    if isinstance(loader.sampler, data.DistributedSampler):
        return slice(loader.sampler.rank, None, loader.sampler.num_replicas)
    if _is_on_every_rank(trainer, loader):
        return slice(trainer.global_rank, None, trainer.world_size)
    return slice(0, None, 1)


def _unless_repeated(trainer: Trainer, loader: Any) -> Any:
    """Ranks may draw different rows from a custom sampler, so the first one reads for all."""
    is_repeat = _is_on_every_rank(trainer, loader) and not trainer.is_global_zero
    return _reading(loader, [], drop_last=False) if is_repeat else loader


def _reading(loader: Any, indices: Iterable[int], drop_last: bool) -> Iterable[Any]:
    return data.DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=indices,
        drop_last=drop_last,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        persistent_workers=loader.persistent_workers,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
    )
