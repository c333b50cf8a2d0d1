"""A pixel graph takes whole images of any size, and gives what fpvit does."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import nnx
from scipy import ndimage

import fpvit
from fpvit.base import plugins
from fpvit.cli.main import main
from fpvit.inference import export, export_graphs
from fpvit.inference.model import Model, save_model
from fpvit.networks.network import Runtime
from fpvit.networks.table import Fused, build, from_description
from fpvit.prints.canvas import MOST_MINUTIAE, Canvas, stack
from tests.benchmarks.accuracy import sources_of
from tests.inference import pixel_programs
from tests.inference.pixel_programs import agreement, at_500_ppi, by_fpvit, run_program
from tests.programs import is_exact, products
from tests.support import FVC_SETS, NARROW, impression, random_network, save

OTHER_CANVAS = fpvit.CanvasSettings(
    window_px=300,
    size_px=64,
    image="enhanced",
    centre="mask",
    map_channels=3,
    map_sigma_px=12.0,
    front_end=2,
)


def assert_same(found, wanted):
    assert agreement(found[0], wanted[0]).min() >= 0.999
    np.testing.assert_allclose(found[1], wanted[1], atol=0.1)


@pytest.fixture(scope="module")
def onnx(tmp_path_factory):
    """The packaged model, which takes pixels with no flags."""
    out = tmp_path_factory.mktemp("pixels") / "pixels.onnx"
    assert not main(["export", "--model=v2", f"--out={out}"])
    return out


@pytest.fixture(scope="module")
def run_onnx(onnx):
    run = export_graphs.open_onnx(onnx.read_bytes())
    return lambda image: run({"image": image})


@pytest.fixture(scope="module")
def sample(onnx, request):
    """Two synthetic prints, and two of each FVC set if those are at hand, with fpvit's results."""
    files = [
        save(impression(0).image[3:], onnx.with_name("a.png")),
        save(impression(1).image[:, 30:], onnx.with_name("b.tif")),
    ]
    if os.environ.get("FPVIT_TEST_DATA"):
        data = request.getfixturevalue("real_data")
        sources = [source for name in FVC_SETS for source in sources_of(data, name)[::44]]
        files += [at_500_ppi(source, onnx.parent) for source in sources]
    return files, by_fpvit("v2", files)


@pytest.mark.slow
@pytest.mark.parametrize("language", ["python", "js"])
def test_the_manuals_programs_need_only_an_image_reader(language, onnx, sample):
    if language == "js" and not pixel_programs.NODE_MODULES.is_dir():
        pytest.skip(pixel_programs.NO_NODE)
    files, wanted = sample
    assert wanted[0][0] @ wanted[0][1] < 0.9 and wanted[1].min() > 0
    assert_same(run_program(language, onnx.parent, files), wanted)


@pytest.mark.parametrize(
    ("front_end", "origin", "suits"),
    [(2, "builtin", True), (2, "xyt", False), (1, "builtin", False)],
)
def test_pixels_suit_a_model_whose_minutiae_a_graph_can_find(front_end, origin, suits):
    canvas = fpvit.CanvasSettings(size_px=32, front_end=front_end)
    model = Model(random_network("tiny", canvas), canvas, {"minutiae_from": [origin]})
    assert (export.input_kind(model, None) == "pixels") == suits


