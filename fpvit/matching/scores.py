"""Computes the cosine scores of all pairs of embeddings, one tile of the matrix at a time."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from fpvit.files.storage import atomic
from fpvit.parallel import hosts
from fpvit.parallel.mesh import by_rows, fetch, on_accelerator, pad_rows, put, replicated, round_up

# A CPU does best when a tile stays in its cache, an accelerator when launches are few.
_CPU_TILE = 1024
_ACCELERATOR_TILE = 4096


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

    def save(self, path: Path, positions: np.ndarray, size: int) -> None:
        """Writes a symmetric size x size .npy file, with embedding i at `positions[i]`.

        The rows and columns left over belong to prints that failed, and hold minus infinity.
        """
        if not hosts.is_writer():
            for tile in self.tiles():
                fetch(tile.scores)  # The writer needs this host's rows.
            return
        absent = np.setdiff1d(np.arange(size), positions)
        with atomic(path) as scratch:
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
