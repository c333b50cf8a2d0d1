"""Decides whether prints match, at a stated false-accept rate. It needs no JAX.

A model's thresholds are set on whole prints that show one finger at the right scale. Other pairs
keep the stated rate in three ways. Small prints must score higher. A match must stand without any
minutiae that may be the trace of another finger, and without a cosine that the minutiae do not
bear out. A pair whose scales differ is scored again at one scale, against a higher threshold.
`export_matcher.py` takes the same steps in a graph.
"""

import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.terminal import printable
from fpvit.inference.scoring import common_model, local_features, stacked
from fpvit.inference.template import NO_MODEL, Template
from fpvit.matching.features import (
    Extent,
    LocalFeatures,
    extent_of,
    likely_stretches,
    period_gap,
    shrunk,
)
from fpvit.matching.matcher import (
    EMBEDDING,
    MINUTIAE,
    RERANK,
    WITH_LOCAL_MATCHER,
    Calibration,
    Matcher,
    local_scores,
    reranked,
)
from fpvit.prints.minutiae import FAINT, ON_TRACE

Thresholds = Mapping[str, float]  # These are the lowest scores of a match, by false-accept rate.

USUAL_FAR = 0.001
# These thresholds are for minutiae files that come with no image, so no model has a part in them.
# `python -m tests.benchmarks.minutiae_alone` measures them on NBIS's minutiae of MINEX III prints.
_RATES = ("0.1", "0.01", "0.001", "0.0001", "0.00001", "0.000001")
TWO_FILES = dict(zip(_RATES, (0.2859, 0.3709, 0.4578, 0.5554, 0.6369, 0.7271), strict=True))
# These are for a file against an image, by the version of the front end that read the image.
FILE_AND_IMAGE = {
    1: dict(zip(_RATES, (0.2979, 0.3856, 0.4662, 0.5455, 0.6272, 0.7041), strict=True)),
    2: dict(zip(_RATES, (0.2992, 0.3885, 0.4686, 0.5474, 0.6174, 0.6919), strict=True)),
}

# The constants were chosen on parts of MINEX prints. tests/benchmarks/evidence.py checks them.
_AMPLE = 1.5  # A print of this sufficiency needs no allowance.
_USUAL_STRAIGHTNESS, _RISE_WITH_STRAIGHTNESS = 0.3, 0.33
# Minutiae alone say less, so their threshold rises with any fall in the area that they cover.
_BARE_AREAS_PX, _BARE_RISE = (40_000, 80_000), 0.19
MOST_FAINT = 0.2  # With a larger share of faint minutiae, the embedding may be the trace's.
RISE_FOR_OTHER_SCALE = 1.15  # This makes up for trying several scales.
RESCALED = 3  # So many of the best pairs are tried at other scales, if none matches as it is.

_ROUNDING = 1e-9
_REMEDY = "'fpvit calibrate' sets thresholds on labelled prints."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """A comparison is the decision on two prints.

    It is true only for a match, so `if compare(a, b):` is safe.

    If the model has no thresholds, the threshold, the decision and the rate are None.

    Attributes:
        score: How alike the prints are.
        threshold: The lowest score that counts as a match.
        match: Whether the score reaches the threshold.
        far: The false-accept rate that the threshold was set for.
        quality: The quality of each of the two prints from 0 to 100, or None where it is not known.
    """

    score: float
    threshold: float | None
    match: bool | None
    far: float | None
    quality: tuple[float | None, float | None] = (None, None)

    def __bool__(self) -> bool:
        return bool(self.match)


