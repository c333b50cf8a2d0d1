"""Evaluates models and other matchers' scores, and writes metrics.json and report.html."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fpvit import __version__
from fpvit.data_prep.layouts import ListingOptions
from fpvit.errors import InputError
from fpvit.evaluation.score_files import finger_of, read_scores
from fpvit.evaluation.systems import Result, evaluate_embeddings, evaluate_matrix, evaluate_pairs
from fpvit.evaluation.verification import pair_counts, require_both_kinds
from fpvit.experiments.labelled import LabelledPrints
from fpvit.inference.scoring import (
    require_few_enough,
    scoring_mode,
    with_failed_rows,
    with_failures,
)
from fpvit.matching.scores import ScoreMatrix
from fpvit.models.bundle import DEFAULT, IN_WORKDIR, Model, load_model, model_paths
from fpvit.models.calibration import EMBEDDING, RERANK
from fpvit.parallel.mesh import make_mesh
from fpvit.reports.page import write_report
from fpvit.reports.summary import note_lines
from fpvit.storage import StrPath, as_paths, atomic, local_path, remove_unfinished, write_document

_log = logging.getLogger(__name__)


def evaluate(
    data: StrPath | None = None,
    *,
    out: StrPath,
    models: StrPath | Iterable[StrPath] = (),
    scores: StrPath | Iterable[StrPath] = (),
    rerank: bool = False,
    minutiae_only: bool = False,
    options: ListingOptions | None = None,
    save_matrix: bool = False,
    seed: int = 0,
    workers: int | None = None,
) -> dict[str, Any]:
    """Returns the content of metrics.json.

    `data` is prepared shards, a labelled folder or a manifest. Score files can do without it.
    The default model is used when nothing else is given, or `rerank` or `minutiae_only` needs one.
    """
    out, bundles, score_paths = local_path(out), model_paths(models), as_paths(scores)
    mode = scoring_mode(rerank, minutiae_only)
    if not bundles and (mode != EMBEDDING or not score_paths):
        bundles = model_paths(DEFAULT)
    if data is None and bundles:
        raise InputError("Give DATA, the labelled prints; only --scores can do without them.")
    if minutiae_only and len(bundles) > 1:
        raise InputError("--minutiae-only uses no network, so give one --model at most.")
    if save_matrix and not bundles:
        raise InputError("--save-matrix saves the scores of a --model, and none is given.")
    if seed < 0:
        raise InputError("The seed must be at least 0.")
    names = _system_names(bundles, score_paths)
    loaded = {path: load_model(path) for path in bundles}
    if minutiae_only:
        names[bundles[0]] = "local matcher"
    prints, about = None, None
    if data is not None:
        prints = LabelledPrints(local_path(data), options or ListingOptions())
        require_both_kinds(*pair_counts(np.array(prints.fingers)))
        counts = {"prints": len(prints.names), "fingers": len(set(prints.fingers))}
        about = {"name": local_path(data).resolve().name, **counts}
        if mode != EMBEDDING:
            require_few_enough(len(prints.names))
        for path, model in loaded.items():
            loaded[path] = prints.fitted(model, names[path], mode)
    out.mkdir(parents=True, exist_ok=True)
    if prints and save_matrix:
        remove_unfinished(out / "matrices")
        _require_space(out, 4 * len(prints.names) ** 2 * len(loaded))

    # Score files go first: a mistake in one should not wait for the models.
    results = {names[path]: _evaluate_file(path, prints, seed) for path in score_paths}
    for path, model in loaded.items():
        assert prints
        matrix_file = out / "matrices" / f"{names[path].lstrip('/')}.npy" if save_matrix else None
        results[names[path]] = _evaluate_model(model, prints, mode, matrix_file, seed, workers)
    if prints and save_matrix:
        rows = {"names": prints.names, "fingers": prints.fingers}
        write_document(out / "matrices/prints.json", "fpvit matrix rows", 1, rows)
    results = {name: results[name] for name in names.values()}

    systems = {name: result.metrics() for name, result in results.items()}
    metrics = {"fpvit": __version__, "data": about, "seed": seed, "systems": systems}
    metrics = write_document(out / "metrics.json", "fpvit metrics", 1, metrics)
    for note in note_lines(metrics):
        _log.info("%s", note)
    write_report(out / "report.html", results, metrics)
    return metrics


def _evaluate_model(
    model: Model,
    prints: LabelledPrints,
    mode: str,
    matrix_file: Path | None,
    seed: int,
    workers: int | None,
) -> Result:
    encoded, failed = prints.encode(model, mode, workers)
    if mode == EMBEDDING:
        assert encoded.embeddings is not None
        rows, usable = with_failed_rows(encoded.embeddings, prints.names, failed)
        result = evaluate_embeddings(rows, prints.fingers, seed=seed)
        if matrix_file:
            ScoreMatrix(encoded.embeddings, make_mesh()).save(
                matrix_file, np.array(usable), len(rows)
            )
    else:
        matrix = with_failures(encoded.scores(), prints.names, failed)
        result = evaluate_matrix(matrix, prints.fingers, seed=seed)
        if matrix_file:
            with atomic(matrix_file) as scratch, scratch.open("wb") as file:
                np.save(file, matrix)
    notes = ("Every pair is re-scored with the local matcher.",) * (mode == RERANK)
    return dataclasses.replace(result, failed=failed, notes=notes, scoring=mode)


def _evaluate_file(path: Path, prints: LabelledPrints | None, seed: int) -> Result:
    pairs = read_scores(path, prints.names if prints else None)
    fingers = prints.fingers if prints else [finger_of(name) for name in pairs.names]
    return evaluate_pairs(pairs, fingers, seed=seed)


def _system_names(models: list[Path], scores: list[Path]) -> dict[Path, str]:
    """The last part of each path, with as many of its folders as it takes to tell them apart."""
    parts = {path: Path(os.path.abspath(path)).parts for path in models}
    parts = {path: p[:-1] if p[-1] == IN_WORKDIR else p for path, p in parts.items()}
    parts |= {path: (*Path(os.path.abspath(path)).parts[:-1], path.stem) for path in scores}
    if len(set(parts.values())) < len(models) + len(scores):
        raise InputError("Two of the models and score files are the same, or have the same name.")

    def shortest(own: tuple[str, ...]) -> str:
        others = [other for other in parts.values() if other != own]
        depth = 1
        while any(other[-depth:] == own[-depth:] for other in others):
            depth += 1
        return "/".join(own[-depth:])

    return {path: shortest(own) for path, own in parts.items()}


def _require_space(out: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(out).free):
        raise InputError(
            f"--save-matrix needs {size / 1e9:,.1f} GB in {out}; {free / 1e9:,.1f} GB is free."
        )
