"""The small grids' functions against SciPy's and scikit-image's."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology

from fpvit.front_ends import other_fingers
from fpvit.front_ends.v2.grids import maximum_around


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
