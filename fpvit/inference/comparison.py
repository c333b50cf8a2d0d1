"""Image files to scores and decisions."""

import functools
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from fpvit.canvas.arrays import parts_of
from fpvit.canvas.sources import Tally, find_sources, process, usable_canvas
from fpvit.errors import InputError
from fpvit.evaluation.score_files import write_scores
from fpvit.evaluation.systems import rate_key
from fpvit.inference.embedding import encode_sources, warn_of_other_minutiae
from fpvit.inference.scoring import Matrix, encode, require_few_enough, scoring_mode, with_failures
from fpvit.models.bundle import Model, load_model
from fpvit.storage import StrPath, local_path

USUAL_FAR = 0.001
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    scores: Matrix  # Symmetric; minus infinity for a print that failed.
    names: list[str]
    failed: dict[str, str]  # Name -> reason.

    def save(self, path: StrPath) -> None:
        """Writes probe,gallery,score, with each unordered pair once."""
        write_scores(local_path(path), self.names, self.scores)


@dataclass(frozen=True)
class Comparison:
    """All but the score are None for a model that has no thresholds."""

    score: float
    threshold: float | None
    match: bool | None
    far: float | None


def score(
    paths: StrPath | Iterable[StrPath],
    model: StrPath | None = None,
    *,
    rerank: bool = False,
    minutiae_only: bool = False,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
    workers: int | None = None,
) -> Scores:
    """Scores every pair of these images and folders of images."""
    mode = scoring_mode(rerank, minutiae_only)
    sources = find_sources(paths, ppi, minutiae, minutiae_format)
    if len(sources) < 2:
        raise InputError(f"A score takes two prints, and {sources[0].path} is the only one given.")
    require_few_enough(len(sources))
    encoded, failed = encode_sources(load_model(model), sources, mode, workers)
    names = [source.name for source in sources]
    return Scores(with_failures(encoded.scores(), names, failed), names, failed)


def compare(
    first: StrPath,
    second: StrPath,
    model: StrPath | None = None,
    *,
    rerank: bool = False,
    minutiae_only: bool = False,
    far: float | None = None,
    ppi: float | None = None,
    minutiae: StrPath | None = None,
    minutiae_format: str | None = None,
) -> Comparison:
    """Decides whether two images show one finger, at a false-accept rate of 0.001 unless given."""
    mode, loaded = scoring_mode(rerank, minutiae_only), load_model(model)
    threshold = _threshold(loaded, mode, far)
    tally, canvases = Tally(), []
    files: dict[str, Path] = {}
    for path in map(local_path, (first, second)):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give two images, or use 'fpvit score'.")
        (source,) = find_sources(path, ppi, minutiae, minutiae_format)
        if source.minutiae_path and not files.setdefault(source.minutiae_path, path).samefile(path):
            raise InputError(
                f"Both images would get the minutiae in {source.minutiae_path}. Give them "
                "different names, or use 'fpvit score' on a folder that holds both."
            )
        outcome = process(functools.partial(usable_canvas, settings=loaded.canvas), source)
        if outcome.product is None:
            raise InputError(f"{path}: {outcome.failure}")
        tally.add(replace(outcome, name=str(path)))
        canvases.append(parts_of(outcome.product))
    tally.report()
    warn_of_other_minutiae(loaded, [source.minutiae_from], mode)
    set_on = loaded.calibration.source.get("minutiae_from")
    if set_on and source.minutiae_from not in set_on:
        _log.warning("The threshold was set on other minutiae (%s) than these.", ", ".join(set_on))
    value = float(encode(loaded, canvases, 2, mode).scores()[0, 1])
    if threshold is None:
        return Comparison(value, None, None, None)
    return Comparison(value, threshold, value >= threshold, far or USUAL_FAR)


def _threshold(model: Model, mode: str, far: float | None) -> float | None:
    if far is not None and not 0 < far < 1:
        raise InputError(f"--far is a fraction, such as 0.001 for 0.1%, and cannot be {far:g}.")
    known = model.calibration.thresholds.get(mode, {})
    if (key := rate_key(far or USUAL_FAR)) in known:
        return known[key]
    problem = (
        f"The model has no threshold for a false-accept rate of {key}"
        f"{', only for ' * bool(known)}{', '.join(known)}. 'fpvit calibrate' sets thresholds on "
        "labelled prints, down to one over the number of their impostor pairs."
    )
    if far is not None:
        raise InputError(problem)
    _log.warning("%s", problem)
    return None
