"""What every network has in common."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.drawing import BACKGROUND, GREY_PER_DEVIATION
from fpvit.errors import InputError


class Network(nnx.Module):
    config: Any  # A frozen dataclass that, with the canvas settings, determines the architecture.
    width: int  # Of the embedding.
    reads: tuple[str, ...]  # The parts of a canvas that it needs.
    learns_from: tuple[str, ...] = ()  # Those that only its training needs.

    def __call__(self, canvases: Arrays) -> Float[Array, "batch width"]:
        """Takes canvases on the scale that they are stored in. The result may have any length."""
        raise NotImplementedError

    @property
    def uses_minutiae(self) -> bool:
        return bool({"map", "minutiae"} & set(self.reads))


def through(blocks: Iterable[Any], values: Array, remat: bool, fenced: bool = False) -> Array:
    """With `remat`, only each block's input is kept for the backward pass."""
    for block in blocks:
        values = nnx.remat(type(block).__call__)(block, values) if remat else block(values)
        values = jax.lax.optimization_barrier(values) if fenced else values
    return values


def require_positive(config: object, *names: str) -> None:
    for name in names:
        if getattr(config, name) < 1:
            raise InputError(f"model.{name} must be at least 1.")


def ink(image: Float[Array, "batch size size"]) -> Float[Array, "batch size size 1"]:
    """Ridges above zero and valleys below it, with a deviation near 1."""
    return (BACKGROUND - image[..., None].astype(jnp.float32)) / GREY_PER_DEVIATION


def unit(vectors: Float[Array, "... width"]) -> Float[Array, "... width"]:
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-12)


def count_parameters(network: nnx.Module) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))
