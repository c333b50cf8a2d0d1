"""Detects images that can be read but are probably at the wrong resolution or inverted."""

import numpy as np
from scipy import fft, ndimage

from fpvit.front_ends.v1.filters import CELL_PX
from fpvit.front_ends.v1.foreground import Mask
from fpvit.front_ends.v1.ridges import Ridges
from fpvit.scans.notices import Notice

_WINDOW_PX = 256
_PERIODS_PX = np.geomspace(3, 48, 57)
_PLAUSIBLE_PERIOD_PX = (5.9, 14.0)
_GOOD_CLARITY = 0.4


def period_notice(grey: np.ndarray, ridges: Ridges, mask: Mask) -> Notice | None:
    """Returns a notice if the ridges are unclear and their period is implausible for 500 ppi."""
    if mask.any() and ridges.clarity[mask].mean() > _GOOD_CLARITY:
        return None
    y_px, x_px = CELL_PX * np.argwhere(mask if mask.any() else ridges.inside).mean(0)
    period_px = measure_period(grey, x_px, y_px)
    if period_px is None:
        return None
    if period_px < _PLAUSIBLE_PERIOD_PX[0]:
        return Notice.FINE_RIDGES
    return Notice.COARSE_RIDGES if period_px > _PLAUSIBLE_PERIOD_PX[1] else None


def measure_period(grey: np.ndarray, x_px: float, y_px: float) -> float | None:
    """Returns the strongest period around a point, from 3 to 48 px, or None if none is clear."""
    top, left = (
        int(np.clip(centre - _WINDOW_PX / 2, 0, max(0, side - _WINDOW_PX)))
        for centre, side in zip((y_px, x_px), grey.shape, strict=True)
    )
    patch = grey[top : top + _WINDOW_PX, left : left + _WINDOW_PX]
    taper = np.outer(*(np.hanning(side).astype(np.float32) for side in patch.shape))
    shape = (_WINDOW_PX, _WINDOW_PX)
    power = np.abs(fft.rfft2((patch - patch.mean()) * taper, shape)) ** 2
    frequency = np.hypot(fft.fftfreq(_WINDOW_PX)[:, None], fft.rfftfreq(_WINDOW_PX)) + 1e-9
    step = np.log(_PERIODS_PX[1] / _PERIODS_PX[0])
    bins = np.rint(-np.log(frequency * _PERIODS_PX[0]) / step).astype(int)
    known = (bins >= 0) & (bins < len(_PERIODS_PX))
    # Blots and outlines have most of their power at long periods; the weight evens that out.
    profile = np.bincount(bins[known], (power * np.sqrt(frequency))[known], len(_PERIODS_PX))
    profile = ndimage.gaussian_filter1d(profile, 2, mode="nearest")
    peak = profile.argmax()
    stands_out = profile[peak] > max(1.5 * profile[0], 1.5 * profile[-1], 1.0)
    return float(_PERIODS_PX[peak]) if stands_out else None


def looks_inverted(ridges: Ridges, mask: Mask) -> bool:
    """Tells whether the background around the print is darker than the print itself.

    The answer is False if too little background is visible.
    """
    contrast = np.median(ridges.contrast[mask])
    around = ndimage.maximum_filter(mask, 40 // CELL_PX) & ~mask & ridges.inside
    around &= ridges.contrast < 0.5 * contrast
    if around.sum() < 0.05 * mask.sum():
        return False
    return bool(np.median(ridges.grey[around]) < ridges.grey[mask].mean() - 0.4 * contrast)
