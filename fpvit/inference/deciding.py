"""Takes templates to the results of `compare`, `verify` and `score`. This module needs no JAX."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized

import numpy as np

from fpvit.errors import InputError
from fpvit.inference.evidence_of_pairs import RESCALED, Pair, Weighed, best_at_one_scale
from fpvit.inference.given import Given, each_given, is_alone, with_preview
from fpvit.inference.minutiae_thresholds import thresholds_for
from fpvit.inference.results import Comparison, Scores
from fpvit.inference.scoring import ScoringOptions, match, require_few_enough, scoring_of
from fpvit.inference.template import NO_MODEL, Template
from fpvit.inference.template_set import collect, stacked
from fpvit.inference.thresholds import ladder_for, warn_of_other_threshold
from fpvit.inputs.fingerprints import distinct, listed_if_held
from fpvit.inputs.keywords import PrintOptions
from fpvit.inputs.sources import Outcome, Source
from fpvit.models.calibration import EMBEDDING, MINUTIAE, Calibration
from fpvit.models.identity import ModelIdentity


class MatchOptions(ScoringOptions, PrintOptions, total=False):
    """These are the keywords of the calls that both read prints and score them."""


def scoring_for(sources: Iterable[Source], options: ScoringOptions, usual: str = EMBEDDING) -> str:
    """Returns the chosen way of scoring. A minutiae file with no image allows only one."""
    chosen = scoring_of(options, usual)
    return MINUTIAE if any(map(is_alone, sources)) else chosen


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


def sources_to_score(prints: Given, options: PrintOptions) -> tuple[Iterable[Source], list[Source]]:
    """Returns the prints of a matrix of scores, and those of them that can be seen in advance."""
    sources = _counted(listed_if_held(distinct(each_given(prints, options)), prints))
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
