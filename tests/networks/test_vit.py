from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import special
from skimage.measure import block_reduce

import fpvit
from fpvit.inference.model_files import model_path, read_description
from fpvit.networks.layers import (
    PhaseReadout,
    attend,
    neighbourly_bias,
    normal_waves,
    rotated,
    standardised,
    unit,
)
from fpvit.networks.network import Runtime, choose_runtime, count_parameters
from fpvit.networks.table import from_description, from_training_config, to_description
from fpvit.networks.vit import ViT, ViTConfig
from fpvit.prints.canvas import Canvas
from fpvit.training.job import initial_weights
from tests.rounding import assert_same_but_for_rounding
from tests.support import random_network

CANVAS = fpvit.CanvasSettings(window_px=64, size_px=32)
LATER_LAYERS = {"map_cell_px": 4, "gated": True, "rotary": True}


@pytest.mark.parametrize(
    ("preset", "parameters", "token_values"),
    [("vit_concat", 21_665_664, 768), ("vit", 21_469_056, 256), ("tiny", 242_592, 768)],
)
def test_parameter_counts(preset, parameters, token_values):
    config = from_training_config(fpvit.load_config(preset).model)
    network = nnx.eval_shape(lambda: ViT(config, fpvit.CanvasSettings(), Runtime(), nnx.Rngs(0)))
    assert count_parameters(network) == parameters
    assert network.project.in_features == token_values
    assert network.positions.shape == (197, config.width)


def phase_coded(tokens, weights):
    """Projects, turns and adds each of 4 x 4 tokens on its own. They are 16 px apart at 500 ppi."""
    total = 0
    for index, token in enumerate(tokens):
        real, imaginary = np.split((token @ weights["kernel"]).reshape(32, -1), 2, axis=1)
        phases = (np.array(divmod(index, 4)) - 1.5) * 16 / 50 @ weights["waves"]
        trust = np.logaddexp(0, token @ weights["trust"]["kernel"] + weights["trust"]["bias"])
        total += trust * (real + 1j * imaginary) * np.exp(1j * phases)[:, None] / 4
    return np.hstack([total.real, total.imag]).ravel()


def in_bands(tokens, weights):
    """Does the same with a trust and a phase that each token chooses in each of 64 bands."""
    total = 0
    for index, token in enumerate(tokens):
        real, imaginary = np.split(token @ weights["codes"], 2, axis=1)
        trust, own = (token @ weights[n]["kernel"] + weights[n]["bias"] for n in ("trust", "phase"))
        phases = own + (np.array(divmod(index, 4)) - 1.5) * 16 / 100 @ weights["waves"]
        total += (real + 1j * imaginary) * (np.logaddexp(0, trust) * np.exp(1j * phases))[:, None]
    bands = np.hstack([total.real, total.imag]) / 4
    return (bands / np.linalg.norm(bands, axis=1, keepdims=True) ** 0.5).ravel()


def turned(parts):
    """Turns the class token by nothing, and each of 4 x 4 patches by its place."""
    places = np.array([(0, 0), *(np.array(divmod(index, 4)) - 1.5 for index in range(16))])
    real, imaginary = np.split(parts, 2, axis=1)
    values = (real + 1j * imaginary) * np.exp(0.9j * places @ normal_waves(real.shape[1]))
    return np.hstack([values.real, values.imag])


