import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference import export as writing
from fpvit.inference import export_graphs
from fpvit.inference.checkpoints import load_checkpoint
from fpvit.inference.model import Model, load_model, save_model
from fpvit.networks.table import Fused
from tests.support import NARROW, ON_CPU, SMALL_CANVAS, changed_copy, random_network, saved_state

MANUAL = (Path(__file__).parents[2] / "docs/export.md").read_text()
BAR_JAX = "import sys; sys.modules.update(jax=None, jaxlib=None, flax=None)\n"


def follow_recipe(marker, folder):
    """Runs the manual's code that holds `marker`, in a process that cannot import JAX."""
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if marker in c)
    script = f"{BAR_JAX}{code}\nimport numpy; numpy.save('out.npy', embeddings)"
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=ON_CPU, check=True)
    return np.load(folder / "out.npy")


def check_golden(export, run):
    """The golden data is as the manifest describes it, and the export reproduces it."""
    manifest = json.loads(Path(f"{export}.json").read_text())
    golden = dict(np.load(f"{export}.golden.npz"))
    assert set(golden) == {tensor["name"] for tensor in [*manifest["inputs"], manifest["output"]]}
    for tensor in [*manifest["inputs"], manifest["output"]]:
        array = golden[tensor["name"]]
        assert (["batch", *array.shape[1:]], array.dtype) == (tensor["shape"], tensor["dtype"])
        low, high = tensor["range"] or (-1e4, 1e4)
        assert low <= array.min() < array.max() <= high
    expected = golden.pop("embedding")
    np.testing.assert_allclose(run(golden), expected, atol=1e-4)
    assert manifest["self_check"]["batches"] == [1, 3, 64]


@pytest.fixture(scope="module")
def onnx(tmp_path_factory):
    return fpvit.export(tmp_path_factory.mktemp("onnx") / "model.onnx", "v1")


@pytest.mark.slow
def test_the_manuals_recipe_embeds_files_without_jax(onnx, prints, request):
    files = [prints / "000001_1.png", prints / "000002_1.png"]
    if os.environ.get("FPVIT_TEST_DATA"):
        files[1] = min((request.getfixturevalue("real_data") / "fvc/FVC2002_DB1_B").iterdir())
    copies = [onnx.with_name(name) for name in ("a.png", "b.png")]
    for file, copy in zip(files, copies, strict=True):
        shutil.copyfile(file, copy)
    found = follow_recipe('fpvit.Preprocessor("model.onnx")', onnx.parent)
    np.testing.assert_allclose(found, fpvit.load("v1")(copies), atol=1e-4)


@pytest.mark.slow
def test_onnx_is_as_its_manifest_says(onnx, capsys):
    run = export_graphs.open_onnx(onnx.read_bytes())
    check_golden(onnx, lambda inputs: run(inputs)["embedding"])
    assert main(["info", str(onnx)]) == 0
    assert "ridge_field: batch x 56 x 56 x 3 uint8" in capsys.readouterr().out
    assert (
        fpvit.Preprocessor(onnx).manifest["thresholds"] == fpvit.load("v1").thresholds["embedding"]
    )


@pytest.mark.slow
def test_a_damaged_or_newer_export_is_refused(onnx, tmp_path):
    copy = shutil.copytree(onnx.parent, tmp_path / "copy") / onnx.name
    manifest = Path(f"{copy}.json")
    copy.write_bytes(copy.read_bytes()[:-1])
    with pytest.raises(fpvit.InputError, match="cut short, or is not the model"):
        fpvit.Preprocessor(copy)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(fpvit.InputError, match="Upgrade fpvit"):
        fpvit.Preprocessor(copy)
    manifest.unlink()
    with pytest.raises(fpvit.InputError, match=r"model\.onnx\.json is missing"):
        fpvit.Preprocessor(copy)


@pytest.mark.slow
def test_stablehlo_of_a_fused_model_serves_three_platforms_and_any_batch(prints, tmp_path):
    fused = Path(__file__).parents[1] / "stored/v1/fused"
    export = fpvit.export(tmp_path / "model.stablehlo", fused)
    exported = jax.export.deserialize(bytearray(export.read_bytes()))
    assert (exported.platforms, exported.nr_devices) == (("cpu", "cuda", "tpu"), 1)
    assert not set(re.findall(r"precision = \[(\w+)", exported.mlir_module())) - {"HIGHEST"}
    check_golden(export, lambda inputs: exported.call(**inputs))
    files = sorted(prints.glob("*.png"))[:5]
    found = exported.call(**fpvit.Preprocessor(export)(files))
    np.testing.assert_allclose(found, fpvit.load(fused)(files), atol=1e-5)


