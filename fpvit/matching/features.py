"""Holds what the local matcher needs of prints, in arrays of fixed shapes. It needs no JAX.

It also measures how much evidence a print gives, estimates the features of minutiae that come with
no image, and shrinks a print to the scale of another.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings, stack
from fpvit.prints.minutiae import ON_TRACE, ON_WINDOW_EDGE, Minutiae
from fpvit.prints.neighbourhoods import USUAL_FREQUENCY

READS = ("mask", "ridge_field", "minutiae")
MOST_USED = 96  # The matcher uses at most this many minutiae of a print.

# These limits were chosen on parts of MINEX prints. At them, the cosines of impostors pass their
# threshold about as often as it states.
_SMALLEST_AREA_PX, _AMPLE_AREA_PX = 24_000, 48_000
_FEWEST_MINUTIAE, _MORE_IF_STRAIGHT = 9, 15
_SMALL_WINDOW_PX = 320  # A model whose window is smaller than this gets lower limits.

# Minutiae with no image get a window that is wide enough for a rolled print. An estimated field is
# smooth, so its cells are large. The constants were chosen on NBIS's minutiae of MINEX III prints.
_WINDOW = CanvasSettings(window_px=896, size_px=224)
_MARGIN_PX = 16.0
_REACH_PX = 30.0
_FLOW_WEIGHT = 0.1
_CELLS = _WINDOW.size_px // FIELD_CELL_PX
_CENTRES = (np.arange(_CELLS) + 0.5) * FIELD_CELL_PX - 0.5
_PLACES = _CENTRES + 1j * _CENTRES[:, None]
_COMPASS = np.exp(2j * np.pi * np.arange(32) / 32)

Stretch = tuple[float, float]  # This says how many times too wide and too high a print is.

# The local matcher bears a tenth either way, so these cover all up to a little over 2.
STRETCHES = [
    *((times, times) for times in (1.18, 1.4, 1.66, 2.0)),
    *((1.0, times) for times in (1.25, 1.6, 2.0)),
    *((times, 1.0) for times in (1.25, 1.6, 2.0)),
]
_LEAST_GAP, _TOLERANCE = 0.05, 0.11  # These are logarithms of a ratio of ridge periods.
# Each front end's ridge field keeps this share of a change in the logarithm of a print's period.
_PERIOD_GAINS = {1: 1.0, 2: 0.4}


@dataclass(frozen=True)
class LocalFeatures:
    """This class holds what the local matcher needs of some prints.

    That is about 14 kB for each print at the default canvas.
    """

    canvases: Canvas
    scale: float
    flow_weight: float = 1.0  # This is lower if the ridge field is only an estimate.

    @classmethod
    def of(cls, canvases: Sequence[Canvas], settings: CanvasSettings) -> "LocalFeatures":
        """Collects the features of canvases, keeping the best minutiae inside each window."""

        def inside(rows: np.ndarray) -> np.ndarray:
            rows = rows[rows[:, 3] != ON_WINDOW_EDGE]
            return rows[((rows[:, :2] >= 0) & (rows[:, :2] < settings.size_px)).all(1)]

        kept = [replace(canvas, minutiae=inside(canvas.minutiae)) for canvas in canvases]
        return cls(stack(kept, READS, MOST_USED), settings.scale)

    def __len__(self) -> int:
        return len(self.canvases.present)

    def __getitem__(self, positions: np.ndarray | slice) -> "LocalFeatures":
        return replace(self, canvases=self.canvases.rows(positions))


def used_minutiae(canvas: Canvas, settings: CanvasSettings) -> np.ndarray:
    """Returns x, y, angle and quality of the minutiae that the matcher uses, best first."""
    batch = LocalFeatures.of([canvas], settings).canvases
    return batch.minutiae[batch.present]


class Extent(NamedTuple):
    """This tuple holds one value of each measure for each print of a batch.

    Attributes:
        area_px: The area of the ridges inside the canvas, at 500 ppi.
        straightness: How well the ridges agree with one direction, from 0 to 1.
        sufficiency: Below 1, the print is too small for its embedding alone to be trusted.
    """

    area_px: Any
    straightness: Any
    sufficiency: Any


def extent_of(canvases: Canvas, scale: float) -> Extent:
    """Measures a batch of canvases, which have `scale` pixels for each pixel at 500 ppi.

    Small prints of different fingers look alike, above all the tips and sides, where a few minutiae
    lie among ridges that all run one way. The arrays may be NumPy's or JAX's.
    """
    xp = canvases.mask.__array_namespace__()
    mask = canvases.mask.astype(xp.float32)
    doubled = canvases.ridge_field[..., 0].astype(xp.float32) * (2 * math.pi / 256)
    cells, cosine, sine = (
        values.sum((1, 2)) for values in (mask, mask * xp.cos(doubled), mask * xp.sin(doubled))
    )
    straightness = xp.sqrt(cosine * cosine + sine * sine) / (cells + 1e-6)
    side = mask.shape[1] * FIELD_CELL_PX
    x, y = canvases.minutiae[..., 0], canvases.minutiae[..., 1]
    inside = canvases.present & (xp.minimum(x, y) >= 0) & (xp.maximum(x, y) < side)
    count = inside.astype(xp.float32).sum(1) / (_FEWEST_MINUTIAE + _MORE_IF_STRAIGHT * straightness)
    area_px = cells * (FIELD_CELL_PX / scale) ** 2
    enough = xp.minimum(area_px / _SMALLEST_AREA_PX, xp.maximum(count, area_px / _AMPLE_AREA_PX))
    return Extent(area_px, straightness, enough / min(1, (side / scale / _SMALL_WINDOW_PX) ** 2))


def flaw_of_vector(canvas: Canvas, settings: CanvasSettings) -> str | None:
    """Says why a print's embedding cannot be trusted without the rest of its template, if so."""
    remedy = "Store a template in place of the vector, or scan the finger again"
    if (canvas.minutiae[:, 3] == ON_TRACE).any():
        return f"two fingers in one vector: the trace of another lies beside this one. {remedy}"
    if extent_of(LocalFeatures.of([canvas], settings).canvases, settings.scale).sufficiency[0] < 1:
        return f"too small for a bare vector, which would match other fingers. {remedy}"
    return None


