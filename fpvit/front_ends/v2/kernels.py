"""Builds the fixed filters, as kernels of convolutions at stride 4.

Ridges are held at 250 ppi, with the four samples of each cell in its channels. Ridges repeat about
every 9 px at 500 ppi, so that resolution loses nothing of them.
"""

import functools

import numpy as np

USUAL_PERIOD_PX = 9.0
DIRECTIONS = 12
NORMALS_RAD = np.pi * np.arange(DIRECTIONS) / DIRECTIONS
_GRADIENT_SIGMA_PX, _CURVATURE_SIGMA_PX = 1.6, 1.9
_ALONG_PX, _ACROSS_PX = 6.5, 4.2  # These are the standard deviations of a ridge filter.


def _offsets(reach: int, taken: int, given: int) -> np.ndarray:
    """Returns x + iy from each output sample to each input sample, in pixels.

    The kernel reaches `reach` cells to each side. A cell holds `taken` x `taken` input samples and
    `given` x `given` output samples. The axes are rows, columns, inputs and outputs.
    """

    def plane(steps: np.ndarray) -> np.ndarray:
        return steps + 1j * steps[:, None]

    def samples(count: int) -> np.ndarray:
        return plane((np.arange(count) + 0.5) * 4 / count).ravel()

    cells = plane(4.0 * np.arange(-reach, reach + 1))
    return cells[..., None, None] + samples(taken)[:, None] - samples(given)


@functools.cache
def smoothing(sigma_px: float, given: int = 1) -> np.ndarray:
    """Returns a Gaussian blur of one channel, with `given` x `given` samples for each cell."""
    offsets = _offsets(int(np.ceil(2.2 * sigma_px / 4)), 1, given)
    bell = np.exp(-0.5 * np.abs(offsets / sigma_px) ** 2)
    return (bell / bell.sum((0, 1), keepdims=True)).astype(np.float32)


@functools.cache
def halving() -> np.ndarray:
    """Returns the matrix that takes the 16 pixels of a cell to its four samples at 250 ppi."""
    return (np.abs(_offsets(0, 4, 2)[0, 0]) < 1).astype(np.float32) / 4


@functools.cache
def gradient() -> np.ndarray:
    """Returns the derivative of a Gaussian. Its outputs are four samples of x, then four of y.

    It keeps the amplitude of ridges with the usual period, and turns their phase by a quarter.
    """
    offsets = _offsets(1, 2, 2)
    near = np.maximum(np.abs(offsets.real), np.abs(offsets.imag)) < 5
    slope = offsets * np.exp(-0.5 * np.abs(offsets / _GRADIENT_SIGMA_PX) ** 2) * near
    wave = np.sin(2 * np.pi * offsets.real / USUAL_PERIOD_PX)
    slope /= (slope.real * wave).sum((0, 1, 2))
    return np.concatenate([slope.real, slope.imag], axis=-1).astype(np.float32)


@functools.cache
def curvature() -> np.ndarray:
    """Returns four samples of a Gaussian blur, and then four of minus that blur's Laplacian.

    For a wave in any direction, the second is the first times the square of its radians per pixel.
    """
    squared = np.abs(_offsets(2, 2, 2) / _CURVATURE_SIGMA_PX) ** 2
    bell = np.exp(-0.5 * squared)
    bell /= bell.sum((0, 1, 2))
    laplacian = bell * (2 - squared) / _CURVATURE_SIGMA_PX**2
    return np.concatenate([bell, laplacian], axis=-1).astype(np.float32)


def ridge_filter_offsets() -> np.ndarray:
    """Returns the place of each sample of a ridge filter, as `_offsets` does."""
    return _offsets(3, 2, 2)


@functools.cache
def ridge_filters() -> np.ndarray:
    """Returns one Gabor filter for each of `NORMALS_RAD`, with four output samples each."""
    filters = []
    for normal_rad in NORMALS_RAD:
        turned = ridge_filter_offsets() * np.exp(-1j * normal_rad)
        bell = np.exp(-0.5 * ((turned.real / _ACROSS_PX) ** 2 + (turned.imag / _ALONG_PX) ** 2))
        wave = np.cos(2 * np.pi * turned.real / USUAL_PERIOD_PX)
        gabor = bell * (wave - (bell * wave).sum((0, 1, 2)) / bell.sum((0, 1, 2)))
        filters.append(gabor / (gabor * wave).sum((0, 1, 2)))
    return np.concatenate(filters, axis=-1).astype(np.float32)
