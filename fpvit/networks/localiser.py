"""Defines DeepPrint's localiser, which learns to rotate and shift a print before it is embedded."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from PIL import Image

from fpvit.networks.convolutions import Features, convolution
from fpvit.networks.inception import narrowed
from fpvit.networks.runtime import Runtime
from fpvit.resampling import Method, bilinear

_SEEN_PX = 128
_STAGES = (24, 32, 48, 64)
_MOST_TURN_RAD = math.radians(60)
# The pose changes this much more slowly than a layer's output would, so that early steps cannot
# throw the print off the canvas, where no gradient brings it back.
_PACE = 0.035


class Pose(NamedTuple):
    """A pose is the rotation and shift that the localiser predicts for each print.

    Rotating a point of the aligned canvas about the middle, and then shifting it, gives the
    corresponding point of the input canvas.
    """

    turn_rad: Float[Array, " batch"]
    right_px: Float[Array, " batch"]
    down_px: Float[Array, " batch"]


class Localiser(nnx.Module):
    """Predicts the pose of each print with a small convolutional network.

    It has no batch normalisation, so a print's pose never depends on the rest of the batch.
    """

    def __init__(self, channels: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        widths = [1, *(narrowed(full, channels) for full in _STAGES)]
        self.stages = nnx.List(
            [
                convolution(inputs, outputs, (3, 3) if index else (5, 5), 1, runtime, rngs)
                for index, (inputs, outputs) in enumerate(itertools.pairwise(widths))
            ]
        )
        cells = (_SEEN_PX >> len(_STAGES)) ** 2
        self.hidden = nnx.Linear(cells * widths[-1], 64, rngs=rngs)
        self.pose = nnx.Linear(64, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, pixels: Features) -> Pose:
        features = resized(pixels, _SEEN_PX)
        for stage in self.stages:
            half = features.shape[1] // 2
            squares = stage(features).reshape(-1, half, 2, half, 2, stage.out_features)
            features = nnx.relu(squares.max((2, 4)))
        hidden = nnx.relu(self.hidden(features.reshape(-1, self.hidden.in_features)))
        turn, right, down = jnp.unstack(jnp.tanh(_PACE * self.pose(hidden)), axis=-1)
        reach_px = pixels.shape[1] / 2
        return Pose(_MOST_TURN_RAD * turn, reach_px * right, reach_px * down)


def resized(features: Features, size: int) -> Features:
    """Resizes square feature maps to `size` x `size` bilinearly, by two matrix products."""
    side = features.shape[1]
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    along = np.asarray(identity.resize((side, size), Image.Resampling.BILINEAR))
    return jnp.einsum("xc,bycn->byxn", along, jnp.einsum("yr,brcn->bycn", along, features))


def aligned(pixels: Features, pose: Pose, resampling: Method = "gather") -> Features:
    """Turns and shifts each print of a batch by its pose, with bilinear interpolation."""
    return jax.vmap(functools.partial(_aligned_print, resampling=resampling))(pixels, pose)


def _aligned_print(pixels: Float[Array, "size size 1"], pose: Pose, resampling: Method) -> Array:
    middle = (len(pixels) - 1) / 2
    y, x = np.indices(pixels.shape[:2], np.float32) - np.float32(middle)
    cos, sin = jnp.cos(pose.turn_rad), jnp.sin(pose.turn_rad)
    x, y = cos * x - sin * y + pose.right_px + middle, sin * x + cos * y + pose.down_px + middle
    if resampling == "matmul":
        # The interpolation weights take 45 MB for each print, so the backward pass recomputes them.
        return jax.checkpoint(bilinear)(pixels, x, y)
    # This interpolates by hand, because ONNX refuses the off-canvas indices of map_coordinates.
    corners = itertools.product(_neighbours(y, len(pixels)), _neighbours(x, len(pixels)))
    flat = pixels.ravel()
    parts = (a * b * flat[row * len(pixels) + column] for (row, a), (column, b) in corners)
    return functools.reduce(jnp.add, parts)[..., None]


def _neighbours(places: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Yields the pixel on either side of each place, with a weight that is zero off the canvas."""
    below = jnp.floor(places)
    for pixel, weight in ((below, 1 - (places - below)), (below + 1, places - below)):
        inside = jnp.clip(pixel, 0, size - 1)
        yield inside.astype(jnp.int32), jnp.where(inside == pixel, weight, 0)


def aligned_minutiae(
    minutiae: Float[Array, "batch slots values"], pose: Pose, size_px: int
) -> tuple[Array, Array, Array]:
    """Returns the x, y and angle that the minutiae have in the image that `aligned` gives."""
    middle = (size_px - 1) / 2
    turn, right, down = (part[:, None] for part in pose)
    x, y = minutiae[..., 0] - middle - right, minutiae[..., 1] - middle - down
    cos, sin = jnp.cos(turn), jnp.sin(turn)
    return cos * x + sin * y + middle, cos * y - sin * x + middle, minutiae[..., 2] - turn
