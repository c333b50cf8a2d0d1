"""Reads images between their pixels by matrix products, which is the fast way on a TPU.

The usual way is to gather the four pixels around each point. CPUs and GPUs do that well, but a TPU
fetches one gathered value at a time. Here the interpolation weights form a matrix instead.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Method = Literal["gather", "matmul"]
# An origin maps the x and y of pixels in a warped image to the x and y that they come from.
Origin = Callable[[Array, Array], tuple[Array, Array]]

_NEWTON_STEPS = 4
_MARGIN_PX = 4


def method_for(platform: str) -> Method:
    """Chooses the faster way to resample on a JAX platform."""
    return "matmul" if platform == "tpu" else "gather"


def bilinear(
    image: Float[Array, "rows columns channels"], x: Float[Array, "*points"], y: Array
) -> Float[Array, "*points channels"]:
    """Interpolates an image at any points, with zeros beyond its edge.

    The values and gradients are those of a gather. Each point costs two FLOPs for every value of
    the image, so `warp` is far cheaper where the points form a whole image.
    """
    rows = jnp.einsum("...r,rcn->...cn", _weights(y, image.shape[0]), image)
    return (_weights(x, image.shape[1])[..., None] * rows).sum(-2)


def warp(
    image: Float[Array, "size size channels"], origin: Origin
) -> Float[Array, "size size channels"]:
    """Warps a square image in two passes of linear interpolation, with zeros beyond its edge.

    Each column of the result is a curve through the source image. The first pass reads every row
    of the source where that curve crosses it, and the second reads along the curve (Catmull and
    Smith, 1980). Every pixel comes from the same place as with bilinear interpolation, with
    slightly different weights on its neighbours. `origin` must be smooth and must not fold over.
    """
    size = len(image)
    y, x = jnp.indices((size, size), jnp.float32)
    middle = jnp.float32(size - 1) / 2
    # The curves must cross the rows steeply. After a large turn they cross the columns instead.
    _, (sideways, downwards) = jax.jvp(lambda y: origin(middle, y), (middle,), (jnp.float32(1),))
    turned = jnp.abs(sideways) > jnp.abs(downwards)
    image = jnp.where(turned, image.swapaxes(0, 1), image)

    def on_curves(distance: Array) -> tuple[Array, Array]:
        column, row = origin(x, distance)
        return jnp.where(turned, row, column), jnp.where(turned, column, row)

    def nearer_crossing(_: int, distance: Array) -> Array:
        (_, row), (_, slope) = jax.jvp(on_curves, (distance,), (jnp.ones_like(distance),))
        step = jnp.nan_to_num((y - row) / slope)
        return jnp.clip(distance + step, -_MARGIN_PX, size + _MARGIN_PX)

    crossings = jax.lax.fori_loop(0, _NEWTON_STEPS, nearer_crossing, jnp.full_like(y, middle))
    crossed = jnp.einsum("rxc,rcn->rxn", _weights(on_curves(crossings)[0], size), image)
    return jnp.einsum("yxr,rxn->yxn", _weights(on_curves(y)[1], size), crossed)


def _weights(places: Float[Array, "*points"], size: int) -> Float[Array, "*points size"]:
    """Gives each place its weights on the two pixels around it, and zeros on all others."""
    # The shorter max(0, 1 - |place - pixel|) has the wrong gradient at whole numbers.
    below, pixels = jnp.floor(places)[..., None], jnp.arange(size, dtype=places.dtype)
    share = places[..., None] - below
    return jnp.where(pixels == below, 1 - share, jnp.where(pixels == below + 1, share, 0))
