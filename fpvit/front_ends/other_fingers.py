"""Finds what in an image belongs to other fingers: a neighbour, or the trace of the last one."""

import itertools
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Complex, Float

from fpvit.front_ends.v2.grids import join, maximum_around, pool
from fpvit.front_ends.v2.single_print import Evidence
from fpvit.prints.minutiae import FAINT, ON_TRACE, ON_WINDOW_EDGE, Minutiae

# These tell several fingers from one that has a crease or a neighbour's sliver.
_LOBE_CELL_PX = 16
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

# The limits for a trace were chosen on MINEX prints, alone and over the faint copies of others.
_TRACE_CELL_PX = 8
# These three are shares of the print's strongest ridges.
_FAINTEST, _FAINT, _FAINT_BESIDE_SEAM = 0.38, 0.5, 0.65
_LEAST_SEAM, _SURE_SEAM = 0.04, 0.055
_FEWEST_FAINT, _FEWEST_ON_TRACE = 3, 12

Cells = Bool[np.ndarray, "rows columns"]


def shows_several_fingers(evidence: Evidence, scale: float = 1.0) -> bool:
    """Tells whether an image has two fingertips, as separate lobes or as cores side by side.

    `scale` is the true size of a pixel, over its size at 500 ppi.
    """
    cell_px, ridged_px = _LOBE_CELL_PX * scale, evidence.ridged_px * scale**2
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
    deep = np.argwhere(depth_px >= _CORE_DEPTH_PX)
    if not len(deep) or cell_px * np.hypot(*np.ptp(deep, 0)) < _NEAREST_PX:
        return False  # There is no room for two cores.
    # The two loops of one long whorl point away from each other, along the line between them.
    return any(
        abs(np.angle(way / other_way)) <= _MOST_SPLAY_RAD
        and cell_px * abs(((one - other) / np.sign(way + other_way)).imag) >= _NEAREST_PX
        for (one, way), (other, other_way) in itertools.combinations(_cores(doubled, depth_px), 2)
    )


