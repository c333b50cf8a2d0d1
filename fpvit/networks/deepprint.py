"""Defines DeepPrint (arXiv 1909.09901), a convolutional network that the paper compares with.

It has a localiser, a shared stem, a texture branch and a minutiae branch. Minutiae are only a
target in training, so inference needs the image alone.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.front_ends.v1.maps import draw_map
from fpvit.networks import inception
from fpvit.networks.convolutions import Features, convolution, count_blocks, draw_kernels
from fpvit.networks.deepprint_head import DeepPrintHead
from fpvit.networks.inception import Conv, Path, narrowed
from fpvit.networks.layers import ink, unit
from fpvit.networks.localiser import Localiser, Pose, aligned, aligned_minutiae, resized
from fpvit.networks.losses import LossConfig
from fpvit.networks.network import Network, require_positive
from fpvit.networks.runtime import Runtime

MAP_CHANNELS = 6
# This is in pixels of the map, so that the map's summed error does not grow with its size.
_MAP_SIGMA_PX = 1.0
_MINUTIAE_HEAD = [Conv(768, 3, 3), Conv(768, 3, 3, 2), Conv(896, 3, 3, 2), Conv(1024, 3, 3, 2)]


@dataclass(frozen=True, kw_only=True)
class DeepPrintConfig:
    """This config sets DeepPrint's sizes. The preset `deepprint` has the published ones."""

    width: int = 384  # Each of the two branches gives half of the embedding.
    # These count the texture branch's A, B and C blocks, and then the minutiae branch's A blocks.
    stages: str = "3,4,6,3"
    channels: int = 64  # Every layer scales with this number, and 64 gives Inception-v4.
    map_px: int = 128

    def __post_init__(self) -> None:
        require_positive(self, "width", "channels", "map_px")
        count_blocks(self.stages)
        if self.width % 2:
            raise InputError("model.width must be even: each of the two branches gives half.")


class Branches(NamedTuple):
    """This tuple holds the outputs of both branches, and the intermediates that training needs."""

    texture: Float[Array, "batch half"]
    minutiae: Float[Array, "batch half"]
    trunk: Features  # The map head takes these features of the minutiae branch.
    pose: Pose


class MapHead(nnx.Module):
    """The map head predicts the minutiae map from the minutiae branch. Only training uses it."""

    def __init__(
        self, inputs: int, config: DeepPrintConfig, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        wide, slim = (max(MAP_CHANNELS, narrowed(n, config.channels)) for n in (128, 32))
        double = functools.partial(
            nnx.ConvTranspose,
            kernel_size=(3, 3),
            strides=2,
            dtype=runtime.dtype,
            kernel_init=nnx.initializers.zeros,
            rngs=rngs,
        )
        self.map_px = config.map_px
        self.layers = nnx.List(
            [
                double(inputs, wide),
                convolution(wide, wide, (7, 7), 1, runtime, rngs),
                double(wide, slim),
            ]
        )
        self.heat = nnx.Linear(slim, MAP_CHANNELS, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, features: Features) -> Features:
        for layer in self.layers:
            features = nnx.relu(layer(features))
        return self.heat(resized(features, self.map_px))


class DeepPrint(Network):
    """Aligns a print, and embeds it with a texture branch and a minutiae branch."""

    Config = DeepPrintConfig

    def __init__(
        self, config: DeepPrintConfig, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        self.config, self.width, self.canvas = config, config.width, canvas
        self.reads, self.learns_from = ("image",), ("minutiae",)
        self.resample_by = runtime.resampling
        a, b, c, minutiae_a = count_blocks(config.stages)
        texture = [inception.A] * a + [inception.REDUCTION_A] + [inception.B] * b
        texture += [inception.REDUCTION_B] + [inception.C] * c
        path = functools.partial(Path, channels=config.channels, runtime=runtime, rngs=rngs)
        self.localiser = Localiser(config.channels, runtime, rngs)
        self.stem = path(inception.STEM, 1)
        self.texture = path(texture, self.stem.outputs)
        self.texture_out = nnx.Linear(self.texture.outputs, config.width // 2, rngs=rngs)
        self.trunk = path([inception.A] * minutiae_a, self.stem.outputs)
        self.minutiae = path(_MINUTIAE_HEAD, self.trunk.outputs)
        self.minutiae_out = nnx.Linear(self.minutiae.outputs, config.width // 2, rngs=rngs)
        self.map_head = MapHead(self.trunk.outputs, config, runtime, rngs)
        draw_kernels(self, rngs)

    def __call__(self, canvases: Arrays) -> Float[Array, "batch width"]:
        branches = self.branches(canvases)
        return jnp.concatenate([unit(branches.texture), unit(branches.minutiae)], axis=1)

    def make_head(self, loss: LossConfig, fingers: int, rngs: nnx.Rngs) -> DeepPrintHead:
        return DeepPrintHead(loss, self.width, fingers, rngs)

    def branches(self, canvases: Arrays) -> Branches:
        """Aligns the prints and runs both branches, without normalising their outputs."""
        pixels = ink(canvases["image"])
        pose = self.localiser(pixels)
        shared = self.stem(aligned(pixels, pose, self.resample_by))
        trunk = self.trunk(shared)
        texture, minutiae = (
            features.astype(jnp.float32).mean((1, 2))
            for features in (self.texture(shared), self.minutiae(trunk))
        )
        return Branches(self.texture_out(texture), self.minutiae_out(minutiae), trunk, pose)

    def target_map(self, canvases: Arrays, pose: Pose) -> Features:
        """Draws the true minutiae map of each aligned print, as the target for the map head.

        No gradient reaches the pose, so the localiser cannot gain by pushing minutiae off the map.
        """
        size, map_px = self.canvas.size_px, self.config.map_px
        x, y, angle = aligned_minutiae(canvases["minutiae"], jax.lax.stop_gradient(pose), size)
        x, y = ((px + 0.5) * map_px / size - 0.5 for px in (x, y))
        draw = functools.partial(
            draw_map, size_px=map_px, channels=MAP_CHANNELS, sigma_px=_MAP_SIGMA_PX
        )
        return jax.vmap(draw)(x, y, angle, canvases["present"].astype(jnp.float32))
