import numpy as np
import pytest
from scipy import stats

from fpvit.evaluation.calibrate import (
    Limits,
    supported_thresholds,
    tail_thresholds,
    threshold_limits,
)
from fpvit.evaluation.trials import ListedTrials, Owners

RATES = np.array([1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6])


def true_rates(law, pairs):
    """The rate that each threshold really has, over the stated one, for 200 samples."""
    samples = law.rvs(size=(200, pairs), random_state=np.random.default_rng(0))
    return law.sf([tail_thresholds(scores, RATES) for scores in samples]) / RATES


def test_an_exponential_tail_is_extrapolated_to_its_true_rates():
    assert np.median(true_rates(stats.expon(), 20_000), axis=0) == pytest.approx(1, rel=0.3)


def test_a_normal_tail_gets_thresholds_on_the_safe_side():
    assert (np.percentile(true_rates(stats.norm(), 20_000), 90, axis=0) < 1.5).all()


@pytest.mark.parametrize("pairs", [100, 1400, 30_000])
def test_thresholds_rise_and_keep_their_rate_on_the_given_scores(pairs):
    scores = np.random.default_rng(pairs).standard_t(3, pairs)
    found = tail_thresholds(scores, RATES)
    assert (np.diff(found) >= 0).all()
    assert ((scores[:, None] > found).mean(0) <= RATES).all()


def impostors_of(people, rng):
    """Each person's scores are shifted, so the scores of all mankind are standard normal."""
    fingers = np.arange(16 * people) // 4
    shift = rng.normal(0, 0.3, people)[fingers // 4]
    noise = rng.normal(0, (1 - 2 * 0.3**2) ** 0.5, (len(fingers),) * 2)
    trials = ListedTrials.of_matrix(
        Owners.of(fingers, fingers // 4), shift[:, None] + shift + noise
    )
    return trials.where(~trials.genuine)


@pytest.mark.parametrize("people", [3, 6])
def test_the_upper_limit_holds_for_other_people_where_the_estimate_does_not(people):
    rng = np.random.default_rng(people)
    limits = np.array([threshold_limits(impostors_of(people, rng), RATES) for _ in range(200)])
    estimate, upper = (stats.norm.sf(limits) > RATES).mean(0)
    assert estimate[:2].min() > 0.3 and upper.max() < 0.1


def test_the_margin_shrinks_with_more_people():
    rng = np.random.default_rng(0)
    few, many = (
        np.mean([threshold_limits(impostors_of(people, rng), RATES[:2]) for _ in range(8)], axis=0)
        for people in (4, 30)
    )
    assert (many[1] - many[0] < (few[1] - few[0]) / 2).all()


@pytest.mark.parametrize(
    ("before", "people", "expected"),
    [
        ([np.nan] * 3, 6, [2, 4, 6]),
        ([0, 0, 0], 6, [1, 3, 5]),
        ([1.5, 3.5, np.nan], 1000, [1.5, 3.5, 6]),
        ([7, 8, 9], 8, [7, 8, 9]),
        ([7, 8, 9], 25, [2, 4, 9]),
        ([7, 8, 9], 78, [2, 4, 6]),
    ],
)
def test_any_people_raise_a_threshold_and_only_many_lower_it(before, people, expected):
    limits = Limits(np.array([1, 3, 5]), np.array([2, 4, 6]))
    assert supported_thresholds(limits, RATES[:3], people, np.array(before)).tolist() == expected
