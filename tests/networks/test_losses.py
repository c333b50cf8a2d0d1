import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

from fpvit.networks.losses import AngularMargin, CosineMargin, LossConfig, Pairs


def test_the_margin_lowers_only_the_true_finger():
    head = CosineMargin(LossConfig(kind="margin", margin=0.25, scale=10), 4, 3, nnx.Rngs(0))
    head.centres[...] = 3 * np.eye(3, 4, dtype=np.float32)
    loss, accuracy = head(np.float32([[3, 4, 0, 0]]), np.array([1]))
    assert loss == pytest.approx(-special.log_softmax([6, 5.5, 0])[1], abs=1e-5)
    assert accuracy == 1


def test_arcface_adds_its_margin_to_the_angle_of_the_true_finger():
    head = AngularMargin(LossConfig(kind="arcface", margin=0.5, scale=10), 3, 2, nnx.Rngs(0))
    head.centres[...] = np.float32([[2, 0, 0], [0, 0, 3]])  # The rival's cosine is always 0.
    angles = np.linspace(0, np.pi, 41, dtype=np.float32)
    rows = 4 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    each = jax.vmap(jax.value_and_grad(lambda row: head(row[None], np.array([0]))[0]))
    losses, gradients = jax.jit(each)(rows)
    expected = -special.log_softmax([10 * np.cos(angles + 0.5), 0 * angles], axis=0)[0]
    within = angles + 0.5 < np.pi
    np.testing.assert_allclose(losses[within], expected[within], atol=1e-4)
    assert (np.diff(losses) > 0).all() and np.isfinite(gradients).all()


def test_the_pair_loss_against_loops():
    fingers = np.array([4, 4, 1, 1, 4, 4, 9, 9])  # One finger was drawn twice.
    raw = np.random.default_rng(0).normal(size=(8, 5))
    vectors = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    rivals = sum(
        np.exp(5 * vectors[i] @ vectors[j])
        for i, j in itertools.product(range(8), repeat=2)
        if fingers[i] != fingers[j]
    )
    mates = [np.exp(5 * (vectors[i] @ vectors[i + 1] - 0.1)) for i in range(0, 8, 2)]
    expected = np.mean([-np.log(mate / (mate + rivals / 8)) for mate in mates])
    loss, _ = Pairs(LossConfig(kind="pairs", margin=0.1, scale=5), 5, 10, nnx.Rngs(0))(raw, fingers)
    assert loss == pytest.approx(expected, rel=1e-5)
    spread = LossConfig(kind="pairs", margin=0.1, scale=5, spread_weight=3)
    squares = ((vectors @ vectors.T)[fingers[:, None] != fingers] ** 2).sum() / 64
    loss, _ = Pairs(spread, 5, 10, nnx.Rngs(0))(raw, fingers)
    assert loss == pytest.approx(expected + 3 * squares, rel=1e-5)
