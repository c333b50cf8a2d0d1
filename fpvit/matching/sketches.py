"""Shortlists a large gallery by sketches, which estimate cosines from 128 bytes for each entry.

A sketch holds the signs of an embedding after a fixed, pseudo-random rotation. The rotation spreads
any vector evenly over its values. So whatever a model's embeddings are like, the product of a
rotated probe with those signs gives their cosine with an error of about `ERROR`. The probe itself
is not reduced to signs, which nearly halves the error of a Hamming distance.

Galleries store sketches, so a change to the rotation or the layout needs a new format version.
This module needs no JAX.
"""

import functools
import hashlib
import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from fpvit.base.native.library import Kernel, has_kernels
from fpvit.base.workers import on_threads

WIDTH = 1024  # Only embeddings of this width have sketches.
SKETCH_BYTES = WIDTH // 8
GROUP = 32  # Sketches lie in groups of this many: all their first bytes, then all their second.
ERROR = math.sqrt((math.pi / 2 - 1) / WIDTH)  # This is a standard deviation, of 0.024.
MOST_PROBES = 256  # One pass over a gallery takes at most this many probes, by any kernel.

_SIDE, _ROUNDS = 32, 3
_LARGEST_ENTRY = 31  # The C kernel adds eight entries of a table in one byte.
# An entry of a heap is a distance followed by a key, so that equal distances are in a fixed order.
_KEY_BITS, _EMPTY = 48, np.iinfo(np.uint64).max
_scan_kernel = Kernel("scan_codes", np.uint8, np.int64, int, np.uint8, int, np.uint64, int)

Sketches = UInt8[np.ndarray, "entries bytes"]


class SketchBlock(NamedTuple):
    """A block holds the sketches of gallery entries and their keys. Padding has the key 0."""

    groups: UInt8[np.ndarray, "groups bytes group"]
    keys: Int[np.ndarray, " entries"]

    @classmethod
    def of(cls, sketches: Sketches, keys: np.ndarray) -> "SketchBlock":
        """Pads sketches to whole groups, and lays them out as the kernel reads them."""
        missing = -len(keys) % GROUP
        groups = np.pad(sketches, [(0, missing), (0, 0)]).reshape(-1, GROUP, SKETCH_BYTES)
        return cls(groups.swapaxes(1, 2).copy(), np.pad(keys, (0, missing)).astype(np.int64))

    def rows(self) -> tuple[Sketches, np.ndarray]:
        """Returns what `of` was given."""
        used = self.keys != 0
        return self.groups.swapaxes(1, 2).reshape(-1, SKETCH_BYTES)[used], self.keys[used]


class Shortlist(NamedTuple):
    """A shortlist holds one probe's nearest entries, with the highest estimated cosine first."""

    cosines: Float[np.ndarray, " entries"]
    keys: Int[np.ndarray, " entries"]


class Tables(NamedTuple):
    """Tables give a sketch's distance from each probe, as a sum with one entry for each four bits.

    An entry adds up the sizes of the probe's values whose signs differ from those bits.
    """

    entries: UInt8[np.ndarray, "probes nibbles 16"]
    highest: Float[np.ndarray, "probes 1"]  # This is the estimate at a distance of 0.
    step: Float[np.ndarray, "probes 1"]  # The estimate falls by this for each unit of distance.

    def cosines(self, distances: Int[np.ndarray, "probes entries"]) -> np.ndarray:
        """Estimates the cosines that some distances stand for."""
        return self.highest - self.step * distances


def sketches_of(vectors: Float[np.ndarray, "entries width"]) -> Sketches:
    """Returns the sketch of each vector, with the first value in the highest bit of a byte."""
    return np.packbits(_rotated(vectors) > 0, axis=1)


