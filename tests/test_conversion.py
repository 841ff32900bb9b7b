"""Every entry point honours or refuses masks, imaginary parts, batches and column names."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import rbf_torch
from rbf_torch import (
    SOM,
    KMeans,
    LeastSquares,
    RBFInterpolator,
    RBFLayer,
    RBFNetwork,
    batches,
    checks,
    functional,
)
from rbf_torch import sklearn as estimators
from rbf_torch.batches import Source
from rbf_torch.conversion import convert_to_tensor
from tests import reference
from tests.reference import assert_close
from tests.simulated_device import Simulated

pytestmark = pytest.mark.filterwarnings("ignore:.*MaskedTensor")

X = np.random.default_rng(0).random((40, 3))
Y, LABELS = X.sum(1), np.arange(40) % 2
MASK = np.arange(X.size).reshape(X.shape) == 17 * 3 + 2

MASKED_INPUTS = {
    "array": lambda x: np.ma.masked_array(x, MASK),
    "integers": lambda x: np.ma.masked_array((100 * x).astype(int), MASK),
    "rows": lambda x: list(np.ma.masked_array(x, MASK)),
    "tensor": lambda x: torch.masked.masked_tensor(torch.tensor(x), torch.tensor(~MASK)),
    "nullable": lambda x: pd.DataFrame(x, dtype="Float64").mask(MASK),
}
COMPLEX_INPUTS = {
    "array": lambda x: x + 1j,
    "tensor": lambda x: torch.tensor(x + 1j),
}
# Each receives an invalid (40, 3) input.
ENTRY_POINTS = {
    "from_centers": RBFLayer.from_centers,
    "solve_x": lambda x: RBFNetwork(3, 4).solve(x, Y),
    "solve_y": lambda y: RBFNetwork(3, 4, 3).solve(X, y),
    "least_squares": lambda x: LeastSquares().update(x, Y),
    "lstsq_a": lambda a: functional.lstsq(a, Y),
    "lstsq_b": lambda b: functional.lstsq(X, b),
    "nearest": lambda x: functional.nearest(x, X),
    "points": lambda x: RBFInterpolator(x, Y),
    "values": lambda y: RBFInterpolator(X, y),
    "kmeans": lambda x: KMeans(2).fit(x),
    "model": lambda x: estimators.GRNN().fit(X, Y).model_.predict(x),
    "regressor_x": lambda x: estimators.RBFRegressor(4).fit(x, Y),
    "regressor_y": lambda y: estimators.RBFRegressor(4).fit(X, y),
    "regressor_centers": lambda x: estimators.RBFRegressor(centers=x).fit(X, Y),
    "score": lambda y: estimators.GRNN().fit(X, X).score(X, y),
    "pnn": lambda x: estimators.PNN().fit(X, LABELS).predict(x),
    "features": lambda x: estimators.RBFFeatures(4).fit(x),
    "estimator_kmeans": lambda x: estimators.KMeans(2).fit(x),
    "estimator_init": lambda x: estimators.KMeans(40, init=x).fit(X),
}


@pytest.mark.parametrize("kind", MASKED_INPUTS)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_masked_cells_are_refused(name, kind):
    if (name, kind) == ("regressor_x", "nullable"):  # A frame's missing cells are filled in.
        assert (
            "missing"
            in ENTRY_POINTS[name](MASKED_INPUTS[kind](X)).model_.schema["inputs"][
                MASK.any(0).argmax()
            ]["summary"]
        )
        return
    with pytest.raises(ValueError, match="NaN"):
        ENTRY_POINTS[name](MASKED_INPUTS[kind](X))


@pytest.mark.parametrize("kind", COMPLEX_INPUTS)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_complex_inputs_are_refused(name, kind):
    with pytest.raises(ValueError, match=r"(?i)complex"):
        ENTRY_POINTS[name](COMPLEX_INPUTS[kind](X))


def test_complex_objects_and_forward_inputs_are_refused():
    with pytest.raises(ValueError, match="real numbers"):
        convert_to_tensor("x", np.array([np.complex64(1j), 2.0], dtype=object))
    for module in (RBFLayer(3, 4), RBFInterpolator(X, Y), estimators.GRNN().fit(X, Y).model_):
        with pytest.raises(ValueError, match="real numbers"):
            module(torch.tensor(X + 1j))


@pytest.mark.parametrize("kind", ["array", "rows", "tensor", "nullable"])
def test_som_treats_masked_cells_as_missing(kind):
    masked, missing = MASKED_INPUTS[kind](np.where(MASK, -9999, X)), np.where(MASK, np.nan, X)
    som = SOM((2, 2), allow_nan=True, seed=0)
    assert_close(som.fit(masked).centers.clone(), som.fit(missing).centers, 1e-12)
    som = estimators.SOM((2, 2), allow_nan=True, random_state=0)
    assert_close(som.fit(masked).transform(masked), som.fit(missing).transform(missing), 1e-12)


def test_masked_labels_and_weights_are_refused():
    labels = np.array(["a", "b"])[LABELS]
    assert estimators.PNN().fit(X, np.ma.masked_array(labels)).classes_.tolist() == ["a", "b"]
    for values in (labels, LABELS):
        with pytest.raises(ValueError, match="y"):
            estimators.PNN().fit(X, np.ma.masked_array(values, MASK[:, 2]))
    with pytest.raises(ValueError, match=r"sample_weight.*NaN at row 17"):
        estimators.RBFRegressor(4).fit(X, Y, np.ma.masked_array(Y, MASK[:, 2]))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((4,), (4, 20, 2)), ((2, 3), (2, 3, 20)), ((3,), (20, 2)), ((), (3, 20, 2)), ((0,), (20, 2))],
)
def test_lstsq_solves_each_problem_of_a_batch(a_shape, b_shape, device):
    a, b = torch.randn(*a_shape, 20, 5).double(), torch.randn(b_shape).double()
    expected = torch.linalg.pinv(a) @ (b[..., None] if b_shape[-1] == 20 else b)
    torch.testing.assert_close(functional.lstsq(a.to(device), b).cpu(), expected)


@pytest.mark.parametrize("b_shape", [(80, 2), (3, 20, 2), ()])
def test_lstsq_refuses_mismatched_shapes(b_shape):
    with pytest.raises(ValueError, match=r"b: expected shape \(\*, 20, outputs\)"):
        functional.lstsq(torch.randn(4, 20, 5), torch.randn(b_shape))


@pytest.mark.parametrize("name", ["RBFRegressor", "RBFClassifier", "GRNN", "PNN"])
def test_saved_model_matches_columns_by_name(name, tmp_path):
    frame = pd.DataFrame(X, columns=["c", "a", "b"])
    rbf_torch.save(getattr(estimators, name)().fit(frame, X[:, 0] > 0.5).model_, tmp_path / "m.pt")
    model, reordered = rbf_torch.load(tmp_path / "m.pt"), frame[["a", "b", "c"]].assign(id="text")
    assert model.feature_names == ["c", "a", "b"]
    expected = model.predict(X)
    for table in (frame, reordered, pa.table(reordered), pd.DataFrame(X)):
        assert_close(model.predict(table), expected, 1e-12)
    assert_close(model.predict(reordered.iloc[3]), expected[3], 1e-9)
    with pytest.raises(ValueError, match="lacks the column 'a'"):
        model.predict(frame.rename(columns={"a": "z"}))


def test_given_centers_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["c", "a", "b"])
    for estimator_class in (estimators.RBFRegressor, estimators.RBFFeatures):
        estimator = estimator_class(centers=frame[["a", "b", "c"]][:5], sigma=1.0).fit(frame, Y)
        assert_close(estimator.centers_, X[:5], 1e-9)


def test_a_full_batch_on_an_accelerator_is_checked_with_one_read(monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_CELLS", 12)
    with Simulated("cuda") as simulated:
        x, y, weight = (torch.tensor(part).to(simulated.device) for part in (X, Y, Y))
        Source(x, y, weight, targets=True)
        assert simulated.syncs == 1
        with pytest.raises(ValueError, match=r"no negative value.*at row"):
            Source(x, y, -weight, targets=True)
        x[17, 2] = torch.inf
        with pytest.raises(ValueError, match="inf at row 17, column 2"):
            Source(x, allow_nan=True)


@pytest.mark.parametrize("allow_nan", [False, True])
def test_half_precision_sums_do_not_overflow(allow_nan, device):
    x = torch.full((1000, 8), 100.0, dtype=torch.float16, device=device)
    assert checks.sum_values(x, allow_nan) == 800_000


def test_unsigned_tensors_keep_their_values():
    x = torch.tensor([[1, 60_000]], dtype=torch.uint16)
    expected = reference.squared_distances(x, torch.zeros(1, 2)).sqrt()[0]
    assert_close(functional.nearest(x, torch.zeros(1, 2)).distances, expected, 1e-7)
