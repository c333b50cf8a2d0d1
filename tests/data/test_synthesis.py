"""Tests the generator: its fingers, their touches, the sensors and the non-prints."""

import functools

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fpvit
from fpvit.data.synthesis import non_prints, sensors, textures
from fpvit.data.synthesis.fingers import PATTERN_SHARES, draw_pattern, trace_minutiae
from fpvit.data.synthesis.generator import Generator
from fpvit.data.synthesis.impressions import KIND_SHARES, make_varied_impression
from fpvit.data.synthesis.sensors import capture
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.v1.stages import measure_period
from fpvit.prints.minutiae import BIFURCATION, ENDING, Minutiae
from fpvit.prints.minutiae_files import read_minutiae
from tests.support import finger, impression, minutiae_of, paired

CORES = {"arch": 0, "tented_arch": 1, "left_loop": 1, "right_loop": 1, "whorl": 2, "double_loop": 2}
CORES["central_pocket"] = 2

SHAPE = (96, 128)
WAVES = np.cos(2 * np.pi * textures.coordinates(SHAPE).real / 9)


@pytest.mark.parametrize("pattern", PATTERN_SHARES)
@pytest.mark.parametrize("seed", range(4))
def test_each_class_has_its_cores_and_deltas(pattern, seed):
    y, x = np.mgrid[-280:360:4, -320:320:4] + 1.5
    doubled = np.exp(2j * draw_pattern(np.random.default_rng(seed), pattern).direction(x + 1j * y))
    corners = [doubled[:-1, :-1], doubled[:-1, 1:], doubled[1:, 1:], doubled[1:, :-1]]
    index = np.rint(sum(np.angle(corners[i] / corners[i - 1]) for i in range(4)) / (2 * np.pi))
    cores, deltas = np.argwhere(index == 1), np.argwhere(index == -1)
    assert len(cores) == len(deltas) == CORES[pattern]
    if pattern in ("left_loop", "right_loop"):
        assert (deltas[0, 1] > cores[0, 1]) == (pattern == "left_loop")


def test_all_classes_are_drawn():
    rng = np.random.default_rng(0)
    assert {draw_pattern(rng).name for _ in range(200)} == set(CORES)


def test_period_and_density_are_those_of_fingers():
    assert all(7 < measure_period(finger(n).ridges, 320, 320) < 12 for n in range(8))
    assert 30 < np.mean([len(impression(n).minutiae) for n in range(8)]) < 65


@pytest.mark.parametrize(("kind", "sign"), [(ENDING, 1), (BIFURCATION, -1)])
def test_truth_on_a_pattern_with_one_minutia(kind, sign):
    y, x = np.indices((120, 120))
    local = (x - 60 + 1j * (y - 50)) * np.exp(-2j)
    traced = trace_minutiae(sign * np.cos(2 * np.pi * local.imag / 9 + np.angle(local)))
    traced = traced[np.abs(traced.position - (60 + 60j)) < 45]
    assert traced.kind.tolist() == [kind]
    assert len(paired(traced, Minutiae.from_array([60, 50, 2, kind, 1]), 6, 15)[0]) == 1


def test_impressions_share_the_minutiae_of_their_finger_only():
    def on_skin(number, index):
        made = impression(number, index)
        found = minutiae_of(made.image)
        return made.skin_at(found.position)

    def shared(first, second):
        return (np.abs(first[:, None] - second).min(1) < 4).mean()

    assert np.mean([shared(on_skin(n, 1), on_skin(n, 2)) for n in range(5)]) > 0.5
    assert np.mean([shared(on_skin(n, 1), on_skin(n + 1, 2)) for n in range(5)]) < 0.12


def test_the_ridges_follow_their_pattern():
    for made in map(finger, range(4)):
        down, across = np.gradient(made.ridges)
        normal = ndimage.gaussian_filter((across + 1j * down) ** 2, 6)[40:-40:8, 40:-40:8]
        y, x = np.mgrid[40:600:8, 40:600:8]
        along = np.exp(2j * made.pattern.direction(x + 1j * y - made.core))
        assert np.median(np.degrees(np.abs(np.angle(-normal / along)))) / 2 < 8


