"""Moves values between grids of different strides.

Every array here is batch x rows x columns x channels. A cell of the grid with stride `s` covers
`s` x `s` pixels, so its centre lies at pixel `s * index + (s - 1) / 2`. Most layers work at stride
4, and hold finer detail in their channels.

NumPy is slow along a short last axis. So `join` and `split` store a grid of few channels as one
plane after another. That changes no shape, and NumPy's arithmetic keeps the order.
"""

import itertools
from typing import Any

import numpy as np

Grid = Any  # This is a NumPy or JAX array of float32.

LARGEST_STRIDE = 32  # The sides of an image are padded to a multiple of this.


def fold(grid: Grid, factor: int = 2) -> Grid:
    """Makes a grid coarser without loss, by moving each square of cells into the channels."""
    batch, rows, columns, channels = grid.shape
    rows, columns = rows // factor, columns // factor
    squares = _swapped(grid.reshape(batch, rows, factor, columns, factor * channels))
    return squares.reshape(batch, rows, columns, factor * factor * channels)


def unfold(grid: Grid, factor: int = 2) -> Grid:
    """Undoes `fold`."""
    batch, rows, columns, channels = grid.shape
    squares = _swapped(grid.reshape(batch, rows, columns, factor, channels // factor))
    return squares.reshape(batch, rows * factor, columns * factor, channels // factor**2)


def _swapped(runs: Grid) -> Grid:
    """Swaps axes 2 and 3 of five."""
    if not isinstance(runs, np.ndarray):
        return runs.transpose(0, 1, 3, 2, 4)
    return np.ascontiguousarray(_whole_cells(runs).swapaxes(2, 3)).view(runs.dtype)


def _whole_cells(grid: np.ndarray) -> np.ndarray:
    """Views the last axis as one value, which NumPy then copies at once."""
    plain = grid if grid.strides[-1] == grid.itemsize else np.ascontiguousarray(grid)
    return plain.view(f"V{grid.shape[-1] * grid.itemsize}")


def pool(grid: Grid) -> Grid:
    """Doubles the stride, by taking the mean of each square of four cells."""
    if isinstance(grid, np.ndarray):
        pairs = grid[:, ::2] + grid[:, 1::2]
        return (pairs[:, :, ::2] + pairs[:, :, 1::2]) / 4
    first, second, third, fourth = split(fold(grid), 4)
    return (first + second + third + fourth) / 4


def join(*grids: Grid) -> Grid:
    """Concatenates the channels of grids."""
    if not all(isinstance(grid, np.ndarray) and grid.dtype == np.float32 for grid in grids):
        return grids[0].__array_namespace__().concatenate(grids, axis=-1)
    ends, cells = [0, *itertools.accumulate(grid.shape[-1] for grid in grids)], grids[0].shape[:-1]
    if grids[0].shape[-1] < 4:
        return np.concatenate(grids, -1, out=of_planes(np.empty((ends[-1], *cells), np.float32)))
    result = np.empty((*cells, ends[-1]), np.float32)
    for grid, (start, end) in zip(grids, itertools.pairwise(ends), strict=True):
        _whole_cells(result[..., start:end])[...] = _whole_cells(grid)
    return result


def split(grid: Grid, parts: int) -> list[Grid]:
    """Splits the channels of a grid into equal parts."""
    if not isinstance(grid, np.ndarray):
        return grid.__array_namespace__().split(grid, parts, axis=-1)
    grid, width = of_planes(planes_of(grid)), grid.shape[-1] // parts
    return [grid[..., part * width : (part + 1) * width] for part in range(parts)]


def planes_of(grid: np.ndarray) -> np.ndarray:
    """Returns a contiguous array that has the channels as its first axis."""
    return np.ascontiguousarray(grid.transpose(-1, *range(grid.ndim - 1)))


def of_planes(planes: np.ndarray) -> np.ndarray:
    """Views such an array as a grid again."""
    return planes.transpose(*range(1, planes.ndim), 0)


def channel_mean(grid: Grid) -> Grid:
    """Returns the mean over the channels, as a grid with one channel."""
    xp, channels = grid.__array_namespace__(), grid.shape[-1]
    is_one_cell = grid.shape[1:3] == (1, 1)  # LiteRT's converter fails on its matrix product.
    if is_one_cell or (isinstance(grid, np.ndarray) and grid.strides[-1] > grid.itemsize):
        return grid.sum(-1, keepdims=True) / channels
    # NumPy multiplies matrices much faster than it sums along a short axis.
    shares = xp.full((channels, 1), 1 / channels, xp.float32)
    if isinstance(grid, np.ndarray):
        return (grid.reshape(-1, channels) @ shares).reshape(*grid.shape[:-1], 1)
    return grid @ shares


def total(grid: Grid) -> Grid:
    """Sums over the rows and columns, and keeps those axes."""
    return grid.sum((1, 2), keepdims=True)


def relu(grid: Grid) -> Grid:
    """Sets negative values to zero."""
    if isinstance(grid, np.ndarray):
        return grid.clip(0, np.inf)  # This takes a quarter of the time of `maximum`.
    return grid.__array_namespace__().maximum(grid, 0)


def sigmoid(logits: Grid) -> Grid:
    """Turns logits into probabilities."""
    return 0.5 + 0.5 * logits.__array_namespace__().tanh(0.5 * logits)


def centres(grid: Grid, stride: int) -> tuple[Grid, Grid]:
    """Returns the x and the y of the cells' centres in pixels, shaped to broadcast with a grid."""
    xp = grid.__array_namespace__()
    y, x = (
        stride * xp.arange(cells, dtype=xp.float32) + (stride - 1) / 2 for cells in grid.shape[1:3]
    )
    return x[None, None, :, None], y[None, :, None, None]


def inside_by_stride(inside: Grid) -> dict[int, Grid]:
    """Takes the pixels that lie on the image, and marks the cells that do, for each stride.

    Each layer sets the other cells to zero, so that the amount of padding changes no result.
    """
    marks, stride = {4: fold(inside, 4)[..., :1]}, 4
    while stride < LARGEST_STRIDE:
        marks[2 * stride] = fold(marks[stride])[..., :1]
        stride *= 2
    return marks


def maximum_around(values: Grid, reach: int) -> Grid:
    """Returns the largest value in the square that reaches so many cells to each side of a cell.

    The values have only rows and columns, and may be booleans.
    """
    if not isinstance(values, np.ndarray):
        import jax

        # With a batch axis in front, this is the form that converters know as max pooling.
        side, edges = 2 * reach + 1, [(reach, reach), (reach, reach), (0, 0)]
        grid = values.astype(np.float32)[..., None]
        wider = jax.lax.reduce_window(grid, -np.inf, jax.lax.max, (side, side, 1), (1, 1, 1), edges)
        return wider[..., 0].astype(values.dtype)
    for _ in range(2):
        wider = values.copy()
        for step in range(1, reach + 1):
            np.maximum(wider[step:], values[:-step], out=wider[step:])
            np.maximum(wider[:-step], values[step:], out=wider[:-step])
        values = wider.T.copy()
    return values
