"""Finds what in an image belongs to other fingers: a neighbour, or the trace of the last one.

`faint_kinds` and `may_show_several_fingers` take NumPy's arrays or JAX's. They have no loop or
branch that depends on the image, so an exported graph can hold them.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Complex, Float

from fpvit.front_ends.v2.grids import Grid, join, maximum_around, pool
from fpvit.front_ends.v2.operations import Operations
from fpvit.front_ends.v2.single_print import Evidence
from fpvit.prints.minutiae import FAINT, ON_TRACE, ON_WINDOW_EDGE, Minutiae
from fpvit.prints.neighbourhoods import top_k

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
_LEAST_TOUCHED = 0.4
# A graph looks at so many cores, follows the background around so many pairs of corners, and
# follows a path from the thickest point of the outline for so many cells.
_MOST_CORES, _MOST_TURNS, _LONGEST_PATH = 12, 4, 48

_STEPS = np.arange(-_CORE_RADIUS_CELLS, _CORE_RADIUS_CELLS + 1)
_OFFSETS = _STEPS + 1j * _STEPS[:, None]
_RING = (np.abs(_OFFSETS) > 1) & (np.abs(_OFFSETS) < _CORE_RADIUS_CELLS + 0.5)
_LOOP = _RING * np.exp(1j * np.angle(_OFFSETS)) / _RING.sum()  # This is the flow around a core.
_CIRCLE = np.round(_CORE_RADIUS_CELLS * np.exp(2j * np.pi * np.arange(17) / 16))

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
    touched, doubled = np.pad(share[..., 0] > _LEAST_TOUCHED, 1), np.pad(flow @ [1, 1j], 1)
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


def may_show_several_fingers(ops: Operations, evidence: Evidence, scale: Grid = 1.0) -> Grid:
    """Is true wherever `shows_several_fingers` is, and also for any other outline with two lobes.

    It does not measure the lobes, so the second may be a joint or a thick sliver of a neighbour.
    """
    xp = evidence.flow.__array_namespace__()
    coarse = pool(pool(join(evidence.touched, evidence.flow)[None]))[0]
    coarse = xp.pad(coarse, [(1, 1), (1, 1), (0, 0)])
    cell_px, ridged_px = _LOBE_CELL_PX * scale, evidence.ridged_px * scale * scale
    depth_px = cell_px * depths(_filled(coarse[..., 0] > _LEAST_TOUCHED))
    has_two = _has_two_hills(depth_px) | _has_two_cores(ops, coarse[..., 1:], depth_px, cell_px)
    return (has_two & (ridged_px >= 2 * _SMALLEST_FINGER_PX)) | (ridged_px > _LARGEST_FINGER_PX)


def with_faint_marked(minutiae: Minutiae, evidence: Evidence) -> Minutiae:
    """Gives the kind `FAINT` or `ON_TRACE` to the minutiae that may be another finger's."""
    return replace(minutiae, kind=faint_kinds(minutiae, np.ones(len(minutiae), bool), evidence))


def faint_kinds(minutiae: Minutiae, present: Grid, evidence: Evidence) -> Grid:
    """Returns the kind of each minutia, which is `FAINT` or `ON_TRACE` if it may be a trace's.

    A trace is fainter than the finger beside it, but so is the rim of a dry finger. Minutiae in
    such a zone are therefore only marked, and a decision checks that it does not rest on them. A
    large zone whose ridges break off against those of the finger is a trace for certain.
    """
    xp = evidence.mask.__array_namespace__()
    grids = pool(join(evidence.mask, evidence.level, evidence.brightness, evidence.flow)[None])[0]
    ridged, flow = grids[..., 0] > 0.5, grids[..., 3:]
    if xp is np and not ridged.any():
        return minutiae.kind
    strength = _strength(ridged, grids[..., 1], grids[..., 2])
    faint = _zone(ridged, strength < _FAINT)
    if xp is np and not faint.any():
        return minutiae.kind
    x, y = (
        xp.clip(xp.floor(along / _TRACE_CELL_PX), 0, side - 1)
        for along, side in zip((minutiae.x_px, minutiae.y_px), ridged.shape[::-1], strict=True)
    )

    def inside(zone: Cells) -> Grid:
        return (_values_at(zone.astype(xp.float32), x, y) > 0) & present

    # JAX takes every step, and NumPy skips those that cannot change the result.
    seam, is_large = _seam(faint, ridged, flow), inside(faint).sum() >= _FEWEST_ON_TRACE
    if xp is not np or is_large:
        # The rim of a dry finger is faint as well, and then the seam lies further out.
        faintest = _zone(ridged, strength < _FAINTEST)
        counts = is_large & (inside(faintest).sum() >= _FEWEST_ON_TRACE)
        seam = xp.maximum(seam, xp.where(counts, _seam(faintest, ridged, flow), 0))
    kind, zone = xp.where(is_large & (seam >= _SURE_SEAM), ON_TRACE, FAINT), faint
    if xp is not np or seam >= _LEAST_SEAM:
        zone = _zone(ridged, strength < xp.where(seam >= _LEAST_SEAM, _FAINT_BESIDE_SEAM, _FAINT))
    # A trace also shows through the rim of the finger, and their crossing makes false minutiae.
    is_faint = inside(maximum_around(zone, 1)) & (minutiae.kind != ON_WINDOW_EDGE)
    is_marked = is_faint & (is_faint.sum() >= _FEWEST_FAINT) & (faint.sum() > 0)
    return xp.where(is_marked, kind, minutiae.kind).astype(minutiae.kind.dtype)


