"""Describes the data and the runs of a reproduction, and checks them before any of them starts."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from fpvit.base.errors import InputError, convert, unknown
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import StrPath, any_path, write_bytes
from fpvit.base.terminal import aligned, columns
from fpvit.configs import reproductions
from fpvit.configs.reproductions import NETWORKS
from fpvit.data.dataset import Dataset, holds_shards
from fpvit.data.labels import Fold, FoldSettings, draw_folds
from fpvit.data.records import Label
from fpvit.data.synthesis.generator import check_set
from fpvit.data_prep.layouts import Entry, Listing, ListingOptions, list_prints
from fpvit.data_prep.preparation import prepare_listing, synthesize_shards
from fpvit.data_prep.shard_writer import Stamps
from fpvit.evaluation.labelled import require_no_options
from fpvit.evaluation.verification import FARS
from fpvit.front_ends.resolver import find_sources
from fpvit.inference.checkpoints import steps_done
from fpvit.inference.model_files import holds_model
from fpvit.inference.runs import is_finished, read_run
from fpvit.inference.scoring import MAX_PRINTS
from fpvit.prints.canvas import MOST_MINUTIAE, CanvasSettings
from fpvit.training.config import flatten, load_config, overridden, read_config
from fpvit.training.job import Plan, differences, make_plan, origin_of, steps_of
from fpvit.training.loop import require_tuned_from
from fpvit.training.pace import step_flops
from fpvit.training.recipe import is_prepared
from fpvit.training.step import Trainer

PRETRAIN, FINETUNE = STAGES = ("pretrain", "finetune")
DISTRACTORS = "distractors"
_BYTES_PER_PIXEL = 1.2  # A compressed record takes about this much for each canvas pixel.
_SUSTAINED_FLOPS = {"100 TFLOP/s, as from one large GPU": 1e14, "2 PFLOP/s": 2e15}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageData:
    """A data set is either shards that the user gave, images to prepare or prints to synthesise.

    Its labels are known before it is prepared.
    """

    shards: Path
    listing: Listing | None = None
    synthetic: ConfigDict | None = None

    @property
    def given_as_shards(self) -> bool:
        """Tells whether the user gave finished shards, so that nothing has to be prepared."""
        return self.listing is None and self.synthetic is None

    def labels(self) -> tuple[Sequence[Label], list[Label]]:
        """Returns the labels of the usable prints, as far as is known, and of the failed ones."""
        if is_prepared(self.shards):
            shards = Dataset(self.shards)
            return shards.labels, list(shards.failed)
        if self.listing is not None:
            return [entry.label for entry in self.listing.entries], []
        assert self.synthetic is not None
        fingers = (f"{number + 1:06d}" for number in range(self.synthetic.fingers))
        prints = itertools.product(fingers, range(1, self.synthetic.impressions + 1))
        return [Label(f"{finger}_{index}", finger, finger, "") for finger, index in prints], []

    def require_unchanged(self, canvas: CanvasSettings) -> None:
        """Refuses existing shards that were prepared from other inputs or for another canvas."""
        if not is_prepared(self.shards):
            return
        shards = Dataset(self.shards)
        if self.given_as_shards:
            shards.settings.require_same(canvas, self.shards, "the other data or --config.canvas")
        elif shards.settings != canvas or (
            self.listing and self._inputs.read_text() != self._digest()
        ):
            raise InputError(
                f"{self.shards} was prepared from other files, labels or canvas settings. Restore "
                "those to resume, or delete it to prepare it anew."
            )

    @property
    def _inputs(self) -> Path:
        return self.shards.with_suffix(".inputs")

    def _digest(self) -> str:
        """Hashes the inputs without their dates, since a resumed job may get a new copy of them."""
        assert self.listing is not None
        digest, stamps = hashlib.sha256(), Stamps(self.listing)
        for entry in self.listing.entries:
            source = entry.source
            size = stamp[0] if (stamp := stamps.of(source.path)) else False
            facts = [*astuple(entry.label), float(source.ppi or 0), source.minutiae_from, size]
            digest.update(json.dumps(facts).encode())
        return digest.hexdigest()

    def prepared(self, canvas: CanvasSettings, workers: int | None) -> Dataset:
        """Returns the shards, and first synthesises and prepares the prints if that is needed."""
        if is_prepared(self.shards):
            return Dataset(self.shards)
        _log.info("Preparing %s", self.shards)
        if self.listing is not None:
            write_bytes(self._inputs, self._digest().encode())
            return prepare_listing(self.listing, self.shards, canvas, workers)
        assert self.synthetic is not None
        wanted = {"varied": False, "look_alikes": False, **self.synthetic}
        return synthesize_shards(self.shards, **wanted, canvas=canvas, workers=workers)


def data_sets(
    config: ConfigDict,
    shards: Path,
    finetune: StrPath,
    pretrain: StrPath | None,
    distractors: StrPath | None,
    options: ListingOptions,
) -> dict[str, StageData]:
    """Returns the data set of each stage, and any distractors. Images are to go to `shards`."""
    given = [any_path(one).resolve() for one in (finetune, pretrain, distractors) if one]
    if len(set(given)) < len(given):
        raise InputError("--finetune, --pretrain and --distractors must hold different fingers.")
    sets = {PRETRAIN: StageData(shards / "synthetic", synthetic=config.synthetic)}
    if pretrain is not None:
        try:
            sets[PRETRAIN] = _labelled(any_path(pretrain), shards / PRETRAIN, ListingOptions())
        except InputError as error:
            window = f"--canvas.window_px={config.canvas.window_px}"
            raise InputError(
                f"{error}\nFor --pretrain, give any such options to 'fpvit prepare {window} "
                f"--canvas.size_px={config.canvas.size_px}', and its shards to this command."
            ) from error
    sets[FINETUNE] = _labelled(any_path(finetune), shards / FINETUNE, options)
    if distractors is not None:
        sets[DISTRACTORS] = _unlabelled(any_path(distractors), shards / DISTRACTORS)
    return sets


def _labelled(path: Path, out: Path, options: ListingOptions) -> StageData:
    if not holds_shards(path):
        return StageData(out, list_prints(path, options))
    require_no_options(path, options)
    return StageData(Dataset(path).path)


def _unlabelled(path: Path, out: Path) -> StageData:
    """Lists prints that have no labels. Each image counts as a finger of its own."""
    if holds_shards(path):
        return StageData(Dataset(path).path)
    entries = [Entry(one, Label(one.name, one.name, one.name, "")) for one in find_sources(path)]
    return StageData(out, Listing("unlabelled", path, sorted(entries, key=lambda e: e.label.name)))


def load_reproduction(source: StrPath | ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Loads a preset or a file. A key that a file leaves out has its value in `paper`."""
    changes = flatten(read_config(source, reproductions.REPRODUCTIONS))
    changes |= {f"{stage}.total_steps": 0 for stage in STAGES if f"{stage}.epochs" in overrides}
    every_key = reproductions.paper()
    every_key.canvas.update(dataclasses.asdict(CanvasSettings(**every_key.canvas)))
    config = overridden(every_key, changes | dict(overrides))
    check_set(**config.synthetic)
    fars_of(config)
    return config


