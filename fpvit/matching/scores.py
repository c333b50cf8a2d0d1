"""Computes cosines on the devices, for more pairs than one matrix could hold.

`ScoreMatrix` walks over all pairs in tiles, `best_keys` finds the best entries of a gallery that is
read in blocks, and `search_embeddings` ranks the mate of each probe.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from fpvit.base import hosts
from fpvit.base.mesh import (
    ROWS,
    by_rows,
    fetch,
    on_accelerator,
    pad_rows,
    put,
    replicated,
    round_up,
    rows_at_once,
)
from fpvit.base.storage import MayReplace, atomic
from fpvit.matching.sketches import MOST_PROBES

# A CPU does best when a tile stays in its cache, an accelerator when launches are few.
_CPU_TILE, _ACCELERATOR_TILE = 1024, 4096
_FEW_PROBES, _FEWEST_KEPT = 8, 16
_SCORES_PER_DEVICE = 1 << 22


class Tile(NamedTuple):
    """A tile is the block of scores from (row, column) on, padded past the last embedding."""

    row: int
    column: int
    scores: Float[Array, "rows columns"]


@functools.partial(jax.jit, static_argnames="bits")
def cosine_scores(
    rows: Float[Array, "rows width"], columns: Float[Array, "columns width"], bits: bool = False
) -> Float[Array, "rows columns"]:
    """Returns the dot product of each unit vector in `rows` with each one in `columns`.

    With `bits`, only the signs count, and the score is 1 - 2 * Hamming distance / width.
    """
    return _products("id,jd->ij", rows, columns, bits)


def listed_scores(
    embeddings: Float[np.ndarray, "prints width"],
    first: Int[np.ndarray, " pairs"],
    second: Int[np.ndarray, " pairs"],
    bits: bool = False,
) -> Float[np.ndarray, " pairs"]:
    """Scores only the listed pairs of rows, as `cosine_scores` would."""
    parts = []
    for start in range(0, len(first), _CPU_TILE):
        sides = (embeddings[side[start : start + _CPU_TILE]] for side in (first, second))
        parts.append(np.array(_row_scores(*(pad_rows(side, _CPU_TILE) for side in sides), bits)))
    return np.concatenate(parts)[: len(first)]


@functools.partial(jax.jit, static_argnames="bits")
def _row_scores(first: Array, second: Array, bits: bool) -> Array:
    return _products("id,id->i", first, second, bits)


def _products(pattern: str, first: Array, second: Array, bits: bool) -> Array:
    if bits:
        # Sums of ones are exact, so codes at the same distance tie. A failed print stays NaN.
        first, second = (jnp.where(side <= 0, -1, jnp.sign(side)) for side in (first, second))
    # The default precision of TPUs and GPUs would move thresholds.
    products = jnp.einsum(pattern, first, second, precision=jax.lax.Precision.HIGHEST)
    return products * (1 / first.shape[1]) if bits else products


class ScoreMatrix:
    """Holds unit vectors split across the devices, and computes their scores on demand.

    Every walk over the tiles runs the same compiled product, so a pair always gets the same bits.

    The matrix covers every pair of the embeddings at the positions `rows`, which are all by
    default. With `columns`, it covers each of the rows against each of those. `positions` lists
    the rows and then any columns, and a tile's corner is a place in that list. A CPU keeps up to
    `kept_bytes` of tiles for later walks.
    """

    def __init__(
        self,
        embeddings: Float[np.ndarray, "prints width"],
        mesh: Mesh,
        tile: int | None = None,
        *,
        rows: Int[np.ndarray, " rows"] | None = None,
        columns: Int[np.ndarray, " columns"] | None = None,
        bits: bool = False,
        kept_bytes: int = 0,
    ) -> None:
        tile = tile or (_ACCELERATOR_TILE if on_accelerator(mesh) else _CPU_TILE)
        rows = np.arange(len(embeddings)) if rows is None else rows
        self.mesh, self._bits = mesh, bits
        self.positions = rows if columns is None else np.append(rows, columns)
        self.size, self.rows = len(self.positions), len(rows)
        self._first_column = 0 if columns is None else len(rows)
        self._embeddings = np.asarray(embeddings, np.float32)
        self.tile_rows = min(tile * mesh.size, round_up(max(self.rows, 1), mesh.size))
        self.tile_columns = min(tile, max(self.size - self._first_column, 1))
        self._kept: dict[tuple[int, int], Array] = {}
        tile_bytes = 4 * self.tile_rows * self.tile_columns
        self._most_kept = 0 if on_accelerator(mesh) else kept_bytes // tile_bytes
        self._row_blocks = {
            row: put(self._block(row, self.tile_rows), by_rows(mesh))
            for row in range(0, self.rows, self.tile_rows)
        }

    def _block(self, start: int, count: int) -> np.ndarray:
        return pad_rows(self._embeddings[self.positions[start : start + count]], count)

    def tiles(self, is_wanted: Callable[[int, int], bool] | None = None) -> Iterator[Tile]:
        """Yields the tiles that cover the pairs. `is_wanted` can skip some by their corners."""
        for column in range(self._first_column, self.size, self.tile_columns):
            columns = None
            for row, rows in self._row_blocks.items():
                if row < column + self.tile_columns and (not is_wanted or is_wanted(row, column)):
                    if (scores := self._kept.get((row, column))) is None:
                        if columns is None:
                            block = self._block(column, self.tile_columns)
                            columns = put(block, replicated(self.mesh))
                        scores = cosine_scores(rows, columns, self._bits)
                        if len(self._kept) < self._most_kept:
                            self._kept[row, column] = scores
                    yield Tile(row, column, scores)

    def pairs_in(
        self, tile: Tile, keep: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray | bool]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns both positions and the score of some pairs of a tile. NaN becomes minus infinity.

        `keep` gets a column of first positions, a row of second ones and their scores.
        """
        rows = np.arange(tile.row, min(tile.row + self.tile_rows, self.rows))
        columns = np.arange(tile.column, min(tile.column + self.tile_columns, self.size))
        scores = fetch(tile.scores)[: len(rows), : len(columns)]
        first, second = (self.positions[side].astype(np.int32) for side in (rows, columns))
        kept = np.broadcast_to(keep(first[:, None], second, scores), scores.shape)
        down, across = np.divmod(np.flatnonzero(kept), len(columns))
        is_pair = rows[down] < columns[across]
        down, across = down[is_pair], across[is_pair]
        return first[down], second[across], np.fmax(scores[down, across], -np.inf)

    def save(
        self, path: Path, positions: np.ndarray, size: int, may_replace: MayReplace | None = None
    ) -> None:
        """Writes a symmetric size x size .npy file, with embedding i at `positions[i]`.

        The rows and columns left over belong to prints that failed, and hold minus infinity.
        """
        if not hosts.is_writer():
            for tile in self.tiles():
                fetch(tile.scores)  # The writer needs this host's rows.
            return
        absent = np.setdiff1d(np.arange(size), positions)
        with atomic(path, may_replace=may_replace) as scratch:
            np.lib.format.open_memmap(scratch, "w+", np.float32, (size, size))
            for row, column, block in self.tiles():
                rows = positions[row : row + self.tile_rows]
                columns = positions[column : column + self.tile_columns]
                scores = fetch(block)[: len(rows), : len(columns)]
                # The file is mapped anew for each tile, so that written pages leave this process's
                # memory.
                matrix = np.load(scratch, "r+")
                _write_mirrored(matrix, rows, columns, scores)
            for position in absent:
                matrix = np.load(scratch, "r+")
                matrix[position] = matrix[:, position] = -np.inf