def estimated_features(prints: Iterable[Minutiae]) -> LocalFeatures:
    """Returns what the local matcher needs of each set of minutiae, which is at 500 ppi.

    The matcher also reads a print's outline and the flow of its ridges. Both are estimated from the
    minutiae, since they lie on the print and point along its ridges.
    """
    features = LocalFeatures.of(list(map(_estimated_canvas, prints)), _WINDOW)
    return replace(features, flow_weight=_FLOW_WEIGHT)


def _estimated_canvas(minutiae: Minutiae) -> Canvas:
    middle = _WINDOW.window_px / 2
    centred = minutiae.shifted(middle - np.median(minutiae.x_px), middle - np.median(minutiae.y_px))
    placed = centred.scaled(_WINDOW.scale, _WINDOW.scale)
    mask = _within_outline(placed.position)
    field = np.zeros((*mask.shape, 3), np.uint8)
    field[mask, 0] = np.rint(_across_ridges(placed, _PLACES[mask]) * 256 / np.pi) % 256
    field[mask, 2] = USUAL_FREQUENCY
    rows = placed.to_array().astype(np.float32)
    return Canvas(mask=mask.astype(np.uint8), ridge_field=field, minutiae=rows)


def _within_outline(points: np.ndarray) -> np.ndarray:
    """Marks the cells that lie no further than the points and a margin, in every direction."""
    furthest = (points[:, None] * _COMPASS).real.max(0) + _MARGIN_PX * _WINDOW.scale
    return ((_PLACES[..., None] * _COMPASS).real <= furthest).all(-1)


def _across_ridges(minutiae: Minutiae, places: np.ndarray) -> Float[np.ndarray, " places"]:
    """Interpolates the angle across the ridges. Near minutiae and good ones count most."""
    gaps = np.abs(places[:, None] - minutiae.position) / (_REACH_PX * _WINDOW.scale)
    weights = np.maximum(minutiae.quality, 0.05) / (1 + gaps**2) ** 3
    # Angles are doubled, because a ridge has no front or back.
    return np.angle(-weights @ np.exp(2j * minutiae.angle_rad)) / 2


