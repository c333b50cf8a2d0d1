"""Says what the stages need beyond plain array functions, and provides that in NumPy."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.numpy
from jaxtyping import Float
from numpy.lib.stride_tricks import as_strided

from fpvit.base.checksums import damaged, sha256_of
from fpvit.base.native.convolving import Spans, plain
from fpvit.base.native.library import Kernel
from fpvit.front_ends.v2.grids import Grid, fold, relu, unfold

# Says which cells each layer after the survey must compute, so that it can skip the background.
#
# A canvas uses those layers' results only in the mask, which is about half of a usual image. A cell
# further from the mask than the later layers reach cannot change them.

# These name the fixed filters of `restoration.steered`, and the two that take the restored ridges.
GABOR_FILTERS, SLOPES, CURVATURE = "gabor_filters", "slopes", "curvature"
# Each layer has its own stride, and is needed up to so many cells of that stride from the mask.
_REACH = {
    CURVATURE: (4, 0),
    "rate_head": (4, 0),
    "rate_up4": (8, 0),
    "rate_at8_2": (8, 0),
    "rate_at8_1": (8, 1),
    "rate_at8_0": (8, 2),
    "rate_down8": (8, 3),
    "rate_features": (4, 7),
    "rate_spirals": (4, 7),
    # The spirals, at 8 cells, depend on the next cell's normal. That has a blur of 3 and a slope.
    SLOPES: (4, 12),
    "restore_head": (4, 13),
    "restore_back4_1": (4, 13),
    "restore_back4_0": (4, 14),
    "restore_up4": (8, 8),
    "restore_at8_1": (8, 8),
    "restore_at8_0": (8, 9),
    "restore_down8": (8, 10),
    "restore_at4_0": (4, 21),
    "restore_context": (8, 11),
    "restore_stem": (4, 22),
    "restore_guess": (4, 22),
    GABOR_FILTERS: (4, 23),
}
_REACHES = 1 + max(reach for _, reach in _REACH.values())
_widen_spans = Kernel("widen_spans", np.float32, *[int] * 6, np.int64)


def needed_spans(
    mask: Float[np.ndarray, "rows columns"], used: tuple[int, int]
) -> dict[str, Spans]:
    """Returns each layer's spans for a mask at stride 4. The cells beyond `used` are padding."""
    spans = {
        stride: np.empty((_REACHES, 4 * len(mask) // stride, 2), np.int64) for stride in (4, 8)
    }
    for stride, by_reach in spans.items():
        _widen_spans(plain(mask), *mask.shape, *used, stride // 4, _REACHES, by_reach)
    return {name: spans[stride][reach] for name, (stride, reach) in _REACH.items()}


# Says what the stages need beyond plain array functions, and provides that in NumPy.
#
# With NumPy, a worker process analyses an image of any size at once, without importing JAX or
# compiling. `compiled_stages.py` does that faster with C kernels, and `flax_network.py` provides
# the same operations for training, accelerators and exports.
#
# A stage that is marked `singledispatch` defines the right result, and `compiled_stages.py`
# registers a faster version of it for its own operations.

WEIGHTS_FILE = Path(__file__).with_name("weights.safetensors")
# Other weights give other canvases, so they need a new front end and never a new checksum here.
_WEIGHTS_SHA256 = "7f93ec4e34901800dfd8899c5fefa7c9f9503bf2fe7518b06f1097f0123147bb"
_CACHE_BYTES = 400_000  # A convolution unrolls about this much of its input at a time.

Weights = Mapping[str, np.ndarray]  # The keys are "LAYER.kernel" and "LAYER.bias".


class Layer(NamedTuple):
    """This tuple gives the size of a learned convolution."""

    side: int
    inputs: int
    outputs: int
    gain: float = 1.0  # This scales the initial weights.


class Operations(Protocol):
    """These are the operations that differ between NumPy and JAX."""

    def layer(self, name: str, grid: Grid) -> Grid:
        """Applies the learned convolution that has this name."""

    def convolve(self, grid: Grid, kernel: np.ndarray) -> Grid:
        """Applies a fixed kernel of rows x columns x inputs x outputs, with zeros around."""

    def top(self, scores: Grid, count: int) -> Grid:
        """Returns the positions of the highest scores in each row, best first."""

    def fixed(self, grid: Grid) -> Grid:
        """Returns the same values, through which training sends no gradient."""


@functools.singledispatch
def step(
    ops: Operations,
    name: str,
    grid: Grid,
    *,
    rectified: bool = False,
    inside: Grid | None = None,
    folded: bool = False,
    unfolded: bool = False,
    onto: Grid | None = None,
) -> Grid:
    """Applies a learned convolution, with what comes just before and after it.

    The input is first `rectified`, set to zero where `inside` is, and `folded`. The result is then
    `unfolded` and added `onto` another grid.
    """
    grid = relu(grid) if rectified else grid
    grid = grid if inside is None else grid * inside
    grid = ops.layer(name, fold(grid) if folded else grid)
    grid = unfold(grid) if unfolded else grid
    return grid if onto is None else onto + grid


@functools.singledispatch
def only_for(ops: Operations, mask: Grid, inside: Grid) -> Operations:
    """Returns operations for the stages after the survey, whose results count only in a mask."""
    return ops


def residual_layers(name: str, width: int, count: int) -> dict[str, Layer]:
    """Lists the layers that `residuals` applies."""
    return {f"{name}_{number}": Layer(3, width, width, 0.5) for number in range(count)}


def residuals(ops: Operations, name: str, count: int, grid: Grid, inside: Grid) -> Grid:
    """Applies `count` residual convolutions."""
    for number in range(count):
        grid = step(ops, f"{name}_{number}", grid, rectified=True, inside=inside, onto=grid)
    return grid


@functools.cache
def packaged_weights() -> Weights:
    """Reads the weights that define front end 2."""
    if sha256_of(WEIGHTS_FILE) != _WEIGHTS_SHA256:
        raise damaged(WEIGHTS_FILE, "it does not agree with its checksum", "Install fpvit again.")
    stored = safetensors.numpy.load_file(WEIGHTS_FILE)
    return {name: values.astype(np.float32) for name, values in stored.items()}


class NumpyOperations:
    """Runs the stages in NumPy, with the packaged weights unless others are given."""

    def __init__(self, weights: Weights | None = None) -> None:
        self.weights = packaged_weights() if weights is None else weights

    def layer(self, name: str, grid: Grid) -> Grid:
        result = self.convolve(grid, self.weights[f"{name}.kernel"])
        result += self.weights[f"{name}.bias"]
        return result

    def convolve(self, grid: Grid, kernel: np.ndarray) -> Grid:
        side, _, inputs, outputs = kernel.shape
        batch, rows, columns, _ = grid.shape
        matrix, reach = kernel.reshape(-1, outputs), side // 2
        if side == 1:
            return (grid.reshape(-1, inputs) @ matrix).reshape(batch, rows, columns, outputs)
        padded = np.zeros((batch, rows + 2 * reach, columns + 2 * reach, inputs), np.float32)
        padded[:, reach:-reach, reach:-reach] = grid
        by_image, by_row, by_column, by_value = padded.strides
        patches = as_strided(
            padded,
            (batch, rows, columns, side, side * inputs),
            (by_image, by_row, by_column, by_row, by_value),
        )
        result = np.empty((batch, rows, columns, outputs), np.float32)
        height = max(1, _CACHE_BYTES // patches[0, 0].nbytes)
        for image in range(batch):
            for top in range(0, rows, height):
                part = image, slice(top, top + height)
                unrolled = np.ascontiguousarray(patches[part]).reshape(-1, len(matrix))
                np.matmul(unrolled, matrix, out=result[part].reshape(-1, outputs))
        return result

    def top(self, scores: Grid, count: int) -> Grid:
        return np.argsort(-scores, axis=-1, kind="stable")[:, :count]

    def fixed(self, grid: Grid) -> Grid:
        return grid
