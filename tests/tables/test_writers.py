import csv

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest

from rbf_torch.tables import check_output, write_table

PLAIN = ["NA", "007", "-1", "+1", "-", "A+", 'a,"b"', "Málaga"]
FORMULAS = ["=1+1", "+1+1", "-A1", "@SUM(1)", " =1"]
VALUES = np.linspace(-1, 1, len(PLAIN + FORMULAS)) / 3
COLUMNS = {"prediction": np.array(PLAIN + FORMULAS), "=2+2": VALUES}


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".TSV", "\t")])
def test_text_files_defuse_formulas_and_nothing_else(tmp_path, suffix, separator):
    write_table(path := tmp_path / f"out{suffix}", COLUMNS)
    with open(path, encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    assert header == ["prediction", "'=2+2"]
    assert [row[0] for row in rows] == PLAIN + ["'" + text for text in FORMULAS]
    assert [float(row[1]) for row in rows] == VALUES.tolist()


def test_a_formula_after_another_separator_is_defused(tmp_path):
    write_table(tmp_path / "out.csv", {"prediction": ["a;=1+1"]})
    assert "a;'=1+1" in (tmp_path / "out.csv").read_text()


def test_a_workbook_holds_labels_as_text(tmp_path):
    write_table(tmp_path / "out.xlsx", COLUMNS)
    labels, numbers = openpyxl.load_workbook(tmp_path / "out.xlsx").active.columns
    assert [cell.value for cell in labels] == ["prediction", *PLAIN, *FORMULAS]
    assert {cell.data_type for cell in (*labels, numbers[0])} == {"s"}
    assert [cell.value for cell in numbers[1:]] == pytest.approx(VALUES, rel=1e-14)


def test_parquet_holds_everything_as_given(tmp_path):
    write_table(tmp_path / "out.parquet", COLUMNS)
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert written == {name: values.tolist() for name, values in COLUMNS.items()}


@pytest.mark.parametrize("columns", [{"a": ["\x00"]}, {"a": [1], "b": [1, 2]}, {"a": [[1]]}, {}])
def test_a_refused_write_keeps_the_old_file(tmp_path, columns):
    (path := tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(ValueError):
        write_table(path, columns)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_bad_output_paths(tmp_path):
    (path := tmp_path / "in.csv").write_text("a")
    with pytest.raises(ValueError, match="also an input"):
        check_output(tmp_path / ".." / tmp_path.name / "in.csv", [path])
    with pytest.raises(ValueError, match=r"\.csv"):
        check_output(tmp_path / "out.pdf")


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_formulas_are_escaped_in_every_type_of_text(tmp_path, dtype):
    write_table(tmp_path / "out.csv", {"prediction": pd.Series(["=1+1", "a"], dtype=dtype)})
    assert "'=1+1" in (tmp_path / "out.csv").read_text()
