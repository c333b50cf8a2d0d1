"""Finds the threshold that decides whether prints match. This module needs no JAX."""

import logging
from collections.abc import Iterable, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fpvit.base.errors import InputError
from fpvit.inference.model_files import Calibration
from fpvit.inference.template import NO_MODEL, Template

# Finds the threshold that decides whether prints match. This module needs no JAX.

USUAL_FAR = 0.001
_ROUNDING = 1e-9
_REMEDY = "'fpvit calibrate' sets thresholds on labelled prints."
_log = logging.getLogger(__name__)

Thresholds = Mapping[str, float]  # These are the lowest scores of a match, by false-accept rate.


class Ladder(NamedTuple):
    """A ladder holds the thresholds for the best of some scores, the second best, and so on."""

    thresholds: np.ndarray
    far: float  # This is the share of impostors who reach any of them.


def check_far(far: float | None) -> None:
    """Refuses a false-accept rate that is no fraction."""
    if far is not None and not 0 < far < 1:
        raise InputError(f"--far is a fraction, such as 0.001 for 0.1%, and cannot be {far:g}.")


def strictest_rate(known: Thresholds) -> float:
    """Returns the lowest false-accept rate that has a threshold."""
    return min(map(float, known))


def threshold_at(known: Thresholds, far: float | None) -> float | None:
    """Returns the threshold for a false-accept rate, or for the usual one with None.

    A rate outside the range of the stored ones is an error if the user asked for it. Otherwise it
    gives a warning, and the result is None.
    """
    check_far(far)
    rate, rates = far or USUAL_FAR, sorted(map(float, known))
    if rates and rates[0] * (1 - _ROUNDING) <= rate <= rates[-1]:
        return float(_interpolated(known, [rate])[0])
    problem = f"The model has no threshold for a false-accept rate of {_plain(rate)}"
    if rates:
        problem += f", only for rates from {_plain(rates[0])} to {_plain(rates[-1])}"
    if far is not None:
        raise InputError(f"{problem}. {_REMEDY}")
    _log.warning("%s. %s", problem, _REMEDY)
    return None


def ladder_for(known: Thresholds, far: float | None, pairs: int) -> Ladder | None:
    """Returns the thresholds with which several scores count together, or None if there are none.

    The best of N scores must reach the threshold for `far` / N, or the best two that for twice this
    rate, and so on. This is Simes's rule. It keeps `far` for scores that are independent or that
    rise and fall together, so an impostor gains nothing by giving one print twice.
    """
    if threshold_at(known, far) is None:
        return None
    rate = far or USUAL_FAR
    rates = rate * np.arange(1, pairs + 1) / pairs
    return Ladder(_interpolated(known, rates) + _beyond_strictest(known, rates), rate)


def warn_of_other_threshold(calibration: Calibration, origins: Iterable[str]) -> None:
    """Warns if the thresholds were set with another minutiae extractor than these prints had."""
    set_on = calibration.source.get("minutiae_from")
    if set_on and not set(filter(None, origins)) <= set(set_on):
        _log.warning("The threshold was set on other minutiae (%s) than these.", ", ".join(set_on))


def _interpolated(known: Thresholds, rates: Iterable[float]) -> np.ndarray:
    """Interpolates on the scale on which normally distributed scores would give a straight line."""
    stored, values = zip(*sorted((float(far), value) for far, value in known.items()), strict=True)
    wanted = (float(f"{rate:.12g}") for rate in rates)  # A stored rate gets exactly its threshold.
    deviate = NormalDist().inv_cdf
    return np.interp(list(map(deviate, wanted)), list(map(deviate, stored)), values)


def _beyond_strictest(known: Thresholds, rates: np.ndarray) -> np.ndarray:
    """Returns how much each rate needs above the strictest stored threshold, which is mostly 0.

    The steepest rise between two stored rates is continued, so that an error is on the safe side.
    """
    deviate = NormalDist().inv_cdf
    stored, values = zip(*sorted((float(far), value) for far, value in known.items()), strict=True)
    slopes = -np.diff(values) / np.diff(list(map(deviate, stored)))
    extra = np.zeros(len(rates))
    for index in np.flatnonzero(rates < stored[0] * (1 - _ROUNDING)):
        gap = deviate(stored[0]) - deviate(rates[index])
        extra[index] = gap * slopes.max() if len(slopes) else np.inf
    return extra


def _plain(rate: float) -> str:
    return np.format_float_positional(rate)


# Holds the thresholds for minutiae files that come with no image. No model has a part in them.
#
# `python -m tests.benchmarks.minutiae_alone` measures them, on the minutiae that NBIS finds in
# MINEX III prints.

TWO_FILES: Thresholds = {
    "0.1": 0.2859,
    "0.01": 0.3709,
    "0.001": 0.4578,
    "0.0001": 0.5554,
    "0.00001": 0.6369,
    "0.000001": 0.7271,
}
# These are for a file against an image, by the version of the front end that read the image.
FILE_AND_IMAGE: dict[int, Thresholds] = {
    1: {
        "0.1": 0.2979,
        "0.01": 0.3856,
        "0.001": 0.4662,
        "0.0001": 0.5455,
        "0.00001": 0.6272,
        "0.000001": 0.7041,
    },
    2: {
        "0.1": 0.2992,
        "0.01": 0.3885,
        "0.001": 0.4686,
        "0.0001": 0.5474,
        "0.00001": 0.6174,
        "0.000001": 0.6919,
    },
}


def thresholds_for(templates: Iterable[Template]) -> Thresholds:
    """Returns the thresholds for prints of which some are minutiae files."""
    for template in templates:
        if template.model != NO_MODEL and template.minutiae_from == "builtin":
            return FILE_AND_IMAGE.get(template.model.canvas.front_end, {})
    return TWO_FILES
