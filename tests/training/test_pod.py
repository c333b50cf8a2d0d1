"""What can be known about a pod without one."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fpvit.base import mesh as meshes
from tests.support import ON_CPU
from tests.training.collectives import values_in


def compiled_for_64(**overrides):
    overrides["model.depth"] = 2
    line = [sys.executable, "-m", "tests.training.collectives", "vit_concat", json.dumps(overrides)]
    found = json.loads(subprocess.check_output(line, env=ON_CPU, cwd=Path(__file__).parents[2]))
    return found["weights"], found["exchanged"]


@pytest.mark.slow
def test_data_parallel_devices_exchange_the_gradients_and_two_numbers():
    weights, exchanged = compiled_for_64(batch_size=448)
    assert list(exchanged) == ["all-reduce"]
    # This is ViT Concat without ten of its blocks, and with the classifier.
    assert values_in(weights) == 21_665_664 - 10 * 1_774_464 + 35_000 * 384
    # The loss and the accuracy are added. The blocks' norms get their gradients from the kernels'.
    assert values_in(exchanged["all-reduce"]) == values_in(weights) + 2 - 2 * 4 * 384


@pytest.mark.slow
def test_fsdp_gathers_each_matrix_once_and_no_activation():
    changes = {"mesh.fsdp": 8, "accumulation_steps": 2, "remat": True}
    weights, exchanged = compiled_for_64(batch_size=896, **changes)
    matrices = [shape for shape in weights if len(shape) == 2]
    assert sorted(exchanged.pop("all-gather")) == sorted(matrices)
    # XLA's CPU back end makes no reduce-scatter.
    reduced = exchanged.pop("all-reduce") + exchanged.pop("reduce-scatter", [])
    assert values_in(reduced) <= values_in(weights)
    assert not exchanged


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