def test_a_finger_depends_on_neither_wear_nor_variety_and_a_print_not_on_later_ones():
    one, two = (Generator(1, 0.7, varied=True).prints(3, count) for count in (1, 2))
    assert np.array_equal(one[0].finger.relief, finger(3).relief)
    assert np.array_equal(one[0].image, two[0].image)
    assert not np.array_equal(two[0].image, two[1].image)


def test_a_print_depends_on_the_seed_and_its_numbers_alone(prints, tmp_path):
    fpvit.synthesize(tmp_path / "same", fingers=1, impressions=1, seed=7, workers=1)
    fpvit.synthesize(tmp_path / "same", fingers=2, impressions=2, seed=7, truth=True, workers=1)
    fpvit.synthesize(tmp_path / "other", fingers=1, impressions=1, seed=8)
    for name in ("000001_1.png", "000002_2.png"):
        assert (tmp_path / "same" / name).read_bytes() == (prints / name).read_bytes()
    assert (tmp_path / "other/000001_1.png").read_bytes() != (prints / "000001_1.png").read_bytes()

    with Image.open(tmp_path / "same/000001_1.png") as image:
        truth = read_minutiae(tmp_path / "same/000001_1.xyt", "xyt", image.size)
        assert len(paired(truth, minutiae_of(image))[0]) > 0.7 * len(truth)


def test_sets_are_never_mixed(prints, tmp_path):
    with pytest.raises(fpvit.InputError, match="another synthetic set"):
        fpvit.synthesize(prints, fingers=16, impressions=3, seed=8)
    (tmp_path / "000001_1.png").write_text("mine")
    with pytest.raises(fpvit.InputError, match="Choose an empty folder"):
        fpvit.synthesize(tmp_path, fingers=1, impressions=1)


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_sampling_is_scipys_bilinear_interpolation():
    rng = np.random.default_rng(0)
    planes, points = rng.random((2, 20, 30)), rng.uniform(-3, 33, (50, 2)) @ [1, 1j]
    for plane, ours in zip(planes, textures.sampled(planes, points.real, points.imag), strict=True):
        theirs = ndimage.map_coordinates(plane, [points.imag, points.real], order=1, mode="nearest")
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize(("sigma_px", "error"), [(0.4, 1e-5), ((1.7, 1.3), 0.01), (5, 0.03)])
def test_blurring_is_scipys_gaussian_filter(sigma_px, error):
    plane = textures.grain(np.random.default_rng(0), (93, 126), 3)
    theirs = ndimage.gaussian_filter(plane, sigma_px, truncate=2.5, mode="nearest")
    assert np.abs(textures.blurred(plane, sigma_px) - theirs).mean() < error


@pytest.mark.parametrize("look", sensors.LOOKS)
def test_every_look_shows_ridges_dark_and_in_place(look):
    images = [capture(0.5 + WAVES / 2, np.random.default_rng(n), look=look).image for n in range(9)]
    assert np.median([correlation(image, WAVES) for image in images]) < -0.6


def test_more_harm_hides_more_of_the_ridges_and_skin_runs_from_dry_to_wet():
    def pressed(harm):
        flat = np.ones(SHAPE, np.float32)
        return [sensors.press(WAVES, flat, harm, np.random.default_rng(n)) for n in range(30)]

    good, poor = pressed(0), pressed(1)
    clear, hidden = (np.mean([correlation(one, WAVES) for one in group]) for group in (good, poor))
    assert clear > 0.75 > hidden
    shares = [one.mean() for one in poor]
    assert min(shares) < 0.2 and max(shares) > 0.7


@pytest.mark.parametrize("kind", non_prints.KINDS)
def test_each_kind_of_non_print_follows_its_seed(kind):
    first, again, other = (
        non_prints.non_print(SHAPE, np.random.default_rng(seed), kind) for seed in (1, 1, 2)
    )
    assert first.shape == SHAPE and np.isfinite(first).all() and first.std() > 0.02
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@functools.cache
def touches(kind):
    rng = np.random.default_rng(0)
    return [make_varied_impression(finger(number), rng, 0.3, kind) for number in range(5)]


