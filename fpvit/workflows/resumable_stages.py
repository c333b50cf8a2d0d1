"""Holds the stages that the long, resumable jobs `recipe` and `reproduce` share."""

import contextlib
import math
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.data import schema
from fpvit.data.staging import Stage
from fpvit.deadline import time_limit
from fpvit.errors import InputError
from fpvit.models.bundle_files import IN_WORKDIR, holds_model, read_description
from fpvit.parallel import hosts
from fpvit.training.checkpoints import Checkpoints
from fpvit.training.logs import read_metrics
from fpvit.training.run import train
from fpvit.training.workdir import CHECKPOINTS, read_run


def within(minutes: float | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which work pauses after `minutes`, or never if that is None."""
    if minutes is not None and not minutes > 0:
        raise InputError("--minutes must be above 0.")
    return time_limit(math.inf if minutes is None else 60 * minutes)


def is_prepared(folder: Path) -> bool:
    """Tells whether a folder holds finished shards."""
    return (folder / schema.DOCUMENT).exists()


def steps_done(run: Path) -> int:
    """Returns the step of a run's latest checkpoint, or 0 if it has none."""
    return Checkpoints.latest_in(run / CHECKPOINTS) or 0


def is_finished(run: Path) -> bool:
    """Tells whether a run is done. It reads the model and the log, so checkpoints may be gone."""
    if not holds_model(run) or not (logged := read_metrics(run)):
        return False
    return logged[-1]["step"] == read_training(run)["total_steps"]


def read_training(run: Path) -> dict[str, Any]:
    """Returns what a run's model says of its training, without loading the weights."""
    return read_description(run / IN_WORKDIR)["training"]


def require_tuned_from(run: Path, start: Path) -> None:
    """Refuses a run that was tuned from other weights than those of `start`.

    It compares training records and not paths, so that a workdir can be moved.
    """
    if read_run(run)["before"] != read_training(start):
        raise InputError(
            f"{run} was tuned from other weights than {start}. Delete it to tune anew."
        )


def tune(
    config: ConfigDict,
    shards: Path,
    run: Path,
    start: Path,
    fold: int | None = None,
    stage: Stage = None,
) -> Path:
    """Fine-tunes the model of `start` in the workdir `run`, or resumes doing so."""
    if not hosts.on_writer(lambda: steps_done(run)):
        return train(config, shards, run, init_from=start, fold=fold, stage=stage)
    require_tuned_from(run, start)
    return train(config, shards, run, fold=fold, stage=stage)
