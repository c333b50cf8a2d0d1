import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, signal

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches
from fpvit.networks.network import Runtime, count_parameters
from fpvit.networks.resnet import average_pool, max_pool
from fpvit.networks.table import build, from_training_config
from fpvit.training.step import Trainer
from tests.support import NARROW, PLAIN_RUN


def test_resnet50_has_the_parameters_of_timms():
    config = from_training_config(fpvit.load_config("resnet50").model)
    network = nnx.eval_shape(lambda: build(config, fpvit.CanvasSettings(), Runtime(), nnx.Rngs(0)))
    # timm.create_model("resnet50", num_classes=0, in_chans=1)
    assert count_parameters(network) - count_parameters(network.project) == 23_501_760


@pytest.mark.parametrize("size", [6, 7])
def test_pools_agree_with_scipys_filters(size):
    values = np.random.default_rng(size).random((2, size, size + 1, 3), np.float32)
    largest = ndimage.maximum_filter(values, (1, 3, 3, 1), mode="nearest")[:, ::2, ::2]
    np.testing.assert_array_equal(jax.jit(max_pool)(values), largest)
    sums, cells = (
        ndimage.uniform_filter(one, (1, 3, 3, 1), mode="constant")
        for one in (values, values * 0 + 1)
    )
    np.testing.assert_allclose(jax.jit(average_pool)(values), sums / cells, rtol=1e-5)


@pytest.mark.slow
def test_batch_statistics_are_those_of_the_whole_batch_on_eight_devices(shards, unoptimised):
    """Each device holds one print, so statistics of its own would be far off."""
    still = {"augmentation.contrast": 0, "augmentation.noise": 0, "model.bottleneck": False}
    config = fpvit.load_config("resnet50", PLAIN_RUN | NARROW | still)
    batch, results = Batches(shards, np.arange(48), 8, 0, ["image"]).at(0), []
    for devices in (8, 1):
        trainer = Trainer(config, shards.settings, 16, 6, make_mesh(jax.devices()[:devices]))
        state = trainer.new_state()
        kernel = np.array(state.params["network"]["stem"]["conv"]["kernel"])[:, :, 0]
        state, metrics = trainer.step(state, batch)
        running = nnx.state(trainer.network(state), nnx.BatchStat)
        results.append(jax.device_get([metrics, nnx.to_pure_dict(running)]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-6), *results)

    ink = np.pad((128.0 - batch["image"]) / 64, [(0, 0), (3, 3), (3, 3)])
    stem = results[0][1]["stem"]["norm"]
    for channel in range(4):
        made = signal.correlate(ink, kernel[None, :, :, channel], "valid")[:, ::2, ::2]
        assert stem["mean"][channel] == pytest.approx(0.1 * made.mean(), abs=1e-6)
        assert stem["var"][channel] == pytest.approx(0.9 + 0.1 * made.var(), rel=1e-4)
    assert kernel.std() == pytest.approx((2 / 49) ** 0.5, rel=0.15)


@pytest.mark.parametrize("stages", ["3,4,6", "3,4,0,3", "a,b,c,d"])
def test_stages_are_four_counts(stages):
    with pytest.raises(fpvit.InputError, match="four counts"):
        from_training_config(fpvit.load_config("resnet50", {"model.stages": stages}).model)
