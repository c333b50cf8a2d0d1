"""Provides front end 1, which analyses a scan and draws its canvas."""

import functools
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from fpvit.front_ends.interface import NO_RIDGES, FrontEnd, Print
from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.filters import CELL_PX
from fpvit.front_ends.v1.ridges import (
    Mask,
    Ridges,
    extract,
    find_foreground,
    find_pose,
    find_ridges,
    ridge_frequency,
)
from fpvit.prints.canvas import (
    BACKGROUND,
    FIELD_CELL_PX,
    GREY_PER_DEVIATION,
    Canvas,
    CanvasSettings,
    canvas_map,
)
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.scans import Notice, Scan, UnusableImage, choose_resolution, to_500_ppi

_WINDOW_PX = 256
_PERIODS_PX = np.geomspace(3, 48, 57)
_PLAUSIBLE_PERIOD_PX = (5.9, 14.0)
_GOOD_CLARITY = 0.4


@dataclass(frozen=True, kw_only=True)
class RidgedPrint(Print):
    """This print also carries its ridge analysis, which lies on the same grid as its mask."""

    ridges: Ridges


def make_print(scan: Scan, ppi: float | None = None) -> RidgedPrint:
    """Analyses a scan, and records notices about anything that looks wrong with it.

    `ppi` overrules the scan's own resolution. `UnusableImage` is raised if the image is blank, has
    an implausible size or shows no ridges.
    """
    if np.ptp(scan.grey) == 0:
        raise UnusableImage("the image is blank")
    resolution = choose_resolution(scan, ppi)
    grey = to_500_ppi(scan.grey, resolution)
    ridges = find_ridges(grey)
    mask = find_foreground(ridges)
    doubts = [_period_notice(grey, ridges, mask), Notice.PHOTO if scan.like_photo else None]
    notices = [notice for notice in doubts if notice]
    if not mask.any():
        raise UnusableImage("; ".join([f"{NO_RIDGES} at {resolution}", *notices]))
    if _looks_inverted(ridges, mask):
        notices.append(Notice.INVERTED)
    if resolution.source == "assumed":
        notices.append(Notice.ASSUMED_PPI)
    height, width = scan.grey.shape
    pose = find_pose(ridges, mask)
    return RidgedPrint(
        grey=grey,
        ridges=ridges,
        mask=mask,
        cell_px=CELL_PX,
        pose=pose,
        resolution=resolution,
        file_size=(width, height),
        notices=tuple(notices),
    )


def make_canvas(
    print_: RidgedPrint, minutiae: Minutiae, settings: CanvasSettings, pictures: bool = True
) -> Canvas:
    """Cuts the window out of a print, and draws it. `minutiae` are in its pixels, at 500 ppi."""
    left, top = window_corner(print_, settings)
    window, cells = _Window(left, top, settings.window_px), settings.size_px // FIELD_CELL_PX

    mask = window.of_grid(print_.mask, cells) > 0.5
    doubled = 2 * print_.ridges.normal_rad
    cosine, sine = (window.of_grid(part(doubled) * print_.mask, cells) for part in (np.cos, np.sin))
    normal = np.rint(np.arctan2(sine, cosine) / (2 * np.pi) * 256) % 256
    clarity = 255 * window.of_grid(print_.ridges.clarity, cells)
    frequency = 1000 * window.of_grid(ridge_frequency(print_.ridges, print_.mask), cells)
    ridge_field = _to_bytes(np.stack([normal, clarity, frequency], axis=-1) * mask[..., None])

    placed = minutiae.shifted(-left, -top).scaled(settings.scale, settings.scale)
    # Shards store float32. Rounding to it now makes a map that is redrawn later identical.
    rows = placed.to_array().astype(np.float32)
    image = heat = None
    if pictures:
        image = _draw_image(print_, window, settings)
        heat = _to_bytes(255 * canvas_map(rows, np.ones(len(rows), np.float32), settings))
    return Canvas(
        image=image,
        map=heat,
        mask=mask.astype(np.uint8),
        ridge_field=ridge_field,
        minutiae=Minutiae.from_array(rows).to_array().astype(np.float32),
        pose=print_.pose.to_array(),
    )


