"""Measures the trained runs of a reproduction, and writes its results."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fpvit import __version__
from fpvit.canvas.arrays import Parts
from fpvit.data.folds import Fold
from fpvit.data.schema import Label
from fpvit.data.shards import Shards
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.spread import over_folds
from fpvit.evaluation.systems import evaluate_embeddings, rate_key
from fpvit.files.storage import write_document
from fpvit.inputs.sources import Source, canvas_of
from fpvit.reproduction import entries
from fpvit.reproduction.fold_scores import SCORED_PARTS, VITS, TestedFold, evaluate_fold
from fpvit.reproduction.measures import Measures
from fpvit.reproduction.report.assemble import Pictures, write_results
from fpvit.reproduction.report.paper_figures import PUBLISHED
from fpvit.reproduction.run_configs import FINETUNE, PRETRAIN, fars_of
from fpvit.reproduction.study import DISTRACTORS, Study
from fpvit.synthesis.generator import Generator
from fpvit.workflows import provenance
from fpvit.workflows.resumable_stages import read_training

RESULTS = "results"
_SHOWN = 4  # The saliency figure shows this many prints, and the figure of misses this many pairs.
_SHOWN_SEED = 77

_log = logging.getLogger(__name__)


def make_results(
    study: Study,
    files: Mapping[str, PairScores],
    show_prints: bool,
    command: str,
    score_paths: Sequence[Path],
) -> dict[str, Any]:
    """Tests every system on every fold, and writes results.json, the tables and the report.

    Returns the content of results.json.
    """
    shards = {name: Shards(data.shards) for name, data in study.data.items()}
    fars, (labels, every_fold) = fars_of(study.config), study.split(FINETUNE)
    folds = {number: every_fold[number] for number in study.folds}
    tested = []
    for number, fold in folds.items():
        _log.info("Testing fold %d", number)
        networks = {m: _vectors(study, m, number, fold, labels, shards) for m in study.models}
        tested.append(evaluate_fold(number, fold, labels, networks, files, study.config.seed))

    pretraining_labels, (pretraining,) = study.split(PRETRAIN)
    data = {
        PRETRAIN: entries.data_entry(shards[PRETRAIN], pretraining_labels, {0: pretraining}),
        FINETUNE: entries.data_entry(shards[FINETUNE], labels, folds),
        DISTRACTORS: len(shards[DISTRACTORS]) if DISTRACTORS in shards else 0,
    }
    first = folds[study.folds[0]]
    sample = _sample(study, shards[FINETUNE], first)
    models, maps = {}, {}
    for model in study.models:
        measures = Measures(study.folder(model, FINETUNE, study.folds[0]))
        saliency = measures.saliency("saliency", [str(one["name"]) for one in sample], sample)
        shares = over_folds(saliency["shares"].tolist())
        shares["prints"] = shares.pop("folds")
        models[model] = measures.speed(sample[0]) | {
            "share_of_print": shares,
            **_origin(study, model),
            PRETRAIN: _pretrained(study, model, pretraining.prints("test", pretraining_labels)),
        }
        maps[model] = saliency["maps"]

    systems = {name: entries.system_entry(name, tested, fars) for name in tested[0].systems}
    far = _measurable(tested, fars)
    has_both = far is not None and set(VITS) <= set(study.models)
    results = {
        "fpvit": __version__,
        "config": study.config.to_dict() | {"canvas": dataclasses.asdict(study.canvas)},
        "folds": study.folds,
        "data": data,
        "models": models,
        "systems": systems,
        "differences": entries.difference_entries(systems, len(first.test) / len(first.train)),
        "analysed_far": far and rate_key(far),
        "sensors": entries.sensor_entries(tested, far) if far else None,
        "vit_misses": entries.rescued_entry(tested, far) if far and has_both else None,
        "published": PUBLISHED,
        "provenance": {
            "command": command,
            "versions": provenance.versions(),
            "data": {name: one.identity for name, one in shards.items()},
            "systems": _hashes(study, score_paths),
        },
    }
    pictures = (
        _real_pictures(shards[FINETUNE], sample, maps, results["vit_misses"])
        if show_prints
        else _synthetic_pictures(study)
    )
    out = study.workdir / RESULTS
    results = write_document(out / "results.json", "fpvit results", 1, results)
    write_results(out, results, pictures)
    return results


def _vectors(
    study: Study,
    model: str,
    number: int,
    fold: Fold,
    labels: Sequence[Label],
    shards: Mapping[str, Shards],
) -> dict[str, np.ndarray]:
    """Embeds the validation and test prints of a fold, and any distractors, with its network."""
    measures = Measures(study.folder(model, FINETUNE, number))
    wanted = {part: (shards[FINETUNE], fold.prints(part, labels)) for part in SCORED_PARTS}
    if DISTRACTORS in shards:
        wanted[DISTRACTORS] = shards[DISTRACTORS], shards[DISTRACTORS].labels
    return {part: measures.embeddings(part, *prints) for part, prints in wanted.items()}


def _hashes(study: Study, score_paths: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """Returns the hash of each tested network and score file."""
    runs = (study.folder(model, FINETUNE, k) for model in study.models for k in study.folds)
    found = {f"{run.parent.name}/{run.name}": {"sha256": Measures(run).digest()} for run in runs}
    return found | {path.stem: provenance.of_score_file(path) for path in score_paths}


def _origin(study: Study, model: str) -> dict[str, Any]:
    """Reports which weights a network started from, and which checkpoint each run kept."""
    runs = [study.folder(model, PRETRAIN), *(study.folder(model, FINETUNE, k) for k in study.folds)]
    chosen = {run.name: read_training(run) for run in runs}
    keys = ("step", "total_steps", "validation_eer")
    return {
        "started_from": chosen[PRETRAIN]["before"],
        "checkpoints": {name: {key: run[key] for key in keys} for name, run in chosen.items()},
    }


def _pretrained(study: Study, model: str, tested: Sequence[Label]) -> dict[str, Any]:
    """Measures a network after pretraining, on the test fingers of the pretraining data."""
    shards = Shards(study.data[PRETRAIN].shards)
    rows = Measures(study.folder(model, PRETRAIN)).embeddings("test", shards, tested)
    roc = evaluate_embeddings(rows, [label.finger for label in tested]).roc
    tars = {rate_key(far): roc.tar_at(far) for far in fars_of(study.config)}
    return {"eer": roc.eer, "tar_at_far": tars}


def _measurable(folds: Sequence[TestedFold], fars: Sequence[float]) -> float | None:
    """Returns the first FAR that every fold has enough impostor pairs to measure, if any."""
    rocs = [system.result.roc for fold in folds for system in fold.systems.values()]
    return next((far for far in fars if all(roc.tar_at(far) is not None for roc in rocs)), None)


def _sample(study: Study, shards: Shards, fold: Fold) -> list[dict[str, Any]]:
    """Reads a random sample of a fold's test prints, for saliency and timing."""
    order = np.random.default_rng(study.config.seed).permutation(
        fold.positions("test", shards.labels)
    )
    return shards.read(order[: max(1, study.config.report.saliency_prints)])


