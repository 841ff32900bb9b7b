"""The stages from a sample to a calibrated closed-form model, each a function of the one before."""

from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from rbf_torch import basis_functions
from rbf_torch.batches import Batch
from rbf_torch.fitting import calibration, closed_form, hashing, outliers, scaling, tasks
from rbf_torch.fitting.groups import find_groups
from rbf_torch.fitting.kernel_search import Kernel, learn_kernel
from rbf_torch.fitting.model import RBFModel
from rbf_torch.fitting.options import Options, is_auto
from rbf_torch.fitting.sample import Sample
from rbf_torch.fitting.splits import HOLDOUT_FRACTION, VALIDATION_ROWS, Split, split_rows
from rbf_torch.ops.precision import cast_to_float64
from rbf_torch.randomness import make_generator, sample_permutation
from rbf_torch.solvers.state import require_room

# With fewer rows a trained network seldom helps, and too few could be held out to tell when.
MIN_ROWS_TO_FINE_TUNE = 600


class TrainingData(NamedTuple):
    """The sample, shuffled and on the device."""

    rows: Batch  # raw inputs and encoded targets
    times: Tensor  # (N,): each row's index in the sample, on the CPU
    task: tasks.Task
    split: Split
    is_outlier: Tensor  # (N,)

    @property
    def fitted_rows(self) -> Batch:
        """`rows`, with a weight of 0 for the outliers."""
        if not self.is_outlier.any():
            return self.rows
        weight = 1.0 if self.rows.weight is None else self.rows.weight
        return self.rows._replace(weight=weight * ~self.is_outlier)

    def find_training_indices(self, is_validated: bool) -> Tensor:
        """Return the rows for gradient steps. With too few to hold any out, all have to do."""
        mask = ~self.is_outlier & (~self.split.is_held_out | is_validated)
        return (mask | ~mask.any()).nonzero()[:, 0]


class ClosedFormFit(NamedTuple):
    model: RBFModel
    outputs: Tensor  # cross-validated, for the validation rows
    kernel: Kernel
    data: TrainingData
    solved_row_count: int


def prepare_data(
    sample: Sample, classes: list[Any] | None, options: Options, seed: int
) -> TrainingData:
    """Encode the targets, find the groups, and split."""
    device, times = (
        sample.like.device,
        sample_permutation(make_generator(seed + 1), len(sample.rows.x), sample.rows.x.device),
    )
    require_room(closed_form.count_centers(len(times), options), "gram", device)
    task = tasks.make_task(sample.rows, classes, options, sample.like)
    rows = sample.rows.take(times)
    assert rows.y is not None
    rows = rows._replace(y=task.encode_targets(rows.y)).to(device)
    grouping = find_groups(sample.rows, classes is not None, options.validation, sample.group_ids)
    split = split_rows(grouping._replace(ids=grouping.ids[times].to(device)))
    return TrainingData(rows, times, task, split, torch.zeros_like(split.is_held_out))


def fit_robustly(
    data: TrainingData, sample: Sample, options: Options, generator: Generator
) -> ClosedFormFit:
    """Fit, and fit again without the outliers while they hold most of the error."""
    fit = fit_model(data, options, generator)
    # A given ridge asks for plain least squares. Each round may reveal a smaller kind of outlier.
    for _ in range(4 if data.task.classes is None and is_auto(options.ridge) else 0):
        rows = data.fitted_rows._replace(x=fit.model.transform(data.rows.x))
        assert rows.y is not None
        outputs = fit.model.network(rows.x)
        outputs[data.split.order[: len(fit.outputs)]] = fit.outputs
        if (mask := outliers.find_outliers(rows, outputs - rows.y)) is None:
            break
        inliers = sample.rows.take(data.times[~(data.is_outlier | mask).cpu()])
        task = tasks.make_task(inliers, None, options, sample.like)
        data = replace_task(data._replace(is_outlier=data.is_outlier | mask), sample, task)
        # Rows that are merely hard to predict have not spoiled the predictions of the others.
        if (error := _measure_inlier_error(fit, data)) < 0.01 and options.scale:
            break
        refit = fit_model(data, options, generator)
        is_contaminated = (
            fit.data.is_outlier.any() | (mask & outliers.find_detached_targets(rows.y)).any()
        )
        if not is_contaminated and _measure_inlier_error(refit, data) > error / 2:
            break
        fit = refit
    return fit


def _measure_inlier_error(fit: ClosedFormFit, data: TrainingData) -> float:
    """Return the squared error of `fit` on the inliers of `data`, in the units of `data`."""
    outputs = data.task.encode_targets(fit.model.outputs.inverse(cast_to_float64(fit.outputs)))
    return float(
        tasks.compute_squared_error(outputs, data.split.select_validation_rows(data.fitted_rows))
    )


