"""Finds the true minutiae of a flawless ridge pattern by thinning its lines.

This method has nothing in common with the minutiae extractor's, so it can be used to test that.
"""

import numpy as np
from scipy import ndimage
from skimage import morphology

from fpvit.minutiae.points import BIFURCATION, ENDING, Minutiae

_TRACE_STEPS = 12
_SHORTEST_LINE = 7  # Anything shorter is a burr of the thinning, or a dot with no direction.
_SMALLEST_PAIR_PX = 8  # Two opposed ends that lie closer are a dot, a pinhole or a nick.
_AROUND = (1, -1, 1j, -1j, 1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)


def trace_minutiae(ridges: np.ndarray) -> Minutiae:
    """Finds endings at the ends of the thinned ridges, and bifurcations at the ends of valleys."""
    rows = []
    for kind, lines in ((ENDING, ridges > 0), (BIFURCATION, ridges < 0)):
        skeleton = np.pad(morphology.skeletonize(lines)[1:-1, 1:-1], 1)
        neighbours = ndimage.convolve(skeleton.astype(np.uint8), np.ones((3, 3), np.uint8)) - 1
        for y, x in np.argwhere(skeleton & (neighbours == 1)):
            path = _follow(skeleton, complex(x, y))
            if len(path) >= _SHORTEST_LINE:
                rows.append((x, y, np.angle(path[-1] - path[0]), kind, 1.0))
    found = Minutiae.from_array(rows)
    near = np.abs(found.position[:, None] - found.position) < _SMALLEST_PAIR_PX
    opposed = np.cos(found.angle_rad[:, None] - found.angle_rad) < 0
    return found[~(near & opposed).any(axis=1)]


def _follow(skeleton: np.ndarray, start: complex) -> list[complex]:
    """Follows a thinned line from its end, and returns its first pixels up to any fork."""
    path = [start]
    while len(path) < _TRACE_STEPS:
        around = (path[-1] + step for step in _AROUND)
        onward = [p for p in around if skeleton[int(p.imag), int(p.real)] and p not in path]
        if not onward or any(abs(p - onward[0]) > 1 for p in onward):
            break
        path.append(onward[0])
    return path
