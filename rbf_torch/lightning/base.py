"""What a module needs of Lightning when its model comes from the data and may have no gradients."""

import copy
import json
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.model_helpers import _restricted_classmethod
from torch import Tensor, nn
from torchmetrics import Metric

from rbf_torch import checks, storage
from rbf_torch.batches import Batch, move_to_device
from rbf_torch.cluster.state import FLOAT64_BUFFER_NAMES
from rbf_torch.lightning import stopping
from rbf_torch.lightning.checkpoints import AtomicCheckpointIO, is_local_path, plain_arguments
from rbf_torch.lightning.data import TableDataModule
from rbf_torch.lightning.evaluation import Evaluation

# The checkpoint's entry that names the module's class.
MODULE_KEY = "rbf_torch_module"
# The state dict's entry that says which models it holds, as JSON in a tensor of bytes.
LAYOUT_KEY = "layout"
LOSS = "train_loss"
LOGGING: dict[str, Any] = {"prog_bar": True, "sync_dist": True, "add_dataloader_idx": False}


class FittedModule(LightningModule):
    """A module that makes its `model` from all the training rows before the first step.

    That happens in `configure_optimizers`, the one hook that comes after a checkpoint is loaded and
    before the optimizer exists. If there is nothing to train, the module takes one idle step on
    `anchor` and stops: Lightning writes no checkpoint at step 0, and DDP needs a parameter.

    Attributes:
        table: The state of the `TableDataModule` that it was fitted on, if any.
        predicts_columns: Whether `predict_step` returns `columns` rather than the prediction alone.
    """

    model: Any
    needs_target = True
    _are_optimizers_stale = False
    # The Trainer's `check_val_every_n_epoch`, while it is overridden for a final validation.
    _validation_interval: int | None = None

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        # `save_hyperparameters` would look at the raw arguments, which may be arrays.
        self._set_hparams(plain_arguments(arguments))
        self._hparams_initial, self._log_hyperparams = copy.deepcopy(self.hparams), True
        self.anchor = nn.Parameter(torch.zeros(()))
        self.table: dict[str, Any] | None = None
        self.predicts_columns = False
        self._evaluation: Evaluation | None = None

    @_restricted_classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Lightning, but a corrupt local file raises a `ValueError` that names it."""
        if is_local_path(checkpoint_path):
            checkpoint_path = storage.read_verified(checkpoint_path)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @property
    def is_fitted(self) -> bool:
        """Whether there is a model, from a Trainer or a checkpoint."""
        raise NotImplementedError

    def columns(self, x: Tensor) -> dict[str, Any]:
        """All that the model can say of the rows `x`, `(N, D)`, by name; `prediction` first."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        """The model on rows `(*, D)`: outputs `(*, T)`, or a clusterer's labels `(*,)`."""
        return self._fitted_model()(x)

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        if self.trainer.precision in ("16-true", "bf16-true"):
            remedy = "It would round the raw rows before they are scaled"
            expected = "32, 64 or a mixed one"
            raise checks.make_argument_error("precision", expected, self.trainer.precision, remedy)
        if stage == "fit" and (kind := self._averaging_callback()):
            remedy = "It copies the module before the model exists, so remove it"
            raise checks.make_argument_error("callbacks", "no weight averaging", kind, remedy)
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = AtomicCheckpointIO()
        if self.device.type == "mps":
            self.float()

    def configure_optimizers(self) -> Any:
        trainer = self.trainer
        resumes = self.is_fitted and (trainer.ckpt_path is not None or trainer.global_step > 0)
        self._start(resumes)
        tables = getattr(trainer, "datamodule", None)
        self._attach_table(tables.state_dict() if isinstance(tables, TableDataModule) else None)
        self._match_anchor()
        self.train()
        optimizer, schedule = self._optimizer()
        # A fused optimizer unscales gradients itself, and Lightning then refuses to clip them.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        self._are_optimizers_stale = False
        self._trained = [p for group in optimizer.param_groups for p in group["params"]]
        if isinstance(trainer.strategy, DDPStrategy):
            self._wrap_again(trainer.strategy)
        schedules = [] if schedule is None else [{"scheduler": schedule, "interval": "step"}]
        return [optimizer], schedules

    def on_train_start(self) -> None:
        # A learning-rate or batch-size finder has restored a checkpoint, which replaces the models.
        if self._are_optimizers_stale:
            self.trainer.strategy.setup_optimizers(self.trainer)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        rows = self._as_batch(batch, scored=True)
        with torch.no_grad():
            loss = self._compute_loss(rows._replace(x=move_to_device(rows.x, self.anchor.device)))
        self.log(LOSS, loss, prog_bar=True, batch_size=len(rows.x))
        # DDP waits for a gradient of every parameter that it knows.
        return torch.stack([parameter.flatten()[:0].sum() for parameter in self._trained]).sum()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Stop here rather than in `training_step`, which may only accumulate gradients."""
        super().optimizer_step(*args, **kwargs)
        if self._advance():
            self.trainer.should_stop = True

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if stopping.is_final_validation_skipped(self.trainer):
            self._validation_interval = self.trainer.check_val_every_n_epoch
            self.trainer.check_val_every_n_epoch = 1

    def on_validation_start(self) -> None:
        self._restore_validation_interval()

    def on_train_epoch_end(self) -> None:
        self._restore_validation_interval()

    def on_train_end(self) -> None:
        stopping.save_final_checkpoints(self.trainer)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        x = move_to_device(self._as_batch(batch, scored=False).x, self.anchor.device)
        return self.columns(x) if self.predicts_columns else self._predict(x)

    def on_validation_epoch_start(self) -> None:
        self._evaluation = Evaluation(self.trainer.val_dataloaders, self._new_metrics)

    def on_test_epoch_start(self) -> None:
        self._evaluation = Evaluation(self.trainer.test_dataloaders, self._new_metrics)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        description = storage.describe(self._fitted_model(), "model.")
        checkpoint[storage.KEY] = description | {"training": False}
        checkpoint[MODULE_KEY] = type(self).__name__

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.device.type == "mps":
            state = checkpoint["state_dict"]
            for key, tensor in state.items():
                if tensor.dtype == torch.float64 and not key.endswith(FLOAT64_BUFFER_NAMES):
                    state[key] = tensor.float()

    def _start(self, resumes: bool) -> None:
        """Makes the model, the same on every rank, unless the run `resumes`."""
        raise NotImplementedError

    def _optimizer(self) -> tuple[torch.optim.Optimizer, Any]:
        return torch.optim.SGD([self.anchor], lr=0.0), None

    def _advance(self) -> bool:
        """Account for one optimizer step, and return whether the fit is complete."""
        return True

    def _compute_loss(self, batch: Batch) -> float:
        """Return the `train_loss` of the finished model on `batch`, over all ranks."""
        raise NotImplementedError

    def _as_batch(self, item: Any, scored: bool) -> Batch:
        raise NotImplementedError

    def _predict(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _new_metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def _metric_inputs(self, batch: Batch) -> tuple[Any, ...]:
        raise NotImplementedError

    def _layout(self) -> dict[str, Any]:
        """Plain values from which `_rebuild` makes the children that a state dict fills."""
        return {"table": self.table}

    def _rebuild(self, layout: dict[str, Any], state: dict[str, Tensor]) -> None:
        self._attach_table(layout["table"])

    def _attach_table(self, table: dict[str, Any] | None) -> None:
        self.table = table

    @property
    def _wished_dtype(self) -> torch.dtype | None:
        """Float64 if the module was cast to it. Otherwise the data decides."""
        return torch.float64 if self.dtype == torch.float64 else None

    def _fitted_model(self) -> Any:
        if not self.is_fitted:
            raise checks.NotFittedError.of(self, "Fit it with a Trainer, or load a checkpoint")
        return self.model

    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        """Rows are checked where they are, and moved by code that knows MPS has no float64.

        Overriding the hook itself would draw a warning beside any data module.
        """
        if hook_name == "transfer_batch_to_device":
            return args[0]
        return super()._call_batch_hook(hook_name, *args)

    def _averaging_callback(self) -> str | None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        kinds = WeightAveraging | StochasticWeightAveraging
        return next((type(c).__name__ for c in callbacks if isinstance(c, kinds)), None)

    def _restore_validation_interval(self) -> None:
        if self._validation_interval is not None:
            self.trainer.check_val_every_n_epoch = self._validation_interval
            self._validation_interval = None

    def _match_anchor(self) -> None:
        """So that every parameter has the model's dtype."""
        if self.is_fitted:
            like = next(t for t in self.model.buffers() if t.is_floating_point())
            self.anchor.data = self.anchor.data.to(like.dtype)

    def _wrap_again(self, strategy: DDPStrategy) -> None:
        """DDP wrapped the module before the model existed. Only trained tensors concern it."""
        trained = set(map(id, self._trained))
        named = (*self.named_parameters(), *self.named_buffers())
        ignored = [name for name, tensor in named if id(tensor) not in trained]
        # Its reducer spells the name of a top-level parameter with a leading dot.
        ignored += [".anchor"] * ("anchor" in ignored)
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            self, ignored
        )
        strategy.model = self
        strategy.configure_ddp()

    def _evaluate(self, item: Any, index: int) -> None:
        assert self._evaluation is not None
        batch = self._evaluation.unrepeated(self._as_batch(item, scored=True), index)
        inputs = self._metric_inputs(batch._replace(x=move_to_device(batch.x, self.anchor.device)))
        self._evaluation.update(index, *inputs, batch.weight)

    def _log_scores(self, stage: str) -> None:
        assert self._evaluation is not None
        for name, score in self._evaluation.scores().items():
            self.log(f"{stage}_{name}", score, **LOGGING)
        self._evaluation = None

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = bytearray(json.dumps(self._layout()).encode())
        destination[prefix + LAYOUT_KEY] = torch.frombuffer(text, dtype=torch.uint8).clone()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Torch loads a parent before its children, so they can be made here."""
        own = {key: value for key, value in state_dict.items() if key != prefix + LAYOUT_KEY}
        if len(own) < len(state_dict):
            layout = json.loads(state_dict[prefix + LAYOUT_KEY].cpu().numpy().tobytes())
            self._rebuild(layout, {key.removeprefix(prefix): value for key, value in own.items()})
            self._match_anchor()
            self._are_optimizers_stale = True
        super()._load_from_state_dict(own, prefix, *args)
