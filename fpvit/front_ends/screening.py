"""Screens a print: gives it a quality, checks its resolution, and says what is wrong with it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy  # This loads scipy.ndimage only when it is used, which most prints never need.
from jaxtyping import Bool, Float
from PIL import Image

from fpvit.front_ends.interface import NO_RIDGES, Print
from fpvit.front_ends.other_fingers import may_show_several_fingers, shows_several_fingers
from fpvit.front_ends.v2.findings import MASK_CELL_PX
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid
from fpvit.front_ends.v2.operations import Operations
from fpvit.front_ends.v2.single_print import Evidence, look_at
from fpvit.prints import scans
from fpvit.prints.minutiae import ON_WINDOW_EDGE, Minutiae
from fpvit.prints.scans import PPI, Notice, Resolution, Scan, UnusableImage

# These are the limits of `passes`, which were chosen on MINEX and on synthetic images.
SMALLEST_AREA_PX = 8_000  # Below this, hardly any mates match.
_SMALL_AREA_PX = 24_000  # Many a texture is somewhat like skin over a smaller area than this.
_LEAST_CLARITY = 0.5
_LEAST_CONTRAST = 0.025  # The faintest MINEX prints have nearly twice this.
_LEAST_SKIN, _LEAST_SKIN_IF_SMALL = 0.63, 0.8
_FINE_PERIOD_PX, _EASE_IF_FINE = 7.8, 0.2
_USUAL_WAVER, _COST_OF_WAVER = 0.075, 6.0
_MOST_STRAIGHTNESS = 0.985
_CURVED, _LEAST_WAVER_IF_CURVED = 0.5, 0.033

# These estimate the resolution from the distance between ridges.
_ADULT_PERIOD_PX = 9.6  # This is the median of MINEX.
# The ridges of adults lie within these multiples of that period. A small area says less, because
# ridges lie further apart at the tip and the joint.
_USUAL, _USUAL_IF_SMALL = (0.74, 1.29), (0.67, 1.5)
# Unclear ridges that lie outside these multiples are mostly clear ones at a hopeless scale.
_USUAL_IF_UNCLEAR = (0.8, 1.2)
_AMPLE_AREA_PX, _MOST_FILLED = 40_000, 0.85
_TRIED_PPI = (170, 290, 500, 850, 1400)  # The survey reads ridges within 1.5 times their size.
_COMMON_PPI, _COMMON_WITHIN = (250, 300, 500, 1000), 1.15
_PATCH_PX = 288
_LEAST_CREDIT = 0.45
_LEAST_CREDIT_TO_CONFIRM = 0.55
_LEAST_SKIN_RESCALED, _MOST_STRAIGHTNESS_RESCALED, _LEAST_WAVER = 0.85, 0.95, 0.034

# These find the minutiae that front end 1 sees where a sensor's window cuts the ridges off.
_LEAST_EDGE = 0.5
_SHORTEST_PX = 100
_REACH_PX = 12
_PERIOD_PX = 11  # A square of this side reaches a valley wherever it lies on the ridges.
_LEAST_STEP = 0.06
_FEWEST_IN_A_ROW = 4
_AREA_OF_ONE_PX = 1500  # Skin that is rich in minutiae has one in this area.

Cells = Bool[np.ndarray, "rows columns"]  # These lie at stride 4.

# These say in an operator's words what is wrong with a print.
_SMALLEST_MM2 = SMALLEST_AREA_PX * (25.4 / PPI) ** 2
_NOT_FINGER = "not a fingerprint: its texture is unlike skin. Check the file, or scan a finger"
_TOO_FAINT = (
    "too faint or smudged: few of its ridges can be followed. Clean the sensor, moisten a dry "
    "finger or wipe a wet one, and press evenly"
)
_TOO_SMALL = (
    f"too small: it shows less than {_SMALLEST_MM2:.0f} square mm of "
    "ridges. Lay the pad of the finger flat on the middle of the sensor"
)
_ONLY_A_TRACE = (
    "too faint: its ridges are as pale as the trace that a finger leaves behind. Clean the "
    "sensor, and press the finger on it"
)
_UNREADABLE = "not a fingerprint, or too faint or smudged to read. Check the file, or scan again"
_SEVERAL_FINGERS = "several fingers: scan one at a time, or cut the image into single fingers"
# These three only choose the words for an image that has too few ridges.
_FEWEST_TO_TELL_PX, _SURE_SKIN, _LEAST_SHARE_RIDGED = 2_000, 0.75, 0.6
_SMALL_FRAME_PX = 1.5 * SMALLEST_AREA_PX  # Such an image is to blame if it shows too few ridges.
_HOPELESS_SCALE = 1.7  # No finger has ridges this many times too close or too far apart.
_GUESSES = (Notice.COARSE_RIDGES, Notice.FINE_RIDGES)  # An estimate takes the place of these.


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


def screened(analyse: Callable[[], Print], scan: Callable[[], Scan], ppi: float | None) -> Print:
    """Runs a front end, and adds the quality and flaws to its print. `process` refuses by those.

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
        edges = _window_edges(evidence, print_.grey)
        print_ = replace(print_, evidence=evidence, window_edges=edges)
    notices, quality = print_.notices, float(evidence.grade)
    estimate = _estimate_resolution(scan, print_.resolution, evidence)
    if estimate is None or not estimate.contradicts:
        flaws = _flaws(evidence, print_.grey, is_skin=estimate is not None)
    else:
        notices = tuple(notice for notice in notices if notice not in _GUESSES)
        flaws = _flaws_at_wrong_scale(evidence, print_.resolution, estimate)
        if not flaws:
            notices += (_contradiction(print_.resolution, estimate.likely_ppi),)
    return replace(print_, notices=notices, quality=0.0 if flaws else quality, flaws=tuple(flaws))


