"""Screening on synthetic images, for both front ends."""

import re

import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology

import fpvit
from fpvit.data.synthesis import non_prints
from fpvit.front_ends import other_fingers
from fpvit.front_ends.other_fingers import may_show_several_fingers, shows_several_fingers
from fpvit.front_ends.screening import passes
from fpvit.front_ends.v2 import findings, survey
from fpvit.front_ends.v2.grids import maximum_around
from fpvit.front_ends.v2.operations import NumpyOperations
from fpvit.front_ends.v2.single_print import Evidence, evidence_of, look_at
from fpvit.matching.features import used_minutiae
from fpvit.prints.minutiae import ON_WINDOW_EDGE
from fpvit.prints.scans import Notice
from tests.front_ends.support import (
    FRONT_ENDS,
    behind_window,
    on_paper,
    outcome_of,
    resized,
    window_depth,
)
from tests.support import canvas_parts, impression, minutiae_of

both = pytest.mark.parametrize("front_end", FRONT_ENDS)


@both
def test_an_ordinary_print_passes_on_one_survey(front_end, grey, monkeypatch):
    surveys, real = [], survey.survey
    monkeypatch.setattr(survey, "survey", lambda *given: surveys.append(1) or real(*given))
    outcome = outcome_of(grey, front_end, ppi=500)
    assert (outcome.failure, outcome.notices, len(surveys)) == ("", (), 1)
    assert outcome.quality == pytest.approx(look_at(grey / np.float32(255)).grade)
    assert 50 < outcome.quality <= 100


@pytest.mark.parametrize("number", range(4))
def test_screening_changes_nothing_in_an_ordinary_canvas(number):
    screened = outcome_of(impression(number).image).product
    for name, plain in canvas_parts(number).items():
        np.testing.assert_allclose(screened[name], plain, atol=1e-3)


@both
def test_only_a_tiny_print_is_refused_and_the_flag_lets_it_in(front_end, grey):
    assert outcome_of(grey[140:290, 110:260], front_end, ppi=500).notices == ()
    fragment = np.pad(grey[170:250, 145:225], 40, constant_values=int(np.median(grey[:8])))
    refused = outcome_of(fragment, front_end, ppi=500)
    assert refused.product is None and "--allow-unusable" in refused.failure
    assert refused.failure.startswith("too small: it shows less than 21 square mm")
    faint = np.rint(240 - 0.04 * (240 - grey.astype(float))).astype(np.uint8)
    assert outcome_of(faint, 2).failure.startswith("too faint: its ridges are as pale as the trace")
    allowed = outcome_of(faint, 2, ppi=500, allow_unusable=True)
    assert allowed.product is not None and allowed.quality == 0
    assert "too faint" in allowed.notices[-1]
    assert outcome_of(fpvit.Fingerprint(faint, allow_unusable=True), 2).product


