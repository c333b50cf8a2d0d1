"""The minutiae transformer in C gives the vectors of the one in Flax."""

import json
import shutil

import numpy as np
import pytest
from flax import nnx

import fpvit
from fpvit.base.mesh import local_mesh
from fpvit.base.native import library
from fpvit.inference import model_files
from fpvit.inference.extraction import open_model
from fpvit.inference.model import Model, embed_canvases, load_model, save_model
from fpvit.inference.model_files import PACKAGED
from fpvit.networks.minutiae_transformer import MinutiaeTransformer, MinutiaeTransformerConfig
from fpvit.networks.network import Runtime
from tests.rounding import assert_same_but_for_rounding
from tests.support import KERNEL_BUILDS, canvas_parts


def other_model(folder):
    """Its sizes differ from those of v2, and none of its weights is zero."""
    sizes = {"width": 20, "depth": 3, "heads": 3, "mlp_width": 9, "code_width": 256}
    config, canvas = MinutiaeTransformerConfig(**sizes, placed_bands=0), fpvit.CanvasSettings()
    network = nnx.eval_shape(lambda: MinutiaeTransformer(config, canvas, Runtime(), nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    for _, weight in nnx.to_flat_state(nnx.state(network)):
        weight.set_value(0.2 * rng.standard_normal(weight.shape, np.float32))
    save_model(Model(network, canvas), folder)
    return folder


@pytest.mark.parametrize("name", ["v2", "other"])
@pytest.mark.skipif(not library.has_kernels(), reason="needs the C kernels")
def test_both_give_the_same_vectors_and_identity(name, tmp_path, monkeypatch):
    path, whole = name if name == "v2" else other_model(tmp_path), canvas_parts(0)
    many = np.random.default_rng(0).uniform([-9, -9, 0, 1, 0], [233, 233, 6, 1, 1], (150, 5))
    lists = (whole["minutiae"], whole["minutiae"][:1], many[:0], many)
    canvases = [whole | {"minutiae": rows.astype(np.float32)} for rows in lists]
    with_jax = load_model(path)
    expected = embed_canvases(with_jax.network, canvases, local_mesh())
    for build in KERNEL_BUILDS:
        monkeypatch.setenv(library.SETTING, build)
        model = open_model(path)
        assert isinstance(model, model_files.HostModel) and model.identity == with_jax.identity
        found = np.array(list(model.embed_each(canvases)))
        assert found.dtype == np.float32
        assert_same_but_for_rounding(found, expected, terms=2048)
    assert model.calibration == with_jax.calibration
    assert model_files.describe_model(model) == model_files.describe_model(with_jax)


def test_flax_serves_an_edited_bundle_an_install_without_kernels_and_an_accelerator(
    tmp_path, monkeypatch
):
    folder = shutil.copytree(PACKAGED["v2"].folder, tmp_path / "copy")
    document = json.loads((folder / "model.json").read_text())
    del document["checksum"]
    document["canvas"]["window_px"] = 400
    (folder / "model.json").write_text(json.dumps(document))
    edited = open_model(folder)
    assert isinstance(edited, Model) and edited.identity.name is None
    with monkeypatch.context() as patch:
        patch.setenv(library.SETTING, "numpy")
        assert isinstance(open_model("v2"), Model)