def marked(minutiae: Minutiae, edges: Cells) -> Minutiae:
    """Gives the kind `ON_WINDOW_EDGE` to a row of minutiae in the marked cells. It removes none.

    If no more lie there than skin has anyway, they are left alone and the scores stay the same.
    """
    cells = (np.array([minutiae.y_px, minutiae.x_px]) + 0.5) / MASK_CELL_PX - 0.5
    on_edge = scipy.ndimage.map_coordinates(edges, cells, order=0, mode="nearest")
    expected = edges.sum() * MASK_CELL_PX**2 / 2 / _AREA_OF_ONE_PX  # Half of the band is skin.
    if on_edge.sum() < max(_FEWEST_IN_A_ROW, expected):
        return minutiae
    return replace(minutiae, kind=np.where(on_edge, ON_WINDOW_EDGE, minutiae.kind))


def passes(evidence: Evidence) -> Grid:
    """Makes the checks that need only sums, which run in NumPy, JAX and an exported graph."""
    return _has_enough_ridges(evidence) & _looks_like_finger(evidence)


def passes_at_first_look(ops: Operations, evidence: Evidence, frame_px: Grid) -> Grid:
    """Screens one image of `frame_px` pixels with no look at other scales, as a graph must.

    Where such a look would decide, this refuses the ridges that it could find to be hopeless.
    """
    xp, ratio = evidence.mask.__array_namespace__(), evidence.period_px / _ADULT_PERIOD_PX
    is_clear = _credit(evidence) >= _LEAST_CREDIT
    most = _HOPELESS_SCALE / math.sqrt(_USUAL[1])  # A second look moves a clear one no further.
    lowest, highest = (
        xp.where(is_clear, *limits)
        for limits in zip((1 / most, most), _USUAL_IF_UNCLEAR, strict=True)
    )
    is_fine, has_outline = ratio < _USUAL[0], evidence.touched_px < _MOST_FILLED * frame_px
    is_miniature = is_fine & has_outline & (frame_px < _AMPLE_AREA_PX)
    is_several = may_show_several_fingers(ops, evidence, xp.where(is_fine, 1 / ratio, 1))
    return passes(evidence) & (lowest <= ratio) & (ratio <= highest) & ~is_miniature & ~is_several


def _has_enough_ridges(evidence: Evidence) -> Grid:
    """Tells for one image, or for each of a batch, whether enough ridges can be followed."""
    is_clear = (evidence.clarity >= _LEAST_CLARITY) & (evidence.contrast >= _LEAST_CONTRAST)
    return (evidence.ridged_px >= SMALLEST_AREA_PX) & is_clear


def _looks_like_finger(evidence: Evidence) -> Grid:
    """Tells whether the ridges have the texture and the flow of a finger's."""
    xp = evidence.mask.__array_namespace__()
    # Wood and marble waver more than a finger does, and the survey is less sure of fine ridges.
    doubt = _COST_OF_WAVER * xp.maximum(evidence.waver - _USUAL_WAVER, 0)
    ease = _EASE_IF_FINE * xp.clip(_FINE_PERIOD_PX - evidence.period_px, 0, 1)
    skin = (evidence.skin + evidence.touched_skin) / 2 - doubt + ease
    least = xp.where(evidence.ridged_px < _SMALL_AREA_PX, _LEAST_SKIN_IF_SMALL, _LEAST_SKIN)
    # A grating turns less than a finger's ridges do, or else in perfect circles.
    is_irregular = (evidence.straightness > _CURVED) | (evidence.waver >= _LEAST_WAVER_IF_CURVED)
    return (skin >= least) & (evidence.straightness <= _MOST_STRAIGHTNESS) & is_irregular


