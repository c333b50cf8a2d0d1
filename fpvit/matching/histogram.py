"""Counts the genuine and impostor scores of all pairs into bins.

JAX computes the scores. On one CPU the C kernels count them, which is far quicker than XLA's
scatter. Anywhere else, each device counts its own rows.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fpvit.base.mesh import (
    ROWS,
    by_rows,
    fetch,
    on_accelerator,
    pad_rows,
    platform_of,
    put,
    replicated,
)
from fpvit.base.native.library import Kernel, has_kernels
from fpvit.base.workers import on_threads
from fpvit.matching.scores import ScoreMatrix, Tile

BINS = 1 << 16
_INT32_MAX = np.iinfo(np.int32).max
_PADDING = -1
_PAIRS_A_PRODUCT = 1 << 15  # The one-hot vectors of this many pairs take about 50 MB.
_LOW_SLOTS = 256
_HIGH = 1 << 15  # This is more than the side of any device's part of a tile.

_TILE = (np.float32, int, int, int, int, np.int32, np.int32)
_count_evenly = Kernel("count_evenly", *_TILE, np.int64)
_count_within = Kernel("count_within", *_TILE, np.int32, int, np.int64)
_count_accepted = Kernel("count_accepted", *_TILE, np.float32, int, np.int32, np.int32)

# A binning takes scores and its parameters. It gives each score's bin, or -1 to leave it out.
Binning = Callable[[Array, Any], Array]
# This is a first position, and the counts for each threshold from there on.
_Accepted = tuple[int, Int[np.ndarray, "positions thresholds"]]


def count_evenly(matrix: ScoreMatrix, fingers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts all scores into `BINS` equal bins over [-1, 1].

    Returns the lower edge and the (impostor, genuine) counts of each bin. Rounding can carry a
    cosine just past 1 or -1, so the outer bins reach to 2 and -2.
    """
    edges = np.arange(-BINS // 2, BINS // 2, dtype=np.float32) / (BINS // 2)
    edges[0] = -2.0
    return edges, _count(matrix, fingers, _even_bins, None, BINS)


def count_within(
    matrix: ScoreMatrix, fingers: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Counts the scores inside some disjoint ranges [low, high) into finer bins, in one pass.

    Each range is split into at most `BINS` runs of adjacent floats. The result holds the lower
    edges and the (impostor, genuine) counts for each range.
    """
    low, high = (to_key(np.asarray(edge, np.float32)) for edge in (lows, highs))
    shift = np.array([int((n - 1) // BINS).bit_length() for n in high.astype(np.int64) - low])
    ranges = (low, high, shift.astype(np.int32))
    counts = _count(matrix, fingers, _range_bins, ranges, len(low) * BINS)
    parts = []
    for index in range(len(low)):
        keys = np.arange(int(low[index]), int(high[index]), 1 << int(shift[index]))
        parts.append((from_key(keys), counts[index * BINS :][: len(keys)]))
    return parts


def accepted_by_print(
    matrix: ScoreMatrix, tiles: Iterable[Tile], groups: np.ndarray, thresholds: np.ndarray
) -> Int[np.ndarray, "positions thresholds"]:
    """Counts the pairs of each print with other groups that each threshold accepts.

    `tiles` are the matrix's own, which the caller may look at as they pass. `groups` has a label
    for each of the matrix's positions. NaN is taken for minus infinity.
    """
    count = _accepted_in_c if is_counted_in_c(matrix) else _accepted_on_devices
    counts = np.zeros((len(_padded(groups, matrix)), len(thresholds)), np.int64)
    for start, part in count(matrix, tiles, groups, thresholds):
        counts[start : start + len(part)] += part
    return counts[: matrix.size]


def to_key(scores: Any) -> Any:
    """Maps float32 scores to int32 keys in the same order, with adjacent floats on adjacent keys.

    Both zeros get the key 0. The scores may be a NumPy or a JAX array.
    """
    bits = scores.view(np.int32)
    sign = bits >> 31
    return ((bits & _INT32_MAX) ^ sign) - sign


def from_key(keys: np.ndarray) -> np.ndarray:
    """Converts keys from `to_key` back to float32 scores."""
    return np.abs(keys).astype(np.int32).view(np.float32) * np.sign(keys).astype(np.float32)


def is_counted_in_c(matrix: ScoreMatrix) -> bool:
    """Tells whether the kernels are there, and each tile lies whole in this process's memory."""
    return has_kernels() and matrix.mesh.size == 1 and not on_accelerator(matrix.mesh)


def _count_in_c(
    matrix: ScoreMatrix, fingers: np.ndarray, ranges: tuple[np.ndarray, ...] | None, bins: int
) -> Int[np.ndarray, "bins 2"]:
    """Returns the (impostor, genuine) counts of the even bins, or else of those of some ranges."""
    labels, totals = fingers.astype(np.int32), dict[int, np.ndarray]()
    table = None if ranges is None else np.column_stack(ranges).astype(np.int32)

    def add(tile: Tile) -> None:
        if (thread := threading.get_ident()) not in totals:
            totals[thread] = np.zeros((bins + 1, 2), np.int64)
        if table is None:
            _count_evenly(*_arguments(matrix, tile, labels), totals[thread])
        else:
            _count_within(*_arguments(matrix, tile, labels), table, len(table), totals[thread])

    list(on_threads(add, matrix.tiles()))
    return sum(totals.values(), np.zeros((bins + 1, 2), np.int64))[:bins]


def _accepted_in_c(
    matrix: ScoreMatrix, tiles: Iterable[Tile], groups: np.ndarray, thresholds: np.ndarray
) -> Iterator[_Accepted]:
    labels, levels = groups.astype(np.int32), thresholds.astype(np.float32)

    def count(tile: Tile) -> list[_Accepted]:
        arguments = _arguments(matrix, tile, labels)
        by_row, by_column = (np.zeros((len(levels), side), np.int32) for side in arguments[2:4])
        _count_accepted(*arguments, levels, len(levels), by_row, by_column)
        return [(tile.row, by_row.T), (tile.column, by_column.T)]

    return (part for parts in on_threads(count, tiles) for part in parts)


def _arguments(matrix: ScoreMatrix, tile: Tile, labels: np.ndarray) -> tuple[Any, ...]:
    scores = np.asarray(tile.scores)
    ours = labels[: matrix.rows][tile.row : tile.row + len(scores)]
    theirs = labels[tile.column : tile.column + scores.shape[1]]
    return scores, scores.shape[1], len(ours), len(theirs), tile.row - tile.column, ours, theirs


def _accepted_on_devices(
    matrix: ScoreMatrix, tiles: Iterable[Tile], groups: np.ndarray, thresholds: np.ndarray
) -> Iterator[_Accepted]:
    couples = np.resize(thresholds.astype(np.float32), (-(-len(thresholds) // 2), 2))
    labels, levels = put((_padded(groups, matrix), couples), replicated(matrix.mesh))
    for row, column, scores in tiles:
        place = row, column, matrix.rows
        across, down = fetch(_accepted_in(scores, labels, place, levels, matrix.mesh))
        for start, sums in ((row, across[None]), (column, down)):
            both = np.stack(np.divmod(sums, _HIGH), -1).sum(0)
            yield start, both.reshape(len(both), -1)[:, : len(thresholds)]


def _padded(labels: np.ndarray, matrix: ScoreMatrix) -> np.ndarray:
    size = matrix.size + max(matrix.tile_rows, matrix.tile_columns)
    return pad_rows(np.asarray(labels, np.int32), size, _PADDING)


def _even_bins(scores: Array, _: None) -> Array:
    # Scaling by a power of two is exact, so no score lands on the wrong side of an edge.
    return jnp.clip(jnp.floor(scores * (BINS // 2)).astype(jnp.int32) + BINS // 2, 0, BINS - 1)


def _range_bins(scores: Array, ranges: tuple[Array, Array, Array]) -> Array:
    keys = to_key(scores)
    bins = jnp.full(keys.shape, -1)
    for index, (low, high, shift) in enumerate(zip(*ranges, strict=True)):
        inside = (keys >= low) & (keys < high)
        bins = jnp.where(inside, index * BINS + ((keys - low) >> shift), bins)
    return bins


def _count(
    matrix: ScoreMatrix, fingers: np.ndarray, binning: Binning, parameters: Any, bins: int
) -> np.ndarray:
    """Goes over all tiles of the matrix, and returns the (impostor, genuine) counts of each bin."""
    if is_counted_in_c(matrix):
        return _count_in_c(matrix, fingers, parameters, bins)
    mesh = matrix.mesh
    labels, parameters = put((_padded(fingers, matrix), parameters), replicated(mesh))
    tiles_per_flush = _INT32_MAX // (matrix.tile_rows // mesh.size * matrix.tile_columns)
    by_matmul = platform_of(mesh) == "tpu"

    def zeros() -> Array:
        return put(np.zeros((mesh.size, 2 * bins), np.int32), by_rows(mesh))

    total = np.zeros(2 * bins, np.int64)
    counts = zeros()
    for done, (row, column, scores) in enumerate(matrix.tiles(), start=1):
        slots = _slots_of(scores, labels, row, column, matrix.rows, parameters, binning)
        # Waiting for the previous tile keeps unfinished tiles from piling up in memory.
        counts = _add_tile(counts.block_until_ready(), slots, mesh, by_matmul)
        if done % tiles_per_flush == 0:
            total += fetch(counts).sum(0, dtype=np.int64)
            counts = zeros()
    return (total + fetch(counts).sum(0, dtype=np.int64)).reshape(bins, 2)


@functools.partial(jax.jit, static_argnames="binning")
def _slots_of(
    scores: Float[Array, "rows columns"],
    labels: Int[Array, " prints"],
    row: int,
    column: int,
    rows: int,
    parameters: Any,
    binning: Binning,
) -> Int[Array, "rows columns"]:
    """Returns the index of the counter for each pair, or a negative number if it is not counted.

    This is compiled apart from the counting, because a CPU takes three times as long over the two
    in one program.
    """
    counted, same = _pairs_in(scores, labels, row, column, rows)
    return jnp.where(counted & ~jnp.isnan(scores), 2 * binning(scores, parameters) + same, -1)


def _pairs_in(
    scores: Array, labels: Array, row: int, column: int, rows: int
) -> tuple[Array, Array]:
    """Tells which entries of a tile are pairs of the matrix, and which have equal labels."""
    height, width = scores.shape
    ours = jax.lax.dynamic_slice_in_dim(labels, row, height)[:, None]
    theirs = jax.lax.dynamic_slice_in_dim(labels, column, width)
    down = row + jnp.arange(height)[:, None]
    is_pair = (down < column + jnp.arange(width)) & (down < rows) & (theirs != _PADDING)
    return is_pair, ours == theirs


@functools.partial(jax.jit, static_argnames="mesh")
def _accepted_in(
    scores: Float[Array, "rows columns"],
    groups: Int[Array, " prints"],
    place: tuple[int, int, int],
    thresholds: Float[Array, "couples 2"],
    mesh: Mesh,
) -> tuple[Int[Array, "rows couples"], Int[Array, "devices columns couples"]]:
    """Counts the accepted pairs across groups in each row and each column of a tile.

    One sum holds the counts of two thresholds, of which the first is multiplied by `_HIGH`.
    """
    counted, one_group = _pairs_in(scores, groups, *place)

    def count(scores: Array, thresholds: Array) -> tuple[Array, Array]:
        packed = [_HIGH * (scores >= high) + (scores >= low) for high, low in thresholds]
        by_row, by_column = (jnp.stack([one.sum(axis) for one in packed], 1) for axis in (1, 0))
        return by_row, by_column[None]

    split = jax.P(ROWS)
    return jax.shard_map(count, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)(
        jnp.where(counted & ~one_group, jnp.fmax(scores, -jnp.inf), jnp.nan), thresholds
    )


@functools.partial(jax.jit, static_argnames=("mesh", "by_matmul"), donate_argnames="counts")
def _add_tile(
    counts: Int[Array, "devices slots"],
    slots: Int[Array, "rows columns"],
    mesh: Mesh,
    by_matmul: bool = False,
) -> Int[Array, "devices slots"]:
    """Adds a tile to the counts. Each device has its own histogram, so nothing is communicated."""

    def add(counts: Array, slots: Array) -> Array:
        if by_matmul:
            return _add_by_matmul(counts[0], slots.ravel())[None]
        return counts[0].at[slots.ravel()].add(1, mode="drop", wrap_negative_indices=False)[None]

    split = jax.P(ROWS)
    return jax.shard_map(add, mesh=mesh, in_specs=(split, split), out_specs=split)(counts, slots)


def _add_by_matmul(counts: Int[Array, " slots"], slots: Int[Array, " pairs"]) -> Array:
    """Counts without a scatter, which a TPU would work through one pair at a time.

    A slot is split into a high and a low digit. The product of the two digits' one-hot vectors
    is the table of counts. It is exact, since they hold 0 or 1 and the sums are float32.
    """

    def add(counts: Array, part: Array) -> tuple[Array, None]:
        high = jax.nn.one_hot(part // _LOW_SLOTS, len(counts) // _LOW_SLOTS, dtype=jnp.bfloat16)
        low = jax.nn.one_hot(part % _LOW_SLOTS, _LOW_SLOTS, dtype=jnp.bfloat16)
        table = jnp.einsum("ph,pl->hl", high, low, preferred_element_type=jnp.float32)
        return counts + table.ravel().astype(counts.dtype), None

    at_once = min(len(slots), _PAIRS_A_PRODUCT)
    parts = jnp.pad(slots, (0, -len(slots) % at_once), constant_values=-1).reshape(-1, at_once)
    return jax.lax.scan(add, counts, parts)[0]
