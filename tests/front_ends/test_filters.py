"""The quick filters against SciPy's and Pillow's plain ones."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from fpvit.front_ends.v1 import filters, ridges
from fpvit.front_ends.v1.stages import _Window
from tests.rounding import assert_same_but_for_rounding


def field(rng, kind=np.float32):
    real, imaginary = rng.normal(size=(2, *rng.integers(8, 70, 2)))
    return (real + 1j * imaginary if kind is np.complex64 else real).astype(kind)


@pytest.mark.parametrize("kind", [np.float32, np.complex64])
@pytest.mark.parametrize("mode", ["nearest", "reflect"])
def test_a_gaussian_is_scipys(kind, mode):
    rng = np.random.default_rng(0)
    for sigma in rng.uniform(0.5, 8, 10):
        values = field(rng, kind)
        expected = ndimage.gaussian_filter(values, sigma, truncate=3, mode=mode)
        assert_same_but_for_rounding(filters.gaussian(values, sigma, 3, mode), expected, terms=100)


def test_resizing_is_pillows():
    rng = np.random.default_rng(1)
    for height, width in rng.integers(4, 150, (10, 2)).tolist():
        values = field(rng)
        expected = Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR)
        assert_same_but_for_rounding(filters.resize(values, (height, width)), expected, terms=16)


def test_a_window_of_a_grid_is_a_crop_resized_wherever_it_lies():
    rng = np.random.default_rng(2)
    for left, top, side, size in rng.integers((-90, -90, 64, 8), (120, 120, 130, 99), (30, 4)):
        values = field(rng)
        x, y = (left + 0.5) / 2, (top + 0.5) / 2
        reach, corner = side // 2 + 2, np.floor([x, y])
        cut = Image.fromarray(values).crop((*corner, *corner + reach))
        box = x % 1, y % 1, x % 1 + side / 2, y % 1 + side / 2
        expected = cut.resize((size, size), Image.Resampling.BILINEAR, box)
        assert_same_but_for_rounding(
            _Window(left, top, side).of_grid(values, size), expected, terms=16
        )


def test_the_cores_correlation_is_scipys():
    rng = np.random.default_rng(3)
    for values in (np.ones((8, 8)), *(field(rng, np.complex64) for _ in range(5))):
        kernel = rng.normal(size=(17, 17, 2)) @ [1, 1j]
        expected = ndimage.correlate(values, kernel, mode="constant")
        np.testing.assert_allclose(ridges._correlate([values], [kernel])[0, 0], expected, atol=1e-4)
