"""Front end 2 gives the same results in batches on devices as it does in NumPy workers."""

import dataclasses
import importlib.machinery
import itertools
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import fpvit
from fpvit.base import mesh as meshes
from fpvit.front_ends.sources import SETTING, Source, batches_for, make_canvases
from fpvit.front_ends.v2 import batched
from fpvit.front_ends.v2.operations import packaged_weights
from fpvit.front_ends.v2.single_print import Rescaled
from fpvit.front_ends.v2.spirals import SLOTS
from fpvit.prints.minutiae import Minutiae
from tests.programs import is_exact, most_look_ups, products
from tests.support import ON_CPU, impression, save

CANVAS = fpvit.CanvasSettings(front_end=2)


@pytest.fixture
def two_devices(monkeypatch):
    mesh = meshes.make_mesh(jax.devices()[:2])
    monkeypatch.setattr(batched, "local_mesh", lambda: mesh)
    return mesh


def assert_same_canvas(found, wanted):
    found, wanted = dict(found), dict(wanted)
    np.testing.assert_allclose(found.pop("pose"), wanted.pop("pose"), atol=0.01)
    np.testing.assert_allclose(found.pop("minutiae"), wanted.pop("minutiae"), atol=2e-3)
    for name, part in wanted.items():
        gap = abs((found[name] - part).astype(np.int8))  # The ridges' angle wraps around.
        assert gap.max() <= (name != "mask") and gap.mean() < 1e-3


@pytest.mark.slow
def test_both_routes_give_the_same_outcomes_in_order(two_devices, grey, tmp_path, monkeypatch):
    """NumPy pads to a multiple of 32 px and the devices to 512 or 800, which changes nothing."""
    own = Minutiae.from_array([[150 + 20 * n, 160 + 15 * n, n, 1, 0.5] for n in range(5)])
    noise = np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)
    (tmp_path / "broken.png").write_bytes(b"no image")
    (tmp_path / "folder.png").mkdir()
    images = {
        "odd": impression(1).image[3:, 10:],
        "two": np.hstack([grey, impression(1).image]),
        "blank": 0 * grey,
        "wide": np.pad(grey, [(0, 0), (170, 0)], constant_values=255),
        "inverted": 255 - grey,
        "noise": noise,
        "small": grey[170:250, 150:230],
    }
    sources = [Source(n, str(save(image, tmp_path / f"{n}.png"))) for n, image in images.items()]
    sources[1:1] = [Source(name, str(tmp_path / f"{name}.png")) for name in ("broken", "folder")]
    sources += [
        Source("own", "", 1000, image=grey.repeat(2, 0).repeat(2, 1), minutiae=own.scaled(2, 2)),
        Source("allowed", sources[3].path, allow_unusable=True),
    ]
    monkeypatch.setenv(SETTING, "workers")
    by_workers = list(make_canvases(sources, CANVAS, workers=1))
    usable = [outcome.name for outcome in by_workers if outcome.product]
    assert usable == ["odd", "wide", "inverted", "own", "allowed"]
    np.testing.assert_allclose(by_workers[-2].product.minutiae[:, 2], range(5), atol=1e-6)

    monkeypatch.setenv(SETTING, "devices")
    monkeypatch.setattr("fpvit.front_ends.v2.findings.complete", None)
    monkeypatch.setattr("fpvit.front_ends.v2.window.draw_ridges", None)
    for found, wanted in zip(make_canvases(sources, CANVAS, workers=2), by_workers, strict=True):
        assert dataclasses.replace(found, product=None, quality=None) == dataclasses.replace(
            wanted, product=None, quality=None
        )
        assert found.quality == pytest.approx(wanted.quality, abs=0.01)
        if wanted.product:
            assert_same_canvas(found.product, wanted.product)


