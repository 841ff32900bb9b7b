import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, random_split

import rbf_torch
from rbf_torch import SOM, KMeans
from rbf_torch.lightning import KMeansModule, SOMModule, loaders
from tests.lightning.helpers import blobs, loader, trainer


@pytest.mark.parametrize(
    ("kind", "core", "size"), [(KMeansModule, KMeans, 3), (SOMModule, SOM, (3, 4))]
)
def test_a_module_fits_saves_and_resumes_as_its_clusterer(kind, core, size, dtype, monkeypatch):
    x, y = blobs(100)
    x = x.to(dtype)
    module, run = kind(size, seed=0), trainer(enable_checkpointing=True)
    run.fit(module, loader(x, y, shuffle=True), DataLoader(x, 30))
    expected, path = core(size, seed=0).fit(x), run.checkpoint_callback.best_model_path
    error = float(torch.cdist(x, expected.centers).amin(1).mean())
    assert run.callback_metrics["val_quantization_error"] == pytest.approx(error, 1e-4)
    assert torch.equal(torch.cat(run.predict(module, DataLoader(x, 30))), expected.labels)
    monkeypatch.setattr(core, "fit", lambda *args, **kwargs: pytest.fail("fitted again"))
    resumed = kind(size)
    trainer().fit(resumed, loader(x), ckpt_path=path)
    for model in (rbf_torch.load(path), kind.load_from_checkpoint(path).model, resumed.model):
        torch.testing.assert_close(model.centers, expected.centers)


def test_a_loader_of_bare_rows_is_streamed():
    x, index = blobs(100)
    module = KMeansModule(3, seed=0)
    trainer().fit(module, DataLoader(x.numpy(), 16))
    assert len(set(zip(module(x).tolist(), index.tolist()))) == 3


class Counted(Dataset):
    def __init__(self, x):
        self.x, self.reads = x, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index], "label"


@pytest.mark.parametrize("is_small", [True, False])
def test_a_small_data_set_is_read_once_and_a_large_one_is_streamed(is_small, monkeypatch):
    if not is_small:
        monkeypatch.setattr(loaders, "MAX_KEPT_BYTES", 100)
    x, _ = blobs(100)
    rows, module = Counted(x), SOMModule(4, init=x[:4], epochs=5)
    trainer().fit(module, DataLoader(rows, 10, shuffle=True))
    assert (rows.reads < 2 * len(x)) == is_small
    torch.testing.assert_close(module.model.centers, SOM(4, init=x[:4], epochs=5).fit(x).centers)


def test_a_split_of_rows_that_are_their_own_targets():
    x, _ = blobs(100)
    part, rest = random_split(TensorDataset(x, x), [60, 40])
    module, run = KMeansModule(3, seed=0), trainer()
    run.fit(module, DataLoader(part, 16), DataLoader(rest, 16))
    expected = KMeans(3, seed=0).fit(x[part.indices]).centers
    torch.testing.assert_close(module.model.centers, expected)
    error = torch.cdist(x[rest.indices], expected).amin(1).mean().item()
    assert run.callback_metrics["val_quantization_error"] == pytest.approx(error, 1e-4)


def test_a_subset_by_a_reversed_array():
    x, module = blobs(100)[0], KMeansModule(3, seed=0)
    trainer().fit(module, DataLoader(Subset(TensorDataset(x), np.arange(60)[::-1]), 16))
    torch.testing.assert_close(module.model.centers, KMeans(3, seed=0).fit(x[:60].flip(0)).centers)


def test_a_map_with_missing_values_is_scored_on_several_loaders():
    x, _ = blobs(100)
    x[::7, 0] = torch.nan
    module, run = SOMModule((3, 3), allow_nan=True), trainer()
    run.fit(module, loader(x))
    run.test(module, [loader(x), loader(x[:10])], verbose=False)
    logged = run.callback_metrics["test_quantization_error/dataloader_idx_1"]
    assert logged == pytest.approx(module.model.quantization_error(x[:10]), 1e-5)
