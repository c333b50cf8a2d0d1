"""Finds the part of a print that may be the trace of the last finger on the sensor.

A trace is fainter than the finger beside it, but so is the rim of a dry finger. Minutiae in such a
zone are therefore only marked, and a decision checks that it does not rest on them. A large zone
whose ridges break off against those of the finger is a trace for certain.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Complex, Float

from fpvit.front_ends.small_grids import maximum_around
from fpvit.front_ends.v2.evidence import Evidence
from fpvit.front_ends.v2.grids import join, pool
from fpvit.minutiae.points import FAINT, ON_TRACE, ON_WINDOW_EDGE, Minutiae

_CELL_PX = 8
# The limits were chosen on MINEX prints, alone and laid over the faint copies of others.
# These three are shares of the print's strongest ridges.
_FAINTEST, _FAINT, _FAINT_BESIDE_SEAM = 0.38, 0.5, 0.65
_LEAST_SEAM, _SURE_SEAM = 0.04, 0.055
_FEWEST_FAINT, _FEWEST_ON_TRACE = 3, 12

Cells = Bool[np.ndarray, "rows columns"]


def with_faint_marked(minutiae: Minutiae, evidence: Evidence) -> Minutiae:
    """Gives the kind `FAINT` or `ON_TRACE` to the minutiae that may be another finger's."""
    grids = evidence.mask, evidence.level, evidence.brightness, evidence.flow
    share, level, brightness, cosine, sine = np.moveaxis(pool(join(*grids)[None])[0], -1, 0)
    if not (ridged := share > 0.5).any():
        return minutiae
    strength, flow = _strength(ridged, level, brightness), cosine + 1j * sine
    if not (faint := _zone(ridged, strength < _FAINT)).any():
        return minutiae
    at = tuple(
        (along // _CELL_PX).astype(int).clip(0, side - 1)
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
