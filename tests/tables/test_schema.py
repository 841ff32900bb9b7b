import io

import numpy as np
import pytest
import torch

from rbf_torch.tables import Schema, drop_missing_target, read_table
from rbf_torch.tables.encoders import MAX_CATEGORIES

TRAIN = "price,Lot Area,city\n1.5,10,Oslo\n2.5,NA,Rome\n3.5,30.5,Oslo\n4.5,20,Oslo\n"


def csv(**columns):
    rows = [columns, *zip(*columns.values())]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def schema(read):
    return Schema.learn(read(TRAIN), "PRICE")


def test_only_training_rows_are_learned_from(read):
    table = read(TRAIN + "5.5,1000,Paris\n6.5,,\n")
    schema = Schema.learn(table.take(np.arange(4)), 0)
    assert schema.feature_names == ["Lot Area", "city=Oslo", "city=Rome"]
    assert schema.features(table.take([4, 5])).tolist() == [[1000, 0.75, 0.25], [20, 0.75, 0.25]]


def test_it_survives_a_weights_only_checkpoint(read):
    for target in ("price", "city", None):
        schema = Schema.learn(read(TRAIN, missing=-200), target)
        torch.save(schema.to_dict(), file := io.BytesIO())
        file.seek(0)
        assert Schema.from_dict(torch.load(file, weights_only=True)) == schema
    with pytest.raises(ValueError, match="version"):
        Schema.from_dict({**schema.to_dict(), "version": 99})


@pytest.mark.parametrize(
    "text",
    [
        "CITY;extra;lot_area\nrome;x;12,5\n",
        "price,Lot Area,city\n,12.5,Rome\n",
        "9.5,12.5,Rome\n",
        ",12.5,Rome\n",
        "12,5\tRome\n",
    ],
)
def test_a_new_row_matches_by_name_or_position(read, schema, text):
    assert schema.features(read(text)).tolist() == [[12.5, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("price,city\n1,Rome\n", "lacks the column 'Lot Area'"),
        ("1,2,3,Rome\n", "4 columns"),
        ("9.5,12.5,\n", "may or may not"),
        ("Lot Area,city\nbig,Rome\n", "row 2, column 'Lot Area': 'big'"),
        ("Lot Area,city\n5 ha,Rome\n", "'5 ha'"),
    ],
)
def test_a_new_file_that_does_not_match_is_refused(read, schema, text, message):
    with pytest.raises(ValueError, match=message):
        schema.features(read(text))


def test_names_that_differ_only_in_case_stay_apart(read):
    schema = Schema.learn(read("T,t\n1,2\n3,5\n"))
    assert schema.features(read("t,T\n7,8\n")).tolist() == [[8, 7]]
    with pytest.raises(ValueError, match="lacks the column 't'"):
        schema.features(read("T,u\n7,8\n"))


def test_training_settles_the_marks_of_a_similar_file(read):
    schema = Schema.learn(read("x;y\n0,5;1\n-200,0;2\n1,5;3\n", missing=-200))
    assert schema.features(read("x;y\n1.234;2\n-200;3\n")).tolist() == [[1234, 2], [1, 3]]


@pytest.mark.parametrize("stray", ["oops", "ca. 3", "3 kg", "inf", "1.2.3"])
@pytest.mark.parametrize("values", [[1, 2, 3] * 4, np.arange(12) / 2])
@pytest.mark.parametrize("target", ["x", "y"])
def test_one_stray_cell_never_makes_categories(read, stray, values, target):
    text = csv(x=[*values, stray], y=np.arange(13) / 4)
    with pytest.raises(ValueError, match=r"row 14, column 'x'.*`missing`"):
        Schema.learn(read(text), target)
    table, dropped = drop_missing_target(read(text, missing=stray), target)
    assert dropped == (target == "x")
    assert Schema.learn(table, target).features(table).shape[1] == 1


