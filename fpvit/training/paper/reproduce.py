"""Runs a reproduction's stages in turn, passing over those that are done."""

import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from fpvit.base import hosts
from fpvit.base.deadline import OutOfTime, stop_if_due
from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import StrPath, any_path, as_paths, exclusive
from fpvit.base.terminal import aligned
from fpvit.configs.reproductions import NETWORKS
from fpvit.data.dataset import Dataset, Mixture
from fpvit.data.labels import FOLDS, write_folds
from fpvit.data.staging import Stage
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation.evaluate import command_line
from fpvit.evaluation.score_files import read_listed_scores
from fpvit.evaluation.systems import UPSIDE_DOWN
from fpvit.evaluation.trials import every_pair, upper_triangle
from fpvit.inference.checkpoints import steps_done
from fpvit.inference.model import history
from fpvit.inference.runs import REPRODUCTION, holds_run, is_finished
from fpvit.networks.table import from_training_config
from fpvit.training.config import flatten
from fpvit.training.job import initial_weights
from fpvit.training.loop import Diverged, train, tune
from fpvit.training.paper.results import RESULTS, SCORED_PARTS, OtherScores, make_results
from fpvit.training.paper.study import (
    FINETUNE,
    PRETRAIN,
    STAGES,
    Study,
    choose_canvas,
    choose_folds,
    choose_models,
    data_sets,
    describe_cost,
    folds_of,
    in_our_keys,
    load_reproduction,
    run_config,
)
from fpvit.training.recipe import is_prepared, within

_log = logging.getLogger(__name__)


def reproduce(
    config: StrPath | ConfigDict,
    finetune: StrPath,
    workdir: StrPath,
    *,
    pretrain: StrPath | None = None,
    models: str | Iterable[str] | None = None,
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
    stage: Stage = None,
) -> dict[str, Any] | None:
    """Trains and tests the paper's networks, and writes its tables. Every stage resumes.

    With many hosts, all of them train together, and one prepares the data and tests.

    Args:
        config: "paper", "small", a .py file or a config.
        finetune: The images or shards to tune and test on, such as SD 302.
        workdir: The folder for the shards, the runs and the results.
        pretrain: The images or shards to pretrain on. By default, synthetic prints are made.
        models: Some of vit, vit_concat, resnet50 and deepprint. The default is all of them.
        folds: The folds to run, counting from 0. The default is all of them.
        scores: CSV files with the scores of other matchers on the `finetune` prints.
        distractors: Prints of other people, which enlarge the gallery.
        init_from: The weights from which pretraining starts, by network.
        show_prints: Whether the report shows real prints, which are personal data.
        options: What you know about the images in `finetune`.
        overrides: New values for keys of the config, by dotted name.
        dry_run: Whether only to check the arguments and print the runs that are left with their
            cost.
        minutes: The time after which to pause.
        workers: The number of processes that make and prepare prints.
        stage: Where to copy the shards to before training, as in `train`.

    Returns:
        The content of results.json. It is None after a dry run, or if the time ran out first.
    """
    score_paths, options, overrides = as_paths(scores), options or ListingOptions(), overrides or {}
    flags: dict[str, object] = {"config": "CONFIG.py" if isinstance(config, ConfigDict) else config}
    flags |= {"pretrain": pretrain, "finetune": finetune, "workdir": workdir}
    flags |= {"scores": score_paths, "distractors": distractors, "show_prints": show_prints}
    flags |= {"init_from": [f"{name}={start}" for name, start in (init_from or {}).items()]}
    with within(minutes):
        config, workdir = load_reproduction(config, overrides), any_path(workdir)
        sets = data_sets(config, workdir / "shards", finetune, pretrain, distractors, options)
        study = Study(
            config,
            workdir,
            choose_canvas(config, overrides, [sets[stage] for stage in STAGES]),
            sets,
            choose_models([models] if isinstance(models, str) else models),
            choose_folds(config, folds),
            init_from or {},
        )
        hosts.require_alike(flatten(config) | {"--models": study.models, "--folds": study.folds})
        hosts.on_writer(lambda: REPRODUCTION.require_same(workdir, _settings(study)))
        hosts.require_shared(workdir)
        study.check(make_mesh())
        _require_usable_starts(study)
        files = _read_files(study, score_paths)
        if dry_run:
            print(hosts.on_writer(lambda: describe_cost(study)))
            return None

        def test() -> dict[str, Any]:
            chosen = {"models": ",".join(study.models), "folds": ",".join(map(str, study.folds))}
            command = command_line(["reproduce"], flags | chosen | vars(options), overrides)
            with exclusive(study.workdir):
                return make_results(study, files, show_prints, command)

        try:
            hosts.on_writer(lambda: _prepare(study, workers))
            # Each run locks its own folder, so several jobs can divide the runs among them.
            _train(study, stage)
            return hosts.on_writer(test)
        except OutOfTime:
            return None


