"""Follows docs/examples/my_parts.py from training to export, and tests the tables' rules."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fpvit
from fpvit.base import plugins
from fpvit.base.hardware import find_hardware
from fpvit.base.mesh import make_mesh
from fpvit.cli.main import main
from fpvit.data.augmentation import AugmentationConfig, augment
from fpvit.data.batches import Batches
from fpvit.data.dataset import Mixture
from fpvit.inference.model import load_model, unit_vectors, weights_of
from fpvit.prints.canvas import Canvas
from fpvit.training.dry_run import rehearse
from fpvit.training.job import Job
from fpvit.training.pace import traced_step
from fpvit.training.step import Trainer
from tests.support import PLAIN_RUN, SMALL_CANVAS, logged

EXAMPLE = Path(__file__).parents[2] / "docs/examples/my_parts.py"
pytestmark = pytest.mark.usefixtures("unoptimised")
SHORT = {key: value for key, value in PLAIN_RUN.items() if not key.startswith("model.")}


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    def forget():
        monkeypatch.setattr(plugins, "_added", {})
        for table in plugins._tables.values():
            monkeypatch.setattr(table, "_entries", dict(table.built_in))

    forget()
    return forget


@pytest.fixture(scope="module")
def own_run(shards, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("own") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plugins, "_added", {})
        for table in plugins._tables.values():
            patch.setattr(table, "_entries", dict(table.built_in))
        fpvit.train(EXAMPLE, shards.path, workdir, overrides=SHORT)
    return workdir


def test_the_config_has_the_keys_of_its_own_classes_and_no_other_networks():
    config = fpvit.load_config(EXAMPLE, {"model.dropout": "0.3", "augmentation.fade.faintest": 0.2})
    assert config.model.to_dict() == {"name": "small_cnn", "width": 64, "dropout": 0.3}
    assert (config.loss.kind, config.loss.smoothing, config.loss.scale) == ("smoothed", 0.1, 24)
    assert config.augmentation.fade.to_dict() == {"chance": 0.5, "faintest": 0.2}
    assert fpvit.load_config(config) == config
    with pytest.raises(fpvit.InputError, match=r"Did you mean 'model\.dropout'"):
        fpvit.load_config(EXAMPLE, {"model.drop_out": 0})

    mixed = fpvit.load_config("tiny", {"model.name": "small_cnn", "augmentation.fade.chance": 1})
    assert (mixed.model.width, mixed.augmentation.fade.faintest) == (96, 0.4)
    back = fpvit.load_config(config, {"model.name": "resnet", "loss.kind": "margin"})
    assert "dropout" not in back.model
    assert "smoothing" not in back.loss


@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one_despite_dropout(own_run, shards, tmp_path):
    copy = shutil.copytree(own_run, tmp_path / "run", ignore=shutil.ignore_patterns("6"))
    fpvit.train(EXAMPLE, shards.path, copy, overrides=SHORT)
    assert logged(copy) == logged(own_run)
    weights = weights_of(load_model(copy).network)
    np.testing.assert_equal(weights, weights_of(load_model(own_run).network))
    assert not any("dropout" in name for name in weights)
    with pytest.raises(fpvit.InputError, match=r"fade\.chance=0\.5 \(now 1\.0\)"):
        fpvit.train(EXAMPLE, shards.path, copy, overrides=SHORT | {"augmentation.fade.chance": 1})


@pytest.mark.slow
def test_a_bundle_opens_only_once_the_user_names_its_code(
    own_run, prints, tmp_path, capsys, monkeypatch
):
    """The file that the bundle names lies ready to be imported, and would leave a mark."""
    (tmp_path / "my_parts.py").write_text("open('ran', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    line = ["embed", str(prints / "000001_1.png"), f"--model={own_run}", "--out=vectors.npz"]
    assert main(line) == 2
    assert "'small_cnn' was defined in 'my_parts.py'" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert main([*line, f"--plugin={EXAMPLE}"]) == 0
    assert np.load("vectors.npz")["embeddings"].shape == (1, 64)
    assert main([*line, "--plugin=absent.py"]) == 2
    assert "--plugin absent.py raised FileNotFoundError" in capsys.readouterr().err


@pytest.mark.slow
def test_it_is_evaluated_and_exported(own_run, shards, prints, tmp_path, capsys):
    import onnxruntime

    given, image = [f"--model={own_run}", f"--plugin={EXAMPLE}"], prints / "000001_1.png"
    assert main(["evaluate", str(shards.path), *given, f"--out={tmp_path / 'report'}"]) == 0
    assert "EER" in capsys.readouterr().out
    wanted = fpvit.embed(image, own_run).embeddings
    for kind in ("onnx", "stablehlo"):
        file = tmp_path / f"model.{kind}"
        assert main(["export", f"--format={kind}", "--no-pixels", *given, f"--out={file}"]) == 0
        inputs = fpvit.Preprocessor(file)(image)
        if kind == "onnx":
            (found,) = onnxruntime.InferenceSession(file).run(None, inputs)
        else:
            found = jax.export.deserialize(bytearray(file.read_bytes())).call(**inputs)
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.slow
def test_a_module_that_the_config_imports_reaches_the_check_for_a_pod(tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "imported_parts.py")
    (tmp_path / "config.py").write_text("from imported_parts import get_config")
    config = fpvit.load_config(tmp_path / "config.py", SHORT)
    report = rehearse(config, find_hardware("v6e-4"), canvas=SMALL_CANVAS, fingers=10)
    assert report.head_parameters == 65 * 10


def test_dropout_differs_by_step_and_part_and_other_state_is_kept(shards):
    class Calls(nnx.Variable):
        pass

    @fpvit.register_network("counting")
    class Counting(fpvit.Network):
        def __init__(self, config, canvas, runtime, rngs):
            self.width, self.gain = 64, nnx.Param(jnp.ones(64))
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.calls, self.kept = Calls(jnp.int32(0)), Calls(jnp.zeros((4, 64), bool))

        def __call__(self, canvases):
            kept = self.dropout(jnp.ones((len(canvases["image"]), 64)))
            self.kept[...] = self.kept[...].at[self.calls[...]].set(kept[0] > 0)
            self.calls[...] += 1
            return kept * self.gain

    changes = {"model.name": "counting", "accumulation_steps": 2, "batch_size": 16}
    trainer = Trainer(fpvit.load_config("tiny", SHORT | changes), SMALL_CANVAS, 16, 6, make_mesh())
    state, batches = trainer.new_state(), Batches(shards, np.arange(48), 16, 0, trainer.parts)
    for step in range(2):
        state, _ = trainer.step(state, batches.at(step))
    assert state.params["network"]["calls"] == 4
    kept = np.asarray(state.params["network"]["kept"])
    assert len(np.unique(kept, axis=0)) == 4
    assert 0.35 < kept.mean() < 0.65
    network = trainer.network(state)
    assert np.all(network.dropout(jnp.ones(64)) == 1), "inference drops nothing"


@pytest.mark.slow
def test_an_augmentation_gets_its_share_of_prints_and_the_map_follows_its_minutiae(shards):
    @fpvit.register_augmentation("erase")
    @dataclasses.dataclass(frozen=True)
    class Erase(fpvit.Augmentation):
        def __call__(self, key, canvas):
            return {"present": jnp.zeros_like(canvas["present"]), "image": 0 * canvas["image"]}

    changes = AugmentationConfig.from_section({"erase": {"chance": 0.25}})
    batch = Batches(shards, np.arange(48), 200, 0, changes.needs(("image", "map"))).at(0)
    made = jax.jit(lambda batch: augment(jax.random.key(0), batch, changes, shards.settings))(batch)
    erased = np.mean(made["image"], (1, 2)) < 1
    assert 0.15 < erased.mean() < 0.35
    np.testing.assert_array_equal(np.any(made["map"], (1, 2, 3)), ~erased)


def test_a_subclass_of_a_built_in_network_keeps_its_own_name(shards):
    from fpvit.networks.table import from_training_config, to_description
    from fpvit.networks.vit import ViT

    fpvit.register_network("my_vit")(type("MyViT", (ViT,), {}))
    for name in ("my_vit", "vit"):
        section = fpvit.load_config("tiny", {"model.name": name}).model
        described = json.loads(json.dumps(to_description(from_training_config(section))))
        assert (described["name"], described["width"]) == (name, 96)


@dataclasses.dataclass(frozen=True)
class WithoutDefault:
    width: int


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("vit", fpvit.Network, "itself uses the name"),
        ("fused", fpvit.Network, "itself uses the name"),
        ("My Net", fpvit.Network, "lower-case letters"),
        ("net", dict, "subclass of fpvit.Network"),
        ("net", type("Net", (fpvit.Network,), {"Config": type("Config", (), {})}), "frozen=True"),
        ("net", type("Net", (fpvit.Network,), {"Config": WithoutDefault}), "setting 'width'"),
    ],
)
def test_a_class_that_would_fail_later_is_refused_at_once(name, entry, message):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.register_network(name)(entry)


@pytest.mark.parametrize("key", ["model.name", "loss.kind", "augmentation.absent.chance"])
def test_an_unknown_name_points_to_plugins(key):
    with pytest.raises(fpvit.InputError, match=r"Unknown .*'absent'.* --plugin FILE"):
        fpvit.load_config("tiny", {key: "absent"})


def test_a_loss_must_keep_the_keys_that_all_losses_have():
    config = dataclasses.make_dataclass("Config", [], frozen=True)
    with pytest.raises(fpvit.InputError, match=r"subclass of fpvit\.Loss\.Config"):
        fpvit.register_loss("mine")(type("Mine", (fpvit.Loss,), {"Config": config}))


def flat_network(width=4, claimed=None, reads=("image",), strides=()):
    @fpvit.register_network("flat")
    class Flat(fpvit.Network):
        @dataclasses.dataclass(frozen=True)
        class Config:
            pool: str = "GeM"

        def __init__(self, config, canvas, runtime, rngs):
            self.width, self.reads, self.strides = claimed or width, reads, strides
            self.gain = nnx.Param(jnp.ones(width))

        def __call__(self, canvases):
            return canvases["image"][:, 0, :width] * self.gain

    return fpvit.load_config("tiny", SHORT | {"model.name": "flat", "model.pool": "GeM"})


def test_an_edited_network_gets_a_new_step(shards, tmp_path):
    for width in (4, 16):
        job = Job(flat_network(width), Mixture([shards]), tmp_path, None, None, None)
        assert job.trainer.parameters == width


def test_own_keys_keep_their_values_even_where_fpvit_has_a_key_of_that_name():
    @fpvit.register_loss("wide")
    class Wide(fpvit.Loss):
        @dataclasses.dataclass(frozen=True)
        class Config(fpvit.Loss.Config):
            margin: float = 4.0

    config = fpvit.load_config(flat_network(), {"loss.kind": "wide", "loss.margin": 4})
    again = fpvit.load_config(config)
    assert (again.model.pool, again.loss.margin) == ("GeM", 4)
    with pytest.raises(fpvit.InputError, match=r"loss\.scale must be above 0"):
        fpvit.load_config(config, {"loss.scale": 0})


@pytest.mark.parametrize("part", ["mask", "ridge_field"])
def test_the_mask_and_the_ridge_field_are_read_and_warped_together(part):
    assert AugmentationConfig(rotation_deg=9).needs(("image", part))[1:] in (
        ("mask", "ridge_field"),
        ("ridge_field", "mask"),
    )


@pytest.mark.parametrize(
    ("mistake", "message"), [({"strides": [2, 2]}, "in tuples"), ({"claimed": 5}, r"self\.width")]
)
def test_a_network_that_would_fail_in_validation_fails_in_the_dry_run(mistake, message):
    config = fpvit.load_config(flat_network(**mistake), {"loss.kind": "pairs"})
    with pytest.raises(fpvit.InputError, match=message):
        traced_step(Trainer(config, SMALL_CANVAS, 4, 4, make_mesh()), 8)


def test_a_network_is_given_floats_in_inference_as_in_training():
    class Centred(fpvit.Network):
        def __call__(self, canvases):
            return canvases["image"][:, 0] - 128

    vectors = unit_vectors(Centred(), Canvas(image=jnp.array([[[125, 132]]], jnp.uint8)))
    np.testing.assert_allclose(vectors, [[-0.6, 0.8]], atol=1e-5)