def reference(weights, image, heat, config):
    """One print through the textbook transformer, in float64."""

    def linear(x, layer):
        return x @ layer["kernel"] + layer["bias"]

    def norm(x, layer):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * layer["scale"] + layer["bias"]

    pixels = np.dstack([(128.0 - image) / 64, heat * (5 / 255)])[..., : 3 if config.use_map else 1]
    squares = [pixels[y : y + 8, x : x + 8] for y in range(0, 32, 8) for x in range(0, 32, 8)]
    patches = [square.ravel() for square in squares]
    if (cell := config.map_cell_px) > 1:
        cells = [block_reduce(square[..., 1:], (cell, cell, 1)) / cell for square in squares]
        patches = [np.append(one[..., 0], sums) for one, sums in zip(squares, cells, strict=True)]
    x = np.vstack([weights["class_token"], linear(np.array(patches), weights["project"])])
    x += weights["positions"]
    for block in weights["blocks"].values():
        qkv = np.split(linear(norm(x, block["attention_norm"]), block["qkv"]), 3, axis=1)
        heads = zip(*(np.split(part, config.heads, axis=1) for part in qkv), strict=True)
        if config.rotary:
            heads = [(turned(q), turned(k), v) for q, k, v in heads]
        mixed = [special.softmax(q @ k.T / np.sqrt(q.shape[1]), axis=1) @ v for q, k, v in heads]
        x = x + linear(np.hstack(mixed), block["mix"])
        h = linear(norm(x, block["mlp_norm"]), block["expand"])
        if config.gated:
            gate, value = np.split(h, 2, axis=1)
            h = gate * special.expit(gate) * value
        else:
            h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + linear(h, block["contract"])
    if readout := {"phase": phase_coded, "bands": in_bands}.get(config.pool):
        return readout(norm(x[1:], weights["norm"]), weights["readout"])
    return norm(x[0] if config.pool == "class" else x[1:].mean(0), weights["norm"])


@pytest.mark.parametrize(
    ("keys", "runtime", "tolerance"),
    [
        ({}, Runtime(), 1e-4),
        ({"use_map": False, "pool": "mean"}, Runtime(), 1e-4),
        ({}, Runtime("bfloat16"), 0.08),
        ({"pool": "phase"}, Runtime(barriers=True), 1e-4),
        ({"pool": "bands"}, Runtime(), 1e-4),
        (LATER_LAYERS, Runtime(), 1e-4),
    ],
)
def test_against_numpy(keys, runtime, tolerance):
    config = ViTConfig(patch_px=8, width=12, depth=2, heads=3, mlp_width=20, **keys)
    rng = np.random.default_rng(0)

    def drawn(path, leaf):
        values = rng.normal(0, len(leaf) ** -0.5 if leaf.ndim == 2 else 0.05, leaf.shape)
        return np.float32(values + 1 if "scale" in jax.tree_util.keystr(path) else values)

    graph, state = nnx.split(nnx.eval_shape(lambda: ViT(config, CANVAS, runtime, nnx.Rngs(0))))
    state = jax.tree.map_with_path(drawn, state)
    images, maps = (
        rng.integers(0, 256, (3, 32, 32), "u1"),
        rng.integers(0, 40, (3, 32, 32, 2), "u1"),
    )
    result = jax.jit(lambda state: nnx.merge(graph, state)(Canvas(image=images, map=maps)))(state)
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(state))
    expected = [reference(weights, *canvas, config) for canvas in zip(images, maps, strict=True)]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, expected, atol=tolerance)


