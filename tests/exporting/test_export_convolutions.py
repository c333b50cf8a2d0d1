import numpy as np
import pytest

import fpvit
from fpvit.inference import export_graphs
from fpvit.inference.model import Model, save_model
from fpvit.networks.table import Fused
from tests.support import NARROW, SMALL_CANVAS, random_network


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "stablehlo"])
def test_resnet_and_deepprint_export_as_one_graph_of_the_image(format, prints, tmp_path):
    both = Fused([random_network(name, **NARROW) for name in ("resnet50", "deepprint")], (0.5, 0.5))
    save_model(Model(both, SMALL_CANVAS, {"members": [{}, {}]}), tmp_path / "both")
    out = fpvit.export(tmp_path / f"model.{format}", tmp_path / "both", pixels=False)
    files = sorted(prints.glob("*.png"))[:3]
    inputs = fpvit.Preprocessor(out)(files)
    assert list(inputs) == ["image"]
    found = getattr(export_graphs, f"open_{format}")(out.read_bytes())(inputs)["embedding"]
    expected = fpvit.embed(files, tmp_path / "both").embeddings
    assert np.abs(expected[0] - expected[1]).max() > 2e-3
    np.testing.assert_allclose(found, expected, atol=1e-4)
