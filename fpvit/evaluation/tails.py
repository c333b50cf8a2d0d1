"""Estimates thresholds from impostor scores, and says how far a few people's scores can be trusted.

The pairs of one person rise and fall together, so the certainty of a threshold depends on the
number of people, and hardly on the number of pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fpvit.evaluation.trials import ListedTrials

_TAIL_SHARE, _FEWEST_IN_TAIL = 0.003, 50
_CONFIDENCE = 0.975  # The limit is the upper end of a 95% interval.
_FEWEST_PEOPLE = 3  # With fewer, leaving one out leaves no pair of people, so fingers stand in.
_MOST_GROUPS = 25  # More people than this are left out in groups.
# An event that N independent trials do not show may still have a rate of this over N.
_RULE_OF_THREE = 3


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
