"""Puts 95% intervals around rates and their differences, by leaving out one subject at a time.

The pairs of one subject share their luck, so the subject is the unit of resampling. A jackknife
gives the variance. A bootstrap would give nearly the same variance, but its percentiles fail
where errors are few: no resample can hold an error that the data lacks.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from fpvit.evaluation.trials import Trials
from fpvit.evaluation.verification import FARS, Roc, allowed_errors

_CONFIDENCE = 0.95
_TAIL = (1 - _CONFIDENCE) / 2
Z = float(special.ndtri(1 - _TAIL))
# A FAR that allows fewer false accepts than this is marked, since the true FAR at its threshold
# may well be twice as high. The scatter of false accepts is also measured on at least this many.
ENOUGH_FALSE_ACCEPTS = 10
_TAIL_PAIRS = 30  # The scores of this many impostors tell how fast their tail falls.
_FVC_NAMES = {0.01: "fmr100", 0.001: "fmr1000"}


@dataclass(frozen=True)
class Estimate:
    """An estimate is a figure with its 95% interval.

    Attributes:
        value: The figure.
        low: The lower end of the interval.
        high: The upper end of the interval.
        pulls: How far each subject moves the figure. The sum of their squares is its variance.
        grain: How far one more bad print would move the figure.
    """

    value: float
    low: float
    high: float
    pulls: Float[np.ndarray, " subjects"] = field(repr=False, compare=False)
    grain: float = field(repr=False, compare=False)

    @property
    def interval(self) -> list[float]:
        """Both ends of the interval."""
        return [self.low, self.high]

    def complement(self) -> "Estimate":
        """Returns the estimate of one minus this rate, such as a TAR from an FRR."""
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low, -self.pulls, self.grain)


# A key is the path of a figure in metrics.json, such as "eer" or "tar_at_far/0.001".
Estimates = dict[str, Estimate]


@dataclass(frozen=True)
class Rate:
    """A rate is the share of some trials that were errors, with what is known of its scatter."""

    value: float
    pulls: Float[np.ndarray, " subjects"]
    grain: float
    # A rate p of the same trials has the variance p (1 - p) / effective_trials.
    effective_trials: float

    @classmethod
    def of(
        cls,
        value: float,
        errors: Int[np.ndarray, " subjects"],
        trials: Int[np.ndarray, " subjects"],
        total: int,
        grain: float,
    ) -> "Rate":
        """Takes the errors and the trials that each subject has a part in, of `total` trials."""
        present = trials > 0
        count, left = int(present.sum()), total - trials
        if not left.all():  # Without one of the subjects, no trial would be left.
            return cls(value, np.zeros(len(trials)), math.inf, 0.0)
        pulls = (errors - value * trials) / left
        pulls = present * (pulls - pulls[present].mean()) * math.sqrt((count - 1) / count)
        # A variance from few subjects is itself uncertain, as in Student's t.
        pulls *= special.stdtrit(count - 1, 1 - _TAIL) / Z
        variance = float(pulls @ pulls)
        effective = value * (1 - value) / variance if variance > 0 and 0 < value < 1 else total
        return cls(value, pulls, max(grain, 1 / total), min(effective, total))

    def limit(self, upper: bool, value: float | None = None) -> float:
        """Returns one end of the interval, or what it would be if the rate had been `value`."""
        value = self.value if value is None else value
        if not self.effective_trials:
            return float(upper)
        return beta_limit(value, value * (1 - value) / self.effective_trials, self.grain, upper)

    def estimate(self) -> Estimate:
        """Returns the rate with its interval."""
        return Estimate(self.value, self.limit(False), self.limit(True), self.pulls, self.grain)


def grain_of(pairs: Int[np.ndarray, " prints"]) -> float:
    """Returns the share of all pairs that a typical print is in, from each print's number."""
    return 2 * float(pairs @ pairs) / float(pairs.sum()) ** 2


def beta_limit(rate: float, variance: float, grain: float, upper: bool) -> float:
    """Returns one end of the interval of a rate.

    The end is a quantile of the beta distribution that has the rate's mean and variance, after one
    more print of weight `grain` has been added that pulls toward that end. For independent trials
    this is close to the interval of Clopper and Pearson.
    """
    if rate == upper or math.isinf(grain):
        return float(upper)
    mean = (rate + grain * upper) / (1 + grain)
    variance = (variance + (grain * (upper - mean)) ** 2) / (1 + grain) ** 2
    size = mean * (1 - mean) / variance - 1
    if size <= 0:
        return float(upper)
    end = float(special.betaincinv(mean * size, (1 - mean) * size, 1 - _TAIL if upper else _TAIL))
    return max(end, rate) if upper else min(end, rate)


