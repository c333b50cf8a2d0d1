"""Brings a scan to 500 ppi."""

import numpy as np
from PIL import Image

from fpvit.scans.decoding import UnusableImage
from fpvit.scans.resolution import PPI, Resolution

MIN_SIDE_PX, MAX_SIDE_PX = 32, 2500  # At 500 ppi, these are 1.6 mm and 127 mm.


def to_500_ppi(grey: np.ndarray, resolution: Resolution) -> np.ndarray:
    """Resamples an image to 500 ppi. Raises `UnusableImage` if its physical size is implausible."""
    height, width = grey.shape
    size = round(width * PPI / resolution.x_ppi), round(height * PPI / resolution.y_ppi)
    if min(size) < MIN_SIDE_PX or max(size) > MAX_SIDE_PX:
        raise UnusableImage(
            f"at {resolution} the image is {size[0] * 25.4 / PPI:.0f} x {size[1] * 25.4 / PPI:.0f} "
            f"mm, and each side must be {MIN_SIDE_PX * 25.4 / PPI:.1f} to "
            f"{MAX_SIDE_PX * 25.4 / PPI:.0f} mm. Give its true --ppi, or crop it to one finger"
        )
    if size == (width, height):
        return grey
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.LANCZOS))
