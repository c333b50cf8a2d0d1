"""Describes the runs of a reproduction, and checks them all before any of them starts."""

import dataclasses
import itertools
import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from jax.sharding import Mesh
from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.configs.reproductions import NETWORKS
from fpvit.data.folds import Fold, draw_folds
from fpvit.data.schema import Label
from fpvit.data.shards import Shards
from fpvit.errors import InputError, unknown
from fpvit.files.storage import StrPath
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.models.bundle_files import holds_model
from fpvit.reproduction.data_sets import DataSet
from fpvit.reproduction.run_configs import (
    FINETUNE,
    PRETRAIN,
    STAGES,
    folds_of,
    in_our_keys,
    run_config,
)
from fpvit.training.initial import origin_of
from fpvit.training.plan import Plan, make_plan, steps_of
from fpvit.training.step import Trainer
from fpvit.training.workdir import differences
from fpvit.workflows.resumable_stages import (
    is_finished,
    is_prepared,
    require_tuned_from,
    steps_done,
)

DISTRACTORS = "distractors"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A run is the training of one network in one stage, on one fold."""

    model: str
    stage: str
    fold: int
    folder: Path
    config: ConfigDict
    plan: Plan

    @property
    def steps_left(self) -> int:
        """The number of training steps that remain after the latest checkpoint."""
        return 0 if is_finished(self.folder) else self.plan.total_steps - steps_done(self.folder)

    @property
    def is_begun(self) -> bool:
        """Whether the run has saved any progress."""
        return self.steps_left < self.plan.total_steps

    def trainer(self, canvas: CanvasSettings, mesh: Mesh) -> Trainer:
        """Builds the run's trainer, which checks that its config fits the canvas and devices."""
        with in_our_keys(self.stage, self.model):
            return Trainer(self.config, canvas, self.plan.classes, self.plan.total_steps, mesh)


@dataclass(frozen=True)
class Study:
    """A study holds the settled choices of one reproduction: its data, networks and folds."""

    config: ConfigDict
    workdir: Path
    canvas: CanvasSettings
    data: dict[str, DataSet]  # The keys are the stages, and "distractors" if there are any.
    models: list[str]
    folds: list[int]
    init_from: Mapping[str, StrPath]  # The keys are the names of the networks.

    def folder(self, model: str, stage: str, fold: int = 0) -> Path:
        """Returns the workdir of one run."""
        return self.workdir / "runs" / model / (PRETRAIN if stage == PRETRAIN else f"fold{fold}")

    def split(self, stage: str) -> tuple[list[Label], list[Fold]]:
        """Returns all the prints of a stage by name, including the failed ones, and their folds."""
        usable, failed = self.data[stage].labels()
        labels, settings = [*usable, *failed], folds_of(self.config, stage)
        with in_our_keys(stage):
            return sorted(labels, key=lambda label: label.name), draw_folds(labels, settings)

    def runs(self) -> list[Run]:
        """Lists the runs, with the largest network first because it is the likeliest to fail.

        Their lengths are final once the data is prepared.
        """
        runs, splits = [], {}
        for model, stage in itertools.product(reversed(self.models), STAGES):
            config = run_config(self.config, model, stage)
            for fold in self.folds if stage == FINETUNE else [0]:
                if (stage, fold) not in splits:
                    with in_our_keys(stage):
                        splits[stage, fold] = make_plan(config, *self.data[stage].labels(), fold)
                split = splits[stage, fold]
                plan = dataclasses.replace(split, total_steps=steps_of(config, len(split.used)))
                runs.append(Run(model, stage, fold, self.folder(model, stage, fold), config, plan))
        return runs

    def check(self, mesh: Mesh) -> None:
        """Raises `InputError` for anything in the data or the configs that would fail later."""
        for data in self.data.values():
            data.require_unchanged(self.canvas)
        self._require_small_tests()
        for run in self.runs():
            if run.stage == PRETRAIN:
                run.trainer(self.canvas, mesh)
        self.require_same_runs()

    def require_same_runs(self) -> None:
        """Refuses runs that were begun with other settings or data.

        A run is checked only once its data is prepared.
        """
        for run in self.runs():
            data = self.data[run.stage]
            if run.is_begun and (is_prepared(data.shards) or data.listing is None):
                self._require_same(run)

    def _require_small_tests(self) -> None:
        """Refuses folds whose whole score matrix would be too large for fusion."""
        labels, folds = self.split(FINETUNE)
        for part in ("validation", "test"):
            if (most := max(len(fold.positions(part, labels)) for fold in folds)) > MAX_PRINTS:
                raise InputError(
                    f"A fold has {most:,} {part} prints, and fusion takes at most {MAX_PRINTS:,}. "
                    f"Lower --config.{FINETUNE}.{part}_share"
                )

    def _require_same(self, run: Run) -> None:
        shards = self.data[run.stage].shards
        if not is_prepared(shards):
            raise InputError(
                f"{run.folder} was begun on other {run.stage} data. Give that data again, or "
                "choose a new --workdir."
            )
        start = self.init_from.get(run.model) if run.stage == PRETRAIN else None
        parent = None if start is None else origin_of(start)
        if changes := differences(run.folder, run.config, Shards(shards), parent, run.fold):
            raise InputError(
                f"{run.folder} holds a run with {', '.join(changes)}. Restore that to resume, "
                "delete that run to make it anew, or choose a new --workdir."
            )
        if run.stage == FINETUNE:
            if not holds_model(pretrained := self.folder(run.model, PRETRAIN)):
                raise InputError(f"{pretrained} is gone. Restore it, or delete {run.folder} too.")
            require_tuned_from(run.folder, pretrained)


def choose_models(names: Iterable[str] | None) -> list[str]:
    """Returns the chosen networks in the paper's order."""
    chosen = [name.lower() for name in names or NETWORKS]
    for name in chosen:
        if name not in NETWORKS:
            raise unknown("model", name, NETWORKS)
    return [name for name in NETWORKS if name in chosen]


def choose_folds(config: ConfigDict, numbers: Iterable[int] | None) -> list[int]:
    """Returns the chosen fold numbers in order, or all of them if none is chosen."""
    settings = folds_of(config, FINETUNE)
    chosen = sorted(set(numbers or range(settings.count)))
    for number in chosen:
        settings.require(number)
    return chosen


def choose_canvas(
    config: ConfigDict, overridden: Collection[str], data: Collection[DataSet]
) -> CanvasSettings:
    """Takes the canvas of any given shards, and refuses an override that contradicts it.

    A reproduction that has prepared some data already keeps the front end of that.
    """
    given = next((Shards(one.shards).settings for one in data if one.given_as_shards), None)
    if given is None:
        canvas = CanvasSettings(**config.canvas)
        begun = next((Shards(one.shards).settings for one in data if is_prepared(one.shards)), None)
        if begun and "canvas.front_end" not in overridden:
            return dataclasses.replace(canvas, front_end=begun.front_end)
        return canvas
    asked = {key: value for key, value in config.canvas.items() if f"canvas.{key}" in overridden}
    if (canvas := dataclasses.replace(given, **asked)) != CanvasSettings(**config.canvas):
        _log.warning(
            "All data gets the canvas of the given shards (%s), and not that of the config (%s).",
            given,
            CanvasSettings(**config.canvas),
        )
    return canvas
