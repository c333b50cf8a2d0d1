import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import fpvit
from fpvit.inference.model import assemble, load_model
from fpvit.networks.network import Runtime, by_name, stored_tree
from fpvit.networks.published import _for_grid, architecture_of, convert, read_published
from fpvit.networks.table import build, from_training_config, to_description
from fpvit.prints.canvas import Canvas
from tests.networks.originals import GOLDEN, KEPT, picture, write_seeded
from tests.support import PLAIN_RUN

SEEDED, HUB = json.loads(GOLDEN.read_text()).values()


@pytest.fixture(autouse=True)
def exact_gelu(monkeypatch):
    """Ours is the tanh approximation, whose 0.5% would hide small mistakes."""
    monkeypatch.setattr(nnx, "gelu", functools.partial(jax.nn.gelu, approximate=False))


def seeded(name, folder):
    folder.mkdir(exist_ok=True)
    return write_seeded(folder, SEEDED[name]["shapes"], SEEDED[name]["config"])


def converted(source, size_px, **settings):
    published = read_published(source)
    wanted = architecture_of(published) | settings
    config = fpvit.load_config("vit", {f"model.{key}": value for key, value in wanted.items()})
    config, canvas = from_training_config(config.model), fpvit.CanvasSettings(size_px=size_px)
    empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    new = {name: np.zeros(v.shape, "f") for name, v in by_name(stored_tree(empty)).items()}
    weights = convert(published, config, canvas)
    assert all(name.startswith("project.") for name in set(new) - set(weights))
    described = {"architecture": to_description(config), "canvas": dataclasses.asdict(canvas)}
    return assemble(described | {"calibration": {}}, lambda: new | weights, source).network


def output(network, image, heat=0):
    canvases = Canvas(image=image[None], map=np.full((1, *image.shape, 2), heat, np.uint8))
    run = nnx.jit(lambda network, canvases: getattr(network, "pooled", network)(canvases))
    return np.asarray(run(network, canvases))[0, :KEPT]


def assert_agrees(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", SEEDED)
def test_converted_weights_give_what_the_original_code_gives(name, tmp_path):
    network = converted(seeded(name, tmp_path), 64)
    assert_agrees(output(network, picture(64)), SEEDED[name]["output"])


@pytest.mark.slow
@pytest.mark.parametrize("name", HUB)
def test_so_do_those_on_the_hub(name):
    if "dinov2" in name:  # At its own size, so that no position is resampled.
        network = converted(f"hf:{name}", 532, patch_px=14, border_px=7)
        found = output(network, np.pad(picture(518), 7))
    else:
        found = output(converted(f"hf:{name}", 224), picture(224))
    assert_agrees(found, HUB[name])


def test_other_patches_and_a_map_leave_the_output_as_it_is(tmp_path):
    network = converted(seeded("dinov2", tmp_path), 96, patch_px=24, use_map=True)
    patches = picture(64).reshape(4, 16, 4, 16).astype(np.float32)
    larger = np.asarray(jax.image.resize(patches, (4, 24, 4, 24), "linear")).reshape(96, 96)
    assert_agrees(output(network, larger, heat=200), SEEDED["dinov2"]["output"])


def test_positions_are_resampled_on_their_grid():
    y, x = np.indices((12, 12))
    positions = np.vstack([[7, 9], np.stack([x, y], -1).reshape(-1, 2)]).astype(np.float32)
    first, *grid = _for_grid(positions, 4)
    assert first.tolist() == [7, 9]
    np.testing.assert_allclose(grid, [(x, y) for y in (1, 4, 7, 10) for x in (1, 4, 7, 10)])


@pytest.mark.slow
def test_training_starts_from_a_folder_and_names_the_flags_that_it_needs(shards, tmp_path):
    folder, run = seeded("dinov2", tmp_path / "dino"), tmp_path / "run"
    overrides = PLAIN_RUN | {"total_steps": 1, "validation.share": 0}
    overrides |= {"optimizer.learning_rate": 1e-7}
    with pytest.raises(fpvit.InputError, match="another architecture") as error:
        fpvit.train("tiny", shards.path, run, overrides=overrides, init_from=folder)
    overrides |= dict(flag.strip().split("=") for flag in str(error.value).split("--config.")[1:])
    model = load_model(fpvit.train("tiny", shards.path, run, overrides=overrides, init_from=folder))
    theirs = read_published(folder).tensors["encoder.layer.1.mlp.fc2.weight"]
    np.testing.assert_allclose(model.network.blocks[1].contract.kernel[...], theirs.T, atol=1e-5)
    assert model.training["before"] == {"published": "dino"}


def test_other_and_damaged_models_are_refused(tmp_path, monkeypatch):
    case = SEEDED["vit_tiny_patch16_64"]
    write_seeded(tmp_path, case["shapes"] | {"reg_token": [1, 4, 128]}, case["config"])
    with pytest.raises(fpvit.InputError, match="our ViT lacks, such as reg_token"):
        converted(tmp_path, 64)
    write_seeded(tmp_path, case["shapes"], case["config"] | {"architecture": "swin_tiny"})
    with pytest.raises(fpvit.InputError, match="not a model that fpvit can start from"):
        converted(tmp_path, 64)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(fpvit.InputError, match="damaged"):
        read_published(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(fpvit.InputError, match=r"config\.json is missing"):
        read_published(tmp_path)

    def offline(*_):
        raise FileNotFoundError("no connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(fpvit.InputError, match=r"cannot be fetched \(no connection\)"):
        read_published("hf:timm/resnet50.a1_in1k")


def test_weights_in_bfloat16_are_read_and_quantised_ones_are_named(tmp_path):
    file = seeded("resnet12", tmp_path) / "model.safetensors"
    exact = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file({n: a.astype(jax.numpy.bfloat16) for n, a in exact.items()}, file)
    found = read_published(tmp_path).tensors
    assert set(found) == set(exact)
    for name, values in exact.items():
        np.testing.assert_allclose(found[name], values, rtol=2**-8, strict=True)
    safetensors.numpy.save_file(exact | {"conv1.weight": np.zeros(3, np.int8)}, file)
    with pytest.raises(fpvit.InputError, match=r"conv1\.weight as I8, which fpvit does not read"):
        read_published(tmp_path)
