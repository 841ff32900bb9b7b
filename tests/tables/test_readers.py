import datetime
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from rbf_torch.tables import Schema, limits, read_table

HEADER = "area,city,rooms,price\n"
BODY = "50.5,Oslo,2,1200.5\n61,New York,3,2400.25\n72.25,Oslo,4,3100\n80,Oslo,1,900.75\n"
CLEAN = HEADER + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
ROWS = [
    ["area", "city", "rooms", "price"],
    [50.5, "Oslo", 2, 1200.5],
    [61, "New York", 3, 2400.25],
    [72.25, "Oslo", 4, 3100],
    [80, "Oslo", 1, 900.75],
]
FEATURES = [[50.5, 0, 1, 2], [61, 1, 0, 3], [72.25, 0, 1, 4], [80, 0, 1, 1]]
PRICES = [1200.5, 2400.25, 3100, 900.75]


def assert_is_the_clean_table(table, target="price"):
    schema = Schema.learn(table, target)
    assert schema.features(table).tolist() == FEATURES
    assert schema.targets(table).tolist() == PRICES


SAME = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": "Title\r" + CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned": CLEAN.replace(",", "   ").replace("New York", '"New York"'),
    "aligned decimal commas": EUROPEAN.replace(";", " ").replace("New York", '"New York"'),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("New York", '"New York"'),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands points": re.sub(r"(\d)(\d{3})", r"\1.\2", EUROPEAN),
    "thousands spaces": re.sub(r"(\d)(\d{3})", "\\1\u202f\\2", EUROPEAN),
    "dollars": re.sub(r"(\d)(\d{3}[.\d]*)", r'"$\1,\2"', CLEAN),
    "unit": HEADER + re.sub(r"(?m)^([\d.]+)", r"\1 m²", BODY),
    "capitals": HEADER.upper() + BODY,
    "separator line": "sep=;\n" + EUROPEAN,
    "title": "Houses, sold in 2024\n\n" + CLEAN,
    "padded title": "Houses,,,\n,,,\n" + CLEAN,
    "details": "Exported,2024-01-31\nRows,4\n" + CLEAN,
    "comments": "# one, two, three, four\n# five\n" + CLEAN,
    "groups": "house,,,sale\n" + CLEAN,
    "units row": HEADER + "m2,,,EUR\n" + BODY,
    "line break in header": 'area,"the\ncity",rooms,price\n' + BODY,
    "empty rows": CLEAN.replace("\n61", "\n\n,,,\n  \n61") + ",,,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing commas": HEADER + BODY.replace("\n", ",\n"),
    "total": CLEAN + ",Total,10,7601.5\n",
    "footnote": CLEAN + "\nSource: the land registry,,,\n",
    "pandas index": "," + HEADER + "".join(f"{i},{r}\n" for i, r in enumerate(BODY.splitlines())),
}


@pytest.mark.parametrize("name", SAME)
def test_ways_to_save_a_table_give_the_clean_result(read, name):
    assert_is_the_clean_table(read(SAME[name]))


@pytest.mark.parametrize("name", ["clean", "tabs", "aligned", "decimal commas", "trailing commas"])
@pytest.mark.parametrize("above", ["", "\ufeff", "Houses\n\n"])
def test_headerless_files_keep_their_first_row(read, name, above):
    assert_is_the_clean_table(read(above + SAME[name].split("\n", 1)[1]), -1)


@pytest.mark.parametrize(
    ("text", "option", "value"),
    [
        (CLEAN.encode("utf-16"), "encoding", "utf-16"),
        (CLEAN.encode("utf-16-le"), "encoding", "utf-16-le"),
        (CLEAN.replace("area", "área").encode("cp1252"), "encoding", "cp1252"),
        (CLEAN + "4,rows\n", "skip_footer", 1),
        (CLEAN.replace("area,city,rooms", "2020,city,2021"), "header", True),
        (CLEAN.replace(",", ":"), "separator", ":"),
    ],
)
def test_the_option_that_a_message_names_settles_it(read, text, option, value):
    with pytest.raises(ValueError, match=f"`{option}`") as error:
        Schema.learn(read(text), "price")
    assert "\n" not in str(error.value)
    assert_is_the_clean_table(read(text, **{option: value}))


def test_skip_rows_puts_the_header_on_the_next_line(read):
    assert_is_the_clean_table(read("a,b,c,d\n1,2,3,4\n" + CLEAN, skip_rows=2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        (HEADER, "no data rows"),
        (CLEAN.replace("2400.25", "2,400.25"), "row 3: 5 cells"),
        (CLEAN.replace("New York,", ""), "row 3: 3 cells"),
        (CLEAN.replace("2400", '"2400'), "line 3: a quotation mark"),
        ("city,rooms,price\n" + BODY, "row 2: 4 cells"),
        (BODY.replace("50.5", "about"), "`header`"),
        ("name,400,410,420,430\na,1,5,2,3\nb,2,2,9,1\n", "`header`"),
        ("x" * (limits.MAX_LINE_LENGTH + 1), "limit"),
        ("a,b\n" + "1,2\n" * 300 + "," * 90_000 + "\n" + "1,2\n" * 3000, "limit"),
    ],
    ids=range(10),
)
def test_a_broken_file_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".npz", ".xls"])
def test_a_foreign_file_is_refused(read, suffix):
    with pytest.raises(ValueError, match=f"table{suffix}"):
        read(CLEAN, "table" + suffix)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        read_table(tmp_path / "nothing.csv")


