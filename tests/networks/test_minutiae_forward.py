"""The minutiae transformer gives the same vectors in NumPy as in JAX."""

import json
import shutil

import numpy as np
import pytest
import threadpoolctl
from flax import nnx

import fpvit
from fpvit.base.mesh import local_mesh
from fpvit.base.workers import one_blas_thread
from fpvit.inference import model_files
from fpvit.inference.extraction import open_model
from fpvit.inference.model import Model, embed_canvases, load_model, save_model
from fpvit.inference.model_files import PACKAGED
from fpvit.networks.minutiae_transformer import MinutiaeTransformer, MinutiaeTransformerConfig
from fpvit.networks.network import Runtime
from tests.rounding import assert_same_but_for_rounding
from tests.support import canvas_parts, impression


def other_model(folder):
    """Its sizes differ from those of v2, and none of its weights is zero."""
    sizes = {"width": 20, "depth": 3, "heads": 3, "mlp_width": 9, "code_width": 256}
    config = MinutiaeTransformerConfig(**sizes, placed_bands=0, minutiae_mlp="swiglu")
    canvas = fpvit.CanvasSettings()
    network = nnx.eval_shape(lambda: MinutiaeTransformer(config, canvas, Runtime(), nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    for _, weight in nnx.to_flat_state(nnx.state(network)):
        weight.set_value(0.2 * rng.standard_normal(weight.shape, np.float32))
    save_model(Model(network, canvas), folder)
    return folder


@pytest.mark.parametrize("kernels", ["auto", "numpy"])
@pytest.mark.parametrize("name", ["v2", "v3", "other"])
def test_both_give_the_same_vectors_and_identity(name, kernels, tmp_path, monkeypatch):
    path, whole = name if name in PACKAGED else other_model(tmp_path), canvas_parts(0)
    many = np.random.default_rng(0).uniform([-9, -9, 0, 1, 0], [233, 233, 6, 1, 1], (150, 5))
    lists = (whole["minutiae"], whole["minutiae"][:1], many[:0], many)
    canvases = [whole | {"minutiae": rows.astype(np.float32)} for rows in lists]
    with_jax = load_model(path)
    expected = embed_canvases(with_jax.network, canvases, local_mesh())
    monkeypatch.setenv("FPVIT_KERNELS", kernels)
    model = open_model(path)
    assert isinstance(model, model_files.HostModel) and model.identity == with_jax.identity
    found = np.array(list(model.embed_each(canvases)))
    assert found.dtype == np.float32
    assert_same_but_for_rounding(found, expected, terms=2048)
    assert model.calibration == with_jax.calibration
    assert model_files.describe_model(model) == model_files.describe_model(with_jax)


def test_flax_serves_an_edited_bundle(tmp_path):
    folder = shutil.copytree(PACKAGED["v2"].folder, tmp_path / "copy")
    document = json.loads((folder / "model.json").read_text())
    del document["checksum"]
    document["canvas"]["window_px"] = 400
    (folder / "model.json").write_text(json.dumps(document))
    edited = open_model(folder)
    assert isinstance(edited, Model) and edited.identity.name is None


def test_numpy_multiplies_on_one_thread_and_then_gets_its_threads_back(monkeypatch):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return {pool["num_threads"] for pool in pools if "/numpy" in pool["filepath"]}

    network, seen = open_model("v2").network, []
    encoded = network.encoded
    monkeypatch.setattr(network, "encoded", lambda batch: seen.append(threads()) or encoded(batch))
    with threadpoolctl.threadpool_limits(2, "blas"):
        network.embed(canvas_parts(0))
        assert seen == [{1}] and threads() == {2}
        first, second = one_blas_thread(), one_blas_thread()  # Two threads overlap like this.
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


@pytest.mark.slow
def test_workers_run_a_packaged_model_and_give_the_same_vectors(monkeypatch):
    images = [impression(finger).image for finger in range(2)]
    expected = fpvit.load(workers=1)(images, ppi=500)
    monkeypatch.setattr(model_files.Forward, "embed", None)  # Only this process loses it.
    assert_same_but_for_rounding(fpvit.load(workers=2)(images, ppi=500), expected, terms=2048)
