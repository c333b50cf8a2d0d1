import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_curve

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.systems import measure, score_file
from fpvit.evaluation.verification import allowed_errors, roc_of_matrix, roc_of_scores
from fpvit.matching import histogram
from fpvit.matching import scores as mate_ranks
from fpvit.matching.scores import ScoreMatrix, cosine_scores
from tests.support import ON_CPU

FARS = (0.5, 0.1, 0.01, 0.001, 0.0001)


def assert_matches_scikit_learn(roc, scores, genuine):
    far, tar, _ = roc_curve(genuine, np.maximum(scores, -1e30), drop_intermediate=False)
    assert (roc.genuine_pairs, roc.impostor_pairs) == (genuine.sum(), (~genuine).sum())
    failed = np.isneginf(scores[genuine]).mean()
    assert roc.eer == pytest.approx(max(np.interp(0, far - (1 - tar), far), failed), abs=1e-12)
    for limit in FARS:
        if (~genuine).sum() < 1 / limit:
            assert roc.tar_at(limit) is roc.threshold_at(limit) is None
            continue
        assert roc.tar_at(limit) == pytest.approx(tar[far <= limit].max(), abs=1e-12)
        accepted = scores >= roc.threshold_at(limit)
        assert accepted[~genuine].mean() <= limit
        assert accepted[genuine].mean() == pytest.approx(roc.tar_at(limit), abs=1e-12)


@pytest.mark.parametrize("seed", range(40))
def test_score_lists_with_and_without_ties(seed):
    rng = np.random.default_rng(seed)
    genuine = np.append([True, False], rng.random(rng.integers(0, 3000)) < rng.uniform(0.02, 0.6))
    scores = rng.normal(genuine * rng.uniform(-1, 5)).round(rng.choice([0, 1, 9]))
    scores[rng.random(len(scores)) < rng.choice([0, 0.05, 0.7])] = -np.inf
    assert_matches_scikit_learn(roc_of_scores(scores, genuine), scores, genuine)


def test_the_eer_is_not_reached_by_accepting_failed_prints():
    scores = np.array([-np.inf] * 8 + [1, 1] + [-np.inf] * 5 + [0] * 5)
    assert roc_of_scores(scores, np.arange(20) < 10).eer == 0.8


def embeddings_of(kind, fingers, rng):
    vectors = rng.normal(size=(fingers.max() + 1, 16))[fingers] + rng.normal(
        size=(len(fingers), 16)
    )
    vectors = {
        "spread": vectors,
        "tied": np.sign(vectors),
        "collapsed": 1 + 3e-4 * vectors,
        "identical": np.ones_like(vectors),
        "near_zero": np.eye(len(fingers)) + 1e-6 * rng.normal(size=(len(fingers),) * 2),
        "orthogonal": np.eye(len(fingers)),
        "opposite": np.sign(vectors[:, :1]),
    }[kind]
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(("devices", "tile"), [(1, 64), (8, 7)])
@pytest.mark.parametrize(
    "kind", ["spread", "tied", "collapsed", "identical", "near_zero", "orthogonal", "opposite"]
)
def test_tiled_kernels_are_exact(kind, devices, tile, tmp_path):
    rng = np.random.default_rng(3)
    fingers = rng.integers(0, 30, 150)
    embeddings = embeddings_of(kind, fingers, rng)
    usable = np.ones(150, bool)
    usable[[0, 77, 149]] = False
    matrix = ScoreMatrix(embeddings[usable], make_mesh(jax.devices()[:devices]), tile)
    matrix.save(tmp_path / "scores.npy", np.flatnonzero(usable), 150)

    saved = np.load(tmp_path / "scores.npy")
    exact = embeddings.astype(float) @ embeddings.T
    np.testing.assert_allclose(saved, np.where(usable & usable[:, None], exact, -np.inf), atol=1e-6)
    np.testing.assert_array_equal(saved, saved.T)
    first, second = np.triu_indices(150, 1)
    roc = roc_of_matrix(matrix, fingers, usable, FARS)
    assert_matches_scikit_learn(roc, saved[first, second], fingers[first] == fingers[second])


def test_keys_keep_the_order_of_floats():
    values = np.array(
        [-2, -1e-30, -1e-45, -0.0, 0.0, 1e-45, 0.5, np.nextafter(0.5, 1, dtype="f4")], "f4"
    )
    keys = histogram.to_key(values)
    assert keys[2:6].tolist() == [-1, 0, 0, 1]
    assert keys[7] - keys[6] == 1
    assert (np.diff(keys.astype(int)) >= 0).all()
    np.testing.assert_array_equal(histogram.from_key(keys), values)


def test_a_rate_times_a_count_is_taken_in_decimal():
    assert allowed_errors(0.29, 100) == 29
    assert allowed_errors(0.001, 999) == 0
    assert allowed_errors(1e-6, 3_000_000) == 3


