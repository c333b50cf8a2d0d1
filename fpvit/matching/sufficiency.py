"""Measures how much a print gives a matcher to go on. The functions take NumPy's arrays or JAX's.

Small prints of different fingers look alike, above all the tips and sides, where a few minutiae
lie among ridges that all run one way.
"""

import math
from typing import Any, NamedTuple

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import FIELD_CELL_PX

# These limits were chosen on parts of MINEX prints. At them, the cosines of impostors pass their
# threshold about as often as it states.
_SMALLEST_AREA_PX, _AMPLE_AREA_PX = 24_000, 48_000
_FEWEST_MINUTIAE, _MORE_IF_STRAIGHT = 9, 15
_SMALL_WINDOW_PX = 320  # A model whose window is smaller than this gets lower limits.


class Extent(NamedTuple):
    """This tuple holds one value of each measure for each print of a batch.

    Attributes:
        area_px: The area of the ridges inside the canvas, at 500 ppi.
        straightness: How well the ridges agree with one direction, from 0 to 1.
        sufficiency: Below 1, the print is too small for its embedding alone to be trusted.
    """

    area_px: Any
    straightness: Any
    sufficiency: Any


def extent_of(canvases: Arrays, scale: float) -> Extent:
    """Measures a batch of canvases, which have `scale` pixels for each pixel at 500 ppi."""
    xp = canvases["mask"].__array_namespace__()
    mask = canvases["mask"].astype(xp.float32)
    doubled = canvases["ridge_field"][..., 0].astype(xp.float32) * (2 * math.pi / 256)
    cells, cosine, sine = (
        values.sum((1, 2)) for values in (mask, mask * xp.cos(doubled), mask * xp.sin(doubled))
    )
    straightness = xp.sqrt(cosine * cosine + sine * sine) / (cells + 1e-6)
    side = mask.shape[1] * FIELD_CELL_PX
    x, y = canvases["minutiae"][..., 0], canvases["minutiae"][..., 1]
    inside = canvases["present"] & (xp.minimum(x, y) >= 0) & (xp.maximum(x, y) < side)
    count = inside.astype(xp.float32).sum(1) / (_FEWEST_MINUTIAE + _MORE_IF_STRAIGHT * straightness)
    area_px = cells * (FIELD_CELL_PX / scale) ** 2
    enough = xp.minimum(area_px / _SMALLEST_AREA_PX, xp.maximum(count, area_px / _AMPLE_AREA_PX))
    return Extent(area_px, straightness, enough / min(1, (side / scale / _SMALL_WINDOW_PX) ** 2))
