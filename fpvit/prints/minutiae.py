"""Defines minutiae, in fpvit's own convention and as the rows that users give."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Complex, Float, Int
from numpy.typing import ArrayLike

from fpvit.base.errors import InputError

MAX_MINUTIAE = 2000
UNKNOWN, ENDING, BIFURCATION = 0, 1, 2  # These are the type codes of ISO 19794-2.
# This kind is a false minutia of front end 1. Its networks see it, and nothing else uses it.
ON_WINDOW_EDGE = 3
# Only templates have these two kinds. They mark minutiae that may belong to the trace of another
# finger, and those that surely do.
FAINT, ON_TRACE = 4, 5

_FORM = "rows of x, y, angle in degrees and, if known, quality from 0 to 100"

Size = tuple[int, int]  # A size is the width and then the height.


@dataclass(frozen=True)
class Minutiae:
    """This class holds the minutiae of one print, as parallel arrays.

    x runs right and y runs down, from the centre of the top-left pixel. A minutia points along (cos
    angle, sin angle), so angles turn clockwise on screen. As in ISO 19794-2, it points to the side
    that has one ridge more: from an ending into its ridge, and from a bifurcation between its
    branches.
    """

    x_px: Float[np.ndarray, " count"]
    y_px: Float[np.ndarray, " count"]
    angle_rad: Float[np.ndarray, " count"]  # Angles lie in [0, 2 pi).
    kind: Int[np.ndarray, " count"]
    quality: Float[np.ndarray, " count"]  # Qualities lie in [0, 1].

    @classmethod
    def from_array(cls, rows: Any) -> "Minutiae":
        """Builds minutiae from rows of (x, y, angle, kind, quality)."""
        x, y, angle, kind, quality = np.asarray(rows, np.float64).reshape(-1, 5).T
        return cls(x, y, angle % (2 * np.pi), kind.astype(np.int8), quality)

    def to_array(self) -> Float[np.ndarray, "count 5"]:
        """Returns one row of (x, y, angle, kind, quality) for each minutia."""
        return np.column_stack([self.x_px, self.y_px, self.angle_rad, self.kind, self.quality])

    def __len__(self) -> int:
        return len(self.x_px)

    def __getitem__(self, selection: np.ndarray | slice) -> "Minutiae":
        return Minutiae.from_array(self.to_array()[selection])

    @property
    def position(self) -> Complex[np.ndarray, " count"]:
        """The position of each minutia, as the complex number x + iy."""
        return self.x_px + 1j * self.y_px

    def best(self, count: int) -> "Minutiae":
        """Returns the `count` minutiae of the highest quality, best first."""
        return self[np.argsort(-self.quality, kind="stable")[:count]]

    def trusted(self) -> "Minutiae":
        """Returns the minutiae without those on the edge of a sensor's window."""
        return self[self.kind != ON_WINDOW_EDGE]

    def shifted(self, x_px: float, y_px: float) -> "Minutiae":
        """Returns the minutiae moved right by `x_px` and down by `y_px`."""
        return replace(self, x_px=self.x_px + x_px, y_px=self.y_px + y_px)

    def scaled(self, x_scale: float, y_scale: float) -> "Minutiae":
        """Returns the minutiae as they lie in the image after it is resized by these factors."""
        angle = np.arctan2(np.sin(self.angle_rad) * y_scale, np.cos(self.angle_rad) * x_scale)
        return replace(
            self,
            x_px=(self.x_px + 0.5) * x_scale - 0.5,
            y_px=(self.y_px + 0.5) * y_scale - 0.5,
            angle_rad=angle % (2 * np.pi),
        )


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