def test_scores_ask_for_full_precision():
    assert "HIGHEST" in cosine_scores.lower(np.eye(2), np.eye(2)).as_text()


@pytest.mark.parametrize(
    ("embeddings", "fingers", "message"),
    [
        (np.eye(3), ["a", "b", "c"], "0 genuine"),
        (np.eye(3), ["a", "a", "a"], "0 impostor"),
        (np.eye(3), ["a", "a"], "N finger labels"),
        (2 * np.eye(3), ["a", "a", "b"], "unit vectors"),
    ],
)
def test_what_cannot_be_measured_is_an_error(embeddings, fingers, message):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.evaluate_embeddings(embeddings, fingers)


def test_two_prints_that_failed_never_match():
    embeddings = np.array([[1, 0], [1, 0], [np.nan] * 2, [np.nan] * 2, [0, 1], [0, 1]])
    metrics = fpvit.evaluate_embeddings(embeddings, list("aabbcc")).metrics()
    assert metrics["tar_at_far"]["0.1"] == pytest.approx(2 / 3)
    assert metrics["search"]["cmc"] == pytest.approx({"1": 2 / 3, "2": 2 / 3, "3": 2 / 3})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_matrix_of_more_than_two_gib_is_evaluated_within_two():
    """The pairs are more than 32 bits can count, and their scores would take 35 GB."""
    count, width = 93_000, 16
    line = [sys.executable, "-m", "tests.benchmarks.pairs", str(count), str(width)]
    result = json.loads(subprocess.check_output(line, cwd=Path(__file__).parents[2], env=ON_CPU))
    assert result["peak_mib"] < 2048
    assert result["genuine_pairs"] == count * 9 // 2
    assert result["impostor_pairs"] == count * (count - 10) // 2
    # The cosine of two random directions has a beta distribution.
    for far in ("0.1", "0.001", "0.000001"):
        expected = 2 * stats.beta((width - 1) / 2, (width - 1) / 2).isf(float(far)) - 1
        assert result["threshold_at_far"][far] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("route", ["embeddings", "pairs"])
def test_a_search_against_brute_force(seed, route, monkeypatch):
    monkeypatch.setattr(mate_ranks, "_SCORES_PER_DEVICE", 1)  # Several blocks of probes.
    rng = np.random.default_rng(seed)
    fingers = rng.integers(0, 60, 260)
    # Entries of a quarter make every score exact, and many of them equal.
    embeddings = np.sign(rng.normal(size=(60, 16))[fingers] + 0.6 * rng.normal(size=(260, 16))) / 4
    embeddings[rng.integers(0, 260, 6)] = np.nan
    scores = np.nan_to_num(embeddings @ embeddings.T, nan=-np.inf)
    if route == "embeddings":
        result = fpvit.evaluate_embeddings(embeddings, fingers, seed=seed)
    else:
        pairs = np.triu_indices(260, 1)
        file = PairScores(Path(), [""] * 260, *pairs, scores[pairs], [], ())
        result = measure(score_file(file, Comparisons((), fingers), seed))

    protocol = result.search.protocol
    assert sorted(fingers[protocol.gallery]) == sorted(set(fingers))
    assert sorted([*protocol.gallery, *protocol.probes]) == list(range(260))
    assert (~protocol.on_watchlist).sum() == round(0.2 * len(set(fingers[protocol.probes])))

    def candidates(probe, gallery):
        """Best first, with the mate behind all that it ties with."""
        ranked = [(scores[probe, entry], fingers[entry] != fingers[probe]) for entry in gallery]
        return sorted((item for item in ranked if item[0] > -np.inf), reverse=True)

    for rank in (1, 2, 5, len(protocol.gallery)):
        tops = [candidates(probe, protocol.gallery)[:rank] for probe in protocol.probes]
        hits = [any(not other for _, other in top) for top in tops]
        assert result.search.cmc[rank - 1] == pytest.approx(np.mean(hits))

    watchlist = protocol.gallery[protocol.on_watchlist]
    best = [[*candidates(probe, watchlist), (-np.inf, True)][0] for probe in protocol.probes]
    top_score, wrong = np.array(best).T
    mated = np.isin(fingers[protocol.probes], fingers[watchlist])
    for limit in (0.5, 0.1):
        fnir = min(
            np.mean((wrong[mated] == 1) | (top_score[mated] < threshold))
            for threshold in np.arange(-1, 1.2, 1 / 16)
            if np.mean(top_score[~mated] >= threshold) <= limit
        )
        assert 1 - result.search.open_set.tar_at(limit) == pytest.approx(fnir)
    assert result.metrics()["search"]["fnir_at_fpir"]["0.1"] == pytest.approx(fnir)