def describe_reproduction(workdir: Path) -> str:
    """Describes the progress of a reproduction's runs, for `fpvit info`."""
    runs = [run for run in sorted(workdir.glob("runs/*/*")) if holds_run(run)]
    facts = [("reproduction", str(workdir))]
    for run in runs:
        state = "finished" if is_finished(run) else f"step {steps_done(run):,}"
        facts.append(("run", f"{run.parent.name}/{run.name}: {state}"))
    report = workdir / RESULTS / "report.html"
    return aligned([*facts, ("report", report if report.exists() else "none yet")])


def _settings(study: Study) -> dict[str, Any]:
    """Returns the settings of the synthetic prints, which must not change once those are made."""
    synthetic = study.data[PRETRAIN].synthetic
    return {"synthetic": synthetic and synthetic.to_dict()}


def _require_usable_starts(study: Study) -> None:
    """Checks that the --init-from weights fit, and were not trained on the test prints."""
    for model in study.init_from:
        if model not in NETWORKS:
            raise unknown("model", model, NETWORKS)
    tested = study.data[FINETUNE]
    identity = Dataset(tested.shards).identity if is_prepared(tested.shards) else None
    for model, start in study.init_from.items():
        if is_finished(study.folder(model, PRETRAIN)):
            continue
        config = run_config(study.config, model, PRETRAIN)
        with in_our_keys(PRETRAIN, model):
            architecture = from_training_config(config.model)
            earlier = history(initial_weights(start, architecture, study.canvas, "to train on")[1])
        if identity and any(run.get("data_identity") == identity for run in earlier):
            raise InputError(f"{start} was trained on the --finetune prints, which are to test it.")
        if names := ", ".join(run["data"] for run in earlier if "data" in run):
            _log.warning(
                "%s was trained on %s. None of that may be of tested subjects.", start, names
            )


def _read_files(study: Study, paths: list[Path]) -> dict[Path, OtherScores]:
    """Reads the score files, and checks that they score all that is needed."""
    files: dict[Path, OtherScores] = {}
    for path in paths:
        if path.stem in (*NETWORKS, *(other.stem for other in files)) or " + " in path.stem:
            raise InputError(f"{path} has the name of another system. Rename it.")
        labels, folds = study.split(FINETUNE)
        listed, found = read_listed_scores(path, [label.name for label in labels]), {}
        for number, part in itertools.product(study.folds, SCORED_PARTS):
            pairs = listed.among(folds[number].positions(part, labels))
            place = f"in the {part} part of fold {number}"
            try:
                scores = found[number, part] = pairs.of(every_pair(len(pairs.names)))
            except InputError as error:
                raise InputError(
                    f"{error} They are {place}. A run without --scores writes the subjects of "
                    f"each part to {study.workdir / FOLDS}."
                ) from error
            if pairs.unscored:
                count, example = len(pairs.unscored), pairs.unscored[0]
                _log.warning(
                    "%s lacks %d print(s) %s, such as %s, which fail.", path, count, place, example
                )
            fingers = np.array([label.finger for label in folds[number].prints(part, labels)])
            scored = np.isfinite(scores)
            mates = scored & upper_triangle(fingers[:, None] == fingers)
            if mates.any() and scores[mates].mean() < scores[scored].mean():
                raise InputError(f"{path}, {place}: {UPSIDE_DOWN}")
        files[path] = found
    return files


def _prepare(study: Study, workers: int | None) -> None:
    """Writes the folds, and prepares the shards of every data set that lacks them."""
    if study.data[PRETRAIN].synthetic or not REPRODUCTION.is_in(study.workdir):
        REPRODUCTION.write(study.workdir, _settings(study))
    folds = study.split(FINETUNE)[1]
    write_folds(study.workdir / FOLDS, folds_of(study.config, FINETUNE), folds)
    shards = [one.prepared(study.canvas, workers) for one in reversed(study.data.values())]
    if len({one.identity for one in shards}) < len(shards):
        raise InputError("Two of --finetune, --pretrain and --distractors hold the same prints.")
    study.require_same_runs()


def _train(study: Study, stage: Stage) -> None:
    """Trains each unfinished run in turn."""
    runs = study.runs()
    for number, run in enumerate(runs, start=1):
        if hosts.exchange(run.steps_left)[0]:
            _log.info("Run %d of %d: %s/%s", number, len(runs), run.model, run.folder.name)
            shards, pretrained = study.data[run.stage].shards, study.folder(run.model, PRETRAIN)
            try:
                if run.stage == PRETRAIN:
                    start = study.init_from.get(run.model)
                    train(run.config, shards, run.folder, init_from=start, fold=0, stage=stage)
                else:
                    data = Mixture([Dataset(shards)])
                    tune(run.config, data, run.folder, pretrained, run.fold, stage)
            except Diverged as error:
                raise InputError(
                    f"The loss of {run.folder} is no longer finite. Delete {run.folder.parent}, "
                    f"and give a lower --config.own.{run.model}.learning_rate"
                ) from error
            hosts.on_writer(stop_if_due)
