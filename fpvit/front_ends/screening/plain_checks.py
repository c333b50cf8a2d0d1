"""Makes the checks that need only sums. They run in NumPy or JAX, and so in an exported graph."""

from fpvit.front_ends.v2.evidence import Evidence
from fpvit.front_ends.v2.grids import Grid

# The limits were chosen on MINEX and on synthetic images.
SMALLEST_AREA_PX = 8_000  # Below this, hardly any mates match.
SMALL_AREA_PX = 24_000  # Many a texture is somewhat like skin over a smaller area than this.
LEAST_CLARITY = 0.5
LEAST_CONTRAST = 0.025  # The faintest MINEX prints have nearly twice this.
_LEAST_SKIN, _LEAST_SKIN_IF_SMALL = 0.63, 0.8
_FINE_PERIOD_PX, _EASE_IF_FINE = 7.8, 0.2
_USUAL_WAVER, _COST_OF_WAVER = 0.075, 6.0
_MOST_STRAIGHTNESS = 0.985
_CURVED, _LEAST_WAVER_IF_CURVED = 0.5, 0.033


def has_enough_ridges(evidence: Evidence) -> Grid:
    """Tells for one image, or for each of a batch, whether enough ridges can be followed."""
    is_clear = (evidence.clarity >= LEAST_CLARITY) & (evidence.contrast >= LEAST_CONTRAST)
    return (evidence.ridged_px >= SMALLEST_AREA_PX) & is_clear


def looks_like_finger(evidence: Evidence) -> Grid:
    """Tells whether the ridges have the texture and the flow of a finger's."""
    xp = evidence.mask.__array_namespace__()
    # Wood and marble waver more than a finger does, and the survey is less sure of fine ridges.
    doubt = _COST_OF_WAVER * xp.maximum(evidence.waver - _USUAL_WAVER, 0)
    ease = _EASE_IF_FINE * xp.clip(_FINE_PERIOD_PX - evidence.period_px, 0, 1)
    skin = (evidence.skin + evidence.touched_skin) / 2 - doubt + ease
    least = xp.where(evidence.ridged_px < SMALL_AREA_PX, _LEAST_SKIN_IF_SMALL, _LEAST_SKIN)
    # A grating turns less than a finger's ridges do, or else in perfect circles.
    is_irregular = (evidence.straightness > _CURVED) | (evidence.waver >= _LEAST_WAVER_IF_CURVED)
    return (skin >= least) & (evidence.straightness <= _MOST_STRAIGHTNESS) & is_irregular


def passes(evidence: Evidence) -> Grid:
    """Makes both checks."""
    return has_enough_ridges(evidence) & looks_like_finger(evidence)
