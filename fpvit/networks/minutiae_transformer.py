"""Defines a transformer that has one token for each minutia. The packaged model v2 is one.

No token depends on which way the print is turned, and attention sees only where two minutiae lie
and point relative to each other. The embedding is a sum of complex vectors, one for each token, in
64 bands. Each token has a phase in each band, so a dot product of two embeddings adds up the pairs
of tokens whose vectors and phases agree, and the other pairs cancel.

In most bands the token predicts its own phase, which makes those bands work at any rotation. In
the others the phase follows the minutia's place on the canvas, which tells prints apart more
sharply wherever the front end has found their pose.

host_transformer.py runs the trained network without JAX, and must change whenever this one does.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from fpvit.base.errors import InputError
from fpvit.base.resampling import Method
from fpvit.networks.layers import apply_blocks, turned, unit
from fpvit.networks.network import Network, Runtime, require_positive
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.prints.neighbourhoods import sample_field, unpack_field

_PLACE_UNIT_PX = 100.0  # Lengths are at 500 ppi.
_BUMP_RADIUS_PX = 15.0  # A neighbour counts at the points of the grid that lie this near to it.
_LEAST_QUALITY = 0.25  # No extractor of ours gives less, but a user's file may say 0 for unknown.

BANDS = 64
_HEAD_WIDTH = 16
# Each pair of a head's values turns with the minutia's direction this many times.
_TURNS = np.resize([0, 1, 0, 2], _HEAD_WIDTH // 2)

Rows = Float[Array, "tokens width"]  # The tokens of all prints are rows, which is faster on a CPU.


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
_TOKEN_VALUES = 5 * len(_FIELD_POINTS) + 3 * len(_NEIGHBOUR_POINTS) + 3


@dataclass(frozen=True, kw_only=True)
class MinutiaeTransformerConfig:
    """This config sets a `MinutiaeTransformer`'s sizes. Shared keys have the ViT's defaults."""

    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    code_width: int = 512  # This is the length of the embedding.
    placed_bands: int = 24  # In this many bands, the phase follows the place on the canvas.

    def __post_init__(self) -> None:
        require_positive(self, "width", "depth", "heads", "mlp_width")
        if self.code_width < 1 or self.code_width % (2 * BANDS):
            raise InputError(f"model.code_width must be a positive multiple of {2 * BANDS}.")
        if not 0 <= self.placed_bands < BANDS:
            raise InputError(f"model.placed_bands must be from 0 to {BANDS - 1}.")


class Poses(NamedTuple):
    """This tuple says where each token's minutia lies and points, and whether there is one."""

    place: Float[Array, "batch slots 2"]  # This is in units of 100 px from the canvas's middle.
    cos: Float[Array, "batch slots 1"]
    sin: Float[Array, "batch slots 1"]
    present: Bool[Array, "batch slots"]


