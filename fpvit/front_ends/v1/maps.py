"""Draws the minutiae map, which is a heat map with one channel for each range of directions."""

import math
from typing import Any

from fpvit.canvas.settings import CanvasSettings


def canvas_map(rows: Any, weight: Any, settings: CanvasSettings) -> Any:
    """Draws the minutiae map from rows of (x, y, angle, ...) in canvas pixels, in NumPy or JAX."""
    sigma_px = settings.map_sigma_px * settings.scale
    x, y, angle = rows[:, 0], rows[:, 1], rows[:, 2]
    return draw_map(x, y, angle, weight, settings.size_px, settings.map_channels, sigma_px)


def draw_map(
    x_px: Any, y_px: Any, angle_rad: Any, weight: Any, size_px: int, channels: int, sigma_px: float
) -> Any:
    """Returns size x size x channels values in [0, 1], in NumPy or JAX as its arguments are.

    Channel k sums, over the minutiae, a Gaussian of distance times exp(-delta / width). Delta is
    the angle between the minutia and 2 pi k / channels. The width is 2 pi / channels, so that
    every direction shows however few channels there are. One channel holds no direction.
    `weight` is 1 for a minutia and 0 for padding.
    """
    xp = x_px.__array_namespace__()
    pixels = xp.arange(size_px, dtype=xp.float32)
    width = 2 * math.pi / channels
    turn = angle_rad[:, None] - width * xp.arange(channels, dtype=xp.float32)
    delta = xp.abs(turn - 2 * math.pi * xp.round(turn / (2 * math.pi))) * (channels > 1)
    strength = weight[:, None] * xp.exp(-delta / width)

    def bell(centres: Any) -> Any:
        squared = ((pixels - centres[:, None]) / sigma_px) ** 2
        # The tails are cut off, because their values would be denormal and slow to multiply.
        return xp.where(squared < 36, xp.exp(-0.5 * xp.minimum(squared, 36)), 0)

    # A Gaussian is separable, which makes the sum over minutiae one matrix product.
    across = xp.reshape(bell(x_px)[:, :, None] * strength[:, None], (-1, size_px * channels))
    return xp.minimum(xp.reshape(bell(y_px).T @ across, (size_px, size_px, channels)), 1)
