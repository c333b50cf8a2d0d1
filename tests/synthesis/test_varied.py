"""The varied generator: skin, sensors, clutter and non-prints."""

import numpy as np
import pytest
from scipy import ndimage

import fpvit
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.synthesis import non_prints, sensors, skin, textures
from fpvit.synthesis.captures import capture
from fpvit.synthesis.generator import Generator
from tests.support import paired

SHAPE = (96, 128)
WAVES = np.cos(2 * np.pi * textures.coordinates(SHAPE).real / 9)


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def test_sampling_is_scipys_bilinear_interpolation():
    rng = np.random.default_rng(0)
    planes, points = rng.random((2, 20, 30)), rng.uniform(-3, 33, (50, 2)) @ [1, 1j]
    for plane, ours in zip(planes, textures.sampled(planes, points), strict=True):
        theirs = ndimage.map_coordinates(plane, [points.imag, points.real], order=1, mode="nearest")
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize("look", sensors.LOOKS)
def test_every_look_shows_ridges_dark_and_in_place(look):
    images = [capture(0.5 + WAVES / 2, np.random.default_rng(n), look=look).image for n in range(9)]
    assert np.median([correlation(image, WAVES) for image in images]) < -0.6


def test_more_harm_hides_more_of_the_ridges_and_skin_runs_from_dry_to_wet():
    def pressed(harm):
        flat = np.ones(SHAPE, np.float32)
        return [skin.press(WAVES, flat, harm, np.random.default_rng(n)) for n in range(30)]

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


def test_a_varied_impression_shows_its_finger_where_its_truth_says():
    likeness = []
    for made in Generator(1, wear=0.3, varied=True).prints(1, 3):
        ridges = textures.sampled(made.finger.ridges[None], made.skin)[0]
        likeness.append(correlation(made.image[made.contact], ridges[made.contact]))
    assert np.median(likeness) < -0.5


def test_a_varied_set_is_not_mixed_into_a_plain_one(tmp_path):
    fpvit.synthesize(tmp_path, fingers=1, impressions=1, varied=True, workers=1)
    with pytest.raises(fpvit.InputError, match="another synthetic set"):
        fpvit.synthesize(tmp_path, fingers=1, impressions=2, workers=1)


def test_look_alikes_share_a_subject_and_a_pattern_but_not_their_minutiae(tmp_path):
    first, second = (Generator(5, look_alikes=True).finger(number) for number in (3, 4))
    assert first.pattern == second.pattern
    # Every ridge ends at the edge of the sheet on which a finger is grown, outside any print.
    middle = first.minutiae[abs(first.minutiae.position - (224 + 256j)) < 200]
    assert len(paired(middle, second.minutiae, 6, 20)[0]) < 0.2 * len(middle)
    folder = fpvit.synthesize(tmp_path, fingers=3, impressions=1, look_alikes=True, workers=1)
    labels = [entry.label for entry in list_prints(folder, ListingOptions()).entries]
    assert [label.subject for label in labels] == ["000001", "000001", "000002"]
    assert len({label.finger for label in labels}) == 3
    with pytest.raises(fpvit.InputError):
        fpvit.synthesize(tmp_path, fingers=3, impressions=1)
