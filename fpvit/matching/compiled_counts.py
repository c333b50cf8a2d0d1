"""Counts the scores of a matrix with the C kernels, which on a CPU are far quicker than XLA's.

The scores themselves still come from JAX. histogram.py says what is counted.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from fpvit.matching.scores import ScoreMatrix, Tile
from fpvit.native.library import Kernel, has_kernels
from fpvit.parallel.mesh import on_accelerator
from fpvit.workers import on_threads

_TILE = (np.float32, int, int, int, int, np.int32, np.int32)
_count_evenly = Kernel("count_evenly", *_TILE, np.int64)
_count_within = Kernel("count_within", *_TILE, np.int32, int, np.int64)
_count_accepted = Kernel("count_accepted", *_TILE, np.float32, int, np.int32, np.int32)


def can_count(matrix: ScoreMatrix) -> bool:
    """Tells whether the kernels are there, and each tile lies whole in this process's memory."""
    return has_kernels() and matrix.mesh.size == 1 and not on_accelerator(matrix.mesh)


def count_bins(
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


def count_accepted(
    matrix: ScoreMatrix, tiles: Iterable[Tile], groups: np.ndarray, thresholds: np.ndarray
) -> Iterator[tuple[int, Int[np.ndarray, "positions thresholds"]]]:
    """Yields a first position and the counts from there on, for each tile's rows and columns."""
    labels, levels = groups.astype(np.int32), thresholds.astype(np.float32)

    def count(tile: Tile) -> list[tuple[int, np.ndarray]]:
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
