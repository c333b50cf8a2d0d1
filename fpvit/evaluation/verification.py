"""Computes one-to-one error rates, the EER and TAR at FAR, exactly for any number of pairs."""

import bisect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from fpvit.base.errors import InputError
from fpvit.matching import histogram
from fpvit.matching.scores import ScoreMatrix

FARS = (0.1, 0.01, 0.001, 0.0001, 0.00001, 0.000001)


@dataclass(frozen=True)
class Roc:
    """This ROC curve counts pairs in ascending score bins. Bin i starts at `thresholds[i]`.

    Bin 0 is minus infinity: the pairs of prints that failed. Rates have one more entry than there
    are bins, for a threshold above every score. A pair is accepted when score >= threshold.
    """

    thresholds: Float[np.ndarray, " bins"]
    impostor: Int[np.ndarray, " bins"]
    genuine: Int[np.ndarray, " bins"]

    @cached_property
    def impostor_pairs(self) -> int:
        """The number of pairs that show different fingers."""
        return int(self.impostor.sum())

    @cached_property
    def genuine_pairs(self) -> int:
        """The number of pairs that show the same finger."""
        return int(self.genuine.sum())

    @cached_property
    def _false_accepts(self) -> np.ndarray:
        return self.impostor_pairs - np.append(0, np.cumsum(self.impostor))

    @cached_property
    def far(self) -> np.ndarray:
        """The false-accept rate at each threshold."""
        return self._false_accepts / self.impostor_pairs

    @cached_property
    def frr(self) -> np.ndarray:
        """The false-reject rate at each threshold."""
        return np.append(0, np.cumsum(self.genuine)) / self.genuine_pairs

    @property
    def eer(self) -> float:
        """The equal error rate, interpolated between the two thresholds where FAR and FRR cross.

        No threshold accepts a failed print, so it is never below the share of failed genuine pairs.
        """
        if (index := self.crossing_bin()) == 0:
            return float(self.frr[1])
        before, after = (self.far - self.frr)[index : index + 2]
        share = before / (before - after)
        return float(self.frr[index] + share * (self.frr[index + 1] - self.frr[index]))

    def tar_at(self, far: float) -> float | None:
        """Returns the best TAR at a FAR of at most `far`, or None with too few impostor pairs."""
        index = self._last_bin_over(far)
        return None if index is None else float(1 - self.frr[index + 1])

    def threshold_at(self, far: float) -> float | None:
        """Returns the lowest threshold for `tar_at(far)`, just above the deciding impostor."""
        index = self._last_bin_over(far)
        if index is None:
            return None
        score = self.thresholds[index]
        return float(np.nextafter(score, score.dtype.type(np.inf)))

    def place_of(self, false_accepts: int) -> int:
        """Returns the first entry of `far` and `frr` that has at most this many false accepts."""
        return bisect.bisect_left(self._false_accepts, -false_accepts, key=operator.neg)

    def impostor_score(self, rank: int) -> float:
        """Returns the start of the bin that holds an impostor. Rank 0 is the highest impostor."""
        return float(self.thresholds[self.place_of(rank) - 1])

    def deciding_bins(self, fars: Sequence[float]) -> list[int]:
        """Lists the bins that must hold a single score value for the figures to be exact."""
        bins = {self.crossing_bin(), *map(self._last_bin_over, fars)}
        bins.add(self.place_of(0) - 1 if fars else None)  # This one decides ZeroFMR.
        return sorted(index for index in bins if index is not None)

    def crossing_bin(self) -> int:
        """Returns the last bin at whose start the FAR is above the FRR."""
        return int(np.count_nonzero(self.far > self.frr)) - 1

    def _last_bin_over(self, far: float) -> int | None:
        """Returns the last bin whose FAR exceeds `far`, or None with too few impostor pairs."""
        allowed = allowed_errors(far, self.impostor_pairs)
        return self.place_of(allowed) - 1 if allowed else None


