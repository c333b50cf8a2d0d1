"""Shortlists the gallery entries whose search codes are nearest to each probe, on a CPU."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fpvit.matching.search_codes import CODE_BYTES, GROUP, CodeBlock, tables_for
from fpvit.native.library import Kernel, has_kernels
from fpvit.workers import on_threads

MOST_PROBES = 256  # One pass over a gallery takes at most this many probes, by any kernel.
# An entry of a heap is a distance followed by a key, so that equal distances are in a fixed order.
_KEY_BITS, _EMPTY = 48, np.iinfo(np.uint64).max
_scan_codes = Kernel("scan_codes", np.uint8, np.int64, int, np.uint8, int, np.uint64, int)


class Estimated(NamedTuple):
    """This shortlist holds one probe's nearest entries, with the highest estimate first."""

    cosines: Float[np.ndarray, " entries"]
    keys: Int[np.ndarray, " entries"]


def nearest_codes(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[CodeBlock], k: int
) -> list[Estimated]:
    """Finds the `k` entries that have the highest estimated cosines with each probe."""
    tables, empty = tables_for(probes), np.full((len(probes), k), _EMPTY, np.uint64)
    scan = _scan_compiled if has_kernels() else _scan_in_numpy
    heaps: dict[int, np.ndarray] = {}  # Each thread has its own.

    def add(block: CodeBlock) -> None:
        if (thread := threading.get_ident()) not in heaps:
            heaps[thread] = empty.copy()
        scan(block, tables.entries, heaps[thread])

    list(on_threads(add, blocks))
    best = np.sort(np.hstack([*heaps.values()] or [empty]), axis=1)[:, :k]
    best = best[:, best[0] != _EMPTY]
    distances, keys = (part.astype(np.int64) for part in np.divmod(best, 1 << _KEY_BITS))
    return list(map(Estimated, tables.cosines(distances), keys))


def _scan_compiled(block: CodeBlock, tables: np.ndarray, heaps: np.ndarray) -> None:
    assert block.codes.size == CODE_BYTES * len(block.keys) and not len(block.keys) % GROUP
    _scan_codes(*block, len(block.keys), tables, len(tables), heaps, heaps.shape[1])


def _scan_in_numpy(block: CodeBlock, tables: np.ndarray, heaps: np.ndarray) -> None:
    used, k = block.keys != 0, heaps.shape[1]
    by_byte = block.codes.swapaxes(0, 1).reshape(CODE_BYTES, -1).astype(np.intp)
    # Each value of a byte gets a row with its distance from every probe.
    rows = tables[:, ::2, :, None].astype(np.uint16) + tables[:, 1::2, None]
    rows = np.ascontiguousarray(rows.reshape(len(tables), CODE_BYTES, 256).transpose(1, 2, 0))
    distances = np.zeros((len(used), len(tables)), np.uint16)
    for own, values in zip(rows, by_byte, strict=True):
        distances += own.take(values, axis=0)
    entries = distances[used].T.astype(np.uint64) << _KEY_BITS | block.keys[used].astype(np.uint64)
    heaps[:] = np.partition(np.hstack([heaps, entries]), k - 1, axis=1)[:, :k]
