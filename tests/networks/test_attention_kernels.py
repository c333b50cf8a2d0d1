"""The cuDNN kernel cannot run here, so XLA's attention stands in for it, under the same rules."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx
from jax.flatten_util import ravel_pytree

import fpvit
from fpvit.base.hardware import KINDS
from fpvit.base.mesh import make_mesh
from fpvit.networks.layers import attend, attend_with_cudnn, cudnn_fault
from fpvit.networks.network import Runtime
from fpvit.networks.vit import ViT, ViTConfig
from fpvit.prints.canvas import Canvas
from fpvit.training import job
from fpvit.training.step import Trainer
from tests.rounding import assert_same_but_for_rounding
from tests.support import PLAIN_RUN, SMALL_CANVAS


@jax.custom_vjp
def spoilt(padded):
    """Leaves no number in the gradient of the last token, which cuDNN need not write."""
    return padded


spoilt.defvjp(lambda padded: (padded, None), lambda _, change: (change.at[:, -1].set(np.nan),))


@pytest.fixture
def kernel(monkeypatch):
    real, batches = jax.nn.dot_product_attention, []

    def stand_in(query, key, value, implementation, key_value_seq_lengths):
        assert (implementation, query.shape[1] % 2, key.shape[1] % 2) == ("cudnn", 0, 0)
        batches.append(len(query))
        if key_value_seq_lengths is not None:
            key, value = spoilt(key), spoilt(value)
        return real(query, key, value, key_value_seq_lengths=key_value_seq_lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return batches


@pytest.mark.parametrize("count", [5, 6])
def test_padding_changes_neither_results_nor_gradients(count, kernel):
    parts = np.random.default_rng(0).normal(size=(4, 16, 6, 2, 8)).astype(np.float32)

    def with_gradients(function):
        result, pull_back = jax.vjp(function, *parts[:3])
        return result, *pull_back(parts[3])

    def plain(query, key, value):
        return attend(query, key[:, :count], value[:, :count])

    fused = functools.partial(attend_with_cudnn, count=count, mesh=make_mesh(fsdp=2))
    both = map(jax.jit(with_gradients, static_argnums=0), (fused, plain))
    for ours, theirs in zip(*both, strict=True):
        assert_same_but_for_rounding(ours, theirs, terms=8 * count**2)
    assert kernel == [2], "each of the eight devices gets its own rows"


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"pool": "mean", "rotary": True, "gated": True}])
def test_a_vit_learns_the_same_with_its_token_of_padding(keys, kernel):
    config = ViTConfig(patch_px=16, width=8, depth=2, heads=1, mlp_width=8, use_map=False, **keys)
    canvas, rng = fpvit.CanvasSettings(window_px=64, size_px=32), np.random.default_rng(0)
    batch = Canvas(image=rng.integers(0, 256, (2, 32, 32), "u1"))

    def split(attention):
        runtime = Runtime(attention=attention)
        return nnx.split(nnx.eval_shape(lambda: ViT(config, canvas, runtime, nnx.Rngs(0))))

    (fused, shapes), (plain, _) = split("cudnn"), split("xla")
    weights = jax.tree.map(lambda one: np.float32(rng.normal(0, 0.5, one.shape)), shapes)
    learn = jax.grad(lambda weights, graph: (nnx.merge(graph, weights)(batch) ** 3).sum())
    ours, theirs = (
        ravel_pytree(jax.jit(learn, static_argnums=1)(weights, graph))[0]
        for graph in (fused, plain)
    )
    assert kernel
    np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_the_trial_passes_a_kernel_that_works(kernel):
    assert cudnn_fault(16) is None


def test_the_trial_finds_a_kernel_that_attends_to_the_padding_or_is_missing(monkeypatch):
    assert "not found for platform cpu" in cudnn_fault(16)

    def wrong(query, key, value, **_):
        return attend(query, key.at[:, -1].set(9), value)

    monkeypatch.setattr(jax.nn, "dot_product_attention", wrong)
    assert cudnn_fault(16) == "its results differ from XLA's"


def test_a_run_goes_on_without_a_kernel_that_fails_unless_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(job, "Trainer", functools.partial(Trainer, device=KINDS["h100"]))
    monkeypatch.setattr(job, "cudnn_fault", lambda width: f"no kernel of width {width}")

    def trainer(attention):
        config = fpvit.load_config("tiny", PLAIN_RUN | {"model.width": 16, "attention": attention})
        return job._trainer.__wrapped__(config.to_json(), SMALL_CANVAS, 4, 4, make_mesh())

    assert trainer("auto").runtime.attention == "xla"
    assert "no kernel of width 8" in caplog.text
    with pytest.raises(fpvit.InputError, match="attention=xla"):
        trainer("cudnn")


@pytest.mark.slow
def test_validation_runs_without_the_kernel_and_the_mesh_of_all_hosts():
    config = fpvit.load_config("tiny", PLAIN_RUN | {"model.width": 16})
    trainer = Trainer(config, SMALL_CANVAS, 4, 4, make_mesh(), KINDS["h100"])
    assert trainer.runtime.attention == "cudnn"
    state = jax.tree.map(lambda one: jax.device_put(np.zeros(one.shape)), trainer.abstract_state())
    runtime = trainer.network(state).blocks[0].runtime
    assert (runtime.attention, runtime.mesh) == ("xla", None)
