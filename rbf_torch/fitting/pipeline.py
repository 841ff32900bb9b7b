"""The stages of a fit in their order, for a plain loop or a Trainer to drive."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rbf_torch import distributed
from rbf_torch.batches import CHUNK_CELLS, Batch, Source
from rbf_torch.distributed import Group
from rbf_torch.fitting import calibration, closed_form, fine_tuning, hashing, outliers, stages
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.sample import draw_sample
from rbf_torch.fitting.tasks import compute_squared_error
from rbf_torch.ops.graphs import GraphedStep
from rbf_torch.ops.precision import without_autocast
from rbf_torch.progress import track_progress
from rbf_torch.randomness import make_generator

# Variable projection solves the readout again after this many steps, which then take as long.
STEPS_PER_SOLVE = 10


@dataclass
class TrainingState:
    """How far a fit has come. With its three models, this is all that resuming it needs."""

    seed: int = 0
    step: int = 0
    steps: int = 0
    validation_step: int = 0
    # The candidate's weight in the model, once it has been validated at `validation_step`.
    network_weight: float = 0.0
    optimism: float = 1.0
    # Sorted hashes of rows. Format 2 has none, and holds out a range of hashes.
    held_out_keys: list[int] | None = None
    outlier_keys: list[int] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        return self.step >= (self.steps if self.network_weight else self.validation_step)


class FitPipeline:
    """One fit. `run` does all of it. A Trainer takes the gradient steps itself instead:

    1. `start` solves the `closed_form` and, if there are steps to take, makes a `candidate`.
    2. Each step lowers `compute_loss(batch)` with `make_optimizer()`, and calls `advance`.
    3. `update_model` makes `model` the best mixture of the two as they stand.

    Args:
        source: Raw rows with targets: values, or indices into `classes`.
        classes: The labels, or `None` for regression.
        seed: The same seed and rows give the same sample, so a run can be resumed.
        process_group: Its ranks each hold some of the rows, and all get the same models.
        sample_options: `group_ids`, `device` and `dtype`, for `draw_sample`.
    """

    closed_form: RBFModel
    candidate: RBFModel | None
    model: RBFModel
    # The step at which `model` was last brought up to date, and the candidate's weight then.
    _updated_step: int
    _weight: float

    def __init__(
        self,
        source: Source,
        options: Options,
        classes: list[Any] | None = None,
        *,
        seed: int = 0,
        process_group: Group = None,
        **sample_options: Any,
    ) -> None:
        self.source, self.options, self.classes = source, options, classes
        self.process_group, self._sample_options = process_group, sample_options
        self.state = TrainingState(seed)

    def run(self) -> RBFModel:
        self.start(defers_solve=True)
        if self.candidate is not None:
            self._take_steps(self.candidate)
        return self.model.eval()

    @torch.no_grad()
    def start(self, defers_solve: bool = False) -> None:
        """With `defers_solve`, the solve on all rows waits until it is known to be needed."""
        self._draw_sample()
        with without_autocast(self.device):
            self.closed_form, self.candidate, self.state, self._is_solved = self._broadcast(
                self._fit_models
            )
            self._prepare_steps()
            if not (defers_solve and self.candidate is not None):
                self._solve_closed_form()
        self.model = self.closed_form if self.candidate is None else copy.deepcopy(self.closed_form)

    def resume(
        self, state: TrainingState, closed_form: RBFModel, candidate: RBFModel, model: RBFModel
    ) -> None:
        self.state, self.model = state, model
        self.closed_form, self.candidate = closed_form, candidate
        self._draw_sample()
        if state.held_out_keys is None:
            state.held_out_keys = stages.find_format2_held_out_keys(self.sample)
        self._is_solved = True
        self._prepare_steps()

    def plan_steps(self, max_step_count: float) -> None:
        """Fit the schedule into a limit. A resumed run may have been given a higher one."""
        state, planned = self.state, fine_tuning.count_steps(self.sample.row_count, self.options)
        is_pending, state.steps = not state.is_done, int(max(min(planned, max_step_count), 1))
        if not state.network_weight:
            min_step = state.step + (is_pending and state.step < state.steps)
            state.validation_step = max(fine_tuning.count_first_cycle_steps(state.steps), min_step)

    def make_optimizer(self) -> tuple[torch.optim.Optimizer, Any]:
        assert self.candidate is not None
        return fine_tuning.make_optimizer(self.candidate, self.state.steps)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the loss of any raw rows of the data. Outliers and held-out rows do not count."""
        assert self.candidate is not None
        is_validated = self.state.step >= self.state.validation_step
        batch = self._encode_rows(
            batch, self._outlier_keys if is_validated else self._excluded_keys
        )
        self._project_readout()
        return self._compute_scaled_loss(batch._replace(x=self.candidate.inputs(batch.x)))

    def advance(self) -> None:
        """Account for one step. `model` is updated at the validation step and at the last."""
        state = self.state
        state.step += 1
        if state.step == state.validation_step:
            state.network_weight = self.update_model()
        if state.is_done:
            self.finish()

    @torch.no_grad()
    def update_model(self) -> float:
        """Bring `model` up to date, and return the weight of the candidate in it."""
        candidate, weight = self.candidate, self.state.network_weight
        assert candidate is not None
        if self._updated_step == self.state.step:
            return self._weight
        candidate.choices["sigma"] = float(candidate.network.rbf.sigma.median())
        with without_autocast(self.device):
            if not weight:
                self.model, weight = self._broadcast(
                    lambda: calibration.combine_models(
                        self.closed_form, candidate, self._validation, self.options
                    )
                )
            else:  # The held-out rows are in training by now, so the calibration has to stay.
                member = self.model.fine_tuned or self.model
                member.choices["sigma"] = candidate.choices["sigma"]
                for target, source in zip(member.parameters(), candidate.parameters()):
                    target.copy_(source)
        self.model.zero_grad()
        self._updated_step, self._weight = self.state.step, weight
        return weight

    @torch.no_grad()
    def finish(self) -> None:
        """Complete `model`. A candidate that was stopped early is validated as it stands."""
        weight = self.update_model()
        with without_autocast(self.device):
            if self.options.solver == "varpro":
                self._solve_all_rows(self.model)
            elif not weight or self.model.fine_tuned is not None:
                self._solve_closed_form()
                self.model.network.load_state_dict(self.closed_form.network.state_dict())
        self.model.eval()

    def _draw_sample(self) -> None:
        self.generator = make_generator(self.state.seed)
        self.sample = draw_sample(
            self.source,
            self.options,
            self.classes,
            self.generator,
            process_group=self.process_group,
            **self._sample_options,
        )
        self.device = self.sample.like.device

    def _broadcast(self, compute: Any) -> Any:
        return distributed.broadcast_result(self.process_group, compute, self.device)

    def _fit_models(self) -> tuple[RBFModel, RBFModel | None, TrainingState, bool]:
        data = stages.prepare_data(self.sample, self.classes, self.options, self.state.seed)
        fit = stages.fit_robustly(data, self.sample, self.options, self.generator)
        self._data = data = fit.data
        fit.model.choices["row_count"] = self.sample.row_count
        self._validation = stages.calibrate_fit(
            fit.model, fit.outputs, fit.kernel.optimism, data, self.options
        )
        state, candidate = TrainingState(self.state.seed, optimism=fit.kernel.optimism), None
        state.outlier_keys = stages.list_row_keys(self.sample, data, data.is_outlier)
        if stages.is_worth_fine_tuning(data, self.options):
            state.held_out_keys = stages.list_row_keys(self.sample, data, data.split.is_held_out)
            indices = data.find_training_indices(is_validated=False)
            distinct = indices[torch.isin(indices, data.split.grouping.find_distinct_rows())]
            rows = data.fitted_rows.take(distinct if len(distinct) else indices)
            candidate = fine_tuning.make_candidate(
                fit.model, rows, data.task, self.options, self.generator
            )
            calibration.learn_novelty(candidate, data.fitted_rows, data.split)
        is_solved = fit.solved_row_count == self.sample.row_count and is_auto(self.options.ridge)
        return fit.model, candidate, state, is_solved

    def _prepare_steps(self) -> None:
        state = self.state
        # `model` is up to date at the start. A resumed one is as recent as its last update.
        self._updated_step = state.step if state.is_done or not state.step else -1
        self._weight = state.network_weight
        self.task = stages.get_task(self.closed_form)
        excluded = sorted(state.outlier_keys + (state.held_out_keys or []))
        self._outlier_keys, self._excluded_keys = (
            torch.tensor(keys, dtype=torch.long, device="cpu")
            for keys in (state.outlier_keys, excluded)
        )

    @cached_property
    def _data(self) -> stages.TrainingData:
        """Recomputed on a resumed run, and on ranks other than the first."""
        data = stages.prepare_data(self.sample, self.classes, self.options, self.state.seed)
        return stages.restore_data(
            data, self.sample, self.task, self.state.held_out_keys or [], self.state.outlier_keys
        )

    @cached_property
    def _validation(self) -> calibration.Validation:
        outputs = stages.cross_validate(self.closed_form, self._data, self.options)
        return stages.calibrate_fit(
            self.closed_form, outputs, self.state.optimism, self._data, self.options
        )

    def _take_steps(self, candidate: RBFModel) -> None:
        self.plan_steps(torch.inf)
        rows, (optimizer, schedule) = self._data.fitted_rows, self.make_optimizer()
        with torch.no_grad():
            rows = rows._replace(x=torch.cat([candidate.inputs(x) for x in rows.x.split(2**14)]))
        pools = [self._data.find_training_indices(is_validated) for is_validated in (False, True)]
        size = min(fine_tuning.BATCH_ROWS, len(pools[0]))
        first, second = (fine_tuning.draw_batches(pool, size, self.generator) for pool in pools)
        take_step = GraphedStep(
            lambda indices: self._compute_scaled_loss(rows.take(indices)), optimizer
        )
        for step in track_progress(range(self.state.steps), "Fine-tuning"):
            self._project_readout()
            take_step(next(first if step < self.state.validation_step else second))
            schedule.step()
            self.advance()
            if self.state.is_done:
                break

    def _project_readout(self) -> None:
        if self.options.solver == "varpro" and self.state.step % STEPS_PER_SOLVE == 0:
            assert self.candidate is not None
            indices = self._data.find_training_indices(is_validated=False)
            x, y, weight = self._data.fitted_rows.take(indices[: 5 * stages.VALIDATION_ROWS])
            with torch.no_grad():
                z, ridge = self.candidate.transform(x), self.candidate.choices["ridge"]
                self.candidate.network.solve(z, y, sample_weight=weight, ridge=ridge)

    def _compute_scaled_loss(self, rows: Batch) -> Tensor:
        assert self.candidate is not None
        network = self.candidate.network
        z = self.candidate.project_inputs(rows.x)
        if self.options.solver == "varpro":
            return compute_squared_error(network(z), rows)
        if self.classes is not None and z.shape[1] < rows.x.shape[1]:
            z = fine_tuning.add_input_noise(z)
        loss = self.task.compute_training_loss(network(z), rows)
        if is_auto(self.options.ridge):
            return loss
        factor = self.options.ridge / self.sample.total_weight
        return loss + factor * network.linear.weight.square().sum(1).mean()

    def _encode_rows(self, rows: Batch, excluded_keys: Tensor) -> Batch:
        x, y, weight = rows
        assert y is not None
        if len(excluded_keys):
            mask = ~hashing.has_key(rows, excluded_keys)
            weight = mask.float() if weight is None else weight * mask
        return Batch(x, self.task.encode_targets(y), weight).to(self.device)

    def _solve_closed_form(self) -> None:
        if not self._is_solved:
            self._solve_all_rows(self.closed_form)
            self._is_solved = True

    def _find_max_target(self) -> float:
        """Return the encoded target beyond which a row outside the sample is a gross error."""
        if self.classes is not None or not is_auto(self.options.ridge):
            return torch.inf
        _, y, weight = self._encode_rows(self.sample.rows, self._outlier_keys)
        assert y is not None
        return outliers.OUTLIER_FACTOR * float((y if weight is None else y[weight > 0]).abs().max())

    def _solve_all_rows(self, model: RBFModel) -> None:
        pipeline, chunk_size = self, max(CHUNK_CELLS // len(model.outputs.unit), 1)

        max_target = self._find_max_target()

        class TransformedRows:
            def __iter__(self) -> Iterator[Batch]:
                for chunk in pipeline.source:
                    for start in range(0, len(chunk.x), chunk_size):
                        rows = chunk.take(slice(start, start + chunk_size))
                        rows = pipeline._encode_rows(rows, pipeline._outlier_keys)
                        yield outliers.mask_large_targets(rows, max_target)._replace(
                            x=model.transform(rows.x)
                        )

        if not is_auto(self.options.ridge):
            model.choices["ridge"] = self.options.ridge
        closed_form.solve_all_rows(
            model.network,
            TransformedRows(),
            model.choices["ridge"],
            self.options,
            self.source.n_rows,
            self.process_group,
        )
