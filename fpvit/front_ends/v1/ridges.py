"""Finds the ridges, the foreground, the core and the minutiae of a print, by classical filters."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy import fft, ndimage, spatial, special
from skimage import measure, morphology

from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.filters import CELL_PX, ComplexGrid, RealGrid, blur, local_rms, shrink
from fpvit.prints.canvas import Pose
from fpvit.prints.minutiae import BIFURCATION, ENDING, MAX_MINUTIAE, Minutiae

# The filters are wide enough for periods from 6 to 14 px. Tuning them to each print's own period
# gains nothing, and fails where a sensor's border is mistaken for ridges.
RIDGE_PERIOD_PX = 9.0


@dataclass(frozen=True)
class Ridges:
    """This class holds the ridge analysis of an image, as arrays on the working grid.

    The grid reaches a little past the image's right and bottom.

    Attributes:
        inside: Whether each cell lies on the image.
        grey: The image minus its mean.
        detail: The image band-passed to the scale of ridges, in grey levels, with ridges positive.
        contrast: The local root mean square of `detail`.
        wave: The enhanced ridges. The phase is 0 on a crest, and grows along the normal.
        normal_rad: The direction across the ridges, in [0, pi].
        clarity: The share of `detail` that follows that direction. It is about 0.15 in noise.
    """

    inside: Bool[np.ndarray, "rows columns"]
    grey: RealGrid
    detail: RealGrid
    contrast: RealGrid
    wave: ComplexGrid
    normal_rad: RealGrid
    clarity: RealGrid


def find_ridges(grey: Float[np.ndarray, "height width"]) -> Ridges:
    """Estimates the ridge flow, and enhances the ridges by filtering along it twice.

    A long filter bridges creases and dry gaps but rounds off tight curves. A short one then runs on
    an even mix of that result and the image, which brings back the detail that was real.
    """
    grid = filters.to_grid(grey - grey.mean())
    inside = np.zeros(grid.shape, bool)
    inside[: -(-grey.shape[0] // CELL_PX), : -(-grey.shape[1] // CELL_PX)] = True
    detail = -filters.band_pass(grid, RIDGE_PERIOD_PX, width=0.55) * inside
    contrast = local_rms(detail, 7.0)
    floor = 0.05 * np.percentile(contrast[inside][::7], 95) + 1e-5
    # Saturation keeps blots and the edges of creases from outweighing the ridges around them.
    even = np.tanh(detail / (contrast + floor))

    normal_rad = filters.half_angle(_flow(even))
    bridged = filters.follow_ridges(even, normal_rad, 5.6, RIDGE_PERIOD_PX, width=0.5)
    power = np.abs(bridged) ** 2 / 2
    clarity = blur(power, 6.0) / (blur(even**2, 6.0) + 0.03)

    mixed = 0.5 * bridged.real / (np.sqrt(blur(power, 4.0)) + 0.08) + 0.7 * even
    normal_rad = filters.half_angle(blur(filters.doubled_normal(mixed), 6.0))
    wave = filters.follow_ridges(mixed, normal_rad, 4.4, RIDGE_PERIOD_PX, width=0.6)
    return Ridges(inside, grid, detail, contrast, wave, normal_rad, clarity)


def ridge_frequency(ridges: Ridges, mask: Bool[np.ndarray, "rows columns"]) -> RealGrid:
    """Returns the local ridge frequency in ridges per pixel.

    It is the rate at which the phase grows along the normal, averaged over about one ridge.
    """
    wave, normal_rad = ridges.wave, ridges.normal_rad
    growth, weight = np.zeros((2, *wave.shape), np.float32)
    for axis, along in ((0, np.sin(normal_rad)), (1, np.cos(normal_rad))):
        step = np.roll(wave, -1, axis) * wave.conj()
        # Where the normal wraps around, the next cell's phase runs backwards. Leave those out.
        trust = np.abs(step) * mask * (np.abs(np.roll(normal_rad, -1, axis) - normal_rad) < 1)
        growth += trust * along * np.angle(step)
        weight += trust * along**2
    prior = 0.01  # This makes the result the usual period where there are no ridges.
    cycles = blur(growth, 6.0) / (2 * np.pi * CELL_PX) + prior / RIDGE_PERIOD_PX
    return cycles / (blur(weight, 6.0) + prior)


def _flow(even: RealGrid) -> ComplexGrid:
    """Returns the doubled ridge normal, filled in from the surroundings where it is incoherent."""
    doubled = filters.doubled_normal(even)
    local = blur(doubled, 6.0) / (blur(np.abs(doubled), 6.0) + 0.01)
    coherence = np.abs(local)
    return blur(local * coherence, 16.0) + 0.3 * local * coherence**2


# The foreground is the print without sensor borders, residue of earlier prints, writing and paper.

_BLOCK = 4  # Shapes are judged on blocks of 4 x 4 cells, which are 8 px wide.
_CLEAR = 0.33  # Noise does not reach this clarity over any area.
_TRACEABLE = 0.17
_FAINTEST = 0.002  # This is half a grey level of an 8-bit image.
_RESIDUE = 0.12  # Ridges below this share of the clear ridges' strength are residue.
SMALLEST_AREA_PX = 3000

Mask = Bool[np.ndarray, "rows columns"]


def find_foreground(ridges: Ridges) -> Mask:
    """Returns the mask of the connected areas that hold most of the clear ridges.

    The mask is empty if no ridges are clear. Clarity does not depend on contrast, so faint ridges
    are kept. Only ridges that are many times fainter than the clear ones are dropped, because that
    is how residue on a sensor looks.
    """
    inside = shrink(ridges.inside.astype(np.float32), _BLOCK)
    clarity = shrink(ridges.clarity * ridges.inside, _BLOCK)
    clarity = ndimage.gaussian_filter(clarity, 1.2) / (ndimage.gaussian_filter(inside, 1.2) + 1e-3)
    strength = shrink(ridges.contrast, _BLOCK) * np.sqrt(clarity)
    clear = _open((clarity > _CLEAR) & (strength > _FAINTEST) & (inside > 0.5), 2)
    if not clear.any():
        return np.zeros_like(ridges.inside)
    strength /= np.percentile(strength[clear], 75)
    blocks = _open((clarity > _TRACEABLE) & (strength > _RESIDUE) & (inside > 0.5), 2)
    regions = measure.label(blocks, connectivity=1)
    evidence = np.bincount(regions.ravel(), (clear * blocks * np.minimum(strength, 1)).ravel())
    blocks &= np.isin(regions, np.flatnonzero(evidence > 0.25 * evidence.max()))
    margin = 3
    closed = morphology.closing(np.pad(blocks, margin + 1), morphology.disk(margin))
    blocks = ndimage.binary_fill_holes(closed)[margin + 1 : -margin - 1, margin + 1 : -margin - 1]
    return _trim_halo(blocks, ridges)


def _open(blocks: Mask, radius: int) -> Mask:
    """Removes shapes as thin as a line, such as the edge of a sensor or a card, or a pen stroke."""
    return morphology.opening(blocks, morphology.disk(radius), mode="min")


def _trim_halo(blocks: Mask, ridges: Ridges) -> Mask:
    """Refines a mask of blocks into a mask of cells, and drops its small regions.

    The filters ring on past the last ridge, so near the outline only cells with real contrast stay.
    """
    shape = ridges.inside.shape
    core = filters.resize(morphology.erosion(blocks, morphology.disk(2), mode="min"), shape) > 0.5
    nearby = filters.resize(ndimage.maximum_filter(shrink(ridges.contrast, _BLOCK), 5), shape)
    inked = local_rms(ridges.detail, 3.0) > 0.3 * nearby
    mask = (filters.resize(blocks, shape) > 0.3) & (core | inked)
    share = blur(mask.astype(np.float32), 6.0)
    mask = (share > 0.5 * blur(ridges.inside.astype(np.float32), 6.0)) & ridges.inside
    regions = measure.label(mask, connectivity=1)
    large = np.bincount(regions.ravel()) * CELL_PX**2 >= SMALLEST_AREA_PX
    return mask & large[regions]


# The core is the point that all impressions of a finger are centred on.

_BLOCK_PX = _BLOCK * CELL_PX
_SIGMA_PX = 24.0
_REACH = 8  # The core detector's radius is this many blocks.
_SOFTNESS = 0.05


def find_pose(ridges: Ridges, mask: Mask) -> Pose:
    """Finds the core and its tilt, as the place where the ridge flow is most like a loop's top.

    The same test picks the crest of an arch. Being upright counts as much as the likeness does,
    which selects the upper of a whorl's two cores. Places with nearly equal scores are averaged, so
    that noise cannot make the result jump between them.
    """
    cosine, sine = (shrink(part(2 * ridges.normal_rad) * mask, _BLOCK) for part in (np.cos, np.sin))
    flow = cosine + 1j * sine
    reach = np.arange(-_REACH, _REACH + 1) * _BLOCK_PX
    offset = reach + 1j * reach[:, None]
    weight = np.exp(-0.5 * (np.abs(offset) / _SIGMA_PX) ** 2) * (offset != 0)
    # The doubled normal makes one turn around a core, and it is -1 above an upright core.
    core = -1j * np.exp(1j * np.angle(offset)) * weight / weight.sum()
    cover = shrink(mask.astype(np.float32), _BLOCK)

    # Straight ridges that end at the outline look like half a core. Only half of that response is
    # subtracted, so that the rest still draws the result toward a core outside the print.
    (turning, mean_flow), (lopsided, weighed) = _correlate([flow, cover], [core, np.abs(core)])
    response = turning - 0.5 * mean_flow / (weighed.real + 1e-3) * lopsided
    score = np.abs(response) + response.real
    share = np.exp((score - score.max()) / _SOFTNESS) * cover
    share /= share.sum()
    y_px, x_px = _BLOCK_PX * np.array(ndimage.center_of_mass(share)) + (_BLOCK_PX - CELL_PX) / 2
    return Pose(float(x_px), float(y_px), float(np.angle((share * response).sum())))


def _correlate(fields: list[np.ndarray], kernels: list[np.ndarray]) -> np.ndarray:
    """Cross-correlates each field with each kernel, taking zeros beyond the fields' edges."""
    rows, columns = fields[0].shape
    shape = [fft.next_fast_len(side + _REACH) for side in (rows, columns)]
    responses = fft.fft2(np.flip(kernels, (1, 2)).conj(), shape)
    spectra = fft.fft2(np.array(fields, complex), shape)[:, None] * responses
    return fft.ifft2(spectra)[..., _REACH : _REACH + rows, _REACH : _REACH + columns]


