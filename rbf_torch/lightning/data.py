"""A user's table as a Lightning data module."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

from rbf_torch import checks, storage
from rbf_torch.batches import Batch
from rbf_torch.fitting.fine_tuning import BATCH_ROWS
from rbf_torch.fitting.groups import find_groups
from rbf_torch.fitting.options import VALIDATIONS
from rbf_torch.fitting.splits import HOLDOUT_FRACTION, Grouping
from rbf_torch.lightning import datasets
from rbf_torch.lightning.checkpoints import plain_arguments
from rbf_torch.lightning.holdout import hold_out_groups, hold_out_rows
from rbf_torch.lightning.tensor_batches import TensorBatches
from rbf_torch.tables import Schema, Table, drop_missing_target, read_table
from rbf_torch.tables.target import learn_target

# Reading options that may suit another file from the same source, and those that suit only one.
HABITS = ("separator", "header", "decimal", "sheet", "encoding", "missing")
READING = (*HABITS, "skip_rows", "skip_footer")
COLUMN_LISTS = ("ignore", "categorical", "numeric")
# The pipeline leaves part of each batch out of most steps, and the rest should be its own size.
TRAINING_ROWS = round(BATCH_ROWS / (1 - HOLDOUT_FRACTION))
Rows = tuple[Tensor, ...]


class Split(NamedTuple):
    training: Rows
    held_out: Rows


class TableDataModule(LightningDataModule):
    """A file, or a data set inside scikit-learn, encoded by a `Schema` of its training rows.

    `fit` holds some rows out for validation. `test` scores those if the table is the fitted one,
    and every row of any other. `predict` takes every row. A fitted module or its checkpoint brings
    the schema along, so a new table needs only its `path`.

    Args:
        path: A file for `read_table`, whose options `separator` to `missing` are.
        target: The column to predict, by name or position. Clustering needs none.
        dataset: In place of a file: digits, iris, wine, breast_cancer or diabetes.
        task: With `ignore`, `categorical` and `numeric`, as for `Schema.learn`.
        holdout: The share of rows to hold out, alike in each class. By default a fifth, up to
            2,000 rows.
        groups: A column of labels, such as subjects. It is no feature, and rows with the same
            label are held out together.
        validation: `"time"` holds out the last rows, and `"random"` any. `"auto"` looks for
            duplicates and serial correlation, and splits accordingly.
        standardize: Whether features get mean 0 and variance 1, which a clusterer may need.
        batch_size: Rows in a training step, over all ranks together.
        seed: For the split and the shuffles. By default that of `seed_everything`, or else 0.

    Attributes:
        notices: Lines for the user on what testing or predicting skipped or filled in.

    Shape:
        Batches are `(x, y)`, or `(x,)` with no target: float64 `(n, D)`, and `(n,)` values or
        indices into `schema.classes`.
    """

    def __init__(
        self,
        path: str | None = None,
        target: str | int | None = None,
        *,
        dataset: str | None = None,
        task: str = "auto",
        ignore: str | int | list[str | int] | None = None,
        categorical: str | int | list[str | int] | None = None,
        numeric: str | int | list[str | int] | None = None,
        separator: str | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        skip_rows: int | None = None,
        skip_footer: int | None = None,
        sheet: str | int | None = None,
        encoding: str | None = None,
        missing: str | float | list[str | float] | None = None,
        holdout: float | None = None,
        groups: str | int | None = None,
        validation: str = "auto",
        standardize: bool = False,
        batch_size: int = TRAINING_ROWS,
        seed: int | None = None,
    ) -> None:
        options = plain_arguments(locals())
        super().__init__()
        if (path is None) == (dataset is None):
            raise ValueError("Give a table with `path`, or else a `dataset`; not both.")
        if holdout is not None and not 0 <= holdout < 1:
            raise checks.make_argument_error("`holdout`", "a share from 0 to below 1", holdout)
        checks.check_choice("`validation`", validation, VALIDATIONS)
        checks.check_integer("`batch_size`", batch_size)
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        options["seed"] = checks.check_integer("`seed`", seed, minimum=0)
        if dataset is not None and target is None:
            options["target"] = datasets.TARGET
        self.hparams.update(options)
        self.notices: list[str] = []
        self._needs_target = True
        self._fitted: dict[str, Any] = {}
        self._cache: dict[str, Any] = {}

    @property
    def schema(self) -> Schema:
        """The encoding of the columns: a fitted model's, or else learned from this table."""
        if not self._fitted:
            self.split()
        return self._cached(
            "schema", lambda: Schema.from_dict(storage.get_table_schema(self._fitted))
        )

    @property
    def is_fitted_table(self) -> bool:
        """Whether this is the table that the schema was learned from."""
        if not self._fitted:
            return True
        # Another sheet of the same workbook is another table.
        given, stored = _chosen(self.hparams, READING), self._fitted["options"]
        is_read_alike = all(str(value) == str(stored[name]) for name, value in given.items())
        return is_read_alike and self._fitted["fingerprint"] == self._fingerprint()

    def split(self) -> Split:
        """The encoded training and held-out rows, each `(x, y)` or `(x,)`."""
        return self._cached("split", self._split)

    def get_validation(self) -> str:
        """The `validation` option that the table was split with."""
        return self.state_dict()["options"].get("validation", "auto")

    def get_training_group_ids(self) -> Tensor | None:
        """An integer for the `groups` label of each of this rank's training rows."""
        self.split()
        ids = self._cache["group_ids"]
        return ids if ids is None else self._batches((ids,)).own_rows()[0]

    def test_rows(self) -> Rows:
        """The held-out rows of the fitted table if it has any, and otherwise all with a target."""
        if self.is_fitted_table:
            training, held = self.split()
            return held if len(held[0]) else training
        return self._cached("test", lambda: self._encoded(self._new_table(scored=True)))

    def prediction_rows(self) -> Rows:
        """`(x,)`: the features of every row, `(N, D)`, in order."""
        return self._cached("predict", lambda: (self._features(self.get_prediction_table()),))

    def get_prediction_table(self) -> Table:
        """Return the table whose rows `predict_dataloader` yields."""
        return self._cached("prediction table", lambda: self._new_table(scored=False))

    def setup(self, stage: str) -> None:
        module = self.trainer and self.trainer.lightning_module
        if stage != "fit" and getattr(module, "table", None):
            self.follow(module)

    def follow(self, module: Any) -> None:
        """Encodes this table as the one that `module` was fitted on."""
        self.load_state_dict(module.table)
        self._needs_target = module.needs_target

    def train_dataloader(self) -> TensorBatches:
        order = {name: self.hparams[name] for name in ("batch_size", "seed")}
        return self._batches(self.split().training, **order)

    def val_dataloader(self) -> Any:
        rows = (
            self.split().held_out if self.is_fitted_table or self._is_fitting else self.test_rows()
        )
        return self._batches(rows) if len(rows[0]) else []

    def test_dataloader(self) -> TensorBatches:
        return self._batches(self.test_rows())

    def predict_dataloader(self) -> TensorBatches:
        return self._batches(self.prediction_rows())

    def state_dict(self) -> dict[str, Any]:
        """The schema, the options and a fingerprint of the fitted table, as plain values."""
        if not self._fitted:
            self.split()
        return self._fitted

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self._fitted:
            self._fitted, self._cache = state_dict, {}

    @property
    def _is_fitting(self) -> bool:
        return self.trainer is not None and self.trainer.state.fn == "fit"

    def _cached(self, name: str, compute: Any) -> Any:
        if name not in self._cache:
            self._cache[name] = compute()
        return self._cache[name]

    def _batches(self, rows: Rows, **order: int) -> TensorBatches:
        rank, count = (
            (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        )
        return TensorBatches(rows, **order, rank=rank, n_ranks=count)

    def _split(self) -> Split:
        if not self._fitted:
            return self._learn()
        table, options = self._new_table(scored=True), self._fitted["options"]
        if "held_out_rows" in self._fitted:
            held = np.isin(np.arange(len(table)), self._fitted["held_out_rows"])
        else:
            classes = (
                self.schema.targets(table, allow_unseen=False) if self.schema.classes else None
            )
            held = hold_out_rows(len(table), options["holdout"], options["seed"], classes)
        return self._encode_split(table, held)

    def _encode_split(self, table: Table, held: np.ndarray) -> Split:
        ids = _read_group_ids(table, self._fitted["options"].get("groups"))
        self._cache["group_ids"] = ids = ids if ids is None else ids[~held]
        return Split(self._encoded(table.take(~held), True, ids), self._encoded(table.take(held)))

    def _learn(self) -> Split:
        options, table = self.hparams, self._read()
        name, task, target, classes = options["target"], options["task"], None, None
        if name is not None:
            table, _ = drop_missing_target(table, name, task)
            # The kind of target has to be known before the rows can be split by class.
            column = table.find_column(name, "target")
            target = learn_target(table, column, task)
            task = "classification" if target.classes else "regression"
            classes = target.encode(table, column, allow_unseen=False) if target.classes else None
        columns = _chosen(options, COLUMN_LISTS)
        if options["groups"] is not None:
            ignored = columns.get("ignore", [])
            columns["ignore"] = [
                *(ignored if isinstance(ignored, list) else [ignored]),
                options["groups"],
            ]

        def learn_schema(rows: Table) -> Schema:
            schema = Schema.learn(rows, name, task=task, **columns)
            return replace(schema, output=target)

        held, record = hold_out_rows(len(table), options["holdout"], options["seed"], classes), {}
        schema = learn_schema(table.take(~held))
        if name is not None and held.any():
            grouping = _find_table_groups(table, schema, options)
            if grouping.validation != "random":
                held = hold_out_groups(grouping, int(held.sum()), options["seed"], classes)
                schema = learn_schema(table.take(~held))
                # Detection rounds differently on another machine, so its outcome is stored.
                record = {
                    "held_out_rows": held.nonzero()[0].tolist(),
                    "dependence": grouping.dependence,
                    "validation": grouping.validation,
                }
        training = table.take(~held)
        self._fitted = record | {
            "schema": schema.to_dict(),
            "options": dict(options),
            "fingerprint": self._fingerprint(),
            "scaling": _scaling(schema.features(training)) if options["standardize"] else None,
        }
        try:
            return self._encode_split(table, held)
        except ValueError:
            self._fitted, self._cache = {}, {}
            raise

    def _new_table(self, scored: bool) -> Table:
        schema, table = self.schema, self._read()
        if scored and schema.target is not None and (self._needs_target or self.is_fitted_table):
            table, _ = schema.drop_missing_target(table)
        self.notices = schema.notices(table)
        return table

    def _encoded(
        self, table: Table, is_training: bool = False, group_ids: Tensor | None = None
    ) -> Rows:
        if self.schema.target is None or not (self._needs_target or self.is_fitted_table):
            return (self._features(table),)
        y = self.schema.targets(table, allow_unseen=True).copy() if len(table) else np.empty(0)
        return self._features(table, y if is_training else None, group_ids), torch.from_numpy(y)

    def _features(self, table: Table, *cross_fitting: Any) -> Tensor:
        return torch.from_numpy(self.schema.features(table, *cross_fitting)).contiguous()

    def _read(self) -> Table:
        """With the fit's options if it is the same file, or if it cannot be read without them."""
        if self.hparams["dataset"] is not None:
            return datasets.load_dataset(self.hparams["dataset"])
        path, given = self.hparams["path"], _chosen(self.hparams, READING)
        stored = self._fitted.get("options", {})
        if stored and self.is_fitted_table:
            return read_table(path, **_chosen(stored, READING))
        try:
            return read_table(path, **given)
        except ValueError:
            if not (habits := _chosen(stored, HABITS)):
                raise
        return read_table(path, **habits | given)

    def _fingerprint(self) -> str:
        return self.hparams["dataset"] or self._cached("digest", self._digest)

    def _digest(self) -> str:
        path = Path(self.hparams["path"]).expanduser()
        if not path.is_file():
            return ""  # Reading it gives the better message.
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def _read_group_ids(table: Table, name: str | int | None) -> Tensor | None:
    if name is None:
        return None
    ids, _ = table.get_labels(column := table.find_column(name, "groups"))
    if (ids < 0).any():
        cell = table.describe_cell(column, int(ids.argmin()))
        raise ValueError(f"{cell} is no label for `groups`. Fill it in.")
    return torch.from_numpy(ids.astype(np.int64))


def _find_table_groups(table: Table, schema: Schema, options: Any) -> Grouping:
    x, y = schema.features(table), schema.targets(table, allow_unseen=False)
    rows = Batch(torch.from_numpy(x), torch.from_numpy(y.copy())[:, None])
    ids = _read_group_ids(table, options["groups"])
    return find_groups(rows, bool(schema.classes), options["validation"], ids)


def _chosen(options: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def _scaling(x: np.ndarray) -> dict[str, list[float]]:
    deviation = np.where(np.ptp(x, axis=0) > 0, x.std(0), 1.0)
    return {"mean": x.mean(0).tolist(), "deviation": deviation.tolist()}