def _real_pictures(
    shards: Shards, sample: Sequence[Parts], maps: Mapping[str, np.ndarray], misses: Any
) -> Pictures:
    """Collects the real prints that the report shows when --show-prints is given."""

    def image_of(name: str) -> np.ndarray:
        return shards.read(shards.positions_of({name}))[0]["image"]

    pairs = misses["only_vit_concat"][:_SHOWN] if misses else []
    images = [[image_of(name) for name in pair["prints"]] for pair in pairs]
    return Pictures(sample[:_SHOWN], {m: heat[:_SHOWN] for m, heat in maps.items()}, images, True)


def _synthetic_pictures(study: Study) -> Pictures:
    """Makes synthetic prints and their saliency maps, so that the report shows no real print."""
    canvases = []
    for number in range(_SHOWN):
        (print_,) = Generator(_SHOWN_SEED).prints(number, 1)
        source = Source(str(number), "", 500.0, image=print_.image)
        canvases.append(canvas_of(source, study.canvas))
    runs = {model: study.folder(model, FINETUNE, study.folds[0]) for model in study.models}
    maps = {
        model: Measures(run).saliency("synthetic_saliency", [_SHOWN_SEED, _SHOWN], canvases)["maps"]
        for model, run in runs.items()
    }
    return Pictures(canvases, maps, [], False)
