"""An ONNX file gives the model's own predictions, from raw columns."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

import rbf_torch
from rbf_torch.fitting import calibration
from rbf_torch.sklearn import GRNN, RBFClassifier, RBFRegressor
from tests.frames import make_mixed_frame

FRAME, Y = make_mixed_frame(700)
QUERIES = make_mixed_frame(40, seed=1)[0]
QUERIES.loc[0, ["city", "shop"]] = "Atlantis"
needs_runtime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="needs onnxruntime")
DTYPES = {"tensor(double)": "f8", "tensor(int64)": "i8", "tensor(bool)": bool}


def run_session(path, columns):
    from onnxruntime import InferenceSession

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {
        value.name: np.asarray(columns[value.name], DTYPES[value.type])
        if value.type in DTYPES
        else columns[value.name].fillna("").to_numpy(object)
        for value in session.get_inputs()
    }
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, feed)))


@needs_runtime
@pytest.mark.parametrize("estimator_class", [RBFRegressor, RBFClassifier])
@pytest.mark.parametrize("is_large", [False, True])
def test_export_agrees_with_the_estimator(estimator_class, is_large, tmp_path, monkeypatch):
    """A small table gives a float64 closed form, and a large one every part in float32."""
    monkeypatch.setattr(calibration, "_select_weight", lambda *_: 0.5)
    rows, path = np.r_[:700, :90] if is_large else np.r_[:80], tmp_path / "model.onnx"
    y = (
        Y
        if estimator_class is RBFRegressor
        else np.array(["NA", "007", "c"])[np.digitize(Y, [1, 3])]
    )
    frame = FRAME.drop(columns="shop") if is_large and estimator_class is RBFClassifier else FRAME
    model = estimator_class(steps=10, random_state=0).fit(frame.iloc[rows], y[rows])
    if is_large and estimator_class is RBFRegressor:
        model.partial_fit(QUERIES[5:15], y[:10])
    rbf_torch.export_onnx(model, path)
    assert rbf_torch.__path__[0].encode() not in path.read_bytes()
    for queries in (pd.concat([QUERIES, FRAME[:5]]), QUERIES[:1]):
        actual, expected = run_session(path, queries), {"novelty": model.novelty(queries)}
        if estimator_class is RBFRegressor:
            expected |= dict(zip(("prediction", "std"), model.predict(queries, return_std=True)))
        else:
            expected["probabilities"] = model.predict_proba(queries)
            assert actual.pop("prediction").tolist() == model.predict(queries).tolist()
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, 1e-4, 1e-4, err_msg=name)


@needs_runtime
def test_model_of_an_array_takes_one_matrix(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 2))
    model = GRNN().fit(x[:40], np.sin(x[:40]))
    rbf_torch.export_onnx(model.model_, tmp_path / "model.onnx")
    actual = run_session(tmp_path / "model.onnx", {"x": x[40:]})["prediction"]
    np.testing.assert_allclose(actual, model.predict(x[40:]), atol=1e-6)


def test_refused_export_names_the_cause_and_keeps_the_old_file(tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    frame = pd.DataFrame({"sold": pd.date_range("2024-01-01", periods=20)})
    with pytest.raises(ValueError, match=r"column 'sold'.*dates"):
        rbf_torch.export_onnx(GRNN().fit(frame, Y[:20]), path)
    with pytest.raises(ValueError, match=r"RBFModel.*KMeans"):
        rbf_torch.export_onnx(rbf_torch.KMeans(2), path)
    assert path.read_text() == "old"


@needs_runtime
def test_padded_labels_and_float_categories_are_recognised(tmp_path):
    rng = np.random.default_rng(0)
    codes, levels = rng.integers(0, 3, 60), rng.choice([0, 0.5, 1], 60)
    labels = np.array([" x", "y y ", "z"])[codes]
    frame = pd.DataFrame({"label": labels, "level": pd.Categorical(levels)})
    model = GRNN().fit(frame, codes + levels)
    rbf_torch.export_onnx(model, tmp_path / "model.onnx")
    for queries in (frame, frame[:1].assign(label="")):
        actual = run_session(tmp_path / "model.onnx", queries)["prediction"]
        np.testing.assert_allclose(actual, model.predict(queries), atol=1e-5)