def test_a_dark_image_with_few_grey_levels_is_no_trace(grey):
    assert outcome_of(grey // 16, 2).failure == ""


@both
@pytest.mark.parametrize("shape", [(52, 103), (80, 64)])
def test_the_frame_of_a_tiny_sensor_is_too_small_an_image(front_end, shape, grey):
    for frame in (grey[170:, 130:], np.random.default_rng(0).integers(256, size=grey.shape)):
        failure = outcome_of(frame[: shape[0], : shape[1]].astype(np.uint8), front_end).failure
        assert failure.startswith("too small: the image covers only")


@both
def test_a_print_that_is_mostly_a_smear_is_too_faint(front_end):
    made = impression(1)
    rng, clear = np.random.default_rng(0), np.zeros(made.image.shape)
    clear[165:255, 140:230] = 1
    mottle = ndimage.gaussian_filter(rng.normal(0, 25, clear.shape), 1.2) * made.contact
    smear = ndimage.gaussian_filter(made.image.astype(float), 6) + mottle
    share = ndimage.gaussian_filter(clear, 5)
    image = (share * made.image + (1 - share) * smear).clip(0, 255).astype(np.uint8)
    assert outcome_of(image, front_end).failure.startswith("too faint or smudged")


@pytest.mark.parametrize("kind", non_prints.KINDS)
def test_no_kind_of_non_print_is_accepted(kind):
    rng = np.random.default_rng(3)
    for front_end in FRONT_ENDS:
        pattern = non_prints.non_print((256, 256), rng, kind)
        image = (128 - 90 * pattern + rng.normal(0, 4, pattern.shape)).clip(0, 255)
        outcome = outcome_of(image.astype(np.uint8), front_end)
        assert outcome.product is None and "suggest" not in outcome.failure


@both
def test_two_fingers_are_several_but_a_sliver_or_a_crease_makes_no_second(front_end):
    first, second = (on_paper(impression(number).image) for number in (0, 1))
    assert outcome_of(np.hstack([first, second]), front_end).failure.startswith("several fingers")
    touching = np.hstack([first[:, :290], second[:, 80:]])
    assert outcome_of(touching, front_end).failure.startswith("several fingers")
    assert outcome_of(np.hstack([first, second[:, :130]]), front_end).failure == ""
    creased = first.copy()
    creased[195:225] = 240
    assert outcome_of(creased, front_end).failure == ""


def is_several(evidence):
    """Gives the verdict on which fpvit and its graphs agree."""
    verdict = shows_several_fingers(evidence)
    assert may_show_several_fingers(NumpyOperations({}), evidence) == verdict
    return verdict


def test_the_sagging_sides_of_a_rolled_whorl_are_no_further_fingers():
    y, x = 4.0 * np.indices((160, 200))
    z = x + 1j * y
    # By the model of Sherlock and Monro, two cores lie between two deltas.
    doubled = -np.exp(1j * np.angle((z - 400 - 250j) * (z - 410 - 330j)))
    doubled /= np.exp(1j * np.angle((z - 200 - 450j) * (z - 610 - 450j)))
    for side in (60, 740):
        near = np.exp(-(np.abs(z - side - 330j) ** 2) / 90**2)
        doubled = (1 - near) * doubled + near * -np.exp(2j * np.arctan((side - x) / 25))
    flow = np.stack([doubled.real, doubled.imag], -1) / np.abs(doubled)[..., None]
    whole = np.ones((160, 200, 1), np.float32)
    one = Evidence(*[0] * len(Evidence._fields))._replace(touched=whole, flow=flow, ridged_px=5e5)
    assert not is_several(one)


def test_the_two_loops_of_a_long_whorl_are_one_finger():
    y, x = 4.0 * np.indices((136, 96))
    from_axis = x - 192 + 1j * (y - y.clip(160, 390))
    doubled, whole = np.exp(2j * np.angle(from_axis)), np.ones((136, 96, 1), np.float32)
    flow = np.stack([doubled.real, doubled.imag], -1)
    one = Evidence(*[0] * len(Evidence._fields))._replace(touched=whole, flow=flow, ridged_px=2e5)
    assert not is_several(one)
    assert is_several(one._replace(touched=np.hstack([whole] * 2), flow=np.hstack([flow] * 2)))


@pytest.mark.parametrize("true_ppi", [160, 250, 330, 750, 1000])
def test_a_wrong_resolution_is_named_with_the_likely_one(true_ppi, grey):
    for front_end in FRONT_ENDS if true_ppi < 1000 else [2]:
        outcome = outcome_of(resized(grey, true_ppi / 500), front_end)
        said = " ".join([outcome.failure, *outcome.notices])
        found = re.search(r"at 500 ppi \(assumed\), but its ridges suggest about (\d+) ppi", said)
        assert found and int(found[1]) == pytest.approx(true_ppi, rel=0.15), said
        assert (f"--ppi {found[1]}" if true_ppi > 200 else "scan the finger at 500 ppi") in said
        assert Notice.COARSE_RIDGES not in said and Notice.FINE_RIDGES not in said


def test_the_true_resolution_raises_no_doubt(grey):
    for ppi in (300, 700):
        outcome = outcome_of(resized(grey, ppi / 500), ppi=ppi)
        assert (outcome.failure, outcome.notices) == ("", ())


def test_front_end_2_gives_the_notices_of_front_end_1(grey):
    assert outcome_of(grey, 2).notices == (Notice.ASSUMED_PPI,)
    assert outcome_of(255 - grey, 2, ppi=500).notices == (Notice.INVERTED,)
    skin = (np.array([225, 170, 145]) * (0.5 + 0.5 * grey[..., None] / 255)).astype(np.uint8)
    assert outcome_of(skin, 2, ppi=500).notices == (Notice.PHOTO,)


@pytest.mark.parametrize("number", [0, 2])
def test_the_matcher_gets_no_minutiae_of_a_windows_edge_and_the_network_gets_all(number):
    image = behind_window(impression(number).image)
    parts, found = outcome_of(image).product, minutiae_of(image)
    depth_px = window_depth(image.shape)[found.y_px.astype(int), found.x_px.astype(int)]
    is_marked = parts["minutiae"][:, 3] == ON_WINDOW_EDGE
    assert len(is_marked) == len(found) and (depth_px < 8).sum() >= 8
    assert is_marked[depth_px < 8].all() and not is_marked[depth_px > 28].any()
    assert len(used_minutiae(parts, fpvit.CanvasSettings())) <= (~is_marked).sum()


def test_the_plain_checks_do_not_depend_on_the_padding_or_the_batch(grey):
    images = grey[100:300, 90:290] / np.float32(255), grey[150:200, 100:250] / np.float32(255)
    ops, batch = NumpyOperations(), zip(*(findings.padded(i, 256) for i in images), strict=True)
    together = evidence_of(ops, findings.assess(ops, *map(np.concatenate, batch)))
    assert passes(together).tolist() == [True, False]
    for row, alone in enumerate(map(look_at, images)):
        np.testing.assert_allclose([sums[row] for sums in together[6:]], alone[6:], rtol=1e-3)


def shapes(seed, count=60):
    """Yields blobs with holes, bays and necks, and a rim of empty cells."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        noise = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 45, 2)), rng.uniform(0, 8))
        yield np.pad(noise > np.quantile(noise, rng.uniform(0, 0.6)), 1)


@pytest.mark.parametrize("seed", range(3))
def test_maxima_holes_and_depths_are_scipys(seed):
    for reach, shape in enumerate(shapes(seed)):
        depths = ndimage.distance_transform_edt(shape)
        np.testing.assert_array_equal(other_fingers.depths(shape), depths)
        filled = ndimage.binary_fill_holes(shape)
        np.testing.assert_array_equal(other_fingers.without_holes(shape), filled)
        expected = ndimage.maximum_filter(depths, 2 * (reach % 5) + 1)
        np.testing.assert_array_equal(maximum_around(depths, reach % 5), expected)


def test_one_hill_is_one_plateau_after_a_reconstruction():
    verdicts = []
    for shape in shapes(0, 300):
        heights = 16 * ndimage.distance_transform_edt(shape)
        if heights.max() >= 60 + 24:
            levelled = morphology.reconstruction(heights - 24, heights)
            peaks = morphology.local_maxima(levelled) & (heights >= 60)
            count = ndimage.label(peaks, np.ones((3, 3)))[1]
            verdicts.append((other_fingers.is_one_hill(heights, 60, 24), count == 1))
    assert {(True, True), (False, False)} <= set(verdicts) and (True, False) not in verdicts
    assert verdicts.count((False, True)) < 0.05 * len(verdicts)


def test_a_graph_finds_several_fingers_wherever_fpvit_does():
    rng, verdicts = np.random.default_rng(0), []
    for shape in shapes(1, 120):
        touched = np.float32(shape.repeat(4, 0).repeat(4, 1))[..., None]
        flow = ndimage.gaussian_filter(rng.normal(size=(*touched.shape[:2], 2)), (14, 14, 0))
        flow = np.float32(flow / np.linalg.norm(flow, axis=-1, keepdims=True)) * touched
        one = Evidence(*[0] * len(Evidence._fields))
        one = one._replace(touched=touched, flow=flow, ridged_px=16 * touched.sum())
        scale = rng.uniform(1, 1.5)
        ours = shows_several_fingers(one, scale)
        theirs = may_show_several_fingers(NumpyOperations({}), one, scale)
        if ours != theirs:  # That takes a second lobe, which fpvit finds too small or straight.
            heights = 16 * scale * ndimage.distance_transform_edt(ndimage.binary_fill_holes(shape))
            assert theirs and not other_fingers.is_one_hill(heights, 60, 24)
        verdicts.append(theirs)
    assert 20 < sum(verdicts) < 40
