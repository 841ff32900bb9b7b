"""Whatever a released version stored opens, and gives the outputs that it gave then."""

import os
import pickle
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

import rbf_torch
from rbf_torch.lightning import InitFromData, RBFModule
from tests.reference import assert_close
from tests.stored import fixtures
from tests.stored.fixtures import compute_module_outputs, get_dtype, make_loader, make_trainer

FORMAT2 = fixtures.STORED / "format2"
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}


@pytest.fixture(autouse=True)
def isolate_directory_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def load_expected(directory, name):
    return torch.load(FORMAT2 / directory / "outputs.pt")[name]


def assert_outputs_match(actual, expected, dtype):
    for key, value in expected.items():
        if np.asarray(value).dtype.kind == "f":
            actual_array, expected_array = np.asarray(actual[key]), np.asarray(value)
            assert_close(actual_array, expected_array, TOLERANCES[dtype])
        else:
            assert actual[key] == value, key


def assert_module_matches(module, directory, name):
    outputs = compute_module_outputs(module)
    assert_outputs_match(outputs, load_expected(directory, name), get_dtype(module))


def test_every_public_class_has_a_fixture():
    def list_types(directory):
        return {type(pickle.loads(p.read_bytes())) for p in (FORMAT2 / directory).glob("*.pkl")}

    assert {t.__name__ for t in list_types("estimators")} == set(rbf_torch.sklearn.__all__)
    unreleased = {rbf_torch.RecursiveLeastSquares}
    assert list_types("modules") == set(rbf_torch.storage.KINDS.values()) - unreleased


@pytest.mark.parametrize("name", fixtures.ESTIMATORS)
def test_pickled_estimator_predicts(name):
    estimator = pickle.loads((FORMAT2 / "estimators" / f"{name}.pkl").read_bytes())
    for restored in (estimator, pickle.loads(pickle.dumps(estimator))):
        outputs = fixtures.compute_estimator_outputs(name, restored)
        assert_outputs_match(outputs, load_expected("estimators", name), get_dtype(restored))
    assert repr(clone(estimator)) == repr(estimator)


@pytest.mark.parametrize("name", fixtures.MODULES)
def test_model_file_opens(name):
    assert_module_matches(rbf_torch.load(FORMAT2 / "modules" / f"{name}.pt"), "modules", name)


@pytest.mark.parametrize("name", fixtures.MODULES)
def test_state_dict_loads_strictly(name):
    if name in fixtures.CONSTRUCTORS:
        module = fixtures.CONSTRUCTORS[name]()
    else:  # The fit decides the shapes of an RBFModel.
        module = rbf_torch.load(FORMAT2 / "modules" / f"{name}.pt")
        for tensor in module.state_dict().values():
            tensor.zero_()
    module.load_state_dict(torch.load(FORMAT2 / "modules" / f"{name}.state_dict.pt"))
    assert_module_matches(module, "modules", name)


@pytest.mark.parametrize("name", fixtures.MODULES)
def test_pickled_module_opens_and_saves_in_the_current_format(name):
    module = pickle.loads((FORMAT2 / "modules" / f"{name}.pkl").read_bytes())
    rbf_torch.save(module, "model.pt")
    assert_module_matches(module, "modules", name)
    assert_module_matches(rbf_torch.load("model.pt"), "modules", name)


@pytest.mark.parametrize("name", [*fixtures.LIGHTNING_MODULES, "unfinished"])
def test_checkpoint_opens(name):
    path = FORMAT2 / "checkpoints" / f"{name}.ckpt"
    module_class = RBFModule if name == "unfinished" else fixtures.LIGHTNING_MODULES[name][0]
    assert_module_matches(module_class.load_from_checkpoint(path).model, "checkpoints", name)
    if name != "user":
        assert_module_matches(rbf_torch.load(path), "checkpoints", name)


def test_unfinished_checkpoint_resumes():
    module_class, options, targets = fixtures.LIGHTNING_MODULES["regression_refined"]
    module, trainer = module_class(**options), make_trainer()
    trainer.fit(module, make_loader(targets), ckpt_path=FORMAT2 / "checkpoints" / "unfinished.ckpt")
    assert trainer.global_step == module.progress.step == options["steps"]
    # Resuming in mid-epoch repeats a batch, so the uninterrupted run is matched only roughly.
    expected = load_expected("checkpoints", "regression_refined")["forward"]
    assert_close(module(fixtures.QUERIES.float()), expected, 0.1)


def test_resuming_does_not_initialize_a_trained_layer_again():
    module, trainer = fixtures.UserModule(), make_trainer(max_steps=8, callbacks=[InitFromData()])
    trainer.fit(module, make_loader(fixtures.Y), ckpt_path=FORMAT2 / "checkpoints" / "user.ckpt")
    assert_module_matches(module.model, "checkpoints", "user")


@pytest.mark.parametrize("name", fixtures.COMMANDS)
def test_command_checkpoint_predicts_and_keeps_its_holdout_split(name):
    for filename in (f"{name}.ckpt", "table.csv"):
        shutil.copy(FORMAT2 / "commands" / filename, filename)
    fixtures.run_command(f"predict --ckpt_path {name}.ckpt --data.path table.csv")
    actual, expected = (
        pd.read_csv(path, keep_default_na=False)
        for path in ("predictions.csv", FORMAT2 / "commands" / f"{name}.csv")
    )
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-4, atol=1e-6)
    scores = fixtures.run_test_command(name)
    np.testing.assert_allclose(scores, load_expected("commands", name)["scores"], rtol=1e-3)