def shortlists(
    probes: Float[np.ndarray, "probes width"], blocks: Iterable[SketchBlock], k: int
) -> list[Shortlist]:
    """Finds the `k` entries that have the highest estimated cosines with each probe."""
    tables, empty = tables_for(probes), np.full((len(probes), k), _EMPTY, np.uint64)
    scan = _scan_compiled if has_kernels() else _scan_in_numpy
    heaps: dict[int, np.ndarray] = {}  # Each thread has its own.

    def add(block: SketchBlock) -> None:
        if (thread := threading.get_ident()) not in heaps:
            heaps[thread] = empty.copy()
        scan(block, tables.entries, heaps[thread])

    list(on_threads(add, blocks))
    best = np.sort(np.hstack([*heaps.values()] or [empty]), axis=1)[:, :k]
    best = best[:, best[0] != _EMPTY]
    distances, keys = (part.astype(np.int64) for part in np.divmod(best, 1 << _KEY_BITS))
    return list(map(Shortlist, tables.cosines(distances), keys))


def tables_for(probes: Float[np.ndarray, "probes width"]) -> Tables:
    """Makes the tables of some unit vectors."""
    values = _rotated(probes).reshape(len(probes), -1, 4)
    sizes = np.abs(values).sum(2, keepdims=True)
    signs = (np.arange(16) >> np.arange(3, -1, -1)[:, None] & 1).astype(np.float32) * 2 - 1
    unit = sizes.max(1) / _LARGEST_ENTRY
    entries = np.rint((sizes - values @ signs) / (2 * unit[..., None])).astype(np.uint8)
    # The product of a unit vector with its own signs is close to this.
    own = math.sqrt(2 / math.pi * WIDTH)
    return Tables(entries, sizes.sum(1) / own, 2 * unit / own)


def _rotated(vectors: Float[np.ndarray, "entries width"]) -> Float[np.ndarray, "entries width"]:
    """Flips fixed signs and applies a Hadamard matrix, three times over."""
    flips, hadamard = _rotation()
    squares = vectors.reshape(len(vectors), _SIDE, _SIDE)
    for signs in flips:
        squares = hadamard @ (squares * signs) @ hadamard
    return squares.reshape(vectors.shape)


@functools.cache
def _rotation() -> tuple[np.ndarray, np.ndarray]:
    # NumPy does not promise that its random numbers stay the same, and a hash function does.
    noise = hashlib.shake_128(b"fpvit search codes").digest(_ROUNDS * SKETCH_BYTES)
    bits = np.unpackbits(np.frombuffer(noise, np.uint8)).reshape(_ROUNDS, _SIDE, _SIDE)
    hadamard = (-1.0) ** np.bitwise_count(np.arange(_SIDE)[:, None] & np.arange(_SIDE))
    return 1 - 2 * bits.astype(np.float32), (hadamard / math.sqrt(_SIDE)).astype(np.float32)


def _scan_compiled(block: SketchBlock, tables: np.ndarray, heaps: np.ndarray) -> None:
    assert block.groups.size == SKETCH_BYTES * len(block.keys) and not len(block.keys) % GROUP
    _scan_kernel(*block, len(block.keys), tables, len(tables), heaps, heaps.shape[1])


def _scan_in_numpy(block: SketchBlock, tables: np.ndarray, heaps: np.ndarray) -> None:
    used, k = block.keys != 0, heaps.shape[1]
    by_byte = block.groups.swapaxes(0, 1).reshape(SKETCH_BYTES, -1).astype(np.intp)
    # Each value of a byte gets a row with its distance from every probe.
    rows = tables[:, ::2, :, None].astype(np.uint16) + tables[:, 1::2, None]
    rows = np.ascontiguousarray(rows.reshape(len(tables), SKETCH_BYTES, 256).transpose(1, 2, 0))
    distances = np.zeros((len(used), len(tables)), np.uint16)
    for own, values in zip(rows, by_byte, strict=True):
        distances += own.take(values, axis=0)
    entries = distances[used].T.astype(np.uint64) << _KEY_BITS | block.keys[used].astype(np.uint64)
    heaps[:] = np.partition(np.hstack([heaps, entries]), k - 1, axis=1)[:, :k]