class MinutiaeTransformer(Network):
    """Embeds a print with a transformer whose tokens are its minutiae and the ridges near them."""

    Config, is_row_wise = MinutiaeTransformerConfig, True

    def __init__(
        self,
        config: MinutiaeTransformerConfig,
        canvas: CanvasSettings,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.width, self.canvas = config, config.code_width, canvas
        self.reads = ("mask", "ridge_field", "minutiae")
        self.resample_by = runtime.resampling
        self.remat, self.barriers = runtime.remat, runtime.barriers
        self.project = nnx.Linear(_TOKEN_VALUES, config.width, dtype=runtime.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(config, runtime, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.readout = BandReadout(config, rngs)

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        return self.readout(*self._encoded(canvases))

    def with_tokens(self, canvases: Canvas) -> tuple[Array, Float[Array, "batch slots values"]]:
        """Returns the embeddings, and for each minutia the two factors of what it adds to them."""
        rows, poses, weight = self._encoded(canvases)
        factors = rows.reshape(*weight.shape, -1), self.readout.turns(rows, poses, weight)
        return self.readout(rows, poses, weight), jnp.concatenate([*map(unit, factors)], axis=-1)

    def _encoded(self, canvases: Canvas) -> tuple[Rows, Poses, Float[Array, "batch slots"]]:
        values, poses, weight = _minutia_tokens(canvases, self.canvas, self.resample_by)
        rows = self.project(values.reshape(-1, _TOKEN_VALUES)).astype(jnp.float32)
        rows = apply_blocks(self.blocks, rows, self.remat, self.barriers, (poses,))
        return self.norm(rows), poses, weight


class Block(nnx.Module):
    """This pre-norm transformer block applies relative self-attention and then an MLP."""

    def __init__(self, config: MinutiaeTransformerConfig, runtime: Runtime, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, dtype=runtime.dtype, rngs=rngs)
        self.attention_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.attention = RelativeAttention(config, runtime, rngs)
        self.mlp_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.expand = linear(config.width, config.mlp_width)
        self.contract = linear(config.mlp_width, config.width)

    def __call__(self, rows: Rows, poses: Poses) -> Rows:
        rows += self.attention(self.attention_norm(rows), poses)
        return rows + self.contract(nnx.relu(self.expand(self.mlp_norm(rows))))


class RelativeAttention(nnx.Module):
    """This self-attention gives the same result when all minutiae are turned or shifted together.

    Queries, keys and values are turned by their minutia's direction, as in rotary position
    embeddings. Each head has a learnt reach, and also reports where the minutiae that it attends
    to lie.
    """

    def __init__(self, config: MinutiaeTransformerConfig, runtime: Runtime, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, dtype=runtime.dtype, rngs=rngs)
        self.heads = config.heads
        self.qkv = nnx.List([linear(config.width, config.heads * _HEAD_WIDTH) for _ in range(3)])
        self.mix = linear(
            config.heads * (_HEAD_WIDTH + 2), config.width, kernel_init=nnx.initializers.zeros
        )
        self.log_reach = nnx.Param(jnp.log(jnp.geomspace(0.35, 1.0, config.heads)))

    def __call__(self, rows: Rows, poses: Poses) -> Rows:
        slots = poses.present.shape[1]
        place, cos, sin = (part[:, None] for part in poses[:3])
        cosines = jnp.where(_TURNS == 2, cos**2 - sin**2, jnp.where(_TURNS == 1, cos, 1))
        sines = jnp.where(_TURNS == 2, 2 * sin * cos, jnp.where(_TURNS == 1, sin, 0))
        query, key, value = (
            turned(
                layer(rows).reshape(-1, slots, self.heads, _HEAD_WIDTH).swapaxes(1, 2),
                cosines,
                sines,
            )
            for layer in self.qkv
        )
        x, y = place[..., :1], place[..., 1:]
        apart = (x - x.swapaxes(2, 3)) ** 2 + (y - y.swapaxes(2, 3)) ** 2
        # The penalty has a limit, since smaller weights would be denormal and slow to multiply.
        penalty = jnp.minimum(apart * jnp.exp(-2 * self.log_reach[...])[:, None, None] / 2, 20)
        logits = query @ key.swapaxes(2, 3) * _HEAD_WIDTH**-0.5 - penalty
        weights = jax.nn.softmax(jnp.where(poses.present[:, None, None], logits, -1e9))
        found = weights @ jnp.concatenate(
            [value, jnp.broadcast_to(place, value[..., :2].shape)], axis=-1
        )
        parts = [
            turned(found[..., :-2], cosines, -sines),
            2 * turned(found[..., -2:] - place, cos, -sin),
        ]
        heads = jnp.concatenate(parts, axis=-1).swapaxes(1, 2)
        return self.mix(heads.reshape(-1, self.mix.in_features))


class BandReadout(nnx.Module):
    """Sums the tokens of each print into its embedding, as the module's description explains."""

    def __init__(self, config: MinutiaeTransformerConfig, rngs: nnx.Rngs) -> None:
        self.trust = nnx.Linear(config.width, BANDS, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.phase = nnx.Linear(config.width, BANDS - config.placed_bands, rngs=rngs)
        # The waves are radians of phase for each unit of place and direction. This spread
        # tolerates a minutia that moves by about 50 px.
        spread = jnp.array([[2.0], [2.0], [1.0], [1.0]])
        waves = spread * jax.random.normal(rngs.params(), (4, config.placed_bands))
        self.waves = nnx.Param(waves) if config.placed_bands else None
        shape = BANDS, config.width, config.code_width // BANDS
        self.codes = nnx.Param(jax.random.normal(rngs.params(), shape) * config.width**-0.5)

    def turns(self, rows: Rows, poses: Poses, weight: Float[Array, "batch slots"]) -> Array:
        """Returns the cosine and the sine of each token's phase in each band, times its trust."""
        phase = _by_print(1.5 * self.phase(rows), weight)
        if self.waves is not None:
            placed = jnp.concatenate(poses[:3], axis=-1) @ self.waves[...]
            phase = jnp.concatenate([placed, phase], axis=-1)
        trust = _by_print(nnx.softplus(self.trust(rows)), weight) * weight[..., None]
        return jnp.concatenate([trust * jnp.cos(phase), trust * jnp.sin(phase)], axis=-1)

    def __call__(self, rows: Rows, poses: Poses, weight: Float[Array, "batch slots"]) -> Array:
        # A vector is linear in its token, so the tokens are summed first, which is far less work.
        sums = self.turns(rows, poses, weight).swapaxes(1, 2) @ _by_print(rows, weight)
        sums = sums.reshape(-1, 2, BANDS, rows.shape[1])
        with_cos, with_sin = jnp.unstack(jnp.einsum("bckw,kwe->cbke", sums, self.codes[...]))
        real, imaginary = jnp.split(with_sin, 2, axis=-1)
        bands = with_cos + jnp.concatenate([-imaginary, real], axis=-1)
        # Each band's length becomes its square root, so that no few bands decide a score.
        bands *= jax.lax.rsqrt(jnp.sqrt((bands**2).sum(-1, keepdims=True) + 1e-6))
        return bands.reshape(-1, BANDS * bands.shape[2])


def _by_print(rows: Rows, like: Float[Array, "batch slots"]) -> Float[Array, "batch slots width"]:
    return rows.reshape(-1, like.shape[1], rows.shape[1])


def _minutia_tokens(
    canvases: Canvas, canvas: CanvasSettings, resampling: Method
) -> tuple[Float[Array, "batch slots values"], Poses, Float[Array, "batch slots"]]:
    """Returns each token's values, its pose, and a weight that is 0 for a minutia off the print.

    A token holds a patch of the ridge field and the nearby minutiae, on grids that are turned to
    the minutia's direction. The packaged model v2 depends on these values.
    """
    minutiae, present = canvases.minutiae, canvases.present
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

    parts = canvases.mask, canvases.ridge_field, minutiae, poses.cos, poses.sin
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
