"""The prints that the speed benchmarks work on, and a million embeddings that are like theirs."""

import functools
import os
import tempfile
from pathlib import Path

import numpy as np

import fpvit

CHUNK = 10_000
_PULL = 0.1
_SHARED = Path(__file__).resolve().parents[3] / "shared/data"


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def scratch(name):
    """A new folder that lasts as long as this process."""
    return Path(tempfile.mkdtemp(prefix=name, dir=_scratch().name))


@functools.cache
def image_files(*sets):
    """The images of some sets in FPVIT_TEST_DATA, which are all at 500 ppi."""
    root = Path(os.environ.get("FPVIT_TEST_DATA", _SHARED))
    if not root.is_dir():
        print("FPVIT_TEST_DATA names no folder, so synthetic prints take the place of real ones.")
        return sorted(fpvit.synthesize(scratch("prints"), fingers=30, impressions=4).glob("*.png"))
    files = (file for name in sets for file in sorted((root / name).rglob("*")))
    return [file for file in files if file.suffix in (".png", ".tif")]


def fvc_files(scale=1):
    files = image_files("fvc")
    return files[:: max(1, min(round(1 / scale), len(files) // 4))]


def named(files):
    """Files of different sets have the same names."""
    return [fpvit.Fingerprint(file, name=f"{file.parent.name}/{file.stem}") for file in files]


@functools.cache
def real_embeddings(*sets):
    """The vectors of the usable prints under the newest model, and a label of each one's finger."""
    found = fpvit.embed(named(image_files(*sets)), "latest", ppi=500)
    return found.embeddings, np.array([name.rpartition("_")[0] for name in found.names])


class Distractors:
    """Draws unit vectors that have the mean and the covariance of some real embeddings.

    Real impostor scores have a longer tail than that gives. So each vector is also drawn toward one
    real print, by an exponential amount. large_gallery.py compares the scores with real ones.
    """

    def __init__(self, real):
        self._real, self._mean = real, real.mean(0)
        _, sizes, axes = np.linalg.svd(real - self._mean, full_matrices=False)
        self._axes = (sizes[:, None] * axes / np.sqrt(len(real))).astype(np.float32)

    def chunk(self, number, count=CHUNK):
        rng = np.random.default_rng(number)
        vectors = (
            rng.standard_normal((count, len(self._axes)), np.float32) @ self._axes + self._mean
        )
        pulls = _PULL * rng.standard_exponential((count, 1), np.float32)
        vectors += pulls * self._real[rng.integers(len(self._real), size=count)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def mates_and_probes(real, fingers):
    """The first print of each finger is enrolled, and the others are searched for."""
    is_first = np.zeros(len(real), bool)
    is_first[np.unique(fingers, return_index=True)[1]] = True
    return real[is_first], real[~is_first]


def gallery_chunks(count, real, fingers):
    """Yields `count` vectors: the mates, and then distractors."""
    mates, distractors = mates_and_probes(real, fingers)[0][:count], Distractors(real)
    yield mates
    for number, start in enumerate(range(len(mates), count, CHUNK)):
        yield distractors.chunk(number, min(CHUNK, count - start))


def enrol(gallery, chunks):
    """Adds each chunk under its vectors' numbers, and passes it on."""
    start = 0
    for vectors in chunks:
        gallery.add([f"{number:08}" for number in range(start, start + len(vectors))], vectors)
        start += len(vectors)
        yield vectors
