"""What can be known about a pod without one."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import fpvit
from fpvit.evaluation.verification import roc_of_matrix
from fpvit.matching import histogram, ranking, scores, shortlist, templates, top_k
from fpvit.parallel import mesh as meshes
from tests.parallel.collectives import values_in
from tests.support import ON_CPU, canvas_parts


def compiled_for_64(**overrides):
    line = [sys.executable, "-m", "tests.parallel.collectives", "vit_concat", json.dumps(overrides)]
    found = json.loads(subprocess.check_output(line, env=ON_CPU, cwd=Path(__file__).parents[2]))
    return found["weights"], found["exchanged"]


def test_data_parallel_devices_exchange_the_gradients_and_two_numbers():
    weights, exchanged = compiled_for_64(batch_size=448)
    assert list(exchanged) == ["all-reduce"]
    assert values_in(weights) == 21_665_664 + 35_000 * 384
    assert values_in(exchanged["all-reduce"]) == values_in(weights) + 2  # Loss and accuracy.


@pytest.mark.slow
def test_fsdp_gathers_each_matrix_once_and_no_activation():
    changes = {"mesh.fsdp": 8, "accumulation_steps": 2, "remat": True}
    weights, exchanged = compiled_for_64(batch_size=896, **changes)
    matrices = [shape for shape in weights if len(shape) == 2]
    assert sorted(exchanged.pop("all-gather")) == sorted(matrices)
    # Within a group and then between groups. XLA's CPU back end makes no reduce-scatter.
    reduced = exchanged.pop("all-reduce") + exchanged.pop("reduce-scatter", [])
    sizes = {math.prod(shape) // parts for shape in weights for parts in (1, 8)}
    assert {math.prod(shape) for shape in reduced} <= {1, *sizes}
    assert values_in(reduced) < 1.13 * values_in(weights)
    assert not exchanged


def test_the_score_kernels_lower_for_tpu_and_cuda(monkeypatch):
    lowered = {}

    def spy_on(module, name):
        kernel = getattr(module, name)

        def spy(*arguments):
            traced = any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(arguments))
            if not traced and name not in lowered:
                program = kernel.trace(*arguments).lower(lowering_platforms=("tpu", "cuda"))
                lowered[name] = program.as_text()
            return kernel(*arguments)

        monkeypatch.setattr(module, name, spy)

    kernels = {"cosine_scores": scores, "_add_tile": histogram, "_search_block": ranking}
    kernels |= {"_merge": top_k, "_describe": templates, "_score": templates}
    kernels |= {"_slots_of": histogram, "_encode": shortlist, "_greatest": shortlist}
    for name, module in kernels.items():
        spy_on(module, name)
    mesh, rows = meshes.make_mesh(), np.arange(16)
    vectors, everyone = np.eye(16, dtype=np.float32), np.ones(16, bool)
    roc_of_matrix(scores.ScoreMatrix(vectors, mesh), rows // 2, everyone, fars=())
    ranking.search_embeddings(vectors, rows, rows, rows, everyone, mesh)
    top_k.top_k(vectors, [top_k.make_block(vectors, rows, mesh)], 1, mesh)
    shortlist.shortlists(vectors, [shortlist.make_coded_block(vectors, rows, mesh)], 8, mesh)
    canvases = [canvas_parts(0), canvas_parts(1)]
    templates.match_all(templates.Templates.of(canvases, fpvit.CanvasSettings()), mesh)
    assert set(lowered) == set(kernels)
    for name in ("cosine_scores", "_search_block", "_merge"):
        assert "precision = [HIGHEST, HIGHEST]" in lowered[name]


def test_a_group_stays_within_a_slice_and_a_host(monkeypatch):
    monkeypatch.setattr(meshes, "Mesh", lambda grid, *_, **__: grid)
    devices = [
        SimpleNamespace(platform="tpu", slice_index=host % 2, process_index=host)
        for host in range(4)
        for _ in range(4)
    ]
    devices = list(np.random.default_rng(0).permutation(devices))
    for group in meshes.make_mesh(devices, fsdp=8):
        assert len({device.slice_index for device in group}) == 1
    for group in meshes.make_mesh(devices, fsdp=4):
        assert len({device.process_index for device in group}) == 1