def _cores(doubled: Flow, depth_px: Depths) -> list[tuple[complex, complex]]:
    """Returns the cell of each loop of the ridges, and the way that it points, as x + iy."""
    around = np.lib.stride_tricks.sliding_window_view(
        np.pad(doubled, _CORE_RADIUS_CELLS), _LOOP.shape
    )
    strength = np.abs(response := np.vecdot(_LOOP, around).sum(2))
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
    met = doubled[tuple(_CORE_RADIUS_CELLS + np.array([_CIRCLE.imag, _CIRCLE.real], int))]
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


def _filled(shape: Cells) -> Cells:
    """Does what `without_holes` does in a fixed number of sweeps along the rows and columns."""
    xp = shape.__array_namespace__()

    def same_run(walls: Grid) -> Grid:
        steps = xp.arange(walls.shape[1], dtype=xp.float32)
        passed = walls @ (steps[:, None] <= steps).astype(xp.float32)
        return (passed[:, :, None] == passed[:, None]).astype(xp.float32) * (1 - walls[..., None])

    walls = shape.astype(xp.float32)
    runs = same_run(walls.T), same_run(walls)
    outside = (xp.arange(walls.shape[0], dtype=xp.float32)[:, None] + walls < 1).astype(xp.float32)
    for run in _MOST_TURNS * runs:
        outside = xp.minimum((run * outside.T[:, None]).sum(2), 1)
    return outside < 1


def _has_two_hills(depth_px: Depths) -> Grid:
    """Is the opposite of `is_one_hill`, in a fixed number of steps."""
    xp = depth_px.__array_namespace__()
    rows, columns = (xp.arange(side, dtype=xp.float32) for side in depth_px.shape)
    order = rows[:, None] * columns.shape[0] + columns
    first = xp.where(depth_px == depth_px.max(), order, np.inf).min()
    reached = xp.where(order == first, depth_px, 0)
    for _ in range(_LONGEST_PATH):
        reached = xp.minimum(maximum_around(reached, 1), depth_px)
    return ((depth_px >= _THINNEST_PX / 2) & (reached <= depth_px - _NECK_PX)).sum() > 0


def _has_two_cores(ops: Operations, flow: Grid, depth_px: Depths, cell_px: Grid) -> Grid:
    """Tells whether two of the `_cores` lie side by side, as `shows_several_fingers` does."""
    xp, width = flow.__array_namespace__(), flow.shape[1]
    kernel = np.array([[_LOOP.real, -_LOOP.imag], [_LOOP.imag, _LOOP.real]], np.float32)
    response = ops.convolve(flow[None], kernel.transpose(2, 3, 0, 1))[0]
    strength = xp.sqrt((response * response).sum(-1))
    is_peak = strength >= maximum_around(strength, _CORE_RADIUS_CELLS)
    is_peak &= depth_px >= _CORE_DEPTH_PX
    (best,), (places,) = top_k(xp.where(is_peak, strength, 0).reshape(1, -1), _MOST_CORES)
    y = xp.floor((places.astype(xp.float32) + 0.5) / width)
    x, is_core = places.astype(xp.float32) - y * width, best >= _LEAST_CORE
    way_x, way_y = (_values_at(response[..., n], x, y) / xp.maximum(best, 1e-6) for n in (0, 1))
    lean_alike = way_x[:, None] * way_x + way_y[:, None] * way_y >= math.cos(_MOST_SPLAY_RAD)

    circle = x[:, None] + np.float32(_CIRCLE.real), y[:, None] + np.float32(_CIRCLE.imag)
    cos, sin = (_values_at(flow[..., n], *circle) for n in (0, 1))
    turns = xp.arctan2(
        sin[:, 1:] * cos[:, :-1] - cos[:, 1:] * sin[:, :-1],
        cos[:, 1:] * cos[:, :-1] + sin[:, 1:] * sin[:, :-1],
    )
    is_true = is_core & ((xp.abs(cos) + xp.abs(sin)).min(1) > 0) & (turns.sum(1) > math.pi)
    is_core = is_true | (is_core & ((is_true & ~lean_alike).sum(1) == 0))

    mean_x, mean_y = way_x[:, None] + way_x, way_y[:, None] + way_y
    aside_px = cell_px * xp.abs((y[:, None] - y) * mean_x - (x[:, None] - x) * mean_y)
    is_apart = aside_px >= _NEAREST_PX * xp.sqrt(mean_x * mean_x + mean_y * mean_y)
    return (is_core[:, None] & is_core & lean_alike & is_apart).sum() > 0