def test_a_stream_of_any_sizes_is_read_one_batch_ahead_and_keeps_its_order(monkeypatch):
    monkeypatch.setattr(meshes, "platform_of", lambda _: "gpu")
    mesh, rng, taken, shapes = meshes.local_mesh(), np.random.default_rng(0), [], set()

    def run(images, side, *_):
        assert all(max(image.grey.shape) <= side for image in images)
        assert len(images) <= batched.batch_size(side, mesh)
        shapes.add(side)
        return images

    def endless():
        while True:
            shape = rng.integers(32, rng.choice([512, 900, 2501], p=[0.8, 0.1, 0.1]), 2)
            image = Rescaled(np.broadcast_to(0.0, shape), *[None] * (len(Rescaled._fields) - 1))
            taken.append(image if rng.random() > 0.1 else None)
            yield taken[-1]

    monkeypatch.setattr(batched, "_run", run)
    monkeypatch.setattr(batched, "_finish", lambda image, results, row, _: results[row])
    for place, finish in enumerate(itertools.islice(batched.analyse_all(endless(), CANVAS), 900)):
        assert (finish and finish()) is taken[place]
        assert len(taken) - place <= 16 * mesh.size
    assert shapes == set(batched.SIDES_PX)
    assert [batched.batch_size(side, mesh) // mesh.size for side in sorted(shapes)] == [16, 6, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "devices"), [("cuda", 1), ("tpu", 8)])
def test_it_lowers_for_accelerators(platform, devices, monkeypatch):
    monkeypatch.setattr(meshes, "platform_of", lambda _: platform.replace("cuda", "gpu"))
    mesh = meshes.make_mesh(jax.devices()[:devices])
    rows = batched.batch_size(512, mesh)
    grey, sizes = jax.ShapeDtypeStruct((rows, 512, 512), "f4"), np.zeros((rows, 2), np.int32)
    traced = batched._program_on.__wrapped__(mesh, CANVAS).trace(packaged_weights(), grey, sizes)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert products(program) and all(map(is_exact, products(program)))
    assert most_look_ups(program) == rows // devices * SLOTS
    assert not any(name in program for name in ("all_gather", "all_reduce", "callback"))


@pytest.mark.parametrize(
    ("choice", "driver", "platform", "front_end", "on_devices"),
    [
        ("", "libtpu", "tpu", 2, True),
        ("auto", "jax_plugins", "gpu", 2, True),
        ("auto", "jax_plugins", "cpu", 2, False),
        ("auto", "jax_plugins", "gpu", 1, False),
        ("workers", "jax_plugins", "gpu", 2, False),
        ("Devices", "no_driver", "cpu", 2, True),
        ("devices", "no_driver", "cpu", 1, False),
    ],
)
def test_the_route_follows_the_default_device_and_the_setting(
    choice, driver, platform, front_end, on_devices, monkeypatch
):
    jax.devices()  # JAX has started on the CPU, so it never looks at the empty stand-in below.
    stand_in = types.ModuleType(driver)
    stand_in.__spec__ = importlib.machinery.ModuleSpec(driver, None)
    monkeypatch.setitem(sys.modules, driver, stand_in)
    monkeypatch.setattr(meshes, "platform_of", lambda _: platform)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv(SETTING, choice)
    chosen = batches_for(fpvit.CanvasSettings(front_end=front_end))
    assert chosen is (batched.BATCHES if on_devices else None)


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv(SETTING, "device")
    with pytest.raises(fpvit.InputError, match=r"FPVIT_FRONT_END_ON.*Did you mean 'devices'"):
        make_canvases([], CANVAS)


@pytest.mark.slow
def test_a_machine_without_an_accelerator_makes_canvases_without_importing_jax(grey, tmp_path):
    script = (
        "import sys, fpvit; from fpvit.front_ends.sources import Source, canvas_of\n"
        "sys.modules.update(jax_plugins=None, libtpu=None)\n"
        "canvas_of(Source('a', sys.argv[1]), fpvit.CanvasSettings(front_end=2))\n"
        "assert 'jax' not in sys.modules"
    )
    unset = {name: value for name, value in ON_CPU.items() if name != "JAX_PLATFORMS"}
    line = [sys.executable, "-c", script, save(grey, tmp_path / "a.png")]
    subprocess.run(line, env=unset, check=True)
