import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.serialization import config as serialization_config

import rbf_torch
from rbf_torch import SOM, KMeans, LeastSquares, OnlineKMeans, RBFInterpolator, RBFLayer, RBFNetwork
from rbf_torch.cli import main
from rbf_torch.sklearn import RBFClassifier, RBFRegressor
from tests.reference import assert_close

STORED = Path(__file__).parent / "stored"
X = torch.arange(120.0, dtype=torch.float64).square().sin().view(60, 2)
Y = X[:, 0] * X[:, 1]
MAKERS = {
    "layer": lambda x: RBFLayer(
        2, np.int64(3), basis="matern32", sigma=np.float32(2), dtype=x.dtype
    ),
    "network": lambda x: RBFNetwork.from_centers(
        x[:4], 2, sigma_per="center_feature", normalize=True, learn_centers=False, bias=False
    ),
    "kmeans": lambda x: KMeans(np.int64(3), init=x[:3], metric="cosine").fit(x),
    "online_kmeans": lambda x: OnlineKMeans(3, lr=np.float32(0.1), seed=np.int64(1)).fit(x),
    "som": lambda x: SOM((2, 3), topology="hexagonal", periodic=True).fit(x),
    "interpolator": lambda x: RBFInterpolator(x, Y),
    "least_squares": lambda x: LeastSquares().update(x, Y),
    "regressor": lambda x: (
        RBFRegressor(5, solver="gradient", steps=5, random_state=0).fit(x, Y).model_
    ),
    "classifier": lambda x: (
        RBFClassifier(5, random_state=0).fit(x, np.where(Y > 0, "NA", "007")).model_
    ),
}


def outputs(model, x):
    if isinstance(model, LeastSquares):
        return model.solve().weight
    if not isinstance(model, rbf_torch.RBFModel):
        return model(x).detach()
    extra = model.std(x) if model.classes is None else model.log_probabilities(x)
    return torch.cat([model(x), extra, model.novelty(x)[:, None]], 1).detach()


@pytest.mark.parametrize("name", MAKERS)
def test_saved_equals_loaded(name, dtype, tmp_path):
    x, path = X.to(dtype), tmp_path / "model.pt"
    model = MAKERS[name](x)
    rbf_torch.save(model, path)
    before = torch.get_rng_state()
    loaded = rbf_torch.load(path)
    assert torch.equal(before, torch.get_rng_state())
    assert type(loaded) is type(model) and repr(loaded) == repr(model)
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    torch.testing.assert_close(outputs(loaded, x), outputs(model, x), rtol=0, atol=0)


@pytest.mark.parametrize("folder", ["format1", "format2"])
@pytest.mark.parametrize("name", MAKERS)
def test_files_of_every_format_open(name, folder):
    expected = torch.load(STORED / folder / "outputs.pt")[name]
    assert_close(outputs(rbf_torch.load(STORED / folder / f"{name}.pt"), X), expected, 1e-9)


@pytest.mark.parametrize("name", ["regression", "classification", "kmeans", "som"])
def test_checkpoints_of_format_1_still_predict(name, tmp_path):
    folder, output = STORED / "format1", tmp_path / "predictions.csv"
    paths = folder / f"{name}.ckpt", folder / "table.csv", output
    flags = zip(("--ckpt_path", "--data.path", "--output"), map(str, paths))
    main(["predict", *(word for pair in flags for word in pair)])
    found, expected = (
        pd.read_csv(p, keep_default_na=False) for p in (output, folder / f"{name}.csv")
    )
    pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-4, atol=1e-6)
    assert isinstance(rbf_torch.load(paths[0]), rbf_torch.RBFModel | KMeans | SOM)


def test_a_basis_is_stored_by_name(tmp_path):
    def bump(r):
        return 1 / (1 + r**4)

    layer, path = RBFLayer(2, 3, basis=bump), tmp_path / "layer.pt"
    with pytest.raises(ValueError, match="register_basis"):
        rbf_torch.save(layer, path)
    rbf_torch.register_basis("quartic_bump", bump)
    rbf_torch.save(layer, path)
    assert torch.equal(rbf_torch.load(path)(X), layer(X))


