"""Defines a network that has one token for each minutia, which describes its neighbourhood.

Each token gives a complex vector, whose phases then advance with the minutia's place and direction,
as rotary position embeddings do. The embedding is the sum of those vectors. A dot product of
two embeddings therefore adds up the pairs of minutiae that look alike and lie at about the same
place. Other pairs have unrelated phases, and cancel.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError
from fpvit.networks.layers import apply_blocks
from fpvit.networks.minutiae_forward import turned
from fpvit.networks.network import Network, Runtime, require_positive
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.neighbourhoods import CELLS, Neighbourhoods, describe_batch

_HARMONICS = 3
_TOKEN_VALUES = CELLS * (5 + 2 * _HARMONICS) + 5
_PLACE_UNIT_PX = 100.0


@dataclass(frozen=True, kw_only=True)
class MinutiaeNetConfig:
    """This config sets a `MinutiaeNet`'s sizes. Keys shared with the ViT have its defaults."""

    width: int = 384
    token_width: int = 256
    depth: int = 12
    mlp_width: int = 1536

    def __post_init__(self) -> None:
        require_positive(self, "width", "token_width", "depth", "mlp_width")
        if self.width % 2:
            raise InputError("model.width must be even: it holds complex numbers.")


class MinutiaeNet(Network):
    """Embeds a print as the sum of one vector for each of its minutiae."""

    Config, is_row_wise = MinutiaeNetConfig, True

    def __init__(
        self, config: MinutiaeNetConfig, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        self.config, self.width, self.canvas = config, config.width, canvas
        self.reads = ("mask", "ridge_field", "minutiae")
        self.resample_by = runtime.resampling
        inner, self.remat = config.token_width, runtime.remat
        self.project = nnx.Linear(_TOKEN_VALUES, inner, dtype=runtime.dtype, rngs=rngs)
        self.blocks = nnx.List([Residual(config, runtime, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(inner, rngs=rngs)
        self.trust = nnx.Linear(inner, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.code = nnx.Linear(inner, config.width, dtype=runtime.dtype, rngs=rngs)
        # The waves are radians of phase per unit of place. This spread tolerates a minutia that
        # moves by about 50 px.
        spread = jnp.array([[2.0], [2.0], [1.0], [1.0]])
        self.waves = nnx.Param(spread * jax.random.normal(rngs.params(), (4, config.width // 2)))

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        minutiae, present, scale = canvases.minutiae, canvases.present, self.canvas.scale
        x, y, angle, quality = jnp.unstack(minutiae, axis=-1)
        # The extractor gives no quality below 0.25, but a user's file may say 0 for unknown.
        quality = jnp.maximum(quality, 0.25)
        parts = canvases.mask, canvases.ridge_field, minutiae, present * quality
        around = describe_batch(parts, scale, _HARMONICS, self.resample_by)
        x, y = ((px - (self.canvas.size_px - 1) / 2) / (scale * _PLACE_UNIT_PX) for px in (x, y))
        place = jnp.stack([x, y, jnp.cos(angle), jnp.sin(angle)], axis=-1)

        tokens = self.project(_token_values(around, place, quality))
        tokens = self.norm(apply_blocks(self.blocks, tokens, self.remat))
        phase = place @ self.waves[...]
        vectors = turned(self.code(tokens), jnp.cos(phase), jnp.sin(phase))
        on_print = present * around.cover[..., CELLS // 2]
        return (nnx.softplus(self.trust(tokens)) * on_print[..., None] * vectors).sum(1)


class Residual(nnx.Module):
    """This residual MLP block transforms each token on its own."""

    def __init__(self, config: MinutiaeNetConfig, runtime: Runtime, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, dtype=runtime.dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(config.token_width, rngs=rngs)
        self.expand = linear(config.token_width, config.mlp_width)
        self.contract = linear(config.mlp_width, config.token_width)

    def __call__(self, tokens: Float[Array, "batch slots width"]) -> Array:
        return tokens + self.contract(nnx.relu(self.expand(self.norm(tokens))))


def _token_values(around: Neighbourhoods, place: Array, quality: Array) -> Array:
    """Flattens each minutia's neighbourhood, place and quality into the input of its token.

    Each kind of value is roughly centred, and scaled so that all count about equally at the start.
    """
    cover = around.cover
    skin = [0.5 * (cover - 0.8), 2 * (around.clarity - 0.5 * cover), 5 * around.frequency]
    flow = 1.5 * (around.flow - cover[..., None] * jnp.array([0.6, 0]))
    cells = jnp.concatenate([jnp.stack(skin, axis=-1), flow, 4 * around.neighbours], axis=-1)
    own = [4 * place, 10 * (quality[..., None] - 0.7)]
    return jnp.concatenate([cells.reshape(*quality.shape, -1), *own], axis=-1)
