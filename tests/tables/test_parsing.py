import pytest

from rbf_torch.tables import Schema
from rbf_torch.tables.parsing import parse_number

NUMBERS = {
    "-1.5e-3": -0.0015,
    "1,5E3": 1500,
    "+.5": 0.5,
    "3504.": 3504,
    "007": 7,
    "−2": -2,
    "１２.５": 12.5,
    "1,234,567": 1234567,
    "12,34,567.5": 1234567.5,
    "1.234,5": 1234.5,
    "1'234.5": 1234.5,
    "1\xa0234,5": 1234.5,
    "($1,200.50)": -1200.5,
    "-$5": -5,
    "USD 5": 5,
    "12,5 €": 12.5,
    "12.5%": 0.125,
    "80 km/h": 80,
    "1,200.5 sq. ft": 1200.5,
    "'12": 12,
    '="12"': 12,
    "0,123": 0.123,
}


@pytest.mark.parametrize(("text", "value"), NUMBERS.items())
def test_spellings_of_numbers(read, text, value):
    table = read(f"x;y\n{text};1\n", header=True)
    assert Schema.learn(table).features(table).tolist() == [[value, 1]]


@pytest.mark.parametrize(
    "text", ["1.2.3", "1,23,4", "2.51,234.5", "1 2", "2024-01-31", "12:30", "1e999", "A1"]
)
def test_other_text_is_no_number(text):
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("text", "options", "value"),
    [
        ("x,y\n1.234,1\n", {}, 1.234),
        ("x;y\n1.234;0,5\n", {}, 1234),
        ("x;y\n1.234;0.5\n", {}, 1.234),
        ("x;y\n1,234;1\n2,5;1\n", {}, 1.234),
        ('x,y\n"1,234",0.5\n', {}, 1234),
        ("x;y\n1.234;1\n", {"decimal": ","}, 1234),
        ("x;y\n1,234;1\n", {"decimal": ","}, 1.234),
    ],
)
def test_a_doubtful_mark_follows_the_rest_of_the_file(read, text, options, value):
    table = read(text, **options)
    assert Schema.learn(table).features(table)[0, 0] == value


@pytest.mark.parametrize("text", ["x;y\n1.234;1\n", 'x,y\n"1,234",1\n', "x\ty\n1,234\t1\n"])
def test_a_doubtful_mark_alone_is_refused(read, text):
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*`decimal`"):
        Schema.learn(read(text))
