"""Defines DeepPrint (arXiv 1909.09901), a convolutional network that the paper compares with.

It has a localiser, a shared stem, a texture branch and a minutiae branch. Minutiae are only a
target in training, so inference needs the image alone.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from PIL import Image

from fpvit.base.errors import InputError
from fpvit.base.resampling import Method, bilinear
from fpvit.networks import resnet
from fpvit.networks.layers import apply_blocks, ink, unit
from fpvit.networks.losses import Embeddings, Fingers, Head, LossConfig, Metrics, make_loss
from fpvit.networks.network import Network, Runtime, require_positive
from fpvit.networks.resnet import Features, NormedConv, average_pool, convolution, max_pool
from fpvit.prints.canvas import Canvas, CanvasSettings, draw_map

_SEEN_PX = 128  # The localiser sees a print at this size.
_STAGES = (24, 32, 48, 64)  # These are the channels of its layers.
_MOST_TURN_RAD = math.radians(60)
# The pose changes this much more slowly than a layer's output would, so that early steps cannot
# throw the print off the canvas, where no gradient brings it back.
_POSE_GAIN = 0.035

_CENTRE_RATE = 0.5

_MAP_CHANNELS = 6
# This is in pixels of the map, so that the map's summed error does not grow with its size.
_MAP_SIGMA_PX = 1.0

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

# These tables list the layers of Inception-v4 (arXiv 1602.07261).
_STEM: list[Layer] = [
    Conv(32, 3, 3, 2),
    Conv(32, 3, 3),
    Conv(64, 3, 3),
    Fork([max_pool], [Conv(96, 3, 3, 2)]),
    Fork([Conv(64), Conv(96, 3, 3)], [Conv(64), Conv(64, 1, 7), Conv(64, 7, 1), Conv(96, 3, 3)]),
    Fork([Conv(192, 3, 3, 2)], [max_pool]),
]
_BLOCK_A = Fork(
    [Conv(96)],
    [Conv(64), Conv(96, 3, 3)],
    [Conv(64), Conv(96, 3, 3), Conv(96, 3, 3)],
    [average_pool, Conv(96)],
)
_REDUCTION_A = Fork(
    [Conv(384, 3, 3, 2)], [Conv(192), Conv(224, 3, 3), Conv(256, 3, 3, 2)], [max_pool]
)
_BLOCK_B = Fork(
    [Conv(384)],
    [Conv(192), Conv(224, 1, 7), Conv(256, 7, 1)],
    [Conv(192), Conv(192, 7, 1), Conv(224, 1, 7), Conv(224, 7, 1), Conv(256, 1, 7)],
    [average_pool, Conv(128)],
)
_REDUCTION_B = Fork(
    [Conv(192), Conv(192, 3, 3, 2)],
    [Conv(256), Conv(256, 1, 7), Conv(320, 7, 1), Conv(320, 3, 3, 2)],
    [max_pool],
)
_CROSS = Fork([Conv(256, 1, 3)], [Conv(256, 3, 1)])
_BLOCK_C = Fork(
    [Conv(256)],
    [Conv(384), _CROSS],
    [Conv(384), Conv(448, 3, 1), Conv(512, 1, 3), _CROSS],
    [average_pool, Conv(256)],
)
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
        resnet.count_blocks(self.stages)
        if self.width % 2:
            raise InputError("model.width must be even: each of the two branches gives half.")


class Alignment(NamedTuple):
    """An alignment is the pose that the localiser predicts for each print: a turn and a shift.

    Rotating a point of the aligned canvas about the middle, and then shifting it, gives the
    corresponding point of the input canvas.
    """

    turn_rad: Float[Array, " batch"]
    right_px: Float[Array, " batch"]
    down_px: Float[Array, " batch"]


class Branches(NamedTuple):
    """This tuple holds the outputs of both branches, and the intermediates that training needs."""

    texture: Float[Array, "batch half"]
    minutiae: Float[Array, "batch half"]
    trunk: Features  # The map head takes these features of the minutiae branch.
    pose: Alignment


class DeepPrint(Network):
    """Aligns a print, and embeds it with a texture branch and a minutiae branch."""

    Config = DeepPrintConfig

    def __init__(
        self, config: DeepPrintConfig, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        self.config, self.width, self.canvas = config, config.width, canvas
        self.reads, self.learns_from = ("image",), ("minutiae",)
        self.resample_by = runtime.resampling
        a, b, c, minutiae_a = resnet.count_blocks(config.stages)
        texture = [_BLOCK_A] * a + [_REDUCTION_A] + [_BLOCK_B] * b
        texture += [_REDUCTION_B] + [_BLOCK_C] * c
        path = functools.partial(Path, channels=config.channels, runtime=runtime, rngs=rngs)
        self.localiser = Localiser(config.channels, runtime, rngs)
        self.stem = path(_STEM, 1)
        self.texture = path(texture, self.stem.outputs)
        self.texture_out = nnx.Linear(self.texture.outputs, config.width // 2, rngs=rngs)
        self.trunk = path([_BLOCK_A] * minutiae_a, self.stem.outputs)
        self.minutiae = path(_MINUTIAE_HEAD, self.trunk.outputs)
        self.minutiae_out = nnx.Linear(self.minutiae.outputs, config.width // 2, rngs=rngs)
        self.map_head = MapHead(self.trunk.outputs, config, runtime, rngs)
        resnet.draw_kernels(self, rngs)

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        branches = self.branches(canvases)
        return jnp.concatenate([unit(branches.texture), unit(branches.minutiae)], axis=1)

    def make_head(self, loss: LossConfig, fingers: int, rngs: nnx.Rngs) -> Head:
        return DeepPrintHead(loss, self.width, fingers, rngs)

    def branches(self, canvases: Canvas) -> Branches:
        """Aligns the prints and runs both branches, without normalising their outputs."""
        pixels = ink(canvases.image)
        pose = self.localiser(pixels)
        shared = self.stem(aligned(pixels, pose, self.resample_by))
        trunk = self.trunk(shared)
        texture, minutiae = (
            features.astype(jnp.float32).mean((1, 2))
            for features in (self.texture(shared), self.minutiae(trunk))
        )
        return Branches(self.texture_out(texture), self.minutiae_out(minutiae), trunk, pose)

    def target_map(self, canvases: Canvas, pose: Alignment) -> Features:
        """Draws the true minutiae map of each aligned print, as the target for the map head.

        No gradient reaches the pose, so the localiser cannot gain by pushing minutiae off the map.
        """
        size, map_px = self.canvas.size_px, self.config.map_px
        x, y, angle = aligned_minutiae(canvases.minutiae, jax.lax.stop_gradient(pose), size)
        x, y = ((px + 0.5) * map_px / size - 0.5 for px in (x, y))
        draw = functools.partial(
            draw_map, size_px=map_px, channels=_MAP_CHANNELS, sigma_px=_MAP_SIGMA_PX
        )
        return jax.vmap(draw)(x, y, angle, canvases.present.astype(jnp.float32))


class Path(nnx.Module):
    """A path builds the layers of a table, and applies them one after another."""

    def __init__(
        self, table: Sequence[Layer], inputs: int, channels: int, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        layers: list[Any] = []
        self.remat, inner = runtime.remat, dataclasses.replace(runtime, remat=False)
        for layer in table:
            if isinstance(layer, Conv):
                outputs = _scaled_channels(layer.channels, channels)
                kernel = layer.rows, layer.columns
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


class Localiser(nnx.Module):
    """Predicts the pose of each print with a small convolutional network.

    It has no batch normalisation, so a print's pose never depends on the rest of the batch.
    """

    def __init__(self, channels: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        widths = [1, *(_scaled_channels(full, channels) for full in _STAGES)]
        self.stages = nnx.List(
            [
                convolution(inputs, outputs, (3, 3) if index else (5, 5), 1, runtime, rngs)
                for index, (inputs, outputs) in enumerate(itertools.pairwise(widths))
            ]
        )
        cells = (_SEEN_PX >> len(_STAGES)) ** 2
        self.hidden = nnx.Linear(cells * widths[-1], 64, rngs=rngs)
        self.pose = nnx.Linear(64, 3, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, pixels: Features) -> Alignment:
        features = _resized(pixels, _SEEN_PX)
        for stage in self.stages:
            half = features.shape[1] // 2
            squares = stage(features).reshape(-1, half, 2, half, 2, stage.out_features)
            features = nnx.relu(squares.max((2, 4)))
        hidden = nnx.relu(self.hidden(features.reshape(-1, self.hidden.in_features)))
        turn, right, down = jnp.unstack(jnp.tanh(_POSE_GAIN * self.pose(hidden)), axis=-1)
        reach_px = pixels.shape[1] / 2
        return Alignment(_MOST_TURN_RAD * turn, reach_px * right, reach_px * down)


class MapHead(nnx.Module):
    """The map head predicts the minutiae map from the minutiae branch. Only training uses it."""

    def __init__(
        self, inputs: int, config: DeepPrintConfig, runtime: Runtime, rngs: nnx.Rngs
    ) -> None:
        wide, slim = (max(_MAP_CHANNELS, _scaled_channels(n, config.channels)) for n in (128, 32))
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
        self.heat = nnx.Linear(slim, _MAP_CHANNELS, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, features: Features) -> Features:
        for layer in self.layers:
            features = nnx.relu(layer(features))
        return self.heat(_resized(features, self.map_px))


class DeepPrintHead(Head):
    """Adds an identity loss for each branch, a centre loss, and the error of the minutiae map."""

    def __init__(self, config: LossConfig, width: int, fingers: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.texture = make_loss(config, width // 2, fingers, rngs)
        self.minutiae = make_loss(config, width // 2, fingers, rngs)
        self.centres = Centres(width, fingers)

    def loss_and_metrics(self, network: Any, batch: Canvas) -> Metrics:
        out, fingers = network.branches(batch), batch.finger
        texture, texture_accuracy = self.texture(out.texture, fingers)
        minutiae, minutiae_accuracy = self.minutiae(out.minutiae, fingers)
        centre = self.centres(jnp.concatenate([out.texture, out.minutiae], axis=1), fingers)
        errors = network.map_head(out.trunk) - network.target_map(batch, out.pose)
        map_error = (errors**2).sum((1, 2, 3)).mean()
        others = self.config.centre_weight * centre + self.config.map_weight * map_error
        return {
            "loss": texture + minutiae + others,
            "accuracy": (texture_accuracy + minutiae_accuracy) / 2,
            "centre_loss": centre,
            "map_error": map_error,
        }


class Centres(nnx.Module):
    """Computes the centre loss of Wen et al., which pulls embeddings to their finger's centre.

    The centres follow the embeddings by an update rule, and not by gradients.
    """

    def __init__(self, width: int, fingers: int) -> None:
        self.centres = nnx.BatchStat(jnp.zeros((fingers, width)))

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> Array:
        centres = jax.lax.stop_gradient(self.centres[...])
        offsets = embeddings - centres[fingers]
        prints = (fingers[:, None] == fingers).sum(1, keepdims=True)
        self.centres[...] = centres.at[fingers].add(_CENTRE_RATE * offsets / (1 + prints))
        return (offsets**2).sum(1).mean()


def aligned(pixels: Features, pose: Alignment, resampling: Method = "gather") -> Features:
    """Turns and shifts each print of a batch by its pose, with bilinear interpolation."""
    return jax.vmap(functools.partial(_aligned_print, resampling=resampling))(pixels, pose)


def _aligned_print(
    pixels: Float[Array, "size size 1"], pose: Alignment, resampling: Method
) -> Array:
    middle = (len(pixels) - 1) / 2
    y, x = np.indices(pixels.shape[:2], np.float32) - np.float32(middle)
    cos, sin = jnp.cos(pose.turn_rad), jnp.sin(pose.turn_rad)
    x, y = cos * x - sin * y + pose.right_px + middle, sin * x + cos * y + pose.down_px + middle
    if resampling == "matmul":
        # The interpolation weights take 45 MB for each print, so the backward pass recomputes them.
        return jax.checkpoint(bilinear)(pixels, x, y)
    # This interpolates by hand, because ONNX refuses the off-canvas indices of map_coordinates.
    corners = itertools.product(_neighbours(y, len(pixels)), _neighbours(x, len(pixels)))
    flat = pixels.ravel()
    parts = (a * b * flat[row * len(pixels) + column] for (row, a), (column, b) in corners)
    return functools.reduce(jnp.add, parts)[..., None]


def _neighbours(places: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Yields the pixel on either side of each place, with a weight that is zero off the canvas."""
    below = jnp.floor(places)
    for pixel, weight in ((below, 1 - (places - below)), (below + 1, places - below)):
        inside = jnp.clip(pixel, 0, size - 1)
        yield inside.astype(jnp.int32), jnp.where(inside == pixel, weight, 0)


def aligned_minutiae(
    minutiae: Float[Array, "batch slots values"], pose: Alignment, size_px: int
) -> tuple[Array, Array, Array]:
    """Returns the x, y and angle that the minutiae have in the image that `aligned` gives."""
    middle = (size_px - 1) / 2
    turn, right, down = (part[:, None] for part in pose)
    x, y = minutiae[..., 0] - middle - right, minutiae[..., 1] - middle - down
    cos, sin = jnp.cos(turn), jnp.sin(turn)
    return cos * x + sin * y + middle, cos * y - sin * x + middle, minutiae[..., 2] - turn


def _resized(features: Features, size: int) -> Features:
    """Resizes square feature maps to `size` x `size` bilinearly, by two matrix products."""
    side = features.shape[1]
    identity = Image.fromarray(np.eye(side, dtype=np.float32))
    along = np.asarray(identity.resize((side, size), Image.Resampling.BILINEAR))
    return jnp.einsum("xc,bycn->byxn", along, jnp.einsum("yr,brcn->bycn", along, features))


def _scaled_channels(full: int, channels: int) -> int:
    """Scales a channel count from the tables to a network with `model.channels=channels`."""
    return max(1, full * channels // _FULL_CHANNELS)
