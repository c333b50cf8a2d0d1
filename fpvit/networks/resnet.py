"""Defines a ResNet on the image alone, and the layers that convolutional networks share."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError
from fpvit.networks.layers import apply_blocks, ink
from fpvit.networks.network import Network, Runtime, require_positive
from fpvit.prints.canvas import Canvas, CanvasSettings

Features = Float[Array, "batch rows columns channels"]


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

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        return self.project(self.pooled(canvases))

    def pooled(self, canvases: Canvas) -> Float[Array, "batch channels"]:
        """Returns the last stage's features, averaged over the image."""
        features = max_pool(nnx.relu(self.stem(ink(canvases.image))))
        return apply_blocks(self.blocks, features, self.remat).astype(jnp.float32).mean((1, 2))


class Block(nnx.Module):
    """This is a bottleneck block if `wide` is set. As in timm, the 3 x 3 layer has the stride."""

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


def count_blocks(stages: str) -> list[int]:
    """Parses `model.stages`, such as "3,4,6,3", into four counts of blocks."""
    counts = stages.replace(",", " ").split()
    if len(counts) != 4 or not all(count.isdecimal() and int(count) for count in counts):
        raise InputError(f"model.stages must be four counts such as 3,4,6,3, not '{stages}'.")
    return list(map(int, counts))


class NormedConv(nnx.Module):
    """Applies a convolution with symmetric padding, and then batch normalisation.

    Symmetric padding keeps the grid from shifting. The statistics are means over the batch axis,
    which under `jax.jit` spans all devices.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: tuple[int, int],
        stride: int,
        runtime: Runtime,
        rngs: nnx.Rngs,
        gain: float = 1.0,
    ) -> None:
        self.conv = convolution(inputs, outputs, kernel, stride, runtime, rngs, use_bias=False)
        self.norm = nnx.BatchNorm(
            outputs,
            use_running_average=True,  # This holds until `train()` is called.
            momentum=0.9,
            dtype=runtime.dtype,
            scale_init=nnx.initializers.constant(gain),
            rngs=rngs,
        )

    def __call__(self, features: Features) -> Features:
        return self.norm(self.conv(features))


def convolution(
    inputs: int,
    outputs: int,
    kernel: tuple[int, int],
    stride: int,
    runtime: Runtime,
    rngs: nnx.Rngs,
    use_bias: bool = True,
) -> nnx.Conv:
    """Builds a symmetrically padded convolution, whose kernel is zero until `draw_kernels` runs."""
    return nnx.Conv(
        inputs,
        outputs,
        kernel,
        stride,
        padding=tuple(side // 2 for side in kernel),
        use_bias=use_bias,
        dtype=runtime.dtype,
        kernel_init=nnx.initializers.zeros,  # `draw_kernels` initialises it.
        rngs=rngs,
    )


def draw_kernels(network: nnx.Module, rngs: nnx.Rngs) -> None:
    """Gives every convolution of a network He's uniform initialisation.

    All kernels come from one random draw, because a draw for each takes minutes to compile.
    """
    kernels = [
        module.kernel
        for _, module in nnx.iter_modules(network)
        if isinstance(module, nnx.Conv | nnx.ConvTranspose)
    ]
    sizes = [kernel.size for kernel in kernels]
    drawn = jax.lax.optimization_barrier(
        jax.random.uniform(rngs.params(), (sum(sizes),), minval=-1)
    )
    for kernel, values in zip(kernels, jax.lax.split(drawn, sizes), strict=True):
        kernel.set_value(values.reshape(kernel.shape) * (6 * kernel.shape[-1] / kernel.size) ** 0.5)


def max_pool(features: Features) -> Features:
    """Takes the maximum of 3 x 3 squares with a stride of 2. The values must not be negative."""
    for axis in (1, 2):
        features = functools.reduce(jnp.maximum, _neighbours(features, axis, stride=2))
    return features


def average_pool(features: Features) -> Features:
    """Takes the mean of each 3 x 3 square, counting only the cells that lie on the grid."""
    rows, columns = (np.convolve(np.ones(n), np.ones(3))[1:-1] for n in features.shape[1:3])
    for axis in (1, 2):
        features = functools.reduce(jnp.add, _neighbours(features, axis, stride=1))
    return features * (1 / np.outer(rows, columns))[..., None].astype(features.dtype)


def _neighbours(features: Features, axis: int, stride: int) -> list[Features]:
    """Returns the previous, own and next cell along an axis, with zeros off the grid.

    The pools are built on this because ONNX cannot batch JAX's own pooling.
    """
    edge = 0 * jax.lax.slice_in_dim(features, 0, 1, axis=axis)
    padded, size = jnp.concatenate([edge, features, edge], axis), features.shape[axis]
    return [jax.lax.slice_in_dim(padded, first, first + size, stride, axis) for first in range(3)]
