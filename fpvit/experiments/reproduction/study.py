"""What a reproduction consists of, checked in full before any of it runs."""

import dataclasses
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
from fpvit.experiments.reproduction.config import (
    FINETUNE,
    PRETRAIN,
    STAGES,
    folds_of,
    in_our_keys,
    run_config,
)
from fpvit.experiments.reproduction.data import DataSet
from fpvit.experiments.stages import is_prepared, require_tuned_from, steps_done
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.models.bundle import holds_model
from fpvit.storage import StrPath
from fpvit.training.initial import origin_of
from fpvit.training.plan import Plan, make_plan
from fpvit.training.step import Trainer
from fpvit.training.workdir import require_same_run

DISTRACTORS = "distractors"


@dataclass(frozen=True)
class Run:
    model: str
    stage: str
    fold: int
    folder: Path
    config: ConfigDict
    plan: Plan

    @property
    def steps_left(self) -> int:
        return self.plan.total_steps - steps_done(self.folder)

    def trainer(self, canvas: CanvasSettings, mesh: Mesh) -> Trainer:
        with in_our_keys(self.stage, self.model):
            return Trainer(self.config, canvas, self.plan.classes, self.plan.total_steps, mesh)


@dataclass(frozen=True)
class Study:
    config: ConfigDict
    workdir: Path
    canvas: CanvasSettings
    data: dict[str, DataSet]  # By stage, and any distractors.
    models: list[str]
    folds: list[int]
    init_from: Mapping[str, StrPath]  # By model.

    def folder(self, model: str, stage: str, fold: int = 0) -> Path:
        return self.workdir / "runs" / model / (PRETRAIN if stage == PRETRAIN else f"fold{fold}")

    def split(self, stage: str) -> tuple[list[Label], list[Fold]]:
        """All prints by name, those that failed too, and their folds."""
        usable, failed = self.data[stage].labels()
        labels, settings = [*usable, *failed], folds_of(self.config, stage)
        with in_our_keys(stage):
            return sorted(labels, key=lambda label: label.name), draw_folds(labels, settings)

    def runs(self) -> list[Run]:
        """In the order that they are made in. Their lengths are final once the data is prepared."""
        plans: dict[tuple[str, int], Plan] = {}
        for stage in STAGES:
            config, labels = (
                run_config(self.config, self.models[0], stage),
                self.data[stage].labels(),
            )
            with in_our_keys(stage):
                for fold in self.folds if stage == FINETUNE else [0]:
                    plans[stage, fold] = make_plan(config, *labels, fold)
        return [
            Run(model, *key, self.folder(model, *key), run_config(self.config, model, key[0]), plan)
            for model in self.models
            for key, plan in plans.items()
        ]

    def check(self, mesh: Mesh) -> None:
        for data in self.data.values():
            data.require_unchanged(self.canvas)
        self._require_small_tests()
        for run in self.runs():
            if run.stage == PRETRAIN:
                run.trainer(self.canvas, mesh)
            if steps_done(run.folder):
                self._require_same(run)

    def _require_small_tests(self) -> None:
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
        require_same_run(run.folder, run.config, Shards(shards), parent, run.fold)
        if run.stage == FINETUNE:
            if not holds_model(pretrained := self.folder(run.model, PRETRAIN)):
                raise InputError(f"{pretrained} is gone. Restore it, or delete {run.folder} too.")
            require_tuned_from(run.folder, pretrained)


def choose_models(names: Iterable[str] | None) -> list[str]:
    """In the paper's order."""
    chosen = [name.lower() for name in names or NETWORKS]
    for name in chosen:
        if name not in NETWORKS:
            raise unknown("model", name, NETWORKS)
    return [name for name in NETWORKS if name in chosen]


def choose_folds(config: ConfigDict, numbers: Iterable[int] | None) -> list[int]:
    settings = folds_of(config, FINETUNE)
    chosen = sorted(set(numbers or range(settings.count)))
    for number in chosen:
        settings.require(number)
    return chosen


def choose_canvas(
    config: ConfigDict, overridden: Collection[str], data: Iterable[DataSet]
) -> CanvasSettings:
    """Shards that the user gives bring theirs. An override that contradicts them is refused."""
    given = next((Shards(one.shards).settings for one in data if one.given_as_shards), None)
    if given is None:
        return CanvasSettings(**config.canvas)
    asked = {key: value for key, value in config.canvas.items() if f"canvas.{key}" in overridden}
    return dataclasses.replace(given, **asked)