def fars_of(config: ConfigDict) -> list[float]:
    """Returns the false-accept rates to report. The analyses of errors use the first."""
    listed = config.report.fars.replace(",", " ").split()
    fars = [convert("report.fars", far, float) for far in listed]
    if not fars or not set(fars) <= set(FARS):
        raise InputError(f"report.fars must list powers of ten from {FARS[0]} to {FARS[-1]:f}.")
    return list(dict.fromkeys(fars))


def folds_of(config: ConfigDict, stage: str) -> FoldSettings:
    """Returns the folds of a stage. Pretraining has a single one."""
    shares = {key: config[stage][key] for key in ("test_share", "validation_share")}
    with in_our_keys(stage):
        return FoldSettings(count=config[stage].get("folds", 1), seed=config.seed, **shares)


def run_config(config: ConfigDict, model: str, stage: str) -> ConfigDict:
    """Derives the training config for one network in one stage of a reproduction."""
    own = {key: config[stage][key] for key in ("epochs", "total_steps", "checkpoint_every")}
    own |= {"model": config.models[model].to_dict(), "folds": vars(folds_of(config, stage))}
    keys = {"batch_size": "batch_size", "learning_rate": "optimizer.learning_rate"}
    exceptions = {keys[key]: value for key, value in config.own[model].items() if value}
    with in_our_keys(stage, model):
        return load_config(ConfigDict(config.train.to_dict() | own), exceptions)


