"""SavedModel, LiteRT and timm give what fpvit does in their own runtimes, and need no fpvit."""

import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference import export as writing
from fpvit.inference import export_tensorflow
from fpvit.inference.model import (
    Model,
    assemble,
    description_of,
    load_model,
    save_model,
    weights_of,
)
from fpvit.networks import published
from fpvit.networks.table import from_training_config
from tests.inference import runtimes
from tests.inference.pixel_programs import agreement, by_fpvit
from tests.support import ON_CPU, SMALL_CANVAS, SMALL_RUN, impression, random_network, save

SMALL_VIT = {"model.width": 24, "model.depth": 2, "model.heads": 2, "model.mlp_width": 32}
# Each of these goes on from the manual's program, and saves what the matcher makes of golden pairs.
PAIRS_IN_A_SESSION = """
golden = np.load("served/1/golden.npz")
with tf.compat.v1.Session(graph=tf.Graph()) as session:  # TensorFlow Serving loads it so.
    pairs = tf.compat.v1.saved_model.load(session, ["serve"], "served/1").signature_def["matcher"]
    given = {tensor.name: golden[name] for name, tensor in pairs.inputs.items()}
    np.savez("pairs.npz", **session.run({n: t.name for n, t in pairs.outputs.items()}, given))
"""
PAIRS_IN_LITERT = """
golden, names = np.load("pixels.tflite.golden.npz"), ("first", "second", "far")
match = Interpreter("pixels.matcher.tflite").get_signature_runner()
rows = [match(**{n: golden[n][row, None] for n in names}) for row in range(len(golden["far"]))]
np.savez("pairs.npz", **{name: np.concatenate([row[name] for row in rows]) for name in rows[0]})
"""


def needs(format):
    return pytest.mark.skipif(bool(reason := runtimes.missing(format)), reason=reason or "")


def bundle_of(folder, preset, canvas=SMALL_CANVAS, **settings):
    save_model(Model(random_network(preset, canvas, **settings), canvas, {}), folder)
    return folder


def images_in(folder):
    """Two prints and a blank image, of 330 x 380 px."""
    images = [impression(n).image[:380, :330] for n in (0, 1)] + [np.full((380, 330), 255, "B")]
    return [save(image, folder / f"{number}.png") for number, image in enumerate(images)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "flags", "afterwards"),
    [
        pytest.param("savedmodel", [], PAIRS_IN_A_SESSION, marks=needs("savedmodel"), id="saved"),
        pytest.param(
            "litert", ["--size=330x380"], PAIRS_IN_LITERT, marks=needs("litert"), id="lite"
        ),
    ],
)
def test_the_manuals_program_embeds_and_matches(format, flags, afterwards, tmp_path, capfd):
    out, was_imported = tmp_path / runtimes.PLACES[format], "tensorflow" in sys.modules
    assert not main(["export", f"--format={format}", "--matcher", *flags, f"--out={out}"])
    shown, noise = capfd.readouterr()
    size = "1 x 380 x 330" if flags else "batch x height x width"
    assert f"image: {size} uint8" in shown and "matcher output" in shown
    assert not noise and ("tensorflow" in sys.modules) == was_imported

    files = images_in(tmp_path)
    found = runtimes.embed_files(format, tmp_path, files, afterwards)
    vectors, qualities = by_fpvit("latest", files)
    assert agreement(found[0], vectors).min() >= 0.999
    assert found[0].any(1).tolist() == [True, True, False]
    np.testing.assert_allclose(found[1], qualities, atol=0.1)
    golden = np.load(out / "golden.npz" if out.is_dir() else f"{out}.golden.npz")
    pairs = np.load(tmp_path / "pairs.npz")
    assert pairs["match"].tolist() == golden["match"].tolist() and 0 < pairs["match"].mean() < 1
    np.testing.assert_allclose(pairs["score"], golden["score"], atol=1e-4)

    assert not main(["info", str(out)]) and capfd.readouterr().out == shown and fpvit.check(out)
    graph = out / "saved_model.pb" if out.is_dir() else out
    assert fpvit.__path__[0].encode() not in graph.read_bytes()
    other = next(out.glob("variables/*.data-*"), tmp_path / "pixels.matcher.tflite")
    other.write_bytes(other.read_bytes()[:-1])
    (finding,) = fpvit.check(out).findings
    assert finding.state == "damaged" and other.name in finding.detail


