"""Finds minutiae as the spirals in the phase of the ridges.

Going once around a minutia crosses one ridge more on one side than on the other, so the phase
comes back a full turn out. Unlike the ends and forks of a thinned image, that does not change when
pressure turns an ending into a bifurcation. Nor does a crease or a pore make a spiral, since the
ridges on both sides of it keep in step.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage, spatial, special

from fpvit.front_ends.v1.filters import CELL_PX, blur, local_rms
from fpvit.front_ends.v1.foreground import Mask
from fpvit.front_ends.v1.ridges import RIDGE_PERIOD_PX, Ridges
from fpvit.minutiae.points import BIFURCATION, ENDING, MAX_MINUTIAE, Minutiae

_MIN_EDGE_PX = 6.0
_MIN_QUALITY = 0.25
_FLAW_PX = 6.0
# These are the corners of a square of four cells, clockwise on screen, as x + iy.
_CORNERS = np.array([0, 1, 1 + 1j, 1j])


def extract(ridges: Ridges, mask: Mask) -> Minutiae:
    """Finds the minutiae inside `mask`, and returns them best first, in pixels at 500 ppi."""
    spirals = _without_flaws(_spirals(ridges, mask))
    outline = mask & ~ndimage.binary_erosion(mask)
    edge_px = _tree(CELL_PX * np.argwhere(outline) @ [1j, 1]).query(_points(spirals.position))[0]
    rated = replace(spirals, quality=_quality(spirals, ridges, edge_px))
    return rated[(edge_px >= _MIN_EDGE_PX) & (rated.quality >= _MIN_QUALITY)].best(MAX_MINUTIAE)


def _quality(spirals: Minutiae, ridges: Ridges, edge_px: np.ndarray) -> np.ndarray:
    """Estimates the chance that each spiral will show again in another impression.

    The weights are a rounded logistic regression on inked prints from NIST's MINEX III imagery.
    """
    cells = tuple(np.rint([spirals.y_px / CELL_PX, spirals.x_px / CELL_PX]).astype(int))
    strength = local_rms(ridges.wave, 10.0)[cells]
    # A crease or scar is lighter than its surroundings, and a blot darker.
    shade = np.abs(blur(ridges.grey, 4.0) - blur(ridges.grey, 14.0)) / (ridges.contrast + 1e-3)
    first, second, gap_px, opposed = _neighbours(spirals, 36.0)
    closeness = np.exp(-0.5 * (gap_px / 12) ** 2) * opposed
    opposition = np.bincount(np.append(first, second), np.tile(closeness, 2), len(spirals))
    return special.expit(
        7.0 * strength - shade[cells] - 0.85 * opposition - 1.8 * np.exp(-edge_px / 8) - 4.9
    )


def _spirals(ridges: Ridges, mask: Mask) -> Minutiae:
    """Finds candidate minutiae, at each square of four cells that the phase winds around."""
    # The wave is zero at a spiral, so only squares on the edge of a ridge can hold one.
    crest = ridges.wave.real > 0
    corner = crest[:-1, :-1]
    mixed = (corner != crest[:-1, 1:]) | (corner != crest[1:, 1:]) | (corner != crest[1:, :-1])
    rows, columns = np.nonzero(mixed & mask[:-1, :-1])
    cells = rows + _CORNERS.imag.astype(int)[:, None], columns + _CORNERS.real.astype(int)[:, None]
    normals, waves = ridges.normal_rad[cells], ridges.wave[cells]
    # A normal has no sign of its own; one that points the other way sees the phase run backwards.
    waves = np.where(np.abs(normals - normals[0]) > np.pi / 2, waves.conj(), waves)
    steps = np.angle(np.roll(waves, -1, axis=0) * waves.conj())
    winding = np.rint(steps.sum(0) / (2 * np.pi))
    found = winding != 0
    rows, columns, waves, winding = rows[found], columns[found], waves[:, found], winding[found]

    weights = 1 / (np.abs(waves) + 1e-6)
    cell = columns + 1j * rows + (weights * _CORNERS[:, None]).sum(0) / weights.sum(0)
    direction = -1j * winding * np.exp(1j * normals[0, found])
    # The extra line starts at the spiral. If it is a ridge this is an ending, else a bifurcation.
    ahead = cell + direction * RIDGE_PERIOD_PX / 2 / CELL_PX
    level = ndimage.map_coordinates(ridges.wave.real, [ahead.imag, ahead.real], order=1)
    kind = np.where(level > 0, ENDING, BIFURCATION)
    fields = (_points(CELL_PX * cell), np.angle(direction), kind, np.ones(len(cell)))
    return Minutiae.from_array(np.column_stack(fields))


def _without_flaws(spirals: Minutiae) -> Minutiae:
    """Removes pairs of opposite spirals that lie close together, starting with the closest.

    Such a pair is a flaw in one ridge and not two minutiae.
    """
    keep = np.ones(len(spirals), bool)
    for first, second, gap_px, opposed in zip(*_neighbours(spirals, _FLAW_PX), strict=True):
        if keep[first] and keep[second]:
            if opposed:
                keep[first] = keep[second] = False
            elif gap_px < 1.5 * CELL_PX:
                keep[second] = False  # This is one spiral, seen from two neighbouring squares.
    return spirals[keep]


def _neighbours(spirals: Minutiae, radius_px: float) -> tuple[np.ndarray, ...]:
    """Finds the pairs of spirals within the radius, closest first.

    The four arrays hold each pair's two indices, its distance, and whether the two point in
    opposite directions.
    """
    first, second = _tree(spirals.position).query_pairs(radius_px, output_type="ndarray").T
    gap_px = np.abs(spirals.position[first] - spirals.position[second])
    opposed = np.cos(spirals.angle_rad[first] - spirals.angle_rad[second]) < 0
    order = np.lexsort((second, first, gap_px))
    return first[order], second[order], gap_px[order], opposed[order]


def _points(position: np.ndarray) -> np.ndarray:
    return np.column_stack([position.real, position.imag])


def _tree(position: np.ndarray) -> spatial.KDTree:
    return spatial.KDTree(_points(position))
