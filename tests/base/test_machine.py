"""How the processes of one machine divide its cores, memory and GPUs."""

import contextlib
import os
import socket
import uuid

import jax
import pytest

import fpvit
from fpvit.base import hosts, machine
from fpvit.base.machine import Share

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.mark.parametrize(("others_cores", "cores"), [(range(24), 6), (range(24, 48), 24)])
def test_cores_are_divided_unless_they_are_bound_already(others_cores, cores, monkeypatch):
    others = [[socket.gethostname(), list(others_cores)]] * 3 + [["elsewhere", [0]]] * 4
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(24)), raising=False)
    monkeypatch.setattr(machine, "whole_machine", lambda: Share(24, 1000))
    monkeypatch.setattr(hosts, "exchange", lambda own: [own, *others])
    assert machine.own_share() == Share(cores, 250)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 5000}),
        ("0::/job/task", {"job/memory.max": 5000, "job/task/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_a_containers_or_jobs_memory_limit_counts(groups, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.whole_machine().memory_bytes == 5000


@pytest.fixture
def environment(monkeypatch):
    """Is a copy of the environment without any setting for GPUs."""
    settings = ("XLA_PYTHON", "XLA_CLIENT", "CUDA_", "JAX_CUDA", "JAX_LOCAL")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    monkeypatch.setattr(os, "environ", kept)
    return kept


@pytest.mark.parametrize(
    ("here", "settings", "expected"),
    [
        ([4, 5, 6, 7], {}, ["0", "1", "2", "3"]),
        ([1, 6], {}, ["0,1", "2,3"]),
        ([0, 1], {"CUDA_VISIBLE_DEVICES": "3,1"}, ["0", "1"]),
        ([3], {}, []),
        ([0, 1], {"CUDA_VISIBLE_DEVICES": "2"}, []),
        ([0, 1], {"JAX_LOCAL_DEVICE_IDS": "2"}, []),
    ],
)
def test_processes_on_one_machine_divide_its_gpus(
    here, settings, expected, environment, tmp_path, monkeypatch
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU-%s\\n' a b c d\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment.update(settings, PATH=str(tmp_path))
    monkeypatch.setattr(os, "get_exec_path", lambda _=None: [str(tmp_path)])
    chosen, job, other_job = [], f"{uuid.uuid4()}:1", f"{uuid.uuid4()}:1"
    assert "jax_cuda_visible_devices" in jax.config.values
    monkeypatch.setattr(jax.config, "update", lambda *setting: chosen.append(setting))
    with machine.divided(other_job, 8, 2), contextlib.ExitStack() as joining:
        for process in reversed(here):
            joining.enter_context(machine.divided(job, 8, process))
    assert chosen == [("jax_cuda_visible_devices", ids) for ids in expected]


def test_loading_a_model_reserves_no_gpu_memory(run, monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "CLIENT" not in k})
    fpvit.load(run)
    assert os.environ[PREALLOCATE] == "false"
