"""Chooses the resolution of a scan and brings it to 500 ppi."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from fpvit.errors import InputError
from fpvit.prints.reading import Scan, UnusableImage

PPI = 500
MIN_PPI, MAX_PPI = 200, 5000  # Leaves out the 1, 72 and 96 that software writes by default.
MIN_SIDE_PX, MAX_SIDE_PX = 32, 2500  # At 500 ppi: 1.6 mm and 127 mm.


@dataclass(frozen=True)
class Resolution:
    x_ppi: float
    y_ppi: float
    source: Literal["given", "header", "assumed"]

    def __str__(self) -> str:
        x, y = f"{self.x_ppi:.0f}", f"{self.y_ppi:.0f}"
        return f"{x if x == y else f'{x} x {y}'} ppi ({self.source})"


def check_ppi(ppi: float | None) -> None:
    if ppi is not None and not MIN_PPI <= ppi <= MAX_PPI:
        raise InputError(f"A resolution of {ppi:g} ppi is not between {MIN_PPI} and {MAX_PPI}.")


def choose_resolution(scan: Scan, ppi: float | None) -> Resolution:
    """What the user or the data set says, else a plausible header, else 500 ppi."""
    check_ppi(ppi)
    if ppi is not None:
        return Resolution(ppi, ppi, "given")
    if scan.header_ppi and all(MIN_PPI <= value <= MAX_PPI for value in scan.header_ppi):
        # PNG and BMP count whole pixels a metre, which turns 500 into 499.999.
        return Resolution(round(scan.header_ppi[0]), round(scan.header_ppi[1]), "header")
    return Resolution(PPI, PPI, "assumed")


def to_500_ppi(grey: np.ndarray, resolution: Resolution) -> np.ndarray:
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