def _write_mirrored(
    matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray
) -> None:
    """Writes a tile and its mirror image into the matrix.

    Only scores on or above the diagonal are used, because they are the ones that the metrics count.
    """
    upper = rows[:, None] <= columns
    above, below = np.ix_(rows, columns), np.ix_(columns, rows)
    matrix[above] = scores if upper.all() else np.where(upper, scores, matrix[above])
    matrix[below] = scores.T if upper.all() else np.where(upper.T, scores.T, matrix[below])


class Block(NamedTuple):
    """A block holds gallery entries, split across the devices. Padding has the key -1."""

    vectors: Float[Array, "entries width"]
    keys: Int[Array, " entries"]


def block_size(mesh: Mesh) -> int:
    """Returns the number of gallery entries in one block on these devices."""
    return rows_at_once(mesh, on_cpu=4096, on_each_accelerator=16_384)


def make_block(vectors: np.ndarray, keys: np.ndarray, mesh: Mesh) -> Block:
    """Pads vectors and their keys to a whole block, and places it on the devices."""
    size = block_size(mesh)
    padded = Block(pad_rows(vectors, size), pad_rows(keys.astype(np.int32), size, -1))  # type: ignore[arg-type]
    return jax.device_put(padded, by_rows(mesh))


def best_keys(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[Block], k: int, mesh: Mesh
) -> Int[np.ndarray, "probes k"]:
    """Returns the keys of each probe's `k` best entries in order, and -1 if there are too few.

    Keys must ascend through the blocks, and among equal scores the lower key comes first. Each
    device keeps the best of its own entries, so nothing passes between devices until the end.
    Shapes are rounded up, so that few programs are compiled.
    """
    rows = _FEW_PROBES if len(probes) <= _FEW_PROBES else MOST_PROBES
    shape = (mesh.size, rows, max(_FEWEST_KEPT, 1 << (k - 1).bit_length()))
    empty = np.full(shape, -np.inf, np.float32), np.full(shape, -1, np.int32)
    best = jax.device_put(empty, by_rows(mesh))
    padded = jax.device_put(pad_rows(probes, rows), replicated(mesh))
    for block in blocks:
        # One block is scored while the next is read. Without this wait, queued blocks would fill
        # the memory.
        best = _merge(jax.block_until_ready(best), padded, block, mesh)
    scores, keys = (np.concatenate(part, axis=1)[: len(probes)] for part in jax.device_get(best))
    return np.take_along_axis(keys, np.lexsort((keys, -scores))[:, :k], 1)