def skin_of(made):
    """The points of the image and of the finger, for a sample of the contact."""
    y, x = np.argwhere(made.contact)[::23].T
    return x + 1j * y, made.places(x, y) @ [1, 1j]


@pytest.mark.parametrize("kind", KIND_SHARES)
def test_each_kind_shows_its_finger_where_its_places_say(kind):
    likeness = []
    for made in touches(kind):
        _, skin = skin_of(made)
        ridges = ndimage.map_coordinates(made.finger.ridges, [skin.imag, skin.real], order=1)
        likeness.append(correlation(made.image[made.contact][::23], ridges))
        y, x = np.argwhere(~made.contact)[::23].T
        assert np.isnan(made.places(np.r_[x, -5], np.r_[y, 50])).all()
    assert np.median(likeness) < -0.5

    made = touches(kind)[0]
    placed = made.places(made.minutiae.x_px, made.minutiae.y_px) @ [1, 1j]
    gaps_px = np.abs(placed[:, None] - made.finger.minutiae.position).min(1)
    assert len(gaps_px) > 10 and gaps_px.max() < 0.1


def test_each_kind_shows_what_its_name_says():
    def typical(kind, measure):
        return np.median([measure(*skin_of(made), made.finger) for made in touches(kind)])

    def affine(points, skin):
        return np.linalg.lstsq(np.c_[points, points.conj(), np.ones(len(points))], skin)[0][:2]

    def stretch(points, skin, _):
        turn, shear = np.abs(affine(points, skin))
        return (turn + shear) / (turn - shear) - 1

    def twist_deg(points, skin, _):
        near = np.abs(points - points.mean()) < 50
        inner, outer = (affine(points[part], skin[part])[0] for part in (near, ~near))
        return abs(np.angle(inner / outer, deg=True))

    assert typical("rolled", lambda _, skin, __: np.ptp(skin.real)) > 440
    assert typical("tip", lambda _, skin, finger: (skin - finger.core).imag.mean()) < -50
    assert typical("side", lambda _, skin, __: abs(skin.real.mean() - 320)) > 50
    assert typical("lost_core", lambda _, skin, finger: (skin - finger.core).imag.mean()) > 90
    assert typical("stretched", stretch) > 0.12 > 2 * typical("card", stretch)
    assert typical("twisted", twist_deg) > 4 > 2 * typical("card", twist_deg)
    assert all(made.image.shape[0] > 1.5 * made.image.shape[1] for made in touches("swipe"))
    assert all(max(made.image.shape) <= 240 for made in touches("small"))


def test_a_varied_set_is_not_mixed_into_a_plain_one(tmp_path):
    fpvit.synthesize(tmp_path, fingers=1, impressions=1, varied=True, workers=1)
    with pytest.raises(fpvit.InputError, match="another synthetic set"):
        fpvit.synthesize(tmp_path, fingers=1, impressions=2, workers=1)


def test_look_alikes_share_a_subject_and_a_pattern_but_not_their_minutiae(tmp_path):
    first, second = (Generator(5, look_alikes=True).finger(number) for number in (3, 4))
    assert first.pattern == second.pattern
    # Every ridge ends at the edge of the sheet on which a finger is grown, outside any print.
    middle = first.minutiae[abs(first.minutiae.position - (320 + 320j)) < 280]
    assert len(paired(middle, second.minutiae, 6, 20)[0]) < 0.2 * len(middle)
    folder = fpvit.synthesize(tmp_path, fingers=3, impressions=1, look_alikes=True, workers=1)
    labels = [entry.label for entry in list_prints(folder, ListingOptions()).entries]
    assert [label.subject for label in labels] == ["000001", "000001", "000002"]
    assert len({label.finger for label in labels}) == 3
    with pytest.raises(fpvit.InputError):
        fpvit.synthesize(tmp_path, fingers=3, impressions=1)
