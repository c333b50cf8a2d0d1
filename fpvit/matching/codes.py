"""Shortens embeddings to bits, to score them or to shortlist a gallery. It needs no JAX."""

import functools
import hashlib
import math
import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from fpvit.base.errors import InputError
from fpvit.base.native.library import Kernel, has_kernels
from fpvit.base.workers import on_threads

# Checks embeddings that were made elsewhere.

_UNIT_TOLERANCE = 1e-3


def require_unit(lengths: np.ndarray) -> None:
    """Refuses vectors whose lengths are not 1, and those whose lengths are NaN."""
    if not (np.abs(lengths - 1) <= _UNIT_TOLERANCE).all():
        raise InputError("Embeddings must be unit vectors. Divide each by its length.")


# Shortens embeddings to one bit for each value, and scores such codes. This needs no JAX.
#
# The score of two codes is 1 - 2 x their Hamming distance / the number of bits. That equals the
# cosine of their vectors of signs, so every kernel for embeddings can score codes too.

MOST_BYTES = 128


def has_codes(width: int) -> bool:
    """Tells whether the signs of an embedding of this width fit into a code."""
    return width <= 8 * MOST_BYTES


def require_codes(width: int) -> None:
    """Refuses a model whose embedding has too many values for a code."""
    if not has_codes(width):
        raise InputError(
            f"A code holds {8 * MOST_BYTES:,} bits, one for each value of the embedding, and this "
            f"model's embedding has {width:,} values. Leave out --bits."
        )


def to_codes(embeddings: Float[np.ndarray, "... width"]) -> UInt8[np.ndarray, "... bytes"]:
    """Packs the signs of embeddings, with the first value in the highest bit of the first byte."""
    require_codes(embeddings.shape[-1])
    return np.packbits(embeddings > 0, axis=-1)


def score_codes(
    probes: UInt8[np.ndarray, "probes bytes"],
    gallery: UInt8[np.ndarray, "gallery bytes"],
    bits: int,
) -> Float[np.ndarray, "probes gallery"]:
    """Scores each pair of codes. The sums are whole numbers, so equal distances score alike."""
    rows, columns = (
        2 * np.unpackbits(codes, axis=1, count=bits).astype(np.float32) - 1
        for codes in (probes, gallery)
    )
    return rows @ columns.T / np.float32(bits)


def as_signs(embeddings: Float[np.ndarray, "... width"]) -> Float[np.ndarray, "... width"]:
    """Returns the unit vectors whose dot products are the scores of the embeddings' codes."""
    require_codes(width := embeddings.shape[-1])
    step = np.float32(width**-0.5)
    return np.where(embeddings > 0, step, -step)


# Makes the codes by which a large gallery is searched, and estimates cosines from them.
#
# A search code holds the signs of an embedding after a fixed, pseudo-random rotation. The rotation
# spreads any vector evenly over its values. So whatever a model's embeddings are like, the product
# of a rotated probe with those signs gives their cosine with an error of about `ERROR`. The probe
# itself is not reduced to signs, which nearly halves the error of a Hamming distance.
#
# Galleries store these codes, so a change to the rotation or the layout needs a new format version.

WIDTH = 1024  # Only embeddings of this width have search codes.
CODE_BYTES = WIDTH // 8
GROUP = 32  # Codes lie in groups of this many: all their first bytes, then all their second ones.
ERROR = math.sqrt((math.pi / 2 - 1) / WIDTH)  # This is a standard deviation, of 0.024.
_SIDE, _ROUNDS = 32, 3
_LARGEST_ENTRY = 31  # The C kernel adds eight entries of a table in one byte.


class CodeBlock(NamedTuple):
    """A block holds the codes of gallery entries and their keys. Padding has the key 0."""

    codes: UInt8[np.ndarray, "groups bytes group"]
    keys: Int[np.ndarray, " entries"]

    @classmethod
    def of(cls, codes: UInt8[np.ndarray, "entries bytes"], keys: np.ndarray) -> "CodeBlock":
        """Pads codes to whole groups, and lays them out as the kernel reads them."""
        missing = -len(keys) % GROUP
        groups = np.pad(codes, [(0, missing), (0, 0)]).reshape(-1, GROUP, CODE_BYTES)
        return cls(groups.swapaxes(1, 2).copy(), np.pad(keys, (0, missing)).astype(np.int64))

    def rows(self) -> tuple[UInt8[np.ndarray, "entries bytes"], np.ndarray]:
        """Returns what `of` was given."""
        used = self.keys != 0
        return self.codes.swapaxes(1, 2).reshape(-1, CODE_BYTES)[used], self.keys[used]


class Tables(NamedTuple):
    """Tables give a code's distance from each probe, as a sum with one entry for each four bits.

    An entry adds up the sizes of the probe's values whose signs differ from those bits.
    """

    entries: UInt8[np.ndarray, "probes nibbles 16"]
    highest: Float[np.ndarray, "probes 1"]  # This is the estimate at a distance of 0.
    step: Float[np.ndarray, "probes 1"]  # The estimate falls by this for each unit of distance.

    def cosines(self, distances: Int[np.ndarray, "probes entries"]) -> np.ndarray:
        """Estimates the cosines that some distances stand for."""
        return self.highest - self.step * distances


def search_codes(vectors: Float[np.ndarray, "entries width"]) -> UInt8[np.ndarray, "entries bytes"]:
    """Returns the code of each vector, with the first value in the highest bit of a byte."""
    return np.packbits(rotated(vectors) > 0, axis=1)


def tables_for(probes: Float[np.ndarray, "probes width"]) -> Tables:
    """Makes the tables of some unit vectors."""
    values = rotated(probes).reshape(len(probes), -1, 4)
    sizes = np.abs(values).sum(2, keepdims=True)
    signs = (np.arange(16) >> np.arange(3, -1, -1)[:, None] & 1).astype(np.float32) * 2 - 1
    unit = sizes.max(1) / _LARGEST_ENTRY
    entries = np.rint((sizes - values @ signs) / (2 * unit[..., None])).astype(np.uint8)
    # The product of a unit vector with its own signs is close to this.
    own = math.sqrt(2 / math.pi * WIDTH)
    return Tables(entries, sizes.sum(1) / own, 2 * unit / own)


def rotated(vectors: Float[np.ndarray, "entries width"]) -> Float[np.ndarray, "entries width"]:
    """Flips fixed signs and applies a Hadamard matrix, three times over."""
    flips, hadamard = _rotation()
    squares = vectors.reshape(len(vectors), _SIDE, _SIDE)
    for signs in flips:
        squares = hadamard @ (squares * signs) @ hadamard
    return squares.reshape(vectors.shape)


@functools.cache
def _rotation() -> tuple[np.ndarray, np.ndarray]:
    # NumPy does not promise that its random numbers stay the same, and a hash function does.
    noise = hashlib.shake_128(b"fpvit search codes").digest(_ROUNDS * CODE_BYTES)
    bits = np.unpackbits(np.frombuffer(noise, np.uint8)).reshape(_ROUNDS, _SIDE, _SIDE)
    hadamard = (-1.0) ** np.bitwise_count(np.arange(_SIDE)[:, None] & np.arange(_SIDE))
    return 1 - 2 * bits.astype(np.float32), (hadamard / math.sqrt(_SIDE)).astype(np.float32)


# Shortlists the gallery entries whose search codes are nearest to each probe, on a CPU.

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
