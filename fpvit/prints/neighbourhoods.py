"""Describes what lies around each minutia, on a grid that is turned to its direction.

The description does not change when a print is rotated or shifted, and stored models depend on its
values. The functions take NumPy's arrays or JAX's, and import JAX only for the latter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fpvit.prints.canvas import FIELD_CELL_PX

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Real

    from fpvit.base.resampling import Method

_STEP_PX = 16.0  # Lengths are at 500 ppi.
_RADIUS_PX = 78.0
_NEIGHBOUR_SIGMA_PX = 9.0
USUAL_FREQUENCY = 108.0  # Frequencies are in ridges per 1,000 px.

_AXIS = _STEP_PX * np.arange(-4, 5, dtype=np.float32)
_ROWS, _COLUMNS = np.nonzero(np.hypot(_AXIS, _AXIS[:, None]) <= _RADIUS_PX)
AHEAD_PX, ASIDE_PX = _AXIS[_ROWS], _AXIS[_COLUMNS]
CELLS = len(AHEAD_PX)


class Neighbourhoods(NamedTuple):
    """This tuple holds the values at each cell of the grid around each minutia.

    All but `neighbours` fade to zero where `cover` does.

    Attributes:
        cover: 1 on the print and 0 outside it.
        flow: The cosine and sine of twice the angle between the ridges and the minutia.
        clarity: How clearly the ridges show.
        frequency: The share by which the ridge frequency exceeds `USUAL_FREQUENCY`.
        neighbours: The nearby minutiae, weighted by the cosines and then the sines of multiples of
            their angle relative to this minutia.
    """

    cover: Float[Array, "slots cells"]
    flow: Float[Array, "slots cells 2"]
    clarity: Float[Array, "slots cells"]
    frequency: Float[Array, "slots cells"]
    neighbours: Float[Array, "slots cells waves"]


def describe(
    mask: Real[Array, "side side"],
    ridge_field: Real[Array, "side side 3"],
    minutiae: Float[Array, "slots 4"],
    weight: Float[Array, " slots"] | Bool[Array, " slots"],
    scale: float,
    harmonics: int,
    resampling: Method = "gather",
) -> Neighbourhoods:
    """Describes the neighbourhood of each minutia of one canvas.

    `weight` says how much each minutia counts as a neighbour, `scale` is the number of canvas
    pixels for each pixel at 500 ppi, and `harmonics` is the number of multiples of each angle.
    """
    xp = namespace_of(minutiae, weight)
    x, y, angle = minutiae[:, 0:1], minutiae[:, 1:2], minutiae[:, 2:3]
    cos, sin = xp.cos(angle), xp.sin(angle)
    at_x = x + scale * (cos * AHEAD_PX - sin * ASIDE_PX)
    at_y = y + scale * (sin * AHEAD_PX + cos * ASIDE_PX)
    sampled = sample_field(unpack_field(mask, ridge_field), at_x, at_y, resampling)
    cover, across_cos, across_sin, clarity, frequency = xp.unstack(sampled, axis=-1)
    cos2, sin2 = cos**2 - sin**2, 2 * sin * cos
    # The field holds the direction across the ridges; doubled, that is minus the one along them.
    flow = -xp.stack(
        [across_cos * cos2 + across_sin * sin2, across_sin * cos2 - across_cos * sin2], axis=-1
    )

    dx, dy = (x.T - x) / scale, (y.T - y) / scale
    turns = (angle.T - angle)[..., None] * np.arange(1, harmonics + 1, dtype=np.float32)
    others = weight * (1 - xp.eye(len(minutiae), dtype=np.float32))
    waves = xp.concatenate([xp.cos(turns), xp.sin(turns)], axis=-1) * others[..., None]
    # A Gaussian is separable, which makes the sum over neighbours a matrix product.
    beside = _bell(cos * dy - sin * dx)[..., None] * waves[:, :, None]
    grid = einsum("ijr,ijcw->ircw", _bell(cos * dx + sin * dy), beside)
    return Neighbourhoods(cover, flow, clarity, frequency, grid[:, _ROWS, _COLUMNS])


def describe_batch(
    parts: tuple[Array, ...], scale: float, harmonics: int, resampling: Method = "gather"
) -> Neighbourhoods:
    """Runs `describe` on a batch. `parts` are its first four arguments, each with a batch axis."""
    import jax

    def one(canvas: tuple[Array, ...]) -> Neighbourhoods:
        mask, ridge_field, minutiae, weight = canvas
        return describe(mask, ridge_field, minutiae, weight, scale, harmonics, resampling)

    if parts[0].shape[0] == 1:  # The ONNX export relies on this case having no loop or branch.
        return jax.vmap(one)(parts)
    # A CPU loops over the batch. If this is vectorised there, XLA fuses it into the operations
    # around it and a training step takes four times as long.
    return jax.lax.platform_dependent(
        parts, cpu=lambda p: jax.lax.map(one, p), default=jax.vmap(one)
    )


def _bell(offset_px: Float[Array, "slots slots"]) -> Float[Array, "slots slots steps"]:
    """Returns the Gaussian weight of each offset at each step along one axis of the grid."""
    xp = namespace_of(offset_px)
    squared = ((offset_px[..., None] - _AXIS) / _NEIGHBOUR_SIGMA_PX) ** 2
    # The tails are cut off, because their values would be denormal and slow to multiply. With
    # `where`, an ONNX graph would hold megabytes of zeros.
    return xp.exp(-0.5 * xp.minimum(squared, 25)) * (squared < 25).astype(squared.dtype)


def unpack_field(
    mask: Real[Array, "side side"], ridge_field: Real[Array, "side side 3"]
) -> Float[Array, "side side 5"]:
    """Decodes a stored ridge field into five values that can be interpolated.

    They are the cover, the cosine and sine of the doubled normal, the clarity and the frequency.
    """
    xp = namespace_of(mask, ridge_field)
    normal, clarity, frequency = xp.unstack(ridge_field.astype(np.float32), axis=-1)
    doubled = normal * (2 * math.pi / 256)
    values = [xp.ones_like(normal), xp.cos(doubled), xp.sin(doubled), clarity / 255]
    return xp.stack([*values, frequency / USUAL_FREQUENCY - 1], axis=-1) * mask[..., None]


def sample_field(
    field: Float[Array, "side side values"], x_px: Array, y_px: Array, resampling: Method = "gather"
) -> Array:
    """Interpolates a field bilinearly at canvas pixels, with zeros beyond the canvas."""
    if resampling == "matmul":
        import jax

        from fpvit.base.resampling import bilinear

        with jax.default_matmul_precision("highest"):  # Stored thresholds depend on these values.
            return bilinear(field, *((px + 0.5) / FIELD_CELL_PX - 0.5 for px in (x_px, y_px)))
    xp, side = namespace_of(field, x_px), len(field)
    x, y = (xp.clip((px + 0.5) / FIELD_CELL_PX + 0.5, 0, side + 1) for px in (x_px, y_px))
    left, top = xp.floor(x), xp.floor(y)
    a, b, c, d = (_corners_in_numpy if xp is np else _corners_in_jax)(field, left, top)
    right, down = (x - left)[..., None], (y - top)[..., None]
    return (a + right * (b - a)) * (1 - down) + (c + right * (d - c)) * down


def _corners_in_jax(field: Array, left: Array, top: Array) -> Sequence[Array]:
    """Returns the values at the corners of squares, whose places count a border of one zero."""
    xp, padded = namespace_of(field, left), field
    # This pads by hand, because jnp.pad has no ONNX form for a free batch size.
    for axis in (0, 1):
        zeros = xp.zeros_like(padded[:, :1] if axis else padded[:1])
        padded = xp.concatenate([zeros, padded, zeros, zeros], axis)
    # The four corners of each square lie together, so that a point takes one look-up.
    corners = xp.stack([padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]], 2)
    index = (top * (len(field) + 2) + left).astype(np.int32)
    taken = xp.take(corners.reshape(-1, 4, field.shape[-1]), index, 0, mode="clip")
    return xp.unstack(taken, axis=-2)


def _corners_in_numpy(field: Array, left: Array, top: Array) -> Sequence[Any]:
    """Does the same with a plane for each value, because NumPy is slow along a short last axis."""
    line = len(field) + 3
    planes = np.zeros((field.shape[-1], line, line), field.dtype)
    planes[:, 1:-2, 1:-2] = field.transpose(2, 0, 1)
    index = np.add.outer([0, 1, line, line + 1], (top * line + left).astype(np.intp))
    return list(np.moveaxis(planes.reshape(len(planes), -1).take(index, 1, mode="clip"), 0, -1))


# NumPy and JAX share most function names. These functions cover the places where they differ.


def namespace_of(*arrays: Any) -> Any:
    """Returns `jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return next((a.__array_namespace__() for a in arrays if not isinstance(a, np.ndarray)), np)


def einsum(pattern: str, first: Any, second: Any) -> Any:
    """Multiplies two arrays at full float32 precision, which is not the default of accelerators."""
    if (xp := namespace_of(first, second)) is np:
        return np.einsum(pattern, first, second, optimize=True)
    return xp.einsum(pattern, first, second, precision="highest")


def rsqrt(values: Any) -> Any:
    """Returns one over the square root."""
    if isinstance(values, np.ndarray | np.generic):
        return 1 / np.sqrt(values)
    import jax

    return jax.lax.rsqrt(values)


def top_k(rows: Any, k: int) -> tuple[Any, Any]:
    """Returns the `k` largest values of each row and their places. NumPy's are in no order."""
    if isinstance(rows, np.ndarray):
        places = np.argpartition(-rows, k - 1, axis=1)[:, :k]
        return np.take_along_axis(rows, places, 1), places
    import jax

    return jax.lax.top_k(rows, k)


def map_rows(function: Callable[..., Any], *arrays: Any) -> Any:
    """Applies a function to each row of the arrays, and stacks the results."""
    if namespace_of(*arrays) is np:
        return np.stack(list(map(function, *arrays)))
    import jax

    return jax.vmap(function)(*arrays)
