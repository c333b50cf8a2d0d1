"""Defines the canvas, which is all that a network or the local matcher sees of a print."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, UInt8

from fpvit.minutiae.points import Minutiae

# Stored shards and models depend on these two values.
# This is the grey level outside the print. Ridges are darker and valleys are lighter.
BACKGROUND = 128
GREY_PER_DEVIATION = 64


@dataclass(frozen=True)
class Pose:
    """A pose is the position of a print's core, in pixels at 500 ppi, and its clockwise tilt."""

    x_px: float
    y_px: float
    angle_rad: float


@dataclass(frozen=True)
class Canvas:
    """A canvas is a square window of a print at a fixed scale, with the features found in it."""

    image: UInt8[np.ndarray, "size size"]
    map: UInt8[np.ndarray, "size size channels"]
    mask: Bool[np.ndarray, "cells cells"]
    # The three values are the angle across the ridges in 256ths of a half turn, their clarity in
    # 255ths, and the number of ridges in 1,000 px at 500 ppi.
    ridge_field: UInt8[np.ndarray, "cells cells 3"]
    pose: Pose  # This is in the print's own pixels, at 500 ppi.
    minutiae: Minutiae  # These are in canvas pixels. Those outside the window are kept.
