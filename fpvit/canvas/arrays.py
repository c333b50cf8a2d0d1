"""Stacks canvases into the fixed-shape arrays that networks and the local matcher take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fpvit.canvas.canvas import Canvas
from fpvit.canvas.settings import FIELD_CELL_PX

# `Parts` holds the arrays of one canvas, under the names that they have in a shard's record.
Parts = Mapping[str, np.ndarray]
# `Arrays` holds those parts with a batch axis, in NumPy or JAX. `minutiae` is batch x slots x 4 (x,
# y, angle, quality), best first, and `present` marks the slots that hold a minutia.
Arrays = dict[str, Any]

MOST_MINUTIAE = 128  # A network is given at most this many minutiae in inference.


def parts_of(canvas: Canvas) -> Parts:
    """Returns the arrays of a canvas by name, in the form in which a shard stores them."""
    return {
        "image": canvas.image,
        "map": canvas.map,
        "mask": canvas.mask.astype(np.uint8),
        "ridge_field": canvas.ridge_field,
        "minutiae": canvas.minutiae.to_array().astype(np.float32),
    }


def stack(canvases: Sequence[Parts], names: Sequence[str], slots: int = MOST_MINUTIAE) -> Arrays:
    """Stacks the named parts of canvases into a batch, with the best `slots` minutiae of each."""
    arrays = {name: np.stack([c[name] for c in canvases]) for name in names if name != "minutiae"}
    if "minutiae" in names:
        arrays["minutiae"] = np.zeros((len(canvases), slots, 4), np.float32)
        arrays["present"] = np.zeros((len(canvases), slots), bool)
        for index, canvas in enumerate(canvases):
            x_px, y_px, angle_rad, _, quality = canvas["minutiae"].T
            # Some files give no quality. Ties go to the minutia nearer the middle.
            middle = len(canvas["mask"]) * FIELD_CELL_PX / 2
            best = np.lexsort((np.hypot(x_px - middle, y_px - middle), -quality))[:slots]
            rows = np.array([x_px, y_px, angle_rad, quality]).T
            arrays["minutiae"][index, : len(best)] = rows[best]
            arrays["present"][index, : len(best)] = True
    return arrays