@contextlib.contextmanager
def in_our_keys(stage: str, model: str | None = None) -> Iterator[None]:
    """Rewords a message about one run's config in the keys that `reproduce` takes."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("--config.", "--config.train.")
        text = text.replace("--config.train.model.", f"--config.models.{model}.")
        text = text.replace("folds.count", f"{FINETUNE}.folds")
        for key in ("test_share", "validation_share"):
            text = text.replace(f"folds.{key}", f"{stage}.{key}")
        place = f"{stage} of {model}" if model else stage
        raise InputError(f"In {place}: {text}") from error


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

    def trainer(self, canvas: CanvasSettings, mesh: Mesh) -> Trainer:
        """Builds the run's trainer, which checks that its config fits the canvas and devices."""
        with in_our_keys(self.stage, self.model):
            return Trainer(self.config, canvas, self.plan.classes, self.plan.total_steps, mesh)


@dataclass(frozen=True)
class Study:
    """A study holds the choices of one reproduction: its data, networks and folds."""

    config: ConfigDict
    workdir: Path
    canvas: CanvasSettings
    data: dict[str, StageData]  # The keys are the stages, and "distractors" if there are any.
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
            data, is_begun = self.data[run.stage], run.steps_left < run.plan.total_steps
            if is_begun and (is_prepared(data.shards) or data.listing is None):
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
        begun, identity = read_run(run.folder), Dataset(shards).identity
        # A longer run would leave the runs and the results that follow from it out of date.
        if changes := differences(begun, run.config, identity, parent, run.fold, may_grow=False):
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
    config: ConfigDict, overridden: Collection[str], data: Collection[StageData]
) -> CanvasSettings:
    """Takes the canvas of any given shards, and refuses an override that contradicts it.

    A reproduction that has prepared some data already keeps the front end of that.
    """
    canvas = CanvasSettings(**config.canvas)
    prepared = [one for one in data if is_prepared(one.shards)]
    given = next((Dataset(one.shards).settings for one in data if one.given_as_shards), None)
    if given is None:
        if prepared and "canvas.front_end" not in overridden:
            front_end = Dataset(prepared[0].shards).settings.front_end
            return dataclasses.replace(canvas, front_end=front_end)
        return canvas
    asked = {key: value for key, value in config.canvas.items() if f"canvas.{key}" in overridden}
    if (chosen := dataclasses.replace(given, **asked)) != canvas:
        text = "All data gets the canvas of the given shards (%s), and not that of the config (%s)."
        _log.warning(text, given, canvas)
    return chosen


def describe_cost(study: Study) -> str:
    """Describes the data to prepare, the steps and FLOPs left, and the projected hours."""
    facts: list[tuple[str, object]] = [("canvas", study.canvas)]
    canvas_px = study.canvas.size_px**2
    for name, data in study.data.items():
        labels = data.labels()[0]
        size_gb = len(labels) * canvas_px * _BYTES_PER_PIXEL / 1e9
        task = "synthesise and prepare" if data.synthetic else "prepare"
        to_do = f"to {task}, into about {size_gb:.1f} GB"
        state = "prepared" if is_prepared(data.shards) else to_do
        fingers = len({label.finger for label in labels})
        facts.append((name, f"{len(labels):,} prints of {fingers:,} fingers, {state}"))

    runs = study.runs()
    per_step = {run.model: _step_flops(run, study.canvas) for run in runs if run.stage == PRETRAIN}
    rows = [["Run", "Prints", "Steps", "Steps left", "TFLOP left"]]
    left = [run.steps_left for run in runs]
    flops = [steps * per_step[run.model] for run, steps in zip(runs, left, strict=True)]
    for run, steps, work in zip(runs, left, flops, strict=True):
        counts = f"{len(run.plan.used):,}", f"{run.plan.total_steps:,}", f"{steps:,}"
        rows.append([f"{run.model}/{run.folder.name}", *counts, f"{work / 1e12:,.1f}"])
    whole = sum(run.plan.total_steps for run in runs)
    name = f"{len(runs)} runs, {np.count_nonzero(left)} left"
    rows.append([name, "", f"{whole:,}", f"{sum(left):,}", f"{sum(flops) / 1e12:,.1f}"])
    times = [
        ("projection", f"{sum(flops) / rate / 3600:,.2f} hours of training at a sustained {words}")
        for words, rate in _SUSTAINED_FLOPS.items()
    ]
    return "\n\n".join([aligned(facts), columns(rows), aligned(times)])


def _step_flops(run: Run, canvas: CanvasSettings) -> float:
    """Counts the floating-point operations of one training step, as if on a single device."""
    whole = load_config(run.config, {"mesh.fsdp": 1})
    one_device = make_mesh(jax.local_devices()[:1])
    trainer = dataclasses.replace(run, config=whole).trainer(canvas, one_device)
    return step_flops(trainer, run.config.most_minutiae or MOST_MINUTIAE)
