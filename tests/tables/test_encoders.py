"""Target means, dates and missing values."""

import numpy as np
import pytest

from rbf_torch.tables import Schema

TIMES = ["2024-01-31 18:30:00", "2024-03-02 00:15:00", "2024-12-13 12:00:00"]


def test_target_means_of_a_training_row_leave_out_its_own_target(read):
    rng = np.random.default_rng(0)
    codes, effects = rng.integers(200, size=2000), rng.normal(size=200)
    for y, correlation in (
        (rng.normal(size=2000), 0),
        (effects[codes] + rng.normal(size=2000), 0.66),
    ):
        table = read("shop,y\n" + "".join(f"s{code},{value}\n" for code, value in zip(codes, y)))
        schema = Schema.learn(table, "y")
        assert np.corrcoef(schema.features(table, y)[:, 0], y)[0, 1] == pytest.approx(
            correlation, abs=0.08
        )
    means = np.bincount(codes, y) / np.bincount(codes)
    assert np.corrcoef(schema.features(table)[:, 0], means[codes])[0, 1] > 0.99
    assert schema.features(read("shop,y\nnew,0\n")) == pytest.approx(y.mean())


@pytest.mark.parametrize(
    "texts",
    [
        TIMES,
        [time.replace(" ", "T") + "+02:00" for time in TIMES],
        ["31.01.2024 18:30", "2.3.2024 0:15", "13.12.2024 12:00"],
        ["1/31/24 6:30 PM", "3/2/24 12:15 AM", "12/13/24 12:00 pm"],
        ["31 Jan 2024 18:30", "2 March 2024 00:15", "13 Dec 2024 12:00"],
    ],
)
def test_spellings_of_dates_give_the_same_features(read, texts):
    table = read("when,y\n" + "".join(f"{text},{i}.5\n" for i, text in enumerate([*texts, "NA"])))
    schema = Schema.learn(table, "y")
    days = np.array(TIMES, "datetime64[s]").astype(float) / 86400
    features = dict(zip(schema.feature_names, schema.features(table).T))
    np.testing.assert_allclose(features["when"], [*days, days[1]], rtol=1e-12)
    np.testing.assert_allclose(
        features["when (cos hour)"], [*np.cos(2 * np.pi * days), 0], atol=1e-6
    )
    assert len(features) == 7


def test_dates_whose_order_is_ambiguous_are_left_out_or_follow_training(read):
    text = "when,x,y\n01/02/2024,1,0.5\n03/04/2024,2,1.5\n"
    assert "day and month" in Schema.learn(read(text), "y").left_out["when"]
    schema = Schema.learn(read(text + "25/04/2024,3,2.5\n"), "y")
    assert schema.features(read(text))[0, 0] == np.datetime64("2024-02-01").astype(int)
    with pytest.raises(ValueError, match="column 'when' has dates that do not share"):
        schema.features(read(text + "soon,3,2.5\n"))


def test_frequently_missing_numbers_get_an_indicator(read):
    table = read("x,z\n" + "".join(f"{i / 3 if i % 2 else ''},{i / 7}\n" for i in range(30)))
    schema = Schema.learn(table)
    assert schema.feature_names == ["x", "x (missing)", "z"]
    assert schema.features(table)[:2, :2].tolist() == [[5, 1], [1 / 3, 0]]
