"""Runs a reproduction's stages in turn, passing over those that are done."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from fpvit.configs.reproductions import NETWORKS
from fpvit.data.folds import FOLDS, write_folds
from fpvit.data.shards import Shards
from fpvit.data_prep.layouts import ListingOptions
from fpvit.deadline import OutOfTime, stop_if_due
from fpvit.errors import InputError, unknown
from fpvit.evaluation.score_files import PairScores, read_listed_scores
from fpvit.experiments.reproduction import data
from fpvit.experiments.reproduction import study as studies
from fpvit.experiments.reproduction.config import (
    FINETUNE,
    PRETRAIN,
    folds_of,
    in_our_keys,
    load_reproduction,
)
from fpvit.experiments.reproduction.cost import describe_cost
from fpvit.experiments.reproduction.folds import SCORED_PARTS
from fpvit.experiments.reproduction.results import RESULTS, make_results
from fpvit.experiments.reproduction.study import DISTRACTORS, Study
from fpvit.experiments.stages import steps_done, tune, within
from fpvit.models.architectures import from_training_config
from fpvit.parallel.mesh import make_mesh
from fpvit.storage import (
    StrPath,
    as_paths,
    exclusive,
    local_path,
    read_document,
    require_empty,
    write_document,
)
from fpvit.terminal import aligned
from fpvit.training.initial import initial_weights
from fpvit.training.run import train
from fpvit.training.workdir import holds_run

_DOCUMENT, _KIND, _VERSION = "reproduction.json", "fpvit reproduction", 1

_log = logging.getLogger(__name__)


def reproduce(
    config: StrPath | ConfigDict,
    finetune: StrPath,
    workdir: StrPath,
    *,
    pretrain: StrPath | None = None,
    models: Iterable[str] | None = None,
    folds: Iterable[int] | None = None,
    scores: StrPath | Iterable[StrPath] = (),
    distractors: StrPath | None = None,
    init_from: Mapping[str, StrPath] | None = None,
    show_prints: bool = False,
    options: ListingOptions | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    minutes: float | None = None,
    workers: int | None = None,
) -> dict[str, Any] | None:
    """Returns the content of results.json, or None if `minutes` ran out first.

    `options` describe the `finetune` images. A `dry_run` checks all that it is given, writes
    nothing, prints the runs that are left with their cost, and returns None.
    """
    with within(minutes):
        config, workdir = load_reproduction(config, overrides or {}), local_path(workdir)
        sets = _data_sets(config, workdir, finetune, pretrain, distractors, options)
        study = Study(
            config,
            workdir,
            studies.choose_canvas(config, overrides or {}, sets.values()),
            sets,
            studies.choose_models([models] if isinstance(models, str) else models),
            studies.choose_folds(config, folds),
            init_from or {},
        )
        _require_same_synthetic(study)
        study.check(make_mesh())
        _require_usable_starts(study)
        files = _read_files(study, as_paths(scores))
        if dry_run:
            print(describe_cost(study))
            return None
        with exclusive(workdir):
            try:
                _prepare_and_train(study, workers)
                return make_results(study, files, show_prints)
            except OutOfTime:
                return None


def holds_reproduction(path: Path) -> bool:
    return (path / _DOCUMENT).is_file()


def describe_reproduction(workdir: Path) -> str:
    runs = [run for run in sorted(workdir.glob("runs/*/*")) if holds_run(run)]
    facts = [("reproduction", str(workdir))]
    facts += [("run", f"{run.parent.name}/{run.name}: step {steps_done(run):,}") for run in runs]
    report = workdir / RESULTS / "report.html"
    return aligned([*facts, ("report", report if report.exists() else "none yet")])


def _data_sets(
    config: ConfigDict,
    workdir: Path,
    finetune: StrPath,
    pretrain: StrPath | None,
    distractors: StrPath | None,
    options: ListingOptions | None,
) -> dict[str, data.DataSet]:
    given = [local_path(one).resolve() for one in (finetune, pretrain, distractors) if one]
    if len(set(given)) < len(given):
        raise InputError("--finetune, --pretrain and --distractors must hold different fingers.")
    shards = workdir / "shards"
    sets = {
        PRETRAIN: data.DataSet(shards / "synthetic", synthetic=config.synthetic)
        if pretrain is None
        else data.labelled(pretrain, shards / PRETRAIN, ListingOptions()),
        FINETUNE: data.labelled(finetune, shards / FINETUNE, options or ListingOptions()),
    }
    if distractors is not None:
        sets[DISTRACTORS] = data.unlabelled(distractors, shards / DISTRACTORS)
    return sets


def _require_same_synthetic(study: Study) -> None:
    """Shards and runs vouch for themselves. Synthetic shards need not keep their images."""
    if not holds_reproduction(study.workdir):
        require_empty(study.workdir, "a reproduction's")
        return
    before = read_document(study.workdir / _DOCUMENT, _KIND, _VERSION)["synthetic"] or {}
    now = study.data[PRETRAIN].synthetic
    if now and (changes := [f"synthetic.{k}={v}" for k, v in before.items() if now[k] != v]):
        raise InputError(
            f"{study.workdir} was begun with {', '.join(changes)}. Restore that to resume, or "
            "choose a new --workdir."
        )


def _require_usable_starts(study: Study) -> None:
    for model in study.init_from:
        if model not in NETWORKS:
            raise unknown("model", model, NETWORKS)
    for run in study.runs():
        if run.stage == PRETRAIN and run.model in study.init_from and not steps_done(run.folder):
            with in_our_keys(PRETRAIN, run.model):
                architecture = from_training_config(run.config.model)
                initial_weights(
                    study.init_from[run.model], architecture, study.canvas, "to train on"
                )


def _read_files(study: Study, paths: list[Path]) -> dict[str, PairScores]:
    """By the name of their system. Each must score all that will be asked of it."""
    if not paths:
        return {}
    labels, folds = study.split(FINETUNE)
    files: dict[str, PairScores] = {}
    for path in paths:
        if path.stem in (*NETWORKS, *files) or " + " in path.stem:
            raise InputError(f"{path} has the name of another system. Rename it.")
        files[path.stem] = read_listed_scores(path, [label.name for label in labels])
        for number in study.folds:
            for part in SCORED_PARTS:
                try:
                    files[path.stem].among(folds[number].positions(part, labels)).matrix()
                except InputError as error:
                    raise InputError(
                        f"{path}, in the {part} part of fold {number}: {error} A run without "
                        f"--scores writes the subjects of each part to {study.workdir / FOLDS}."
                    ) from error
    return files


def _prepare_and_train(study: Study, workers: int | None) -> None:
    synthetic = study.data[PRETRAIN].synthetic
    if synthetic or not holds_reproduction(study.workdir):
        content = {"synthetic": synthetic and synthetic.to_dict()}
        write_document(study.workdir / _DOCUMENT, _KIND, _VERSION, content)
    folds = study.split(FINETUNE)[1]
    write_folds(study.workdir / FOLDS, folds_of(study.config, FINETUNE), folds)
    shards: dict[str, Shards] = {
        name: study.data[name].prepared(study.canvas, workers) for name in reversed(study.data)
    }
    if len({one.identity for one in shards.values()}) < len(shards):
        raise InputError("Two of --finetune, --pretrain and --distractors hold the same prints.")
    runs = study.runs()
    for number, run in enumerate(runs, start=1):
        if not run.steps_left:
            continue
        _log.info("Run %d of %d: %s/%s", number, len(runs), run.model, run.folder.name)
        path = shards[run.stage].path
        if run.stage == PRETRAIN:
            start = study.init_from.get(run.model)
            train(run.config, path, run.folder, init_from=start, fold=run.fold)
        else:
            tune(run.config, path, run.folder, study.folder(run.model, PRETRAIN), run.fold)
        stop_if_due()
