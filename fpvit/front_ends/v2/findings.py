"""Runs the stages of front end 2 in order, on a batch of images at 500 ppi."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from fpvit.front_ends.v2 import grading, kernels, pose, restoration, spirals, survey
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid, pool, unfold
from fpvit.front_ends.v2.operations import Operations, only_for

RIDGE_LAYERS = survey.LAYERS | restoration.LAYERS | spirals.LAYERS
LAYERS = RIDGE_LAYERS | pose.LAYERS | grading.LAYERS
MASK_CELL_PX = 4
_PERIOD_SIGMA_PX, _TYPICAL_PERIOD_PX = 6.0, 9.3
# These gains were chosen on MINEX prints that were stretched and cut to the size of a sensor.
_DETAIL_GAIN, _TREND_GAIN = 2.0, 0.4
_LEAST_COVER, _LEAST_CLARITY = 0.5, 0.35


class Assessment(NamedTuple):
    """An assessment is all that screening needs. It costs about 40% of the whole analysis.

    Attributes:
        survey: The fields of the first stage.
        mask: At stride 4, this is 1 where there are ridges that can be followed, and else 0.
        pose: Batch x 4: the core's x and y, the tilt in radians, and the core's doubt in pixels.
        quality: One value from 0 to 100 for each image.
    """

    survey: survey.Survey
    mask: Grid
    pose: Grid
    quality: Grid


class Findings(NamedTuple):
    """Findings are all that a canvas is drawn from. Each array has a batch axis, or else none has.

    Attributes:
        even: The image with its contrast evened out, with ridges positive, as in `Contrast`.
        ridges: The restored ridges, at stride 2. They and the flow hold only near the mask.
        mask: The mask, at stride 4 as the next three are.
        flow: The cosine and sine of twice the angle across the ridges.
        clarity: How far the ridges can be trusted, from 0 to 1.
        period_px: The distance between ridges, as `_accentuated` weighs it for matching.
        minutiae: Rows of (x, y, angle, kind, confidence), best first, and then rows of zeros.
        pose: As in `Assessment`.
        quality: As in `Assessment`.
    """

    even: Grid
    ridges: Grid
    mask: Grid
    flow: Grid
    clarity: Grid
    period_px: Grid
    minutiae: Grid
    pose: Grid
    quality: Grid


def padded(
    grey: Float[np.ndarray, "height width"], multiple: int = LARGEST_STRIDE
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an image as a batch of one for `assess`, with the marks of its own pixels."""
    (height, width), sides = grey.shape, [side + -side % multiple for side in grey.shape]
    image, inside = np.zeros((2, 1, *sides, 1), np.float32)
    image[0, :height, :width, 0], inside[0, :height, :width] = grey, 1
    return image, inside


def assess(ops: Operations, grey: Grid, inside: Grid) -> Assessment:
    """Surveys and grades images. The arguments are as for `survey.even_contrast`."""
    xp = grey.__array_namespace__()
    found = survey.survey(ops, survey.even_contrast(ops, grey, inside))
    marks = found.contrast.inside
    # The head gives each square of four cells from one feature, and smoothing hides those squares.
    smooth = kernels.smoothing(3.0)
    weight = ops.convolve(marks[4], smooth)
    covered = ops.convolve(found.cover, smooth) > _LEAST_COVER * weight
    clear = ops.convolve(found.clarity, smooth) > _LEAST_CLARITY * weight
    mask = (covered & clear).astype(xp.float32) * marks[4]
    where = pose.tally(pose.vote(ops, pool(found.flow * mask), pool(mask), marks))
    return Assessment(found, mask, where, grading.grade(ops, found, mask, where))


def complete(ops: Operations, assessment: Assessment) -> Findings:
    """Restores the ridges of assessed images, and finds their minutiae."""
    found, mask, where, quality = assessment
    inside = found.contrast.inside[4]
    ops = only_for(ops, mask, inside)
    restored = restoration.restore(ops, found)
    flow = spirals.ridge_flow(ops, restored.ridges, inside, spirals.FLOW_SIGMA_PX)
    candidates = spirals.find_spirals(ops, restored.ridges, inside, flow)
    logits = spirals.rate(ops, found, restored, candidates)
    return Findings(
        even=found.contrast.even,
        ridges=unfold(restored.ridges),
        mask=mask,
        # The restored ridges give the finer flow, and the survey's holds where they are weak.
        flow=(found.flow + 2 * flow) / 3 * inside,
        clarity=found.clarity,
        period_px=_accentuated(
            ops, spirals.ridge_period(ops, restored.ridges, mask, _PERIOD_SIGMA_PX), mask
        ),
        minutiae=spirals.best_minutiae(ops, candidates, logits, restored.ridges, mask),
        pose=where,
        quality=quality,
    )


def _accentuated(ops: Operations, period_px: Grid, mask: Grid) -> Grid:
    """Enlarges the local variation of the ridge period, and shrinks its trend over about 24 px.

    The variation belongs to the finger and tells it from others. The trend changes by a quarter or
    more when the skin is stretched, and would keep such a print from matching.
    """
    xp = mask.__array_namespace__()
    level = xp.log(period_px / _TYPICAL_PERIOD_PX) * mask
    blur = kernels.smoothing(6.0, 4)  # At stride 16, this is 24 px.
    summed, weight = (unfold(ops.convolve(pool(pool(part)), blur), 4) for part in (level, mask))
    trend = summed / (weight + 1e-4)
    weighed = _DETAIL_GAIN * (level - trend) + _TREND_GAIN * trend
    return _TYPICAL_PERIOD_PX * xp.exp(weighed * mask)
