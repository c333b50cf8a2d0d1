"""Defines the Vision Transformer, which joins the minutiae map to each patch of the image."""

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError, unknown
from fpvit.networks import layers
from fpvit.networks.network import Network, Runtime, require_positive
from fpvit.prints.canvas import Canvas, CanvasSettings

# A map is mostly zeros. This brings its energy near that of the image.
_MAP_GAIN = 5.0
_SUMS: dict[str, Any] = {"phase": layers.PhaseReadout, "bands": layers.BandReadout}
_POOLS = ("class", "mean", *_SUMS)
# These keys make the layers differ from those of published ViTs.
LAYER_KEYS = ("map_cell_px", "gated", "rotary")


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    """This config sets a ViT's sizes. The defaults are the paper's ViT-S/16."""

    patch_px: int = 16
    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    use_map: bool = True  # True gives the paper's ViT Concat, and False its plain ViT.
    # The embedding is the "class" token, as in the paper, the "mean" of the patch tokens, their
    # "phase"-coded sum, or that sum in "bands" whose phases the tokens help to choose.
    pool: str = "class"
    border_px: int = 0  # This much is cropped from each side, where the canvas is mostly empty.
    layer_scale: bool = False  # This puts a learnt gain on what each layer adds, as in DINOv2.
    code_width: int = 512  # This is the length of the embedding with those two sums.
    map_cell_px: int = 1  # A patch holds one value of the map for each square of this side.
    gated: bool = False  # This makes each MLP a SwiGLU, which multiplies two projections.
    rotary: bool = False  # This adds rotary position embeddings to the attention.

    def __post_init__(self) -> None:
        require_positive(self, "patch_px", "width", "depth", "heads", "mlp_width", "map_cell_px")
        if self.width % self.heads:
            raise InputError(f"model.heads={self.heads} must divide model.width={self.width}.")
        if self.pool not in _POOLS:
            raise unknown("model.pool", self.pool, _POOLS)
        step = 2 * (layers.BANDS if self.pool == "bands" else layers.WAVES)
        if self.code_width < 1 or self.code_width % step:
            raise InputError(f"model.code_width must be a positive multiple of {step}.")
        if self.patch_px % self.map_cell_px:
            raise InputError(
                f"model.map_cell_px={self.map_cell_px} must divide model.patch_px={self.patch_px}."
            )
        if self.rotary and self.head_width % 2:
            raise InputError("model.rotary turns pairs of values, so width / heads must be even.")

    @property
    def head_width(self) -> int:
        """The width of one attention head, which decides whether cuDNN's kernel can be used."""
        return self.width // self.heads


