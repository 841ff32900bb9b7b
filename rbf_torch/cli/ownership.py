"""Which existing files the command may replace or delete: those it wrote for the same purpose.

The evidence is inside each file, so it survives copying and needs no record elsewhere.
"""

import csv
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow.parquet

from rbf_torch import storage
from rbf_torch.atomic import replace_file
from rbf_torch.cli import paths
from rbf_torch.tables.writers import SHEET_NAME

# The checkpoint's entry that says why the command wrote it.
PURPOSE_KEY = "rbf_torch_purpose"
MODEL_PURPOSE = "model"
FIRST_FORMAT_WITH_PURPOSE = 3
# A CSV file has no place for metadata, so predictions are recognised by their exact columns.
PREDICTION_COLUMNS = re.compile(
    r"prediction\0((std\0|(probability_[^\0]*\0)+)novelty|distance(\0row\0column(\0segment)?)?)"
)
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


class FitOutputs:
    """The model file of one `fit`, and its companions: summary, pictures, resumable checkpoint.

    The user did not name the companions, so one whose name is taken gets a numbered name.
    """

    def __init__(self, model_path: Path, input_paths: list[Any], overwrite: bool) -> None:
        self.model_path, self.input_paths, self.overwrite = model_path, input_paths, overwrite
        contents = _read_checkpoint(model_path)
        # The companions of a model from an older format have no signature.
        self._has_unsigned_companions = _is_from_older_format(contents)
        self._has_own_model = (
            self._has_unsigned_companions or contents.get(PURPOSE_KEY) == MODEL_PURPOSE
        )

    def check_model_path(self, resumed_path: Any) -> None:
        """Raise unless the model may be written. A resumed fit may replace its checkpoint."""
        is_resumed = paths.is_one_of(self.model_path, [resumed_path])
        # With `save_last="link"`, the target of the link is the best checkpoint.
        is_resumed &= not self.model_path.is_symlink()
        if not (self.overwrite or self._has_own_model or is_resumed):
            _require_no_data(self.model_path, "a model that rbf-torch fit saved")

    @contextmanager
    def write_companion(self, ending: str) -> Iterator[Path]:
        """Yield a temporary path to write to, and sign and install the file afterwards."""
        with replace_file(self.choose_companion_path(ending)) as temporary:
            yield temporary
            body = temporary.read_bytes().removesuffix(PNG_END)
            temporary.write_bytes(body + self._make_signature(body, temporary.suffix))

    def choose_companion_path(self, ending: str) -> Path:
        """The path for `ending`, such as `model.summary.txt` for `summary.txt`."""
        is_forced = self.overwrite or self._has_unsigned_companions
        return self._choose_path(ending, lambda path: is_forced or self._is_signed(path))

    def describe_unfinished_fit(self, module: Any, table_state: dict[str, Any]) -> str:
        """The purpose of a resumable checkpoint, which another fit's must not be mistaken for."""
        table = table_state["fingerprint"], table_state["options"]["target"]
        identity = self.model_path.name, *table, type(module).__name__, dict(module.hparams)
        return f"unfinished {json.dumps(identity, sort_keys=True)}"

    def choose_unfinished_path(self, purpose: str) -> Path:
        """A path that is free, or that holds a checkpoint with this `purpose`."""
        return self._choose_path(
            "last.ckpt", lambda path: _read_checkpoint(path).get(PURPOSE_KEY) == purpose
        )

    def _choose_path(self, ending: str, is_replaceable: Callable[[Path], bool]) -> Path:
        first = self.model_path.with_name(f"{self.model_path.stem}.{ending}")
        candidates = (first.with_stem(f"{first.stem}-{n}") if n > 1 else first for n in count(1))
        return next(
            path
            for path in candidates
            if not path.is_symlink()
            and not paths.is_one_of(path, self.input_paths)
            and (not path.exists() or (paths.is_writable_file(path) and is_replaceable(path)))
        )

    def _is_signed(self, path: Path) -> bool:
        """Whether `path` was written for this model's name, and has not been edited since."""
        data = path.read_bytes()
        body = data[: -len(self._make_signature(b"", path.suffix))]
        return data == body + self._make_signature(body, path.suffix)

    def _make_signature(self, body: bytes, suffix: str) -> bytes:
        """The end of a file: a line of text, or a PNG comment chunk and the end chunk."""
        name, checksum = self.model_path.name, zlib.crc32(body)
        text = f"Written by rbf-torch fit for {name!a}; checksum {checksum:08x}.\n".encode()
        if suffix != ".png":
            return text
        chunk = b"tEXtComment\0" + text
        length, chunk_checksum = (struct.pack(">I", n) for n in (len(chunk) - 4, zlib.crc32(chunk)))
        return length + chunk + chunk_checksum + PNG_END


def check_predictions_path(path: Path) -> None:
    """Raise if `path` holds anything but predictions."""
    if not PREDICTION_COLUMNS.fullmatch("\0".join(_read_column_names(path))):
        _require_no_data(path, "predictions that rbf-torch predict wrote")


def _read_column_names(path: Path) -> list[str]:
    """The column names of a file that is laid out as by `write_table`, or else an empty list."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return pyarrow.parquet.read_schema(path).names
        if suffix == ".xlsx":
            return _read_workbook_header(path)
        with open(path, encoding="utf-8", newline="") as file:
            return next(csv.reader(file, delimiter="\t" if suffix == ".tsv" else ","))
    except Exception:  # The file can hold anything, and each parser fails in its own ways.
        return []


def _read_workbook_header(path: Path) -> list[str]:
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        if book.sheetnames != [SHEET_NAME]:
            return []
        return [str(name) for name in next(book[SHEET_NAME].values)]


def _require_no_data(path: Path, expected: str) -> None:
    if path.exists() and path.stat().st_size:
        raise FileExistsError(
            f"--output: expected a new file or {expected}, received {path}, which holds something "
            "else. Choose another --output, or pass --overwrite to replace it."
        )


def _read_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of `path`, or an empty dict if it is not a readable model file."""
    try:
        return storage.read(path, "cpu")
    except (OSError, ValueError):
        return {}


def _is_from_older_format(contents: dict[str, Any]) -> bool:
    """Whether this was fitted on a table before checkpoints recorded their purpose."""
    has_table = "TableDataModule" in contents
    return has_table and contents[storage.KEY]["format"] < FIRST_FORMAT_WITH_PURPOSE
