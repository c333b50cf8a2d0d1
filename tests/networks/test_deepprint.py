import jax
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import ndimage

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches
from fpvit.networks.deepprint import Alignment, Centres, Localiser, aligned, aligned_minutiae
from fpvit.networks.layers import ink
from fpvit.networks.network import Runtime
from fpvit.prints.canvas import Canvas, stack
from fpvit.training.step import Trainer
from tests.support import NARROW, PLAIN_RUN, random_network


@pytest.fixture(scope="module")
def network():
    return random_network("deepprint", **NARROW)


@pytest.fixture(scope="module")
def batch(shards):
    return stack(list(shards.canvases(np.arange(0, 48, 6))), ["image", "minutiae"])


def test_the_localiser_starts_at_the_identity(batch):
    def start(pixels):
        return aligned(pixels, Localiser(4, Runtime(), nnx.Rngs(0))(pixels))

    pixels = ink(batch["image"])
    np.testing.assert_allclose(jax.jit(start)(pixels), pixels, atol=1e-6)


def test_the_localiser_treats_each_print_on_its_own_even_in_training(network, batch):
    @nnx.jit
    def locate(localiser, pixels):
        pose = localiser(pixels)
        return pose, aligned(pixels, pose)

    localiser, pixels = nnx.clone(network.localiser), np.array(ink(batch["image"]))
    localiser.train()
    pose, together = locate(localiser, pixels)
    assert len(set(pose.turn_rad.tolist())) == len(pixels)
    for row in (0, 5):
        others = np.random.default_rng(row).normal(size=pixels.shape).astype(np.float32)
        others[2] = pixels[row]
        np.testing.assert_allclose(locate(localiser, others)[1][2], together[row], atol=1e-4)
    assert np.abs(locate(localiser, 1e6 * pixels)[0].turn_rad).max() == pytest.approx(
        np.radians(60), rel=1e-3
    )


def test_minutiae_move_with_the_image():
    """A short bar that starts at a minutia and points in its direction."""
    rng, (y, x) = np.random.default_rng(0), np.indices((64, 64))
    minutiae = rng.uniform([24, 24, -3], [40, 40, 3], (6, 1, 3)).astype(np.float32)
    pose = Alignment(*rng.uniform([-1, -6, -6], [1, 6, 6], (6, 3)).astype(np.float32).T)
    moved = np.stack(aligned_minutiae(minutiae, pose, 64), -1)[:, 0]
    for reach in (0, 5):
        spots = [
            np.exp(-((x - a - reach * np.cos(t)) ** 2 + (y - b - reach * np.sin(t)) ** 2) / 4)
            for a, b, t in minutiae[:, 0]
        ]
        images = np.asarray(jax.jit(aligned)(np.float32(spots)[..., None], pose))[..., 0]
        for image, (a, b, t) in zip(images, moved, strict=True):
            expected = b + reach * np.sin(t), a + reach * np.cos(t)
            assert ndimage.center_of_mass(image) == pytest.approx(expected, abs=0.05)


def test_the_target_has_a_minutia_in_the_channel_of_its_direction(network):
    minutiae = np.float32([[[21.5, 41.5, 2 * np.pi / 3, 1], [5, 5, 0, 1]]])
    canvases = Canvas(minutiae=minutiae, present=np.array([[True, False]]))
    heat = np.asarray(jax.jit(network.target_map)(canvases, Alignment(*np.zeros((3, 1), "f"))))[0]
    assert np.unravel_index(heat.argmax(), heat.shape) == (10, 5, 2)
    assert (heat.max(), heat[:3, :3].max()) == pytest.approx((1, 0))


@pytest.mark.slow
def test_the_map_head_learns(network, batch):
    """On the features of a fixed trunk, well past what the mean map of the prints achieves."""
    out = nnx.jit(lambda network, batch: network.branches(batch))(network, batch)
    wanted = jax.jit(network.target_map)(batch, out.pose)
    features = (out.trunk - out.trunk.mean((0, 1, 2))) / (out.trunk.std((0, 1, 2)) + 1e-6)
    head = nnx.clone(network.map_head)
    head.heat.kernel.set_value(0 * head.heat.kernel.get_value())  # As a run starts.
    graph, weights = nnx.split(head)
    optimizer = optax.adam(0.005)

    def step(state, _):
        error, slope = jax.value_and_grad(
            lambda w: ((nnx.merge(graph, w)(features) - wanted) ** 2).mean()
        )(state[0])
        updates, moments = optimizer.update(slope, state[1])
        return (optax.apply_updates(state[0], updates), moments), error

    errors = jax.lax.scan(step, (weights, optimizer.init(weights)), length=300)[1]
    assert errors[-1] < 0.7 * wanted.var(0).mean()


def test_centres_move_by_the_rule_of_wen_et_al():
    centres, fingers = Centres(2, 3), np.array([0, 0, 2])
    embeddings = np.float32([[1, 2], [5, 4], [4, 0]])
    assert centres(embeddings, fingers) == pytest.approx((5 + 41 + 16) / 3)
    np.testing.assert_allclose(centres.centres[...], [[1, 1], [0, 0], [1, 0]], rtol=1e-6)
    assert centres(embeddings, fingers) == pytest.approx((1 + 25 + 9) / 3)


@pytest.mark.slow
def test_the_training_step_lowers_the_maps_error_even_in_bfloat16(shards):
    sizes = {"model.channels": 8, "optimizer.learning_rate": 3e-3, "precision": "bfloat16"}
    config = fpvit.load_config("deepprint", PLAIN_RUN | NARROW | sizes)
    trainer = Trainer(config, shards.settings, 16, 150, make_mesh(jax.devices()[:1]))
    state, batches = trainer.new_state(), Batches(shards, np.arange(48), 8, 0, trainer.parts)
    errors = []
    for step in range(150):
        state, metrics = trainer.step(state, batches.at(step))
        errors.append(float(metrics["map_error"]))
    assert np.mean(errors[-6:]) < 0.7 * errors[0]