# Minutiae are found as the spirals in the phase of the ridges.
#
# Going once around a minutia crosses one ridge more on one side than on the other, so the phase
# comes back a full turn out. Unlike the ends and forks of a thinned image, that does not change
# when pressure turns an ending into a bifurcation. Nor does a crease or a pore make a spiral, since
# the ridges on both sides of it keep in step.

_MIN_EDGE_PX = 6.0
_MIN_QUALITY = 0.25
_FLAW_PX = 6.0
# These are the corners of a square of four cells, clockwise on screen, as x + iy.
_CORNERS = np.array([0, 1, 1 + 1j, 1j])


def extract(ridges: Ridges, mask: Mask) -> Minutiae:
    """Finds the minutiae inside `mask`, and returns them best first, in pixels at 500 ppi."""
    spirals = _without_flaws(_spirals(ridges, mask))
    outline = mask & ~ndimage.binary_erosion(mask)
    edge_px = _tree(CELL_PX * np.argwhere(outline) @ [1j, 1]).query(_points(spirals.position))[0]
    rated = replace(spirals, quality=_quality(spirals, ridges, edge_px))
    return rated[(edge_px >= _MIN_EDGE_PX) & (rated.quality >= _MIN_QUALITY)].best(MAX_MINUTIAE)


def _quality(spirals: Minutiae, ridges: Ridges, edge_px: np.ndarray) -> np.ndarray:
    """Estimates the chance that each spiral will show again in another impression.

    The weights are a rounded logistic regression on inked prints from NIST's MINEX III imagery.
    """
    cells = tuple(np.rint([spirals.y_px / CELL_PX, spirals.x_px / CELL_PX]).astype(int))
    strength = local_rms(ridges.wave, 10.0)[cells]
    # A crease or scar is lighter than its surroundings, and a blot darker.
    shade = np.abs(blur(ridges.grey, 4.0) - blur(ridges.grey, 14.0)) / (ridges.contrast + 1e-3)
    first, second, gap_px, opposed = _neighbours(spirals, 36.0)
    closeness = np.exp(-0.5 * (gap_px / 12) ** 2) * opposed
    opposition = np.bincount(np.append(first, second), np.tile(closeness, 2), len(spirals))
    return special.expit(
        7.0 * strength - shade[cells] - 0.85 * opposition - 1.8 * np.exp(-edge_px / 8) - 4.9
    )


