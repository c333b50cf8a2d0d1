"""Finds the minutiae that front end 1 sees where a sensor's window cuts the ridges off."""

from dataclasses import replace

import numpy as np
import scipy  # This loads scipy.ndimage only when it is used, which most prints never need.
from jaxtyping import Bool, Float

from fpvit.front_ends.v2.evidence import Evidence
from fpvit.front_ends.v2.findings import MASK_CELL_PX
from fpvit.minutiae.points import ON_WINDOW_EDGE, Minutiae

_LEAST_EDGE = 0.5
_SHORTEST_PX = 100
_REACH_PX = 12
_PERIOD_PX = 11  # A square of this side reaches a valley wherever it lies on the ridges.
_LEAST_STEP = 0.06
_FEWEST_IN_A_ROW = 4
_AREA_OF_ONE_PX = 1500  # Skin that is rich in minutiae has one in this area.

Cells = Bool[np.ndarray, "rows columns"]  # These lie at stride 4.


def window_edges(evidence: Evidence, grey: Float[np.ndarray, "height width"]) -> Cells:
    """Marks the cells that lie near a long edge of a sensor's window."""
    lines, _ = scipy.ndimage.label(evidence.edge[..., 0] > _LEAST_EDGE, np.ones((3, 3)))
    edges = np.zeros(lines.shape, bool)
    for number, box in enumerate(scipy.ndimage.find_objects(lines), 1):
        is_long = MASK_CELL_PX * np.hypot(*lines[box].shape) >= _SHORTEST_PX
        if is_long and _has_step(lines == number, evidence.mask[..., 0] > 0, grey):
            edges |= lines == number
    return _near(edges, _REACH_PX)


def _has_step(line: Cells, ridged: Cells, grey: Float[np.ndarray, "height width"]) -> bool:
    """Tells whether the grey beyond a line differs from that of the valleys beside it.

    Front end 1 takes such a step for a ridge. At a finger's own rim, the valleys open into the
    background without one.
    """
    brightest = scipy.ndimage.maximum_filter(grey, _PERIOD_PX)[::MASK_CELL_PX, ::MASK_CELL_PX]
    on_image = tuple(map(slice, brightest.shape))
    beside = _near(line, 2 * _REACH_PX) & ~_near(line, _REACH_PX / 2)
    sides = [brightest[(beside & side)[on_image]] for side in (ridged, ~ridged)]
    if not all(map(len, sides)):
        return False
    return abs(np.percentile(sides[0], 75) - np.median(sides[1])) > _LEAST_STEP


def _near(cells: Cells, reach_px: float) -> Cells:
    return scipy.ndimage.maximum_filter(cells, 2 * int(reach_px / MASK_CELL_PX) + 1)


def marked(minutiae: Minutiae, edges: Cells) -> Minutiae:
    """Gives the kind `ON_WINDOW_EDGE` to a row of minutiae in the marked cells. It removes none.

    If no more lie there than skin has anyway, they are left alone and the scores stay the same.
    """
    cells = (np.array([minutiae.y_px, minutiae.x_px]) + 0.5) / MASK_CELL_PX - 0.5
    on_edge = scipy.ndimage.map_coordinates(edges, cells, order=0, mode="nearest")
    expected = edges.sum() * MASK_CELL_PX**2 / 2 / _AREA_OF_ONE_PX  # Half of the band is skin.
    if on_edge.sum() < max(_FEWEST_IN_A_ROW, expected):
        return minutiae
    return replace(minutiae, kind=np.where(on_edge, ON_WINDOW_EDGE, minutiae.kind))
