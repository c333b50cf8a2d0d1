"""Makes the codes by which a large gallery is searched, and estimates cosines from them.

A search code holds the signs of an embedding after a fixed, pseudo-random rotation. The rotation
spreads any vector evenly over its values. So whatever a model's embeddings are like, the product of
a rotated probe with those signs gives their cosine with an error of about `ERROR`. The probe itself
is not reduced to signs, which nearly halves the error of a Hamming distance.

Galleries store these codes, so a change to the rotation or the layout needs a new format version.
"""

import functools
import hashlib
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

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
