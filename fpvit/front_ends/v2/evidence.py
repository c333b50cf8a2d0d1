"""Reduces an assessment to the few fields and sums from which a print is judged."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fpvit.front_ends.v2 import kernels
from fpvit.front_ends.v2.compiled_stages import host_operations
from fpvit.front_ends.v2.findings import MASK_CELL_PX, Assessment, assess, padded
from fpvit.front_ends.v2.grids import Grid, channel_mean, join, pool, split, total
from fpvit.front_ends.v2.operations import Operations

_TINY = 1e-6
_MOST_WAVER = 0.25  # This cap keeps cores and deltas from counting much.


class Evidence(NamedTuple):
    """Evidence is what screening knows of images. Each array has a batch axis, or else none has.

    Attributes:
        mask: At stride 4, this is 1 where there are ridges that can be followed.
        touched: This is 1 where a ridged surface seems to touch, whether it is clear or not.
        flow: The survey's flow within the mask.
        edge: The probability that a sensor's window cuts the ridges off.
        level: The local standard deviation of the grey values, which run from 0 to 1.
        brightness: The mean grey value of each cell.
        ridged_px: The area of the mask.
        touched_px: The area that is touched.
        contrast: The level of the ridges in the mask, as a share of their brightness.
        clarity: The mean clarity in the mask.
        skin: The mean probability in the mask that the texture is a finger's.
        touched_skin: The same mean over the touched area.
        waver: The mean sine of the angle between the flow and its average nearby.
        straightness: How well the flow agrees with one direction for the whole image, from 0 to 1.
        period_px: The mean distance between ridges in the mask.
        grade: The quality from 0 to 100, on the assumption that the image is of one finger.
    """

    mask: Grid
    touched: Grid
    flow: Grid
    edge: Grid
    level: Grid
    brightness: Grid
    ridged_px: Grid
    touched_px: Grid
    contrast: Grid
    clarity: Grid
    skin: Grid
    touched_skin: Grid
    waver: Grid
    straightness: Grid
    period_px: Grid
    grade: Grid


def evidence_of(ops: Operations, assessment: Assessment) -> Evidence:
    """Sums up a batch, in NumPy or JAX. The result does not depend on the padding."""
    found, mask = assessment.survey, assessment.mask
    xp, skin, flow = mask.__array_namespace__(), found.skin, found.flow * mask
    touched = (found.cover > 0.5).astype(xp.float32)
    level, brightness = found.contrast.level, (found.contrast.clues[..., 1:2] + 2) / 3

    def summed(grid: Grid) -> Grid:
        return total(grid)[:, 0, 0, 0]

    def mean(values: Grid, weights: Grid) -> Grid:
        return summed(values * weights) / (summed(weights) + _TINY)

    def length(vectors: Grid) -> Grid:
        return xp.sqrt(2 * channel_mean(vectors * vectors))

    # Averaging keeps the direction of a steady curve, so only ridges that wriggle differ from it.
    coarse, blur = pool(flow), kernels.smoothing(6.0)  # At stride 8 this is 12 px.
    cosine, sine = split(coarse, 2)
    near_cosine, near_sine = ops.convolve(cosine, blur), ops.convolve(sine, blur)
    weight = length(coarse) * length(join(near_cosine, near_sine))
    astray = xp.minimum(xp.abs(sine * near_cosine - cosine * near_sine), _MOST_WAVER * weight)
    return Evidence(
        mask=mask,
        touched=touched,
        flow=flow,
        edge=found.edge,
        level=level,
        brightness=brightness,
        ridged_px=MASK_CELL_PX**2 * summed(mask),
        touched_px=MASK_CELL_PX**2 * summed(touched),
        contrast=mean(level, level * mask) / (mean(brightness, mask) + _TINY),
        clarity=mean(found.clarity, mask),
        skin=mean(skin, mask),
        touched_skin=mean(skin, touched),
        waver=summed(astray) / (summed(weight) + _TINY),
        straightness=summed(length(total(flow))) / (summed(length(flow)) + _TINY),
        period_px=kernels.USUAL_PERIOD_PX * xp.exp(mean(found.log_period, mask)),
        grade=assessment.quality,
    )


def only_evidence(assessment: Assessment) -> Evidence:
    """Returns the evidence of a NumPy batch of one image, without the batch axis."""
    return Evidence(*(part[0] for part in evidence_of(host_operations(), assessment)))


def look_at(grey: Float[np.ndarray, "height width"]) -> Evidence:
    """Assesses one image that is taken to be at 500 ppi."""
    return only_evidence(assess(host_operations(), *padded(grey)))
