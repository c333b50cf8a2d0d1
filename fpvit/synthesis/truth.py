"""The true minutiae of a flawless ridge pattern, by thinning.

This shares no method with the extractor, so it can judge it.
"""

import numpy as np
from scipy import ndimage
from skimage import morphology

from fpvit.minutiae.points import BIFURCATION, ENDING, Minutiae

_TRACE_STEPS = 12
_SHORTEST_LINE = 7  # Anything shorter is a burr of the thinning, or a dot with no direction.
_AROUND = (1, -1, 1j, -1j, 1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)


def trace_minutiae(ridges: np.ndarray) -> Minutiae:
    """An ending is the end of a ridge, and a bifurcation the end of a valley."""
    rows = []
    for kind, lines in ((ENDING, ridges > 0), (BIFURCATION, ridges < 0)):
        skeleton = np.pad(morphology.skeletonize(lines)[1:-1, 1:-1], 1)
        neighbours = ndimage.convolve(skeleton.astype(np.uint8), np.ones((3, 3), np.uint8)) - 1
        for y, x in np.argwhere(skeleton & (neighbours == 1)):
            path = _follow(skeleton, complex(x, y))
            if len(path) >= _SHORTEST_LINE:
                rows.append((x, y, np.angle(path[-1] - path[0]), kind, 1.0))
    return Minutiae.from_array(rows)


def _follow(skeleton: np.ndarray, start: complex) -> list[complex]:
    """The pixels of a line from its end, up to a fork."""
    path = [start]
    while len(path) < _TRACE_STEPS:
        around = (path[-1] + step for step in _AROUND)
        onward = [p for p in around if skeleton[int(p.imag), int(p.real)] and p not in path]
        if not onward or any(abs(p - onward[0]) > 1 for p in onward):
            break
        path.append(onward[0])
    return path