def fit_model(data: TrainingData, options: Options, generator: Generator) -> ClosedFormFit:
    """Learn the kernel, and solve."""
    rows, grouping, like = data.fitted_rows, data.split.grouping, data.task.outputs.unit
    if options.adapts_inputs:
        kernel = learn_kernel(rows, grouping, data.times, data.task, options.basis, generator)
    else:
        scaler = scaling.make_identity_scaler(rows.x.shape[1], like)
        if options.scale:
            scaler = scaling.fit_standard_scaler(rows.x, rows.weight, like)
        kernel = Kernel(scaler, None, options.basis, options.sigma, 1.0, 1.0)
    rows = rows._replace(x=kernel.transform(rows.x))
    solver = closed_form.make_solver(rows, data.split, data.task, options)
    trial = closed_form.fit_closed_form(rows, data.times, solver, kernel, generator)
    layer = trial.network.rbf
    choices = {
        "validation": grouping.validation,
        "dependence": grouping.dependence,
        "outliers": int(data.is_outlier.sum()),
        "scaling": "learned" if options.adapts_inputs else "standard" if options.scale else "none",
        "metric": "full"
        if kernel.projection is not None
        else "diagonal"
        if options.adapts_inputs
        else "none",
        "n_centers": layer.n_centers,
        "basis": basis_functions.get_basis_label(layer.basis),
        "sigma": float(layer.sigma),
        "ridge": trial.ridge,
        "solver": "lstsq",
    }
    model = RBFModel(
        kernel.scaler,
        kernel.projection,
        trial.network,
        data.task.outputs,
        data.task.classes,
        choices,
    )
    return ClosedFormFit(model, trial.outputs, kernel, data, len(solver.rows.x))


def calibrate_fit(
    model: RBFModel, outputs: Tensor, optimism: float, data: TrainingData, options: Options
) -> calibration.Validation:
    calibration.learn_novelty(model, data.fitted_rows, data.split)
    return calibration.calibrate_closed_form(
        model, outputs, optimism, data.rows, data.is_outlier, data.split, options
    )


def is_worth_fine_tuning(data: TrainingData, options: Options) -> bool:
    if options.solver != "auto":
        return options.solver != "lstsq"
    split, grouping = data.split, data.split.grouping
    row_count = len(grouping.find_distinct_rows())
    can_validate = split.is_held_out.sum() <= len(grouping.ids) / 2
    return options.allows_fine_tuning and row_count >= MIN_ROWS_TO_FINE_TUNE and bool(can_validate)


def replace_task(data: TrainingData, sample: Sample, task: tasks.Task) -> TrainingData:
    assert sample.rows.y is not None
    rows = data.rows._replace(y=task.encode_targets(sample.rows.y[data.times]))
    return data._replace(rows=rows, task=task)


def get_task(model: RBFModel) -> tasks.Task:
    if model.classes is None:
        return tasks.Regression(model.outputs)
    return tasks.Classification(model.outputs, model.classes)


def list_row_keys(sample: Sample, data: TrainingData, mask: Tensor) -> list[int]:
    """Return the sorted hashes of the rows of `data` that `mask` selects."""
    if not mask.any():
        return []
    return hashing.compute_row_keys(sample.rows.take(data.times[mask.cpu()])).unique().tolist()


def find_format2_held_out_keys(sample: Sample) -> list[int]:
    keys = hashing.compute_row_keys(sample.rows).unique()
    fraction = min(HOLDOUT_FRACTION, VALIDATION_ROWS / sample.row_count)
    return keys[keys < hashing.PRIME * fraction].tolist()


def restore_data(
    data: TrainingData,
    sample: Sample,
    task: tasks.Task,
    held_out_keys: list[int],
    outlier_keys: list[int],
) -> TrainingData:
    """Return `data` with the task, split and outliers of the fit that is being resumed."""
    is_held_out, is_outlier = (
        hashing.has_key(sample.rows, data.times.new_tensor(keys))[data.times].to(sample.like.device)
        for keys in (held_out_keys, outlier_keys)
    )
    split = split_rows(data.split.grouping, is_held_out)
    return replace_task(data._replace(split=split, is_outlier=is_outlier), sample, task)


def cross_validate(model: RBFModel, data: TrainingData, options: Options) -> Tensor:
    """Return the cross-validated outputs of a closed-form `model`."""
    rows, layer = data.fitted_rows, model.network.rbf
    solver = closed_form.make_solver(
        rows._replace(x=model.transform(rows.x)), data.split, data.task, options
    )
    return solver.solve_network(layer.centers.detach(), layer.basis, model.choices["sigma"]).outputs