def test_a_sparse_first_row_is_data(read):
    assert len(read(HEADER + "unknown,Oslo,,\n" + BODY)) == 5
    assert len(read(",Oslo,,\n" + BODY)) == 5


def test_a_category_called_total_is_data(read):
    assert len(read(CLEAN + "55,Total,2,1000\n")) == 5


def test_one_column_of_decimal_commas(read):
    table = read("x\n1,5\n2,5\n3,25\n")
    assert Schema.learn(table).features(table).tolist() == [[1.5], [2.5], [3.25]]


def test_tables_of_text_alone(read):
    body = "red,small,yes\nblue,big,no\nred,big,no\n"
    assert (len(read(body)), read(body).has_header) == (3, False)
    assert read("colour,size,ripe\n" + body).names == ("colour", "size", "ripe")


def test_a_change_far_below_the_top_rows_is_seen(read):
    text = "x;y\n" + "1.5;2\n" * 5000
    table = read(text + "2,5;3;\n")
    assert Schema.learn(table).features(table)[-1].tolist() == [2.5, 3]
    with pytest.raises(ValueError, match="row 5002, column 'x': 'oops'"):
        Schema.learn(read(text + "oops;3\n"))


def test_a_workbook_with_notes_a_title_and_a_margin(workbook):
    data = [["Houses"], [], *([None, *row] for row in ROWS)]
    assert_is_the_clean_table(read_table(workbook(notes=[["Read me"], ["Hi"]], data=data)))


def test_two_tables_in_a_workbook_need_a_choice(workbook):
    path = workbook(Old=ROWS[:3], New=ROWS)
    with pytest.raises(ValueError, match=r"`sheet`"):
        read_table(path)
    assert_is_the_clean_table(read_table(path, sheet="new"))
    assert_is_the_clean_table(read_table(path, sheet=1))


def test_a_stored_number_ignores_the_spelling_of_text_cells(workbook):
    day = datetime.date(2024, 1, 31)
    table = read_table(workbook(data=[["x", "day"], [1.234, day], ["2,5", day], ["#N/A", day]]))
    schema = Schema.learn(table)
    assert schema.features(table).ravel().tolist() == pytest.approx([1.234, 2.5, 1.867])
    assert schema.left_out == {"day": "dates"}


def test_a_sheet_past_the_limit_is_refused(workbook, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(ValueError, match="unpacked"):
        read_table(workbook(data=ROWS))


def test_parquet(tmp_path):
    columns = {name: pa.array(values) for name, *values in zip(*ROWS)}
    columns["city"] = columns["city"].dictionary_encode()
    columns["tags"] = pa.array([[1], [], [2], [3]])
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "table.parquet")
    assert_is_the_clean_table(read_table(tmp_path / "table.parquet"))


def test_npz_flattens_rows_and_refuses_pickles(tmp_path):
    path = tmp_path / "table.npz"
    np.savez(path, X=np.reshape(FEATURES, (4, 2, 2)).astype(">f4"), y=PRICES)
    assert_is_the_clean_table(read_table(path), "y")
    np.savez(path, X=np.array([{}, {}]))
    with pytest.raises(ValueError, match="Pickles"):
        read_table(path)


def test_formulas_without_results_are_refused(workbook):
    with pytest.raises(ValueError, match="B2 has no stored result"):
        read_table(workbook(data=[["x", "y"], [1, "=A2*2"], [2, "=A3*2"]]))


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_a_header_as_numpy_writes_it(tmp_path, delimiter):
    values = np.random.default_rng(0).normal(size=(5, 2))
    np.savetxt(tmp_path / "table.txt", values, delimiter=delimiter, header=f"x{delimiter}y")
    table = read_table(tmp_path / "table.txt")
    assert Schema.learn(table, "x").features(table).tolist() == values[:, 1:].tolist()


def test_names_that_begin_with_a_number(read):
    assert read("2020 price,2nd\n1,2\n5,3\n").names == ("2020 price", "2nd")


@pytest.mark.parametrize("name", ["table.arff", "table.txt"])
def test_arff_is_refused_by_name(read, name):
    with pytest.raises(ValueError, match="ARFF is not supported"):
        read("@relation houses\n@attribute area real\n@data\n1\n2\n", name)


def test_tabs_and_spaces_both_separate_numbers(read):
    table = read("1\t2.5 3.5\n2\t4.5 5.5\n3\t6.5 7.25\n")
    assert Schema.learn(table).features(table)[-1].tolist() == [3, 6.5, 7.25]


def test_comment_prefix_that_could_be_a_name_is_refused(read):
    with pytest.raises(ValueError, match="could name a column or start a comment"):
        read("#n a b\n1.5 2.5 left\n2.5 3.5 right\n")


@pytest.mark.parametrize("dtype", [pa.decimal128(6, 1), pa.float32()])
def test_missing_code_matches_in_the_precision_of_its_column(tmp_path, dtype):
    values = pa.array(["-999.9", "1", "3", "8"]).cast(dtype)
    pyarrow.parquet.write_table(pa.table({"a": values}), tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet", missing=-999.9)
    assert Schema.learn(table).features(table).ravel().tolist() == [3, 1, 3, 8]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"schemas.openxmlformats.org/spreadsheetml/2006", b"other"),
        (b"<v>61", b"<v>x"),
        (b"<row", b"<"),
    ],
)
def test_damaged_workbook_raises_an_error_that_names_it(workbook, tmp_path, old, new):
    path = tmp_path / "damaged.xlsx"
    with zipfile.ZipFile(workbook(data=ROWS)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    with pytest.raises(ValueError, match=r"damaged\.xlsx"):
        read_table(path)