@pytest.mark.slow
@needs("litert")
def test_a_vit_with_int8_weights_takes_about_a_byte_for_each(tmp_path):
    canvas = dataclasses.replace(SMALL_CANVAS, front_end=2)
    model = bundle_of(tmp_path / "vit", "vit_concat", canvas, **{"model.depth": 2})
    out = fpvit.export(tmp_path / "pixels.tflite", model, size=(330, 380), weights="int8")
    count = sum(array.size for array in weights_of(load_model(model).network).values())
    assert count < out.stat().st_size < count + 4.5e6 < 3 * count
    files = images_in(tmp_path)
    found, (wanted, _) = runtimes.embed_files("litert", tmp_path, files)[0], by_fpvit(model, files)
    assert agreement(found, wanted).min() > 0.999 and wanted[0] @ wanted[1] < 0.99
    preprocess = fpvit.Preprocessor(out, workers=1)
    assert preprocess(files[0], ppi=500)["image"].shape == (1, 380, 330)
    with pytest.raises(fpvit.InputError, match="takes images of 330 x 380 px"):
        preprocess(impression(0).image[:370, :330], ppi=500)


TIMM_CASES = {
    "concat": ("vit_concat", SMALL_VIT),
    # timm's own rounding would give this MLP a width of 14.
    "plain": ("vit", SMALL_VIT | {"model.width": 22, "model.mlp_width": 15, "model.pool": "mean"}),
    "scaled": ("vit_concat", SMALL_VIT | {"model.layer_scale": True, "model.patch_px": 8}),
    "resnet": ("resnet50", {"model.stages": "1,2,1,1", "model.width": 16}),
    "basic": ("resnet50", {"model.stages": "1,1,1,1", "model.bottleneck": False}),
}
# This runs the manual's program in each folder, and then fine-tunes for one step.
IN_TIMM = """
import os, safetensors.torch
for folder in sys.argv[2:]:
    os.chdir(folder)
    exec(sys.argv[1])
    prints = torch.from_numpy(np.load("prints.npy"))
    before = torch.nn.functional.normalize(model(prints))
    before[:, 0].sum().backward()
    torch.optim.Adam(model.parameters(), 1e-3).step()
    safetensors.torch.save_file(model.state_dict(), "tuned/model.safetensors")
    after = torch.nn.functional.normalize(model(prints))
    np.savez("found.npz", golden=embeddings.detach(), before=before.detach(), after=after.detach())
"""


@pytest.mark.slow
@needs("timm")
def test_timm_builds_the_same_network_and_its_fine_tuned_weights_come_back(unoptimised, tmp_path):
    files = images_in(tmp_path)[:2]
    for name, (preset, settings) in TIMM_CASES.items():
        canvas = dataclasses.replace(SMALL_CANVAS, map_channels=3 if name == "scaled" else 2)
        model = bundle_of(tmp_path / name / "model", preset, canvas, **settings)
        out = fpvit.export(tmp_path / name / "for_timm", model, format="timm")
        np.save(out.with_name("prints.npy"), fpvit.Preprocessor(out, workers=1)(files)["image"])
        out.with_name("tuned").mkdir()
        shutil.copy(out / "config.json", out.with_name("tuned"))
    folders = [tmp_path / name for name in TIMM_CASES]
    runtimes.run("timm", IN_TIMM, tmp_path, runtimes.manuals_program("timm"), *folders)

    for folder in folders:
        found, model = np.load(folder / "found.npz"), load_model(folder / "model")
        golden = np.load(folder / "for_timm/golden.npz")["embedding"]
        np.testing.assert_allclose(found["golden"], golden, atol=1e-5)
        np.testing.assert_allclose(found["before"], by_fpvit(folder / "model", files)[0], atol=1e-5)
        assert abs(found["before"][0] - found["before"][1]).max() > 1e-3
        assert abs(found["after"] - found["before"]).max() > 1e-3
        weights = published.convert(
            published.read_published(folder / "tuned"), model.network.config, model.canvas
        )
        tuned = assemble(description_of(model), lambda weights=weights: weights, folder)
        save_model(tuned, folder / "back")
        np.testing.assert_allclose(found["after"], by_fpvit(folder / "back", files)[0], atol=1e-5)


@pytest.fixture(scope="module")
def for_timm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timm")
    model = bundle_of(folder / "model", "vit_concat", **SMALL_VIT)
    return fpvit.export(folder / "for [timm]", model, format="timm")


@pytest.mark.slow
def test_an_exported_folder_is_described_checked_and_never_replaced(for_timm, tmp_path, capsys):
    assert not main(["info", str(for_timm)])
    assert "image: batch x 3 x 64 x 64 float32" in capsys.readouterr().out
    assert [(one.kind, one.state) for one in fpvit.check(for_timm).findings] == [
        ("export", "intact")
    ]
    with pytest.raises(fpvit.InputError, match="holds a model already"):
        fpvit.export(for_timm, for_timm.with_name("model"), format="timm")
    for file in for_timm.iterdir():
        copy = shutil.copytree(for_timm, tmp_path / file.name)
        (copy / file.name).write_bytes(file.read_bytes()[:-2])
        assert not fpvit.check(copy)