def window_corner(print_: RidgedPrint, settings: CanvasSettings) -> tuple[int, int]:
    """Returns the left and top of the canvas's window, in the print's pixels."""
    centre = np.array([print_.pose.x_px, print_.pose.y_px])
    if settings.centre == "mask":
        centre = filters.CELL_PX * np.argwhere(print_.mask).mean(0)[::-1]
    left, top = np.rint(centre - (settings.window_px - 1) / 2).astype(int)
    return left, top


def _period_notice(grey: np.ndarray, ridges: Ridges, mask: Mask) -> Notice | None:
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


def _looks_inverted(ridges: Ridges, mask: Mask) -> bool:
    """Tells whether the background around the print is darker than the print itself.

    The answer is False if too little background is visible.
    """
    contrast = np.median(ridges.contrast[mask])
    around = ndimage.maximum_filter(mask, 40 // CELL_PX) & ~mask & ridges.inside
    around &= ridges.contrast < 0.5 * contrast
    if around.sum() < 0.05 * mask.sum():
        return False
    return bool(np.median(ridges.grey[around]) < ridges.grey[mask].mean() - 0.4 * contrast)


@dataclass(frozen=True)
class _Window:
    """A window is the square of a print that becomes the canvas, in pixels at 500 ppi."""

    left: int
    top: int
    side: int

    def of_pixels(self, values: np.ndarray, size: int) -> np.ndarray:
        """Cuts the window from an image and resizes it. Edge pixels repeat beyond the image."""
        rows = (self.top + np.arange(self.side)).clip(0, values.shape[0] - 1)
        columns = (self.left + np.arange(self.side)).clip(0, values.shape[1] - 1)
        matrix = filters.resampling(self.side, size, Image.Resampling.LANCZOS)
        return filters.apply(values.take(rows, 0).take(columns, 1), matrix, matrix)

    def of_grid(self, values: np.ndarray, size: int) -> np.ndarray:
        """Cuts the window from a smooth field on the working grid, with zeros beyond the grid."""
        side = self.side / filters.CELL_PX
        reach, matrices, places = int(side) + 2, [], []
        for edge, length in zip((self.top, self.left), values.shape, strict=True):
            first, rest = divmod((edge - 0.5) / filters.CELL_PX + 0.5, 1)
            span, cells = (rest, rest + side), int(first) + np.arange(reach)
            matrices.append(filters.resampling(reach, size, Image.Resampling.BILINEAR, span))
            places.append(np.where((cells >= 0) & (cells < length), cells, -1))
        return filters.apply(np.pad(values, (0, 1))[places[0]].take(places[1], 1), *matrices)


def _draw_image(print_: RidgedPrint, window: _Window, settings: CanvasSettings) -> np.ndarray:
    size = settings.size_px
    cover = window.of_grid(print_.mask, size)
    if settings.image == "enhanced":
        ridges = filters.to_pixels(print_.ridges.wave.real, *print_.grey.shape)
        ink = np.tanh(1.5 * window.of_pixels(ridges, size)) * 1.5
    else:
        ink = -_even_out(window.of_pixels(print_.grey, size), cover, 12 * settings.scale)
    return _to_bytes(BACKGROUND - GREY_PER_DEVIATION * ink * cover)


def _even_out(grey: np.ndarray, cover: np.ndarray, sigma_px: float) -> np.ndarray:
    """Gives each neighbourhood zero mean and unit deviation. `cover` is 1 on the print."""
    smooth = functools.partial(filters.gaussian, sigma=sigma_px, truncate=2.5, mode="reflect")
    weight = smooth(cover) + 1e-6
    detail = grey - smooth(grey * cover) / weight
    variance = smooth(detail**2 * cover) / weight
    typical = (variance * cover).sum() / (cover.sum() + 1e-6)
    return detail / (variance + 0.05 * typical + 1e-10) ** 0.5


def _to_bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)


FRONT_END = FrontEnd(
    make_print=make_print,
    find_minutiae=lambda print_: extract(print_.ridges, print_.mask),
    window_corner=window_corner,
    make_canvas=make_canvas,
)
