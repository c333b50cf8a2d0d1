"""Ranks a gallery by scoring all its vectors: in NumPy on a CPU, and in JAX on an accelerator."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

from fpvit.gallery.hits import ExactScores, Hit
from fpvit.gallery.resident import Resident
from fpvit.gallery.store import Store

_HOST_BLOCK = 4096
# Scores are compared in steps of this size, so that equal vectors tie however a product rounds.
_STEP, _KEY_BITS = 2.0**-20, 40


class FullScanRanker:
    """Streams the vectors from the file, and keeps in memory those that fit."""

    def __init__(self, width: int, on_devices: bool) -> None:
        self.vectors: Resident[Any] = Resident(lambda *read: read, _HOST_BLOCK, width)
        self._best_keys: Callable[[np.ndarray, Iterable[Any], int], np.ndarray] = _best_on_host
        if on_devices:
            from fpvit.matching.top_k import block_size, make_block, top_k
            from fpvit.parallel.mesh import local_mesh

            mesh = local_mesh()
            self.vectors = Resident(
                functools.partial(make_block, mesh=mesh), block_size(mesh), width
            )
            self._best_keys = lambda probes, blocks, k: top_k(probes, blocks, k, mesh).keys

    def best(self, store: Store, probes: np.ndarray, ids: int, room: int) -> list[list[Hit]]:
        """Ranks for each probe, and keeps up to `room` bytes of vectors for the next time."""
        size, k, found = store.state().size, 2 * ids, dict[int, list[Hit]]()
        # An id can have any number of prints, so the best k prints may hold too few ids.
        while waiting := [index for index in range(len(probes)) if index not in found]:
            k = max(1, min(k, size))
            best = self._best_keys(probes[waiting], self.vectors.blocks(store, room // 4), k)
            scores = ExactScores(store, probes, ids)
            scores.add({index: keys[keys > 0] for index, keys in zip(waiting, best, strict=True)})
            for index in waiting:
                if len(hits := scores.best(index)) == ids or k >= size:
                    found[index] = hits
            k *= 8
        return [found[index] for index in range(len(probes))]


def _best_on_host(
    probes: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int
) -> Int[np.ndarray, "probes k"]:
    """Returns the keys of each probe's `k` best entries in no order. The lower key wins a tie."""
    best = np.empty((len(probes), 0), np.int64)
    for vectors, keys in blocks:
        entries = ((2 - probes @ vectors.T) / _STEP).astype(np.int64) << _KEY_BITS | keys
        best = np.hstack([best, entries])
        best = np.partition(best, min(k, best.shape[1]) - 1, axis=1)[:, :k]
    return best & (1 << _KEY_BITS) - 1
