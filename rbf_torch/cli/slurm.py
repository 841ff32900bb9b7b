"""The command inside a SLURM job.

Lightning takes every process in a job for a rank that `srun` started, and loads any
`hpc_ckpt_*.ckpt` in the working directory over the model that was asked for. It detects SLURM by
`SLURM_NTASKS`, so the command hides that variable and decides for itself.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from pytorch_lightning.utilities import rank_zero_only

from rbf_torch import checks
from rbf_torch.cli import console


class TaskRanks(SLURMEnvironment):
    """Each of the `task_count` tasks of `srun` is one rank."""

    def __init__(self, task_count: int) -> None:
        super().__init__(auto_requeue=False)
        self._task_count = task_count

    def world_size(self) -> int:
        return self._task_count


@contextmanager
def resolve_slurm_environment(trainer_options: Mapping[str, Any]) -> Iterator[TaskRanks | None]:
    """Yield the cluster environment, or `None` if the run has only this SLURM task."""
    task_count = _count_tasks()
    with _hide_variable("SLURM_NTASKS"):
        rank_count = _count_ranks(trainer_options) if task_count > 1 else 1
        if rank_count == 1:
            with _hide_variable("SLURM_PROCID"):
                # Lightning read the rank on import, and its loggers write only on rank 0.
                rank_zero_only.rank = console.get_rank()  # type: ignore[attr-defined]
                yield None
        elif rank_count == task_count:
            yield TaskRanks(task_count)
        else:
            raise checks.make_argument_error(
                "--trainer.devices times --trainer.num_nodes",
                f"1 or the number of SLURM tasks, {task_count}",
                rank_count,
                "Start one task for each device",
            )


def _count_tasks() -> int:
    """The number of copies of the command that `srun` started."""
    # A batch script has `SLURM_NTASKS` too, though it is a single process.
    is_task = "SLURM_STEP_ID" in os.environ or "SLURM_NTASKS_PER_NODE" in os.environ
    if is_task and SLURMEnvironment.detect() and not TorchElasticEnvironment.detect():
        return int(os.environ["SLURM_NTASKS"])
    return 1


def _count_ranks(trainer_options: Mapping[str, Any]) -> int:
    """Only a Trainer can resolve values such as `devices="auto"`."""
    options = {name: trainer_options[name] for name in ("accelerator", "devices", "num_nodes")}
    trainer = Trainer(**options, logger=False)
    return trainer.num_devices * options["num_nodes"]


@contextmanager
def _hide_variable(name: str) -> Iterator[None]:
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[name] = value
