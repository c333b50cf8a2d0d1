"""Screens a print: gives it a quality, and says in an operator's words what is wrong with it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # This loads scipy.ndimage only when it is used, which most prints never need.
from jaxtyping import Float

from fpvit.front_ends.interface import NO_RIDGES, Print
from fpvit.front_ends.screening.plain_checks import (
    LEAST_CLARITY,
    LEAST_CONTRAST,
    SMALL_AREA_PX,
    SMALLEST_AREA_PX,
    has_enough_ridges,
    looks_like_finger,
)
from fpvit.front_ends.screening.ridge_spacing import Estimate, estimate_resolution
from fpvit.front_ends.screening.several_fingers import shows_several_fingers
from fpvit.front_ends.screening.window_edges import window_edges
from fpvit.front_ends.v2.evidence import Evidence, look_at
from fpvit.front_ends.v2.findings import MASK_CELL_PX
from fpvit.scans.decoding import Scan, UnusableImage
from fpvit.scans.notices import Notice
from fpvit.scans.resolution import MIN_PPI, PPI, Resolution, choose_resolution

_SMALLEST_MM2 = SMALLEST_AREA_PX * (25.4 / PPI) ** 2
NOT_FINGER = "not a fingerprint: its texture is unlike skin. Check the file, or scan a finger"
TOO_FAINT = (
    "too faint or smudged: few of its ridges can be followed. Clean the sensor, moisten a dry "
    "finger or wipe a wet one, and press evenly"
)
TOO_SMALL = (
    f"too small: it shows less than {_SMALLEST_MM2:.0f} square mm of "
    "ridges. Lay the pad of the finger flat on the middle of the sensor"
)
ONLY_A_TRACE = (
    "too faint: its ridges are as pale as the trace that a finger leaves behind. Clean the "
    "sensor, and press the finger on it"
)
UNREADABLE = "not a fingerprint, or too faint or smudged to read. Check the file, or scan again"
SEVERAL_FINGERS = "several fingers: scan one at a time, or cut the image into single fingers"
# These three only choose the words for an image that has too few ridges.
_FEWEST_TO_TELL_PX, _SURE_SKIN, _LEAST_SHARE_RIDGED = 2_000, 0.75, 0.6
_SMALL_FRAME_PX = 1.5 * SMALLEST_AREA_PX  # Such an image is to blame if it shows too few ridges.
_HOPELESS_SCALE = 1.7  # No finger has ridges this many times too close or too far apart.
_GUESSES = (Notice.COARSE_RIDGES, Notice.FINE_RIDGES)  # An estimate takes the place of these.


def screened(analyse: Callable[[], Print], scan: Callable[[], Scan], ppi: float | None) -> Print:
    """Returns a front end's print with its quality and flaws. It does not refuse a flawed print.

    Args:
        analyse: Runs the front end. If that finds no ridges, its error gains the likely cause.
        scan: Gives the scan. It is called only to look again at other resolutions.
        ppi: The resolution that the user gave.
    """
    try:
        print_ = analyse()
    except UnusableImage as error:
        if not str(error).startswith(NO_RIDGES):
            raise
        raise UnusableImage(_why_no_ridges(str(error), scan(), ppi)) from None

    if (evidence := print_.evidence) is None:
        evidence = look_at(print_.grey)
        edges = window_edges(evidence, print_.grey)
        print_ = replace(print_, evidence=evidence, window_edges=edges)
    notices, quality = print_.notices, float(evidence.grade)
    estimate = estimate_resolution(scan, print_.resolution, evidence)
    if estimate is None or not estimate.contradicts:
        flaws = _flaws(evidence, print_.grey, is_skin=estimate is not None)
    else:
        notices = tuple(notice for notice in notices if notice not in _GUESSES)
        flaws = _flaws_at_wrong_scale(evidence, print_.resolution, estimate)
        if not flaws:
            notices += (_contradiction(print_.resolution, estimate.likely_ppi),)
    return replace(print_, notices=notices, quality=0.0 if flaws else quality, flaws=tuple(flaws))


def _flaws(evidence: Evidence, grey: Float[np.ndarray, "height width"], is_skin: bool) -> list[str]:
    """Judges a print at its true scale. A look at another may have shown that it `is_skin`."""
    if has_enough_ridges(evidence):
        if not is_skin and not looks_like_finger(evidence):
            is_smudged = evidence.ridged_px < _LEAST_SHARE_RIDGED * _darkened_px(evidence, grey)
            return [TOO_FAINT if is_smudged and evidence.skin >= _SURE_SKIN else NOT_FINGER]
        return [SEVERAL_FINGERS] if shows_several_fingers(evidence) else []
    if grey.size < _SMALL_FRAME_PX:
        return [_small_frame(*grey.shape)]
    if evidence.ridged_px >= SMALLEST_AREA_PX and evidence.contrast < LEAST_CONTRAST:
        return [ONLY_A_TRACE]
    if evidence.ridged_px < _FEWEST_TO_TELL_PX or evidence.skin < _SURE_SKIN:
        return [UNREADABLE]
    if evidence.clarity < LEAST_CLARITY:
        return [TOO_FAINT]
    touched_px = max(evidence.touched_px, _darkened_px(evidence, grey))
    return [TOO_SMALL if evidence.ridged_px >= _LEAST_SHARE_RIDGED * touched_px else TOO_FAINT]


def _small_frame(height_px: float, width_px: float) -> str:
    width, height = (side * 25.4 / PPI for side in (width_px, height_px))
    return (
        f"too small: the image covers only {width:.1f} x {height:.1f} mm, and matching needs "
        f"{_SMALLEST_MM2:.0f} square mm of ridges. Use a larger sensor, or give the true --ppi"
    )


def _darkened_px(evidence: Evidence, grey: Float[np.ndarray, "height width"]) -> int:
    """Returns the area that is about as dark as the ridged part, which includes any smears."""
    shade = scipy.ndimage.uniform_filter(grey, 3 * MASK_CELL_PX)[::MASK_CELL_PX, ::MASK_CELL_PX]
    ridged = evidence.mask[: shade.shape[0], : shade.shape[1], 0] > 0
    halfway = (np.percentile(shade, 95) + shade[ridged].mean()) / 2
    return MASK_CELL_PX**2 * int((shade < halfway).sum())


def _flaws_at_wrong_scale(evidence: Evidence, in_use: Resolution, estimate: Estimate) -> list[str]:
    """Judges a print that is known to be skin, but is seen at another size than its true one."""
    cause = f"wrong resolution: {_contradiction(in_use, estimate.likely_ppi)}"
    scale = in_use.mean_ppi / estimate.likely_ppi
    if evidence.ridged_px >= SMALL_AREA_PX and shows_several_fingers(evidence, scale):
        return [cause, SEVERAL_FINGERS]
    if evidence.ridged_px >= SMALLEST_AREA_PX and evidence.contrast < LEAST_CONTRAST:
        return [ONLY_A_TRACE]
    is_near = 1 / _HOPELESS_SCALE < scale < _HOPELESS_SCALE
    is_miniature = estimate.is_miniature and in_use.source != "given"
    return [] if is_near and has_enough_ridges(evidence) and not is_miniature else [cause]


def _contradiction(in_use: Resolution, likely_ppi: int) -> str:
    remedy = (
        f"if so, give --ppi {likely_ppi}"
        if likely_ppi >= MIN_PPI
        else f"--ppi goes down to {MIN_PPI}, so scan the finger at {PPI} ppi"
    )
    return f"it was read at {in_use}, but its ridges suggest about {likely_ppi} ppi; {remedy}"


def _why_no_ridges(message: str, scan: Scan, ppi: float | None) -> str:
    in_use = choose_resolution(scan, ppi)
    if (estimate := estimate_resolution(lambda: scan, in_use, None)) and estimate.contradicts:
        return f"wrong resolution: {_contradiction(in_use, estimate.likely_ppi)}"
    height_px, width_px = np.array(scan.grey.shape) * PPI / (in_use.y_ppi, in_use.x_ppi)
    if height_px * width_px < _SMALL_FRAME_PX:
        return _small_frame(height_px, width_px)
    return f"{message}: {UNREADABLE}"
