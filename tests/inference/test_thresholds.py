from statistics import NormalDist

import numpy as np
import pytest

import fpvit
from fpvit.inference.decisions import simes_thresholds, threshold_at

NORMAL = {f"{far:f}": NormalDist().inv_cdf(1 - far) for far in (0.1, 0.01, 0.001, 0.0001)}


def test_a_rate_between_two_stored_ones_gets_the_threshold_of_normal_scores():
    assert threshold_at(NORMAL, None) == NORMAL["0.001000"]
    for far in (0.0001, 0.0003, 0.002, 0.1):
        assert threshold_at(NORMAL, far) == pytest.approx(NormalDist().inv_cdf(1 - far))
    for far in (0.00009, 0.2):
        with pytest.raises(fpvit.InputError, match=r"only for rates from 0\.0001 to 0\.1"):
            threshold_at(NORMAL, far)


@pytest.mark.parametrize("correlation", [0, 0.5, 1])
@pytest.mark.parametrize("pairs", [1, 3, 10])
def test_impostors_pass_at_the_stated_rate_however_many_prints_they_give(pairs, correlation):
    rng, thresholds = np.random.default_rng(0), simes_thresholds(NORMAL, 0.01, pairs)
    shared, own = rng.normal(size=(100_000, 1)), rng.normal(size=(100_000, pairs))
    scores = correlation**0.5 * shared + (1 - correlation) ** 0.5 * own
    accepted = (-np.sort(-scores, axis=1) >= thresholds).any(1).mean()
    assert 0.007 < accepted < 0.011


@pytest.mark.parametrize("pairs", [20, 196, 5000])
def test_many_pairs_never_loosen_the_rate(pairs):
    thresholds = simes_thresholds(NORMAL, None, pairs)
    assert min(thresholds) == threshold_at(NORMAL, 0.001)  # A repeated print needs this.
    assert thresholds[0] == pytest.approx(NormalDist().inv_cdf(1 - 0.001 / pairs))
    assert simes_thresholds({"0.001": 3.0}, None, pairs)[-2:] == [np.inf, 3.0]