def _flaws(evidence: Evidence, grey: Float[np.ndarray, "height width"], is_skin: bool) -> list[str]:
    """Judges a print at its true scale. A look at another may have shown that it `is_skin`."""
    if _has_enough_ridges(evidence):
        if not is_skin and not _looks_like_finger(evidence):
            is_smudged = evidence.ridged_px < _LEAST_SHARE_RIDGED * _darkened_px(evidence, grey)
            return [_TOO_FAINT if is_smudged and evidence.skin >= _SURE_SKIN else _NOT_FINGER]
        return [_SEVERAL_FINGERS] if shows_several_fingers(evidence) else []
    if grey.size < _SMALL_FRAME_PX:
        return [_small_frame(*grey.shape)]
    if evidence.ridged_px >= SMALLEST_AREA_PX and evidence.contrast < _LEAST_CONTRAST:
        return [_ONLY_A_TRACE]
    if evidence.ridged_px < _FEWEST_TO_TELL_PX or evidence.skin < _SURE_SKIN:
        return [_UNREADABLE]
    if evidence.clarity < _LEAST_CLARITY:
        return [_TOO_FAINT]
    touched_px = max(evidence.touched_px, _darkened_px(evidence, grey))
    return [_TOO_SMALL if evidence.ridged_px >= _LEAST_SHARE_RIDGED * touched_px else _TOO_FAINT]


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
    if evidence.ridged_px >= _SMALL_AREA_PX and shows_several_fingers(evidence, scale):
        return [cause, _SEVERAL_FINGERS]
    if evidence.ridged_px >= SMALLEST_AREA_PX and evidence.contrast < _LEAST_CONTRAST:
        return [_ONLY_A_TRACE]
    is_near = 1 / _HOPELESS_SCALE < scale < _HOPELESS_SCALE
    is_miniature = estimate.is_miniature and in_use.source != "given"
    return [] if is_near and _has_enough_ridges(evidence) and not is_miniature else [cause]


def _contradiction(in_use: Resolution, likely_ppi: int) -> str:
    remedy = (
        f"if so, give --ppi {likely_ppi}"
        if likely_ppi >= scans.MIN_PPI
        else f"--ppi goes down to {scans.MIN_PPI}, so scan the finger at {PPI} ppi"
    )
    return f"it was read at {in_use}, but its ridges suggest about {likely_ppi} ppi; {remedy}"


def _why_no_ridges(message: str, scan: Scan, ppi: float | None) -> str:
    in_use = scans.choose_resolution(scan, ppi)
    if (estimate := _estimate_resolution(lambda: scan, in_use, None)) and estimate.contradicts:
        return f"wrong resolution: {_contradiction(in_use, estimate.likely_ppi)}"
    height_px, width_px = np.array(scan.grey.shape) * PPI / (in_use.y_ppi, in_use.x_ppi)
    if height_px * width_px < _SMALL_FRAME_PX:
        return _small_frame(height_px, width_px)
    return f"{message}: {_UNREADABLE}"


def _estimate_resolution(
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
        if patch.size < _SMALL_AREA_PX or min(patch.shape) < LARGEST_STRIDE:
            return _Look(0, tried_ppi)
        # Among several scales, many a texture has one at which it is somewhat like ridges.
        seen = look_at(patch)
        is_finger = (
            passes(seen) and seen.ridged_px >= _SMALL_AREA_PX and seen.skin >= _LEAST_SKIN_RESCALED
        )
        is_regular = seen.straightness > _MOST_STRAIGHTNESS_RESCALED or seen.waver < _LEAST_WAVER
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
    credit = _credit(seen) if _looks_like_finger(seen) else 0
    return _Look(float(credit), ppi * float(seen.period_px) / _ADULT_PERIOD_PX)


def _credit(seen: Evidence) -> Grid:
    clear_share = seen.mask.__array_namespace__().minimum(seen.ridged_px / (seen.touched_px + 1), 1)
    return clear_share * seen.clarity * seen.skin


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


def _window_edges(evidence: Evidence, grey: Float[np.ndarray, "height width"]) -> Cells:
    """Marks the cells that lie near a long edge of a sensor's window."""
    lines, _ = scipy.ndimage.label(evidence.edge[..., 0] > _LEAST_EDGE, np.ones((3, 3)))
    edges = np.zeros(lines.shape, bool)
    for number, box in enumerate(scipy.ndimage.find_objects(lines), 1):
        is_long = MASK_CELL_PX * np.hypot(*lines[box].shape) >= _SHORTEST_PX
        if is_long and _has_step(lines == number, evidence.mask[..., 0] > 0, grey):
            edges |= lines == number
    return _near(edges, _REACH_PX)


def _has_step(line: Cells, ridged: Cells, grey: Float[np.ndarray, "height width"]) -> bool:
    """Tells whether the grey beyond a line differs from that of the valleys beside it.

    Front end 1 takes such a step for a ridge. At a finger's own rim, the valleys open into the
    background without one.
    """
    brightest = scipy.ndimage.maximum_filter(grey, _PERIOD_PX)[::MASK_CELL_PX, ::MASK_CELL_PX]
    on_image = tuple(map(slice, brightest.shape))
    beside = _near(line, 2 * _REACH_PX) & ~_near(line, _REACH_PX / 2)
    sides = [brightest[(beside & side)[on_image]] for side in (ridged, ~ridged)]
    if not all(map(len, sides)):
        return False
    return abs(np.percentile(sides[0], 75) - np.median(sides[1])) > _LEAST_STEP


def _near(cells: Cells, reach_px: float) -> Cells:
    return scipy.ndimage.maximum_filter(cells, 2 * int(reach_px / MASK_CELL_PX) + 1)
