"""Turns each minutia of a canvas into the input values of a transformer's token.

A token holds a patch of the ridge field and the nearby minutiae, on grids that are turned to the
minutia's direction, so its values stay the same when the print turns. The packaged model v2
depends on these values.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.matching.neighbourhoods import sample_field, unpack_field
from fpvit.resampling import Method

_PLACE_UNIT_PX = 100.0  # Lengths are at 500 ppi.
_BUMP_RADIUS_PX = 15.0  # A neighbour counts at the points of the grid that lie this near to it.
_LEAST_QUALITY = 0.25  # No extractor of ours gives less, but a user's file may say 0 for unknown.


def _disc(step_px: float, radius_px: float) -> np.ndarray:
    """Returns the points of a square grid that lie in a disc, as ahead + i aside."""
    axis = step_px * np.arange(-(radius_px // step_px), radius_px // step_px + 1)
    points = (axis[:, None] + 1j * axis).ravel()
    return points[abs(points) <= radius_px].astype(np.complex64)


_PATCH = _disc(20, 70)
# The ring shows how the ridges bend further out, which hints at where on the finger a minutia is.
_RING = (110 * np.exp(2j * math.pi * np.arange(12) / 12)).astype(np.complex64)
_FIELD_POINTS = np.concatenate([_PATCH, _RING])
# A wider grid of neighbours does better on synthetic prints and worse on real, stretched skin.
_NEIGHBOUR_POINTS = _disc(11, 56)
TOKEN_VALUES = 5 * len(_FIELD_POINTS) + 3 * len(_NEIGHBOUR_POINTS) + 3


class Poses(NamedTuple):
    """This tuple says where each token's minutia lies and points, and whether there is one."""

    place: Float[Array, "batch slots 2"]  # This is in units of 100 px from the canvas's middle.
    cos: Float[Array, "batch slots 1"]
    sin: Float[Array, "batch slots 1"]
    present: Bool[Array, "batch slots"]


def turned(vectors: Array, cos: Array, sin: Array) -> Array:
    """Turns vectors by an angle. Their last axis holds all the x values and then all the y's."""
    x, y = jnp.split(vectors, 2, axis=-1)
    return jnp.concatenate([x * cos - y * sin, x * sin + y * cos], axis=-1)


def minutia_tokens(
    canvases: Arrays, canvas: CanvasSettings, resampling: Method
) -> tuple[Float[Array, "batch slots values"], Poses, Float[Array, "batch slots"]]:
    """Returns each token's values, its pose, and a weight that is 0 for a minutia off the print."""
    minutiae, present = canvases["minutiae"], canvases["present"]
    angle, quality = minutiae[..., 2:3], jnp.maximum(minutiae[..., 3], _LEAST_QUALITY)
    place = (minutiae[..., :2] - (canvas.size_px - 1) / 2) / (canvas.scale * _PLACE_UNIT_PX)
    poses = Poses(place, jnp.cos(angle), jnp.sin(angle), present)

    def describe(parts: tuple[Array, ...]) -> tuple[Array, Array]:
        mask, ridge_field, points, cos, sin, weight = parts
        x, y = points[:, :1], points[:, 1:2]
        at_x = x + canvas.scale * (cos * _FIELD_POINTS.real - sin * _FIELD_POINTS.imag)
        at_y = y + canvas.scale * (sin * _FIELD_POINTS.real + cos * _FIELD_POINTS.imag)
        field = sample_field(unpack_field(mask, ridge_field), at_x, at_y, resampling)
        near = _neighbours(x / canvas.scale, y / canvas.scale, cos, sin, weight)
        return jnp.concatenate([*_patch(field, cos, sin), near], -1), field[:, len(_PATCH) // 2, 0]

    parts = canvases["mask"], canvases["ridge_field"], minutiae, poses.cos, poses.sin
    parts_and_weight = (*parts, present * quality)
    if minutiae.shape[0] == 1:  # The ONNX export relies on this case having no loop or branch.
        around, cover = jax.vmap(describe)(parts_and_weight)
    else:  # A CPU is several times as fast if it takes one print after another.
        around, cover = jax.lax.platform_dependent(
            parts_and_weight, cpu=lambda p: jax.lax.map(describe, p), default=jax.vmap(describe)
        )
    own = [10 * (quality[..., None] - 0.7), 2 * turned(place, poses.cos, -poses.sin)]
    return jnp.concatenate([around, *own], axis=-1), poses, present * cover


def _patch(field: Float[Array, "slots points 5"], cos: Array, sin: Array) -> list[Array]:
    """Returns the cover, clarity, frequency and flow of the ridges, roughly centred and scaled."""
    cover, across_cos, across_sin, clarity, frequency = jnp.unstack(field, axis=-1)
    cos2, sin2 = cos**2 - sin**2, 2 * sin * cos
    # The field holds the direction across the ridges; doubled, that is minus the one along them.
    along, aside = -(across_cos * cos2 + across_sin * sin2), across_cos * sin2 - across_sin * cos2
    skin = [0.5 * (cover - 0.8), clarity - 0.5 * cover, 5 * frequency]
    return [*skin, 1.5 * (along - 0.6 * cover), 1.5 * aside]


def _neighbours(x_px: Array, y_px: Array, cos: Array, sin: Array, weight: Array) -> Array:
    """Sums the other minutiae at each point of the grid, and their relative directions too."""
    dx, dy = x_px.T - x_px, y_px.T - y_px
    ahead, aside = (cos * dx + sin * dy)[..., None], (cos * dy - sin * dx)[..., None]
    squared = (ahead - _NEIGHBOUR_POINTS.real) ** 2 + (aside - _NEIGHBOUR_POINTS.imag) ** 2
    bumps = jnp.maximum(1 - squared * _BUMP_RADIUS_PX**-2, 0) ** 3
    others = 2.5 * weight * (1 - np.eye(len(weight), dtype=np.float32))
    turns = cos.T * cos + sin.T * sin, sin.T * cos - cos.T * sin
    waves = jnp.stack([others, *(others * part for part in turns)], axis=1)
    return (waves @ bumps).reshape(len(weight), -1)