def with_faint_marked(minutiae: Minutiae, evidence: Evidence) -> Minutiae:
    """Gives the kind `FAINT` or `ON_TRACE` to the minutiae that may be another finger's.

    A trace is fainter than the finger beside it, but so is the rim of a dry finger. Minutiae in
    such a zone are therefore only marked, and a decision checks that it does not rest on them. A
    large zone whose ridges break off against those of the finger is a trace for certain.
    """
    grids = evidence.mask, evidence.level, evidence.brightness, evidence.flow
    share, level, brightness, cosine, sine = np.moveaxis(pool(join(*grids)[None])[0], -1, 0)
    if not (ridged := share > 0.5).any():
        return minutiae
    strength, flow = _strength(ridged, level, brightness), cosine + 1j * sine
    if not (faint := _zone(ridged, strength < _FAINT)).any():
        return minutiae
    at = tuple(
        (along // _TRACE_CELL_PX).astype(int).clip(0, side - 1)
        for along, side in zip((minutiae.y_px, minutiae.x_px), ridged.shape, strict=True)
    )
    seam, kind = _seam(faint, ridged, flow), FAINT
    if faint[at].sum() >= _FEWEST_ON_TRACE:
        # The rim of a dry finger is faint as well, and then the seam lies further out.
        faintest = _zone(ridged, strength < _FAINTEST)
        if faintest[at].sum() >= _FEWEST_ON_TRACE:
            seam = max(seam, _seam(faintest, ridged, flow))
        if seam >= _SURE_SEAM:
            kind = ON_TRACE
    if seam >= _LEAST_SEAM:
        faint = _zone(ridged, strength < _FAINT_BESIDE_SEAM)
    # A trace also shows through the rim of the finger, and their crossing makes false minutiae.
    is_faint = maximum_around(faint, 1)[at] & (minutiae.kind != ON_WINDOW_EDGE)
    if is_faint.sum() < _FEWEST_FAINT:
        return minutiae
    return replace(minutiae, kind=np.where(is_faint, kind, minutiae.kind))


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


def _strength(
    ridged: Cells,
    level: Float[np.ndarray, "rows columns"],
    brightness: Float[np.ndarray, "rows columns"],
) -> Float[np.ndarray, "rows columns"]:
    """Rates the ridges against the strongest, by their contrast or else by their darkness."""
    strong = _quantile(level[ridged], 0.9)
    usual = brightness[ridged & (level >= 0.75 * strong)].mean()
    # A smudge has little contrast too, but it is no lighter than the ridges around it.
    is_lighter = brightness > usual + 0.3 * (strong - level)
    # Valleys and ridges lie about this many deviations from the mean grey.
    ink = _quantile((brightness + 1.2 * level)[ridged], 0.95) - (brightness - 1.4 * level)
    contrast = np.where(is_lighter, level / (0.9 * strong), 1)
    return np.minimum(contrast, ink / _quantile(ink[ridged], 0.9))


def _zone(ridged: Cells, is_faint: Cells) -> Cells:
    """Returns the faint ridges, without the thin rim that every finger has."""
    apart = ridged & ~maximum_around(ridged & ~is_faint, 2)
    return _without_slivers(ridged & is_faint) | apart


def _seam(faint: Cells, ridged: Cells, flow: Complex[np.ndarray, "rows columns"]) -> float:
    """Measures from 0 to 1 how far the flow breaks where a faint zone meets the finger."""
    finger = _without_slivers(ridged & ~faint)
    if not (border := maximum_around(faint, 1) & maximum_around(finger, 1) & ridged).any():
        return 1.0
    flow = np.pad(flow / (np.abs(flow) + 1e-6) * ridged, 1)
    around = np.lib.stride_tricks.sliding_window_view(flow, (3, 3))[border].reshape(-1, 9)
    return float(1 - (np.abs(around.sum(1)) / (np.abs(around).sum(1) + 1e-6)).mean())


def _quantile(values: np.ndarray, share: float) -> float:
    """Returns a quantile, several times as fast as `np.quantile` does."""
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def _without_slivers(cells: Cells) -> Cells:
    """Keeps the parts that are at least three cells wide."""
    return maximum_around(~maximum_around(~cells, 1), 1)


# SciPy and scikit-image can do what the next three do, but importing either would add a quarter of
# a second to a comparison. They are imported only for the rare print that these leave in doubt.


def without_holes(shape: Cells) -> Cells:
    """Fills the holes of a shape that does not touch the grid's edge."""
    outside = np.zeros_like(shape)
    outside[0] = True
    free, count = ~shape, 0
    while count < (count := int(np.count_nonzero(outside))):
        for grid, allowed in ((outside, free), (outside.T, free.T)):
            grid[1:] |= grid[:-1] & allowed[1:]
            grid[:-1] |= grid[1:] & allowed[:-1]
            # A whole run of free cells that begins at the edge is outside too.
            if count == shape.shape[1]:
                grid |= np.logical_and.accumulate(allowed)
                grid[::-1] |= np.logical_and.accumulate(allowed[::-1])
    return ~outside


def depths(shape: Cells) -> Float[np.ndarray, "rows columns"]:
    """Returns each cell's distance from the nearest one that is not part of the shape."""
    squared = np.where(shape, np.float32(np.inf), np.float32(0))
    for _ in range(2):
        steps = np.arange(len(squared), dtype=np.float32)
        squared = (squared[:, None] + ((steps - steps[:, None]) ** 2)[..., None]).min(0).T
    return np.sqrt(squared, dtype=float)


def is_one_hill(heights: Float[np.ndarray, "rows columns"], lowest: float, dip: float) -> bool:
    """Tells whether cells from `lowest` up can all reach the top without going down by `dip`."""
    reached = np.zeros_like(heights)  # This is the lowest point of the best path to the top.
    reached.flat[heights.argmax()] = heights.max()
    wanted = np.where(heights >= lowest, heights - dip, -1)
    while not (reached > wanted).all():
        before, reached = reached, np.minimum(maximum_around(reached, 1), heights)
        if (reached == before).all():
            return False
    return True
