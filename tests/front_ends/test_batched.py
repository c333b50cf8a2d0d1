"""Front end 2 gives the same results in batches on devices as it does in NumPy workers."""

import dataclasses
import itertools
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import fpvit
from fpvit.base import machine
from fpvit.base import mesh as meshes
from fpvit.front_ends import sources
from fpvit.front_ends.sources import SETTING, Source, make_canvases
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
    ("choice", "workers", "front_end", "on_devices"),
    [
        ("", 2, 2, "c"),
        ("auto", 9, 2, ""),
        ("auto", 2, 1, ""),
        ("workers", 2, 2, ""),
        ("Devices", 9, 2, "abc"),
        ("devices", 2, 1, ""),
    ],
)
def test_by_default_the_devices_get_only_the_rest_of_a_long_call_on_few_cores(
    choice, workers, front_end, on_devices, monkeypatch
):
    def route(place):
        return lambda _, given, **__: (sources.Outcome(one.name, place) for one in given)

    monkeypatch.setattr(machine, "is_equipped", lambda: True)
    monkeypatch.setattr(machine, "accelerator_count", lambda: 1)
    monkeypatch.setattr(sources, "_PRINTS_ON_CORES", 2)
    monkeypatch.setattr(sources, "with_workers", lambda given, count: (given, count))
    monkeypatch.setattr(sources, "map_in_chunks", route("cores"))
    monkeypatch.setattr(sources, "_in_batches", route("devices"))
    monkeypatch.setenv(SETTING, choice)
    settings = fpvit.CanvasSettings(front_end=front_end)
    found = list(make_canvases([Source(name, name) for name in "abc"], settings, workers))
    assert [one.name for one in found] == [one.path for one in found] == list("abc")
    assert "".join(one.name for one in found if one.product == "devices") == on_devices


def test_the_padding_of_a_short_batch_is_not_fetched(two_devices, monkeypatch):
    monkeypatch.setattr(batched, "batch_size", lambda *_: 16)
    monkeypatch.setattr(batched, "_program_on", lambda *_: lambda weights, grey, sizes: sizes)
    images = [types.SimpleNamespace(grey=np.zeros((side, 8))) for side in (1, 2, 3)]
    assert batched._run(images[:1], 8, CANVAS, two_devices).tolist() == [[1, 8]]
    assert batched._run(images, 8, CANVAS, two_devices)[:, 0].tolist() == [1, 2, 3, 0]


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
