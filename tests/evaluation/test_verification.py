import jax
import numpy as np
import pytest
from sklearn.metrics import roc_curve

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.evaluation.verification import allowed_errors, roc_of_matrix, roc_of_scores
from fpvit.matching import histogram
from fpvit.matching.scores import ScoreMatrix, cosine_scores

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
