import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import fpvit
from fpvit.data.synthesis.fingers import PATTERN_SHARES, draw_pattern, trace_minutiae
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.v1.stages import measure_period
from fpvit.prints.minutiae import BIFURCATION, ENDING, Minutiae
from fpvit.prints.minutiae_files import read_minutiae
from tests.support import finger, impression, minutiae_of, paired

CORES = {"arch": 0, "tented_arch": 1, "left_loop": 1, "right_loop": 1, "whorl": 2, "double_loop": 2}
CORES["central_pocket"] = 2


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
