import shutil

import numpy as np
import pytest
from scipy import stats

import fpvit
from fpvit.evaluation.calibrate import (
    Limits,
    _thresholds,
    supported_thresholds,
    tail_thresholds,
    threshold_limits,
)
from fpvit.evaluation.trials import ListedTrials, Owners
from fpvit.inference.model import load_model


@pytest.mark.slow
def test_each_threshold_keeps_its_rate_with_a_margin(prints, shards, run, tmp_path, caplog):
    model = fpvit.calibrate(shards.path, tmp_path / "model", run, cautious=False)
    assert "was trained on" in caplog.text
    calibration = load_model(model).calibration
    assert calibration.source["impostor_pairs"] == 1080
    others = np.triu(np.arange(48)[:, None] // 3 != np.arange(48) // 3)
    for mode, rerank in (("embedding", False), ("rerank", True)):
        impostors = np.sort(fpvit.score(prints, model, rerank=rerank).scores[others])
        measured = {"0.1": impostors[-109], "0.01": impostors[-11], "0.001": impostors[-2]}
        assert calibration.thresholds[mode].keys() == measured.keys()
        for far, threshold in calibration.thresholds[mode].items():
            assert 0 < threshold - measured[far] < 3 * impostors.std()


@pytest.mark.slow
def test_wrong_labels_and_copies_are_named_and_barely_move_a_threshold(prints, tmp_path, caplog):
    def calibrated(data, out):
        return load_model(fpvit.calibrate(data, tmp_path / out, "v2", workers=1)).calibration

    clean, packaged = calibrated(prints, "clean"), load_model("v2").calibration
    assert "left out" not in caplog.text and clean.cosine_share == packaged.cosine_share
    wrong = tmp_path / "wrong"
    shutil.copytree(prints, wrong, ignore=shutil.ignore_patterns("*.json"))
    (wrong / "000001_3.png").rename(wrong / "000002_9.png")
    (wrong / "000003_3.png").rename(wrong / "000099_1.png")
    shutil.copy(wrong / "000004_1.png", wrong / "000004_9.png")
    shutil.copy(wrong / "000006_1.png", wrong / "000005_9.png")
    found = calibrated(wrong, "found")
    assert "4 print(s) are left out" in caplog.text and found.source["prints"] == 46
    assert "000004_9 is a copy of 000004_1" in caplog.text
    for name, mate in (("000002_9", "000001"), ("000099_1", "000003"), ("000005_9", "000006")):
        assert f"{name} is filed under {name[:6]}, but matches {mate}" in caplog.text
    for way, thresholds in found.thresholds.items():
        assert thresholds == pytest.approx(clean.thresholds[way], rel=0.1, abs=0.01)
        assert thresholds["0.001"] >= packaged.thresholds[way]["0.001"]


def test_too_few_pairs_are_refused(tmp_path):
    few = fpvit.synthesize(tmp_path / "few", fingers=2, impressions=2)
    with pytest.raises(fpvit.InputError, match="4 impostor and 2 genuine"):
        fpvit.calibrate(few, tmp_path / "out")


def test_cautious_thresholds_also_hold_among_the_fingers_of_one_person():
    rng, fingers = np.random.default_rng(0), np.arange(200) // 2
    subjects = fingers // 10
    scores = rng.normal(0.2 * (subjects[:, None] == subjects), 0.05)
    trials = ListedTrials.of_matrix(Owners.of(fingers, subjects), scores)
    found, plain = (_thresholds(trials, 10, {}, cautious) for cautious in (True, False))
    for rate, threshold in found.items():
        assert stats.norm(0.2, 0.05).sf(threshold) <= float(rate)
    assert min(map(float, found)) == 1e-6 and min(map(float, plain)) == 1e-4
    assert plain["0.1"] < 0.2 < found["0.1"]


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
