"""The cuDNN kernel cannot run here, so XLA's attention stands in for it, under the same rules."""

import functools

import jax
import numpy as np
import pytest

import fpvit
from fpvit.base.hardware import KINDS
from fpvit.base.mesh import make_mesh
from fpvit.networks.layers import attend, attend_with_cudnn, cudnn_fault
from fpvit.training import job
from fpvit.training.step import Trainer
from tests.rounding import assert_same_but_for_rounding
from tests.support import PLAIN_RUN, SMALL_CANVAS


@pytest.fixture
def kernel(monkeypatch):
    real, batches = jax.nn.dot_product_attention, []

    def stand_in(query, key, value, implementation, **lengths):
        assert (implementation, query.shape[1] % 2, key.shape[1] % 2) == ("cudnn", 0, 0)
        batches.append(len(query))
        return real(query, key, value, **lengths)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    return batches


@pytest.mark.parametrize("tokens", [5, 6])
def test_padding_changes_neither_results_nor_gradients(tokens, kernel):
    parts = np.random.default_rng(0).normal(size=(4, 16, tokens, 2, 8)).astype(np.float32)

    def with_gradients(function):
        result, pull_back = jax.vjp(function, *parts[:3])
        return result, *pull_back(parts[3])

    fused = functools.partial(attend_with_cudnn, mesh=make_mesh(fsdp=2))
    both = map(jax.jit(with_gradients, static_argnums=0), (fused, attend))
    for ours, theirs in zip(*both, strict=True):
        assert_same_but_for_rounding(ours, theirs, terms=8 * tokens**2)
    assert kernel == [2], "each of the eight devices gets its own rows"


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
