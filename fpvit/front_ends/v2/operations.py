"""Says what the stages need beyond plain array functions, and provides that in NumPy.

With NumPy, a worker process analyses an image of any size at once, without importing JAX or
compiling. `batched.py` provides the same operations for training, accelerators and exports.

A stage that is marked `singledispatch` defines the right result, and `compiled_stages.py` registers
a faster version of it for its own operations.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import as_strided

from fpvit.base.checksums import damaged, sha256_of
from fpvit.front_ends.v2.grids import Grid, fold, relu, unfold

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
