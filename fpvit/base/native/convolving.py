"""Runs a convolution with the C kernels, on a grid of 1 x rows x columns x channels."""

import functools

import numpy as np
from jaxtyping import Int

from fpvit.base.native.library import Kernel, aligned

Grid = np.ndarray

_F = np.float32
# These are the fields of `Layer` in native/layer.h.
_LAYER = (_F, int, int, int, int, int, float, _F, _F, int, _F, _F, np.int64)
_mix_channels = Kernel("mix_channels", *_LAYER, int, int)
_convolve_directly = Kernel("convolve_directly", *_LAYER, int)
_convolve_by_tiles = Kernel("convolve_by_tiles", *_LAYER)
_blur_plane = Kernel("blur_plane", _F, int, int, _F, int, _F)
_PANEL = 16

# Winograd's method evaluates a kernel at these points and at infinity, as winograd.c expects.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])
_SCALES = (_POINTS[:, None] - _POINTS + np.eye(5)).prod(1, keepdims=True)
_AT_POINTS = np.vstack([np.vander(_POINTS, 3, increasing=True) / _SCALES, [0, 0, 1]])

Spans = Int[np.ndarray, "rows 2"]  # Each row has the first needed column, and the end of those.


class Convolution:
    """A convolution holds its kernel in the layout that the fastest method for it reads."""

    def __init__(self, kernel: np.ndarray, bias: np.ndarray | None = None) -> None:
        self._side, _, self._inputs, self._outputs = kernel.shape
        self._bias = np.zeros(self._outputs, _F) if bias is None else plain(bias)
        self._by_tiles = self._side == 3 and self._inputs % 8 == self._outputs % _PANEL == 0
        if self._by_tiles:
            kernel = np.kron(_AT_POINTS, _AT_POINTS) @ kernel.reshape(9, -1)
        matrices = kernel.reshape(36 if self._by_tiles else 1, -1, self._outputs)
        matrices = np.pad(matrices, [(0, 0), (0, 0), (0, -self._outputs % _PANEL)])
        panels = matrices.reshape(*matrices.shape[:2], -1, _PANEL).swapaxes(1, 2)
        self._panels = aligned(*panels.shape)
        self._panels[:] = panels

    def __call__(
        self,
        grid: Grid,
        spans: Spans | None = None,
        *,
        rectified: bool = False,
        used: tuple[int, int] | None = None,
        folded: bool = False,
        unfolded: bool = False,
        onto: Grid | None = None,
    ) -> Grid:
        """Does what front end 2's `step` does, at least in the `spans` of the convolution's grid.

        In place of `inside`, `used` gives the number of rows and of columns that lie on the image.
        """
        (rows, columns, channels), outputs = grid.shape[1:], self._outputs
        less, more = 2 if folded else 1, 2 if unfolded else 1
        if spans is None:
            spans = top_left(rows // less, rows // less, columns // less)
        result = aligned(1, rows // less * more, columns // less * more, outputs // more**2)
        if not (
            (len(grid), channels * less**2, len(spans)) == (1, self._inputs, rows // less)
            and outputs % more**2 == 0
            and (self._side == 1 or less == more == 1)
            and (onto is None or onto.shape == result.shape)
            and (used is None or (used[0] <= rows and used[1] <= columns))
        ):
            raise ValueError(f"This convolution cannot take a grid of the shape {grid.shape}.")
        used = used or (rows, columns)
        source = plain(grid), rows, columns, channels, *used, 0 if rectified else -np.inf
        onto = None if onto is None else plain(onto)
        layer = *source, self._panels, self._bias, outputs, onto, result, spans
        if self._side == 1:
            _mix_channels(*layer, folded, unfolded)
        elif self._by_tiles:
            _convolve_by_tiles(*layer)
        else:
            _convolve_directly(*layer, self._side)
        return result


def blurred(grid: Grid, taps: np.ndarray) -> Grid:
    """Applies the same odd number of weights across and down a grid that has one channel."""
    if grid.shape[::3] != (1, 1) or taps.ndim != 1 or len(taps) % 2 == 0:
        raise ValueError(f"This blur cannot take a grid of the shape {grid.shape}.")
    result = np.empty(grid.shape, _F)
    _blur_plane(plain(grid), *grid.shape[1:3], plain(taps), len(taps), result)
    return result


@functools.lru_cache(256)
def top_left(rows: int, height: int, width: int) -> Spans:
    """Returns the spans of a rectangle in the first corner of a grid that has so many rows."""
    return np.outer(np.arange(rows) < height, [0, width]).astype(np.int64)


def plain(grid: Grid) -> np.ndarray:
    """Returns a grid as the contiguous floats that a kernel reads."""
    return np.ascontiguousarray(grid, _F)


def extent(inside: Grid) -> tuple[int, int]:
    """Returns the number of rows and of columns that lie on the image."""
    return int(np.count_nonzero(inside[0, :, 0, 0])), int(np.count_nonzero(inside[0, 0, :, 0]))
