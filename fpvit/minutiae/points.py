"""Defines a set of minutiae, in the one coordinate convention that is used inside fpvit."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Complex, Float, Int

MAX_MINUTIAE = 2000
UNKNOWN, ENDING, BIFURCATION = 0, 1, 2  # These are the type codes of ISO 19794-2.
# This kind is a false minutia of front end 1. Its networks see it, and nothing else uses it.
ON_WINDOW_EDGE = 3
# Only templates have these two kinds. They mark minutiae that may belong to the trace of another
# finger, and those that surely do.
FAINT, ON_TRACE = 4, 5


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
