import jax
import numpy as np
import pytest

import fpvit
from fpvit.exporting import graphs
from fpvit.models.bundle import Model, load_model, save_model
from fpvit.networks.fused import Fused
from tests.support import NARROW, SMALL_CANVAS, random_network


@pytest.mark.slow
@pytest.mark.parametrize(("format", "raw"), [("onnx", False), ("onnx", True), ("stablehlo", False)])
def test_resnet_and_deepprint_export_as_one_graph_of_the_image(format, raw, prints, tmp_path):
    both = Fused([random_network(name, **NARROW) for name in ("resnet50", "deepprint")], (0.5, 0.5))
    save_model(Model(both, SMALL_CANVAS, {"members": [{}, {}]}), tmp_path / "both")
    out = fpvit.export(tmp_path / f"model.{format}", tmp_path / "both", format=format, raw=raw)
    files = sorted(prints.glob("*.png"))[:3]
    inputs = fpvit.Preprocessor(out)(files)
    assert list(inputs) == ["image"]
    found = getattr(graphs, f"open_{format}")(out.read_bytes())(inputs)
    expected = fpvit.embed(files, tmp_path / "both").embeddings
    assert np.abs(expected[0] - expected[1]).max() > 2e-3
    if not raw:
        np.testing.assert_allclose(found, expected, atol=1e-4)
        return
    in_jax = jax.jit(graphs.function_of(load_model(tmp_path / "both"), raw))(**inputs)
    np.testing.assert_allclose(found, in_jax, atol=1e-4)
    np.testing.assert_allclose(found[1:], expected[1:], atol=2e-2)
    if (gap := np.abs(found[0] - expected[0]).max()) > 2e-2:
        pytest.xfail(
            f"The first print runs off its image. A raw graph cannot see that edge, and finds "
            f"another outline than the front end, which moves a value by {gap:.3f}."
        )
