"""A network, a loss and an augmentation of your own, and a config that trains with all three."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import fpvit


@fpvit.register_network("small_cnn")
class SmallCnn(fpvit.Network):
    @dataclass(frozen=True)
    class Config:
        width: int = 64
        dropout: float = 0.1

    def __init__(self, config, canvas, runtime, rngs):
        self.width, self.reads = config.width, ("image", "map")
        self.patches = nnx.Conv(1 + canvas.map_channels, 32, (8, 8), 8, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.project = nnx.Linear(32 * (canvas.size_px // 8) ** 2, config.width, rngs=rngs)

    def __call__(self, canvases):
        pixels = jnp.concatenate([canvases["image"][..., None], canvases["map"]], axis=-1) / 255
        features = self.dropout(nnx.relu(self.norm(self.patches(pixels))))
        return self.project(features.reshape(-1, self.project.in_features))


@fpvit.register_loss("smoothed")
class Smoothed(fpvit.Loss):
    @dataclass(frozen=True)
    class Config(fpvit.Loss.Config):
        smoothing: float = 0.1

    def __init__(self, config, width, fingers, rngs):
        self.config, self.classify = config, nnx.Linear(width, fingers, rngs=rngs)

    def __call__(self, embeddings, fingers):
        logits = self.classify(embeddings)
        own = optax.smooth_labels(jax.nn.one_hot(fingers, logits.shape[1]), self.config.smoothing)
        return optax.softmax_cross_entropy(logits, own).mean(), (logits.argmax(1) == fingers).mean()


@fpvit.register_augmentation("fade")
@dataclass(frozen=True)
class Fade(fpvit.Augmentation):
    faintest: float = 0.4

    def __call__(self, key, canvas):
        strength = jax.random.uniform(key, minval=self.faintest)
        return {"image": 128 + strength * (canvas["image"] - 128)}


def get_config():
    return {
        "batch_size": 32,
        "total_steps": 400,
        "optimizer": {"learning_rate": 1e-3},
        "model": {"name": "small_cnn"},
        "loss": {"kind": "smoothed"},
        "augmentation": {"fade": {"chance": 0.5}},
    }