def test_a_phase_code_tolerates_a_small_shift_and_tells_a_large_one():
    readout = PhaseReadout(64, 4096, 10.0, nnx.Rngs(0))
    shifts_px = np.array([0, 10, 50, 150])
    grids = np.zeros((4, 16, 16, 64), np.float32)
    grids[range(4), 3, shifts_px // 10] = np.random.default_rng(0).normal(size=64)
    codes = np.asarray(jax.jit(lambda tokens: unit(readout(tokens)))(grids.reshape(4, 256, 64)))
    np.testing.assert_allclose(codes @ codes[0], np.exp(-0.5 * (shifts_px / 50) ** 2), atol=0.08)


def test_rotary_heads_begin_by_looking_at_the_four_diagonal_neighbours_of_any_patch():
    query, key, _ = np.tile(neighbourly_bias(4, 24).reshape(3, 1, 1, 4, 24), (1, 1, 50, 1, 1))
    logits = np.einsum("bqhd,bkhd->hqk", rotated(query), rotated(key))[:, 1:, 1:]
    logits = logits.reshape(4, 7, 7, 49)
    for row, column in [(1, 1), (3, 3), (5, 2)]:
        seen = np.column_stack(np.divmod(logits[:, row, column].argmax(1), 7)) - (row, column)
        assert seen.tolist() == [[1, 1], [-1, 1], [-1, -1], [1, -1]]


@pytest.mark.parametrize("source", ["v1", "hf:facebook/dinov2-small"])
def test_weights_of_plain_layers_cannot_start_other_layers(source, monkeypatch):
    monkeypatch.setattr("fpvit.inference.hub.holds_bundle", lambda _: False)
    of_v1 = {"model.width": 128, "model.depth": 3, "model.mlp_width": 256, "model.border_px": 32}
    config = fpvit.load_config("tiny", of_v1 | {"model.rotary": True})
    canvas = fpvit.CanvasSettings(front_end=1)
    with pytest.raises(fpvit.InputError, match=r"Add --config.model.rotary=False$"):
        initial_weights(source, from_training_config(config.model), canvas, "data")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"map_cell_px": 5}, "map_cell_px=5 must divide"),
        ({"map_cell_px": 0}, "at least 1"),
        ({"rotary": True, "width": 18}, "must be even"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(keys, words):
    with pytest.raises(fpvit.InputError, match=words):
        ViTConfig(**keys)


def test_a_stored_description_gains_the_later_keys_with_their_defaults():
    stored = read_description(model_path("v1"))["architecture"]["members"][0]
    assert to_description(from_description(stored)) == to_description(ViTConfig()) | stored
    with pytest.raises(fpvit.InputError, match="multiple of 64"):
        ViTConfig(pool="phase", code_width=100)


def test_the_border_is_not_seen():
    sizes = {"patch_px": 8, "width": 8, "depth": 1, "heads": 1, "mlp_width": 8, "border_px": 4}
    network = random_network("vit", CANVAS, **{f"model.{key}": n for key, n in sizes.items()})
    images = np.full((3, 32, 32), 128, "u1")
    images[1, 28:] = images[1, :, :4] = images[2, 27] = 0
    plain, outside, inside = np.asarray(jax.jit(lambda one: network(one))(Canvas(image=images)))
    assert_same_but_for_rounding(outside, plain, terms=256)
    assert np.abs(inside - plain).max() > 0.01


@pytest.mark.parametrize(
    ("platform", "capability", "precision", "expected"),
    [
        ("cpu", "", "auto", Runtime(barriers=True)),
        ("tpu", "", "auto", Runtime("bfloat16", "xla", resampling="matmul")),
        ("gpu", "7.5", "auto", Runtime("float32", "xla")),
        ("gpu", "9.0", "auto", Runtime("bfloat16", "cudnn")),
        ("gpu", "10.0", "auto", Runtime("bfloat16", "cudnn")),
        ("gpu", "9.0", "float32", Runtime("float32", "xla")),
    ],
)
def test_what_each_device_computes_with(platform, capability, precision, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert choose_runtime(device, precision, "auto", 64) == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_attention_and_its_gradients_are_those_of_jax(dtype, tolerance):
    parts = jax.random.normal(jax.random.key(0), (3, 2, 7, 3, 16), dtype)

    def with_gradients(function):
        result, pull = jax.vjp(lambda parts: function(4 * parts[0], *parts[1:]), parts)
        return result, *pull(parts[0])

    both = map(jax.jit(with_gradients, static_argnums=0), (attend, jax.nn.dot_product_attention))
    for ours, theirs in zip(*both, strict=True):
        assert ours.dtype == dtype
        np.testing.assert_allclose(*map(np.float32, (ours, theirs)), tolerance, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_standardising_and_its_derivatives_are_those_of_flax(dtype, tolerance):
    rows, change = np.random.default_rng(0).normal(1, 3, (2, 5, 24)).astype(np.float32)
    norm = nnx.LayerNorm(24, use_bias=False, use_scale=False, dtype=dtype, rngs=nnx.Rngs(0))

    def with_derivatives(function):
        result, pull = jax.vjp(function, rows)
        return result, *pull(change.astype(result.dtype)), jax.jvp(function, [rows], [change])[1]

    functions = lambda rows: standardised(rows, dtype), lambda rows: norm(rows)
    both = map(jax.jit(with_derivatives, static_argnums=0), functions)
    for ours, theirs in zip(*both, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(*map(np.float32, (ours, theirs)), tolerance, tolerance)