def test_kinds_of_columns(read):
    n = 400
    table = read(
        csv(
            customer_id=range(n),
            name=[f"person {i}" for i in range(n)],
            day=["2024-01-31", "2024-02-01"] * 200,
            doors=[2, 4, "more", 2] * 100,
            zone=[1, 2] * 200,
            town=[f"town {i % 100}" for i in range(n)],
            blank=[""] * n,
            notes=range(n),
        )
    )
    schema = Schema.learn(table, ignore="NOTES", categorical=["zone"])
    assert list(schema.left_out) == ["customer_id", "name", "day", "blank", "notes"]
    assert schema.features(table).shape == (n, 3 + 2 + MAX_CATEGORIES)
    assert all(name in schema.describe() for name in [*table.names, "400 rows", "clustering"])


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        (["NA", "None", "007", "=1+1"], "auto", ["007", "=1+1", "NA", "None"]),
        (["007", "7", "NA"], "auto", ["007", "7", "NA"]),
        (["+1", "-1"], "auto", ["-1", "+1"]),
        (["10", "2", "1"], "auto", ["1", "2", "10"]),
        (["0.5", "1.5"], "classification", ["0.5", "1.5"]),
        (["0.5", "1.5"], "auto", []),
        (["1", "2"], "regression", []),
    ],
)
def test_task_and_labels(read, labels, task, classes):
    table = read(csv(x=np.arange(4 * len(labels)) / 2, y=labels * 4))
    table, dropped = drop_missing_target(table, "y", task)
    schema = Schema.learn(table, "y", task=task)
    assert (dropped, schema.classes) == (0, classes)
    assert schema.task in schema.describe()
    expected = [classes.index(label) if classes else float(label) for label in labels * 4]
    assert schema.targets(table).tolist() == expected
    assert schema.targets(table).dtype == (np.int64 if classes else np.float64)


def test_one_and_one_point_zero_are_one_class(read):
    table = read(csv(x=range(6), y=["1", "1.0", "1", "2", "2", "2.00"]))
    assert Schema.learn(table, "y").targets(table).tolist() == [0, 0, 0, 1, 1, 1]


def test_rows_with_no_target_are_dropped_and_counted(read, schema):
    table = read(TRAIN + ",1,Oslo\nNA,2,Rome\n")
    with pytest.raises(ValueError, match="row 6"):
        Schema.learn(table, "price")
    for kept, dropped in (drop_missing_target(table, "price"), schema.drop_missing_target(table)):
        assert (schema.targets(kept).tolist(), dropped) == ([1.5, 2.5, 3.5, 4.5], 2)
    assert len(schema.features(table)) == 6


def test_an_unseen_class(read):
    schema, table = Schema.learn(read(TRAIN), "city"), read(TRAIN + "1,1,Paris\n")
    assert schema.targets(table, allow_unseen=True).tolist() == [0, 1, 0, 0, -1]
    with pytest.raises(ValueError, match="'Paris' is not among the classes"):
        schema.targets(table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "cost"}, "`target` 'cost'.*'price'"),
        ({"target": 3}, "`target`"),
        ({"ignore": ["town"]}, "`ignore` 'town'"),
        ({"target": 0, "ignore": "city,lot area"}, "no column to use"),
        ({"target": 0, "task": "ranking"}, "`task`"),
        ({"target": "city", "task": "regression"}, "`task` to classification"),
    ],
)
def test_wrong_options_are_named(read, arguments, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(read(TRAIN), **arguments)


def test_notices_count_what_is_filled_in(read, schema):
    assert schema.notices(read("city,lot area\nParis,\nOslo,5\n")) == [
        "Filled in 'Lot Area': 1 missing.",
        "Filled in 'city': 1 in unknown categories.",
    ]


def test_addresses_are_text(read):
    table = read(csv(x=range(26), street=[f"{i + 1} {chr(65 + i)} Street" for i in range(26)]))
    assert list(Schema.learn(table).left_out) == ["street"]


@pytest.mark.parametrize("pattern", ["Rp {}.25", "{}.5*", "<0.{}"])
def test_numbers_in_an_unknown_dress_are_not_categories(read, pattern):
    table = read(csv(x=range(40), y=[pattern.format(i % 5) for i in range(40)]))
    with pytest.raises(ValueError, match=r"column 'y'.*`categorical`"):
        Schema.learn(table)
    assert Schema.learn(table, categorical="y").features(table).shape == (40, 6)


def test_the_case_of_true_and_false_does_not_matter(read):
    table = read(csv(x=range(6), y=["True", "TRUE", "True", "false", "false", "False"]))
    assert Schema.learn(table, "y").classes == ["True", "false"]


def test_labels_that_are_equal_only_as_numbers_stay_distinct(read):
    labels = ["1", "1,000", "3.1", "3.10", "9007199254740992", "9007199254740993"]
    table = read("x;y\n" + "".join(f"{i};{label}\n" for i, label in enumerate(labels * 2)))
    assert sorted(Schema.learn(table, "y", task="classification").classes) == labels


def test_numbered_labels_are_categories(tmp_path):
    labels = ["1. Low"] * 18 + ["2. High", "3. Other"]
    (path := tmp_path / "t.csv").write_text("level,size\n" + "".join(f"{s},1\n" for s in labels))
    assert Schema.learn(read_table(path)).inputs[0].categories == sorted(set(labels))
