"""Finds the threshold that decides whether two prints match."""

import logging
from collections.abc import Iterable

from fpvit.errors import InputError
from fpvit.evaluation.systems import rate_key
from fpvit.models.calibration import Calibration

USUAL_FAR = 0.001
_log = logging.getLogger(__name__)


def threshold_at(calibration: Calibration, scoring: str, far: float | None) -> float | None:
    """Returns the stored threshold for a false-accept rate, or for the usual one with None.

    A missing threshold is an error if the user asked for its rate. Otherwise it gives a warning,
    and the result is None.
    """
    if far is not None and not 0 < far < 1:
        raise InputError(f"--far is a fraction, such as 0.001 for 0.1%, and cannot be {far:g}.")
    known = calibration.thresholds.get(scoring, {})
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


def warn_of_other_threshold(calibration: Calibration, origins: Iterable[str]) -> None:
    """Warns if the thresholds were set with another minutiae extractor than these prints had."""
    set_on = calibration.source.get("minutiae_from")
    if set_on and not set(origins) <= set(set_on):
        _log.warning("The threshold was set on other minutiae (%s) than these.", ", ".join(set_on))
