"""Sets a model's thresholds on labelled prints, as far as their number of people supports.

The pairs of one person rise and fall together, so the certainty of a threshold depends on the
number of people, and hardly on the number of pairs.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path
from fpvit.data_prep.layouts import ListingOptions
from fpvit.evaluation import suspects
from fpvit.evaluation.intervals import rate_key
from fpvit.evaluation.labelled import LabelledPrints
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.evaluation.verification import FARS, allowed_errors, pair_counts
from fpvit.inference.model import Model, load_model, new_bundle, save_model
from fpvit.inference.scoring import require_few_enough
from fpvit.matching import local, matcher
from fpvit.matching.matcher import CODES, EMBEDDING, MINUTIAE, RERANK, Calibration

_TAIL_SHARE, _FEWEST_IN_TAIL = 0.003, 50
_CONFIDENCE = 0.975  # The limit is the upper end of a 95% interval.
_FEWEST_PEOPLE = 3  # With fewer, leaving one out leaves no pair of people, so fingers stand in.
_MOST_GROUPS = 25  # More people than this are left out in groups.
# An event that N independent trials do not show may still have a rate of this over N.
_RULE_OF_THREE = 3
_FEWEST_IMPOSTOR_PAIRS, _FEWEST_FINGERS = 100, 4
_MOST_NAMED = 20  # A warning names so many of the prints that are left out.

_log = logging.getLogger(__name__)


def calibrate(
    data: StrPath,
    out: StrPath,
    model: StrPath | None = None,
    *,
    options: ListingOptions | None = None,
    workers: int | None = None,
    cautious: bool = True,
) -> Path:
    """Writes a copy of a model whose thresholds are set on your own prints.

    Prints that are copies, or that match a finger other than their own, are named and left out. A
    threshold is lowered only as far as the number of people in `data` can support.

    Args:
        data: Shards, a labelled folder or a manifest, of fingers that the model has not seen.
        out: The folder for the new bundle.
        model: A model, as for `fpvit.load`.
        options: What you know about the images in `data`.
        workers: The number of processes that extract minutiae.
        cautious: Whether the rates must hold for two fingers of one person too. The thresholds are
            then also extrapolated to a false-accept rate of 0.000001.

    Returns:
        The folder of the new bundle.
    """
    out, loaded = any_path(out), load_model(model)
    with new_bundle(out):
        result = calibrated(loaded, any_path(data), options or ListingOptions(), workers, cautious)
        save_model(result, out, is_new=True)
    return out


def calibrated(
    model: Model,
    data: Path,
    options: ListingOptions,
    workers: int | None,
    cautious: bool = True,
    upper_limit: bool = True,
) -> Model:
    """Returns the model with thresholds for each way of scoring, as measured on `data`.

    Without `upper_limit`, they are the plain estimates, however few people gave the prints.
    """
    prints = LabelledPrints(data, options)
    model = prints.adopt_canvas(model, "to calibrate", RERANK)
    require_few_enough(len(prints.names))
    require_enough_pairs(prints.fingers, data)
    prints.warn_if_seen(model, "The model", "these thresholds may be too low")
    scored = score_pairs(model, prints, workers)
    scored.warn_of_left_out()
    calibration = calibration_from(scored, model, cautious, upper_limit)
    return dataclasses.replace(model, calibration=calibration)


@dataclasses.dataclass(frozen=True)
class ScoredPairs:
    """This class holds the pairs of prints whose labels can be trusted, with all their scores."""

    prints: LabelledPrints
    names: np.ndarray  # These are the usable prints, which the trials refer to by position.
    trials: dict[str, ListedTrials]  # The same pairs stand under each way of scoring.
    left_out: dict[str, str]  # This gives the reason for each print that is not trusted.

    def among(self, names: Collection[str]) -> "ScoredPairs":
        """Keeps only the pairs of some prints."""
        chosen = np.isin(self.names, list(names))
        trials = {way: one.between(chosen, chosen) for way, one in self.trials.items()}
        return dataclasses.replace(self, trials=trials)

    def warn_of_left_out(self) -> None:
        """Names the prints that are not trusted, if there are any."""
        if not self.left_out:
            return
        lines = [f"{name} {reason}" for name, reason in self.left_out.items()]
        if len(lines) > _MOST_NAMED:
            lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED:,} more"]
        _log.warning(
            "%d print(s) are left out, since they seem to be mislabelled or copies. Check their "
            "labels.\n  %s",
            len(self.left_out),
            "\n  ".join(lines),
        )


def score_pairs(model: Model, prints: LabelledPrints, workers: int | None) -> ScoredPairs:
    """Scores every pair of usable prints in each way, and leaves out those with doubtful labels."""
    templates, marks, _ = prints.extracted(model, RERANK, workers)
    # A print that fails is never accepted, so its pairs would only flatter the false-accept rate.
    usable = np.flatnonzero(templates.usable)
    names, fingers, subjects = (
        np.array(labels)[usable] for labels in (prints.names, prints.fingers, prints.subjects)
    )
    require_enough_pairs(fingers.tolist(), prints.path)
    owners, trials = Owners.of(fingers, subjects), {}
    for way in (EMBEDDING, CODES, MINUTIAE):
        if way != CODES or matcher.has_codes(model.network.width):
            matrix = templates.match(matcher.Matcher(way, model.calibration))
            trials[way] = ListedTrials.of_matrix(owners, matrix[np.ix_(usable, usable)])

    # Two fingers that only look alike to the network score low here, and so stay in.
    judged = _reranked_trials(trials, model.calibration.cosine_share)
    doubted, is_doubtful = suspects.hidden_mates(judged)
    is_trusted = ~np.isin(np.arange(len(usable)), [one.print for one in doubted])
    doubted += suspects.copies([marks[n] if is_trusted[i] else "" for i, n in enumerate(usable)])
    is_trusted[[one.print for one in doubted]] = False
    left_out = {
        str(names[one.print]): (
            f"is a copy of {names[one.like]}"
            if one.kind == suspects.DUPLICATE
            else f"is filed under {fingers[one.print]}, but matches {names[one.like]}"
        )
        for one in doubted
    }
    kept = is_trusted[judged.first] & is_trusted[judged.second] & ~is_doubtful
    trials = {way: one.where(kept) for way, one in trials.items()}
    return ScoredPairs(prints, names, trials, dict(sorted(left_out.items())))


def calibration_from(
    scored: ScoredPairs, model: Model, cautious: bool = True, upper_limit: bool = True
) -> Calibration:
    """Sets a threshold for each way of scoring and each rate, starting from those of the model."""
    prints, pairs, earlier = scored.prints, scored.trials[EMBEDDING], model.calibration
    owners, (impostor_pairs, genuine_pairs) = pairs.owners, pairs.counts
    used = np.union1d(pairs.first, pairs.second)
    fingers, people = len(set(owners.fingers[used])), len(set(owners.subjects[used]))
    _require_enough(
        impostor_pairs, genuine_pairs, fingers, f"{prints.path}, without its doubtful prints,"
    )
    before = earlier.thresholds
    if not prints.minutiae_from <= set(earlier.source.get("minutiae_from", prints.minutiae_from)):
        before = {}  # They were set on another extractor's minutiae, and say nothing about these.
    # With another weight of the cosine, the earlier re-ranked thresholds would mean nothing.
    share = earlier.cosine_share if before.get(RERANK) else _cosine_share(scored.trials)

    thresholds = {}
    for way, trials in (scored.trials | {RERANK: _reranked_trials(scored.trials, share)}).items():
        thresholds[way] = _thresholds(trials, people, before.get(way, {}), cautious, upper_limit)
        _log.info("%s: EER %.2f%%", way, 100 * trials.roc.eer)
    source = {
        "data": prints.origin,
        "minutiae_from": sorted(prints.minutiae_from),
        "prints": len(used),
        "fingers": fingers,
        "subjects": people,
        "impostor_pairs": impostor_pairs,
    }
    if cautious:
        source["same_person_pairs"] = related = pairs.within(owners.subjects).counts[0]
        if related < _FEWEST_IMPOSTOR_PAIRS:
            _log.warning(
                "%s has only %d pairs of two fingers of one person, so the thresholds do not allow "
                "for such pairs. Check that its labels name the subjects.",
                prints.path,
                related,
            )
    return Calibration(
        cosine_share=share, thresholds=thresholds, source=source, matcher=local.VERSION
    )


def _reranked_trials(trials: Mapping[str, ListedTrials], share: float) -> ListedTrials:
    scores = matcher.reranked(trials[EMBEDDING].scores, trials[MINUTIAE].scores, share)
    return dataclasses.replace(trials[EMBEDDING], scores=scores)


def _cosine_share(trials: Mapping[str, ListedTrials]) -> float:
    """Returns the weight that makes the cosine spread among impostors as the local score does."""
    impostor = ~trials[EMBEDDING].genuine
    wanted = float(trials[MINUTIAE].scores[impostor].std())
    return round(wanted / (wanted + float(trials[EMBEDDING].scores[impostor].std()) + 1e-9), 3)


def _thresholds(
    trials: ListedTrials,
    people: int,
    before: Mapping[str, float],
    cautious: bool,
    upper: bool = True,
) -> dict[str, float]:
    """Returns the thresholds of one way of scoring, by false-accept rate.

    Cautious ones also keep each rate among the fingers of one person. Those share their pattern,
    their ridge period and the state of their skin. They are the most alike impostors that labels
    can name, so they stand for a group of users, or a sensor, that makes prints more alike than
    these are on the whole.
    """
    impostors = trials.where(~trials.genuine)
    rates = [far for far in FARS if cautious or allowed_errors(far, len(impostors.scores))]
    limits, related = threshold_limits(impostors, rates), impostors.within(trials.owners.subjects)
    if cautious and len(related.scores) >= _FEWEST_IMPOSTOR_PAIRS:
        limits = Limits(*np.maximum(limits, threshold_limits(related, rates)))
    if not upper:
        limits = limits._replace(upper=limits.estimate)
    keys = list(map(rate_key, rates))
    earlier = np.array([before.get(key, np.nan) for key in keys])
    found = supported_thresholds(limits, rates, people, earlier)
    return dict(zip(keys, found.tolist(), strict=True))


class Limits(NamedTuple):
    """This tuple holds two thresholds for each rate."""

    estimate: np.ndarray  # This keeps the rate among people like those who were measured.
    upper: np.ndarray  # This is the upper confidence limit, which allows for their being few.


def tail_thresholds(impostor: np.ndarray, rates: Sequence[float]) -> np.ndarray:
    """Returns a threshold for each false-accept rate, however small it is.

    An exponential tail is fitted to the highest impostor scores. Each threshold is the higher of
    the measured one and the one that this tail gives. The tail of a normal distribution falls
    faster than an exponential one, so for such scores the estimate errs on the safe side.
    """
    scores, wanted = np.sort(impostor).astype(float), np.array(rates)
    count = min(max(_FEWEST_IN_TAIL, round(_TAIL_SHARE * len(scores))), len(scores) // 2)
    start, share = scores[-count - 1], count / len(scores)
    extended = start + (scores[-count:] - start).mean() * np.log(share / wanted)
    measured = np.quantile(scores, 1 - wanted, method="higher")
    return np.where(wanted < share, np.maximum(measured, extended), measured)


def threshold_limits(impostors: ListedTrials, rates: Sequence[float]) -> Limits:
    """Returns the thresholds for some falling rates, with the limits that a jackknife gives them.

    The jackknife leaves out one person at a time, with every pair that they have a part in.
    """
    owners, estimate = impostors.owners, tail_thresholds(impostors.scores, rates)
    takes_part = np.zeros(len(owners.fingers), bool)
    takes_part[impostors.first] = takes_part[impostors.second] = True
    people = owners.subjects
    if len(np.unique(people[takes_part])) < _FEWEST_PEOPLE:
        people = owners.fingers
    groups = np.searchsorted(np.unique(people[takes_part]), people) % _MOST_GROUPS
    first, second = (groups.astype(np.uint8)[side] for side in (impostors.first, impostors.second))
    rests = (impostors.scores[(first != g) & (second != g)] for g in np.unique(groups[takes_part]))
    others = np.array([tail_thresholds(rest, rates) for rest in rests if len(rest) > 1])
    if (freedom := len(others) - 1) < 1:  # The pairs of just two fingers show no scatter.
        return Limits(estimate, estimate)
    margin = special.stdtrit(freedom, _CONFIDENCE) * np.sqrt(freedom * others.var(axis=0))
    return Limits(estimate, np.maximum.accumulate(estimate + margin))


def supported_thresholds(
    limits: Limits, rates: Sequence[float], people: int, before: np.ndarray
) -> np.ndarray:
    """Returns the thresholds that the scores of some people support.

    Args:
        limits: What the scores say about each rate.
        rates: The false-accept rates, which fall.
        people: The number of people who gave the scores.
        before: The thresholds that the same score had until now, with NaN where it had none.

    Returns:
        The upper limit where there was no threshold. An earlier threshold rises to the estimate if
        that is higher. It falls no further than to the upper limit, and only if there are enough
        pairs of people to have met the rare two whose prints are alike.
    """
    can_tell = np.array(rates) * people * (people - 1) / 2 >= _RULE_OF_THREE
    lowest = np.where(can_tell, np.minimum(before, limits.upper), before)
    chosen = np.where(np.isnan(before), limits.upper, np.maximum(limits.estimate, lowest))
    return np.maximum.accumulate(chosen)


def require_enough_pairs(fingers: list[str], data: object) -> None:
    """Refuses data that gives too few fingers or pairs to set thresholds on."""
    _require_enough(*pair_counts(np.array(fingers)), len(set(fingers)), data)


def _require_enough(impostor: int, genuine: int, fingers: int, data: object) -> None:
    if impostor < _FEWEST_IMPOSTOR_PAIRS or not genuine or fingers < _FEWEST_FINGERS:
        raise InputError(
            f"{data} gives {impostor:,} impostor and {genuine:,} genuine pairs of {fingers:,} "
            f"fingers. Thresholds need at least {_FEWEST_IMPOSTOR_PAIRS:,} and 1 pairs of "
            f"{_FEWEST_FINGERS} fingers, and many people make them surer."
        )
