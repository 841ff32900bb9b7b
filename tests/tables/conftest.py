import openpyxl
import pytest

from rbf_torch.tables import read_table


@pytest.fixture
def read(tmp_path):
    """Read text as a file."""

    def read(text, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, **options)

    return read


@pytest.fixture
def workbook(tmp_path):
    """Save lists of rows as the sheets of a workbook."""

    def workbook(**sheets):
        book = openpyxl.Workbook(write_only=True)
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "table.xlsx")
        return tmp_path / "table.xlsx"

    return workbook
