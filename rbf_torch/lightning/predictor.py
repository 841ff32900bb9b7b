"""The fitting pipeline, with its gradient steps under a Trainer."""

import copy
import math
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelSummary, ProgressBar
from torch import Tensor
from torchmetrics import Metric

from rbf_torch import checks, distributed, storage
from rbf_torch.batches import Batch, Source
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options
from rbf_torch.fitting.pipeline import FitPipeline, TrainingState
from rbf_torch.lightning import labels, loaders, stopping
from rbf_torch.lightning.base import LOSS, FittedModule
from rbf_torch.lightning.data import TableDataModule
from rbf_torch.lightning.metrics import ClassificationScores, RegressionScores
from rbf_torch.randomness import check_seed, draw_seed

# `model` is brought up to date this often, and before each validation. That costs a few steps.
UPDATE_STEPS = 100
MODELS = ("model", "closed_form", "candidate")


class RBFModule(FittedModule):
    """Regression or classification by the pipeline of `RBFRegressor` and `RBFClassifier`.

    The closed-form fit comes first, from every training row. The Trainer then takes the gradient
    steps, if there are any, and stops when they are done. A lower limit of its own shortens them.

    Args:
        task: `"regression"`, `"classification"`, or `"auto"`: as a `TableDataModule` says, or else
            classification for one column of integers.
        n_centers: M, or `"auto"`.
        centers: `"kmeans"`, `"random"`, `"online_kmeans"`, `"som"`, `"greedy"`, or rows `(M, D)`.
        basis: The name of a basis, or `"auto"`.
        sigma: The width, in standard deviations if `scale`; or `"auto"`.
        ridge: The penalty on the weights, or `"auto"`.
        bias: Whether the network has a constant term.
        scale: Whether inputs and targets are scaled, and a transform of the inputs is learned.
        solver: `"lstsq"` (the closed form), `"gradient"`, `"varpro"`, or `"auto"` for a weighted
            average of the first two.
        steps: Gradient steps, or `"auto"`.
        goal: For `centers="greedy"`: stop once the training RMSE is this low.
        validation: `"random"`, `"time"`, or `"auto"`: a `TableDataModule`'s, or detected.
        seed: `None` draws from torch's global generator.

    Attributes:
        model: The best `RBFModel` so far; `None` until fitted.
        progress: The gradient steps taken, `.step`, and planned, `.steps`.

    Shape:
        Batches are `(x, y)` or `(x, y, weight)`. `forward` maps `(*, D)` to `(*, T)`;
        `predict_step` gives values, `(N, T)`, or labels, `(N,)`.
    """

    closed_form: RBFModel | None
    candidate: RBFModel | None

    def __init__(
        self,
        task: str = "auto",
        *,
        n_centers: int | str = "auto",
        centers: str | list[list[float]] = "kmeans",
        basis: str = "auto",
        sigma: float | str = "auto",
        ridge: float | str = "auto",
        bias: bool = True,
        scale: bool = True,
        solver: str = "auto",
        steps: int | str = "auto",
        goal: float = 0.0,
        validation: str = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(locals())
        checks.check_choice("task", task, labels.TASKS)
        check_seed(seed)
        self.options = Options(**{f.name: self.hparams[f.name] for f in fields(Options)})
        self.model = self.closed_form = self.candidate = None
        self.progress = TrainingState()
        self._pipeline: FitPipeline | None = None

    @property
    def is_fitted(self) -> bool:
        """Whether there is a model, from a Trainer or a checkpoint."""
        return self.model is not None

    def columns(self, x: Tensor) -> dict[str, Any]:
        """Of rows `(N, D)`: `prediction`, `std` or each `probability_<label>`, and `novelty`."""
        model = self._fitted_model()
        columns = model.compute_columns(x)
        if model.classes is not None:
            columns["prediction"] = labels.labelled(columns["prediction"], model.classes)
        return columns

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.progress.is_done:
            return super().training_step(batch, batch_idx)
        assert self._pipeline is not None
        rows = self._as_batch(batch, scored=True)
        loss = self._pipeline.compute_loss(rows)
        if self._is_loss_read():
            self.log(LOSS, loss, prog_bar=True, batch_size=len(rows.x))
        return loss

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._update_model()
        # The scores of the closed form are constant, and say nothing of the candidate's progress.
        is_training = self._pipeline is not None and not self.progress.is_done
        if (
            is_training
            and self.model.choices["solver"] == "lstsq"
            and not self.trainer.sanity_checking
        ):
            stopping.reset_early_stopping(self.trainer)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if self.trainer.should_stop:
            self._update_model()

    def on_train_end(self) -> None:
        if self._pipeline is not None and not self.progress.is_done:
            self._pipeline.finish()
            self.model = self._pipeline.model
        super().on_train_end()

    def teardown(self, stage: str) -> None:
        self._pipeline = None
        if self.model is not None:
            self.model.eval()

    def _advance(self) -> bool:
        """The model is updated here, so that callbacks at the end of the batch see the outcome."""
        if self.progress.is_done or self._pipeline is None:
            return True
        self._pipeline.advance()
        if self.progress.step % UPDATE_STEPS == 0:
            self._pipeline.update_model()
        self.model = self._pipeline.model
        return self.progress.is_done

    def _compute_loss(self, batch: Batch) -> float:
        outputs, y = self._metric_inputs(batch)
        if self.model.classes is None:
            # Gradient steps log the loss in scaled units too.
            scale = self.model.output_scale.cpu().double()
            scale = scale.where(scale != 0, 1)
            outputs, y = outputs.cpu() / scale, y.cpu() / scale
        metric = self._new_metrics()["scores"]
        metric.update(outputs, y, batch.weight)
        return float(metric.compute()["loss"])

    def _is_loss_read(self) -> bool:
        """Whether this step's loss may be looked at. Logging it takes half as long as the step."""
        trainer: Any = self.trainer
        progress = self.progress
        is_logged = (trainer.global_step + 1) % max(trainer.log_every_n_steps, 1) == 0
        is_at_an_end = progress.step + 1 in (1, progress.validation_step, progress.steps)
        is_at_an_end |= trainer.is_last_batch
        return is_logged or is_at_an_end or any(map(_may_read_loss, trainer.callbacks))

    def _start(self, resumes: bool) -> None:
        pipeline = self._make_pipeline(resumes)
        if not resumes:
            pipeline.start()
            self.model, self.candidate, self.progress = (
                pipeline.model,
                pipeline.candidate,
                pipeline.state,
            )
            self.closed_form = None if pipeline.candidate is None else pipeline.closed_form
        self._pipeline = None
        if self.candidate is not None and self.closed_form is not None:
            if resumes:
                pipeline.resume(self.progress, self.closed_form, self.candidate, self.model)
            pipeline.plan_steps(self._step_limit())
            self._pipeline = pipeline

    def _attach_table(self, table: dict[str, Any] | None) -> None:
        super()._attach_table(table)
        # The model is always a copy of one of these, and so gets the encoding too.
        for model in filter(None, (getattr(self, name) for name in MODELS)):
            model.schema = table and storage.get_table_schema(table)

    def _make_pipeline(self, resumes: bool) -> FitPipeline:
        group, given = loaders.group_of(self.trainer), self.hparams["seed"]
        rows = loaders.own_rows(self.trainer, targets=True)
        source = distributed.run_on_all_ranks(group, lambda: Source(rows, targets=True))
        dtype = self.anchor.dtype if resumes else self._wished_dtype
        if resumes:
            classes, seed = self.model.classes, self.progress.seed
        else:
            classes = self._find_classes(source)
            seed = draw_seed(None) if given is None else given
            seed = distributed.broadcast_result(group, lambda: seed, self.device)
        options, group_ids, tables = self.options, None, getattr(self.trainer, "datamodule", None)
        if isinstance(tables, TableDataModule):
            group_ids = tables.get_training_group_ids()
            if options.validation == "auto":
                options = replace(options, validation=tables.get_validation())
        return FitPipeline(
            labels.with_indices(source, classes),
            options,
            classes,
            seed=seed,
            process_group=group,
            group_ids=group_ids,
            device=self.device,
            dtype=dtype,
        )

    def _find_classes(self, source: Source) -> list[Any] | None:
        task, tables = self.hparams["task"], getattr(self.trainer, "datamodule", None)
        if not isinstance(tables, TableDataModule):
            return labels.find_classes(source, task, loaders.group_of(self.trainer))
        if task not in ("auto", tables.schema.task):
            remedy = "Give the task to the data module, which encodes the target"
            expected = f"'auto' or the table's {tables.schema.task!r}"
            raise checks.make_argument_error("task", expected, repr(task), remedy)
        return tables.schema.classes or None

    def _step_limit(self) -> float:
        trainer = self.trainer
        limit = trainer.estimated_stepping_batches
        limit = math.inf if limit < 0 else limit
        if (trainer.max_epochs or 0) > 0 and trainer.num_training_batches == math.inf:
            loader = loaders.training_loader(trainer)
            count = sized_len(loader) or sum(1 for _ in loader)
            per_epoch = math.ceil(count / trainer.accumulate_grad_batches)
            limit = min(limit, per_epoch * (trainer.max_epochs or 0))
        return limit

    def _optimizer(self) -> tuple[torch.optim.Optimizer, Any]:
        return super()._optimizer() if self._pipeline is None else self._pipeline.make_optimizer()

    def _update_model(self) -> None:
        if self._pipeline is not None:
            self._pipeline.update_model()
            self.model = self._pipeline.model

    def _as_batch(self, item: Any, scored: bool) -> Batch:
        model = self._fitted_model()
        batch = loaders.as_batch(item, model.in_features, targets=scored)
        return labels.indexed(batch, model.classes) if scored else batch

    def _predict(self, x: Tensor) -> Any:
        predicted, classes = self.model.predict(x), self.model.classes
        return predicted if classes is None else labels.labelled(predicted, classes)

    def _new_metrics(self) -> dict[str, Metric]:
        if self.model.classes is None:
            return {"scores": RegressionScores(self.model.network.linear.out_features)}
        return {"scores": ClassificationScores()}

    def _metric_inputs(self, batch: Batch) -> tuple[Any, ...]:
        assert batch.y is not None
        if self.model.classes is not None:
            return self.model.log_probabilities(batch.x), batch.y
        checks.check_feature_count("y", batch.y, self.model.network.linear.out_features)
        # Float64 rows give float64 outputs, which can hold a target's large offset.
        is_wide = batch.y.dtype == torch.float64 and not batch.x.is_mps
        return self.model(batch.x.double() if is_wide else batch.x), batch.y

    def _layout(self) -> dict[str, Any]:
        present = {name: model for name in MODELS if (model := getattr(self, name)) is not None}
        return super()._layout() | {
            "models": {name: _describe_without_schema(model) for name, model in present.items()},
            "frozen": [name for name, p in self.named_parameters() if not p.requires_grad],
            "progress": asdict(self.progress),
        }

    def _rebuild(self, layout: dict[str, Any], state: dict[str, Tensor]) -> None:
        self.progress = _migrate_state(layout["progress"])
        for name in MODELS:
            prefix, description = f"{name}.", layout["models"].get(name)
            own = {
                key.removeprefix(prefix): tensor.to(self.anchor.device, copy=True)
                for key, tensor in state.items()
                if key.startswith(prefix)
            }
            setattr(self, name, description and storage.rebuild(description, own).eval())
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in layout["frozen"])
        super()._rebuild(layout, state)


def _describe_without_schema(model: RBFModel) -> dict[str, Any]:
    """The layout holds the table's schema once, and not again for each model."""
    model = copy.copy(model)
    model.schema = None
    return storage.describe(model)


def _migrate_state(stored: dict[str, Any]) -> TrainingState:
    """Before format 3 the candidate either won or lost, at the `judging_step`."""
    if "has_won" not in stored:
        return TrainingState(**stored)
    counts = (stored[name] for name in ("seed", "step", "steps", "judging_step"))
    return replace(TrainingState(*counts), network_weight=float(stored["has_won"]))


def _may_read_loss(callback: Callback) -> bool:
    """A callback that has a `monitor` reads that metric alone, and those in its file names."""
    if isinstance(callback, ProgressBar | ModelSummary):
        return False
    return LOSS in f"{getattr(callback, 'monitor', LOSS)} {getattr(callback, 'filename', '')}"
