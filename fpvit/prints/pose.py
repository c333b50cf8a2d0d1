"""Finds the point of a finger that its impressions can be centred on."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from fpvit.prints.filters import CELL_PX, shrink
from fpvit.prints.foreground import Mask
from fpvit.prints.ridges import Ridges

_BLOCK = 4
_BLOCK_PX = _BLOCK * CELL_PX
_SIGMA_PX = 24.0
_SOFTNESS = 0.05


@dataclass(frozen=True)
class Pose:
    """The core, in pixels at 500 ppi, and its rough tilt from upright, clockwise on screen."""

    x_px: float
    y_px: float
    angle_rad: float


def find_pose(ridges: Ridges, mask: Mask) -> Pose:
    """Where the flow is most like the top of a loop.

    That also picks the crest of an arch. Upright counts for as much as likeness, which chooses
    the upper of a whorl's two cores. Near-equal places are averaged, so that noise cannot make
    the choice jump between them.
    """
    flow = shrink(np.exp(2j * ridges.normal_rad) * mask, _BLOCK)
    reach = np.arange(-8, 9) * _BLOCK_PX
    offset = reach + 1j * reach[:, None]
    weight = np.exp(-0.5 * (np.abs(offset) / _SIGMA_PX) ** 2) * (offset != 0)
    # Around a core the doubled normal makes one turn, and above an upright one it is -1.
    core = -1j * np.exp(1j * np.angle(offset)) * weight / weight.sum()
    cover = shrink(mask.astype(np.float32), _BLOCK)

    def near(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        return ndimage.correlate(values, kernel, mode="constant")

    # Straight ridges that end at the outline look like half a core. That is half discounted:
    # the rest still draws the choice toward a core that lies outside the print.
    straight = near(flow, np.abs(core)) / (near(cover, np.abs(core)) + 1e-3)
    response = near(flow, core) - 0.5 * straight * near(cover, core)
    score = np.abs(response) + response.real
    share = np.exp((score - score.max()) / _SOFTNESS) * cover
    share /= share.sum()
    y_px, x_px = _BLOCK_PX * np.array(ndimage.center_of_mass(share)) + (_BLOCK_PX - CELL_PX) / 2
    return Pose(float(x_px), float(y_px), float(np.angle((share * response).sum())))