@pytest.mark.slow
def test_weights_for_timm_that_disagree_are_not_written(for_timm, tmp_path, monkeypatch):
    right = published._vit_as_timm

    def with_patches_transposed(*arguments):
        tensors = right(*arguments)
        return tensors | {"patch_embed.proj.weight": tensors["patch_embed.proj.weight"].mT}

    monkeypatch.setattr(published, "_vit_as_timm", with_patches_transposed)
    with pytest.raises(fpvit.InputError, match="nothing was written"):
        fpvit.export(tmp_path / "out", for_timm.with_name("model"), format="timm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("vit", {"model.rotary": True}, "model.rotary=True. .* --config.model.rotary=False"),
        ("vit", {"model.gated": True, "model.pool": "phase"}, "pool=phase, model.gated=True"),
        ("vit_concat", {"model.map_cell_px": 4}, "model.map_cell_px=4"),
        ("vit", {"model.border_px": 8}, "model.border_px=8"),
        ("resnet50", {"model.channels": 32}, "model.channels=32"),
        ("deepprint", {}, "model.name=deepprint"),
    ],
)
def test_what_timm_cannot_express_is_refused_by_its_setting(preset, settings, message):
    config = from_training_config(fpvit.load_config(preset, settings).model)
    with pytest.raises(fpvit.InputError, match=message):
        published.require_expressible(config)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format timm --model v2", "model.name=minutiae_transformer"),
        ("--format timm --model v1", "--member"),
        ("--format timm --pixels", "--pixels is for graphs"),
        ("--format bundle --matcher", "--matcher is for graphs"),
        ("--format litert", "as in --size 256x360"),
        ("--format litert --size 300", "--size must be a width and a height"),
        ("--format litert --size 31x300", "from 32 to 2,500"),
        ("--format litert --size 300x2501", "from 32 to 2,500"),
        ("--format litert --size 64x64", "would give only zeros"),
        ("--format litert --size 300x300 --no-pixels", "this one takes canvases"),
        ("--format litert --size 300x300 --weights int4", "Did you mean 'int8'"),
        ("--format litert --size 300x300 --weights int8 --matcher", "would not decide as"),
        ("--format savedmodel --weights float16", "is for --format litert"),
        ("--format savedmodel --no-pixels --matcher", "needs a graph that takes pixels"),
        ("--format stablehlo --size 300x300", "--size is for litert and savedmodel"),
    ],
)
def test_choices_that_do_not_suit_are_refused(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(export_tensorflow, "require_tensorflow", lambda *_: None)
    assert main(["export", *flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["--format savedmodel --out m", "--size 300x300 --out m.tflite"])
def test_a_missing_extra_is_named(flags, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    monkeypatch.chdir(tmp_path)
    assert main(["export", *flags.split()]) == 2
    assert 'pip install ".[tensorflow]"' in capsys.readouterr().err


@pytest.mark.slow
def test_no_other_command_imports_an_installed_tensorflow(shards, run, prints, tmp_path):
    """The import takes seconds, and on a GPU it may claim the memory that JAX needs."""
    (tmp_path / "tensorflow.py").write_text(
        "import os, traceback as t; t.print_stack(); os._exit(3)"
    )
    script = f"""
import importlib, pkgutil, fpvit
for module in pkgutil.walk_packages(fpvit.__path__[:1], "fpvit."):
    if not module.name.startswith(("fpvit.__main__", "fpvit.base.native.")):
        importlib.import_module(module.name)
fpvit.train("tiny", {str(shards.path)!r}, "run", overrides={SMALL_RUN!r})
fpvit.export("bundle", "run/checkpoints/3", format="bundle")
fpvit.embed({str(prints / "000001_1.png")!r}, "bundle")
assert fpvit.check(".")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=ON_CPU, check=True)


@pytest.mark.slow
def test_a_file_replaces_only_an_export_of_the_same_model(for_timm, tmp_path, monkeypatch):
    model, out = for_timm.with_name("model"), tmp_path / "out/m.stablehlo"
    other = bundle_of(tmp_path / "other", "vit", **SMALL_VIT)
    for _ in range(2):
        fpvit.export(out, model, pixels=False)
    before = {file: file.read_bytes() for file in out.parent.iterdir()}
    assert json.loads(before[out.with_name("m.stablehlo.json")])["identity"]
    with pytest.raises(fpvit.InputError, match="did not make it from the same input"):
        fpvit.export(out, other, pixels=False)
    assert {file: file.read_bytes() for file in out.parent.iterdir()} == before

    out.unlink()
    monkeypatch.setattr(writing, "self_check", lambda *_: out.write_text("mine") and {})
    with pytest.raises(fpvit.InputError, match="did not make it from the same input"):
        fpvit.export(out, model, pixels=False)
    assert out.read_text() == "mine"

    out.with_name("new.matcher.stablehlo").write_text("mine")
    with pytest.raises(fpvit.InputError, match=r"new\.matcher\.stablehlo exists"):
        fpvit.export(out.with_name("new.stablehlo"), matcher=True)