@pytest.mark.slow
def test_an_unusable_image_matches_nothing_and_leaves_its_batch_alone(run_onnx, grey):
    rows, columns = np.indices(grey.shape)
    patch = np.where((abs(rows - 200) < 35) & (abs(columns - 180) < 35), grey, 255)
    noise = np.random.default_rng(0).integers(0, 256, grey.shape)
    stripes = 128 + 100 * np.sin((rows + 2 * columns) / 3.2)
    tip = np.where((abs(rows - 90) < 50) & (abs(columns - 180) < 110), grey, 255)
    batch = np.uint8([0 * grey, grey, 0 * grey + 255, patch, noise, stripes, tip])
    assert fpvit.embed([grey, batch[-1]], "v2").failed["1"].startswith("too small for a bare")
    found, wanted = run_onnx(batch), by_fpvit("v2", list(batch))
    assert_same((found["embedding"], found["quality"]), wanted)
    usable = [False, True, False, False, False, False, False]
    assert list(found["embedding"].any(1)) == list(found["quality"] > 0) == usable
    too_wide = np.pad(grey[100:300], [(0, 0), (0, 2501 - grey.shape[1])], constant_values=255)
    assert run_onnx(too_wide[None, :, :-1])["embedding"].any()
    for image in (grey[:1, :1], np.tile(grey[190:221], 5), too_wide):
        assert not any(output.any() for output in run_onnx(image[None]).values())


@pytest.mark.slow
def test_the_manifest_and_the_golden_file_describe_the_graph(onnx, run_onnx, capsys):
    manifest = json.loads(Path(f"{onnx}.json").read_text())
    golden = np.load(f"{onnx}.golden.npz")
    session = onnxruntime.InferenceSession(onnx, providers=["CPUExecutionProvider"])
    declared = [(one.name, one.shape) for one in (*session.get_inputs(), *session.get_outputs())]
    assert declared == [(t["name"], t["shape"]) for t in manifest["inputs"] + manifest["outputs"]]
    assert declared == [
        ("image", ["batch", "height", "width"]),
        ("embedding", ["batch", 1024]),
        ("quality", ["batch"]),
    ]
    found = run_onnx(golden["image"][-2:])
    assert_same(list(found.values()), (golden["embedding"][-2:], golden["quality"][-2:]))
    assert golden["embedding"].any(1).tolist() == [True] * 4 + [False]
    assert main(["info", str(onnx)]) == main(["check", str(onnx)]) == 0
    shown = capsys.readouterr().out
    assert "image: batch x height x width uint8" in shown and "quality: batch float32" in shown


@pytest.mark.slow
def test_the_preprocessor_reads_and_resizes_images(onnx, grey, tmp_path):
    preprocess = fpvit.Preprocessor(onnx, workers=1)
    file = save(grey, tmp_path / "a.png")
    np.testing.assert_array_equal(preprocess([file, grey], ppi=500)["image"], [grey, grey])
    (halved,) = preprocess(grey.repeat(2, 0).repeat(2, 1), ppi=1000)["image"]
    assert halved.dtype == np.uint8 and np.corrcoef(halved.ravel(), grey.ravel())[0, 1] > 0.99
    with pytest.raises(fpvit.InputError, match="one size"):
        preprocess([grey, grey[10:]], ppi=500)
    with pytest.raises(fpvit.InputError, match="too small for a bare vector"):
        preprocess(grey[40:140, 70:290])
    assert len(preprocess(grey[40:140, 70:290], allow_unusable=True)["image"]) == 1
    (tmp_path / "a.xyt").write_text("100 100 0 50\n150 150 0 50\n200 200 0 50\n")
    with pytest.raises(fpvit.InputError, match="cannot take yours"):
        preprocess(file, minutiae=tmp_path, minutiae_format="xyt")


