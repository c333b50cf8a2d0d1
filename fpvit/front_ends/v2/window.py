"""Cuts the window of a canvas out of one print's findings. In JAX it needs only matrix products."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fpvit.base.native.convolving import plain
from fpvit.base.native.library import Kernel, has_kernels
from fpvit.front_ends.v2.findings import MASK_CELL_PX, Findings
from fpvit.front_ends.v2.grids import centres, join, planes_of, unfold
from fpvit.prints import canvas
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings

_DEVIATIONS = 1.5  # This scales evened ridges to about unit deviation.
_resample_rows = Kernel("resample_rows", np.float32, *[int] * 3, *[float] * 3, int, np.float32)


def corner(found: Findings, settings: CanvasSettings) -> Any:
    """Returns the left and top of the window in the print's pixels, as two whole floats."""
    xp, centre = found.pose.__array_namespace__(), found.pose[:2]
    if settings.centre == "mask":
        mask = found.mask[None]
        moments = xp.stack([(mask * along).sum() for along in centres(mask, MASK_CELL_PX)])
        centre = moments / (mask.sum() + 1e-6)
    return xp.floor(centre - settings.window_px / 2 + 1)


def draw(
    found: Findings, rows: Any, present: Any, settings: CanvasSettings, ridges: Canvas | None = None
) -> Canvas:
    """Draws the parts of a canvas as floats that are whole numbers, and places the minutiae in it.

    Args:
        found: The findings of one print, without a batch axis.
        rows: The minutiae as (x, y, angle, kind, quality) in the print's pixels.
        present: 1 for each row that holds a minutia, and 0 for the others.
        settings: The settings of the canvas.
        ridges: The result of `draw_ridges`, if a device has drawn it already.
    """
    placed = on_canvas(found, rows, settings)
    heat = _as_bytes(255 * canvas.canvas_map(placed, present, settings))
    return replace(ridges or draw_ridges(found, settings), map=heat, minutiae=placed)


def in_bytes(drawn: Canvas) -> Canvas:
    """Converts what was drawn to the bytes that a canvas holds. The minutiae stay floats."""
    pictures = replace(drawn, minutiae=None).apply(lambda part: part.astype(np.uint8))
    return replace(pictures, minutiae=drawn.minutiae)


def on_canvas(found: Findings, rows: Any, settings: CanvasSettings) -> Any:
    """Moves rows of minutiae from the print's pixels to those of the canvas."""
    left_top = corner(found, settings)
    return join((rows[:, :2] - left_top + 0.5) * settings.scale - 0.5, rows[:, 2:])


def draw_ridges(found: Findings, settings: CanvasSettings) -> Canvas:
    """Draws the parts of a canvas that do not depend on whose minutiae it gets."""
    xp, cut = found.pose.__array_namespace__(), _cutter(found, settings, settings.size_px)
    if settings.image == "enhanced":
        ink = xp.tanh(1.5 * cut(found.ridges, 2)[0])
    else:
        ink = cut(unfold(found.even[None], 4)[0], 1)[0]
    cover = xp.clip(cut(found.mask, MASK_CELL_PX)[0], 0, 1)
    image = _as_bytes(canvas.BACKGROUND - canvas.GREY_PER_DEVIATION * _DEVIATIONS * ink * cover)
    return replace(draw_field(found, settings), image=image)


def draw_field(found: Findings, settings: CanvasSettings) -> Canvas:
    """Draws the mask and the ridge field of a canvas."""
    xp = found.pose.__array_namespace__()
    cut = _cutter(found, settings, settings.size_px // FIELD_CELL_PX)
    fields = join(found.flow, found.clarity, 1000 / found.period_px) * found.mask
    share, cosine, sine, clarity, frequency = xp.unstack(
        cut(join(found.mask, fields), MASK_CELL_PX)
    )
    # Halves are common along a straight rim, and rounding must not decide which side they fall on.
    mask, share = (share > 0.499).astype(xp.float32), xp.maximum(share, 0.4)
    normal = xp.floor(xp.arctan2(sine, cosine) * (128 / math.pi) + 0.5)
    normal = xp.where(normal < 0, normal + 256, normal)
    ridge_field = xp.stack([normal, 255 * clarity / share, frequency / share], axis=-1)
    return Canvas(mask=mask, ridge_field=_as_bytes(ridge_field * mask[..., None]))


def _cutter(found: Findings, settings: CanvasSettings, side: int) -> Callable[[Any, int], Any]:
    """Returns a function that takes a grid and its stride to channels x `side` x `side` samples."""
    left_top, step_px = corner(found, settings), settings.window_px / side
    return lambda grid, stride: resampled(grid, stride, left_top, step_px, side)


def resampled(grid: Any, stride: int, left_top: Any, step_px: float, side: int) -> Any:
    """Samples a square of a grid, which has zeros around it, as channels x `side` x `side`."""
    if not (isinstance(grid, np.ndarray) and has_kernels()):
        across, down = (
            _resampling(left_top[n], step_px, side, stride, grid.shape[1 - n]) for n in (0, 1)
        )
        return down @ grid.transpose(2, 0, 1) @ across.T
    planes = plain(planes_of(grid))
    for first_px in left_top[::-1].tolist():
        given, planes = planes, np.empty((len(planes), planes.shape[2], side), np.float32)
        _resample_rows(given, *given.shape, stride, first_px, step_px, side, planes)
    return planes


def _as_bytes(values: Any) -> Any:
    xp = values.__array_namespace__()
    return xp.clip(xp.floor(values + 0.5), 0, 255)


def _resampling(first_px: Any, step_px: float, count: int, stride: int, cells: int) -> Any:
    """Returns the cubic weights that take `cells` of a grid to `count` samples of the window."""
    xp = first_px.__array_namespace__()
    wanted = first_px + step_px * (xp.arange(count, dtype=xp.float32) + 0.5)
    given = stride * (xp.arange(cells, dtype=xp.float32) + 0.5)
    width_px = max(step_px, stride)  # A wider kernel keeps a smaller canvas from aliasing.
    gap = xp.minimum(xp.abs(wanted[:, None] - given) / width_px, 2)
    near, far = 1 + gap * gap * (1.5 * gap - 2.5), (1 - gap) * (2 - gap) * (2 - gap) / 2
    return xp.where(gap < 1, near, far) * (stride / width_px)
