import numpy as np
import pytest
from scipy import stats

import fpvit
from fpvit.evaluation.intervals import Rate, Z, difference, estimates_of, rates_at
from fpvit.evaluation.trials import ListedTrials, Owners
from tests.benchmarks import coverage


def scores_of(fingers, seed, margin=2.5):
    noise = np.random.default_rng(seed).normal(size=(len(fingers), len(fingers)))
    return (noise + noise.T) / 2**0.5 + margin * (fingers[:, None] == fingers)


@pytest.mark.parametrize("seed", range(3))
def test_the_variance_is_that_of_really_leaving_out_each_subject(seed):
    fingers = np.random.default_rng(seed).permutation(np.arange(90) % 30)
    subjects = fingers % 7
    trials = ListedTrials.of_matrix(Owners.of(fingers, subjects), scores_of(fingers, seed))
    place = trials.roc.crossing_bin()
    threshold, left_out = trials.roc.thresholds[place], []
    for subject in range(7):
        rest = (subjects[trials.first] != subject) & (subjects[trials.second] != subject)
        accepted, genuine = trials.scores[rest] >= threshold, trials.genuine[rest]
        left_out.append([accepted[~genuine].mean(), 1 - accepted[genuine].mean()])
    variances = 6 * np.var(left_out, axis=0) * (stats.t(6).isf(0.025) / Z) ** 2
    found = [rate.pulls @ rate.pulls for rate in rates_at(trials, [place])[place]]
    assert found == pytest.approx(variances)


@pytest.mark.parametrize("errors", [0, 1, 5, 100, 1000])
def test_independent_trials_get_the_interval_of_clopper_and_pearson(errors):
    each = (np.arange(1000) < errors).astype(int)
    found = Rate.of(errors / 1000, each, np.ones(1000, int), 1000, 0).estimate()
    expected = stats.binomtest(errors, 1000).proportion_ci(method="exact")
    assert found.interval == pytest.approx(list(expected), rel=0.02)


def test_copies_of_each_print_leave_the_variance_as_it_was():
    """A variance that took the pairs for independent would shrink to a ninth."""
    fingers = np.arange(160) // 4
    matrix, found = scores_of(fingers, 0), []
    for again in (np.arange(160), np.arange(160).repeat(3)):
        trials = ListedTrials.of_matrix(Owners.of(fingers[again]), matrix[np.ix_(again, again)])
        trials = trials.where(again[trials.first] != again[trials.second])
        (rates,) = rates_at(trials, [trials.roc.crossing_bin()]).values()
        found.append([rate.pulls @ rate.pulls for rate in rates])
    assert found[1] == pytest.approx(found[0])


def test_a_difference_is_paired():
    fingers = np.arange(400) // 4
    matrix = scores_of(fingers, 0)
    better = matrix + 0.25 * (fingers[:, None] == fingers)
    both = (ListedTrials.of_matrix(Owners.of(fingers), one) for one in (matrix, better))
    first, second = (estimates_of(trials)["eer"] for trials in both)
    assert second.high > first.low, "the systems' own intervals overlap"
    assert np.ptp(difference(first, second).interval) < np.ptp(first.interval)
    assert difference(first, second).low > 0
    assert difference(first, first).low < 0 < difference(first, first).high


@pytest.mark.parametrize(("people", "resampled"), [(10, "subjects"), (2, "fingers")])
def test_subjects_are_resampled_if_there_are_enough(people, resampled):
    fingers = np.arange(40) // 2
    entry = fpvit.evaluate_embeddings(np.eye(20)[fingers], fingers, subjects=fingers % people)
    entry = entry.metrics()
    assert entry["resampled"] == resampled
    # Twenty pairs with no error cannot show that errors are rarer than about one in six.
    assert entry["eer"] == entry["intervals"]["eer"][0] == 0
    assert entry["intervals"]["zero_fmr"][1] > 0.15


@pytest.mark.parametrize("name", ["10 fingers x 8, a weak system", "25 subjects x 4 fingers x 2"])
def test_the_intervals_hold_the_truth_in_a_simulation(name):
    """With true coverage of 95%, 100 repeats fall below 89% less than once in 200 times."""
    design = coverage.DESIGNS[name]
    found = coverage.simulate(design, 100, coverage.truths(design.margin, 150_000))
    for key, rows in found.items():
        truth, value, low, high = rows.T
        assert np.mean((low <= truth) & (truth <= high)) >= 0.89, key
        assert np.mean(high - low) < 3 * np.ptp(np.percentile(value, [2.5, 97.5])), key