def _values_at(values: Float[Grid, "rows columns"], x: Grid, y: Grid) -> Grid:
    """Looks up cells by a matrix product, and gives 0 beyond the grid."""
    xp = values.__array_namespace__()
    row, column = (
        (along[..., None] == xp.arange(side, dtype=xp.float32)).astype(xp.float32)
        for along, side in zip((y, x), values.shape, strict=True)
    )
    return (row @ values * column).sum(-1)


def _strength(
    ridged: Cells, level: Float[Grid, "rows columns"], brightness: Float[Grid, "rows columns"]
) -> Float[Grid, "rows columns"]:
    """Rates the ridges against the strongest, by their contrast or else by their darkness."""
    xp, strong = level.__array_namespace__(), _quantile(level, ridged, 0.9)
    usual = _mean(brightness, ridged & (level >= 0.75 * strong))
    # A smudge has little contrast too, but it is no lighter than the ridges around it.
    is_lighter = brightness > usual + 0.3 * (strong - level)
    # Valleys and ridges lie about this many deviations from the mean grey.
    ink = _quantile(brightness + 1.2 * level, ridged, 0.95) - (brightness - 1.4 * level)
    contrast = xp.where(is_lighter, level / (0.9 * strong), 1)
    return xp.minimum(contrast, ink / _quantile(ink, ridged, 0.9))


def _zone(ridged: Cells, is_faint: Cells) -> Cells:
    """Returns the faint ridges, without the thin rim that every finger has."""
    apart = ridged & ~maximum_around(ridged & ~is_faint, 2)
    return _without_slivers(ridged & is_faint) | apart


def _seam(faint: Cells, ridged: Cells, flow: Float[Grid, "rows columns 2"]) -> Grid:
    """Measures from 0 to 1 how far the flow breaks where a faint zone meets the finger.

    It is 1 if they do not meet.
    """
    xp, finger = flow.__array_namespace__(), _without_slivers(ridged & ~faint)
    border = maximum_around(faint, 1) & maximum_around(finger, 1) & ridged
    length = xp.sqrt(flow[..., 0] ** 2 + flow[..., 1] ** 2)
    cosine, sine, weight = (
        _sum_around(xp.where(ridged, part / (length + 1e-6), 0))
        for part in (flow[..., 0], flow[..., 1], length)
    )
    return 1 - _mean(xp.sqrt(cosine * cosine + sine * sine) / (weight + 1e-6), border)


def _sum_around(values: Float[Grid, "rows columns"]) -> Float[Grid, "rows columns"]:
    """Sums the square of nine cells around each cell."""
    xp = values.__array_namespace__()
    down, across = (
        (xp.abs(steps[:, None] - steps) <= 1).astype(xp.float32)
        for steps in (xp.arange(side, dtype=xp.float32) for side in values.shape)
    )
    return down @ values @ across


def _mean(values: Float[Grid, "rows columns"], cells: Cells) -> Grid:
    """Returns the mean of the values in some cells, or 0 if there are none."""
    xp = values.__array_namespace__()
    return xp.where(cells, values, 0).sum() / xp.maximum(cells.astype(xp.float32).sum(), 1)


def _quantile(values: Float[Grid, "rows columns"], cells: Cells, share: float) -> Grid:
    """Returns a quantile of the values in some cells, several times as fast as `np.quantile`."""
    xp, last = values.__array_namespace__(), cells.sum() - 1
    rank = xp.floor(share * last + 0.01)  # The margin makes float32 give the same rank.
    if xp is np:
        return np.partition(values[cells], int(rank))[int(rank)]
    # LiteRT's converter fails on a `top_k` whose places are not used.
    _, (order,) = top_k(xp.where(cells, values, -np.inf).reshape(1, -1), values.size)
    steps = xp.arange(values.size, dtype=xp.float32)
    place = xp.where(steps == last - rank, order.astype(xp.float32), 0).sum()
    return xp.where(steps == place, values.ravel(), 0).sum()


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
    xp = shape.__array_namespace__()
    squared = xp.where(shape, np.float32(np.inf), np.float32(0))
    for _ in range(2):
        steps = xp.arange(squared.shape[0], dtype=xp.float32)
        squared = (squared[:, None] + ((steps - steps[:, None]) ** 2)[..., None]).min(0).T
    return xp.sqrt(squared.astype(float))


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
