"""Makes the canvas of a print, for shards and for inference alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from scipy import sparse

from fpvit.canvas.canvas import BACKGROUND, GREY_PER_DEVIATION, Canvas
from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings
from fpvit.front_ends.v1 import filters, separable
from fpvit.front_ends.v1.analysis import RidgedPrint
from fpvit.front_ends.v1.maps import canvas_map
from fpvit.front_ends.v1.ridges import ridge_frequency
from fpvit.minutiae.points import Minutiae


def make_canvas(print_: RidgedPrint, minutiae: Minutiae, settings: CanvasSettings) -> Canvas:
    """Cuts the window out of a print, and draws its image, minutiae map, mask and ridge field.

    `minutiae` are in the print's pixels, at 500 ppi.
    """
    left, top = window_corner(print_, settings)
    window = _Window(left, top, settings.window_px)
    size, cells = settings.size_px, settings.size_px // FIELD_CELL_PX

    cover = window.of_grid(print_.mask, size)
    if settings.image == "enhanced":
        ridges = filters.to_pixels(print_.ridges.wave.real, *print_.grey.shape)
        ink = np.tanh(1.5 * window.of_pixels(ridges, size)) * 1.5
    else:
        grey, near = window.of_pixels(print_.grey, size), smoothing_of(settings)
        ink = -even_out(grey, cover, lambda values: separable.apply(values, near, near))
    image = _to_bytes(BACKGROUND - GREY_PER_DEVIATION * ink * cover)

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
    heat = _to_bytes(255 * canvas_map(rows, np.ones(len(rows), np.float32), settings))
    return Canvas(image, heat, mask, ridge_field, print_.pose, Minutiae.from_array(rows))


def window_corner(print_: RidgedPrint, settings: CanvasSettings) -> tuple[int, int]:
    """Returns the left and top of the canvas's window, in the print's pixels."""
    centre = np.array([print_.pose.x_px, print_.pose.y_px])
    if settings.centre == "mask":
        centre = filters.CELL_PX * np.argwhere(print_.mask).mean(0)[::-1]
    left, top = np.rint(centre - (settings.window_px - 1) / 2).astype(int)
    return left, top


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
        matrix = separable.resampling(self.side, size, Image.Resampling.LANCZOS)
        return separable.apply(values.take(rows, 0).take(columns, 1), matrix, matrix)

    def of_grid(self, values: np.ndarray, size: int) -> np.ndarray:
        """Cuts the window from a smooth field on the working grid, with zeros beyond the grid."""
        side = self.side / filters.CELL_PX
        reach, matrices, places = int(side) + 2, [], []
        for edge, length in zip((self.top, self.left), values.shape, strict=True):
            first, rest = divmod((edge - 0.5) / filters.CELL_PX + 0.5, 1)
            span, cells = (rest, rest + side), int(first) + np.arange(reach)
            matrices.append(separable.resampling(reach, size, Image.Resampling.BILINEAR, span))
            places.append(np.where((cells >= 0) & (cells < length), cells, -1))
        return separable.apply(np.pad(values, (0, 1))[places[0]].take(places[1], 1), *matrices)


def smoothing_of(settings: CanvasSettings) -> sparse.csr_array:
    """Returns the Gaussian smoothing matrix that sets the reach of contrast normalisation."""
    return separable.smoothing(settings.size_px, 12 * settings.scale, 2.5, "reflect")


def even_out(grey: Any, cover: Any, smooth: Callable[[Any], Any]) -> Any:
    """Normalises each neighbourhood to zero mean and unit deviation, so that sensors look alike.

    `cover` is 1 on the print and 0 outside it. The arrays may be NumPy's or JAX's.
    """
    weight = smooth(cover) + 1e-6
    detail = grey - smooth(grey * cover) / weight
    variance = smooth(detail**2 * cover) / weight
    typical = (variance * cover).sum() / (cover.sum() + 1e-6)
    return detail / (variance + 0.05 * typical + 1e-10) ** 0.5


def _to_bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)
