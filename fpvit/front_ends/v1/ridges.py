"""Finds the ridges of an image: their direction, their phase and how clearly they show."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.filters import CELL_PX, ComplexGrid, RealGrid, blur, local_rms

# The filters are wide enough for periods from 6 to 14 px. Tuning them to each print's own period
# gains nothing, and fails where a sensor's border is mistaken for ridges.
RIDGE_PERIOD_PX = 9.0


@dataclass(frozen=True)
class Ridges:
    """This class holds the ridge analysis of an image, as arrays on the working grid.

    The grid reaches a little past the image's right and bottom.

    Attributes:
        inside: Whether each cell lies on the image.
        grey: The image minus its mean.
        detail: The image band-passed to the scale of ridges, in grey levels, with ridges positive.
        contrast: The local root mean square of `detail`.
        wave: The enhanced ridges. The phase is 0 on a crest, and grows along the normal.
        normal_rad: The direction across the ridges, in [0, pi].
        clarity: The share of `detail` that follows that direction. It is about 0.15 in noise.
    """

    inside: Bool[np.ndarray, "rows columns"]
    grey: RealGrid
    detail: RealGrid
    contrast: RealGrid
    wave: ComplexGrid
    normal_rad: RealGrid
    clarity: RealGrid


def find_ridges(grey: Float[np.ndarray, "height width"]) -> Ridges:
    """Estimates the ridge flow, and enhances the ridges by filtering along it twice.

    A long filter bridges creases and dry gaps but rounds off tight curves. A short one then runs on
    an even mix of that result and the image, which brings back the detail that was real.
    """
    grid = filters.to_grid(grey - grey.mean())
    inside = np.zeros(grid.shape, bool)
    inside[: -(-grey.shape[0] // CELL_PX), : -(-grey.shape[1] // CELL_PX)] = True
    detail = -filters.band_pass(grid, RIDGE_PERIOD_PX, width=0.55) * inside
    contrast = local_rms(detail, 7.0)
    floor = 0.05 * np.percentile(contrast[inside][::7], 95) + 1e-5
    # Saturation keeps blots and the edges of creases from outweighing the ridges around them.
    even = np.tanh(detail / (contrast + floor))

    normal_rad = filters.half_angle(_flow(even))
    bridged = filters.follow_ridges(even, normal_rad, 5.6, RIDGE_PERIOD_PX, width=0.5)
    power = np.abs(bridged) ** 2 / 2
    clarity = blur(power, 6.0) / (blur(even**2, 6.0) + 0.03)

    mixed = 0.5 * bridged.real / (np.sqrt(blur(power, 4.0)) + 0.08) + 0.7 * even
    normal_rad = filters.half_angle(blur(filters.doubled_normal(mixed), 6.0))
    wave = filters.follow_ridges(mixed, normal_rad, 4.4, RIDGE_PERIOD_PX, width=0.6)
    return Ridges(inside, grid, detail, contrast, wave, normal_rad, clarity)


def ridge_frequency(ridges: Ridges, mask: Bool[np.ndarray, "rows columns"]) -> RealGrid:
    """Returns the local ridge frequency in ridges per pixel.

    It is the rate at which the phase grows along the normal, averaged over about one ridge.
    """
    wave, normal_rad = ridges.wave, ridges.normal_rad
    growth, weight = np.zeros((2, *wave.shape), np.float32)
    for axis, along in ((0, np.sin(normal_rad)), (1, np.cos(normal_rad))):
        step = np.roll(wave, -1, axis) * wave.conj()
        # Where the normal wraps around, the next cell's phase runs backwards. Leave those out.
        trust = np.abs(step) * mask * (np.abs(np.roll(normal_rad, -1, axis) - normal_rad) < 1)
        growth += trust * along * np.angle(step)
        weight += trust * along**2
    prior = 0.01  # This makes the result the usual period where there are no ridges.
    cycles = blur(growth, 6.0) / (2 * np.pi * CELL_PX) + prior / RIDGE_PERIOD_PX
    return cycles / (blur(weight, 6.0) + prior)


def _flow(even: RealGrid) -> ComplexGrid:
    """Returns the doubled ridge normal, filled in from the surroundings where it is incoherent."""
    doubled = filters.doubled_normal(even)
    local = blur(doubled, 6.0) / (blur(np.abs(doubled), 6.0) + 0.01)
    coherence = np.abs(local)
    return blur(local * coherence, 16.0) + 0.3 * local * coherence**2
