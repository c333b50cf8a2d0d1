"""Sources to scores and decisions."""

import logging
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace

from fpvit.canvas.arrays import parts_of
from fpvit.canvas.sources import Source, Tally, canvas_of
from fpvit.errors import InputError
from fpvit.evaluation.score_files import write_scores
from fpvit.evaluation.systems import rate_key
from fpvit.inference.embedding import encode_sources, warn_of_other_minutiae
from fpvit.inference.scoring import Matrix, encode, require_few_enough, with_failures
from fpvit.models.bundle import Model
from fpvit.storage import StrPath, any_path, is_same_file

USUAL_FAR = 0.001
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    scores: Matrix  # Symmetric; minus infinity for a print that failed.
    names: list[str]
    failed: dict[str, str]  # Name -> reason.

    def save(self, path: StrPath) -> None:
        """Writes probe,gallery,score, with each unordered pair once."""
        write_scores(any_path(path), self.names, self.scores)


@dataclass(frozen=True)
class Comparison:
    """All but the score are None for a model that has no thresholds."""

    score: float
    threshold: float | None
    match: bool | None
    far: float | None

    def __bool__(self) -> bool:
        """So that `if compare(a, b):` does not let everybody in."""
        return bool(self.match)


def score_sources(
    model: Model, sources: Iterable[Source], mode: str, workers: int | None
) -> Scores:
    names: list[str] = []

    def counted() -> Iterator[Source]:
        for source in sources:
            names.append(source.name)
            require_few_enough(len(names))
            yield source
        if len(names) == 1:
            raise InputError(f"A score takes two prints, and {source} is the only one given.")

    if isinstance(sources, Sized):
        require_few_enough(len(sources))
    checked = list(counted()) if isinstance(sources, Sized) else counted()
    encoded, failed = encode_sources(model, checked, mode, workers)
    return Scores(with_failures(encoded.scores(), names, failed), names, failed)


def compare_sources(
    model: Model, first: Source, second: Source, mode: str, far: float | None
) -> Comparison:
    threshold = _threshold(model, mode, far)
    shared = first.minutiae_path and first.minutiae_path == second.minutiae_path
    if shared and first.path and second.path and not is_same_file(first.path, second.path):
        raise InputError(
            f"Both images would get the minutiae in {first.minutiae_path}. Give them "
            "different names, or use 'fpvit score' on a folder that holds both."
        )
    tally, canvases = Tally(), []
    for source in (first, second):
        outcome, canvas = canvas_of(source, model.canvas)
        tally.add(replace(outcome, name=str(source)))
        canvases.append(parts_of(canvas))
    tally.report()
    origins = {first.minutiae_from, second.minutiae_from}
    warn_of_other_minutiae(model, origins, mode)
    warn_of_other_threshold(model, origins)
    value = float(encode(model, canvases, mode).scores()[0, 1])
    if threshold is None:
        return Comparison(value, None, None, None)
    return Comparison(value, threshold, value >= threshold, far or USUAL_FAR)


def warn_of_other_threshold(model: Model, origins: Iterable[str]) -> None:
    set_on = model.calibration.source.get("minutiae_from")
    if set_on and not set(origins) <= set(set_on):
        _log.warning("The threshold was set on other minutiae (%s) than these.", ", ".join(set_on))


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
