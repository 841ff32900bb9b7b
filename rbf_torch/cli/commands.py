"""`fit`, `test` and `predict`."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import CheckpointIO, ClusterEnvironment

from rbf_torch.cli import files, paths, report
from rbf_torch.cli.callbacks import Saver, StepBar, TableWriter
from rbf_torch.cli.console import is_first_rank, say, translate_arguments
from rbf_torch.cli.ownership import FitOutputs, check_predictions_path
from rbf_torch.cli.parsing import ParsedCommand, changed
from rbf_torch.cli.slurm import resolve_slurm_environment
from rbf_torch.lightning import RBFModule, TableDataModule
from rbf_torch.lightning.data import READING
from rbf_torch.tables import check_output

# Doing without a smaller share of the rows costs less than fitting twice.
MIN_SHARE_TO_REFIT = 0.04


class Commands(ParsedCommand):
    """Runs the command in `args`. Tables are read before other ranks start, to fail early."""

    model: Any

    def _run_subcommand(self, subcommand: str) -> None:
        with resolve_slurm_environment(self._get(self.config_init, "trainer")) as environment:
            self._cluster_environment = environment
            getattr(self, subcommand)()

    def fit(self) -> None:
        output = self._output()
        tables = self._new_tables() if self.options.ckpt_path is None else self._resumed_tables()
        paths.check_writable(output, self._inputs(tables))
        paths.check_model_name(output)
        outputs = FitOutputs(output, self._inputs(tables), self.options.overwrite)
        outputs.check_model_path(self.options.ckpt_path)
        lines = report.describe_table(tables, self.model.needs_target)
        say(*lines, *([] if self.model.needs_target else report.uneven_units(tables)))

        def note(line: str) -> None:
            say(line)
            lines.append(line)
            if is_first_rank():
                with outputs.write_companion("summary.txt") as temporary:
                    temporary.write_text(
                        translate_arguments("\n".join(lines)) + "\n", encoding="utf-8"
                    )

        self._train(tables, outputs, self.options.ckpt_path)
        note(report.describe_model(self.model.model))
        n_training, n_held = (len(rows[0]) for rows in tables.split())
        note(self._scores(tables, "Held-out" if n_held else "Training"))
        importances = report.rank_columns(self.model.model, tables.split().training)
        if importances:
            note(report.describe_importances(importances))
        if is_first_rank():
            say(
                report.save_pictures(
                    self.model.model, tables.schema, tables.test_rows(), importances, outputs
                )
            )
        n_rows = n_training + n_held
        if tables.hparams["holdout"] is None and n_held >= MIN_SHARE_TO_REFIT * n_rows:
            note(f"Fitting again on all {n_rows:,} rows, for the model that is saved.")
            self.model = type(self.model)(**self.model.hparams)
            self._train(TableDataModule(**{**tables.hparams, "holdout": 0}), outputs, is_refit=True)
            note(report.describe_model(self.model.model))
        summary = outputs.choose_companion_path("summary.txt")
        say(f"Saved the model to {output}, and a summary to {summary}.")

    def test(self) -> None:
        tables = self._tables_for_model()
        self.trainer = self._trainer([], fast_dev_run=False)
        tables.test_rows()
        say(*tables.notices)
        kind = "Test"
        if tables.is_fitted_table:
            kind = "Held-out" if len(tables.split().held_out[0]) else "Training"
            say("This is the table that the model was fitted on.")
        say(self._scores(tables, kind))

    def predict(self) -> None:
        output, tables = self._output(), self._tables_for_model()
        paths.check_writable(output, [*self._inputs(tables), self.options.ckpt_path])
        check_output(output)
        if not self.options.overwrite:
            check_predictions_path(output)
        (x,) = tables.prediction_rows()
        say(*tables.notices)
        self.model.predicts_columns = True
        self.trainer = self._trainer(
            [TableWriter(output, tables.get_prediction_table())], fast_dev_run=False
        )
        self.trainer.predict(self.model, tables, return_predictions=False)
        say(f"Wrote {len(x):,} predictions to {output}.")

    def _output(self) -> Path:
        if not self.options.output:
            raise ValueError("--output needs a file name.")
        return Path(self.options.output).expanduser()

    def _inputs(self, tables: TableDataModule) -> list[Any]:
        return [tables.hparams["path"], *(self.options.get("config") or [])]

    def _new_tables(self) -> TableDataModule:
        options = dict(self.data_options)
        if isinstance(self.model, RBFModule) and options["task"] == "auto":
            options["task"] = self.model.hparams["task"]
        if options["validation"] == "auto":
            options["validation"] = self.model.hparams.get("validation", "auto")
        if not self.model.needs_target and options["holdout"] is None:
            options["holdout"] = 0
        tables = TableDataModule(**_one_source(options))
        if self.model.needs_target and tables.hparams["target"] is None:
            raise ValueError(
                "Name the column to predict with --data.target, or cluster the rows with "
                "--model KMeansModule or --model SOMModule."
            )
        n_centers = self.model.hparams.get("n_centers")
        may_hold_out = options["holdout"] is None and isinstance(n_centers, int)
        if may_hold_out and n_centers > len(tables.split().training[0]):
            return TableDataModule(**{**tables.hparams, "holdout": 0})  # The centres need them all.
        return tables

    def _resumed_tables(self) -> TableDataModule:
        """The checkpoint's model and options go on. Only where the table is can change."""
        asked, self.model = self.model, files.open_module(self.options.ckpt_path)
        stored, given = self.model.table["options"], changed(TableDataModule, self.data_options)
        free = {k: v for k, v in given.items() if k in ("path", "dataset", "batch_size", *READING)}
        wishes = changed(type(asked), asked.hparams)
        fixed = [f"--model.{k}" for k, v in wishes.items() if self.model.hparams.get(k) != v]
        fixed += [f"--data.{k}" for k, v in given.items() if k not in free and stored.get(k) != v]
        if type(asked) not in (RBFModule, type(self.model)) or fixed:
            raise ValueError(
                f"A resumed run keeps the options that it began with, so {(*fixed, '--model')[0]} "
                "cannot change. Drop it, or drop --ckpt_path to fit afresh."
            )
        if free.keys() & {"path", "dataset"}:
            free = {"path": None, "dataset": None} | free
        tables = TableDataModule(**_one_source(stored | free))
        tables.follow(self.model)
        if not tables.is_fitted_table:
            raise ValueError(
                "A resumed run needs the table that it began with, unchanged. Check --data.path, "
                "or drop --ckpt_path to fit afresh."
            )
        return tables

    def _tables_for_model(self) -> TableDataModule:
        self.model = files.open_module(self.options.ckpt_path)
        tables = TableDataModule(**_one_source(self.data_options))
        tables.follow(self.model)
        return tables

    def _trainer(self, added: list[Callback], **overrides: Any) -> Trainer:
        options = {**self._get(self.config_init, "trainer"), **overrides}
        own = _convert_to_list(options["callbacks"])
        if options["enable_checkpointing"] is None:
            options["enable_checkpointing"] = any(isinstance(c, Checkpoint) for c in own)
        if not (own or options["logger"] or options["enable_progress_bar"]):
            options["limit_val_batches"] = 0  # Nobody would see the scores.
        # Scores and predictions are of every row.
        options.update(limit_test_batches=None, limit_predict_batches=None)
        options.update(callbacks=[*own, *added], plugins=self._complete_plugins(options))
        return Trainer(**options)

    def _complete_plugins(self, options: dict[str, Any]) -> list[Any]:
        """The user's plugins, and the command's for each role that those leave open."""
        plugins = _convert_to_list(options["plugins"])
        defaults = {
            CheckpointIO: files.VerifiedCheckpointIO(),
            ClusterEnvironment: self._cluster_environment,
        }
        return plugins + [
            default
            for role, default in defaults.items()
            if default is not None and not any(isinstance(plugin, role) for plugin in plugins)
        ]

    def _train(
        self,
        tables: TableDataModule,
        outputs: FitOutputs,
        resumed: Any = None,
        is_refit: bool = False,
    ) -> None:
        # The user's callbacks and loggers follow the run that has validation scores.
        alone = {"callbacks": None, "logger": False, "enable_checkpointing": False}
        saver = Saver(outputs, outputs.describe_unfinished_fit(self.model, tables.state_dict()))
        self.trainer = self._trainer([StepBar(), saver], **(alone if is_refit else {}))
        # Lightning gives names such as `last` and `http...` a meaning of their own.
        start = resumed and Path(resumed).expanduser().absolute()
        try:
            self.trainer.fit(self.model, tables, ckpt_path=start, weights_only=True)
        finally:
            saver.restore_handlers()

    def _scores(self, tables: TableDataModule, kind: str) -> str:
        (logged,) = self.trainer.test(self.model, tables, verbose=False)
        return report.describe_scores(logged, kind, len(tables.test_rows()[0]))


def _convert_to_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _one_source(options: dict[str, Any]) -> dict[str, Any]:
    """`--data.path` wins over a config's data set."""
    if options["path"] is None and options["dataset"] is None:
        raise ValueError("Give the table with --data.path.")
    return options if options["path"] is None else options | {"dataset": None}