def _spirals(ridges: Ridges, mask: Mask) -> Minutiae:
    """Finds candidate minutiae, at each square of four cells that the phase winds around."""
    # The wave is zero at a spiral, so only squares on the edge of a ridge can hold one.
    crest = ridges.wave.real > 0
    corner = crest[:-1, :-1]
    mixed = (corner != crest[:-1, 1:]) | (corner != crest[1:, 1:]) | (corner != crest[1:, :-1])
    rows, columns = np.nonzero(mixed & mask[:-1, :-1])
    cells = rows + _CORNERS.imag.astype(int)[:, None], columns + _CORNERS.real.astype(int)[:, None]
    normals, waves = ridges.normal_rad[cells], ridges.wave[cells]
    # A normal has no sign of its own; one that points the other way sees the phase run backwards.
    waves = np.where(np.abs(normals - normals[0]) > np.pi / 2, waves.conj(), waves)
    steps = np.angle(np.roll(waves, -1, axis=0) * waves.conj())
    winding = np.rint(steps.sum(0) / (2 * np.pi))
    found = winding != 0
    rows, columns, waves, winding = rows[found], columns[found], waves[:, found], winding[found]

    weights = 1 / (np.abs(waves) + 1e-6)
    cell = columns + 1j * rows + (weights * _CORNERS[:, None]).sum(0) / weights.sum(0)
    direction = -1j * winding * np.exp(1j * normals[0, found])
    # The extra line starts at the spiral. If it is a ridge this is an ending, else a bifurcation.
    ahead = cell + direction * RIDGE_PERIOD_PX / 2 / CELL_PX
    level = ndimage.map_coordinates(ridges.wave.real, [ahead.imag, ahead.real], order=1)
    kind = np.where(level > 0, ENDING, BIFURCATION)
    fields = (_points(CELL_PX * cell), np.angle(direction), kind, np.ones(len(cell)))
    return Minutiae.from_array(np.column_stack(fields))


