"""Lowers the kernels of embed, evaluate and search as each accelerator would get them."""

import sys

import jax
import numpy as np
import pytest

import fpvit
from fpvit.base.mesh import make_mesh, platform_of
from fpvit.evaluation.verification import roc_of_matrix
from fpvit.inference import model
from fpvit.inference.model import load_model
from fpvit.matching import histogram, local_on_devices, scores
from tests.programs import is_exact, most_look_ups, products
from tests.support import NARROW, canvas_parts, random_network


class Lowered(Exception):
    """Ends a job at the kernel that a test is after, since a CPU would be slow to run it."""


@pytest.fixture(params=[("gpu", 1), ("tpu", 8)], ids=["h100 or t4", "v6e"])
def mesh(request, monkeypatch):
    """CPU devices that claim to be accelerators. The two GPUs get the same float32 kernels."""
    platform, devices = request.param
    for module in list(sys.modules.values()):
        if module.__name__.startswith("fpvit.") and vars(module).get("platform_of") is platform_of:
            monkeypatch.setattr(module, "platform_of", lambda _: platform)
    model._forward_on.cache_clear()
    yield make_mesh(jax.devices()[:devices])
    model._forward_on.cache_clear()


def lower(kernel, arguments, mesh):
    platform = "tpu" if mesh.size > 1 else "cuda"
    return kernel.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def program_of(module, name, job, mesh):
    kernel = getattr(module, name)

    def spy(*arguments):
        raise Lowered(lower(kernel, arguments, mesh))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Lowered) as stopped:
        patch.setattr(module, name, spy)
        job()
    return str(stopped.value)


@pytest.mark.parametrize(
    "preset",
    ["v1", *(pytest.param(p, marks=pytest.mark.slow) for p in ("resnet50", "deepprint"))],
)
def test_embed(preset, mesh, monkeypatch):
    canvas, kernel = fpvit.CanvasSettings(), model._forward_on(mesh)
    network = (
        load_model(preset).network if preset == "v1" else random_network(preset, canvas, **NARROW)
    )

    def spy(*arguments):
        raise Lowered(lower(kernel, arguments, mesh))

    with monkeypatch.context() as patch, pytest.raises(Lowered) as stopped:
        patch.setattr(model, "_forward_on", lambda _: spy)
        model.embed_canvases(network, [canvas_parts(0)], mesh)
    program = str(stopped.value)
    assert all(map(is_exact, products(program)))
    if mesh.size > 1:
        assert most_look_ups(program) <= model.batch_size_on(mesh)


def test_evaluate(mesh):
    rows, vectors, everyone = np.arange(16), np.eye(16, dtype=np.float32), np.ones(16, bool)

    def verification():
        roc_of_matrix(scores.ScoreMatrix(vectors, mesh), rows // 2, everyone, fars=())

    def identification():
        scores.search_embeddings(vectors, rows, rows, rows, everyone, mesh)

    for module, name, job in (
        (scores, "cosine_scores", verification),
        (scores, "_search_block", identification),
    ):
        (product,) = products(program_of(module, name, job, mesh))
        assert is_exact(product)
    assert most_look_ups(program_of(histogram, "_slots_of", verification, mesh)) == 0
    counting = program_of(histogram, "_add_tile", verification, mesh)
    assert most_look_ups(counting) == (0 if mesh.size > 1 else 16 * 16)


def test_search(mesh):
    rows, vectors = np.arange(16), np.eye(16, dtype=np.float32)

    def exact():
        scores.best_keys(vectors, [scores.make_block(vectors, rows, mesh)], 1, mesh)

    (product,) = products(program_of(scores, "_merge", exact, mesh))
    assert is_exact(product)


@pytest.mark.slow
def test_rerank(mesh, monkeypatch):
    monkeypatch.setattr(local_on_devices, "_ACCELERATOR_BLOCK", 8)
    prints = local_on_devices.LocalFeatures.of(
        [canvas_parts(0), canvas_parts(1)], fpvit.CanvasSettings()
    )
    described, scored = (
        program_of(local_on_devices, name, lambda: local_on_devices.match_all(prints, mesh), mesh)
        for name in ("_describe", "_score")
    )
    assert all(map(is_exact, products(described) + products(scored)))
    if mesh.size > 1:
        assert most_look_ups(described) < 100
