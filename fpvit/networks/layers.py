"""Holds the small functions that several networks and losses share."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.canvas import BACKGROUND, GREY_PER_DEVIATION


def apply_blocks(blocks: Iterable[Any], values: Array, remat: bool, fenced: bool = False) -> Array:
    """Applies the blocks in order. `Runtime` explains `remat` and `fenced`."""
    for block in blocks:
        values = nnx.remat(type(block).__call__)(block, values) if remat else block(values)
        values = jax.lax.optimization_barrier(values) if fenced else values
    return values


def ink(image: Float[Array, "batch size size"]) -> Float[Array, "batch size size 1"]:
    """Scales a canvas's image so that ridges are above zero, with a deviation near 1."""
    return (BACKGROUND - image[..., None].astype(jnp.float32)) / GREY_PER_DEVIATION


def unit(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """Scales each vector to a length of 1."""
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)
