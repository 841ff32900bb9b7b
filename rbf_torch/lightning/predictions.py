"""Predictions from every rank, in the order of the rows."""

import os
import pickle
import secrets
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import DistributedSampler, RandomSampler

from rbf_torch import checks, distributed
from rbf_torch.lightning import loaders


class OrderedPredictions(Callback):
    """Joins what `predict_step` returns for one loader, over all batches and ranks.

    `Trainer.predict` gives each rank only its own batches, of every so-many rows.
    """

    def __init__(self) -> None:
        self._predictions: Any = None
        self._batches: list[Any] = []
        self._owner_pid = os.getpid()
        self._renew_transfer_name()

    @property
    def predictions(self) -> Any:
        """A tensor or list with an entry for each row, in order, or a dict or tuple of them.

        After `predict` it is set on every rank, and in the process that launched the ranks.
        """
        path = _get_transfer_path(self._transfer_name)
        if os.getpid() == self._owner_pid and path.exists():
            self._predictions = pickle.loads(path.read_bytes())
            path.unlink()
            self._renew_transfer_name()
        return self._predictions

    @predictions.setter
    def predictions(self, value: Any) -> None:
        if os.getpid() == self._owner_pid:
            _remove_transfer_file(self._transfer_name)
            self._renew_transfer_name()
        self._predictions = value

    def on_predict_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.predictions, self._batches = None, []

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx:
            raise checks.make_argument_error(
                "dataloaders", "one loader", "several", "Predict each in turn"
            )
        self._batches.append(move_data_to_device(outputs, "cpu"))

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.predict_dataloaders
        loader = next(iter(loader.values())) if isinstance(loader, dict) else loader
        loader = loader[0] if isinstance(loader, list | tuple) else loader
        shares = distributed.gather_results(
            loaders.group_of(trainer),
            lambda: (self._batches, _get_sample_indices(loader, len(self._batches))),
        )
        batches = [batch for rank_batches, _ in shares for batch in rank_batches]
        indices = [index for _, rank_indices in shares for index in rank_indices]
        if indices and loader.batch_sampler is None:
            # Without automatic batching, each index selects a whole batch.
            batches, indices = [batches[index] for index in _argsort_unique(indices)], []
        self._batches = []
        self._predictions = _join_batches(batches, indices) if batches else None
        # Under ddp_fork and ddp_spawn no attribute of a callback returns to the main process.
        launcher = trainer.strategy.launcher
        if isinstance(launcher, _MultiProcessingLauncher) and trainer.local_rank == 0:
            path = _get_transfer_path(self._transfer_name)
            path.touch(mode=0o600)
            path.write_bytes(pickle.dumps(self._predictions))

    def _renew_transfer_name(self) -> None:
        """A name is used once, so that nobody else can know it before the file exists."""
        self._transfer_name = f"rbf-torch-predictions-{secrets.token_hex(16)}"
        weakref.finalize(self, _remove_transfer_file, self._transfer_name)


def _get_transfer_path(name: str) -> Path:
    return Path(tempfile.gettempdir(), name)


def _remove_transfer_file(name: str) -> None:
    _get_transfer_path(name).unlink(missing_ok=True)


def _get_sample_indices(loader: Any, batch_count: int) -> list[int]:
    """Return the sort key of each sample that this rank read; none if they are already in order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler or loader, "sampler", None)
    # Lightning wraps the batch sampler of a prediction loader to record these.
    batches = getattr(batch_sampler, "seen_batch_indices", [])[:batch_count]
    indices = [index for batch in batches for index in batch]
    if isinstance(sampler, RandomSampler):
        return indices
    if not isinstance(sampler, DistributedSampler):
        return []
    count = len(indices) if batches else batch_count
    if sampler.dataset is loader.dataset:
        return list(sampler)[:count]
    # It shards a custom sampler, whose order is kept.
    total: int = len(sampler.dataset)  # type: ignore[arg-type]
    return [(sampler.rank + step * sampler.num_replicas) % total for step in range(count)]


def _argsort_unique(indices: list[int]) -> list[int]:
    """Return the position of one occurrence of each index, by increasing index."""
    positions = {index: position for position, index in enumerate(indices)}
    return [positions[index] for index in sorted(positions)]


def _join_batches(batches: list[Any], indices: list[int]) -> Any:
    first = batches[0]
    if isinstance(first, dict):
        return {name: _join_batches([batch[name] for batch in batches], indices) for name in first}
    if isinstance(first, tuple):
        return tuple(_join_batches(list(parts), indices) for parts in zip(*batches))
    rows = torch.cat(batches) if isinstance(first, Tensor) else [e for b in batches for e in b]
    if not indices:
        return rows
    if len(rows) != len(indices):
        expected = f"an entry for each of the {len(indices)} rows"
        remedy = "Return several outputs as a tuple or a dict"
        raise checks.make_argument_error("predict_step", expected, len(rows), remedy)
    order = _argsort_unique(indices)
    return rows[order] if isinstance(rows, Tensor) else [rows[index] for index in order]
