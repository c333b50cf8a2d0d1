import numpy as np
import pytest
from scipy import stats

from fpvit.evaluation.fusion import equal_fusion, fit_fusion
from fpvit.evaluation.intervals import over_folds, paired_difference
from fpvit.evaluation.trials import every_pair
from fpvit.evaluation.verification import roc_of_scores

FINGERS = np.arange(300) // 6
FIRST, SECOND = every_pair(300)
SAME = FINGERS[FIRST] == FINGERS[SECOND]


def system(separation, seed):
    return np.random.default_rng(seed).normal(size=(300, 300))[FIRST, SECOND] + separation * SAME


def test_weights_are_the_optimum_for_normal_scores_on_any_scale():
    """For independent noise of one size, that is in proportion to the separations."""
    scores = [system(1, 0), 50 * system(2, 1) + 700, system(0, 2) / 100]
    slopes = np.multiply(fit_fusion(scores, FINGERS).raw_weights, [1, 50, 0.01])
    np.testing.assert_allclose(slopes / slopes.sum(), [1 / 3, 2 / 3, 0], atol=0.04)
    unseen = [system(1, 3), 50 * system(2, 4) + 700, system(0, 5) / 100]
    eer = roc_of_scores(fit_fusion(scores, FINGERS)(unseen), SAME).eer
    assert eer == pytest.approx(stats.norm.sf(5**0.5 / 2), abs=0.02)


def test_raw_weights_order_the_pairs_as_the_fusion_does():
    scores = [system(3, 0), 9 * system(2, 1) - 4]
    fusion = fit_fusion(scores, FINGERS)
    raw = np.tensordot(fusion.raw_weights, scores, 1)
    assert np.corrcoef(raw, fusion(scores))[0, 1] == pytest.approx(1)


def test_perfect_misleading_and_constant_systems():
    perfect = fit_fusion([system(40, 0), system(40, 1)], FINGERS)
    assert perfect.weights == pytest.approx([0.5, 0.5], abs=0.02)
    scores = [system(3, 0), system(-3, 1), np.zeros(SAME.shape)]
    fusion = fit_fusion(scores, FINGERS)
    assert 0 < fusion.weights[1] < 0.01
    assert np.isfinite(fusion(scores)).all()


def test_a_pair_fails_only_if_every_system_fails_on_it():
    first, second = system(3, 0), system(3, 1)
    first[FIRST < 2] = second[FIRST == 0] = -np.inf
    fusion = equal_fusion([first, second])
    fused = fusion([first, second])
    assert (np.isneginf(fused) == (FIRST == 0)).all()
    assert fit_fusion([first, second], FINGERS).weights == pytest.approx([0.5, 0.5], abs=0.1)


def test_the_interval_is_scipys_paired_one_widened_for_shared_training_data():
    first, second = np.random.default_rng(0).random((2, 5)).tolist()
    plain = stats.ttest_rel(first, second).confidence_interval()
    assert paired_difference(first, second, 0)["interval"] == pytest.approx(list(plain))
    wide = paired_difference(first, second, 1 / 8)["interval"]
    assert np.ptp(wide) / np.ptp(plain) == pytest.approx((1 + 5 / 8) ** 0.5)


def test_one_fold_has_no_spread_and_a_gap_no_mean():
    assert over_folds([1.0, 2.0, 3.0]) == {"mean": 2, "deviation": 1, "folds": [1, 2, 3]}
    assert over_folds([1.0, None])["mean"] is None
    assert paired_difference([3.0], [1.0], 0.1) == over_folds([2.0]) | {"interval": None}


def test_where_one_system_fails_the_other_decides_as_it_would_alone():
    first, second = system(4, 0), system(4, 1)
    first[FIRST < 30] = -np.inf
    fused = equal_fusion([first, second])([first, second])
    half, rates = np.isneginf(first), []
    for scores in (fused, second):
        accepted = scores >= roc_of_scores(scores, SAME).threshold_at(0.01)
        rates.append([accepted[half & kind].mean() for kind in (SAME, ~SAME)])
    assert rates[0][0] == pytest.approx(rates[1][0], abs=0.04)
    assert rates[0][1] == pytest.approx(0.01, abs=0.005)
