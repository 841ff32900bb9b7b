"""The objects that are stored under `tests/stored`, and the outputs that each has to reproduce.

`python tests/stored/fixtures.py DIRECTORY` writes them with the installed release. Run it once for
each released format, and never again for that format: `format2` is from commit afd1163.
"""

import contextlib
import io
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

import rbf_torch
from rbf_torch import SOM, KMeans, LeastSquares, OnlineKMeans, RBFInterpolator, RBFLayer, RBFNetwork
from rbf_torch import sklearn as estimators
from rbf_torch.cli import main
from rbf_torch.lightning import InitFromData, KMeansModule, RBFModule, SOMModule

STORED = Path(__file__).parent
_ROWS = torch.arange(216.0, dtype=torch.float64).square().sin().view(72, 3)
X, QUERIES = _ROWS[:60], 1.5 * _ROWS[60:]
Y = X[:, 0] * X[:, 1] + X[:, 2]
CLASS_INDICES = torch.bucketize(Y, Y.new_tensor([-0.4, 0.4]))
LABELS = np.array(["NA", "007", "c"])[CLASS_INDICES]
FRAME = pd.DataFrame(X.numpy(), columns=["c", "a", "b"])
# Two groups 300 apart need float64 distances in a float32 layer.
GROUP_OFFSETS = 300.0 * (torch.arange(60) % 2)[:, None]
REFINED = {"solver": "gradient", "steps": 8}


def make_regressor(**options):
    return estimators.RBFRegressor(6, random_state=0, **options)


def make_classifier(**options):
    return estimators.RBFClassifier(6, random_state=0, **options)


ESTIMATORS = {
    "regressor": lambda: make_regressor(solver="lstsq").fit(X, Y),
    "regressor_default": lambda: estimators.RBFRegressor(random_state=0).fit(X, Y),
    "regressor_frame": lambda: make_regressor().fit(FRAME, torch.stack([Y, X[:, 0]], 1)),
    "regressor_heavy_tails": lambda: make_regressor().fit((4 * X).exp(), Y),
    "regressor_laplacian": lambda: make_regressor(basis="laplacian").fit(X.float(), Y),
    "regressor_wide": lambda: make_regressor(sigma=1.0, scale=False, dtype="float32").fit(
        X + GROUP_OFFSETS, Y
    ),
    "regressor_refined": lambda: make_regressor(**REFINED).fit(X.float(), Y),
    "regressor_varpro": lambda: make_regressor(solver="varpro", steps=4).fit(X, Y),
    "classifier": lambda: make_classifier(solver="lstsq").fit(X, LABELS),
    "classifier_binary": lambda: make_classifier().fit(X.float(), Y > 0),
    "classifier_refined": lambda: make_classifier(**REFINED).fit(X.float(), LABELS),
    "grnn": lambda: estimators.GRNN().fit(X, Y),
    "pnn": lambda: estimators.PNN().fit(X, LABELS),
    "features": lambda: estimators.RBFFeatures(5, random_state=0).fit(X),
    "kmeans": lambda: estimators.KMeans(3, random_state=0).fit(X),
    "som": lambda: estimators.SOM((2, 3), topology="hexagonal", random_state=0).fit(X),
}

# Each constructor gives an unfitted module, which is also what receives the stored state dict.
CONSTRUCTORS = {
    "layer": lambda: RBFLayer(3, 5, basis="matern32", learn_centers=False),
    "network": lambda: RBFNetwork(3, 5, sigma_per="center_feature", dtype=torch.float64),
    "kmeans": lambda: KMeans(3, seed=0),
    "online_kmeans": lambda: OnlineKMeans(3, shuffle=False, seed=0),
    "som": lambda: SOM((2, 3), topology="hexagonal", shuffle=False, seed=0),
    "least_squares": LeastSquares,
    "least_squares_gram": lambda: LeastSquares(method="gram"),
    "interpolator": lambda: RBFInterpolator(X[20:40], Y[20:40]),
    "interpolator_gaussian": lambda: RBFInterpolator(X[20:40], Y[20:40], basis="gaussian"),
}


