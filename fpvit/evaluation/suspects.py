"""Finds prints that are probably filed under the wrong finger, or that are copies of another.

The rules compare scores only with the set's own genuine and impostor scores, so they serve any
matcher. A weak matcher finds little, since it cannot tell a wrong label from a mistake of its own.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.trials import ListedTrials, Trials
from fpvit.evaluation.verification import allowed_errors

DUPLICATE, OTHER_FINGER, SAME_FINGER, STRAY = KINDS = (
    *("duplicate", "other finger", "same finger twice", "stray"),
)
_MOST_PAIRS = 1_000_000
# A print fits a finger if it scores above nearly all impostors, and near the poorer genuine pairs.
_FITTING_FAR, _FITTING_FRR = 0.01, 0.15
_STRANGER_FAR = 0.1  # A print is a stranger to a finger if so many impostors score higher.
# The cosine of a copy falls short of 1 by at most this share of the median genuine pair's gap.
_COPY_SHARE = 0.05
# The impostors' tail is extrapolated from these two rates, which a few wrong labels cannot move.
_BULK_FARS = (0.2, 0.03)
# A group of prints is a stranger to a finger, or fits it, so far along from impostors to mates.
_GROUP_LEVELS = (1 / 6, 1 / 3)
_MOST_CLUSTERED = 2000
_CHANCE = 0.1  # At most so many honest impostor pairs of a set are expected above that tail's end.


class Suspect(NamedTuple):
    """A suspect is a print whose label is in doubt. The prints are positions in the evaluation."""

    kind: str
    print: int
    like: int | None  # This is the print that it copies, or its best match in another finger.
    score: float | None  # This is its score against that print.
    mate: int | None = None  # This is its best match in the finger that it is filed under.
    mate_score: float | None = None


def copies(keys: Sequence[Hashable]) -> list[Suspect]:
    """Lists each print that has the key of an earlier one. An empty key equals no other."""
    first: dict[Hashable, int] = {}
    found = ((place, first.setdefault(key, place)) for place, key in enumerate(keys) if key)
    return [Suspect(DUPLICATE, place, like, None) for place, like in found if place != like]


def find_suspects(trials: Trials, compared: Comparisons, are_cosines: bool) -> list[Suspect]:
    """Lists the prints whose scores speak against their labels, at most once each."""
    roc, fingers = trials.roc, compared.owners.fingers
    genuine = trials.within(fingers)
    if genuine is None or not (scored := genuine.scores[np.isfinite(genuine.scores)]).size:
        return []
    rare = min(allowed_errors(_FITTING_FAR, roc.impostor_pairs), _MOST_PAIRS)
    above_impostors = np.append(roc.thresholds, np.inf)[roc.place_of(rare)]
    # The wider the gap that a matcher leaves between impostors and mates, the less a score has to
    # reach to speak for one or the other.
    gap = max(np.quantile(scored, _FITTING_FRR) - above_impostors, 0)
    fitting = above_impostors + 2 * gap / 3
    stranger = roc.impostor_score(allowed_errors(_STRANGER_FAR, roc.impostor_pairs)) + gap / 2
    typical, strong = float(np.median(scored)), trials.false_accepts(fitting)
    found: list[Suspect] = []
    if are_cosines:
        for some in (genuine, strong):
            near = some.where(1 - some.scores <= _COPY_SHARE * (1 - typical))
            pairs = np.minimum(near.first, near.second), np.maximum(near.first, near.second)
            rows = zip(*(part.tolist() for part in (*pairs, near.scores)), strict=True)
            found += [Suspect(DUPLICATE, later, earlier, score) for earlier, later, score in rows]
    if compared.is_every_pair:
        found += _misfiled_together(trials, genuine, typical)
    mates, strangers = Partners(genuine), Partners(strong)
    found += _misfiled(
        mates, strangers, compared, fitting, stranger, min(stranger, above_impostors)
    )
    known = {one.print for one in found}
    found += _filed_twice(strong, compared, max(fitting, typical - gap / 2), known)
    return _each_once(found)


def hidden_mates(trials: ListedTrials) -> tuple[list[Suspect], np.ndarray]:
    """Finds mates that are labelled as impostors, since even one such pair spoils a threshold.

    A pair counts if it scores far above where the tail of the other impostors ends, and nearer to
    the mates than to them. Unlike `find_suspects`, this needs no other impression to confirm it.

    Returns:
        A print of each such pair, which is the one that does not fit its own finger if there is
        one. Then a mask of the impostor pairs between the fingers that such pairs link, since
        poorer mates may hide among those.
    """
    fingers, impostor = trials.owners.fingers, trials.scores[~trials.genuine]
    usual, rare = np.quantile(impostor, 1 - np.array(_BULK_FARS))
    slope = (rare - usual) / np.log(_BULK_FARS[0] / _BULK_FARS[1])
    end = rare + slope * np.log(_BULK_FARS[1] * len(impostor) / _CHANCE)
    genuine = trials.where(trials.genuine)
    bound = max(end, (rare + np.quantile(genuine.scores, _FITTING_FRR)) / 2)
    strong = trials.where(~trials.genuine & (trials.scores > bound))
    linked = np.zeros((fingers.max() + 1,) * 2, bool)
    linked[fingers[strong.first], fingers[strong.second]] = True
    doubtful = (linked | linked.T)[fingers[trials.first], fingers[trials.second]]

    is_misfit, partners, found = Partners(genuine).medians() <= bound, Partners(strong), []
    while len(strong.scores):
        counts = np.bincount(np.append(strong.first, strong.second), minlength=len(fingers))
        place = int(np.lexsort((counts, is_misfit & (counts > 0)))[-1])
        others, scores = partners.of(place)
        kind = OTHER_FINGER if is_misfit[place] else SAME_FINGER
        found.append(Suspect(kind, place, int(others[0]), float(scores[0])))
        strong = strong.where((strong.first != place) & (strong.second != place))
    return found, doubtful


def described(suspects: Sequence[Suspect], compared: Comparisons) -> list[dict[str, Any]]:
    """Returns the entries of metrics.json, with only the first reason for each print."""
    names, fingers = compared.names, compared.fingers
    return [
        {
            "name": names[one.print],
            "finger": fingers[one.print],
            "kind": one.kind,
            "like": None if one.like is None else names[one.like],
            "like_finger": None if one.like is None else fingers[one.like],
            "score": one.score,
            "mate": None if one.mate is None else names[one.mate],
            "mate_score": one.mate_score,
        }
        for one in _each_once(suspects)
    ]


def _each_once(suspects: Sequence[Suspect]) -> list[Suspect]:
    first: dict[int, Suspect] = {}
    return [one for one in suspects if first.setdefault(one.print, one) is one]


class Partners:
    """This class lists the scored pairs of each print, best first."""

    def __init__(self, trials: ListedTrials) -> None:
        trials = trials.where(np.isfinite(trials.scores))
        own, scores = np.append(trials.first, trials.second), np.tile(trials.scores, 2)
        order = np.lexsort((-scores, own))
        self._others, self._scores = np.append(trials.second, trials.first)[order], scores[order]
        self._starts = np.searchsorted(own[order], np.arange(len(trials.owners.fingers) + 1))

    def of(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the other prints and the scores."""
        part = slice(self._starts[place], self._starts[place + 1])
        return self._others[part], self._scores[part]

    def medians(self) -> np.ndarray:
        """Returns the lower median of each print's scores, or NaN if it has none."""
        starts, ends = self._starts[:-1], self._starts[1:]
        return np.where(ends > starts, np.append(self._scores, 0)[(starts + ends) // 2], np.nan)


def _misfiled(
    mates: Partners,
    strangers: Partners,
    compared: Comparisons,
    fitting: float,
    stranger: float,
    stray: float,
) -> Iterator[Suspect]:
    """Yields the prints that do not fit their finger, and either fit another or match nothing."""
    fingers, medians, sizes = compared.owners.fingers, mates.medians(), _sizes(compared)
    for place in np.flatnonzero(medians < fitting).tolist():
        (own, own_scores), (others, scores) = mates.of(place), strangers.of(place)
        mate = int(own[0]), float(own_scores[0])
        candidates, first, hits = np.unique(fingers[others], return_index=True, return_counts=True)
        side = int(compared.probes is not None and place < compared.probes)
        fits = first[(2 * hits > sizes[side, candidates]) & (scores[first] > own_scores[0])]
        if fits.size and medians[place] <= stranger:
            best = fits.min()
            yield Suspect(OTHER_FINGER, place, int(others[best]), float(scores[best]), *mate)
        elif len(own) > 2 and own_scores[0] <= stray and np.median(medians[own]) >= fitting:
            yield Suspect(STRAY, place, None, None, *mate)


def _misfiled_together(trials: Trials, genuine: ListedTrials, typical: float) -> Iterator[Suspect]:
    """Yields each group of prints that is filed under one finger and belongs to another.

    Such prints match each other, and their pairs move the tails that `_misfiled` goes by. So this
    goes by the middle of the scores, and clusters the prints of the fingers that are mixed up.
    """
    roc, fingers = trials.roc, trials.owners.fingers
    usual, rare = (
        roc.impostor_score(allowed_errors(far, roc.impostor_pairs))
        for far in (_STRANGER_FAR, _BULK_FARS[1])
    )
    stranger, fitting = (usual + share * (typical - usual) for share in _GROUP_LEVELS)
    if not np.isfinite(usual) or fitting <= rare:
        return
    fitting_far = roc.far[np.searchsorted(roc.thresholds, fitting)]
    if fitting_far * roc.impostor_pairs > _MOST_PAIRS:
        return
    poor = genuine.where(np.isfinite(genuine.scores) & (genuine.scores <= stranger))
    strong, sizes = trials.false_accepts(fitting), np.bincount(fingers)
    ends = np.sort([fingers[strong.first], fingers[strong.second]], axis=0)
    couples, hits = np.unique(ends, axis=1, return_counts=True)
    is_divided = np.bincount(fingers[poor.first], minlength=len(sizes)) >= 2
    couples = couples[:, is_divided[couples].any(0) & (hits >= sizes[couples].min(0).clip(3))]
    links = scipy.sparse.coo_array((np.ones(couples.shape[1]), couples), (len(sizes),) * 2)
    circles = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    if not couples.size or (near := trials.within(circles[fingers])) is None:
        return
    for circle in np.unique(circles[couples[0]]):
        if len(places := np.flatnonzero(circles[fingers] == circle)) > _MOST_CLUSTERED:
            continue
        own = near.where(circles[fingers[near.first]] == circle)
        matrix = np.full((len(places),) * 2, -np.inf)
        first, second = np.searchsorted(places, [own.first, own.second])
        matrix[first, second] = matrix[second, first] = own.scores
        distances = typical - matrix[np.triu_indices(len(places), 1)].clip(usual, typical)
        tree = scipy.cluster.hierarchy.linkage(distances, "average")
        clusters = scipy.cluster.hierarchy.fcluster(tree, typical - fitting, "distance") - 1
        for group, home, rest in _displaced(clusters, fingers[places]):
            if np.median(matrix[np.ix_(group, rest)]) > min(stranger, rare):
                continue
            for row in group:
                like, mate = (others[matrix[row, others].argmax()] for others in (home, rest))
                beside = (
                    x for i in (like, mate) for x in (places[i].item(), matrix[row, i].item())
                )
                yield Suspect(OTHER_FINGER, int(places[row]), *beside)


def _displaced(clusters: np.ndarray, fingers: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Gives each finger a cluster of its own, so that as few prints as possible change fingers.

    Yields:
        The positions of two or more prints that change from one finger to another, those of the
        other finger's prints, and those of the prints that stay behind.
    """
    labels = np.unique(fingers, return_inverse=True)[1]
    counts = np.zeros((clusters.max() + 1, labels.max() + 1))
    np.add.at(counts, (clusters, labels), 1)
    counts[counts.sum(1) < 2] = 0
    # Leaving a finger without a cluster costs more than moving any number of prints.
    chosen = scipy.optimize.linear_sum_assignment(counts + len(labels) * (counts > 0), True)
    kept = {
        label: (cluster, np.flatnonzero((clusters == cluster) & (labels == label)))
        for cluster, label in zip(*chosen, strict=True)
        if counts[cluster, label]
    }
    for label, (cluster, home) in kept.items():
        for other in np.flatnonzero(counts[cluster] >= 2):
            if other != label and other in kept:
                group = np.flatnonzero((clusters == cluster) & (labels == other))
                yield group, home, kept[other][1]


def _filed_twice(
    strong: ListedTrials, compared: Comparisons, typical: float, known: set[int]
) -> Iterator[Suspect]:
    """Yields the prints of each finger that matches an earlier one as if they were one finger."""
    fingers, sizes = compared.owners.fingers, _sizes(compared)
    strong = strong.where(~np.isin(strong.first, [*known]) & ~np.isin(strong.second, [*known]))
    ends = np.stack([strong.first, strong.second])
    earlier, later = np.where(fingers[ends[0]] < fingers[ends[1]], ends, ends[::-1])
    keys = fingers[earlier] * len(fingers) + fingers[later]
    couples, couple_of, hits = np.unique(keys, return_inverse=True, return_counts=True)
    ours, theirs = np.divmod(couples, len(fingers))
    pairs = sizes[0, ours] * sizes[-1, theirs]
    if compared.probes is not None:
        pairs += sizes[1, ours] * sizes[0, theirs]
    high = np.bincount(couple_of, strong.scores >= typical, len(couples))
    is_one = (hits > 2) & (2 * hits > pairs) & (3 * high >= pairs)
    for pair in np.argsort(-strong.scores, kind="stable"):
        if is_one[couple_of[pair]]:
            score = float(strong.scores[pair])
            yield Suspect(SAME_FINGER, int(later[pair]), int(earlier[pair]), score)


def _sizes(compared: Comparisons) -> np.ndarray:
    """Counts each finger's prints in one row, or in a row each for the probes and the gallery."""
    fingers = compared.owners.fingers
    sides = (fingers[side] for side in compared.sides if side is not None)
    return np.array([np.bincount(side, minlength=fingers.max() + 1) for side in sides])
