"""Chooses the threshold of a search. Every enrolled print is one more chance of a false match."""

import logging
import math
from dataclasses import dataclass

from fpvit.errors import InputError
from fpvit.inference.thresholds import USUAL_FAR
from fpvit.models.calibration import Calibration

USUAL_FPIR = 0.01
_HIGHEST_FPIR = 0.1
_REMEDY = "Set lower rates with 'fpvit calibrate' and give that --model, or give --threshold."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """A rule is the threshold of a search, or None if no decision can be given."""

    threshold: float | None
    fpir: float | None  # This is the estimated share of strangers who would match somebody.


def check_request(fpir: float | None, threshold: float | None) -> None:
    """Refuses an `fpir` or a `threshold` that is out of range, or both at once."""
    if fpir is not None and threshold is not None:
        raise InputError("Choose --fpir or --threshold, not both.")
    if fpir is not None and not 0 < fpir < 1:
        raise InputError(f"--fpir is a fraction, such as 0.01 for 1%, and cannot be {fpir:g}.")
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold must be a number, not {threshold}.")


def choose_rule(calibration: Calibration, scoring: str, prints: int, fpir: float | None) -> Rule:
    """Chooses the loosest stored threshold that keeps to `fpir` on so many prints.

    The comparisons are taken to be independent. If the user asked for no `fpir`, the threshold is
    no looser than that of `compare`. If none keeps to the usual rate then, the strictest is chosen,
    unless a tenth of all strangers would pass even that one.
    """
    stored = {float(far): value for far, value in calibration.thresholds.get(scoring, {}).items()}
    rules = {far: Rule(stored[far], _fpir(far, prints)) for far in sorted(stored, reverse=True)}
    for far, rule in rules.items():
        if _fpir(far, prints) <= (fpir or USUAL_FPIR) * (1 + 1e-9) and (fpir or far <= USUAL_FAR):
            return rule
    problem, usable = "The model has no thresholds.", Rule(None, None)
    if rules:
        far = min(rules)
        problem = (
            f"At the model's strictest threshold (FAR {100 * far:g}%), about "
            f"{_fpir(far, prints):.1%} of strangers would match one of these {prints:,} prints."
        )
        usable = rules[far] if _fpir(far, prints) < _HIGHEST_FPIR else usable
    if fpir is not None:
        raise InputError(f"{problem} {_REMEDY}")
    undecided = " So no decision is given." * (usable.threshold is None)
    _log.warning("%s%s %s", problem, undecided, _REMEDY)
    return usable


def _fpir(far: float, prints: int) -> float:
    """Returns the chance of at least one false match in `prints` independent comparisons."""
    return -math.expm1(prints * math.log1p(-far))
