"""Screens a print: gives it a quality, and says in an operator's words what is wrong with it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy  # This loads scipy.ndimage only when it is used, which most prints never need.
from jaxtyping import Float

from fpvit.front_ends.interface import NO_RIDGES, Print
from fpvit.front_ends.screening.plain_checks import (
    AMPLE_AREA_PX,
    LEAST_CLARITY,
    SMALLEST_AREA_PX,
    has_enough_ridges,
    looks_like_finger,
)
from fpvit.front_ends.screening.ridge_spacing import other_resolution
from fpvit.front_ends.screening.several_fingers import shows_several_fingers
from fpvit.front_ends.screening.window_edges import window_edges
from fpvit.front_ends.v2.evidence import Evidence, look_at
from fpvit.front_ends.v2.findings import MASK_CELL_PX
from fpvit.front_ends.v2.single_print import AnalysedPrint
from fpvit.scans.decoding import Scan, UnusableImage
from fpvit.scans.notices import Notice
from fpvit.scans.resolution import MIN_PPI, PPI, Resolution, choose_resolution

NOT_FINGER = "not a fingerprint: its texture is unlike skin. Check the file, or scan a finger"
TOO_FAINT = (
    "too faint or smudged: few of its ridges can be followed. Clean the sensor, moisten a dry "
    "finger or wipe a wet one, and press evenly"
)
TOO_SMALL = (
    f"too small: it shows less than {SMALLEST_AREA_PX * (25.4 / PPI) ** 2:.0f} square mm of "
    "ridges. Lay the pad of the finger flat on the middle of the sensor"
)
UNREADABLE = "not a fingerprint, or too faint or smudged to read. Check the file, or scan again"
SEVERAL_FINGERS = "several fingers: scan one at a time, or cut the image into single fingers"
# These three only choose the words for an image that has too few ridges.
_FEWEST_TO_TELL_PX, _SURE_SKIN, _LEAST_SHARE_RIDGED = 2_000, 0.75, 0.6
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

    if isinstance(print_, AnalysedPrint):
        evidence = print_.evidence
    else:
        evidence = look_at(print_.grey)
        print_ = replace(print_, window_edges=window_edges(evidence, print_.grey))
    notices, quality = print_.notices, float(evidence.grade)
    if (likely_ppi := other_resolution(scan, print_.resolution, evidence)) is None:
        flaws = _flaws(evidence, print_.grey)
        if not flaws and evidence.ridged_px < AMPLE_AREA_PX:
            notices += (Notice.SMALL,)
    else:
        scale = print_.resolution.mean_ppi / likely_ppi
        contradiction = _contradiction(print_.resolution, likely_ppi)
        notices = tuple(notice for notice in notices if notice not in _GUESSES)
        flaws = _flaws_at_wrong_scale(evidence, scale, f"wrong resolution: {contradiction}")
        notices += () if flaws else (contradiction,)
    return replace(print_, notices=notices, quality=0.0 if flaws else quality, flaws=tuple(flaws))


def _flaws(evidence: Evidence, grey: Float[np.ndarray, "height width"]) -> list[str]:
    if has_enough_ridges(evidence):
        if not looks_like_finger(evidence):
            return [NOT_FINGER]
        return [SEVERAL_FINGERS] * shows_several_fingers(evidence)
    if evidence.ridged_px < _FEWEST_TO_TELL_PX or evidence.skin < _SURE_SKIN:
        return [UNREADABLE]
    if evidence.clarity < LEAST_CLARITY:
        return [TOO_FAINT]
    touched_px = max(evidence.touched_px, _darkened_px(evidence, grey))
    return [TOO_SMALL if evidence.ridged_px >= _LEAST_SHARE_RIDGED * touched_px else TOO_FAINT]


def _darkened_px(evidence: Evidence, grey: Float[np.ndarray, "height width"]) -> int:
    """Returns the area that is about as dark as the ridged part, which includes any smears."""
    shade = scipy.ndimage.uniform_filter(grey, 3 * MASK_CELL_PX)[::MASK_CELL_PX, ::MASK_CELL_PX]
    ridged = evidence.mask[: shade.shape[0], : shade.shape[1], 0] > 0
    halfway = (np.percentile(shade, 95) + shade[ridged].mean()) / 2
    return MASK_CELL_PX**2 * int((shade < halfway).sum())


def _flaws_at_wrong_scale(evidence: Evidence, scale: float, cause: str) -> list[str]:
    """Judges a print that is known to be skin, but is seen at `1 / scale` times its true size."""
    if evidence.ridged_px < SMALLEST_AREA_PX:
        return [cause]  # At the right resolution there may be enough.
    if scale**2 * evidence.ridged_px < SMALLEST_AREA_PX:
        return [cause] + [TOO_SMALL] * bool(scale**2 * evidence.touched_px < SMALLEST_AREA_PX)
    if shows_several_fingers(evidence, scale):
        return [cause, SEVERAL_FINGERS]
    is_near = 1 / _HOPELESS_SCALE < scale < _HOPELESS_SCALE
    return [] if is_near and evidence.clarity >= LEAST_CLARITY else [cause]


def _contradiction(in_use: Resolution, likely_ppi: int) -> str:
    remedy = (
        f"if so, give --ppi {likely_ppi}"
        if likely_ppi >= MIN_PPI
        else f"--ppi goes down to {MIN_PPI}, so scan the finger at {PPI} ppi"
    )
    return f"it was read at {in_use}, but its ridges suggest about {likely_ppi} ppi; {remedy}"


def _why_no_ridges(message: str, scan: Scan, ppi: float | None) -> str:
    in_use = choose_resolution(scan, ppi)
    if likely_ppi := other_resolution(lambda: scan, in_use, None):
        return f"wrong resolution: {_contradiction(in_use, likely_ppi)}"
    return f"{message}: {UNREADABLE}"