def test_a_wrong_argument_is_not_blamed_on_the_file(tmp_path):
    rbf_torch.save(RBFLayer(2, 3), path := tmp_path / "model.pt")
    for device in ("gpu", "cuda:99"):
        with pytest.raises(ValueError, match=f"map_location.*{device}"):
            rbf_torch.load(path, device)
    with pytest.raises(ValueError, match=r"save its \.model_"):
        rbf_torch.save(RBFRegressor(), path)


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_unusable_files_get_a_clear_error(tmp_path):
    path = tmp_path / "model.pt"
    layer = RBFLayer(2, 300)
    rbf_torch.save(layer, path)
    good, contents = path.read_bytes(), torch.load(path)
    flipped = good.replace(layer.centers.detach().numpy().tobytes()[:8], bytes(8))
    for raw in (good[: len(good) // 2], b"", b"a,b\n1,2\n", flipped):
        path.write_bytes(raw)
        with pytest.raises(ValueError, match="truncated or damaged"):
            rbf_torch.load(path)
    for other, message in (
        ({"weight": torch.ones(2)}, "holds something else"),
        (contents | {"rbf_torch": contents["rbf_torch"] | {"format": 99}}, "newer format 99"),
        (contents | {"state_dict": {}}, "damaged"),
        (contents | {"extra": Intruder(tmp_path / "ran")}, "more than tensors"),
    ):
        torch.save(other, path)
        with pytest.raises(ValueError, match=message):
            rbf_torch.load(path)
    assert not (tmp_path / "ran").exists()


def test_a_process_killed_while_saving_leaves_the_old_file(tmp_path):
    path, layer = tmp_path / "model.pt", RBFLayer(2, 3)
    rbf_torch.save(layer, path)
    program = f"""
import os, sys, torch, rbf_torch
assert not {{"pytorch_lightning", "sklearn", "matplotlib", "triton", "pyarrow"}} & set(sys.modules)
def die(contents, file):
    file.write(b"half"); file.flush(); os._exit(9)
torch.save = die
rbf_torch.save(rbf_torch.RBFLayer(5, 5), {str(path)!r})
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=STORED.parents[1]).returncode == 9
    assert torch.equal(rbf_torch.load(path).centers, layer.centers)


def test_a_flipped_bit_raises_or_is_harmless(tmp_path):
    layer, path = RBFLayer(2, 3), tmp_path / "model.pt"
    rbf_torch.save(layer, path)
    original = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        directory_start = 8 * archive.start_dir
    # Every bit of the central directory, which no checksum covers, and a sample of the others.
    for bit in [*range(0, directory_start, 7), *range(directory_start, 8 * len(original))]:
        contents = bytearray(original)
        contents[bit // 8] ^= 1 << bit % 8
        path.write_bytes(contents)
        try:
            loaded = rbf_torch.storage.read(path)["state_dict"]
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert all(torch.equal(loaded[k], v) for k, v in layer.state_dict().items()), bit


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}], ids=str)
def test_serialization_settings_are_neither_obeyed_nor_changed(tmp_path, setting):
    layer, path = RBFLayer(2, 3), tmp_path / "model.pt"
    with serialization_config.patch(setting):
        before = serialization_config.get_config_copy()
        rbf_torch.save(layer, path)
        assert torch.equal(rbf_torch.load(path).centers, layer.centers)
        assert serialization_config.get_config_copy() == before
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_a_file_without_checksums_opens(tmp_path):
    contents = torch.load(STORED / "format2" / "layer.pt")
    with serialization_config.patch({"save.compute_crc32": False}):
        torch.save(contents, tmp_path / "model.pt")
    loaded = rbf_torch.load(tmp_path / "model.pt")
    assert torch.equal(loaded.centers, contents["state_dict"]["centers"])


def test_an_invalid_option_names_the_file(tmp_path):
    contents = torch.load(STORED / "format2" / "layer.pt")
    contents["rbf_torch"]["options"]["basis"] = "unregistered"
    torch.save(contents, tmp_path / "model.pt")
    with pytest.raises(ValueError, match=r"model\.pt.*unregistered"):
        rbf_torch.load(tmp_path / "model.pt")


def test_the_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    rbf_torch.save(RBFLayer(2, 3), "~/model.pt")
    assert (tmp_path / "model.pt").exists() and rbf_torch.load("~/model.pt").n_centers == 3
