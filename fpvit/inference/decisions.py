"""Decides whether prints match, and allows for the evidence that each pair holds."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fpvit.base.errors import InputError
from fpvit.front_ends.resolver import (
    PrintOptions,
    Prints,
    distinct,
    each_source,
    listed_if_held,
    with_preview,
)
from fpvit.front_ends.sources import MINUTIAE_FILE, Outcome, Source
from fpvit.inference.model_files import (
    EMBEDDING,
    MINUTIAE,
    RERANK,
    WITH_LOCAL_MATCHER,
    Calibration,
    ModelIdentity,
)
from fpvit.inference.results import Comparison, Scores
from fpvit.inference.scoring import (
    ScoringOptions,
    collect,
    local_scores,
    match,
    require_few_enough,
    reranked,
    scoring_of,
    stacked,
)
from fpvit.inference.template import NO_MODEL, Template
from fpvit.inference.thresholds import ladder_for, thresholds_for, warn_of_other_threshold
from fpvit.matching.features import (
    Extent,
    LocalFeatures,
    extent_of,
    likely_stretches,
    period_gap,
    shrunk,
)
from fpvit.prints.minutiae import FAINT, ON_TRACE

# Makes a decision allow for the evidence that a pair of prints holds.
#
# A model's thresholds are set on whole prints that show one finger at the right scale. Other pairs
# keep the stated rate in three ways. Small prints must score higher. A match must stand without any
# minutiae that may be the trace of another finger, and without a cosine that the minutiae do not
# bear out. A pair whose scales differ is scored again at one scale, against a higher threshold.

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
        extent = extent_of(self._features.canvases, self._features.scale)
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
        allowance = self._allowance(extent_of(features.canvases, features.scale))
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
                replace(one, local=replace(one.local, minutiae=one.local.minutiae[~faint]))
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
    if extent_of(features.canvases, features.scale).sufficiency[0] < 1:
        return f"too small for a bare vector, which would match other fingers. {remedy}"
    return None


def _is_faint(template: Template) -> np.ndarray:
    return template.local.minutiae[:, 3] >= FAINT


def _is_on_trace(template: Template) -> bool:
    return bool((template.local.minutiae[:, 3] == ON_TRACE).any())


# Takes templates to the results of `compare`, `verify` and `score`. This module needs no JAX.


class MatchOptions(ScoringOptions, PrintOptions, total=False):
    """These are the keywords of the calls that both read prints and score them."""


def scoring_for(sources: Iterable[Source], options: ScoringOptions, usual: str = EMBEDDING) -> str:
    """Returns the chosen way of scoring. A minutiae file with no image allows only one."""
    chosen = scoring_of(options, usual)
    return MINUTIAE if any(source.kind == MINUTIAE_FILE for source in sources) else chosen


def decide(
    probes: Sequence[Template],
    references: Sequence[Template],
    scoring: str,
    calibration: Calibration,
    far: float | None,
) -> Comparison:
    """Decides whether some probes and some references have a finger in common."""
    everything = [*probes, *references]
    model = _model_of(everything, everything[0].model)
    if model == NO_MODEL:
        known = thresholds_for(everything)
    else:
        known = calibration.thresholds.get(scoring, {})
        warn_of_other_threshold(calibration, [one.minutiae_from for one in everything])
    ladder = ladder_for(known, far, len(probes) * len(references))
    sets = (stacked(side, model, scoring) for side in (probes, references))
    scores = match(*sets, scoring=scoring, calibration=calibration).ravel().astype(float)
    prints = list(itertools.product(probes, references))

    def comparison(index: int, weighed: Weighed, usual: float | None) -> Comparison:
        quality = prints[index][0].quality, prints[index][1].quality
        if ladder is None or usual is None:
            return Comparison(weighed.score, None, None, None, quality)
        threshold = weighed.threshold(float(usual))
        return Comparison(weighed.score, threshold, weighed.score >= threshold, ladder.far, quality)

    if ladder is None:
        return comparison(int(scores.argmax()), Weighed(*[float(scores.max())] * 2), None)
    # A pair under the loosest threshold cannot count, but the best few may be at different scales.
    loosest, order = ladder.thresholds[-1], np.argsort(-scores, kind="stable")
    order = order[: max(RESCALED, (scores >= loosest).sum())].tolist()
    chosen = (prints[index] for index in order)
    pairs = [Pair(probe, reference, model, scoring, calibration) for probe, reference in chosen]
    weighed = [
        pair.weighed(float(scores[n]), loosest) for pair, n in zip(pairs, order, strict=True)
    ]
    ranked = sorted(zip(order, weighed, strict=True), key=lambda one: -one[1].credit)
    results = [
        comparison(*one, usual) for one, usual in zip(ranked, ladder.thresholds, strict=False)
    ]
    if not any(results) and (found := best_at_one_scale(pairs, ladder.thresholds[0])):
        return comparison(order[found[0]], found[1], ladder.thresholds[0])
    return next(filter(None, results), results[0])


def sources_to_score(
    prints: Prints, options: PrintOptions
) -> tuple[Iterable[Source], list[Source]]:
    """Returns the prints of a matrix of scores, and those of them that can be seen in advance."""
    sources = _counted(
        listed_if_held(distinct(each_source(prints, options, any_kind=True)), prints)
    )
    return with_preview(listed_if_held(sources, prints))


def score_all(
    outcomes: Iterable[Outcome[Template]],
    model: ModelIdentity,
    scoring: str,
    calibration: Calibration,
) -> Scores:
    """Scores every pair of what `extract` gives."""
    if scoring == MINUTIAE:
        outcomes = list(outcomes)
        model = _model_of((one.product for one in outcomes if one.product), model)
    found = collect(outcomes, model, scoring)
    return Scores(match(found, scoring=scoring, calibration=calibration), found.names, found.failed)


def _model_of(templates: Iterable[Template], usual: ModelIdentity) -> ModelIdentity:
    """With one minutiae file among them, all the prints are scored as if they were such files."""
    return NO_MODEL if any(one.model == NO_MODEL for one in templates) else usual


def _counted(sources: Iterable[Source]) -> Iterator[Source]:
    """Refuses too few or too many prints for a matrix, as soon as their number shows."""
    if isinstance(sources, Sized):
        require_few_enough(len(sources))
    count = 0
    for count, source in enumerate(sources, start=1):
        require_few_enough(count)
        yield source
    if count == 1:
        raise InputError(f"A score takes two prints, and {source} is the only one given.")
