"""Defines the training losses and their table. A loss's own weights are dropped after training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.canvas.arrays import Arrays
from fpvit.networks.layers import unit
from fpvit.plugins import Entry, Table

Metrics = dict[str, Array]  # Named numbers for the log. The one called "loss" is minimised.
Embeddings = Float[Array, "batch width"]
Fingers = Int[Array, " batch"]


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The `loss` section of a training config."""

    kind: str = "softmax"  # A name in the table of losses.
    margin: float = 0.2
    scale: float = 24.0
    centre_weight: float = 0.00125  # This key and the next are for DeepPrint's head.
    map_weight: float = 0.095

    @property
    def in_pairs(self) -> bool:
        """Whether a batch must hold two prints of each finger."""
        return LOSSES[self.kind].in_pairs


class Head(nnx.Module):
    """Everything that training adds to a network."""

    def loss_and_metrics(self, network: Any, batch: Arrays) -> Metrics:
        """Runs the network on a batch, whose "finger" holds a class number for each print."""
        raise NotImplementedError


class Loss(Head):
    """The base class of losses, which judge embeddings by the fingers that they come from.

    A subclass is built as `cls(config, width, fingers, rngs)`, where `width` is the length of an
    embedding and `fingers` is the number of fingers in the training data.

    Attributes:
        Config: The `loss` section of a training config. Subclass it to add keys.
        in_pairs: Whether rows 2i and 2i + 1 of each batch must be prints of one finger.
        is_row_wise: Whether the loss is a mean over prints that do not affect each other. Only then
            may `accumulation_steps` change when a run resumes.
    """

    Config: ClassVar[type] = LossConfig
    in_pairs: ClassVar[bool] = False
    is_row_wise: ClassVar[bool] = False

    def __init__(self, config: Any, width: int, fingers: int, rngs: nnx.Rngs) -> None:
        self.config = config

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> tuple[Array, Array]:
        """Judges one batch.

        Args:
            embeddings: The network's vectors, which are not scaled to unit length.
            fingers: The class number of each print, counting from 0.

        Returns:
            The loss, and an accuracy from 0 to 1 for the log.
        """
        raise NotImplementedError

    def loss_and_metrics(self, network: Any, batch: Arrays) -> Metrics:
        loss, accuracy = self(network(batch), batch["finger"])
        return {"loss": loss, "accuracy": accuracy}


class Softmax(Loss):
    """Cross-entropy over the training fingers, as in the paper."""

    is_row_wise = True

    def __init__(self, config: LossConfig, width: int, fingers: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.centres = nnx.Param(0.02 * jax.random.normal(rngs.params(), (fingers, width)))

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> tuple[Array, Array]:
        own = jax.nn.one_hot(fingers, len(self.centres[...]))
        scores, logits = self.scores_and_logits(embeddings, own)
        return optax.softmax_cross_entropy(logits, own).mean(), (scores.argmax(1) == fingers).mean()

    def scores_and_logits(self, embeddings: Embeddings, own: Array) -> tuple[Array, Array]:
        scores = _products(embeddings, self.centres[...])
        return scores, scores


class CosineMargin(Softmax):
    """Cross-entropy over scaled cosines, with a margin taken off the own finger's (CosFace)."""

    def scores_and_logits(self, embeddings: Embeddings, own: Array) -> tuple[Array, Array]:
        scores = _products(unit(embeddings), unit(self.centres[...]))
        return scores, self.config.scale * (scores - self.config.margin * own)


class Pairs(Loss):
    """Raises the score of each genuine pair above all the impostor pairs of the batch.

    It compares with all of them and not only with the pair's own, since verification uses one
    threshold for everybody. No finger has a weight, so there can be any number of fingers. The
    accuracy is the share of prints that are nearer their mate than any impostor.
    """

    in_pairs = True

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> tuple[Array, Array]:
        vectors, scale = unit(embeddings.astype(jnp.float32)), self.config.scale
        genuine = vectors.reshape(-1, 2, vectors.shape[1]).prod(1).sum(1).repeat(2)
        impostor = jnp.where(fingers[:, None] != fingers, _products(vectors, vectors), -2)
        rivals = jax.nn.logsumexp(scale * impostor) - jnp.log(len(vectors))
        losses = jax.nn.softplus(rivals - scale * (genuine - self.config.margin))
        return losses.mean(), (genuine > impostor.max(1)).mean()


LOSSES = Table("loss.kind", Loss, {"softmax": Softmax, "margin": CosineMargin, "pairs": Pairs})


def register_loss(name: str) -> Callable[[Entry], Entry]:
    """Adds a subclass of `Loss` to the losses that `loss.kind` can name.

    Args:
        name: Lower-case letters, digits and underscores.

    Returns:
        A class decorator.
    """
    return LOSSES.register(name)


def loss_config(section: Mapping[str, Any]) -> LossConfig:
    """Turns the `loss` section of a training config into the config of the loss that it names."""
    return LOSSES[section["kind"]].Config(**section)


def make_loss(config: LossConfig, width: int, fingers: int, rngs: nnx.Rngs) -> Loss:
    """Builds the loss that `config` names, for embeddings of `width` values."""
    return LOSSES[config.kind](config, width, fingers, rngs)


def _products(rows: Array, columns: Array) -> Array:
    """Multiplies in float32 even where the network uses bfloat16, since logits are scaled up."""
    return jnp.inner(rows, columns, precision="highest")