@pytest.fixture
def own_network(monkeypatch):
    """A user's network that reads every part of a canvas, and minds the order of the minutiae."""
    monkeypatch.setattr(plugins, "_added", {})
    for table in plugins._tables.values():
        monkeypatch.setattr(table, "_entries", dict(table.built_in))

    @fpvit.register_network("everything")
    class Everything(fpvit.Network):
        def __init__(self, config, canvas, runtime, rngs):
            self.width, self.reads = 16, ("image", "map", "mask", "ridge_field", "minutiae")
            values = (1 + canvas.map_channels + 4 / 16) * canvas.size_px**2 + 5 * MOST_MINUTIAE
            self.project = nnx.Linear(int(values), self.width, rngs=rngs)

        def __call__(self, canvases):
            scales = {"image": 0.01, "map": 0.01, "ridge_field": 0.01, "minutiae": 0.1}
            parts = [
                scales.get(name, 1.0) * part.astype(jnp.float32).reshape(part.shape[0], -1)
                for name, part in sorted(canvases.items())
            ]
            return self.project(jnp.concatenate(parts, axis=1))

    return build(from_description({"name": "everything"}), OTHER_CANVAS, Runtime(), nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "presets"), [("onnx", ["vit_pod"]), ("stablehlo", ["resnet50", "deepprint"])]
)
def test_other_networks_export_with_other_canvas_settings(
    format, presets, own_network, unoptimised, tmp_path
):
    """One block of `vit_pod` stands for all, and `vit_cpu` has the same kinds of layer."""
    sizes = {"model.depth": 1} if format == "onnx" else NARROW
    members = [own_network, *(random_network(name, OTHER_CANVAS, **sizes) for name in presets)]
    network, model = Fused(members, [1 / len(members)] * len(members)), tmp_path / "model"
    save_model(Model(network, OTHER_CANVAS, {"members": [{}] * len(members)}), model)
    out = fpvit.export(tmp_path / "graph", model, format=format)
    # These have the shape of the golden images, so that StableHLO needs no further compiling.
    shape = np.load(f"{out}.golden.npz")["image"].shape
    images = np.stack([impression(n).image[: shape[1], : shape[2]] for n in range(shape[0])])
    found = getattr(export_graphs, f"open_{format}")(out.read_bytes())({"image": images})
    vectors, qualities = by_fpvit(model, list(images))
    np.testing.assert_allclose(found["embedding"], vectors, atol=1e-3)
    np.testing.assert_allclose(found["quality"], qualities, atol=0.1)
    assert abs(vectors[0] - vectors[1]).max() > 0.02
    if format == "stablehlo":
        exported = jax.export.deserialize(bytearray(out.read_bytes()))
        assert exported.platforms == ("cpu", "cuda", "tpu")
        assert all(map(is_exact, products(exported.mlir_module())))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format onnx --model v1", "trained on front end 2, and this one uses front end 1"),
        ("--format bundle", "--pixels is for graphs"),
    ],
)
def test_what_cannot_take_pixels_is_refused(flags, message, tmp_path, capsys):
    assert main(["export", "--pixels", *flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"embedding": np.eye(2)}, "cosine of 0.5"),
        ({"embedding": np.full((2, 2), np.nan)}, "cosine of nan"),
        ({"quality": np.array([79.0, 0])}, "quality differs"),
    ],
)
def test_the_check_finds_a_graph_that_disagrees(wrong, message):
    right = {"embedding": np.diag([1.0, 0]), "quality": np.array([80.0, 0])}
    samples = [export.Sample({"image": np.zeros((2, 40, 50), np.uint8)}, right)]
    assert export.self_check(lambda _: right, samples, "pixels")["lowest_cosine"] == 1
    with pytest.raises(fpvit.InputError, match=message):
        export.self_check(lambda _: right | wrong, samples, "pixels")


@pytest.mark.parametrize("count", [0, 5, MOST_MINUTIAE, 256])
def test_a_graph_chooses_and_counts_minutiae_as_fpvit_does(count):
    rng, rows = np.random.default_rng(count), np.zeros((256, 5), np.float32)
    mask = rng.random((16, 16)) < 0.6
    rows[:count] = rng.uniform(0, 1, (count, 5)) * [80, 80, 6, 0, 0] - [8, 8, 0, 0, 0]
    rows[:count, 4] = rng.integers(1, 20, count) / 20  # Many are tied.
    wanted = stack([Canvas(minutiae=rows[:count], mask=mask)], ["minutiae"])["minutiae"][0]
    np.testing.assert_array_equal(jax.jit(export_graphs._best_first)(rows, 32), wanted)
    inside = ndimage.map_coordinates(mask, (rows[:, 1::-1].T + 0.5) / 4 - 0.5, order=0)
    np.testing.assert_array_equal(jax.jit(export_graphs._on_ridges)(rows, np.float32(mask)), inside)
