"""Validation, checkpoints and early stopping in a run whose length the module decides."""

from typing import Any

from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint


def is_final_validation_skipped(trainer: Any) -> bool:
    """Return whether the run may stop now, in an epoch that `check_val_every_n_epoch` skips."""
    if not (trainer.should_stop and trainer.enable_validation):
        return False
    # `min_epochs` defers the stop to the end of an epoch.
    may_stop = trainer.fit_loop._can_stop_early or trainer.is_last_batch
    return may_stop and (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) != 0


def save_final_checkpoints(trainer: Any) -> None:
    """Pass the final model to each `ModelCheckpoint` whose interval has skipped the last step."""
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, ModelCheckpoint):
            continue
        if callback._should_skip_saving_checkpoint(trainer):
            continue
        metrics = callback._monitor_candidates(trainer)
        is_enabled = (
            callback._every_n_epochs
            or callback._every_n_train_steps
            or callback._train_time_interval
        )
        if is_enabled and (callback.monitor is None or callback.monitor in metrics):
            callback._save_topk_checkpoint(trainer, metrics)
        callback._save_last_checkpoint(trainer, metrics)


def reset_early_stopping(trainer: Any) -> None:
    """Exclude the current validation scores from the `patience` of each `EarlyStopping`."""
    for callback in trainer.callbacks:
        if isinstance(callback, EarlyStopping) and callback.monitor.startswith("val_"):
            # The callback adds one when it checks these scores.
            callback.wait_count = -1