def difference(first: Estimate, second: Estimate) -> Estimate:
    """Returns `first` minus `second`, for two systems that were measured on the same prints.

    A subject who is hard for both systems cancels out, so the interval is narrower than the two
    systems' own intervals suggest. It always reaches as far as one print could move a figure.
    """
    value, pulls = first.value - second.value, first.pulls - second.pulls
    grain = max(first.grain, second.grain)
    reach = math.sqrt(Z**2 * (pulls @ pulls) + grain**2)
    return Estimate(value, max(value - reach, -1.0), min(value + reach, 1.0), pulls, grain)


def rate_key(rate: float) -> str:
    """Formats a rate as the key that JSON files use for it, such as "0.00001"."""
    return np.format_float_positional(rate)


def estimates_of(trials: Trials, fars: Sequence[float] = FARS) -> Estimates:
    """Estimates every figure that the trials have enough impostor pairs for.

    A figure is uncertain for two reasons: other genuine pairs would fail at the same threshold,
    and other impostor pairs would put the threshold elsewhere. Each reason gives a distance to the
    end of the interval, and the two distances are added as variances are.
    """
    roc = trials.roc
    allowed = {far: count for far in fars if (count := allowed_errors(far, roc.impostor_pairs))}
    enough = min(ENOUGH_FALSE_ACCEPTS, roc.impostor_pairs // 2)
    crossing = roc.crossing_bin() + 1
    places = sorted({crossing, *map(roc.place_of, [0, enough, *allowed.values()])})
    rates = rates_at(trials, places)

    def at(place: int) -> tuple[Rate, Rate]:
        return rates[min(place, roc.place_of(enough))][0], rates[place][1]

    found = {"eer": _eer(roc, *at(crossing))}
    found["zero_fmr"] = _frr_at(roc, 0, 1 / (roc.impostor_pairs + 1), *at(roc.place_of(0)))[0]
    for far, count in allowed.items():
        frr, threshold = _frr_at(roc, count, far, *at(roc.place_of(count)))
        found[f"tar_at_far/{rate_key(far)}"] = frr.complement()
        if threshold:
            found[f"threshold_at_far/{rate_key(far)}"] = threshold
        if far in _FVC_NAMES:
            found[_FVC_NAMES[far]] = frr
    return found


def rates_at(trials: Trials, places: Sequence[int]) -> dict[int, tuple[Rate, Rate]]:
    """Returns the FAR and the FRR at some places on the trials' curve."""
    roc = trials.roc
    counts = trials.count_accepts(np.append(roc.thresholds, np.inf)[places])
    grain = grain_of(counts.mates)
    impostors, mates = counts.impostor[0], counts.genuine[0]
    return {
        place: (
            Rate.of(float(roc.far[place]), accepted, impostors, roc.impostor_pairs, 0),
            Rate.of(float(roc.frr[place]), mates - passed, mates, roc.genuine_pairs, grain),
        )
        for place, accepted, passed in zip(
            places, counts.impostor[1:], counts.genuine[1:], strict=True
        )
    }


def _eer(roc: Roc, far: Rate, frr: Rate) -> Estimate:
    """Moves each of the two curves to the ends of its interval, and sees where they then cross."""
    value, places = roc.eer, range(1, len(roc.far))

    def crossing(far_is: bool | None, frr_is: bool | None) -> float:
        def both(place: int) -> tuple[float, float]:
            accepts, rejects = float(roc.far[place]), float(roc.frr[place])
            return (
                accepts if far_is is None else far.limit(far_is, accepts),
                rejects if frr_is is None else frr.limit(frr_is, rejects),
            )

        after = 1 + bisect.bisect_left(places, True, key=lambda p: np.less_equal(*both(p)))
        if after == 1:
            return both(1)[1]
        (far_0, frr_0), (far_1, frr_1) = both(after - 1), both(min(after, places[-1]))
        gap = (far_0 - frr_0) - (far_1 - frr_1)
        return frr_0 + (far_0 - frr_0) / gap * (frr_1 - frr_0) if gap else 1.0

    by_far = [abs(crossing(upper, None) - value) for upper in (False, True)]
    by_frr = [abs(crossing(None, upper) - value) for upper in (False, True)]
    share = min(1.0, sum(by_frr) / (frr.limit(True) - frr.limit(False)))
    return _combine_errors(value, by_frr, by_far, share * frr.pulls, far.pulls, share * frr.grain)


def _frr_at(
    roc: Roc, allowed: int, target: float, far: Rate, frr: Rate
) -> tuple[Estimate, Estimate | None]:
    """Estimates the FRR and the threshold at a FAR that allows some number of false accepts."""
    total = roc.impostor_pairs
    if not far.effective_trials:
        return Estimate(frr.value, 0.0, 1.0, frr.pulls, math.inf), None
    far = replace(far, grain=1 / far.effective_trials)
    # At the true threshold, these pairs could have had from `fewest` to `most` false accepts.
    counts = range(total)
    fewest = bisect.bisect_left(counts, True, key=lambda k: far.limit(True, k / total) >= target)
    most = bisect.bisect_left(counts, True, key=lambda k: far.limit(False, k / total) > target)
    fewest, most = min(max(fewest - 1, 0), allowed), min(max(most - 1, allowed), total - 1)
    lowest, own, highest = (roc.impostor_score(count) for count in (most, allowed, fewest))
    if (excess := far.limit(True, 0) / target) > 1 and math.isfinite(highest):
        # The true threshold may lie above every impostor, so their tail is extended.
        highest += _tail_scale(roc) * math.log(excess)
    ends = [roc.frr[np.searchsorted(roc.thresholds, end, "right")] for end in (lowest, highest)]
    by_far = [abs(float(end) - frr.value) for end in ends]
    by_frr = [abs(frr.limit(upper) - frr.value) for upper in (False, True)]
    rejects = _combine_errors(frr.value, by_frr, by_far, frr.pulls, far.pulls, frr.grain)
    if not math.isfinite(lowest):
        return rejects, None
    own, highest = np.nextafter(np.array([own, highest], roc.thresholds.dtype), np.inf).tolist()
    return rejects, Estimate(own, lowest, highest, np.zeros_like(far.pulls), 0.0)


def _tail_scale(roc: Roc) -> float:
    """Returns the rise in score over which the highest impostors become e times as rare."""
    scored = roc.impostor_pairs - int(roc.impostor[0])
    top = [roc.impostor_score(count) for count in range(min(_TAIL_PAIRS + 1, scored))]
    return float(np.mean(top[:-1]) - top[-1]) if len(top) > 1 else 0.0


def _combine_errors(
    value: float,
    by_frr: list[float],
    by_far: list[float],
    genuine: np.ndarray,
    impostor: np.ndarray,
    grain: float,
) -> Estimate:
    """Adds the distances to each end that the genuine and the impostor pairs cause."""
    sizes = float(np.linalg.norm(genuine)), float(np.linalg.norm(impostor))
    correlation = float(genuine @ impostor) / math.prod(sizes) if all(sizes) else 0.0
    down, up = (
        math.sqrt(max(a**2 + b**2 + 2 * max(correlation, 0) * a * b, 0))
        for a, b in zip(by_frr, by_far, strict=True)
    )
    pulls = genuine + impostor * (sum(by_far) / (2 * Z) / sizes[1] if sizes[1] else 0)
    return Estimate(value, max(value - down, 0.0), min(value + up, 1.0), pulls, grain)


def over_folds(values: Sequence[float | None]) -> dict[str, Any]:
    """Returns the mean and deviation. A mean needs every fold's value, and a deviation two."""
    known = [value for value in values if value is not None]
    whole = len(known) == len(values)
    return {
        "mean": float(np.mean(known)) if whole else None,
        "deviation": float(np.std(known, ddof=1)) if whole and len(known) > 1 else None,
        "folds": list(values),
    }


def paired_difference(
    first: Sequence[float | None], second: Sequence[float | None], tested_per_trained: float
) -> dict[str, Any]:
    """Returns first minus second over the folds, with a 95% interval from Student's t.

    Folds share most of their training data, so their results vary less than independent ones
    would. The variance is widened for that as Nadeau and Bengio (2003) propose.
    """
    pairs = zip(first, second, strict=True)
    found = over_folds([None if a is None or b is None else a - b for a, b in pairs])
    if found["deviation"] is None:
        return found | {"interval": None}
    error = found["deviation"] * math.sqrt(1 / len(first) + tested_per_trained)
    reach = float(special.stdtrit(len(first) - 1, 0.975)) * error
    return found | {"interval": [found["mean"] - reach, found["mean"] + reach]}
