"""Defines the training losses and their table. A loss's own weights are dropped after training."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.base.errors import InputError
from fpvit.base.plugins import Entry, Table
from fpvit.networks.layers import unit
from fpvit.prints.canvas import Canvas

Metrics = dict[str, Array]  # Metrics are named numbers for the log. Training minimises "loss".
Embeddings = Float[Array, "batch width"]
Fingers = Int[Array, " batch"]


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    """This config is the `loss` section of a training config."""

    kind: str = "softmax"  # This is a name in the table of losses.
    margin: float = 0.2
    scale: float = 24.0
    centre_weight: float = 0.00125  # This key and the next are for DeepPrint's head.
    map_weight: float = 0.095
    spread_weight: float = 0.0  # With "pairs", this weighs the mean squared cosine of impostors.

    @property
    def in_pairs(self) -> bool:
        """Whether a batch must hold two prints of each finger."""
        return LOSSES[self.kind].in_pairs


class Head(nnx.Module):
    """A head holds everything that training adds to a network, and computes the loss."""

    def loss_and_metrics(self, network: Any, batch: Canvas) -> Metrics:
        """Runs the network on a batch, whose `finger` holds a class number for each print."""
        raise NotImplementedError


class Loss(Head):
    """This is the base class of losses, which score embeddings against their finger labels.

    Training builds a subclass with the arguments below.

    Args:
        config: An instance of the subclass's `Config`.
        width: The length of an embedding.
        fingers: The number of fingers in the training data.
        rngs: The source of random initial weights.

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
        """Computes the loss of one batch.

        Args:
            embeddings: The network's vectors, which are not scaled to unit length.
            fingers: The class number of each print, counting from 0.

        Returns:
            The loss, and an accuracy from 0 to 1 for the log.
        """
        raise NotImplementedError

    def loss_and_metrics(self, network: Any, batch: Canvas) -> Metrics:
        """Embeds a batch and applies this loss to it.

        Args:
            network: The network that is being trained.
            batch: The canvases, with the class number of each print as `finger`.

        Returns:
            The "loss" and the "accuracy".
        """
        embeddings, wanted = network(batch), (len(batch.finger), network.width)
        if embeddings.shape != wanted:
            raise InputError(
                f"The network returns an array of shape {embeddings.shape}, and its self.width "
                f"calls for {wanted}."
            )
        loss, accuracy = self(embeddings, batch.finger)
        return {"loss": loss, "accuracy": accuracy}


class Softmax(Loss):
    """Computes the softmax cross-entropy over the training fingers, as the paper does."""

    is_row_wise = True

    def __init__(self, config: LossConfig, width: int, fingers: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.centres = nnx.Param(0.02 * jax.random.normal(rngs.params(), (fingers, width)))

    def __call__(self, embeddings: Embeddings, fingers: Fingers) -> tuple[Array, Array]:
        own = jax.nn.one_hot(fingers, len(self.centres[...]))
        scores, logits = self.scores_and_logits(embeddings, own)
        return optax.softmax_cross_entropy(logits, own).mean(), (scores.argmax(1) == fingers).mean()

    def scores_and_logits(self, embeddings: Embeddings, own: Array) -> tuple[Array, Array]:
        """Returns each print's score for each finger, and the logits. `own` is one-hot."""
        scores = _products(embeddings, self.centres[...])
        return scores, scores


class CosineMargin(Softmax):
    """Computes CosFace: cross-entropy over scaled cosines, less a margin for the true finger."""

    def scores_and_logits(self, embeddings: Embeddings, own: Array) -> tuple[Array, Array]:
        scores = _products(unit(embeddings), unit(self.centres[...]))
        return scores, self.config.scale * (scores - self.config.margin * own)


class AngularMargin(Softmax):
    """Computes ArcFace, which adds a margin in radians to the angle of the true finger."""

    def scores_and_logits(self, embeddings: Embeddings, own: Array) -> tuple[Array, Array]:
        scores, margin = _products(unit(embeddings), unit(self.centres[...])), self.config.margin
        cosine = (scores * own).sum(1, keepdims=True)
        sine = jnp.sqrt(jnp.maximum(1 - cosine**2, 1e-6))  # At 0 its gradient would be infinite.
        widened = cosine * math.cos(margin) - sine * math.sin(margin)
        # Beyond half a turn the cosine would rise again, and push a print away from its finger.
        widened = jnp.where(cosine > -math.cos(margin), widened, cosine + math.cos(margin) - 1)
        return scores, self.config.scale * jnp.where(own, widened, scores)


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
        loss = losses.mean()
        if self.config.spread_weight:
            # This keeps impostors near zero, which makes the network use all its dimensions.
            loss += self.config.spread_weight * jnp.where(impostor > -2, impostor**2, 0).mean()
        return loss, (genuine > impostor.max(1)).mean()


LOSSES = Table("loss.kind", Loss, {"softmax": Softmax, "margin": CosineMargin, "pairs": Pairs})
# This name is not reserved, since a user's own ArcFace is likely to have it.
LOSSES.register("arcface")(AngularMargin)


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
