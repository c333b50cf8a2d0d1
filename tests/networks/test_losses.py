import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.networks.losses import AngularMargin, CosineMargin, LossConfig, Pairs, token_loss
from fpvit.prints.canvas import Canvas, stack
from fpvit.training.step import Trainer
from tests.support import canvas_parts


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


def test_the_token_loss_against_loops():
    rng = np.random.default_rng(0)
    fingers = np.repeat([4, 1, 4, 9, 2, 3, 5, 6], 2)  # One finger was drawn twice.
    tokens, present = rng.normal(size=(16, 6, 3)), rng.random((16, 6)) < 0.8
    places = rng.uniform(0, 18, (16, 6, 2))
    places[rng.random((16, 6)) < 0.2] = places[6:8] = np.nan
    vectors, terms = tokens / np.linalg.norm(tokens, axis=2, keepdims=True), []
    for row, slot in zip(*np.nonzero(present), strict=True):
        mate = row ^ 1
        gaps = np.linalg.norm(places[row, :, None] - places[mate], axis=2)
        gaps[np.isnan(gaps) | ~np.outer(present[row], present[mate])] = np.inf
        other = gaps[slot].argmin()
        if gaps[slot, other] < 8 and gaps[:, other].argmin() == slot:
            group = range(row // 8 * 8 + mate % 2, row // 8 * 8 + 8, 2)
            rivals = [r for r in group if r == mate or fingers[r] != fingers[row]]
            logits = 12 * vectors[rivals][present[rivals]] @ vectors[row, slot]
            terms.append(special.logsumexp(logits) - 12 * vectors[mate, other] @ vectors[row, slot])
    batch, loss = Canvas(places=places, present=present, finger=fingers), jax.jit(token_loss)
    assert len(terms) > 20 and loss(tokens, batch) == pytest.approx(np.mean(terms), rel=1e-4)
    assert loss(tokens, batch | {"places": np.nan * places}) == 0


@pytest.mark.slow
def test_training_lowers_the_token_loss():
    sizes = {"model.width": 16, "model.depth": 1, "model.mlp_width": 16, "batch_size": 8}
    config = fpvit.load_config("minutiae_transformer", sizes | {"loss.token_weight": 2})
    trainer = Trainer(config, fpvit.CanvasSettings(), 4, 30, make_mesh(jax.devices()[:2]))
    prints = [canvas_parts(number // 2) for number in range(8)]
    batch = stack([one | {"places": 2 * one.minutiae[:, :2]} for one in prints], trainer.parts, 24)
    state, losses = trainer.new_state(), []
    for _ in range(30):
        state, metrics = trainer.step(state, batch | {"finger": np.arange(8) // 2})
        losses.append(float(metrics["token_loss"]))
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])


@pytest.mark.parametrize("preset", ["vit_cpu", "tiny", "deepprint"])
def test_a_token_loss_is_refused_where_it_would_do_nothing(preset):
    config = fpvit.load_config(preset, {"loss.token_weight": 1, "model.stages": "1,1,1,1"})
    with pytest.raises(fpvit.InputError, match="token_weight needs"):
        Trainer(config, fpvit.CanvasSettings(), 4, 1, make_mesh())
