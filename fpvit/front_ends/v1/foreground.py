"""Separates the print from sensor borders, residue of earlier prints, writing and paper."""

import numpy as np
from jaxtyping import Bool
from scipy import ndimage
from skimage import measure, morphology

from fpvit.front_ends.v1 import filters
from fpvit.front_ends.v1.filters import blur
from fpvit.front_ends.v1.ridges import Ridges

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
    inside = filters.shrink(ridges.inside.astype(np.float32), _BLOCK)
    clarity = filters.shrink(ridges.clarity * ridges.inside, _BLOCK)
    clarity = ndimage.gaussian_filter(clarity, 1.2) / (ndimage.gaussian_filter(inside, 1.2) + 1e-3)
    strength = filters.shrink(ridges.contrast, _BLOCK) * np.sqrt(clarity)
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
    nearby = filters.resize(
        ndimage.maximum_filter(filters.shrink(ridges.contrast, _BLOCK), 5), shape
    )
    inked = filters.local_rms(ridges.detail, 3.0) > 0.3 * nearby
    mask = (filters.resize(blocks, shape) > 0.3) & (core | inked)
    share = blur(mask.astype(np.float32), 6.0)
    mask = (share > 0.5 * blur(ridges.inside.astype(np.float32), 6.0)) & ridges.inside
    regions = measure.label(mask, connectivity=1)
    large = np.bincount(regions.ravel()) * filters.CELL_PX**2 >= SMALLEST_AREA_PX
    return mask & large[regions]