def fit_network():
    network = CONSTRUCTORS["network"]().init_from_data(X, seed=0)
    network.solve(X, Y)
    return network


MODULES = {
    "layer": lambda: CONSTRUCTORS["layer"]().init_from_data(X.float(), seed=0),
    "network": fit_network,
    "kmeans": lambda: CONSTRUCTORS["kmeans"]().fit(X),
    "online_kmeans": lambda: CONSTRUCTORS["online_kmeans"]().partial_fit(X.float()),
    "som": lambda: CONSTRUCTORS["som"]().fit(X),
    "least_squares": lambda: CONSTRUCTORS["least_squares"]().update(X, Y),
    "least_squares_gram": lambda: CONSTRUCTORS["least_squares_gram"]().update(X, Y),
    "interpolator": lambda: RBFInterpolator(X[:20], Y[:20]),
    "interpolator_gaussian": lambda: RBFInterpolator(X[:20], Y[:20], basis="gaussian"),
    "regressor": lambda: ESTIMATORS["regressor"]().model_,
    "regressor_refined": lambda: ESTIMATORS["regressor_refined"]().model_,
    "classifier": lambda: ESTIMATORS["classifier"]().model_,
    "classifier_refined": lambda: ESTIMATORS["classifier_refined"]().model_,
    "pnn": lambda: ESTIMATORS["pnn"]().model_,
}


class UserModule(LightningModule):
    """A user's own module, whose layer `InitFromData` initializes."""

    def __init__(self):
        super().__init__()
        self.model = RBFNetwork(3, 5)

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        return (self(batch[0])[:, 0] - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


# The class, its options and the targets.
LIGHTNING_MODULES = {
    "regression": (RBFModule, {"n_centers": 6, "solver": "lstsq", "seed": 0}, Y),
    "regression_refined": (RBFModule, {"n_centers": 6, "seed": 0, **REFINED}, Y),
    "classification": (RBFModule, {"n_centers": 6, "solver": "lstsq", "seed": 0}, CLASS_INDICES),
    "classification_refined": (RBFModule, {"n_centers": 6, "seed": 0, **REFINED}, CLASS_INDICES),
    "kmeans": (KMeansModule, {"n_clusters": 3, "seed": 0}, Y),
    "som": (SOMModule, {"shape": (2, 3), "seed": 0}, Y),
    "user": (UserModule, {}, Y),
}
UNFINISHED_STEP_COUNT = 3

COMMANDS = {
    "regression": "--data.target price --data.holdout 0.25 --model.n_centers 6",
    "classification": "--data.target kind --model.n_centers 6 --data.holdout 0.25"
    " --model.solver gradient --model.steps 8",
    "kmeans": "--model KMeansModule --model.n_clusters 3 --data.standardize true",
    "som": "--model SOMModule --model.shape [2,3] --data.target kind",
}


def compute_estimator_outputs(name, estimator):
    """The results of every prediction method, and the fitted attributes."""
    queries = {
        "regressor_frame": pd.DataFrame(QUERIES.numpy(), columns=FRAME.columns),
        "regressor_heavy_tails": (4 * QUERIES).exp(),
        "regressor_wide": QUERIES + GROUP_OFFSETS[: len(QUERIES)],
    }.get(name, QUERIES)
    methods = "predict", "predict_proba", "decision_function", "transform", "novelty"
    outputs = {m: getattr(estimator, m)(queries) for m in methods if hasattr(estimator, m)}
    if isinstance(estimator, estimators.RBFRegressor):
        outputs["std"] = estimator.predict(queries, return_std=True)[1]
    attributes = [key for key in vars(estimator) if key.endswith("_") and key != "model_"]
    outputs |= {key: getattr(estimator, key) for key in attributes}
    return convert_to_lists(outputs)


def compute_module_outputs(module):
    """The module's results. Those that learn incrementally then take one more batch."""
    if isinstance(module, LeastSquares):
        outputs = {"weight": module.solve().weight, "n_rows": module.n_rows}
        outputs["updated"] = module.update(QUERIES, QUERIES[:, 0]).solve("auto").weight
        return convert_to_lists(outputs)
    queries = QUERIES.to(get_dtype(module))
    outputs = {"forward": module(queries)}
    if isinstance(module, rbf_torch.RBFModel):
        outputs |= {"predict": module.predict(queries), "novelty": module.novelty(queries)}
        if module.classes is None:
            outputs["std"] = module.std(queries)
        else:
            outputs["log_probabilities"] = module.log_probabilities(queries)
            outputs["classes"] = module.classes
    if isinstance(module, SOM):
        outputs["u_matrix"] = module.u_matrix()
    if isinstance(module, KMeans | OnlineKMeans | SOM):
        outputs |= {"centers": module.centers.clone(), "inertia": module.inertia}
        outputs["updated"] = module.partial_fit(queries).centers
    return convert_to_lists(outputs)


def get_dtype(model):
    """The dtype in which `model`, a module or an estimator, computes its outputs."""
    model = getattr(model, "model_", model)
    if isinstance(model, LeastSquares | RBFInterpolator):
        return torch.float64
    if isinstance(model, torch.nn.Sequential):
        return model[-1].centers.dtype
    return (model.rbf if isinstance(model, RBFNetwork) else model).centers.dtype


def convert_to_lists(outputs):
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in outputs.items()}


