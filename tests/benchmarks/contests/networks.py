"""Training and embedding with the paper's ViT Concat, against the same weights in PyTorch."""

import jax
import numpy as np

import fpvit
from fpvit.base.mesh import by_rows, make_mesh, on_accelerator
from fpvit.inference.model import batch_size_on, embed_canvases, placed
from fpvit.prints.canvas import stack
from fpvit.training.pace import count_flops, step_flops
from fpvit.training.step import Trainer
from tests.benchmarks.peers import torch_vit
from tests.benchmarks.timing import Contest
from tests.support import canvas_parts, random_network

FINGERS = 1000
BATCHES = 4  # In one call that embeds.


def _canvases(count):
    return [canvas_parts(number % 16) for number in range(count)]


def _mesh():
    mesh = make_mesh(jax.devices()[:1])
    assert on_accelerator(mesh) == (torch_vit.DEVICE != "cpu"), "both must have the same device"
    return mesh


def train(scale, ceilings):
    mesh = _mesh()
    size = max(1, round((256 if on_accelerator(mesh) else 16) * scale))
    parts = 1 if on_accelerator(mesh) or size % 4 else size // 4  # The peer may do so too.
    config = fpvit.load_config("vit_concat", {"batch_size": size, "accumulation_steps": parts})
    trainer = Trainer(config, fpvit.CanvasSettings(), FINGERS, 10_000, mesh)
    canvases, fingers = _canvases(size), {"finger": np.arange(size, dtype=np.int32)}
    batch = jax.device_put(stack(canvases, trainer.parts) | fingers, by_rows(mesh))
    state, stored = trainer.new_state(), stack(canvases, ("image", "map")) | fingers
    centres, network = np.array(state.params["head"]["centres"]), trainer.network(state)
    peers = torch_vit.trainers(network, centres, stored, config.optimizer, parts)
    # The peers do not augment, so they are held to our loss without that.
    logits = np.asarray(jax.jit(network.__call__)(stored), np.float32) @ centres.T
    expected = -jax.nn.log_softmax(logits)[np.arange(size), fingers["finger"]].mean()

    def step():
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return float(metrics["loss"])

    def check(ours, theirs, name):
        exact = "float32" in name and not on_accelerator(mesh)
        np.testing.assert_allclose(theirs, expected, rtol=1e-5 if exact else 5e-3)
        np.testing.assert_allclose(ours, expected, rtol=0.1)

    peak = getattr(ceilings, trainer.runtime.dtype)
    return Contest(size, "prints", step, peers, check, ceiling=size * peak / step_flops(trainer, 8))


def embed(scale, ceilings):
    mesh = _mesh()
    network = random_network("vit_concat", fpvit.CanvasSettings())
    canvases, on_device = _canvases(batch_size_on(mesh)), placed(network, mesh)
    batch = stack(canvases, network.reads)

    def repeated(peer):
        return lambda: np.concatenate([peer() for _ in range(BATCHES)])

    def check(ours, theirs, name):
        assert (ours * theirs).sum(1).min() > (0.9999 if "float32" in name else 0.99)

    flops = count_flops(jax.make_jaxpr(on_device.__call__)(batch).jaxpr)
    return Contest(
        BATCHES * len(canvases),
        "prints",
        lambda: embed_canvases(on_device, BATCHES * canvases, mesh),
        {name: repeated(peer) for name, peer in torch_vit.embedders(network, batch).items()},
        check,
        ceiling=len(canvases) * ceilings.float32 / flops,
    )