class ViT(Network):
    """Embeds patches of the image and its minutiae map with a transformer, as the paper does."""

    Config, is_row_wise = ViTConfig, True

    def __init__(
        self, config: ViTConfig, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        seen_px = canvas.size_px - 2 * config.border_px
        if seen_px <= 0 or seen_px % config.patch_px:
            less = f" less twice model.border_px={config.border_px}" if config.border_px else ""
            raise InputError(
                f"The shards do not fit the model: model.patch_px={config.patch_px} must divide "
                f"their size_px={canvas.size_px}{less}. Change either."
            )
        self.config, self.width = config, config.width
        self.runtime, self.side = runtime, seen_px // config.patch_px
        self.reads, values = ("image",), config.patch_px**2
        if config.use_map:
            self.reads = ("image", "map")
            values += (config.patch_px // config.map_cell_px) ** 2 * canvas.map_channels
        self.project = nnx.Linear(values, config.width, dtype=runtime.dtype, rngs=rngs)
        self.class_token = nnx.Param(0.02 * jax.random.normal(rngs.params(), (config.width,)))
        positions = _waves(rngs, self.side, config.width)
        # Rotary attention knows where patches lie, so its tokens begin nearly without a position.
        self.positions = nnx.Param(0.1 * positions if config.rotary else positions)
        lasts = [index == config.depth - 1 for index in range(config.depth)]
        self.blocks = nnx.List(
            [Block(config, runtime, rngs, len(positions), last) for last in lasts]
        )
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        if config.pool in _SUMS:
            self.width, pitch_px = config.code_width, config.patch_px / canvas.scale
            self.readout = _SUMS[config.pool](config.width, config.code_width, pitch_px, rngs)

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        return self.read_out(self.encoded(canvases))

    def with_factors(self, canvases: Canvas) -> tuple[Array, tuple[Array, ...]]:
        """Returns the embeddings, and for each patch its token and any phases that it chose."""
        tokens = self.encoded(canvases)
        patches = self.norm(tokens[:, 1:])
        if self.config.pool != "bands":
            return self.read_out(tokens), (patches,)
        turns = self.readout.turns(patches)
        return self.readout(patches, turns), (patches, turns)

    def encoded(self, canvases: Canvas) -> Float[Array, "batch tokens width"]:
        """Returns the output of the last block."""
        tokens = self.tokens(canvases)
        count = tokens.shape[1]
        if self.runtime.attention == "cudnn":  # The kernel needs an even number of tokens.
            tokens = jnp.pad(tokens, ((0, 0), (0, count % 2), (0, 0)))
        return layers.apply_blocks(self.blocks, tokens, self.runtime.remat)[:, :count]

    def read_out(self, tokens: Float[Array, "batch tokens width"]) -> Float[Array, "batch width"]:
        """Turns the output of the last block into the embedding."""
        if self.config.pool in _SUMS:
            return self.readout(self.norm(tokens[:, 1:]))
        return self.norm(tokens[:, 0] if self.config.pool == "class" else tokens[:, 1:].mean(1))

    def tokens(self, canvases: Canvas) -> Float[Array, "batch tokens width"]:
        """Returns the input of the first block: the class token and the patches, with positions."""
        patches = self._embedded(canvases).reshape(-1, len(self.positions) - 1, self.config.width)
        class_token = jnp.broadcast_to(self.class_token[...], patches[:, :1].shape)
        return jnp.concatenate([class_token, patches], axis=1) + self.positions[...]

    def _embedded(self, canvases: Canvas) -> Float[Array, "rows width"]:
        """Projects each patch of the image, together with the same patch of the minutiae map.

        Each of the two meets its own rows of the kernel, which is faster than joining them.
        """
        config, project = self.config, cast(Any, self.project)
        seen = slice(config.border_px, -config.border_px or None)
        image = layers.ink(canvases.image[:, seen, seen])
        if not config.use_map:
            return project(self._patches(image, config.patch_px))
        heat = canvases.map[:, seen, seen].astype(jnp.float32) * (_MAP_GAIN / 255)
        kernel, pixels = project.kernel[...].astype(project.dtype), config.patch_px**2
        if config.map_cell_px == 1:  # As in the paper, the map's channels follow each pixel's grey.
            kernels = jnp.split(kernel.reshape(pixels, -1, config.width), [1], axis=1)
        else:
            heat, kernels = _in_cells(heat, config.map_cell_px), jnp.split(kernel, [pixels])
        for_image, for_map = (part.reshape(-1, config.width) for part in kernels)
        of_image = self._patches(image, config.patch_px) @ for_image
        of_map = self._patches(heat, config.patch_px // config.map_cell_px) @ for_map
        return of_image + of_map + project.bias[...].astype(project.dtype)

    def _patches(self, pixels: Float[Array, "batch size size channels"], side: int) -> Array:
        """Gives each patch of the batch one row."""
        _, size, _, channels = pixels.shape
        lines = pixels.reshape(-1, size, size * channels).astype(self.runtime.dtype)
        lines = jax.lax.optimization_barrier(lines) if self.runtime.barriers else lines
        return _rows(patchify(lines.reshape(pixels.shape), side))


class Block(nnx.Module):
    """This pre-norm transformer block applies self-attention and then an MLP.

    It attends to the first `count` tokens, and any others are padding. Outside the attention, the
    tokens of the whole batch are the rows of one matrix, which XLA then never transposes.
    """

    def __init__(
        self, config: ViTConfig, runtime: Runtime, rngs: nnx.Rngs, count: int, last: bool
    ) -> None:
        linear = functools.partial(nnx.Linear, dtype=runtime.dtype, rngs=rngs)
        self.heads, self.runtime, self.count = config.heads, runtime, count
        self.gated, self.rotary = config.gated, config.rotary
        self.class_only = last and config.pool == "class"  # No other token is read afterwards.
        self.attention_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.qkv = linear(config.width, 3 * config.width)
        if config.rotary:
            # With small kernels, the bias decides at first where each head looks.
            bias = layers.neighbourly_bias(self.heads, config.head_width)
            self.qkv.bias = nnx.Param(jnp.asarray(bias))
            self.qkv.kernel[...] *= jnp.repeat(jnp.float32([0.3, 0.3, 1]), config.width)
        self.mix = linear(config.width, config.width)
        self.mlp_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.expand = linear(
            config.width, 2 * config.mlp_width if config.gated else config.mlp_width
        )
        self.contract = linear(config.mlp_width, config.width)
        self.gains = nnx.Param(jnp.ones((2, config.width))) if config.layer_scale else None

    def __call__(self, tokens: Float[Array, "batch tokens width"]) -> Array:
        query, key, value = self._qkv(tokens)
        if self.class_only:
            query, tokens = query[:, :1], tokens[:, :1]
        if self.runtime.attention == "cudnn" and not self.class_only:
            attended = layers.attend_with_cudnn(query, key, value, self.count, self.runtime.mesh)
        else:
            attended = layers.attend(query, key, value, self.count)
        rows = _rows(tokens) + self._scaled(0, self.mix(_rows(attended)))
        rows += self._scaled(1, self._mlp(rows))
        return rows.reshape(tokens.shape)

    def weights(self, tokens: Array) -> Float[Array, "batch heads tokens tokens"]:
        """Returns the attention weights. Row i says how much token i attends to each token."""
        query, key, _ = self._qkv(tokens)
        return jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5)

    def _qkv(self, tokens: Array) -> tuple[Array, Array, Array]:
        rows = layers.standardised(_rows(tokens), self.runtime.dtype)
        parts = _projected(rows, self.attention_norm, self.qkv, 3)
        query, key, value = (part.reshape(*tokens.shape[:2], self.heads, -1) for part in parts)
        if self.rotary:
            query, key = layers.rotated(query), layers.rotated(key)
        return query, key, value

    def _mlp(self, rows: Array) -> Array:
        # Computing the activation again in the backward pass is cheaper than keeping its parts.
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
        def hidden(rows: Array) -> Array:
            if self.gated:
                gate, value = _projected(rows, self.mlp_norm, self.expand, 2)
                return nnx.silu(gate) * value
            return nnx.gelu(_projected(rows, self.mlp_norm, self.expand, 1)[0])

        return self.contract(hidden(layers.standardised(rows, self.runtime.dtype)))

    def _scaled(self, layer: int, change: Array) -> Array:
        return change if self.gains is None else change * self.gains[layer]


def _rows(tokens: Float[Array, "batch tokens ..."]) -> Float[Array, "rows width"]:
    """Gives each token of a batch one row."""
    return tokens.reshape(-1, math.prod(tokens.shape[2:]))


def _projected(rows: Array, norm: Any, linear: Any, parts: int) -> list[Array]:
    """Gives standardised rows the norm's scale and bias, applies `linear`, and splits the result.

    The scaling and the splitting are done to the weights, which are far smaller than a batch.
    """
    kernel = norm.scale[...][:, None] * linear.kernel[...]
    bias = linear.bias[...] + (norm.bias[...][:, None] * linear.kernel[...]).sum(0)
    kernels, biases = (jnp.split(one.astype(rows.dtype), parts, -1) for one in (kernel, bias))
    return [rows @ kernel + bias for kernel, bias in zip(kernels, biases, strict=True)]


def patchify(
    pixels: Float[Array, "batch size size channels"], patch_px: int
) -> Float[Array, "batch patches values"]:
    """Cuts images into patches in reading order, and flattens each as (row, column, channel)."""
    batch, size, _, channels = pixels.shape
    side = size // patch_px
    patches = pixels.reshape(batch, side, patch_px, side, patch_px * channels).swapaxes(2, 3)
    return patches.reshape(batch, side * side, patch_px * patch_px * channels)


def _in_cells(heat: Float[Array, "batch size size channels"], cell_px: int) -> Array:
    """Sums a map over square cells. Dividing by their side keeps the energy of a smooth map."""
    _, size, _, channels = heat.shape
    side = size // cell_px
    across = np.kron(np.eye(side).repeat(cell_px, 0), np.eye(channels)) / cell_px
    rows = heat.reshape(-1, cell_px, size * channels).sum(1)
    return (rows @ across.astype(np.float32)).reshape(-1, side, side, channels)


def _waves(rngs: nnx.Rngs, side: int, width: int) -> Float[Array, "tokens width"]:
    """Initialises the position embeddings as random plane waves, with zeros for the class token.

    Neighbouring patches begin alike, which short runs would otherwise spend their steps learning.
    """
    frequencies = 5 / side * jax.random.normal(rngs.params(), (2, width))
    phases = jax.random.uniform(rngs.params(), (width,), maxval=2 * jnp.pi)
    places = jnp.indices((side, side)).reshape(2, -1).T
    return jnp.concatenate([jnp.zeros((1, width)), jnp.sin(places @ frequencies + phases)])