@pytest.mark.slow
def test_a_checkpoint_of_eight_devices_exports_on_one_with_nothing_beside_it(run, tmp_path):
    other_step = 9 - load_model(run).training["step"]
    alone = shutil.copytree(run / f"checkpoints/{other_step}", tmp_path / "copied")
    line = ["export", "--model", alone, "--format", "bundle", "--out", tmp_path / "bundle"]
    done = subprocess.run([sys.executable, "-m", "fpvit", *line], env=ON_CPU, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    model = load_model(tmp_path / "bundle")
    assert (model.training["step"], model.canvas) == (other_step, load_model(run).canvas)
    saved = saved_state(run, other_step)["params"]["network"]
    np.testing.assert_array_equal(model.network.project.kernel[...], saved["project"]["kernel"])
    assert set(fpvit.Preprocessor(tmp_path / "bundle").manifest["self_check"]["batches"]) == {
        1,
        3,
        64,
    }
    for file in alone.rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    with pytest.raises(fpvit.InputError, match="copied cannot be read"):
        load_checkpoint(alone)


@pytest.mark.slow
def test_a_gallery_gives_its_model_back(run, tmp_path):
    fpvit.Gallery(tmp_path / "g.db", run).add(["a"], np.eye(24)[:1])
    bundle = fpvit.export(tmp_path / "bundle", tmp_path / "g.db", format="bundle")
    assert load_model(bundle).identity == load_model(run).identity


@pytest.mark.slow
@pytest.mark.parametrize("format", ["stablehlo", "onnx"])
def test_an_export_names_no_folder_of_its_maker(format, tmp_path):
    network, secret = random_network("resnet50", **NARROW), "ann_smith"
    save_model(Model(network, SMALL_CANVAS, {"data": secret}), tmp_path / "own")
    out = fpvit.export(tmp_path / "out/model", tmp_path / "own", format=format, pixels=False)
    content = b"".join(file.read_bytes() for file in out.parent.iterdir())
    for name in (secret, Path(fpvit.__file__).parent, Path(jax.__file__).parent):
        assert os.fsencode(name) not in content


@pytest.mark.slow
def test_an_export_that_disagrees_is_not_written(run, tmp_path, monkeypatch):
    out = fpvit.export(tmp_path / "out/model", run, format="stablehlo", pixels=False)
    before = {file: file.read_bytes() for file in out.parent.iterdir()}

    def wrong_in_large_batches(content):
        right = export_graphs.open_stablehlo(content)
        return lambda inputs: {
            "embedding": np.roll(right(inputs)["embedding"], len(inputs["image"]) == 64, axis=0)
        }

    with monkeypatch.context() as patch:
        patch.setitem(
            writing._GRAPHS, "stablehlo", (export_graphs.encode_stablehlo, wrong_in_large_batches)
        )
        with pytest.raises(fpvit.InputError, match=r"batch of 64.*nothing was written"):
            fpvit.export(out, run, format="stablehlo", pixels=False)
    broken = changed_copy(run, tmp_path / "broken", nudge=np.nan)
    with pytest.raises(fpvit.InputError, match="weights are finite"):
        fpvit.export(out.parent / "bundle", broken, format="bundle")
    assert {file: file.read_bytes() for file in out.parent.iterdir()} == before


@pytest.mark.slow
def test_resnet_and_deepprint_export_as_one_graph_of_the_image(prints, tmp_path):
    """test_export_pixels.py writes the same two as StableHLO."""
    both = Fused([random_network(name, **NARROW) for name in ("resnet50", "deepprint")], (0.5, 0.5))
    save_model(Model(both, SMALL_CANVAS, {"members": [{}, {}]}), tmp_path / "both")
    out = fpvit.export(tmp_path / "model.onnx", tmp_path / "both", pixels=False)
    files = sorted(prints.glob("*.png"))[:3]
    inputs = fpvit.Preprocessor(out)(files)
    assert list(inputs) == ["image"]
    found = export_graphs.open_onnx(out.read_bytes())(inputs)["embedding"]
    expected = fpvit.embed(files, tmp_path / "both").embeddings
    assert np.abs(expected[0] - expected[1]).max() > 2e-3
    np.testing.assert_allclose(found, expected, atol=1e-4)
