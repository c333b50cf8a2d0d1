"""Replaces the slow stages of front end 2 with C kernels, for a batch of one image.

Each function here does what the stage that registers it does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from fpvit.base.native.convolving import Convolution, Spans, blurred, extent, plain, top_left
from fpvit.base.native.library import Kernel, has_kernels
from fpvit.front_ends.v2 import kernels, operations, restoration, spirals, survey
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid, of_planes, planes_of, sigmoid
from fpvit.front_ends.v2.operations import NumpyOperations, packaged_weights

_F, _I = np.float32, np.int64
_even_out = Kernel("even_out", _F, *[int] * 4, *[_F] * 7)
_double_slopes = Kernel("double_slopes", _F, _F, int, _F)
_join_clues = Kernel("join_clues", _F, _F, int, _F)
_filter_along_flow = Kernel("filter_along_flow", _F, _F, int, int, _I, _F, _F, float, _I, _F)
_correct_guess = Kernel("correct_guess", _F, _F, _F, int, _F)
_weigh_curvature = Kernel("weigh_curvature", _F, _F, _F, int, _F)
_list_spirals = Kernel("list_spirals", *[_F] * 4, int, int, _I, _F, _I)
_list_clues = Kernel("list_clues", _I, _F, int, *[_F] * 5, int, _F)
_merge_spirals = Kernel("merge_spirals", _F, _F, int, _F, int, int, float, float, float, _F)
# The blur that evens out contrast is separable. These are its weights for 7 cells and 4 pixels.
_CONTRAST_TAPS = plain(kernels.smoothing(survey.CONTRAST_SIGMA_PX, 4).sum(0)[:, 0, :4])


# These name the fixed filters of `restoration.steered`, and the two that take the restored ridges.
_GABOR_FILTERS, _SLOPES, _CURVATURE = "gabor_filters", "slopes", "curvature"
# Each layer has its own stride, and is needed up to so many cells of that stride from the mask.
_REACH = {
    _CURVATURE: (4, 0),
    "rate_head": (4, 0),
    "rate_up4": (8, 0),
    "rate_at8_2": (8, 0),
    "rate_at8_1": (8, 1),
    "rate_at8_0": (8, 2),
    "rate_down8": (8, 3),
    "rate_features": (4, 7),
    "rate_spirals": (4, 7),
    # The spirals, at 8 cells, depend on the next cell's normal. That has a blur of 3 and a slope.
    _SLOPES: (4, 12),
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
    _GABOR_FILTERS: (4, 23),
}
_REACHES = 1 + max(reach for _, reach in _REACH.values())
_widen_spans = Kernel("widen_spans", _F, *[int] * 6, _I)


class ListedSpirals(NamedTuple):
    """This list takes the place of `Spirals`, whose grids are nearly all zeros."""

    cells: np.ndarray  # This is each spiral's place on the flattened grid of stride 4.
    rows: np.ndarray  # These hold the cosine and sine of its direction, and its x and y in pixels.


class CompiledOperations(NumpyOperations):
    """These operations have the packaged weights. A layer that has `spans` computes only those."""

    def __init__(self, spans: Mapping[str, Spans] | None = None) -> None:
        super().__init__()
        self.spans = spans or {}
        self._extents: dict[tuple[int, ...], tuple[Grid, tuple[int, int]]] = {}

    def layer(self, name: str, grid: Grid) -> Grid:
        return _learned(name)(grid, self.spans.get(name))

    def convolve(self, grid: Grid, kernel: np.ndarray, name: str = "") -> Grid:
        return _fixed(plain(kernel).tobytes(), kernel.shape)(grid, self.spans.get(name))

    def extent(self, inside: Grid) -> tuple[int, int]:
        """Counts the rows and columns that lie on the image, once for the marks of each stride."""
        known = self._extents.get(inside.shape)
        if known is None or known[0] is not inside:
            known = self._extents[inside.shape] = inside, extent(inside)
        return known[1]


def host_operations() -> NumpyOperations:
    """Returns the fastest operations for one image on this CPU, with the packaged weights."""
    return CompiledOperations() if has_kernels() else NumpyOperations()


def needed_spans(
    mask: Float[np.ndarray, "rows columns"], used: tuple[int, int]
) -> dict[str, Spans]:
    """Returns each layer's spans for a mask at stride 4. The cells beyond `used` are padding.

    A canvas uses the layers after the survey only in the mask, which is about half of a usual
    image. A cell further from the mask than the later layers reach cannot change their results.
    """
    spans = {
        stride: np.empty((_REACHES, 4 * len(mask) // stride, 2), np.int64) for stride in (4, 8)
    }
    for stride, by_reach in spans.items():
        _widen_spans(plain(mask), *mask.shape, *used, stride // 4, _REACHES, by_reach)
    return {name: spans[stride][reach] for name, (stride, reach) in _REACH.items()}


@operations.only_for.register
def _only_for(ops: CompiledOperations, mask: Grid, inside: Grid) -> CompiledOperations:
    return CompiledOperations(needed_spans(mask[0, ..., 0], ops.extent(inside)))


@operations.step.register
def _step(ops: CompiledOperations, name: str, grid: Grid, inside: Grid = None, **rest: Any) -> Grid:
    spans, used = ops.spans.get(name), None if inside is None else ops.extent(inside)
    if spans is None and used and not rest.get("folded"):
        spans = top_left(grid.shape[1], *used)  # No later layer reads the padding.
    return _learned(name)(grid, spans, used=used, **rest)


@survey.evened.register
def _evened(ops: CompiledOperations, grey: Grid, inside: Grid, least: float) -> survey.Evened:
    assert not least, "Only training gives a least contrast."
    cells = grey.shape[1] // 4, grey.shape[2] // 4
    grids = [np.empty((1, *cells, channels), _F) for channels in (16, 4, 1, 1, 1)]
    typical = np.empty((1, 1, 1, 1), _F)
    _even_out(plain(grey), *cells, *extent(inside), _CONTRAST_TAPS, *grids, typical)
    by_stride = {s: plain(inside[:, ::s, ::s]) for s in (4, 8, 16, LARGEST_STRIDE)}
    return survey.Evened._make([*grids, typical, by_stride])


@survey.doubled_gradient.register
def _doubled_gradient(ops: CompiledOperations, ridges: Grid, inside: Grid) -> Grid:
    planes = np.empty((3, *ridges.shape[:3]), _F)
    slopes = ops.convolve(ridges, kernels.gradient(), _SLOPES)
    _double_slopes(slopes, plain(inside), inside.size, planes)
    return of_planes(planes)


@survey.stem_inputs.register
def _stem_inputs(ops: CompiledOperations, contrast: survey.Contrast) -> Grid:
    inputs = np.empty((*contrast.even.shape[:3], 24), _F)
    _join_clues(contrast.even, planes_of(contrast.clues), contrast.level.size, inputs)
    return inputs


@restoration.steered.register
def _steered(ops: CompiledOperations, half: Grid, flow: Grid, inside: Grid) -> Grid:
    cells, result = half.shape[1:3], np.empty(half.shape, _F)
    spans = ops.spans.get(_GABOR_FILTERS, top_left(cells[0], *ops.extent(inside)))
    assert flow.shape == (1, len(spans), cells[1], 2) and half.shape == (*flow.shape[:3], 4)
    filters = *_grouped_filters(), restoration.SHARPNESS
    _filter_along_flow(plain(half), planes_of(flow), *cells, *filters, spans, result)
    return result


@restoration.corrected.register
def _corrected(ops: CompiledOperations, guess: Grid, head: Grid, inside: Grid) -> Grid:
    ridges = np.empty(guess.shape, _F)
    _correct_guess(guess, head, plain(inside), inside.size, ridges)
    return ridges


@spirals.power_and_bending.register
def _power_and_bending(ops: CompiledOperations, ridges: Grid, weight: Grid) -> list[Grid]:
    planes = np.empty((2, *weight.shape), _F)
    curvature = ops.convolve(ridges, kernels.curvature(), _CURVATURE)
    _weigh_curvature(plain(ridges), curvature, plain(weight), weight.size, planes)
    return list(planes)


@spirals.winding_squares.register
def _winding_squares(ops: CompiledOperations, ridges: Grid, inside: Grid, flow: Grid) -> Any:
    grids = plain(ridges), ops.convolve(ridges, kernels.gradient(), _SLOPES), planes_of(flow)
    cells, rows, count = np.empty(ridges.size, _I), np.empty((ridges.size, 4), _F), np.zeros(1, _I)
    _list_spirals(*grids, plain(inside), *ridges.shape[1:3], cells, rows, count)
    return ListedSpirals(cells[: count[0]], rows[: count[0]])


@spirals.rating_clues.register
def _rating_clues(
    ops: CompiledOperations, found: survey.Survey, ridges: Grid, listed: ListedSpirals
) -> Grid:
    clues = np.empty((*ridges.shape[:3], 8), _F)
    fields = map(planes_of, (found.flow, found.cover, found.clarity, found.edge))
    _list_clues(*listed, len(listed.cells), plain(ridges), *fields, found.edge.size, clues)
    return clues


@spirals.best_minutiae.register
def _best_minutiae(
    ops: CompiledOperations, listed: ListedSpirals, logits: Grid, ridges: Grid, mask: Grid
) -> Grid:
    scores = sigmoid(logits.take(listed.cells)) * mask.take(listed.cells)
    best = np.argsort(-scores, kind="stable")[: min(spirals.SLOTS, np.count_nonzero(scores))]
    ranked = listed.rows[best], scores[best], len(best)
    limits = spirals.SAME_PLACE_PX, spirals.AHEAD_PX, spirals.LEAST_CONFIDENCE
    minutiae = np.zeros((1, spirals.SLOTS, 5), _F)
    _merge_spirals(*ranked, plain(ridges), *ridges.shape[1:3], *limits, minutiae)
    return minutiae


@functools.cache
def _learned(name: str) -> Convolution:
    return Convolution(packaged_weights()[f"{name}.kernel"], packaged_weights()[f"{name}.bias"])


@functools.cache
def _fixed(content: bytes, shape: tuple[int, ...]) -> Callable[[Grid, Spans | None], Grid]:
    kernel = np.frombuffer(content, _F).reshape(shape)
    taps = kernel.sum(0)[:, 0, 0]
    if shape[2:] == (1, 1) and np.allclose(np.outer(taps, taps), kernel[..., 0, 0]):
        return lambda grid, _: blurred(grid, taps)
    return Convolution(kernel)


@functools.cache
def _grouped_filters() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the Gabor filters' places, weights and directions, as native/gabor.c reads them."""
    offsets, count = kernels.ridge_filter_offsets(), kernels.DIRECTIONS
    order = np.roll(np.arange(count), -count // 4)  # The first is then its own mirror image.
    filters = restoration.GAIN * kernels.ridge_filters().reshape(-1, count, 4)[:, order]
    signs, places, weights = np.where(np.arange(count) <= count // 2, 1, -1), [], []
    for sample, own in enumerate(offsets.reshape(-1, 4).T):
        mirrored = 1j * own.conj()
        is_same = np.column_stack([own, -own, mirrored, -mirrored])[..., None] == own
        found = is_same.argmax(2)
        # Where a filter has no such sample, the opposite one is listed twice.
        groups = np.where(is_same.any(2), found, found[:, [1, 0, 3, 2]])
        groups = groups[groups.min(1) == np.arange(len(own))]
        repeats = (groups == groups[:, :1]).sum(1, keepdims=True)
        first, second = (filters[groups[:, n], :, sample] for n in (0, 2))
        places.append(np.stack(np.unravel_index(groups, offsets.shape[:3]), axis=-1))
        weights.append((first + signs * second) / (2 * repeats))
    return np.array(places, _I), plain(np.array(weights)), plain(restoration.DOUBLED[:, order])
