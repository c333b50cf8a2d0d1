"""Tells whether the labels of a whole data set disagree with its scores, as a wrong layout's do.

High error rates alone prove nothing, since a weak matcher has them too. A good matcher shows itself
without any labels, though: most prints have a few scores far beyond the tail of their others. Only
if those clear matches exist are the labels held against them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fpvit.evaluation.suspects import Partners
from fpvit.evaluation.trials import ListedTrials, Trials

_MOST_PRINTS, _MOST_OF_ONE_FINGER, _PRINTS_AT_ONCE = 400, 40, 16
_FEWEST_SCORES = 8
_MOST_MATES = 40  # A print's tail is judged below so many scores, or below a quarter of them.
_BULK_SHARE = 0.75
_CHANCE = 0.1  # At most so many of a print's impostors are expected above the end of its tail.
_LARGE_SHARE, _FEWEST_CASES = 0.25, 6
_AT_CHANCE, _FEWEST_AT_CHANCE = 0.7, 20


@dataclass(frozen=True)
class Agreement:
    """This class says how well one system's scores agree with the labels, on a sample of prints.

    Attributes:
        matched: The share of the prints that have a clear match, under any label.
        false_mates: The share of the genuine pairs of such prints that seem to be of two fingers.
        split: The share of the prints that match another label as clearly as their own.
        is_at_chance: Whether a model that is known to work finds mates no better than by chance.
    """

    matched: float = 0.0
    false_mates: float = 0.0
    split: float = 0.0
    is_at_chance: bool = False

    def warning(self) -> str:
        """States the evidence against the labels, or returns empty text if it is too little."""
        if self.matched >= 0.5 and self.false_mates >= _LARGE_SHARE:
            return (
                f"{self.matched:.0%} of the prints clearly match some other print, yet about "
                f"{self.false_mates:.0%} of the genuine pairs score as strangers do. One label "
                "seems to hold several fingers."
            )
        if self.matched >= 0.5 and self.split >= _LARGE_SHARE:
            return (
                f"{self.split:.0%} of the prints match a print of another finger as clearly as "
                "mates do. One finger seems to have several labels."
            )
        if self.is_at_chance:
            return (
                "Genuine pairs score hardly higher than impostors. One label seems to hold "
                "several fingers, unless the resolution is wrong."
            )
        return ""


def agreement_of(trials: Trials, embeddings: np.ndarray | None, is_proven: bool) -> Agreement:
    """Holds the labels against the scores of a sample of prints.

    Args:
        trials: The pairs of the evaluation.
        embeddings: A model's embeddings, whose cosines also cover the pairs that a protocol omits.
        is_proven: Whether the system is known to tell fingers apart.
    """
    fingers = trials.owners.fingers
    is_sampled = _sample(fingers)
    ends, best, best_stranger, pairs = [], {}, [], []
    for place, others, scores in _rows(trials, embeddings, is_sampled):
        is_mate = fingers[others] == fingers[place]
        if len(scores) <= _FEWEST_SCORES or is_mate.all():
            continue
        ends.append(_end_of_tail(scores))
        best[place] = scores.max()
        best_stranger.append(scores[~is_mate].max())
        # Half of the pairs of two fingers score below the median of the strangers.
        sampled = np.flatnonzero(is_mate & is_sampled[others])
        below = (1 - np.sign(scores[sampled] - np.median(scores[~is_mate]))) / 2
        pairs.append([np.full(len(sampled), place), others[sampled], scores[sampled], below])
    if len(best) < _FEWEST_CASES or not (columns := np.hstack(pairs)).size:
        return Agreement()
    (first, second, genuine, below), clear = columns, np.median(ends)
    matched = [place for place, score in best.items() if score > clear]
    # Two prints that each match something are readable, so poor prints do not count as wrong.
    low = below[np.isin(first, matched) & np.isin(second, matched)]
    split = np.count_nonzero(best_stranger > np.maximum(clear, np.quantile(genuine, 0.25)))
    has_split = split >= _FEWEST_CASES and np.median(genuine) > clear
    return Agreement(
        matched=len(matched) / len(best),
        false_mates=min(1.0, 2 * float(low.mean())) if low.sum() >= _FEWEST_CASES else 0.0,
        split=split / len(best) if has_split else 0.0,
        is_at_chance=is_proven
        and len(below) >= _FEWEST_AT_CHANCE
        and 2 * below.mean() > _AT_CHANCE,
    )


def _sample(fingers: np.ndarray) -> np.ndarray:
    """Draws fingers in a fixed random order, and marks some or all of the prints of each."""
    rng = np.random.default_rng(0)
    turns = rng.permutation(fingers.max() + 1)[fingers]
    order = np.lexsort((rng.random(len(fingers)), turns))
    within_finger = np.arange(len(order)) - np.searchsorted(turns[order], turns[order])
    chosen = order[within_finger < _MOST_OF_ONE_FINGER][:_MOST_PRINTS]
    return np.isin(np.arange(len(fingers)), chosen)


def _rows(
    trials: Trials, embeddings: np.ndarray | None, is_sampled: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each sampled print, the other prints that it has a score with, and those scores."""
    sample = np.flatnonzero(is_sampled)
    if embeddings is None:
        assert isinstance(trials, ListedTrials)
        partners = Partners(trials.between(is_sampled, np.ones_like(is_sampled)))
        yield from ((place, *partners.of(place)) for place in sample.tolist())
        return
    for start in range(0, len(sample), _PRINTS_AT_ONCE):
        places = sample[start : start + _PRINTS_AT_ONCE]
        for place, cosines in zip(places.tolist(), embeddings[places] @ embeddings.T, strict=True):
            cosines[place] = np.nan
            others = np.flatnonzero(np.isfinite(cosines))
            yield place, others, cosines[others]


def _end_of_tail(scores: np.ndarray) -> float:
    """Extrapolates one print's scores from three ranks that lie below those of its mates.

    Each step goes to a rank that is so many times nearer the top. The steps of an exponential tail
    are equal, and those of a heavier one, as of odds or probabilities, keep growing.
    """
    rank = min(len(scores) / 4, _MOST_MATES)
    # Many matchers give their lowest score to every hopeless pair.
    bulk = min(_BULK_SHARE, np.mean(scores > scores.min()))
    shares = np.geomspace(max(bulk, 1.5 * rank / len(scores)), rank / len(scores), 3)
    low, middle, high = np.quantile(scores, 1 - shares)
    if not low < middle < high:
        return np.inf  # A matcher that gives many pairs one score shows no tail.
    steps = np.log(rank / _CHANCE) / np.log(shares[0] / shares[1])
    growth = np.clip((high - middle) / (middle - low), 1.001, 1000)
    return float(high + (high - middle) * growth * (growth**steps - 1) / (growth - 1))
