"""Scores a pair of prints by their minutiae. This is the local matcher.

Two minutiae, one from each print, are a candidate pair if their neighbourhoods look alike. Two
candidates agree when the one minutia lies at the same place and angle relative to the other in both
prints. The score grows with the size of the largest group of candidates that agree. No step aligns
the prints, so their rotation and shift do not matter.

Stored thresholds depend on these scores, so a change to them needs a new `VERSION`. The functions
take NumPy's arrays or JAX's, and import JAX only for the latter.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fpvit.prints import neighbourhoods
from fpvit.prints.canvas import Canvas
from fpvit.prints.neighbourhoods import AHEAD_PX, ASIDE_PX, Neighbourhoods, namespace_of, rsqrt

if TYPE_CHECKING:
    from jaxtyping import Array, Float

    from fpvit.base.resampling import Method

VERSION = 1

# The constants were chosen on MINEX III prints cut to the size of a small sensor.
_CANDIDATES = 64
_HARMONICS = 3
_DISTANCE_PX = np.hypot(AHEAD_PX, ASIDE_PX)
_CELLS = np.flatnonzero(_DISTANCE_PX <= 66)
# Near cells count more, because skin stretches. Each of the two prints contributes the square root
# of a cell's weight.
_CELL_WEIGHTS = np.exp(-((_DISTANCE_PX[_CELLS] / 80) ** 2))
_FLOW_TOLERANCE = 0.15
_SLACK_PX, _STRETCH, _TWIST_RAD = 3.5, 0.04, 0.15


class Descriptors(NamedTuple):
    """Descriptors hold the neighbourhood of each minutia, already multiplied by the cell weights.

    There is one row for each minutia. The neighbourhood of an empty slot is all zeros.
    """

    cover: Float[Array, "... slots cells"]
    neighbours: Float[Array, "... slots values"]
    # This is the squared length of `neighbours` in each cell.
    energy: Float[Array, "... slots cells"]
    ridges: Float[Array, "... slots values"]
    # These are x and y at 500 ppi, and the cosine and sine of the direction.
    places: Float[Array, "... slots 4"]
    found: Float[Array, "..."]  # This is the number of minutiae.


def descriptors(
    canvas: Canvas, scale: float, resampling: Method = "gather", flow_weight: float = 1.0
) -> Descriptors:
    """Computes the descriptors of one canvas, whose arrays have no batch axis.

    A `flow_weight` below 1 makes the direction of the ridges count less than it usually does.
    """
    minutiae, present = canvas.minutiae, canvas.present
    xp = namespace_of(minutiae)
    x, y, angle, quality = minutiae.T
    trust = present * xp.sqrt(xp.maximum(quality, 0.25))
    around = neighbourhoods.describe(
        canvas.mask, canvas.ridge_field, minutiae, trust, scale, _HARMONICS, resampling
    )
    around = Neighbourhoods(*(values[:, _CELLS] for values in around))
    cover = around.cover * present[:, None] * _CELL_WEIGHTS
    flow = around.flow / (xp.linalg.norm(around.flow, axis=-1, keepdims=True) + 1e-3)
    # The frequency is encoded as an angle, so that a dot product compares it as it does a
    # direction.
    beat = 10 * around.frequency / (around.cover + 1e-3)
    beats = (1.25 - flow_weight) ** 0.5 * xp.stack([xp.cos(beat), xp.sin(beat)], -1)
    ridges = xp.concatenate([flow_weight**0.5 * flow, beats], -1)
    return Descriptors(
        cover,
        (around.neighbours * cover[..., None]).reshape(len(cover), -1),
        (around.neighbours**2).sum(-1) * cover,
        (ridges * cover[..., None]).reshape(len(cover), -1),
        xp.stack([x / scale, y / scale, xp.cos(angle), xp.sin(angle)], axis=-1),
        present.sum(dtype=xp.float32),
    )


def score_block(probe: Descriptors, gallery: Descriptors) -> Float[Array, " gallery"]:
    """Scores one print against a batch. Impostors score near 0.1, and good mates near 1."""
    xp = namespace_of(probe.cover, gallery.cover)
    support = xp.linalg.norm(candidates(probe, gallery)[2], axis=1)
    # Prints with more minutiae agree more by chance, so the score is divided by their numbers.
    return xp.sqrt(8 * support / xp.sqrt((probe.found + 10) * (gallery.found + 10)))


def candidates(probe: Descriptors, gallery: Descriptors) -> tuple[Array, Array, Array]:
    """Finds the candidate pairs of minutiae between the probe and each print of a batch.

    The three arrays hold each pair's slot in the probe, its slot in the gallery print, and its
    support, which says how well it agrees with the other pairs.
    """
    xp = namespace_of(probe.cover, gallery.cover)
    likeness = _likeness(probe, gallery)
    weights, chosen = neighbourhoods.top_k(likeness.reshape(len(likeness), -1), _CANDIDATES)
    theirs, ours = xp.divmod(chosen, len(probe.cover))
    unchecked = {} if xp is np else {"mode": "clip"}
    matched = xp.take_along_axis(gallery.places, theirs[..., None], axis=1, **unchecked)
    support = neighbourhoods.map_rows(_support, probe.places[ours], matched, ours, theirs, weights)
    return ours, theirs, support


def _likeness(probe: Descriptors, gallery: Descriptors) -> Float[Array, "gallery slots slots"]:
    """Rates how alike each two minutiae look, from 0 to 1, over the cells on both prints."""
    xp = namespace_of(probe.cover, gallery.cover)

    def dot(ours: Array, theirs: Array) -> Array:
        return neighbourhoods.einsum("gjv,iv->gji", theirs, ours)

    shared = dot(probe.cover, gallery.cover) + 1e-3
    energies = (dot(probe.energy, gallery.cover) + 0.135) * (
        dot(probe.cover, gallery.energy) + 0.135
    )
    cosine = dot(probe.neighbours, gallery.neighbours) * rsqrt(energies)
    ridge_gap = 1.25 - dot(probe.ridges, gallery.ridges) / shared
    overlap = xp.sqrt(xp.sqrt(xp.sqrt(shared / (_CELL_WEIGHTS**2).sum())))
    likeness = (cosine + 0.06) * xp.exp(-ridge_gap / _FLOW_TOLERANCE) * overlap
    return xp.where(likeness > 1e-3, likeness, 0)  # Empty slots fall below this.


def _support(first: Array, second: Array, ours: Array, theirs: Array, weights: Array) -> Array:
    """Returns the support of each candidate, as the top eigenvector of their agreement matrix.

    The vector is as long as its eigenvalue, which measures the largest group that agrees.
    """
    xp = namespace_of(first, second)

    def seen_from_each(places: Array) -> tuple[Array, Array, Array]:
        """Returns how far each minutia lies ahead of, beside and away from each other one."""
        x, y, cos, sin = places.T
        dx, dy = x - x[:, None], y - y[:, None]
        cos, sin = cos[:, None], sin[:, None]
        return cos * dx + sin * dy, cos * dy - sin * dx, xp.sqrt(dx**2 + dy**2)

    (ahead, aside, gap), (ahead2, aside2, gap2) = seen_from_each(first), seen_from_each(second)
    length, along = (gap + gap2) / 2, (gap - gap2) ** 2
    across = ((ahead - ahead2) ** 2 + (aside - aside2) ** 2 - along) / (
        _SLACK_PX + _TWIST_RAD * length
    ) ** 2
    # Each candidate implies a rotation from one print to the other.
    cos = first[:, 2] * second[:, 2] + first[:, 3] * second[:, 3]
    sin = first[:, 3] * second[:, 2] - first[:, 2] * second[:, 3]
    misfit = (
        along / (_SLACK_PX + _STRETCH * length) ** 2
        + (across + across.T) / 2
        + (1 - cos * cos[:, None] - sin * sin[:, None]) / _TWIST_RAD**2
    )
    counts = (ours != ours[:, None]) & (theirs != theirs[:, None]) & (misfit < 25)
    agreement = xp.where(counts, xp.exp(-0.5 * xp.minimum(misfit, 25)), 0)
    agreement *= weights * weights[:, None]
    vector = agreement.sum(1)
    for _ in range(4):
        vector = (agreement * (vector * rsqrt(xp.sum(vector**2) + 1e-20))).sum(1)
    return vector
