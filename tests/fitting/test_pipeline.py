"""The pipeline's stages, and the models that it combines."""

import pickle

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.datasets import make_friedman1
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import rbf_torch
from rbf_torch.batches import Source
from rbf_torch.fitting import calibration, hashing, splits
from rbf_torch.fitting.options import Options
from rbf_torch.fitting.pipeline import FitPipeline
from rbf_torch.lightning import RBFModule
from rbf_torch.ops.graphs import GraphedStep
from rbf_torch.sklearn import RBFClassifier, RBFRegressor
from tests import reference
from tests.reference import assert_close
from tests.stored.fixtures import STORED, X, Y


def test_closed_form_is_the_mean_of_a_gaussian_process_on_every_row(monkeypatch):
    monkeypatch.setattr(calibration, "_select_weight", lambda *_: 0.0)
    x, y = map(torch.tensor, make_friedman1(700, noise=0.5, random_state=0))
    model = RBFRegressor(steps=10, dtype="float64", random_state=0).fit(x, y).model_
    z, layer = model.transform(x).detach(), model.network.rbf
    kernel = reference.activations(z, z, model.choices["sigma"], layer.basis)
    system = torch.ones(701, 701, dtype=torch.float64)
    system[:700, :700], system[700, 700] = kernel + model.choices["ridge"] * torch.eye(700), 0
    solution = torch.linalg.solve(system, torch.cat([y, y.new_zeros(1)]))
    assert_close(model(x)[:, 0], kernel @ solution[:700] + solution[700], 1e-6)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_column_that_acts_only_through_its_square_is_kept(seed):
    x, y = make_friedman1(2500, noise=0.5, random_state=seed)
    predicted = RBFRegressor(random_state=0).fit(x[:500], y[:500]).predict(x[500:])
    assert np.sqrt(np.mean((predicted - y[500:]) ** 2)) < 0.65


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_noise_free_function_is_fitted_as_well_as_by_a_gaussian_process():
    x = np.random.default_rng(0).random((600, 3))
    y = np.sin(4 * x[:, 0]) * np.exp(x[:, 1]) + 0.1 * x[:, 2] ** 2
    mean, std = RBFRegressor(random_state=0).fit(x[:80], y[:80]).predict(x[80:], return_std=True)
    peer = GaussianProcessRegressor(1.0 * kernels.RBF([0.5] * 3), normalize_y=True)
    expected = peer.fit(x[:80], y[:80]).predict(x[80:])
    assert np.linalg.norm(mean - y[80:]) < 1.2 * np.linalg.norm(expected - y[80:])
    assert spearmanr(std, abs(mean - y[80:])).statistic > 0.5


@pytest.mark.parametrize("estimator_class", [RBFRegressor, RBFClassifier])
def test_model_with_every_part_averages_and_round_trips(estimator_class, monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "_select_weight", lambda *_: 0.3)
    x, y = make_friedman1(750, noise=0.5, random_state=0)
    y = y if estimator_class is RBFRegressor else np.digitize(y, [12, 16])
    rows = np.r_[:650, :100]
    model = estimator_class(steps=30, random_state=0).fit(x[rows], y[rows]).model_
    assert (model.choices["solver"], model.choices["dependence"]) == ("blend", "duplicates")
    queries = torch.tensor(x[650:])
    first, second = (part.network(part.transform(queries)) for part in (model, model.fine_tuned))
    if model.classes is None:
        expected = (0.7 * first + 0.3 * second) * model.output_scale + model.output_shift
    else:
        logits = 0.7 * model.link_scores(first) + 0.3 * model.fine_tuned.link_scores(second)
        expected = logits.log_softmax(1)
        assert torch.equal(model.predict(queries), model.log_probabilities(queries).argmax(1))
    assert_close(model(queries), expected, 1e-4)
    rbf_torch.save(model, tmp_path / "model.pt")
    method = "std" if model.classes is None else "log_probabilities"
    for restored in (rbf_torch.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model))):
        for name in ("forward", method):
            rows = torch.tensor(x)
            assert torch.equal(getattr(restored, name)(rows), getattr(model, name)(rows))


def test_format_2_checkpoint_keeps_its_held_out_rows():
    module = RBFModule.load_from_checkpoint(STORED / "format2" / "checkpoints" / "unfinished.ckpt")
    source = Source(X.float(), Y.float(), targets=True)
    pipeline = FitPipeline(source, Options(6, solver="gradient"))
    pipeline.resume(module.progress, module.closed_form, module.candidate, module.model)
    keys = hashing.compute_row_keys(source.full_batch)
    is_held_out = keys < splits.HOLDOUT_FRACTION * hashing.PRIME
    assert is_held_out.any() and pipeline.compute_loss(source.full_batch.take(is_held_out)) == 0
    assert pipeline.compute_loss(source.full_batch.take(~is_held_out)) > 0


def test_graphed_step_follows_its_batches_and_its_schedule(device):
    def train(make_step):
        weight = torch.ones(8, device=device, requires_grad=True)
        optimizer = torch.optim.AdamW([weight], 0.1, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        take_step = make_step(lambda batch: (weight - batch).square().sum(), optimizer)
        for batch in torch.arange(80.0, device=device).sin().view(10, 8):
            take_step(batch)
            schedule.step()
        return weight.detach()

    def make_eager_step(compute_loss, optimizer):
        return lambda batch: (
            optimizer.zero_grad(),
            compute_loss(batch).backward(),
            optimizer.step(),
        )

    assert_close(train(GraphedStep), train(make_eager_step), 1e-5)
