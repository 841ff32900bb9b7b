"""Sizes past which a file is refused before it is read."""

import zipfile
from pathlib import Path

# Tables are held in memory. Ten million rows of 100 numbers come to about half of these.
MAX_BYTES = 20 * 2**30
MAX_CELLS = 2 * 10**9
MAX_COLUMNS = 100_000
MAX_LINE_LENGTH = 40 * MAX_COLUMNS
# One stray cell far to the right makes a small file a huge table of nothing.
MAX_PADDING = 5 * 10**7
# Excel's own limit.
MAX_SHEET_ROWS = 2**20
# A full sheet of 50 columns.
MAX_WORKBOOK_BYTES = 2 * 2**30
MAX_SHEET_CELLS = 50 * MAX_SHEET_ROWS


def check_limit(path: Path, size: int, limit: int, what: str) -> None:
    """Refuse `path` if its `size`, counted in `what`, is over `limit`."""
    if size > limit:
        raise ValueError(f"{path} has more than {limit:,} {what}, which is the limit. Reduce it.")


def check_unpacked_size(path: Path, limit: int) -> None:
    """Refuse a zip archive, as workbooks and .npz files are, that unpacks to over `limit` bytes."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    check_limit(path, size, limit, "bytes when unpacked")
