"""Computes the cosine scores of all pairs of embeddings, one tile of the matrix at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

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


@jax.jit
def cosine_scores(
    rows: Float[Array, "rows width"], columns: Float[Array, "columns width"]
) -> Float[Array, "rows columns"]:
    """Returns the dot product of each unit vector in `rows` with each one in `columns`."""
    # The default precision of TPUs and GPUs would move thresholds.
    return jnp.einsum("id,jd->ij", rows, columns, precision=jax.lax.Precision.HIGHEST)


class ScoreMatrix:
    """Holds unit vectors split across the devices, and computes their scores on demand.

    Every walk over the tiles runs the same compiled product, so a pair always gets the same bits.
    """

    def __init__(
        self, embeddings: Float[np.ndarray, "prints width"], mesh: Mesh, tile: int | None = None
    ) -> None:
        tile = tile or (_ACCELERATOR_TILE if on_accelerator(mesh) else _CPU_TILE)
        self.mesh = mesh
        self.size = len(embeddings)
        self._embeddings = np.asarray(embeddings, np.float32)
        self.tile_rows = min(tile * mesh.size, round_up(max(self.size, 1), mesh.size))
        self.tile_columns = min(tile, max(self.size, 1))
        self._row_blocks = {
            row: put(self._block(row, self.tile_rows), by_rows(mesh))
            for row in range(0, self.size, self.tile_rows)
        }

    def _block(self, start: int, count: int) -> np.ndarray:
        return pad_rows(self._embeddings[start : start + count], count)

    def tiles(self) -> Iterator[Tile]:
        """Yields the tiles that cover the diagonal and everything above it."""
        for column in range(0, self.size, self.tile_columns):
            columns = put(self._block(column, self.tile_columns), replicated(self.mesh))
            for row, rows in self._row_blocks.items():
                if row < column + self.tile_columns:
                    yield Tile(row, column, cosine_scores(rows, columns))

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