def decide(
    probes: Sequence[Template],
    references: Sequence[Template],
    matcher: Matcher,
    far: float | None,
    others: int = 0,
) -> Comparison:
    """Decides whether some probes and some references have a finger in common.

    `far` also covers so many `others`, which are references that another call decides on.
    """
    everything = [*probes, *references]
    model = common_model(everything, everything[0].model)
    if model == NO_MODEL:
        known = _thresholds_for_files(everything)
    else:
        known = matcher.thresholds
        warn_of_other_threshold(matcher.calibration, [one.minutiae_from for one in everything])
    thresholds = simes_thresholds(known, far, len(probes) * (len(references) + others))
    ours, theirs = (stacked(side, model, matcher.scoring) for side in (probes, references))
    scores = ours.match(matcher, theirs).ravel().tolist()
    pairs = [Pair(*prints, matcher) for prints in itertools.product(probes, references)]
    ranked = sorted(zip(pairs, scores, strict=True), key=lambda one: -one[1])
    if thresholds is None:
        pair, score = ranked[0]
        return Comparison(score, None, None, None, pair.quality)

    def comparison(pair: Pair, adjusted: AdjustedScore, usual: float) -> Comparison:
        score, threshold = adjusted.score, adjusted.threshold(usual)
        return Comparison(score, threshold, score >= threshold, far or USUAL_FAR, pair.quality)

    # A pair under the loosest threshold cannot count, but the best few may be at different scales.
    strictest, loosest = thresholds[0], thresholds[-1]
    ranked = ranked[: max(RESCALED, sum(score >= loosest for score in scores))]
    adjusted = [(pair, pair.adjusted(score, loosest)) for pair, score in ranked]
    adjusted.sort(key=lambda one: -one[1].normalised)
    results = [comparison(*one, usual) for one, usual in zip(adjusted, thresholds, strict=False)]
    if not any(results) and (found := best_at_one_scale([pair for pair, _ in ranked], strictest)):
        return comparison(ranked[found[0]][0], found[1], strictest)
    return next(filter(None, results), results[0])


def check_far(far: float | None) -> None:
    """Refuses a false-accept rate that is no fraction."""
    if far is not None and not 0 < far < 1:
        raise InputError(f"--far is a fraction, such as 0.001 for 0.1%, and cannot be {far:g}.")


def threshold_at(known: Thresholds, far: float | None) -> float | None:
    """Returns the threshold for a false-accept rate, or for the usual one with None.

    A rate outside the range of the stored ones is an error if the user asked for it. Otherwise it
    gives a warning, and the result is None.
    """
    check_far(far)
    rate, rates = far or USUAL_FAR, sorted(map(float, known))
    if rates and rates[0] * (1 - _ROUNDING) <= rate <= rates[-1]:
        return _interpolated(known, [rate])[0]
    plain = np.format_float_positional
    problem = f"The model has no threshold for a false-accept rate of {plain(rate)}"
    if rates:
        problem += f", only for rates from {plain(rates[0])} to {plain(rates[-1])}"
    if far is not None:
        raise InputError(f"{problem}. {_REMEDY}")
    _log.warning("%s. %s", problem, _REMEDY)
    return None


def simes_thresholds(known: Thresholds, far: float | None, pairs: int) -> list[float] | None:
    """Returns the thresholds for the best of several scores, the second best and so on, if any.

    The best of N scores must reach the threshold for `far` / N, or the best two that for twice this
    rate, and so on. This is Simes's rule. It keeps `far` for scores that are independent or that
    rise and fall together, so an impostor gains nothing by giving one print twice.
    """
    if threshold_at(known, far) is None:
        return None
    return _interpolated(known, [(far or USUAL_FAR) * n / pairs for n in range(1, pairs + 1)])


def warn_of_other_threshold(calibration: Calibration, origins: Iterable[str]) -> None:
    """Warns if the thresholds were set with another minutiae extractor than these prints had."""
    set_on = calibration.source.get("minutiae_from")
    if set_on and not set(filter(None, origins)) <= set(set_on):
        _log.warning("The threshold was set on other minutiae (%s) than these.", ", ".join(set_on))