def _without_flaws(spirals: Minutiae) -> Minutiae:
    """Removes pairs of opposite spirals that lie close together, starting with the closest.

    Such a pair is a flaw in one ridge and not two minutiae.
    """
    keep = np.ones(len(spirals), bool)
    for first, second, gap_px, opposed in zip(*_neighbours(spirals, _FLAW_PX), strict=True):
        if keep[first] and keep[second]:
            if opposed:
                keep[first] = keep[second] = False
            elif gap_px < 1.5 * CELL_PX:
                keep[second] = False  # This is one spiral, seen from two neighbouring squares.
    return spirals[keep]


def _neighbours(spirals: Minutiae, radius_px: float) -> tuple[np.ndarray, ...]:
    """Finds the pairs of spirals within the radius, closest first.

    The four arrays hold each pair's two indices, its distance, and whether the two point in
    opposite directions.
    """
    first, second = _tree(spirals.position).query_pairs(radius_px, output_type="ndarray").T
    gap_px = np.abs(spirals.position[first] - spirals.position[second])
    opposed = np.cos(spirals.angle_rad[first] - spirals.angle_rad[second]) < 0
    order = np.lexsort((second, first, gap_px))
    return first[order], second[order], gap_px[order], opposed[order]


def _points(position: np.ndarray) -> np.ndarray:
    return np.column_stack([position.real, position.imag])


def _tree(position: np.ndarray) -> spatial.KDTree:
    return spatial.KDTree(_points(position))
