import numpy as np
import pandas as pd
import pytest

from rbf_torch.tables import Schema

ROWS = 30
CLEAN = pd.DataFrame({"area": np.sqrt(np.arange(ROWS) + 2.0), "price": np.arange(ROWS) / 4})
COUNT = np.arange(1, ROWS + 1)
SHUFFLED = np.random.default_rng(0).permutation(ROWS)
DAYS = 45_000 + 11 * SHUFFLED
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def beside(name, values, **options):
    frame = CLEAN.copy()
    frame.insert(0, name, values)
    return frame.to_csv(index=False, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.to_csv(),
        CLEAN.set_axis(COUNT % 7).to_csv(),
        CLEAN.reset_index().reset_index().to_csv(index=False),
        *(beside(n, 3 * SHUFFLED) for n in ("Unnamed: 0.1", "...1", "index", "Serial No.", "#")),
        beside("PassengerId", [1, *COUNT[:-1]]),
        beside("ID", [None, *COUNT[1:]]),
        beside("Date", DAYS),
        beside("saleDate", DAYS + 0.25),
        beside("order date", 20240101 + COUNT % 28),
        beside("created_at", 1_700_000_000 + DAYS),
    ],
    ids=lambda text: text.partition(",area")[0],
)
def test_row_numbers_and_dates_give_the_clean_features(read, text):
    table = read(text)
    schema = Schema.learn(table.take(slice(None, None, 2)), "price")
    np.testing.assert_allclose(schema.features(table), CLEAN[["area"]])
    assert "`numeric` keeps it" in schema.describe()
    kept = Schema.learn(table, "price", numeric=list(schema.left_out))
    assert kept.feature_names == list(table.names[:-1])


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        (beside("n", COUNT), "number the rows"),
        (beside("n", SHUFFLED + 1001, header=False), "number the rows"),
        (beside("store_id", COUNT % 4), "identifiers"),
        (beside("sold", DAYS), "dates"),
        (beside("sold", 20240101 + COUNT % 28, header=False), "dates"),
    ],
    ids=lambda value: value[:12],
)
def test_a_doubtful_column_is_used_and_named_until_an_option_settles_it(read, text, doubt):
    table = read(text).take(slice(None, None, 2))
    with pytest.warns(UserWarning, match=f"{doubt}.*`ignore`") as caught:
        schema = Schema.learn(table, -1)
    assert len(schema.inputs) == 2 and str(caught[0].message) in schema.describe()
    assert len(Schema.learn(table, -1, numeric=0).inputs) == 2
    assert len(Schema.learn(table, -1, ignore=0).inputs) == 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("salary", 30_000 + 997 * COUNT),
        ("updates", 20_000 + 99 * COUNT),
        ("days to date", 3 * COUNT),
        ("NO", COUNT % 9),
        ("index", COUNT / 7),
        ("humid", 2 * COUNT),
    ],
)
def test_quantities_that_resemble_them_are_features(read, name, values):
    assert Schema.learn(read(beside(name, values)), "price").feature_names == [name, "area"]


@pytest.mark.parametrize("other", ["oslo", "Oslo.", "Ｏslo"])
@pytest.mark.parametrize("target", ["price", "city"])
def test_two_spellings_of_a_label_are_named(read, other, target):
    with pytest.warns(UserWarning, match="'city' has both .* kept apart"):
        Schema.learn(read(beside("city", [other, "Rome"] + ["Oslo"] * (ROWS - 2))), target)


def test_row_numbers_in_place_of_the_target_are_noticed(read):
    schema = Schema.learn(read(CLEAN.to_csv(index=False, header=False)), -1)
    (notice,) = schema.notices(read(CLEAN[["area"]].to_csv(header=False)))
    assert "may only number the rows" in notice


def test_text_cannot_be_kept_as_numbers(read):
    with pytest.raises(ValueError, match="'Oslo' is not a plain, finite number"):
        Schema.learn(read(beside("city", "Oslo")), numeric="city")


def test_row_names_without_a_header_cell_are_named_as_the_cause(read):
    with pytest.raises(ValueError, match="starts with its name, as R writes it"):
        read(CLEAN.to_csv(index_label=False))


@pytest.mark.parametrize("code", [-200, 9999])
@pytest.mark.parametrize("target", ["price", "gas"])
def test_repeated_extreme_is_named_as_a_possible_missing_code(read, code, target):
    text = beside("gas", np.where(COUNT % 5, COUNT / 7, code))
    with pytest.warns(UserWarning, match=f"'gas' is {code} in 6 rows.*`missing`"):
        Schema.learn(read(text), target)
    assert "far from" not in Schema.learn(read(text, missing=code), "price").describe()