def allowed_errors(rate: float, trials: int) -> int:
    """Returns floor(rate * trials) in decimal, since binary makes 0.29 * 100 come to 28."""
    return int(Fraction(str(rate)) * trials)


def pair_counts(fingers: np.ndarray, others: np.ndarray | None = None) -> tuple[int, int]:
    """Counts the impostor and the genuine pairs among prints of these fingers.

    With `others`, it counts the pairs of one of these prints with one of those.
    """
    if others is not None:
        whole = pair_counts(np.append(fingers, others))
        impostor, genuine = np.subtract(whole, pair_counts(fingers)) - pair_counts(others)
        return int(impostor), int(genuine)
    sizes = np.unique(fingers, return_counts=True)[1].astype(np.int64)
    genuine = int((sizes * (sizes - 1)).sum()) // 2
    return len(fingers) * (len(fingers) - 1) // 2 - genuine, genuine


def require_both_kinds(impostor_pairs: int, genuine_pairs: int) -> None:
    """Refuses data that lacks either genuine or impostor pairs."""
    if not genuine_pairs or not impostor_pairs:
        raise InputError(
            f"There are {genuine_pairs:,} genuine and {impostor_pairs:,} impostor pairs. Error "
            "rates need two fingers or more, one of them with two impressions: check the labels."
        )


def roc_of_scores(scores: Float[np.ndarray, " pairs"], genuine: Bool[np.ndarray, " pairs"]) -> Roc:
    """Builds the curve of scores that are in memory, with one bin for each distinct value."""
    require_both_kinds(int((~genuine).sum()), int(genuine.sum()))
    failed = np.array([-np.inf], scores.dtype)
    thresholds, counts = np.unique(np.append(failed, scores), return_counts=True)
    counts[0] -= 1
    mates = np.bincount(np.searchsorted(thresholds, scores[genuine]), minlength=len(thresholds))
    return Roc(thresholds, counts - mates, mates)


def roc_of_matrix(
    matrix: ScoreMatrix,
    fingers: Int[np.ndarray, " prints"],
    usable: Bool[np.ndarray, " prints"],
    fars: Sequence[float] = FARS,
) -> Roc:
    """Builds the curve of all pairs of prints, without keeping any score.

    `matrix` holds only the `usable` prints, and the pairs of the others count as failed.
    """
    return roc_of_tiles(matrix, fingers[usable], pair_counts(fingers), fars)


def roc_of_tiles(
    matrix: ScoreMatrix,
    fingers: Int[np.ndarray, " positions"],
    pairs: tuple[int, int],
    fars: Sequence[float] = FARS,
) -> Roc:
    """Builds the curve of so many impostor and genuine `pairs`. Those that have no score failed.

    A first pass counts the scores into even bins. The few bins that decide the EER and each of
    `fars` are then split, until each holds one float32 value. That takes one more pass, or two when
    a deciding score is within 0.004 of zero. Ties cost nothing extra.
    """
    require_both_kinds(*pairs)
    edges, counts = histogram.count_evenly(matrix, fingers)
    edges = np.append(np.float32(-np.inf), edges)
    counts = np.vstack([pairs - counts.sum(0), counts])
    while True:
        roc = Roc(edges, counts[:, 0], counts[:, 1])
        ends = np.append(edges[1:], np.float32(2.0))
        wide = [
            index
            for index in roc.deciding_bins(fars)
            if index > 0 and np.nextafter(edges[index], np.float32(np.inf)) < ends[index]
        ]
        if not wide:
            return roc
        parts = histogram.count_within(matrix, fingers, edges[wide], ends[wide])
        for index, (part_edges, part_counts) in reversed(list(zip(wide, parts, strict=True))):
            edges = np.concatenate([edges[:index], part_edges, edges[index + 1 :]])
            counts = np.concatenate([counts[:index], part_counts, counts[index + 1 :]])
