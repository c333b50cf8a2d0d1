"""Thresholds at any rate, and decisions on pairs with little or doubtful evidence."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
from PIL import Image

import fpvit
from fpvit.inference.decisions import AdjustedScore, simes_thresholds, threshold_at
from fpvit.matching.features import LocalFeatures, extent_of, likely_stretches, period_gap, shrunk
from fpvit.prints.canvas import Canvas
from fpvit.prints.minutiae import FAINT
from tests.benchmarks import evidence
from tests.support import impression

NORMAL = {f"{far:f}": NormalDist().inv_cdf(1 - far) for far in (0.1, 0.01, 0.001, 0.0001)}


@pytest.fixture(scope="module")
def model():
    return fpvit.load(workers=1)


def features(template):
    return LocalFeatures.of([template.local], template.model.canvas)


def test_a_score_reaches_its_threshold_just_when_the_normalised_score_does():
    rng = np.random.default_rng(0)
    for score, doubt, allowance, usual in rng.uniform([0, 0, 1, 0.1], [1, 0.5, 1.5, 0.4], (500, 4)):
        adjusted = AdjustedScore(score, score - doubt, allowance)
        assert (score >= adjusted.threshold(usual)) == (adjusted.normalised >= usual)


def test_whole_prints_get_the_models_threshold_and_tips_a_higher_one():
    model = fpvit.load("v2", workers=1)
    images = [impression(0, index).image for index in (1, 2)]
    usual = model.thresholds["rerank"]["0.001"]
    assert model.compare(*images).threshold == usual
    tips = [image[40:140, 70:290] for image in images]
    result = model.compare(*tips)
    assert result.threshold > 1.1 * usual
    assert result.score == pytest.approx(model.score(tips, rerank=True).scores[0, 1], abs=1e-5)
    assert model.compare(*model.template(tips)).threshold == pytest.approx(result.threshold)
    failed = model.embed([images[0], *tips]).failed
    assert len(failed) == 2 and all(why.startswith("too small") for why in failed.values())


def test_the_extent_of_a_rectangle_of_straight_ridges():
    mask, field = np.zeros((1, 56, 56), np.uint8), np.full((1, 56, 56, 3), 40, np.uint8)
    mask[0, :20, :30] = 1
    minutiae = np.full((1, 14, 4), 50, np.float32)
    minutiae[0, :2, 0] = -5, 230  # These two lie outside the canvas.
    arrays = Canvas(mask=mask, ridge_field=field, minutiae=minutiae)
    extent = extent_of(arrays | {"present": np.ones((1, 14), bool)}, scale=0.5)
    np.testing.assert_allclose(np.ravel(extent), [160 * 240, 1, 160 * 240 / 48_000], rtol=1e-5)


@pytest.mark.parametrize("stretch", [(1.4, 1.4), (1.0, 1.6), (1.25, 1.0)])
def test_a_stretched_print_matches_its_mate_and_no_other_finger(model, stretch, caplog):
    image = impression(2).image
    size = np.rint(np.array(image.shape[::-1]) * stretch).astype(int)
    stretched = model.template(np.asarray(Image.fromarray(image).resize(size, Image.BICUBIC)))
    assert model.compare(stretched, impression(2, 2).image).match
    assert not any(model.compare(stretched, impression(n).image) for n in (0, 1, 3))
    # Shrinking the features gives what the front end finds in the image that was not stretched.
    ours = shrunk(features(stretched), [stretch], front_end=2).canvases
    theirs = features(model.template(image)).canvases
    frequencies = [one["ridge_field"][..., 2][one["mask"] > 0].mean() for one in (ours, theirs)]
    assert frequencies[0] == pytest.approx(frequencies[1], rel=0.04)


@pytest.mark.filterwarnings("error")
def test_a_template_with_no_minutiae_in_its_window_matches_no_stranger(model):
    whole = model.template(impression(0).image)
    empty = replace(whole, local=replace(whole.local, minutiae=whole.local.minutiae[:0]))
    assert not model.compare(empty, model.template(impression(1).image))


def test_a_front_end_without_a_measured_gain_shrinks_nothing(model):
    fine = features(model.template(impression(0).image))
    coarse = replace(fine, canvases=fine.canvases | {"ridge_field": fine.canvases.ridge_field // 2})
    assert period_gap(coarse, fine, front_end=1) == pytest.approx(np.log(2), abs=0.02)
    assert not likely_stretches(coarse, period_gap(coarse, fine, front_end=99))


def test_a_trace_gives_no_match_and_its_marks_survive_in_a_template(model):
    own, last = impression(4).image, impression(5).image
    both = evidence.over_trace(own, last, 0.3, (0, 190))
    assert model.score([both, last], rerank=True).scores[0, 1] > 0.3
    template = model.template(both)
    assert (template.local["minutiae"][:, 3] >= FAINT).sum() >= 8
    for probe in (both, template):
        assert model.compare(probe, own).match and not model.compare(probe, last).match


@pytest.mark.slow
def test_the_stated_rate_holds_among_real_tips_and_beside_traces(model, real_data):
    images, fingers = evidence.labelled(real_data / "fcj2020", 150)
    tips = evidence.usable_templates(model, list(map(evidence.tip(150), images)), fingers)
    assert len(tips[0]) >= 149
    for rerank in (True, False):
        assert evidence.rates(model, *tips, rerank=rerank)[0] <= 0.002
    strangers, owners = evidence.beside_traces(model, images, fingers, 0.3, 30)
    assert strangers == 0 and owners >= 29


@pytest.mark.slow
def test_the_stated_rate_holds_for_files_of_few_minutiae(model, real_data):
    files = sorted((real_data / "peers/nbis_xyt/FVC2002_DB1_B").glob("*.xyt"))
    cut = [evidence.central_minutiae(file, 5 + n % 16) for n, file in enumerate(files)]
    far, tar = evidence.rates(model, cut, [file.stem[:3] for file in files])
    assert far <= 0.002 and tar > 0.1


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
