import jax
import numpy as np
import pytest
from flax import nnx

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.networks.network import Runtime, count_parameters
from fpvit.networks.table import build, from_training_config
from fpvit.prints.canvas import stack
from fpvit.training.step import Trainer
from tests.support import PLAIN_RUN, canvas_parts

pytestmark = pytest.mark.slow

PARAMETERS = {
    "deepprint": 67_308_297,
    "resnet50": 24_288_576,
    "vit_concat": 21_665_664,
    "vit": 21_469_056,
}
NO_WARPS = {key: value for key, value in PLAIN_RUN.items() if key.startswith("augmentation")}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_the_size_of_the_papers_network(preset):
    config, canvas = from_training_config(fpvit.load_config(preset).model), fpvit.CanvasSettings()
    full = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    assert count_parameters(full) == PARAMETERS[preset]
    if preset == "deepprint":
        # timm.create_model("inception_v4", num_classes=0, in_chans=1)
        assert count_parameters(full.stem) + count_parameters(full.texture) == 41_142_240
        assert (full.width, len(full.trunk.layers), full.uses_minutiae) == (192, 6, False)


@pytest.mark.parametrize("preset", PARAMETERS)
def test_a_training_step_with_the_papers_widths(preset):
    shallow = {"model.depth": 2, "model.stages": "1,1,1,1"}
    config = fpvit.load_config(preset, NO_WARPS | shallow | {"batch_size": 2})
    trainer = Trainer(config, fpvit.CanvasSettings(), 100, 10, make_mesh(jax.devices()[:1]))
    batch = stack([canvas_parts(0), canvas_parts(1)], trainer.parts)
    state = trainer.new_state()
    before = jax.tree.map(np.array, state.params)
    batch |= {"finger": np.int32([3, 60])}
    step = trainer.step.lower(state, batch).compile({"xla_backend_optimization_level": 0})
    state, metrics = step(state, batch)
    assert np.isfinite(list(metrics.values())).all()
    changes = jax.tree.leaves(
        jax.tree.map(lambda a, b: np.abs(a - np.asarray(b)).max(), before, state.params)
    )
    assert np.isfinite(changes).all()
    # Layers behind a gain or a kernel that starts at zero have no gradient in the first step.
    assert np.mean(np.array(changes) > 0) > 0.5

    if preset != "deepprint":
        assert metrics["loss"] == pytest.approx(np.log(100), abs=1.5)
        return
    identity = metrics["loss"] - 0.00125 * metrics["centre_loss"] - 0.095 * metrics["map_error"]
    assert identity == pytest.approx(2 * np.log(100), abs=1.5)
    network = state.params["network"]
    assert np.any(network["localiser"]["pose"]["kernel"]), "gradients pass the resampling"
    assert np.any(network["map_head"]["heat"]["kernel"])
    assert np.flatnonzero(np.any(state.params["head"]["centres"]["centres"], 1)).tolist() == [3, 60]