def _interpolated(known: Thresholds, rates: list[float]) -> list[float]:
    """Interpolates on the scale on which normally distributed scores would give a straight line.

    Below the lowest stored rate, the steepest rise goes on, so that an error is on the safe side.
    """
    stored, values = zip(*sorted((float(far), value) for far, value in known.items()), strict=True)
    deviate = NormalDist().inv_cdf
    at = np.array(list(map(deviate, stored)))
    # The rounding gives a stored rate exactly its threshold.
    wanted = np.array([deviate(float(f"{rate:.12g}")) for rate in rates])
    found, is_below = np.interp(wanted, at, values), np.less(rates, stored[0] * (1 - _ROUNDING))
    slope = max(-np.diff(values) / np.diff(at), default=np.inf)
    found[is_below] += slope * (at[0] - wanted[is_below])
    return found.tolist()


def _thresholds_for_files(templates: Iterable[Template]) -> Thresholds:
    """Returns the thresholds for prints of which some are minutiae files."""
    for template in templates:
        if template.model != NO_MODEL and template.minutiae_from == "builtin":
            return FILE_AND_IMAGE.get(template.model.canvas.front_end, {})
    return TWO_FILES


class AdjustedScore(NamedTuple):
    """This tuple holds the score of a pair, and what a decision must make of it.

    Attributes:
        score: The score.
        trusted: The score without the evidence that is in doubt. It is never higher.
        allowance: The factor by which the model's threshold rises for this pair.
    """

    score: float
    trusted: float
    allowance: float = 1.0

    @property
    def normalised(self) -> float:
        """The score that would say as much about two whole prints."""
        return self.trusted / self.allowance

    def threshold(self, usual: float) -> float:
        """Returns the threshold of this pair, which its score reaches only if it is a match."""
        raised = usual * self.allowance
        is_undone = self.trusted < raised <= self.score
        return raised + self.score - self.trusted if is_undone else raised


class Pair:
    """A pair holds two templates, and weighs the evidence that they give to a matcher.

    A bare embedding shows no evidence, and is taken for a whole print.
    """

    def __init__(self, probe: Template, reference: Template, matcher: Matcher) -> None:
        self.prints, self.quality = (probe, reference), (probe.quality, reference.quality)
        self._model, self._matcher = common_model(self.prints, probe.model), matcher
        self._is_bare = not (probe.local and reference.local)
        self._is_local = matcher.scoring in WITH_LOCAL_MATCHER

    def adjusted(self, score: float, loosest: float) -> AdjustedScore:
        """Adjusts the pair's score. One under the `loosest` threshold is not looked into."""
        kinds = [one.local.minutiae[:, 3] for one in self.prints if one.local]
        if self._is_bare:
            has_trace = any(ON_TRACE in own for own in kinds)
            return AdjustedScore(score, min(score, 0) if has_trace else score)
        allowance, scoring = self._allowance(), self._matcher.scoring
        plain = AdjustedScore(score, score, allowance if self._is_local else 1.0)
        faint_share = max((np.mean(own >= FAINT) for own in kinds if len(own)), default=0)
        # Re-ranking leaves the cosine a small part, so it is in doubt only for the smallest prints.
        is_small = self._extent.sufficiency.max() < (1 if self._is_local else _AMPLE)
        doubts_cosine = scoring != MINUTIAE and (is_small or faint_share >= MOST_FAINT)
        doubts_minutiae = self._is_local and faint_share > 0
        if score < loosest or not (doubts_cosine or doubts_minutiae):
            return plain
        strong = self._without_faint()
        local = float(local_scores(strong[:1], strong[1:])[0, 0]) if strong else 0.0
        if self._is_local:
            trusted = self._with_cosine(local, doubts_cosine)
        else:
            trusted = equivalent(local / allowance, self._matcher.calibration, scoring)
        return plain._replace(trusted=min(score, trusted))

    def at_one_scale(self, usual: float) -> AdjustedScore | None:
        """Scores the pair with the coarser print shrunk. It warns if they match, or gives None."""
        if self._is_bare or self._model == NO_MODEL or not self._is_local:
            return None
        features, front_end = self._features, self._model.canvas.front_end
        gap = period_gap(features[:1], features[1:], front_end)
        coarse, fine = (0, 1) if gap > 0 else (1, 0)
        stretches = likely_stretches(features[coarse : coarse + 1], abs(gap))
        if not stretches or not (strong := self._without_faint()):
            return None
        copies = shrunk(strong[coarse : coarse + 1], stretches, front_end)
        scores = local_scores(strong[fine : fine + 1], copies)[0]
        score = self._with_cosine(float(scores.max()), is_doubted=True)
        adjusted = AdjustedScore(score, score, self._allowance() * RISE_FOR_OTHER_SCALE)
        if score < adjusted.threshold(usual):
            return None
        x, y = stretches[scores.argmax()]
        how = "large" if x == y else "wide" if x > y else "long"
        larger, other = (self.prints[n].name or ("first", "second")[n] for n in (coarse, fine))
        _log.warning(
            "The scales of the two prints differ: %s is about %.1f times as %s as %s, and was "
            "shrunk to match. If a resolution is wrong, give the true --ppi.",
            *(printable(larger), max(x, y), how, printable(other)),
        )
        return adjusted

    @functools.cached_property
    def _features(self) -> LocalFeatures:
        return local_features(self.prints, self._model)

    @functools.cached_property
    def _extent(self) -> Extent:
        return extent_of(self._features.canvases, self._features.scale)

    def _without_faint(self) -> LocalFeatures | None:
        """Returns the features of both prints without their faint minutiae, if others remain."""
        strong = []
        for one in self.prints:
            rows = one.local.minutiae[one.local.minutiae[:, 3] < FAINT]
            if not len(rows):
                return None
            strong.append(replace(one, local=replace(one.local, minutiae=rows)))
        return local_features(strong, self._model)

    def _allowance(self) -> float:
        """Returns the factor by which the local matcher's impostors score higher on such prints."""
        if self._model == NO_MODEL:
            return 1 + float(np.interp(self._extent.area_px, _BARE_AREAS_PX, (_BARE_RISE, 0)).sum())
        return float(allowance_of(self._extent))

    def _with_cosine(self, local: float, is_doubted: bool) -> float:
        """Returns the score of the pair, given another score of the local matcher."""
        if self._matcher.scoring != RERANK:
            return local
        ours, theirs = (one.embedding for one in self.prints)
        assert ours is not None and theirs is not None
        cosine = float(ours @ theirs)
        if is_doubted:
            cosine = min(cosine, equivalent(local, self._matcher.calibration, EMBEDDING))
        return reranked(cosine, local, self._matcher.calibration.cosine_share)


