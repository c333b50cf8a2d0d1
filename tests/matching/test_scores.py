import jax
import numpy as np
import pytest

from fpvit.base.mesh import make_mesh
from fpvit.matching.scores import best_keys, block_size, make_block


@pytest.mark.parametrize(
    ("devices", "entries", "probes", "k"),
    [(8, 10_000, 3, 10), (1, 9000, 40, 1), (8, 5, 1, 10), (3, 4500, 256, 600), (8, 0, 2, 3)],
)
def test_against_a_full_sort(devices, entries, probes, k):
    rng = np.random.default_rng(entries)
    # Small whole numbers: every product is exact, and ties are everywhere.
    gallery, queries = (rng.integers(-2, 3, (n, 6)).astype(np.float32) for n in (entries, probes))
    keys = np.cumsum(rng.integers(1, 4, entries))
    mesh = make_mesh(jax.devices()[:devices])
    size = block_size(mesh)
    blocks = [
        make_block(gallery[s : s + size], keys[s : s + size], mesh) for s in range(0, entries, size)
    ]
    assert all(len(block.vectors.sharding.device_set) == devices for block in blocks)

    best = best_keys(queries, blocks, k, mesh)

    scores = queries @ gallery.T
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(best[:, :entries], keys[order])
    assert (best[:, entries:] == -1).all()
