"""Tells an image of several fingers from one finger that has a crease or a neighbour's sliver."""

import itertools

import numpy as np
from jaxtyping import Complex, Float

from fpvit.front_ends.small_grids import depths, is_one_hill, maximum_around, without_holes
from fpvit.front_ends.v2.evidence import Evidence
from fpvit.front_ends.v2.grids import pool

_CELL_PX = 16
_LARGEST_FINGER_PX = 620_000  # A rolled print that fills its box on a card has 600,000.
_SMALLEST_FINGER_PX = 30_000
_SMALLEST_SHARE = 0.25  # This is of the largest finger in the image.
_THINNEST_PX = 120
_NECK_PX = 24  # Two lobes are apart if each is this much thicker, in radius, than their neck.
_NEAREST_PX = 200  # The middles of two fingers lie at least this far apart.
# The ridges of a fingertip turn around its core, and those of the joint below it run straight.
_MOST_STRAIGHTNESS = 0.8
_CORE_RADIUS_CELLS, _LEAST_CORE = 4, 0.55
_CORE_DEPTH_PX = 80  # Ridges also bend where a finger slips at the end of a roll.
_MOST_SPLAY_RAD = 1.6  # A left loop and a right loop can lean this far apart.

# This holds the doubled angle of the ridges, and is 0 where there are none.
Flow = Complex[np.ndarray, "rows columns"]
# This holds the distance of each cell from the outline of the touched area.
Depths = Float[np.ndarray, "rows columns"]


def shows_several_fingers(evidence: Evidence, scale: float = 1.0) -> bool:
    """Tells whether an image has two fingertips, as separate lobes or as cores side by side.

    `scale` is the true size of a pixel, over its size at 500 ppi.
    """
    cell_px, ridged_px = _CELL_PX * scale, evidence.ridged_px * scale**2
    if ridged_px < 2 * _SMALLEST_FINGER_PX:
        return False
    if ridged_px > _LARGEST_FINGER_PX:
        return True
    # A smudge can part the clear ridges of one finger, but not the area that it touches.
    share, flow = (pool(pool(grid[None]))[0] for grid in (evidence.touched, evidence.flow))
    touched, doubled = np.pad(share[..., 0] > 0.4, 1), np.pad(flow @ [1, 1j], 1)
    touched = without_holes(touched)
    depth_px = cell_px * depths(touched)
    lobes = itertools.combinations(_lobes(depth_px, doubled, cell_px), 2)
    if any(cell_px * np.hypot(*(one - other)) >= _NEAREST_PX for one, other in lobes):
        return True
    # The two loops of one long whorl point away from each other, along the line between them.
    return any(
        abs(np.angle(way / other_way)) <= _MOST_SPLAY_RAD
        and cell_px * abs(((one - other) / np.sign(way + other_way)).imag) >= _NEAREST_PX
        for (one, way), (other, other_way) in itertools.combinations(_cores(doubled, depth_px), 2)
    )


def _cores(doubled: Flow, depth_px: Depths) -> list[tuple[complex, complex]]:
    """Returns the cell of each loop of the ridges, and the way that it points, as x + iy."""
    steps = np.arange(-_CORE_RADIUS_CELLS, _CORE_RADIUS_CELLS + 1)
    offsets = steps + 1j * steps[:, None]
    ring = (np.abs(offsets) > 1) & (np.abs(offsets) < _CORE_RADIUS_CELLS + 0.5)
    loop = ring * np.exp(1j * np.angle(offsets)) / ring.sum()
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(doubled, _CORE_RADIUS_CELLS), loop.shape
    )
    strength = np.abs(response := np.vecdot(loop, around).sum(2))
    peaks = (strength >= _LEAST_CORE) & (strength == maximum_around(strength, _CORE_RADIUS_CELLS))
    peaks &= depth_px >= _CORE_DEPTH_PX
    found = [(complex(x, y), response[y, x] / strength[y, x]) for y, x in np.argwhere(peaks)]
    if len(found) < 2:
        return found
    # An arch has no true core. Nor have the ridges that sag beside the deltas of a rolled print,
    # but those point away from its core.
    true = [one for one in found if _is_singular(around[int(one[0].imag), int(one[0].real)])]
    return [
        one
        for one in found
        if one in true or all(abs(np.angle(one[1] / way)) <= _MOST_SPLAY_RAD for _, way in true)
    ]


def _is_singular(doubled: Flow) -> bool:
    """Tells whether the ridges make half a turn or more on a circle around a square's middle."""
    circle = _CORE_RADIUS_CELLS * (1 + 1j + np.exp(2j * np.pi * np.arange(17) / 16))
    met = doubled[np.rint(circle.imag).astype(int), np.rint(circle.real).astype(int)]
    return bool(met.all() and np.angle(met[1:] / met[:-1]).sum() > np.pi)


def _lobes(depth_px: Depths, doubled: Flow, cell_px: float) -> list[np.ndarray]:
    """Returns the middle cell of each part of the touched area that is shaped like a fingertip."""
    touched, least_px = depth_px > 0, _THINNEST_PX / 2
    if depth_px.max() >= least_px + _NECK_PX and is_one_hill(depth_px, least_px, _NECK_PX):
        return []
    from scipy import ndimage
    from skimage import morphology, segmentation

    # Peaks that no deep neck parts become one plateau, and so one lobe.
    levelled = morphology.reconstruction(depth_px - _NECK_PX, depth_px)
    peaks = morphology.local_maxima(levelled) & (depth_px >= least_px)
    seeds, count = ndimage.label(peaks, np.ones((3, 3)))
    if count < 2:
        return []
    lobes, tips = segmentation.watershed(-depth_px, seeds, mask=touched), []
    for lobe in (lobes == number for number in range(1, count + 1)):
        if abs(doubled[lobe].sum()) < _MOST_STRAIGHTNESS * np.abs(doubled[lobe]).sum():
            tips.append((cell_px**2 * lobe.sum(), np.argwhere(lobe).mean(0)))
    smallest_px = max([_SMALLEST_FINGER_PX] + [_SMALLEST_SHARE * area_px for area_px, _ in tips])
    return [middle for area_px, middle in tips if area_px >= smallest_px]
