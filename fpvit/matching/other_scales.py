"""Shrinks a print to the scale of another, as when a resolution is wrong or a swipe too slow."""

import math
from dataclasses import replace

import numpy as np

from fpvit.matching.local_inputs import LocalFeatures

Stretch = tuple[float, float]  # This says how many times too wide and too high a print is.

# The local matcher bears a tenth either way, so these cover all up to a little over 2.
_STRETCHES = [
    *((times, times) for times in (1.18, 1.4, 1.66, 2.0)),
    *((1.0, times) for times in (1.25, 1.6, 2.0)),
    *((times, 1.0) for times in (1.25, 1.6, 2.0)),
]
_LEAST_GAP, _TOLERANCE = 0.05, 0.11  # These are logarithms of a ratio of ridge periods.
# Each front end's ridge field keeps this share of a change in the logarithm of a print's period.
_PERIOD_GAINS = {1: 1.0, 2: 0.4}


def period_gap(one: LocalFeatures, other: LocalFeatures, front_end: int) -> float:
    """Returns the logarithm of the ridge period of one print over that of another."""

    def log_frequency(features: LocalFeatures) -> float:
        frequencies = features.arrays["ridge_field"][..., 2][features.arrays["mask"] > 0]
        return (
            float(np.log(frequencies.clip(1, None), dtype=float).mean()) if len(frequencies) else 0
        )

    return (log_frequency(other) - log_frequency(one)) / _PERIOD_GAINS[front_end]


def likely_stretches(print_: LocalFeatures, gap: float) -> list[Stretch]:
    """Lists the stretches that would explain why a print's ridges lie further apart by `gap`."""
    angles = print_.arrays["ridge_field"][..., 0][print_.arrays["mask"] > 0] * (math.pi / 256)
    if gap < _LEAST_GAP or not len(angles):
        return []
    # A stretch along the ridges leaves their distance as it is.
    across_x = float(np.mean(np.cos(angles) ** 2))
    return [
        (x, y)
        for x, y in _STRETCHES
        if abs(across_x * math.log(x) + (1 - across_x) * math.log(y) - gap) <= _TOLERANCE
    ]


def shrunk(print_: LocalFeatures, stretches: list[Stretch], front_end: int) -> LocalFeatures:
    """Returns a copy of one print for each stretch, with that stretch undone."""
    x_times, y_times = np.array(stretches, np.float32).T[..., None]
    side = print_.arrays["mask"].shape[1]
    # The print shrinks toward its top left corner, and the rest of the canvas is left empty.
    rows, columns = (((np.arange(side) + 0.5) * times).astype(int) for times in (y_times, x_times))
    at = rows.clip(max=side)[:, :, None], columns.clip(max=side)[:, None, :]
    mask = np.pad(print_.arrays["mask"][0], (0, 1))[at]
    field = np.pad(print_.arrays["ridge_field"][0], [(0, 1), (0, 1), (0, 0)])[at]

    angle = field[..., 0] * np.float32(math.pi / 256)
    across = x_times[..., None] * np.cos(angle) + 1j * y_times[..., None] * np.sin(angle)
    field[..., 0] = np.rint(np.angle(across) * (256 / math.pi)) % 256
    field[..., 2] = np.rint(field[..., 2] * np.abs(across) ** _PERIOD_GAINS[front_end]).clip(
        max=255
    )

    x, y, direction, quality = print_.arrays["minutiae"][0].T
    direction = np.arctan2(np.sin(direction) / y_times, np.cos(direction) / x_times) % (2 * np.pi)
    x, y = (x + 0.5) / x_times - 0.5, (y + 0.5) / y_times - 0.5
    minutiae = np.stack(np.broadcast_arrays(x, y, direction, quality), -1).astype(np.float32)
    present = print_.arrays["present"].repeat(len(stretches), 0)
    arrays = {"mask": mask, "ridge_field": field, "minutiae": minutiae, "present": present}
    return replace(print_, arrays=arrays)
