"""Makes the weights of a transformer that has one token for each minutia, and runs it in JAX.

minutiae_forward.py explains the network and computes it. The packaged models v2 and v3 are such
transformers.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError, unknown
from fpvit.networks.minutiae_forward import (
    BANDS,
    HEAD_WIDTH,
    MLPS,
    TOKEN_VALUES,
    Forward,
    Poses,
)
from fpvit.networks.network import Network, Runtime, by_name, require_positive, stored_tree
from fpvit.prints.canvas import Canvas, CanvasSettings


@dataclass(frozen=True, kw_only=True)
class MinutiaeTransformerConfig:
    """This config sets a `MinutiaeTransformer`'s sizes. Shared keys have the ViT's defaults."""

    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1536
    code_width: int = 512  # This is the length of the embedding.
    placed_bands: int = 24  # In this many bands, the phase follows the place on the canvas.
    minutiae_mlp: str = "relu"  # With "swiglu", each MLP multiplies two projections.
    pose_free: bool = False  # A token then sees no core, and takes its direction from the ridges.

    def __post_init__(self) -> None:
        require_positive(self, "width", "depth", "heads", "mlp_width")
        if self.code_width < 1 or self.code_width % (2 * BANDS):
            raise InputError(f"model.code_width must be a positive multiple of {2 * BANDS}.")
        if not 0 <= self.placed_bands < BANDS:
            raise InputError(f"model.placed_bands must be from 0 to {BANDS - 1}.")
        if self.minutiae_mlp not in MLPS:
            raise unknown("model.minutiae_mlp", self.minutiae_mlp, MLPS)


class MinutiaeTransformer(Network):
    """Embeds a print with a transformer whose tokens are its minutiae and the ridges near them."""

    Config, is_row_wise, reads = MinutiaeTransformerConfig, True, Forward.reads

    def __init__(
        self,
        config: MinutiaeTransformerConfig,
        canvas: CanvasSettings,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        self.config, self.canvas, self.runtime = config, canvas, runtime
        self.width, self.resample_by = config.code_width, runtime.resampling
        values = TOKEN_VALUES if config.pose_free else TOKEN_VALUES + 2
        self.project = nnx.Linear(values, config.width, rngs=rngs)
        self.blocks = nnx.List([_Block(config, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.readout = _Readout(config, rngs)

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        return self.with_factors(canvases)[0]

    def with_factors(self, canvases: Canvas) -> tuple[Array, tuple[Array, ...]]:
        """Returns the embeddings, and for each minutia the two factors of what it adds to them."""
        runtime = replace(self.runtime, resampling=self.resample_by)
        weights = by_name(stored_tree(self))
        forward = OnDevices(weights, self.canvas, self.config.pose_free, runtime)
        factors = forward.encoded(canvases)
        return forward.read_out(*factors), factors


class OnDevices(Forward):
    """Runs the network in JAX, with the choices of a `Runtime` and in the forms that suit XLA."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        canvas: CanvasSettings,
        pose_free: bool,
        runtime: Runtime,
    ) -> None:
        super().__init__(weights, canvas, pose_free)
        self._runtime, self.dtype, self.resampling = runtime, runtime.dtype, runtime.resampling

    @staticmethod
    def softmax(logits: Any) -> Any:
        return jax.nn.softmax(logits)

    def block(self, name: str, rows: Array, poses: Poses) -> Array:
        run = functools.partial(super().block, name)
        rows = (jax.checkpoint(run) if self._runtime.remat else run)(rows, poses)
        return jax.lax.optimization_barrier(rows) if self._runtime.barriers else rows

    def each_print(self, describe: Callable[..., Any], parts: tuple[Array, ...]) -> Any:
        if parts[0].shape[0] == 1:  # The ONNX export relies on this case having no loop or branch.
            return jax.vmap(describe)(parts)
        # A CPU is several times as fast if it takes one print after another.
        in_turn = functools.partial(jax.lax.map, describe)
        return jax.lax.platform_dependent(parts, cpu=in_turn, default=jax.vmap(describe))


class _Block(nnx.Module):
    def __init__(self, config: MinutiaeTransformerConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.attention = _Attention(config, rngs)
        self.mlp_norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.expand = nnx.Linear(config.width, config.mlp_width, rngs=rngs)
        self.contract = nnx.Linear(config.mlp_width, config.width, rngs=rngs)
        if config.minutiae_mlp == "swiglu":
            self.gate = nnx.Linear(config.width, config.mlp_width, rngs=rngs)


class _Attention(nnx.Module):
    def __init__(self, config: MinutiaeTransformerConfig, rngs: nnx.Rngs) -> None:
        width, heads, zeros = config.width, config.heads, nnx.initializers.zeros
        self.qkv = nnx.List([nnx.Linear(width, heads * HEAD_WIDTH, rngs=rngs) for _ in range(3)])
        self.mix = nnx.Linear(heads * (HEAD_WIDTH + 2), width, kernel_init=zeros, rngs=rngs)
        self.log_reach = nnx.Param(jnp.log(jnp.geomspace(0.35, 1.0, heads)))


class _Readout(nnx.Module):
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
