import jax
import numpy as np
import pytest

from fpvit.base.mesh import make_mesh
from fpvit.matching.shortlist import coded_block_size, make_coded_block, shortlists


def unit(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("devices", "entries", "probes", "k", "tails"),
    [(1, 40_000, 1, 8, 1), (8, 20_001, 17, 16, 5), (3, 70, 3, 512, 1)],
)
def test_no_score_is_above_its_bound(devices, entries, probes, k, tails):
    """A high power gives heavy tails, and so large rounding errors."""
    rng, mesh = np.random.default_rng(entries), make_mesh(jax.devices()[:devices])
    gallery, queries = (unit(rng.normal(size=(n, 24)) ** tails) for n in (entries, probes))
    size, keys = coded_block_size(mesh), np.arange(entries)
    blocks = [make_coded_block(gallery[s:][:size], keys[s:][:size], mesh) for s in keys[::size]]
    found = shortlists(queries, blocks, k, mesh)
    exact = queries.astype(float) @ gallery.T
    for scores, (bounds, listed, rest) in zip(exact, found, strict=True):
        assert len(set(listed)) == len(listed) > 0
        assert (np.diff(bounds) <= 0).all()
        assert (scores[listed] <= bounds).all()
        assert (bounds - scores[listed]).max() < 0.04
        assert np.delete(scores, listed).max(initial=-np.inf) <= rest
        assert scores.argmax() in listed or scores.max() <= rest


def test_the_bound_holds_when_every_rounding_goes_one_way():
    vector = unit(np.array([[127] + [10.49] * 767]))
    mesh = make_mesh(jax.devices()[:1])
    (found,) = shortlists(vector, [make_coded_block(vector, np.array([5]), mesh)], 8, mesh)
    assert found.keys.tolist() == [5]
    assert 1 <= found.bounds[0] < 1.05
