"""Raw data frames in the estimators, and in the models that they save."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rbf_torch
from rbf_torch.sklearn import GRNN, PNN, RBFClassifier, RBFRegressor
from rbf_torch.tables import Schema
from rbf_torch.tables.readers.typed import convert_frame
from tests.frames import make_mixed_frame

FRAME, Y = make_mixed_frame(400)
QUERIES, EXPECTED = make_mixed_frame(300, seed=1)


@pytest.fixture(scope="module")
def regressor():
    return RBFRegressor(random_state=0).fit(FRAME, Y)


def test_every_type_of_column_is_used(regressor):
    assert regressor.score(QUERIES, EXPECTED) > 0.85
    importances = dict(zip(regressor.feature_names_in_, regressor.feature_importances_))
    assert list(importances) == list(FRAME) and sum(importances.values()) == pytest.approx(1)
    assert importances.pop("noise") < min(importances.values()) / 2
    assert max(importances, key=importances.get) == "shop"


def test_intervals_cover_despite_the_target_encoding(regressor):
    lower, upper = regressor.predict_interval(QUERIES)
    assert 0.84 < np.mean((lower < EXPECTED) & (upper > EXPECTED)) < 0.99


@pytest.mark.parametrize("convert", [pa.table, pl.from_pandas, lambda frame: frame.to_dict("list")])
def test_other_kinds_of_table_give_the_same_predictions(regressor, convert):
    np.testing.assert_array_equal(regressor.predict(convert(QUERIES)), regressor.predict(QUERIES))


@pytest.mark.parametrize("estimator_class", [GRNN, PNN, RBFClassifier])
def test_polars_and_pandas_give_the_same_fit(estimator_class):
    frame, y = FRAME[:90].drop(columns=["zone", "shop"]), Y[:90]
    y, predictions = y if estimator_class is GRNN else np.where(y > 2, "high", "low"), []
    for table in (frame, pl.from_pandas(frame)):
        np.random.seed(0)
        predictions.append(estimator_class().fit(table, y).predict(QUERIES))
    np.testing.assert_array_equal(*predictions)


def test_columns_match_by_name(regressor):
    expected = regressor.predict(QUERIES)
    shuffled = QUERIES[list(QUERIES)[::-1]].assign(extra="text").set_axis(QUERIES.index[::-1])
    np.testing.assert_array_equal(regressor.predict(shuffled), expected)
    np.testing.assert_array_equal(regressor.predict(QUERIES.to_numpy()), expected)
    with pytest.raises(ValueError, match="lacks the column 'zone'"):
        regressor.predict(QUERIES.drop(columns="zone"))
    with pytest.raises(ValueError, match="row 2, column 'area'"):
        regressor.predict(QUERIES.assign(area=np.where(QUERIES.index == 2, np.inf, 1)))


def test_unseen_category_is_treated_as_missing(regressor):
    unseen, missing = (QUERIES.assign(city=value, shop=value) for value in ("Atlantis", None))
    np.testing.assert_array_equal(regressor.predict(unseen), regressor.predict(missing))


def test_saved_model_predicts_a_frame_and_a_file(regressor, tmp_path):
    rbf_torch.save(regressor.model_, tmp_path / "model.pt")
    QUERIES.to_csv(tmp_path / "new.csv", index=False)
    mean, std = regressor.predict(QUERIES, return_std=True)
    for table in (QUERIES, tmp_path / "new.csv"):
        columns = rbf_torch.load(tmp_path / "model.pt").predict_table(table)
        assert list(columns) == ["prediction", "std", "novelty"]
        np.testing.assert_allclose([columns["prediction"], columns["std"]], [mean, std], 1e-6)


def test_dates_carry_their_trend_and_cycles():
    hours = np.random.default_rng(0).integers(24 * 700, size=700)
    frame = pd.DataFrame({"when": pd.Timestamp("2020-01-06") + pd.to_timedelta(hours, "h")})
    y = hours / 8000 + np.cos(hours * np.pi / 12) + (frame.when.dt.weekday > 4)
    model = RBFRegressor(random_state=0).fit(frame[:400], y[:400])
    assert model.score(frame[400:], y[400:]) > 0.97
    for when in (frame.when.dt.strftime("%d.%m.%Y %H:%M"), frame.when.dt.tz_localize("Asia/Tokyo")):
        np.testing.assert_allclose(model.predict(when.to_frame()), model.predict(frame), atol=1e-6)


def test_rows_of_weight_zero_do_not_affect_the_encoding():
    weight, y = np.r_[np.ones(200), np.zeros(200)], np.r_[Y[:200], Y[200:] + 100]
    weighted = RBFRegressor(10, random_state=0).fit(FRAME, y, weight)
    expected = RBFRegressor(10, random_state=0).fit(FRAME[:200], Y[:200], weight[:200])
    np.testing.assert_allclose(weighted.predict(QUERIES), expected.predict(QUERIES), 1e-6)


def test_importances_of_an_array_follow_the_sizes_of_the_effects():
    x = np.random.default_rng(0).normal(size=(300, 3)) * [1, 1000, 1]
    model = RBFRegressor(random_state=0).fit(x, 3 * x[:, 0] + x[:, 1] / 1000)
    np.testing.assert_allclose(model.feature_importances_, [0.75, 0.25, 0], atol=0.03)


def test_polars_categoricals_and_intervals_are_encoded():
    pl, rng = pytest.importorskip("polars"), np.random.default_rng(0)
    y = rng.integers(0, 3, 60).astype(float)
    labels = pl.Series(np.array(["a", "b", "c"])[y.astype(int)])
    for frame in (
        pl.DataFrame({"s": labels.cast(pl.Categorical)}),
        pl.DataFrame({"s": labels.cast(pl.Enum(["a", "b", "c"]))}),
        pd.DataFrame({"s": pd.cut(y, 3)}),
    ):
        assert GRNN().fit(frame, y).score(frame, y) > 0.99


def test_unusable_column_is_reported_and_keeps_its_position():
    y = np.arange(20.0)
    with pytest.warns(UserWarning, match="left out. 'lists'"):
        model = GRNN().fit(pd.DataFrame({"lists": [[1]] * 20, "a": y}), y)
    assert model.feature_importances_.tolist() == [0, 1]


def test_durations_do_not_depend_on_their_resolution():
    y = np.arange(20.0)
    frame = pd.DataFrame({"t": y.astype("timedelta64[s]")})
    model = GRNN().fit(frame, y)
    assert (model.predict(frame.astype("timedelta64[us]")) == model.predict(frame)).all()


def test_names_centers_and_unnamed_frames_follow_the_input():
    y = np.random.default_rng(0).normal(size=40)
    frame = pd.DataFrame({"b  c": y, "d ": np.where(y > 0, "high", "low")})
    model = RBFRegressor(centers=frame[:10], random_state=0).fit(frame, y)
    assert model.n_centers_ == 10
    expected = model.predict(frame[model.feature_names_in_])
    assert (model.predict(pd.DataFrame(frame.to_numpy())) == expected).all()
    with pytest.raises(ValueError, match="row"):
        model.predict(frame[:0])


def test_copies_of_a_row_do_not_leak_through_target_means():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=200), "c": rng.integers(0, 150, 200).astype(str)})
    frame, y = frame.astype({"c": "category"}), rng.normal(size=200)
    rows = np.tile(np.arange(200), 4)
    table = convert_frame(frame.iloc[rows], "X")
    schema = Schema.learn(table, task="regression", y=y[rows])
    assert abs(np.corrcoef(schema.features(table, y[rows])[:, 1], y[rows])[0, 1]) < 0.25
    assert np.isfinite(schema.features(table, y[rows], np.zeros(800, int))).all()
