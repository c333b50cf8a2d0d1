"""Defines the losses that DeepPrint is trained with."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from fpvit.canvas.arrays import Arrays
from fpvit.networks.losses import Embeddings, Fingers, Head, LossConfig, Metrics, make_loss

_CENTRE_RATE = 0.5


class Centres(nnx.Module):
    """Computes the centre loss of Wen et al., which pulls embeddings to their finger's centre.

    The centres follow the embeddings by an update rule, and not by gradients.
    """

    def __init__(self, width: int, fingers: int) -> None:
        self.centres = nnx.BatchStat(jnp.zeros((fingers, width)))

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> Array:
        centres = jax.lax.stop_gradient(self.centres[...])
        offsets = embeddings - centres[fingers]
        prints = (fingers[:, None] == fingers).sum(1, keepdims=True)
        self.centres[...] = centres.at[fingers].add(_CENTRE_RATE * offsets / (1 + prints))
        return (offsets**2).sum(1).mean()


class DeepPrintHead(Head):
    """Adds an identity loss for each branch, a centre loss, and the error of the minutiae map."""

    def __init__(self, config: LossConfig, width: int, fingers: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.texture = make_loss(config, width // 2, fingers, rngs)
        self.minutiae = make_loss(config, width // 2, fingers, rngs)
        self.centres = Centres(width, fingers)

    def loss_and_metrics(self, network: Any, batch: Arrays) -> Metrics:
        out, fingers = network.branches(batch), batch["finger"]
        texture, texture_accuracy = self.texture(out.texture, fingers)
        minutiae, minutiae_accuracy = self.minutiae(out.minutiae, fingers)
        centre = self.centres(jnp.concatenate([out.texture, out.minutiae], axis=1), fingers)
        errors = network.map_head(out.trunk) - network.target_map(batch, out.pose)
        map_error = (errors**2).sum((1, 2, 3)).mean()
        others = self.config.centre_weight * centre + self.config.map_weight * map_error
        return {
            "loss": texture + minutiae + others,
            "accuracy": (texture_accuracy + minutiae_accuracy) / 2,
            "centre_loss": centre,
            "map_error": map_error,
        }
