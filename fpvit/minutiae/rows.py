"""Converts minutiae to and from rows in the ISO 19794-2 convention, which users' arrays follow."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.minutiae.points import MAX_MINUTIAE, UNKNOWN, Minutiae

_FORM = "rows of x, y, angle in degrees and, if known, quality from 0 to 100"


def from_iso_rows(rows: ArrayLike) -> Minutiae:
    """Checks a user's rows of (x, y, degrees) with an optional quality, and converts them.

    The origin is at the top left, angles turn counter-clockwise on screen, and quality runs from 0
    to 100.
    """
    try:
        values = np.array(rows, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"minutiae must be a file, or {_FORM}.") from None
    if not values.size:
        return Minutiae.from_array([])
    if values.ndim != 2 or values.shape[1] not in (3, 4):
        raise InputError(f"minutiae must be {_FORM}, not an array of shape {values.shape}.")
    if len(values) > MAX_MINUTIAE:
        raise InputError(f"There are {len(values):,} minutiae, and the limit is {MAX_MINUTIAE:,}.")
    x, y, degrees = values.T[:3]
    quality = values[:, 3] if values.shape[1] == 4 else np.zeros(len(values))
    if not np.isfinite(values).all() or (quality < 0).any() or (quality > 100).any():
        raise InputError(f"minutiae must be {_FORM}; these have other values.")
    if len(values) > 5 and np.abs(degrees).max() <= 2 * np.pi and np.ptp(degrees) > 1:
        raise InputError("The minutiae's angles look like radians. Give them in degrees.")
    if ((quality > 0) & (quality < 1)).any() and quality.max() <= 1:
        raise InputError("The minutiae's quality looks like a fraction. Give it from 0 to 100.")
    quality = np.where(quality == 0, 1, quality / 100)  # In ISO, 0 means "not reported".
    kind = np.full(len(values), UNKNOWN)
    return Minutiae.from_array(np.column_stack([x, y, -np.radians(degrees), kind, quality]))


def to_iso_rows(minutiae: Minutiae) -> Float[np.ndarray, "count 4"]:
    """Returns rows of x, y, counter-clockwise degrees, and quality from 0 to 100."""
    degrees = -np.degrees(minutiae.angle_rad) % 360
    return np.column_stack([minutiae.x_px, minutiae.y_px, degrees, 100 * minutiae.quality])
