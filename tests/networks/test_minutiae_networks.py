"""Tests the two networks that have one token for each minutia."""

import jax
import numpy as np
import pytest
from flax import nnx

import fpvit
from fpvit.inference.model import weights_of
from fpvit.networks import minutiae_forward
from fpvit.networks.minutiae_forward import BANDS, Forward, Poses
from fpvit.networks.minutiae_transformer import MinutiaeTransformer, MinutiaeTransformerConfig
from fpvit.networks.network import Runtime
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, stack
from tests.support import canvas_parts, random_network

SMALL = {"width": 8, "depth": 1, "heads": 2, "mlp_width": 8, "code_width": 4 * BANDS}
CANVAS = fpvit.CanvasSettings()


def randomised(module):
    """Some kernels start as zeros, which would hide the attention and the trust."""
    rng = np.random.default_rng(0)
    noisy = jax.tree.map(lambda w: w + 0.2 * rng.normal(size=w.shape), nnx.state(module))
    nnx.update(module, noisy)
    return module


def quarter_turned(arrays):
    """Turns canvases by 90 degrees, which moves every cell of the ridge field onto another."""
    x, y, angle, quality = np.moveaxis(arrays["minutiae"], -1, 0)
    field = np.rot90(arrays["ridge_field"], -1, (1, 2)).copy()
    field[..., 0] = (field[..., 0].astype(int) + 128) % 256
    return arrays | {
        "minutiae": np.stack([CANVAS.size_px - 1 - y, x, angle + np.pi / 2, quality], axis=-1),
        "mask": np.rot90(arrays["mask"], -1, (1, 2)),
        "ridge_field": field,
    }


def test_only_the_placed_bands_notice_a_turn_and_none_notices_the_slots():
    config = MinutiaeTransformerConfig(**SMALL, placed_bands=24)
    network = randomised(MinutiaeTransformer(config, CANVAS, Runtime(), nnx.Rngs(0)))
    upright = stack([canvas_parts(0)], network.reads, 96)
    shuffled = upright.apply(np.copy)
    assert not shuffled["present"].all()
    shuffled["minutiae"][~shuffled["present"]] = [100, 100, 1, 1]
    order = np.random.default_rng(0).permutation(96)
    shuffled |= {name: shuffled[name][:, order] for name in ("minutiae", "present")}
    batch = jax.tree.map(lambda *p: np.concatenate(p), upright, shuffled, quarter_turned(upright))
    first, same, turned = np.reshape(jax.jit(lambda b: network(b))(batch), (3, BANDS, -1))
    np.testing.assert_allclose(same, first, atol=1e-3)
    np.testing.assert_allclose(turned[24:], first[24:], atol=2e-3)
    assert np.abs(turned[:24] - first[:24]).mean() > 0.3 * np.abs(first).mean() > 0.1


def pose_free_forward():
    config = MinutiaeTransformerConfig(**SMALL, placed_bands=0, pose_free=True)
    network = randomised(MinutiaeTransformer(config, CANVAS, Runtime(), nnx.Rngs(0)))
    return Forward(weights_of(network), CANVAS, pose_free=True)


def embedded(forward, batch):
    return forward.read_out(*forward.encoded(batch))[0]


def test_a_pose_free_embedding_notices_neither_a_turn_nor_where_the_core_was_put():
    forward = pose_free_forward()
    batch = stack([canvas_parts(0)], forward.reads, 96)
    batch.mask[:, :5] = 0  # These rows roll around to the bottom.
    moved = batch | {name: np.roll(batch[name], -5, 1) for name in ("mask", "ridge_field")}
    moved |= {"minutiae": batch.minutiae - np.float32([0, 5 * FIELD_CELL_PX, 0, 0])}
    expected = embedded(forward, batch)
    assert np.abs(expected).mean() > 0.1
    for changed in (moved, quarter_turned(batch)):
        np.testing.assert_allclose(embedded(forward, changed), expected, atol=3e-3)


def test_minutiae_outside_the_window_add_nothing():
    """A template cannot say whether they are a trace's."""
    forward = pose_free_forward()
    batch = stack([canvas_parts(0)], forward.reads, 8)
    batch.minutiae[..., 1] -= 1000
    assert not embedded(forward, batch).any()


