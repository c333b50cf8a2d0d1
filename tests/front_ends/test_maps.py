import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from fpvit.prints.canvas import draw_map


@pytest.mark.parametrize("channels", [1, 2, 3, 12])
@pytest.mark.parametrize("xp", [np, jnp])
def test_against_the_formula(channels, xp):
    rows = np.random.default_rng(channels).uniform(-3, [27, 27, 9], (9, 3)).astype(np.float32)
    expected = np.zeros((24, 24, channels))
    for (x, y, angle), i, j, k in itertools.product(
        rows[:7], range(24), range(24), range(channels)
    ):
        delta = np.arccos(np.cos(float(angle) - 2 * np.pi * k / channels)) if channels > 1 else 0
        blob = np.exp(-((j - x) ** 2 + (i - y) ** 2) / (2 * 1.8**2))
        expected[i, j, k] += blob * np.exp(-delta / (2 * np.pi / channels))
    drawn = draw_map(*xp.asarray(rows.T), xp.arange(9) < 7, 24, channels, 1.8)
    np.testing.assert_allclose(drawn, expected.clip(max=1), atol=1e-5)


def test_a_vertical_minutia_shows_in_two_channels():
    drawn = draw_map(*np.array([[8.0], [8], [np.pi / 2], [1]]), 16, 2, 1.8)
    np.testing.assert_allclose(drawn[8, 8], np.exp(-0.5), rtol=1e-5)


def test_no_minutiae_give_an_empty_map():
    np.testing.assert_array_equal(draw_map(*np.zeros((4, 0)), 16, 2, 1.8), np.zeros((16, 16, 2)))
