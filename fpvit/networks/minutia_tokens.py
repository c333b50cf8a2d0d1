"""Turns each minutia of a canvas into the input values of a transformer's token.

A token holds a patch of the ridge field and the nearby minutiae, on grids that are turned to the
minutia's direction, so its values stay the same when the print turns. The packaged model v2
depends on these values. The functions take NumPy's arrays or JAX's, and import JAX only for the
latter.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.matching.namespaces import namespace_of, unstack
from fpvit.matching.neighbourhoods import sample_field, unpack_field

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from fpvit.resampling import Method

HEAD_WIDTH = 16  # This is the width of an attention head.
# Each pair of a head's values turns with the minutia's direction this many times.
_TURNS = np.resize([0, 1, 0, 2], HEAD_WIDTH // 2)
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
_NEIGHBOUR_RADIUS_PX = 56
_NEIGHBOUR_POINTS = _disc(11, _NEIGHBOUR_RADIUS_PX)
TOKEN_VALUES = 5 * len(_FIELD_POINTS) + 3 * len(_NEIGHBOUR_POINTS) + 3


class Poses(NamedTuple):
    """This tuple says where each token's minutia lies and points, and whether there is one."""

    place: Float[Array, "batch slots 2"]  # This is in units of 100 px from the canvas's middle.
    cos: Float[Array, "batch slots 1"]
    sin: Float[Array, "batch slots 1"]
    present: Bool[Array, "batch slots"]


def turned(vectors: Any, cos: Any, sin: Any) -> Any:
    """Turns vectors by an angle. Their last axis holds all the x values and then all the y's."""
    xp, half = namespace_of(vectors), vectors.shape[-1] // 2
    x, y = (vectors[..., :half], vectors[..., half:]) if xp is np else xp.split(vectors, 2, axis=-1)
    return xp.concatenate([x * cos - y * sin, x * sin + y * cos], axis=-1)


def head_turns(cos: Any, sin: Any) -> tuple[Any, Any]:
    """Returns the cosine and sine by which each pair of a head's values turns with its minutia."""
    xp = namespace_of(cos)
    cosines = xp.where(_TURNS == 2, cos**2 - sin**2, xp.where(_TURNS == 1, cos, 1))
    return cosines, xp.where(_TURNS == 2, 2 * sin * cos, xp.where(_TURNS == 1, sin, 0))


def minutia_tokens(
    canvases: Arrays, canvas: CanvasSettings, resampling: Method = "gather"
) -> tuple[Float[Array, "batch slots values"], Poses, Float[Array, "batch slots"]]:
    """Returns each token's values, its pose, and a weight that is 0 for a minutia off the print."""
    minutiae, present = canvases["minutiae"], canvases["present"]
    xp = namespace_of(minutiae, canvases["mask"])
    angle, quality = minutiae[..., 2:3], xp.maximum(minutiae[..., 3], _LEAST_QUALITY)
    place = (minutiae[..., :2] - (canvas.size_px - 1) / 2) / (canvas.scale * _PLACE_UNIT_PX)
    poses = Poses(place, xp.cos(angle), xp.sin(angle), present)

    def describe(parts: tuple[Array, ...]) -> tuple[Array, Array]:
        mask, ridge_field, points, cos, sin, weight = parts
        x, y = points[:, :1], points[:, 1:2]
        at_x = x + canvas.scale * (cos * _FIELD_POINTS.real - sin * _FIELD_POINTS.imag)
        at_y = y + canvas.scale * (sin * _FIELD_POINTS.real + cos * _FIELD_POINTS.imag)
        field = sample_field(unpack_field(mask, ridge_field), at_x, at_y, resampling)
        near = _neighbours(x / canvas.scale, y / canvas.scale, cos, sin, weight)
        return xp.concatenate([*_patch(field, cos, sin), near], -1), field[:, len(_PATCH) // 2, 0]

    parts = canvases["mask"], canvases["ridge_field"], minutiae, poses.cos, poses.sin
    around, cover = _each_print(describe, (*parts, present * quality))
    own = [10 * (quality[..., None] - 0.7), 2 * turned(place, poses.cos, -poses.sin)]
    return xp.concatenate([around, *own], axis=-1), poses, present * cover


def _each_print(describe: Callable[..., Any], parts: tuple[Any, ...]) -> Any:
    """Applies `describe` to the parts of each print of a batch, and stacks its results."""
    if namespace_of(*parts) is np:
        return map(np.stack, zip(*map(describe, zip(*parts, strict=True)), strict=True))
    import jax

    if parts[0].shape[0] == 1:  # The ONNX export relies on this case having no loop or branch.
        return jax.vmap(describe)(parts)
    # A CPU is several times as fast if it takes one print after another.
    return jax.lax.platform_dependent(
        parts, cpu=lambda p: jax.lax.map(describe, p), default=jax.vmap(describe)
    )


def _patch(field: Float[Array, "slots points 5"], cos: Array, sin: Array) -> list[Array]:
    """Returns the cover, clarity, frequency and flow of the ridges, roughly centred and scaled."""
    cover, across_cos, across_sin, clarity, frequency = unstack(field, axis=-1)
    cos2, sin2 = cos**2 - sin**2, 2 * sin * cos
    # The field holds the direction across the ridges; doubled, that is minus the one along them.
    along, aside = -(across_cos * cos2 + across_sin * sin2), across_cos * sin2 - across_sin * cos2
    skin = [0.5 * (cover - 0.8), clarity - 0.5 * cover, 5 * frequency]
    return [*skin, 1.5 * (along - 0.6 * cover), 1.5 * aside]


def _neighbours(x_px: Array, y_px: Array, cos: Array, sin: Array, weight: Array) -> Array:
    """Sums the other minutiae at each point of the grid, and their relative directions too."""
    xp, dx, dy = namespace_of(x_px), x_px.T - x_px, y_px.T - y_px
    ahead, aside = (cos * dx + sin * dy)[..., None], (cos * dy - sin * dx)[..., None]
    others = 2.5 * weight * (1 - np.eye(len(weight), dtype=np.float32))
    turns = cos.T * cos + sin.T * sin, sin.T * cos - cos.T * sin
    waves = xp.stack([others, *(others * part for part in turns)], axis=1)
    if xp is not np:
        return (waves @ _bumps(ahead, aside)).reshape(len(weight), -1)
    # NumPy's shapes need not be fixed, so it takes only the minutiae that reach some point.
    is_far = dx**2 + dy**2 > (_NEIGHBOUR_RADIUS_PX + _BUMP_RADIUS_PX) ** 2
    own, near = np.arange(len(weight))[:, None], is_far.argsort(1)[:, : (~is_far).sum(1).max()]
    bumps = _bumps(ahead[own, near], aside[own, near])
    return (np.take_along_axis(waves, near[:, None], 2) @ bumps).reshape(len(weight), -1)


def _bumps(ahead: Array, aside: Array) -> Array:
    """Returns how much a neighbour at some offset counts at each point of the grid."""
    squared = (ahead - _NEIGHBOUR_POINTS.real) ** 2 + (aside - _NEIGHBOUR_POINTS.imag) ** 2
    bump = namespace_of(ahead).maximum(1 - squared * _BUMP_RADIUS_PX**-2, 0)
    return bump * (bump * bump)