@functools.partial(jax.jit, static_argnums=3)
def _merge(
    best: tuple[Array, Array], probes: Array, block: Block, mesh: Mesh
) -> tuple[Array, Array]:
    """Scores one block, and merges the scores into the best that each device has so far."""

    def on_one_device(
        best: tuple[Array, Array], probes: Array, block: Block
    ) -> tuple[Array, Array]:
        (scores,), (keys,) = best
        k = scores.shape[1]
        new = jnp.where(block.keys >= 0, cosine_scores(probes, block.vectors), -jnp.inf)
        scores, chosen = jax.lax.top_k(jnp.concatenate([scores, new], axis=1), k)
        earlier = jnp.take_along_axis(keys, jnp.minimum(chosen, k - 1), axis=1)
        return scores[None], jnp.where(chosen < k, earlier, block.keys[chosen - k])[None]

    split = jax.P(ROWS)
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(split, jax.P(), split), out_specs=split
    )(best, probes, block)


class MateRanks(NamedTuple):
    """This tuple says how each probe's mate, the gallery print of the same finger, was ranked.

    The watchlist is the part of the gallery that open-set search uses.
    """

    mate_score: Any
    rivals: Any  # This counts the other gallery entries that score at least as high as the mate.
    best_other_on_watchlist: Any


def rank_mates(scores: Any, mates: Any, on_watchlist: Any) -> MateRanks:
    """Reduces a probes x gallery matrix of scores to the ranks of the mates, in NumPy or JAX.

    `mates` holds the position of each probe's mate in the gallery, or -1 if it has none.
    """
    xp = scores.__array_namespace__()
    others = mates[:, None] != xp.arange(scores.shape[1])
    mate_score = xp.take_along_axis(scores, mates[:, None], axis=1)
    return MateRanks(
        mate_score[:, 0],
        xp.sum(others & (scores >= mate_score), axis=1),
        xp.max(xp.where(others & on_watchlist, scores, -xp.inf), axis=1),
    )


def best_of_layers(scores: Any, layers: tuple[int, ...]) -> Any:
    """Reduces scores against several prints of each finger to the best for each finger.

    The columns come in layers of these sizes. Layer k has print k of each finger that has so many,
    and the fingers with the most prints come first. That needs no scatter.
    """
    if not layers:
        return scores
    xp, best, start = scores.__array_namespace__(), scores[:, : layers[0]], layers[0]
    for size in layers[1:]:
        better = xp.maximum(best[:, :size], scores[:, start : start + size])
        best, start = xp.concat([better, best[:, size:]], axis=1), start + size
    return best


def search_embeddings(
    embeddings: Float[np.ndarray, "prints width"],
    probes: Int[np.ndarray, " probes"],
    gallery: Int[np.ndarray, " gallery"],
    mates: Int[np.ndarray, " probes"],
    on_watchlist: Bool[np.ndarray, " gallery"],
    mesh: Mesh,
    layers: tuple[int, ...] = (),
    bits: bool = False,
) -> MateRanks:
    """Searches the gallery for each probe, in blocks of probes that are split across the devices.

    `probes` and `gallery` are row numbers in `embeddings`, and `mates` are positions in `gallery`.
    `layers` is as for `best_of_layers`, and `bits` as for `cosine_scores`.
    """
    most = max(8, _SCORES_PER_DEVICE // len(gallery)) * mesh.size
    # Blocks of equal size leave the least padding.
    block = round_up(math.ceil(len(probes) / math.ceil(len(probes) / most)), mesh.size)
    enrolled = put((embeddings[gallery], on_watchlist), replicated(mesh))
    parts = []
    for start in range(0, len(probes), block):
        rows = (embeddings[probes[start : start + block]], mates[start : start + block])
        padded = put([pad_rows(array, block) for array in rows], by_rows(mesh))
        parts.append(fetch(_search_block(*padded, *enrolled, layers, bits)))
    return MateRanks(*(np.concatenate(part)[: len(probes)] for part in zip(*parts, strict=True)))


@functools.partial(jax.jit, static_argnames=("layers", "bits"))
def _search_block(
    probes: Array,
    mates: Array,
    gallery: Array,
    on_watchlist: Array,
    layers: tuple[int, ...],
    bits: bool,
) -> MateRanks:
    # A print that failed is a row of NaN.
    scores = jnp.fmax(cosine_scores(probes, gallery, bits), -np.inf)
    return rank_mates(best_of_layers(scores, layers), mates, on_watchlist)
