import hashlib

import numpy as np
import pytest
from scipy import linalg

from fpvit.base.native import library
from fpvit.matching.sketches import ERROR, SketchBlock, shortlists, sketches_of, tables_for
from tests.support import KERNEL_BUILDS


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def test_a_sketch_is_what_the_format_says():
    vectors = unit(np.random.default_rng(0).normal(size=(20, 1024)))
    noise = hashlib.shake_128(b"fpvit search codes").digest(384)
    turned = vectors.astype(float)
    for bits in np.unpackbits(np.frombuffer(noise, np.uint8)).reshape(3, 1024):
        turned = np.where(bits, -turned, turned) @ linalg.hadamard(1024) / 32
    np.testing.assert_array_equal(sketches_of(vectors), np.packbits(turned > 0, axis=1))


@pytest.mark.parametrize("kind", ["normal", "positive", "sparse", "few directions"])
def test_the_error_of_an_estimate_does_not_depend_on_the_model(kind):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, 1024))
    vectors = unit(
        {
            "normal": values,
            "positive": np.abs(values),  # All these have the same signs of their own.
            "sparse": values * (rng.random(values.shape) < 0.02) + 1e-6,
            "few directions": values * (np.arange(1024) < 8),
        }[kind]
    )
    block = SketchBlock.of(sketches_of(vectors), np.arange(1, 1001))
    found = shortlists(vectors[:30], [block], 1000)
    errors = [one.cosines - vectors[one.keys - 1] @ vectors[n] for n, one in enumerate(found)]
    assert np.sqrt(np.mean(np.square(errors))) < 1.05 * ERROR


@pytest.mark.parametrize("build", [*KERNEL_BUILDS, "numpy"])
@pytest.mark.parametrize(("probes", "k"), [(1, 1), (4, 50), (11, 3000)])
def test_the_scan_keeps_the_nearest_sketches(build, probes, k, monkeypatch):
    monkeypatch.setenv(library.SETTING, build)
    rng = np.random.default_rng(k)
    vectors = unit(rng.normal(size=(probes, 1024)))
    sketches, keys = rng.integers(0, 256, (2500, 128), np.uint8), 1 + rng.permutation(2500) * 2**30
    sketches[5:9], sketches[9] = sketches_of(vectors[:1]), ~sketches_of(vectors[:1])
    ends = [1, 33, 1300]
    blocks = list(map(SketchBlock.of, np.split(sketches, ends), np.split(keys, ends)))
    np.testing.assert_array_equal(blocks[2].rows()[0], sketches[33:1300])
    tables, nibbles = tables_for(vectors), np.stack(np.divmod(sketches, 16), -1).reshape(2500, 256)
    distances = tables.entries[:, np.arange(256), nibbles].sum(2, dtype=int)
    found = shortlists(vectors, blocks, k)
    for one, own, cosines in zip(found, distances, tables.cosines(distances), strict=True):
        order = np.lexsort((keys, own))[:k]
        np.testing.assert_array_equal(one.keys, keys[order])
        np.testing.assert_allclose(one.cosines, cosines[order])
