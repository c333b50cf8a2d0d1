"""Makes a decision allow for the evidence that a pair of prints holds.

A model's thresholds are set on whole prints that show one finger at the right scale. Other pairs
keep the stated rate in three ways. Small prints must score higher. A match must stand without any
minutiae that may be the trace of another finger, and without a cosine that the minutiae do not bear
out. A pair whose scales differ is scored again at one scale, against a higher threshold.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fpvit.inference.scoring import local_scores, match, reranked
from fpvit.inference.template import NO_MODEL, Template
from fpvit.inference.template_set import stacked
from fpvit.matching.local_inputs import LocalFeatures
from fpvit.matching.other_scales import likely_stretches, period_gap, shrunk
from fpvit.matching.sufficiency import Extent, extent_of
from fpvit.minutiae.points import FAINT, ON_TRACE
from fpvit.models.calibration import EMBEDDING, MINUTIAE, RERANK, WITH_LOCAL_MATCHER, Calibration
from fpvit.models.identity import ModelIdentity

# The constants were chosen on parts of MINEX prints. tests/benchmarks/evidence.py checks them.
_AMPLE = 1.5  # A print of this sufficiency needs no allowance.
_USUAL_STRAIGHTNESS, _RISE_WITH_STRAIGHTNESS = 0.3, 0.33
# Minutiae alone say less, so their threshold rises with any fall in the area that they cover.
_BARE_AREAS_PX, _BARE_RISE = (40_000, 80_000), 0.19
_MOST_FAINT = 0.2  # With a larger share of faint minutiae, the embedding may be the trace's.
_RISE_FOR_OTHER_SCALE = 1.15  # This makes up for trying several scales.
RESCALED = 3  # So many of the best pairs are tried at other scales, if none matches as it is.
_log = logging.getLogger(__name__)


class Weighed(NamedTuple):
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
    def credit(self) -> float:
        """The score that would say as much about two whole prints."""
        return self.trusted / self.allowance

    def threshold(self, usual: float) -> float:
        """Returns the threshold of this pair, which its score reaches only if it is a match."""
        raised = usual * self.allowance
        is_undone = self.trusted < raised <= self.score
        return raised + self.score - self.trusted if is_undone else raised


class Pair:
    """A pair of templates, with the way in which they are scored.

    With `NO_MODEL`, only their minutiae are used. A bare embedding shows no evidence, and is taken
    for a whole print.
    """

    def __init__(
        self,
        probe: Template,
        reference: Template,
        model: ModelIdentity,
        scoring: str,
        calibration: Calibration,
    ) -> None:
        self.prints = probe, reference
        self._model, self._scoring, self._calibration = model, scoring, calibration
        self._features = self._local(self.prints) if probe.local and reference.local else None

    def weighed(self, score: float, loosest: float) -> Weighed:
        """Weighs the pair's score. One under the `loosest` threshold is not looked into."""
        if self._features is None:
            has_trace = any(_is_on_trace(one) for one in self.prints if one.local)
            return Weighed(score, min(score, 0) if has_trace else score)
        extent = extent_of(self._features.arrays, self._features.scale)
        allowance, is_local = self._allowance(extent), self._scoring in WITH_LOCAL_MATCHER
        plain = Weighed(score, score, allowance if is_local else 1.0)
        faint = [_is_faint(one) for one in self.prints]
        # Re-ranking leaves the cosine a small part, so it is in doubt only for the smallest prints.
        doubts_cosine = self._scoring != MINUTIAE and (
            extent.sufficiency.max() < (1 if is_local else _AMPLE)
            or any(marks.mean() >= _MOST_FAINT for marks in faint)
        )
        if score < loosest or not (doubts_cosine or (is_local and any(map(np.any, faint)))):
            return plain
        strong = self._without_faint()
        local = float(local_scores(strong[:1], strong[1:])[0, 0]) if strong else 0.0
        if is_local:
            trusted = self._with_cosine(local, doubts_cosine)
        else:
            trusted = self._worth(local / allowance, self._scoring)
        return plain._replace(trusted=min(score, trusted))

    def at_one_scale(self, loosest: float) -> tuple[Weighed, str] | None:
        """Scores the pair with the coarser print shrunk, if that makes it reach a threshold.

        The text says how the scales differ.
        """
        features, front_end = self._features, self._model.canvas.front_end
        if features is None or self._model == NO_MODEL or self._scoring not in WITH_LOCAL_MATCHER:
            return None
        gap = period_gap(features[:1], features[1:], front_end)
        coarse, fine = (0, 1) if gap > 0 else (1, 0)
        stretches = likely_stretches(features[coarse : coarse + 1], abs(gap))
        if not stretches or not (strong := self._without_faint()):
            return None
        copies = shrunk(strong[coarse : coarse + 1], stretches, front_end)
        scores = local_scores(strong[fine : fine + 1], copies)[0]
        score = self._with_cosine(float(scores.max()), is_doubted=True)
        allowance = self._allowance(extent_of(features.arrays, features.scale))
        weighed = Weighed(score, score, allowance * _RISE_FOR_OTHER_SCALE)
        if weighed.credit < loosest:
            return None
        x, y = stretches[scores.argmax()]
        how = "large" if x == y else "wide" if x > y else "long"
        larger, other = (self.prints[n].name or ("first", "second")[n] for n in (coarse, fine))
        return weighed, (
            f"The scales of the two prints differ: {larger} is about {max(x, y):.1f} times as "
            f"{how} as {other}, and was shrunk to match. If a resolution is wrong, give the true "
            "--ppi."
        )

    def _local(self, prints: Sequence[Template]) -> LocalFeatures:
        features = stacked(prints, self._model, MINUTIAE).local
        assert features is not None
        return features

    def _without_faint(self) -> LocalFeatures | None:
        """Returns the features of both prints without their faint minutiae, if others remain."""
        strong = []
        for one in self.prints:
            if (faint := _is_faint(one)).all():
                return None
            strong.append(
                replace(one, local={**one.local, "minutiae": one.local["minutiae"][~faint]})
            )
        return self._local(strong)

    def _allowance(self, extent: Extent) -> float:
        """Returns the factor by which the local matcher's impostors score higher on such prints."""
        if self._model == NO_MODEL:
            return 1 + float(np.interp(extent.area_px, _BARE_AREAS_PX, (_BARE_RISE, 0)).sum())
        smallness = np.interp(extent.sufficiency, (1, _AMPLE), (1, 0))
        straighter = np.maximum(extent.straightness - _USUAL_STRAIGHTNESS, 0)
        # A small print is much less like the whole of another finger than like a similar part.
        share = (1 + 2 * smallness.min()) / 3
        return 1 + _RISE_WITH_STRAIGHTNESS * float(share * smallness @ straighter)

    def _with_cosine(self, local: float, is_doubted: bool) -> float:
        """Returns the score of the pair, given another score of the local matcher."""
        if self._scoring != RERANK:
            return local
        sets = (stacked([one], self._model, EMBEDDING) for one in self.prints)
        cosine = match(*sets, scoring=EMBEDDING, calibration=self._calibration)
        if is_doubted:
            cosine = np.minimum(cosine, self._worth(local, EMBEDDING))
        return reranked(cosine, np.array(local), self._calibration.cosine_share).item()

    def _worth(self, local: float, scoring: str) -> float:
        """Returns the score of another kind that impostors reach as seldom as a local score."""
        ours, theirs = (self._calibration.thresholds.get(one, {}) for one in (MINUTIAE, scoring))
        points = sorted((ours[rate], theirs[rate]) for rate in ours.keys() & theirs.keys())
        if len(points) < 2 or points[0][0] == points[-1][0]:
            return np.inf
        (low, at_low), (high, at_high) = points[0], points[-1]
        beyond = (local - np.clip(local, low, high)) * (at_high - at_low) / (high - low)
        return float(np.interp(local, [x for x, _ in points], [y for _, y in points]) + beyond)


def best_at_one_scale(pairs: list[Pair], threshold: float) -> tuple[int, Weighed] | None:
    """Returns the first pair that matches once its scales agree, and warns that they differ."""
    for index, pair in enumerate(pairs[:RESCALED]):
        if found := pair.at_one_scale(threshold):
            _log.warning("%s", found[1])
            return index, found[0]
    return None


def flaw_of_vector(template: Template) -> str | None:
    """Says why a print's embedding cannot be trusted without the rest of its template, if so."""
    remedy = "Store a template in place of the vector, or scan the finger again"
    if _is_on_trace(template):
        return f"two fingers in one vector: the trace of another lies beside this one. {remedy}"
    features = LocalFeatures.of([template.local], template.model.canvas)
    if extent_of(features.arrays, features.scale).sufficiency[0] < 1:
        return f"too small for a bare vector, which would match other fingers. {remedy}"
    return None


def _is_faint(template: Template) -> np.ndarray:
    return template.local["minutiae"][:, 3] >= FAINT


def _is_on_trace(template: Template) -> bool:
    return bool((template.local["minutiae"][:, 3] == ON_TRACE).any())