def make_trainer(**options):
    flags = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    return Trainer(accelerator="cpu", max_epochs=-1, **dict.fromkeys(flags, False), **options)


def make_loader(targets):
    targets = targets.float() if targets.is_floating_point() else targets
    return DataLoader(TensorDataset(X.float(), targets), batch_size=30)


def run_command(line):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(line.split())
    return output.getvalue()


def run_test_command(name):
    """The numbers in the last line of `rbf-torch test`: the scores and the row count."""
    line = run_command(f"test --ckpt_path {name}.ckpt --data.path table.csv").splitlines()[-1]
    return [float(number) for number in re.findall(r"[ (](-?\d[\d.e+-]*)", line)]


class SaveUnfinished(Callback):
    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == UNFINISHED_STEP_COUNT:
            trainer.save_checkpoint("unfinished.ckpt")


def write_estimators():
    for name, fit in ESTIMATORS.items():
        estimator = fit()
        Path(f"{name}.pkl").write_bytes(pickle.dumps(estimator))
        yield name, compute_estimator_outputs(name, estimator)


def write_modules():
    for name, fit in MODULES.items():
        module = fit()
        rbf_torch.save(module, f"{name}.pt")
        torch.save(module.state_dict(), f"{name}.state_dict.pt")
        Path(f"{name}.pkl").write_bytes(pickle.dumps(module))
        yield name, compute_module_outputs(module)


def write_checkpoints():
    for name, (module_class, options, targets) in LIGHTNING_MODULES.items():
        callbacks = {"user": [InitFromData(solve=True)], "regression_refined": [SaveUnfinished()]}
        module, trainer = (
            module_class(**options),
            make_trainer(max_steps=8, callbacks=callbacks.get(name)),
        )
        trainer.fit(module, make_loader(targets))
        trainer.save_checkpoint(f"{name}.ckpt")
        yield name, compute_module_outputs(module.model)
    yield "unfinished", compute_module_outputs(rbf_torch.load("unfinished.ckpt"))


def write_commands():
    shutil.copy(STORED / "format1" / "table.csv", "table.csv")
    for name, options in COMMANDS.items():
        run_command(f"fit --data.path table.csv {options} --output {name}.ckpt")
        run_command(f"predict --ckpt_path {name}.ckpt --data.path table.csv --output {name}.csv")
        yield name, {"scores": run_test_command(name)}
    for picture in Path().glob("*.png"):
        picture.unlink()


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (write_estimators, write_modules, write_checkpoints, write_commands):
        directory = Path(sys.argv[1], write.__name__.removeprefix("write_"))
        directory.mkdir(parents=True)
        with contextlib.chdir(directory):
            torch.save(dict(write()), "outputs.pt")
