import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder, WeightAveraging
from torch import nn
from torch.distributed.fsdp import fully_shard

from rbf_torch import SOM, KMeans, OnlineKMeans, RBFLayer, RBFNetwork
from rbf_torch.lightning import InitFromData
from tests.lightning.helpers import blobs, loader, rmse, same_state, trainer, wave
from tests.nn.test_module_utilities import mesh  # noqa: F401


class Stack(LightningModule):
    """Its layers are declared out of order, it has no `forward`, and one layer is never used."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = RBFNetwork(6, 5, 3), RBFLayer(2, 2)
        self.body = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), RBFLayer(2, 6))
        self.frozen = nn.BatchNorm1d(2).eval()

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.head(self.body(self.frozen(batch[0]))), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Plain(Stack):
    def __init__(self, layers):
        LightningModule.__init__(self)
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def test_layers_start_in_order_from_what_reaches_them_and_nothing_else_changes():
    x, y = blobs(90)
    module, rows = Stack(), loader(x, y, batch_size=90)
    before = copy.deepcopy(module)
    with pytest.warns(RuntimeWarning, match="reaches unused"):
        trainer(max_steps=0, callbacks=[InitFromData("random", solve=True)]).fit(module, rows)
    assert same_state(module.body[:2], before.body[:2]) and same_state(module.unused, before.unused)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    for layer, inputs in ((module.body[2], module.body[:2]), (module.head.rbf, module.body)):
        gaps = (layer.centers[:, None] - inputs(x)).norm(dim=2).amin(1)
        assert gaps.max() < 1e-4
    assert (module.head(module.body(x)).argmax(1) == y).float().mean() > 0.9


def test_the_solved_readout_is_the_networks_own_solve():
    x, index = blobs(90)
    y, network = index.float(), RBFNetwork(2, 6)
    module = Plain(nn.Sequential(network.rbf, network.linear))
    trainer(max_steps=0, callbacks=[InitFromData(solve=True, ridge=0.1)]).fit(module, loader(x, y))
    expected = copy.deepcopy(network)
    expected.solve(x, y, ridge=0.1)
    torch.testing.assert_close(network(x), expected(x), atol=1e-4, rtol=0)


def test_a_sample_of_sorted_rows_covers_them_all():
    x, index = blobs(900)
    module, callback = Plain(RBFLayer(2, 3)), InitFromData(max_rows=60)
    trainer(max_steps=0, callbacks=[callback]).fit(module, loader(x[index.argsort()]))
    assert torch.cdist(x[:3], module.layers.centers).amin(1).max() < 4


def test_it_happens_once_and_the_layers_still_train(monkeypatch):
    rows, module, callback = loader(*blobs(90)), Stack(), InitFromData()
    run = trainer(max_steps=1, callbacks=[callback])
    run.fit(module, rows)
    run.save_checkpoint("model.ckpt")
    centers = module.head.rbf.centers.clone()
    monkeypatch.setattr(RBFLayer, "init_from_data", lambda *a, **k: pytest.fail("started again"))
    trainer(max_steps=2, callbacks=[InitFromData()]).fit(Stack(), rows, ckpt_path="model.ckpt")
    trainer(max_steps=1, callbacks=[callback]).fit(module, rows)
    assert not torch.equal(module.head.rbf.centers, centers)


@pytest.mark.parametrize(
    ("layers", "message"), [(nn.Linear(2, 3), "RBFLayer that"), (RBFLayer(2, 3), "solve=False")]
)
def test_a_module_that_does_not_suit_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        trainer(callbacks=[InitFromData(solve=True)]).fit(Plain(layers), loader(*blobs(30)))


def test_the_cnn_example_learns(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cnn_head.py", "--epochs", "3"])
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/cnn_head.py"), run_name="__main__")
    assert float(re.search(r"accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 90


class Regression(LightningModule):
    def __init__(self, network=None, lr=0.0):
        super().__init__()
        self.network, self.lr = network or RBFNetwork(2, 20), lr

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def fit_regression(module, *callbacks, **options):
    trainer(max_epochs=1, callbacks=list(callbacks), **options).fit(module, loader(*wave(300)))
    return module


def test_one_callback_initializes_every_module():
    callback = InitFromData(solve=True, seed=0)
    first, second = (fit_regression(Regression(), callback) for _ in range(2))
    assert same_state(first, second) and rmse(second) < 0.3


@pytest.mark.parametrize("history", ["callback", "gradient", "solve", "averaging"])
def test_new_callback_preserves_a_trained_network(history):
    module = Regression(lr=0.01)
    if history == "solve":
        module.network.solve(*wave(100))
    else:
        callbacks = [InitFromData(solve=True)] * (history != "gradient")
        fit_regression(module, *callbacks, *[WeightAveraging()] * (history == "averaging"))
    restored = Regression()
    restored.load_state_dict(module.state_dict())
    assert same_state(fit_regression(restored, InitFromData(solve=True)), module)


@pytest.mark.parametrize("learn_centers", [False, True])
def test_given_centers_are_preserved_and_their_readout_is_solved(learn_centers):
    grid = torch.cartesian_prod(*[torch.linspace(-2, 2, 6)] * 2)
    module = Regression(RBFNetwork.from_centers(grid, learn_centers=learn_centers))
    fit_regression(module, InitFromData(solve=True))
    assert torch.equal(module.network.rbf.centers, grid) and rmse(module) < 0.3


def test_only_the_new_layer_of_a_trained_module_is_initialized():
    module = fit_regression(Regression(), InitFromData(solve=True))
    body, expected = module.network.rbf, module.network.rbf.centers.clone()
    module.network = nn.Sequential(body, RBFNetwork(20, 30))
    fit_regression(module, InitFromData(solve=True))
    assert torch.equal(body.centers, expected) and rmse(module) < 0.5


def test_learning_rate_finder_measures_the_initialized_module():
    finder = LearningRateFinder(num_training_steps=3, update_attr=False)
    module = fit_regression(Regression(), finder, InitFromData(solve=True))
    assert max(finder.optimal_lr.results["loss"]) < 0.2 and rmse(module) < 0.3


def test_batch_size_finder_does_not_suppress_initialization():
    module = Regression()
    module.batch_size = 8
    module.train_dataloader = lambda: loader(*wave(300), batch_size=module.batch_size)
    callbacks = [BatchSizeFinder(max_trials=2), InitFromData(solve=True)]
    trainer(max_epochs=1, callbacks=callbacks).fit(module)
    assert rmse(module) < 0.3


def test_resuming_preserves_fixed_random_centers():
    module, restored = (Regression(RBFNetwork(2, 20, learn_centers=False)) for _ in range(2))
    run, rows = trainer(max_steps=1), loader(*wave(300))
    run.fit(module, rows)
    run.save_checkpoint("model.ckpt")
    trainer(max_steps=2, callbacks=[InitFromData()]).fit(restored, rows, ckpt_path="model.ckpt")
    assert same_state(restored, module)


def test_failed_solve_leaves_the_layers_unchanged():
    module = Regression(RBFNetwork(2, 20, 3))
    expected = copy.deepcopy(module)
    with pytest.raises(ValueError, match="3 outputs"):
        fit_regression(module, InitFromData(solve=True))
    assert same_state(module, expected)


def test_sharded_module_is_refused(mesh):  # noqa: F811
    module = Regression()
    fully_shard(module.network, mesh=mesh)
    with pytest.raises(ValueError, match="before the module is sharded"):
        fit_regression(module, InitFromData())


class Quantized(Plain):
    """An RBF network on the codes of a clusterer, which is updated in training."""

    def __init__(self, codebook):
        super().__init__(RBFNetwork(2, 3, 3))
        self.codebook = codebook

    def forward(self, x):
        if self.training:
            self.codebook.partial_fit(2 * x)
        return self.layers(self.codebook.centers[self.codebook(2 * x)])

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


@pytest.mark.parametrize(
    "make_codebook",
    [lambda: OnlineKMeans(3, decay=0.9), lambda: KMeans(3), lambda: SOM(3, sigma=0.1)],
)
def test_a_clusterer_is_fitted_to_its_inputs_once(make_codebook):
    (x, y), module = blobs(300), Quantized(make_codebook())
    options = {"max_steps": 0, "callbacks": [InitFromData(solve=True, seed=0)]}
    trainer(**options).fit(module, loader(x, y), loader(x, y))
    means = torch.stack([2 * x[y == label].mean(0) for label in range(3)])
    assert torch.cdist(means, module.codebook.centers).amin(1).max() < 0.01
    assert module.codebook.labels.shape == (300,) and (module.eval()(x).argmax(1) == y).all()
    expected = copy.deepcopy(module)
    trainer(**options).fit(module.train(), loader(-x, y))
    assert same_state(module, expected)


def test_a_failed_initialization_leaves_a_clusterer_unfitted():
    module = Quantized(OnlineKMeans(3))
    with pytest.raises(ValueError, match="class indices"):
        trainer(callbacks=[InitFromData(solve=True)]).fit(
            module, loader(blobs(90)[0], torch.arange(90))
        )
    assert not module.codebook.is_fitted and "partial_fit" not in vars(module.codebook)


@pytest.mark.parametrize("start", ["given", "data", "few rows"])
def test_a_codebook_passes_sanity_validation_and_weight_averaging(start):
    options = {"init": torch.randn(3, 2)} if start == "given" else {}
    codebook = OnlineKMeans(300 if start == "few rows" else 3, decay=0.9, **options)
    callbacks = [WeightAveraging()] + [InitFromData()] * (start != "given")
    rows = loader(*blobs(200))
    trainer(max_epochs=2, callbacks=callbacks).fit(Quantized(codebook), rows, rows)
    assert codebook.centers.abs().max() > 10


class Growing(Quantized):
    def on_train_epoch_start(self):
        self.layers.add_centers(torch.randn(2, 2), optimizer=self.optimizers())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_a_network_that_grows_in_training_resumes():
    first, second = (Growing(OnlineKMeans(3, init=torch.randn(3, 2))) for _ in range(2))
    (run := trainer(max_epochs=2)).fit(first, rows := loader(*blobs(100)))
    run.save_checkpoint("grown.ckpt")
    trainer(max_epochs=3).fit(second, rows, ckpt_path="grown.ckpt")
    assert second.layers.rbf.n_centers == 9 and second.layers.linear.weight[:, 7:].any()
