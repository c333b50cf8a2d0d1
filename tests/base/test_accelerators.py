"""Only work that gains from an accelerator opens it, and a busy one gives no traceback."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.base import machine
from fpvit.cli.main import main
from fpvit.front_ends import sources
from fpvit.inference import extraction, gallery_search
from fpvit.inference.extraction import open_model
from tests.support import ON_CPU

PRINTS = Path(__file__).parents[1] / "stored/76dd2c8/prints"

# JAX finds this plug-in as it finds a real one, and fails as it does on a TPU that is in use.
BUSY_PLUGIN = """
import jax.extend.backend

def initialize():
    def busy():
        print("opened")
        raise RuntimeError("The device is already in use by another process.")

    jax.extend.backend.register_backend_factory("busy", busy, priority=500, fail_quietly=False)
"""
BESIDE_A_RUN = """
import sys
from fpvit.base import machine
from fpvit.cli.main import main

machine._OTHER_FILES = (sys.executable,)
print([main(line.split()) for line in sys.argv[1:]], "jax" in sys.modules)
"""


def beside_a_run(folder, *lines):
    (folder / "jax_plugins").mkdir(exist_ok=True)
    (folder / "jax_plugins/busy.py").write_text(BUSY_PLUGIN)
    (folder / "prints").symlink_to(PRINTS)
    env = {name: value for name, value in ON_CPU.items() if name != "JAX_PLATFORMS"}
    env["PYTHONPATH"] += f":{Path(fpvit.__file__).parents[1]}"
    line = [sys.executable, "-c", BESIDE_A_RUN, *lines]
    return subprocess.run(line, cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture
def opened(monkeypatch):
    """Pretends that there is an accelerator, and lists each time that it is opened."""
    times = []
    monkeypatch.setattr(machine, "is_equipped", lambda: True)
    for module in (machine, gallery_search):
        monkeypatch.setattr(module, "accelerator_count", lambda: times.append(1) or 1)
    return times


@pytest.mark.slow
def test_short_commands_leave_the_accelerator_alone(tmp_path):
    one, other = "prints/000001_1.png", "prints/000001_2.png"
    lines = [f"compare {one} {other}", f"enroll g.db {one}", f"search g.db {other}"]
    lines += [f"embed {one} --out a.npz", "prepare prints --out shards --workers 1"]
    done = beside_a_run(tmp_path, *lines)
    assert "[0, 0, 0, 0, 0]" in done.stdout and "opened" not in done.stdout, done.stderr


@pytest.mark.slow
def test_a_flax_model_works_on_the_cpu_if_the_accelerator_is_busy(tmp_path):
    model = PRINTS.parents[1] / "v1/run"
    done = beside_a_run(tmp_path, f"embed prints/000001_1.png --model {model} --out a.npz")
    assert "[0]" in done.stdout and done.stdout.count("opened") == 1, done.stderr
    assert "done on the CPU" in done.stderr and "already in use" in done.stderr


def test_a_command_that_needs_a_busy_accelerator_says_what_to_do(monkeypatch, capsys):
    def busy():
        raise RuntimeError("Unable to initialize backend 'tpu': in use (set JAX_PLATFORMS='' to)")

    monkeypatch.setattr("jax.device_count", busy)
    assert main(["info"]) == 2
    assert "'tpu': in use\nIf another program holds" in capsys.readouterr().err


def test_a_job_that_asks_for_cuda_does_not_take_the_cpus_of_a_node_without_it(monkeypatch, capsys):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.setattr(machine, "_NVIDIA_FILES", ())
    assert main(["info"]) == 2
    assert "shows no NVIDIA GPU" in capsys.readouterr().err


def test_a_plug_in_without_its_device_is_no_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr(machine, "_NVIDIA_FILES", ())
    monkeypatch.setattr(machine, "_OTHER_FILES", (f"{tmp_path}/accel*",))
    assert not machine.is_equipped.__wrapped__()
    (tmp_path / "accel0").touch()
    assert machine.is_equipped.__wrapped__()


@pytest.mark.parametrize("count", [0, 2, 3, 4, 9])
def test_only_what_follows_the_first_items_goes_to_the_devices(count, opened):
    routes = (lambda items, where=where: ((where, i) for i in items) for where in "cd")
    found = list(machine.cores_then_devices(range(count), 3, *routes))
    assert found == [("c" if i < 3 else "d", i) for i in range(count)]
    assert len(opened) == (count > 3)


@pytest.mark.slow
def test_a_long_call_gives_the_same_vectors_after_it_has_moved_to_jax(opened, grey, monkeypatch):
    monkeypatch.setattr(extraction, "_PRINTS_ON_CORES", 1)
    model = open_model(PRINTS.parent / "adapted")
    canvas = sources.canvas_of(sources.Source("a", "", image=grey), model.canvas)
    first, failed, last = extraction._embed_each(model, [canvas, None, canvas])
    assert failed is None and len(opened) == 1
    np.testing.assert_allclose(last, first, atol=1e-4)


def test_a_small_gallery_is_searched_on_the_cores(opened, grey, tmp_path):
    gallery = fpvit.Gallery(tmp_path / "g.db", PRINTS.parent / "adapted")
    gallery.enroll(grey, id="ann")
    for _ in range(2):
        assert gallery.search(grey, exact=True)[0].candidates[0].id == "ann"
    assert not opened
