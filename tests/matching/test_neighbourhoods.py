import jax
import numpy as np
from scipy import ndimage

from fpvit.prints.canvas import stack
from fpvit.prints.neighbourhoods import AHEAD_PX, ASIDE_PX, describe
from tests.support import canvas_parts


def test_against_loops():
    canvas = canvas_parts(0)
    arrays = stack([canvas], ["minutiae"], 96).rows(0)
    rows, weight = arrays["minutiae"], arrays["present"] * arrays["minutiae"][:, 3]
    parts = canvas["mask"], canvas["ridge_field"], rows, weight
    around = jax.device_get(jax.jit(describe, static_argnums=(4, 5))(*parts, 0.5, 2))
    along = np.exp(2j * (canvas["ridge_field"][..., 0] * np.pi / 256 + np.pi / 2)) * canvas["mask"]
    places = 2 * (rows[:, 0] + 1j * rows[:, 1])
    for index in range(0, len(canvas["minutiae"]), 5):
        heading = np.exp(1j * rows[index, 2])
        cells = places[index] + heading * (AHEAD_PX + 1j * ASIDE_PX)
        at = (np.array([cells.imag, cells.real]) / 2 - 1.5) / 4
        flow = ndimage.map_coordinates(along, at, order=1, mode="grid-constant") / heading**2
        np.testing.assert_allclose(around.flow[index] @ np.array([1, 1j]), flow, atol=1e-3)
        for harmonic in (1, 2):
            expected = sum(
                weight[other]
                * np.exp(-0.5 * np.abs(places[other] - cells) ** 2 / 81)
                * np.exp(1j * harmonic * (rows[other, 2] - rows[index, 2]))
                for other in range(96)
                if other != index
            )
            found = around.neighbours[index, :, harmonic - 1 :: 2] @ np.array([1, 1j])
            np.testing.assert_allclose(found, expected, atol=1e-3)
