"""Defines a ResNet on the image alone. As in timm, the 3 x 3 convolutions have the stride."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.networks.convolutions import Features, NormedConv, count_blocks, draw_kernels, max_pool
from fpvit.networks.layers import apply_blocks, ink
from fpvit.networks.network import Network, require_positive
from fpvit.networks.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """This config sets a ResNet's sizes. The defaults are those of ResNet-50."""

    width: int = 384
    stages: str = "3,4,6,3"  # These are the numbers of blocks in the four stages.
    channels: int = 64  # The stem has this many, and each stage after the first doubles them.
    bottleneck: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "width", "channels")
        count_blocks(self.stages)


class Block(nnx.Module):
    """This residual block is a bottleneck block if `wide` is set, and a basic block otherwise."""

    def __init__(
        self, inputs: int, inner: int, stride: int, wide: bool, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        unit = functools.partial(NormedConv, runtime=runtime, rngs=rngs)
        self.outputs = 4 * inner if wide else inner
        # The last gain is zero, so a block starts as its shortcut.
        if wide:
            path = [unit(inputs, inner, (1, 1), 1), unit(inner, inner, (3, 3), stride)]
            path.append(unit(inner, self.outputs, (1, 1), 1, gain=0.0))
        else:
            path = [unit(inputs, inner, (3, 3), stride), unit(inner, inner, (3, 3), 1, gain=0.0)]
        self.path = nnx.List(path)
        reshapes = stride > 1 or inputs != self.outputs
        self.shortcut = unit(inputs, self.outputs, (1, 1), stride) if reshapes else None

    def __call__(self, features: Features) -> Features:
        first, *others = self.path
        change = first(features)
        for unit in others:
            change = unit(nnx.relu(change))
        return nnx.relu(change + (features if self.shortcut is None else self.shortcut(features)))


class ResNet(Network):
    """This is the paper's convolutional baseline, with a linear layer that gives the embedding."""

    Config = ResNetConfig

    def __init__(
        self, config: ResNetConfig, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        self.config, self.width, self.reads = config, config.width, ("image",)
        self.stem = NormedConv(1, config.channels, (7, 7), 2, runtime, rngs)
        blocks, inputs = [], config.channels
        for stage, count in enumerate(count_blocks(config.stages)):
            for index in range(count):
                inner, stride = config.channels << stage, 2 if stage and not index else 1
                blocks.append(Block(inputs, inner, stride, config.bottleneck, runtime, rngs))
                inputs = blocks[-1].outputs
        self.blocks, self.remat = nnx.List(blocks), runtime.remat
        self.project = nnx.Linear(inputs, config.width, rngs=rngs)
        draw_kernels(self, rngs)

    def __call__(self, canvases: Arrays) -> Float[Array, "batch width"]:
        return self.project(self.pooled(canvases))

    def pooled(self, canvases: Arrays) -> Float[Array, "batch channels"]:
        """Returns the last stage's features, averaged over the image."""
        features = max_pool(nnx.relu(self.stem(ink(canvases["image"]))))
        return apply_blocks(self.blocks, features, self.remat).astype(jnp.float32).mean((1, 2))
