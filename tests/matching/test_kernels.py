"""The C kernels of the local matcher and of the score counts give what NumPy gives."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from fpvit import CanvasSettings
from fpvit.base.mesh import make_mesh
from fpvit.matching import histogram, local_on_cpu
from fpvit.matching.features import LocalFeatures
from fpvit.matching.local_on_cpu import match_in_numpy
from fpvit.matching.scores import ScoreMatrix
from tests.rounding import assert_same_but_for_rounding
from tests.support import canvas_parts

SCORE_TERMS = 64**2  # A score sums the agreement of every two of its candidates.


@pytest.fixture(scope="module")
def features():
    """Two impressions of two fingers, and copies that have from no minutiae to too many."""
    rng, parts = np.random.default_rng(0), [canvas_parts(n // 2, 1 + n % 2) for n in range(4)]
    for count in (0, 1, 5, 9, 33, 130):
        extra = rng.uniform([0, 0, 0, 1, 0], [224, 224, 6.28, 1, 1], (count, 5))
        rows = np.vstack([parts[0]["minutiae"], extra])[:count].astype(np.float32)
        parts.append(parts[0] | {"minutiae": rows})
    return LocalFeatures.of(parts, CanvasSettings())


@pytest.mark.parametrize("flow_weight", [1.0, 0.3])
def test_the_matcher_gives_numpys_scores(flow_weight, features, kernels):
    features = replace(features, flow_weight=flow_weight)
    expected = match_in_numpy(features, features)
    assert expected[0, 1] > 3 * expected[0, 2] > 0
    found = local_on_cpu.match_compiled(features, features)
    assert_same_but_for_rounding(found, expected, SCORE_TERMS)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 2), (2, 5), (4, 4)])
def test_blocks_of_any_size_fill_the_same_matrix(rows, columns, features, kernels, monkeypatch):
    whole = local_on_cpu.match_compiled(features, features)
    monkeypatch.setattr(local_on_cpu, "_MOST_ROWS", rows)
    monkeypatch.setattr(local_on_cpu, "_MOST_COLUMNS", columns)
    np.testing.assert_array_equal(local_on_cpu.match_compiled(features[:7], features), whole[:7])
    mirrored = np.triu(whole) + np.triu(whole, 1).T
    np.testing.assert_array_equal(local_on_cpu.match_compiled(features), mirrored)


def test_equal_candidates_are_all_counted_or_cut_off_at_the_limit(features, kernels):
    """Ten copies of each minutia make hundreds of candidates tie, and any choice scores alike."""
    arrays = features[:1].canvases
    copies = {"minutiae": arrays["minutiae"][:, [0] * 96], "present": np.arange(96)[None] < 8}
    same = replace(features, canvases=arrays | copies)
    assert_same_but_for_rounding(
        local_on_cpu.match_compiled(same), match_in_numpy(same), SCORE_TERMS
    )
    more = replace(same, canvases=same.canvases | {"present": np.ones((1, 96), bool)})
    assert 0 <= local_on_cpu.match_compiled(more)[0, 0] < 10


@pytest.mark.parametrize("columns", [None, np.arange(130, 300)])
@pytest.mark.parametrize("bits", [False, True])
def test_the_counts_are_those_of_the_listed_scores(columns, bits, kernels):
    rng = np.random.default_rng(0)
    vectors, fingers = rng.normal(size=(300, 8)).astype(np.float32), rng.integers(0, 40, 300)
    vectors[1:3] = vectors[0], -vectors[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors[[7, 200]] = np.nan
    rows, mesh = None if columns is None else np.arange(130), make_mesh(jax.devices()[:1])
    kept = 3 * 4 * 128**2  # Some tiles are kept, and the others are computed again.
    matrix = ScoreMatrix(vectors, mesh, 128, rows=rows, columns=columns, bits=bits, kept_bytes=kept)
    assert histogram.is_counted_in_c(matrix)
    listed = (matrix.pairs_in(tile, lambda *_: True) for tile in matrix.tiles())
    first, second, scores = map(np.concatenate, zip(*listed, strict=True))
    assert len(scores) == (300 * 299 // 2 if columns is None else 130 * 170)
    genuine = fingers[first] == fingers[second]

    def counted(edges, end):
        inside = (scores >= edges[0]) & (scores < end)
        slots = 2 * (np.searchsorted(edges, scores[inside], "right") - 1) + genuine[inside]
        return np.bincount(slots, minlength=2 * len(edges)).reshape(-1, 2)

    edges, counts = histogram.count_evenly(matrix, fingers)
    np.testing.assert_array_equal(counts, counted(edges, 2))
    lows, highs = np.float32([-2, -0.01, 0.25]), np.float32([-0.5, 0.01, 0.26])
    parts = histogram.count_within(matrix, fingers, lows, highs)
    for (edges, counts), end in zip(parts, highs, strict=True):
        np.testing.assert_array_equal(counts, counted(edges, end))
    thresholds = np.array([-np.inf, 0, 0.25, np.inf])
    accepted, expected = (scores[:, None] >= thresholds) & ~genuine[:, None], np.zeros((300, 4))
    for side in (first, second):
        np.add.at(expected, side, accepted)
    found = histogram.accepted_by_print(matrix, matrix.tiles(), fingers, thresholds)
    np.testing.assert_array_equal(found, expected)