@pytest.mark.parametrize("normal", [0, 37, 128, 201])
def test_a_pose_free_token_turns_onto_the_ridges_and_keeps_its_sense(normal):
    """The ridges are straight and cover the left half. The last minutia lies off them."""
    side = CANVAS.size_px // FIELD_CELL_PX
    mask, field = np.zeros((1, side, side), np.uint8), np.zeros((1, side, side, 3), np.uint8)
    mask[..., : side // 2], field[:] = 1, (normal, 255, 108)
    along = normal * np.pi / 256 + np.pi / 2 + np.array([0, 0, np.pi, np.pi, 0])
    errors = np.array([0, 0.2, -0.3, 0.1, 0.3])
    rows = np.stack([[50, 50, 50, 50, 180], 40 * np.arange(1, 6), along + errors, np.ones(5)], -1)
    batch = Canvas(
        mask=mask, ridge_field=field, minutiae=np.float32([rows]), present=np.ones((1, 5), bool)
    )
    poses = pose_free_forward()._tokens(batch)[1]
    left = (poses.cos + 1j * poses.sin)[0, :, 0] / np.exp(1j * along)
    np.testing.assert_allclose(np.abs(left), 1, atol=1e-5)
    # The minutia's own direction keeps a tenth of the weight of the ridges.
    wanted = np.angle(1 + 0.1 * np.exp(2j * errors)) / 2
    np.testing.assert_allclose(np.angle(left), [*wanted[:4], errors[4]], atol=1e-5)


def test_the_readout_is_a_sum_of_one_turned_code_for_each_token():
    rng, config = np.random.default_rng(1), MinutiaeTransformerConfig(**SMALL, placed_bands=10)
    network = randomised(MinutiaeTransformer(config, CANVAS, Runtime(), nnx.Rngs(0)))
    readout, forward = network.readout, Forward(weights_of(network), CANVAS)
    rows, place, angle = (rng.normal(size=shape) for shape in ((5, 8), (5, 2), (5, 1)))
    weight = rng.random(5)
    poses = Poses(place[None], np.cos(angle)[None], np.sin(angle)[None], np.ones((1, 5), bool))
    found = forward.read_out(rows[None], forward.turns(rows, poses, weight[None]))

    def through(layer):
        return rows @ np.asarray(layer.kernel[...]) + np.asarray(layer.bias[...])

    placed = np.hstack([place, np.cos(angle), np.sin(angle)]) @ np.asarray(readout.waves[...])
    phases, trust = np.hstack([placed, 1.5 * through(readout.phase)]), through(readout.trust)
    expected = []
    for band, matrix in enumerate(np.asarray(readout.codes[...])):
        codes = rows @ (matrix[:, :2] + 1j * matrix[:, 2:])
        total = (weight * np.logaddexp(0, trust[:, band]) * np.exp(1j * phases[:, band])) @ codes
        expected += [*np.r_[total.real, total.imag] / np.linalg.norm(total) ** 0.5]
    np.testing.assert_allclose(found[0], expected, atol=1e-3)


def test_a_gated_block_is_what_the_layers_of_flax_compute():
    config = MinutiaeTransformerConfig(**SMALL, minutiae_mlp="swiglu")
    network = randomised(MinutiaeTransformer(config, CANVAS, Runtime(), nnx.Rngs(0)))
    block, rows = network.blocks[0], np.random.default_rng(0).standard_normal((5, 8), np.float32)
    block.attention.mix.kernel[...] *= 0
    attended = rows + block.attention.mix.bias[...]
    normed = block.mlp_norm(attended)
    expected = attended + block.contract(nnx.silu(block.gate(normed)) * block.expand(normed))
    poses = Poses(rows[None, :, :2], np.ones((1, 5, 1)), np.zeros((1, 5, 1)), np.ones((1, 5), bool))
    found = Forward(weights_of(network), CANVAS).block("blocks.0", rows, poses)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_neighbour_shows_where_it_lies_from_the_minutia():
    # The first minutia points down. The second lies 22 px ahead of it, and points to the left.
    x, y, angle = np.array([[[50.0], [50]], [[50], [72]], [[np.pi / 2], [np.pi]]], np.float32)
    found = minutiae_forward._neighbours(x, y, np.cos(angle), np.sin(angle), np.ones(2, np.float32))
    count, cosine, sine = np.reshape(found[0], (3, -1))
    assert minutiae_forward._NEIGHBOUR_POINTS[count.argmax()] == 22
    np.testing.assert_allclose([cosine, sine], [0 * count, count], atol=1e-5)


@pytest.mark.parametrize(
    "wrong", [{"code_width": 64}, {"placed_bands": BANDS}, {"heads": 0}, {"minutiae_mlp": "gelu"}]
)
def test_sizes_that_cannot_work_are_refused_by_name(wrong):
    with pytest.raises(fpvit.InputError, match=f"model.{next(iter(wrong))}"):
        MinutiaeTransformerConfig(**SMALL | wrong)


@pytest.mark.slow
def test_empty_slots_and_the_order_of_minutiae_do_not_matter_to_the_minutiae_net():
    sizes = {"model.width": 16, "model.token_width": 8, "model.depth": 1, "model.mlp_width": 8}
    sizes["model.name"] = "minutiae_net"
    network = random_network("vit", fpvit.CanvasSettings(), **sizes)
    canvas = canvas_parts(0)
    tight, loose = (stack([canvas], network.reads, n) for n in (len(canvas.minutiae), 128))
    loose["minutiae"][~loose["present"]] = [100, 100, 1, 1]
    order = np.random.default_rng(0).permutation(128)
    loose |= {name: loose[name][:, order] for name in ("minutiae", "present")}
    forward = jax.jit(lambda arrays: network(arrays))
    expected = forward(tight)
    assert np.abs(expected).max() > 1
    np.testing.assert_allclose(forward(loose), expected, atol=1e-3)
