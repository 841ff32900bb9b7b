"""Run by `test_ddp.py`. Each of two ranks saves what it got."""

import sys

import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

from rbf_torch import RBFNetwork
from rbf_torch.cli import main
from rbf_torch.lightning import InitFromData, KMeansModule, OrderedPredictions, RBFModule, SOMModule
from tests.lightning.helpers import blobs, loader, trainer, wave
from tests.lightning.test_initialization import Plain

# A fixed sigma rules out a learned metric, whose selection varies with the order of the rows.
TABLE = (
    "--data.path t.csv --data.target y --model.n_centers 20 --model.solver gradient "
    "--model.sigma 0.75"
)


def results(devices):
    """What should not depend on the number of ranks. No row count here is even."""
    found = {}
    x, y = wave(101, dtype=torch.float64)
    ordered = OrderedPredictions()
    fixed = RBFModule(centers=x[:9], sigma=1.0, ridge=0.1, basis="gaussian")
    run = trainer(devices=devices, callbacks=[ordered])
    run.fit(fixed, loader(x, y, batch_size=10, shuffle=True), loader(x[:11], -y[:11], batch_size=5))
    found["val_mae"] = run.callback_metrics["val_mae"]
    run.predict(fixed, loader(x, batch_size=10))
    found["predictions"] = ordered.predictions
    for name, module, rows in (
        ("kmeans", KMeansModule(4, init=x[:4], algorithm="lloyd"), DataLoader(x, 10)),
        ("som", SOMModule((2, 3), init=x[:6]), loader(x, sampler=SubsetRandomSampler(range(51)))),
    ):
        trainer(devices=devices).fit(module, rows)
        found[name] = module.model.centers
    return found


def shared_states():
    """What only has to be the same on both ranks."""
    torch.manual_seed(torch.distributed.get_rank())
    own = Plain(RBFNetwork(2, 5, 3))
    trainer(devices=2, max_steps=0, callbacks=[InitFromData(solve=True)]).fit(
        own, loader(*blobs(51))
    )
    rows, options = loader(*wave(301), shuffle=True), {"solver": "gradient", "n_centers": 20}
    first, resumed = trainer(devices=2, max_steps=6), RBFModule(steps=20, **options)
    first.fit(RBFModule(steps=20, **options), rows, loader(*wave(1)))
    first.save_checkpoint("half.ckpt")
    trainer(devices=2).fit(resumed, rows, ckpt_path="half.ckpt")
    assert resumed.progress.step == 20
    return {"own": own.state_dict(), "resumed": resumed.state_dict()}


if __name__ == "__main__":
    ranks = ["--trainer.devices", "2", "--trainer.accelerator", "cpu"]
    sys.modules["matplotlib"] = None  # Pictures take time, and are tested elsewhere.
    main(["fit", *TABLE.split(), "--model.steps", "40", *ranks])
    main(["predict", "--ckpt_path", "model.ckpt", "--data.path", "t.csv", *ranks])
    torch.save((results(2), shared_states()), f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
