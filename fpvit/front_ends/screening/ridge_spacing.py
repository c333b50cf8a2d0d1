"""Estimates a scan's resolution from the distance between its ridges."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from fpvit.front_ends.screening.plain_checks import SMALL_AREA_PX, looks_like_finger, passes
from fpvit.front_ends.v2.evidence import Evidence, look_at
from fpvit.front_ends.v2.grids import LARGEST_STRIDE
from fpvit.scans.decoding import Scan
from fpvit.scans.resolution import PPI, Resolution

ADULT_PERIOD_PX = 9.6  # This is the median of MINEX.
# The ridges of adults lie within these multiples of that period. A small area says less, because
# ridges lie further apart at the tip and the joint.
_USUAL, _USUAL_IF_SMALL = (0.74, 1.29), (0.67, 1.5)
_AMPLE_AREA_PX, _MOST_FILLED = 40_000, 0.85
_TRIED_PPI = (170, 290, 500, 850, 1400)  # The survey reads ridges within 1.5 times their size.
_COMMON_PPI, _COMMON_WITHIN = (250, 300, 500, 1000), 1.15
_PATCH_PX = 288
_LEAST_CREDIT = 0.45
_LEAST_CREDIT_TO_CONFIRM = 0.55
_LEAST_SKIN, _MOST_STRAIGHTNESS, _LEAST_WAVER = 0.85, 0.95, 0.034


class _Look(NamedTuple):
    """A look is what the survey makes of a scan at one resolution."""

    credit: float  # This says how much it sees of a clear fingerprint, from 0 to 1.
    likely_ppi: float


class Estimate(NamedTuple):
    """An estimate comes from a look at another scale, which has shown a clear fingerprint.

    Attributes:
        likely_ppi: The resolution that the ridges suggest.
        contradicts: Whether that clearly differs from the resolution in use.
        is_miniature: Whether the image holds a whole finger, and is too small for one.
    """

    likely_ppi: int
    contradicts: bool
    is_miniature: bool


def estimate_resolution(
    scan: Callable[[], Scan], in_use: Resolution, first: Evidence | None
) -> Estimate | None:
    """Looks at other scales, unless the first look shows a finger with ridges of the usual size.

    Args:
        scan: Gives the scan. It is called only if the first look leaves a doubt.
        in_use: The resolution by which the scan was brought to 500 ppi.
        first: The evidence at that resolution, or None if no ridges were found.
    """
    ppi = in_use.mean_ppi
    start = _Look(0, ppi) if first is None else _look(first, ppi)
    is_credible = start.credit >= _LEAST_CREDIT
    if is_credible and _USUAL[0] <= start.likely_ppi / ppi <= _USUAL[1]:
        return None

    grey = scan().grey
    centre = _busiest_point(grey)

    def look(tried_ppi: float) -> _Look:
        sides_ppi = (tried_ppi * side_ppi / ppi for side_ppi in (in_use.x_ppi, in_use.y_ppi))
        patch = _patch(grey, centre, *sides_ppi)
        if patch.size < SMALL_AREA_PX or min(patch.shape) < LARGEST_STRIDE:
            return _Look(0, tried_ppi)
        # Among several scales, many a texture has one at which it is somewhat like ridges.
        seen = look_at(patch)
        is_finger = passes(seen) and seen.ridged_px >= SMALL_AREA_PX and seen.skin >= _LEAST_SKIN
        is_regular = seen.straightness > _MOST_STRAIGHTNESS or seen.waver < _LEAST_WAVER
        return _look(seen, tried_ppi) if is_finger and not is_regular else _Look(0, tried_ppi)

    others = [] if is_credible else [look(one) for one in _TRIED_PPI if _factor(one, ppi) > 1.2]
    best = max([start, *others])
    if best.credit == 0:
        return None
    # The period is measured best at its usual size, and only a fingerprint looks better there.
    final = look(best.likely_ppi)
    is_confirmed = final.credit >= max(_LEAST_CREDIT_TO_CONFIRM, start.credit - 0.1)
    if not is_confirmed or _factor(final.likely_ppi, best.likely_ppi) > _USUAL[1]:
        return None
    # A credible first look has seen the whole print, and the last one only a patch of it.
    likely = math.sqrt(final.likely_ppi * start.likely_ppi) if is_credible else final.likely_ppi
    is_small = first is None or first.ridged_px < _AMPLE_AREA_PX
    # A small sensor is covered by the finger, whereas a whole finger has an outline.
    frame_px = grey.size * (PPI / ppi) ** 2
    is_miniature = frame_px < _AMPLE_AREA_PX and likely < _USUAL[0] * ppi
    if first is not None:
        is_miniature &= bool(first.touched_px < _MOST_FILLED * frame_px)
    lowest, highest = _USUAL_IF_SMALL if is_small and not is_miniature else _USUAL
    return Estimate(_rounded(likely), not lowest <= likely / ppi <= highest, is_miniature)


def _look(seen: Evidence, ppi: float) -> _Look:
    clear_share = min(1, seen.ridged_px / (seen.touched_px + 1))
    credit = clear_share * seen.clarity * seen.skin * looks_like_finger(seen)
    return _Look(float(credit), ppi * float(seen.period_px) / ADULT_PERIOD_PX)


def _factor(one: float, other: float) -> float:
    return max(one / other, other / one)


def _rounded(ppi: float) -> int:
    """Rounds an estimate, which is good to about a tenth, to a figure that a user might give."""
    step = 10 if ppi < 300 else 50 if ppi < 800 else 100
    common = min(_COMMON_PPI, key=lambda usual: _factor(usual, ppi))
    return common if _factor(common, ppi) <= _COMMON_WITHIN else step * round(ppi / step)


def _busiest_point(grey: Float[np.ndarray, "height width"]) -> tuple[float, float]:
    """Returns the x and y around which the grey changes most steadily, as it does over ridges."""
    step = max(1, max(grey.shape) // 256)
    sample = grey[::step, ::step]
    change = np.abs(sample - np.roll(sample, 1, 0)) + np.abs(sample - np.roll(sample, 1, 1))
    # The cap keeps black writing and borders from outweighing fainter ridges.
    change = np.minimum(change, np.percentile(change, 90))
    down, across = (
        np.exp(-0.5 * ((steps - steps[:, None]) / (min(sample.shape) / 8)) ** 2)
        for steps in map(np.arange, sample.shape)
    )
    y, x = np.unravel_index((down @ change @ across).argmax(), change.shape)
    return step * float(x), step * float(y)


def _patch(
    grey: Float[np.ndarray, "height width"], centre: tuple[float, float], x_ppi: float, y_ppi: float
) -> Float[np.ndarray, "rows columns"]:
    """Brings the surroundings of a point to 500 ppi. Their size limits the work of a look."""
    spans, size = [], []
    for middle, length, ppi in zip(centre, grey.shape[::-1], (x_ppi, y_ppi), strict=True):
        side = min(length, round(_PATCH_PX * ppi / PPI))
        first = int(np.clip(middle - side / 2, 0, length - side))
        spans.append(slice(first, first + side))
        size.append(max(1, round(side * PPI / ppi)))
    cut = Image.fromarray(grey[spans[1], spans[0]])
    return np.asarray(cut.resize((size[0], size[1]), Image.Resampling.LANCZOS)).clip(0, 1)