def allowance_of(pair: Extent) -> Any:
    """Returns the factor by which the threshold of two images' prints rises, in NumPy or JAX."""
    xp = pair.sufficiency.__array_namespace__()
    smallness = xp.clip((_AMPLE - pair.sufficiency) / (_AMPLE - 1), 0, 1)
    straighter = xp.maximum(pair.straightness - _USUAL_STRAIGHTNESS, 0)
    # A small print is much less like the whole of another finger than like a similar part.
    share = (1 + 2 * smallness.min()) / 3
    return 1 + _RISE_WITH_STRAIGHTNESS * share * (smallness * straighter).sum()


def equivalent(local: float, calibration: Calibration, scoring: str) -> float:
    """Returns the score of another kind that impostors reach as seldom as a local score."""
    ours, theirs = (calibration.thresholds.get(kind, {}) for kind in (MINUTIAE, scoring))
    points = sorted((ours[rate], theirs[rate]) for rate in ours.keys() & theirs.keys())
    if len(points) < 2 or points[0][0] == points[-1][0]:
        return np.inf
    (low, at_low), (high, at_high) = points[0], points[-1]
    beyond = (local - np.clip(local, low, high)) * (at_high - at_low) / (high - low)
    return float(np.interp(local, [x for x, _ in points], [y for _, y in points]) + beyond)


def best_at_one_scale(pairs: list[Pair], usual: float) -> tuple[int, AdjustedScore] | None:
    """Returns the position and score of the first pair that matches once its scales agree."""
    for index, pair in enumerate(pairs[:RESCALED]):
        if adjusted := pair.at_one_scale(usual):
            return index, adjusted
    return None
