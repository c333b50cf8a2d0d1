import jax
import numpy as np
import pytest
from flax import nnx

import fpvit
from fpvit.networks.minutiae_net import MinutiaeNet, MinutiaeNetConfig
from fpvit.networks.network import Runtime
from fpvit.prints.canvas import stack
from tests.support import canvas_parts


@pytest.fixture(scope="module")
def network():
    config = MinutiaeNetConfig(width=16, token_width=8, depth=1, mlp_width=8)
    return MinutiaeNet(config, fpvit.CanvasSettings(), Runtime(), nnx.Rngs(0))


@pytest.mark.slow
def test_empty_slots_and_the_order_of_minutiae_do_not_matter(network):
    canvas = canvas_parts(0)
    tight, loose = (
        stack([canvas], network.reads, slots) for slots in (len(canvas["minutiae"]), 128)
    )
    loose["minutiae"][~loose["present"]] = [100, 100, 1, 1]
    order = np.random.default_rng(0).permutation(128)
    loose |= {name: loose[name][:, order] for name in ("minutiae", "present")}
    forward = jax.jit(lambda arrays: network(arrays))
    assert np.abs(forward(tight)).max() > 1
    np.testing.assert_allclose(forward(loose), forward(tight), atol=1e-3)