# The rest takes NumPy's arrays or JAX's, since an exported matcher shrinks prints too.


def period_gap(one: LocalFeatures, other: LocalFeatures, front_end: int) -> Any:
    """Returns the logarithm of the ridge period of one print over that of another."""
    xp = one.canvases.mask.__array_namespace__()

    def log_frequency(print_: LocalFeatures) -> Any:
        frequencies = print_.canvases.ridge_field[..., 2].astype(xp.float32)
        return _mean_on_ridges(xp.log(xp.maximum(frequencies, 1) / USUAL_FREQUENCY), print_)

    # A front end whose gain has not been measured shows no gap, so its prints are never shrunk.
    return (log_frequency(other) - log_frequency(one)) / _PERIOD_GAINS.get(front_end, math.inf)


def likely_stretches(print_: LocalFeatures, gap: float) -> list[Stretch]:
    """Lists the stretches that would explain why a print's ridges lie further apart by `gap`."""
    return list(itertools.compress(STRETCHES, stretches_explain(print_, gap)))


def stretches_explain(print_: LocalFeatures, gap: Any) -> Bool[Any, " stretches"]:
    """Tells for each of `STRETCHES` whether it is one of the `likely_stretches`."""
    xp, (log_x, log_y) = print_.canvases.mask.__array_namespace__(), np.log(STRETCHES).T
    angles = print_.canvases.ridge_field[..., 0].astype(xp.float32) * (math.pi / 256)
    # A stretch along the ridges leaves their distance as it is.
    across_x = _mean_on_ridges(xp.cos(angles) ** 2, print_)
    fits = xp.abs(across_x * log_x + (1 - across_x) * log_y - gap) <= _TOLERANCE
    return fits & (gap >= _LEAST_GAP) & (print_.canvases.mask.sum() > 0)


def _mean_on_ridges(values: Any, print_: LocalFeatures) -> Any:
    xp, mask = values.__array_namespace__(), print_.canvases.mask.astype(np.float32)
    return (values * mask).sum() / xp.maximum(mask.sum(), 1)


def shrunk(print_: LocalFeatures, stretches: list[Stretch], front_end: int) -> LocalFeatures:
    """Returns a copy of one print for each stretch, with that stretch undone."""
    own, xp = print_.canvases, print_.canvases.mask.__array_namespace__()
    x_times, y_times = np.array(stretches, np.float32).T[..., None]
    side = own.mask.shape[1]
    # The print shrinks toward its top left corner, and the rest of the canvas is left empty.
    rows, columns = (((np.arange(side) + 0.5) * times).astype(int) for times in (y_times, x_times))
    inside = (rows < side)[:, :, None] & (columns < side)[:, None, :]
    at = (rows[:, :, None] * side + columns[:, None, :]) * inside
    cells = xp.concatenate([own.mask[..., None], own.ridge_field], -1).reshape(side * side, 4)
    taken = xp.take(cells, at, 0, mode="clip") * inside[..., None].astype(np.float32)
    mask, angle, clarity, frequency = xp.unstack(taken, axis=-1)

    x = x_times[..., None] * xp.cos(angle * (math.pi / 256))
    y = y_times[..., None] * xp.sin(angle * (math.pi / 256))
    angle = xp.rint(xp.arctan2(y, x) * (256 / math.pi))
    frequency = xp.rint(frequency * (x * x + y * y) ** (_PERIOD_GAINS[front_end] / 2))
    field = xp.stack([xp.where(angle < 256, angle, 0), clarity, xp.minimum(frequency, 255)], -1)

    x, y, direction, quality = own.minutiae[0].T
    direction = math.pi + xp.arctan2(-xp.sin(direction) / y_times, -xp.cos(direction) / x_times)
    x, y = (x + 0.5) / x_times - 0.5, (y + 0.5) / y_times - 0.5
    canvases = Canvas(
        mask=mask.astype(own.mask.dtype),
        ridge_field=field.astype(own.ridge_field.dtype),
        minutiae=xp.stack([x, y, direction, xp.broadcast_to(quality, x.shape)], -1),
        present=xp.broadcast_to(own.present, x.shape),
    )
    return replace(print_, canvases=canvases)
