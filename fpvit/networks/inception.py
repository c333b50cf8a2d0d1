"""Lists the blocks of Inception-v4 (arXiv 1602.07261) as tables of layers, and builds them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx

from fpvit.networks.layers import apply_blocks
from fpvit.networks.network import Runtime
from fpvit.networks.resnet import Features, NormedConv, average_pool, max_pool

_FULL_CHANNELS = 64  # The tables give the channel counts for this value of `model.channels`.


class Conv(NamedTuple):
    """This table entry stands for a convolution with batch normalisation and ReLU."""

    channels: int
    rows: int = 1
    columns: int = 1
    stride: int = 1


class Fork:
    """This table entry stands for parallel paths whose outputs are concatenated."""

    def __init__(self, *paths: Sequence["Layer"]) -> None:
        self.paths = paths


Layer = Conv | Fork | Callable[[Features], Features]


STEM: list[Layer] = [
    Conv(32, 3, 3, 2),
    Conv(32, 3, 3),
    Conv(64, 3, 3),
    Fork([max_pool], [Conv(96, 3, 3, 2)]),
    Fork([Conv(64), Conv(96, 3, 3)], [Conv(64), Conv(64, 1, 7), Conv(64, 7, 1), Conv(96, 3, 3)]),
    Fork([Conv(192, 3, 3, 2)], [max_pool]),
]
A = Fork(
    [Conv(96)],
    [Conv(64), Conv(96, 3, 3)],
    [Conv(64), Conv(96, 3, 3), Conv(96, 3, 3)],
    [average_pool, Conv(96)],
)
REDUCTION_A = Fork(
    [Conv(384, 3, 3, 2)], [Conv(192), Conv(224, 3, 3), Conv(256, 3, 3, 2)], [max_pool]
)
B = Fork(
    [Conv(384)],
    [Conv(192), Conv(224, 1, 7), Conv(256, 7, 1)],
    [Conv(192), Conv(192, 7, 1), Conv(224, 1, 7), Conv(224, 7, 1), Conv(256, 1, 7)],
    [average_pool, Conv(128)],
)
REDUCTION_B = Fork(
    [Conv(192), Conv(192, 3, 3, 2)],
    [Conv(256), Conv(256, 1, 7), Conv(320, 7, 1), Conv(320, 3, 3, 2)],
    [max_pool],
)
_CROSS = Fork([Conv(256, 1, 3)], [Conv(256, 3, 1)])
C = Fork(
    [Conv(256)],
    [Conv(384), _CROSS],
    [Conv(384), Conv(448, 3, 1), Conv(512, 1, 3), _CROSS],
    [average_pool, Conv(256)],
)


def narrowed(full: int, channels: int) -> int:
    """Scales a channel count from the tables to a network with `model.channels=channels`."""
    return max(1, full * channels // _FULL_CHANNELS)


class Path(nnx.Module):
    """A path builds the layers of a table, and applies them one after another."""

    def __init__(
        self, table: Sequence[Layer], inputs: int, channels: int, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        layers: list[Any] = []
        self.remat, inner = runtime.remat, dataclasses.replace(runtime, remat=False)
        for layer in table:
            if isinstance(layer, Conv):
                outputs, kernel = narrowed(layer.channels, channels), (layer.rows, layer.columns)
                layers.append(NormedConv(inputs, outputs, kernel, layer.stride, runtime, rngs))
                inputs = outputs
            elif isinstance(layer, Fork):
                layers.append(Join([Path(p, inputs, channels, inner, rngs) for p in layer.paths]))
                inputs = sum(path.outputs for path in layers[-1].paths)
            else:
                layers.append(layer)
        self.layers, self.outputs = nnx.List(layers), inputs

    def __call__(self, features: Features) -> Features:
        for layer in self.layers:
            features = apply_blocks([layer], features, self.remat and isinstance(layer, Join))
            if isinstance(layer, NormedConv):
                features = nnx.relu(features)
        return features


class Join(nnx.Module):
    """A join runs several paths on one input, and concatenates their output channels."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = nnx.List(paths)

    def __call__(self, features: Features) -> Features:
        return jnp.concatenate([path(features) for path in self.paths], axis=-1)
