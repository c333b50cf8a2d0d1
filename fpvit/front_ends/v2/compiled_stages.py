"""Replaces the slow stages of front end 2 with C kernels, for a batch of one image.

Each method does what the `replaceable` function of the same name does.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fpvit.front_ends.v2 import kernels
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid
from fpvit.front_ends.v2.needed_cells import GABOR_FILTERS, SLOPES, needed_spans
from fpvit.front_ends.v2.operations import NumpyOperations, packaged_weights
from fpvit.front_ends.v2.restoration import DOUBLED, SHARPNESS
from fpvit.front_ends.v2.spirals import SLOTS
from fpvit.front_ends.v2.survey import CONTRAST_SIGMA_PX, Evened
from fpvit.native.convolving import Convolution, Spans, blurred, extent, plain, top_left
from fpvit.native.library import Kernel, aligned, has_kernels

_F = np.float32
_even_out = Kernel("even_out", _F, int, int, *[_F] * 11)
_double_slopes = Kernel("double_slopes", _F, _F, int, _F)
_filter_along_flow = Kernel(
    "filter_along_flow", _F, _F, int, int, np.int64, _F, _F, float, np.int64, _F
)
_list_spirals = Kernel("list_spirals", *[_F] * 4, int, int, np.int64, _F, np.int64)


class ListedSpirals(NamedTuple):
    """This list takes the place of `Spirals`, whose grids are nearly all zeros."""

    cells: tuple[int, int]  # This is the number of rows and of columns at stride 4.
    rows: np.ndarray  # This and the next give each spiral's square, at stride 2.
    columns: np.ndarray
    direction: np.ndarray
    offset: np.ndarray


class CompiledOperations(NumpyOperations):
    """These operations have the packaged weights. A layer that has `spans` computes only those."""

    def __init__(self, spans: Mapping[str, Spans] | None = None) -> None:
        super().__init__()
        self._spans = spans or {}

    def only_for(self, mask: Grid, inside: Grid) -> "CompiledOperations":
        return CompiledOperations(needed_spans(mask[0, ..., 0] > 0, extent(inside)))

    def step(self, name: str, grid: Grid, **options: Grid) -> Grid:
        spans, inside = self._spans.get(name), options.get("inside")
        if spans is None and inside is not None and not options.get("folded"):
            spans = top_left(grid.shape[1], *extent(inside))  # No later layer reads the padding.
        return _learned(name)(grid, spans, **options)

    def layer(self, name: str, grid: Grid) -> Grid:
        return self.step(name, grid)

    def convolve(self, grid: Grid, kernel: np.ndarray) -> Grid:
        if kernel[0, 0].size == 1:
            return blurred(grid, kernel)
        spans = self._spans.get(SLOPES) if grid.shape[3] == 4 else None  # Ridges have 4 channels.
        return _fixed(plain(kernel).tobytes(), kernel.shape)(grid, spans)

    def evened(self, grey: Grid, inside: Grid, least: float) -> Evened:
        assert not least, "Only training gives a least contrast."
        rows, columns = (side // 4 for side in grey.shape[1:3])
        # The blur is separable. These are its weights for 7 cells and the 4 pixels across one.
        blur = kernels.smoothing(CONTRAST_SIGMA_PX, 4)
        taps = plain(blur.sum(0)[:, 0, :4])
        marked = plain(inside[0, :, 0, 0]), plain(inside[0, 0, :, 0])
        weights = (_spread(marks, taps) for marks in marked)
        grids = [aligned(1, rows, columns, channels) for channels in (16, 4, 1, 1, 1)]
        typical = aligned(1, 1, 1, 1)
        _even_out(plain(grey * inside), rows, columns, *marked, *weights, taps, *grids, typical)
        by_stride = {s: plain(inside[:, ::s, ::s]) for s in (4, 8, 16, LARGEST_STRIDE)}
        return Evened._make([*grids, typical, by_stride])

    def doubled_gradient(self, ridges: Grid, inside: Grid) -> Grid:
        result = aligned(*inside.shape[:3], 3)
        slopes = self.convolve(ridges, kernels.gradient())
        _double_slopes(slopes, plain(inside), inside.size, result)
        return result

    def steered(self, half: Grid, flow: Grid) -> Grid:
        cells, result = half.shape[1:3], aligned(*half.shape)
        spans = self._spans.get(GABOR_FILTERS, top_left(cells[0], *cells))
        assert flow.shape == (1, len(spans), cells[1], 2) and half.shape == (*flow.shape[:3], 4)
        filters = *_paired_filters(), DOUBLED, SHARPNESS
        _filter_along_flow(plain(half), plain(flow), *cells, *filters, spans, result)
        return result

    def winding_squares(self, ridges: Grid, x: Grid, y: Grid) -> ListedSpirals:
        cells, slopes = ridges.shape[1:3], self.convolve(ridges, kernels.gradient())
        places, count = np.empty(ridges.size, np.int64), np.zeros(1, np.int64)
        found = aligned(ridges.size, 4)
        _list_spirals(plain(ridges), slopes, plain(x), plain(y), *cells, places, found, count)
        rows, columns = np.divmod(places[: count[0]], 2 * cells[1])
        return ListedSpirals(cells, rows, columns, found[: count[0], :2], found[: count[0], 2:])

    def spirals_by_cell(self, spirals: ListedSpirals) -> list[Grid]:
        (rows, columns), (x, y) = spirals.cells, spirals.direction.T
        cells = spirals.rows // 2 * columns + spirals.columns // 2
        sums = (np.bincount(cells, part, rows * columns) for part in (x, y, x * x + y * y))
        return [plain(grid).reshape(1, rows, columns, 1) for grid in sums]

    def best_spirals(self, spirals: ListedSpirals, rated: Grid) -> list[Grid]:
        scores = rated[0, spirals.rows // 2, spirals.columns // 2, 0]
        best = np.argsort(-scores, kind="stable")[: min(SLOTS, np.count_nonzero(scores))]
        corners = plain(np.column_stack([spirals.columns[best], spirals.rows[best]])) * 2 + 0.5
        table = np.zeros((max(1, len(best)), 5), _F)
        table[: len(best)] = np.column_stack(
            [spirals.offset[best] + corners, spirals.direction[best], scores[best]]
        )
        return list(table.T[:, None])


def host_operations() -> NumpyOperations:
    """Returns the fastest operations for one image on this CPU, with the packaged weights."""
    return CompiledOperations() if has_kernels() else NumpyOperations()


@functools.cache
def _learned(name: str) -> Convolution:
    return Convolution(packaged_weights()[f"{name}.kernel"], packaged_weights()[f"{name}.bias"])


@functools.cache
def _fixed(kernel: bytes, shape: tuple[int, ...]) -> Convolution:
    return Convolution(np.frombuffer(kernel, _F).reshape(shape))


@functools.cache
def _paired_filters() -> tuple[np.ndarray, np.ndarray]:
    """Lists the Gabor filters' opposite samples and their weights, as native/gabor.c reads them."""
    offsets = kernels.ridge_filter_offsets()
    filters = kernels.ridge_filters().reshape(-1, kernels.DIRECTIONS, 4)
    places, weights = [], []
    for sample, own in enumerate(offsets.reshape(-1, 4).T):
        is_opposite, first = own[:, None] == -own, np.arange(len(own))
        second = np.where(is_opposite.any(1), is_opposite.argmax(1), first)
        first, second = first[first <= second], second[first <= second]
        places.append(np.stack(np.unravel_index(np.c_[first, second], offsets.shape[:3]), axis=-1))
        weights.append(filters[first, :, sample] / (1 + (first == second))[:, None])
    return np.array(places, np.int64), plain(np.array(weights))


def _spread(marks: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Blurs the marks of the pixels along one axis, as a grid of their cells would be blurred."""
    shares = np.zeros(len(marks) // 4 + len(taps) - 1, _F)
    shares[len(taps) // 2 : -(len(taps) // 2)] = marks.reshape(-1, 4).mean(1)
    return (shares[np.arange(len(marks) // 4)[:, None] + np.arange(len(taps))] @ taps).ravel()
