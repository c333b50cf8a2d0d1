"""The training objectives, with any weights of their own. All are dropped after training."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.canvas.arrays import Arrays
from fpvit.errors import unknown
from fpvit.models.deepprint import DeepPrint
from fpvit.models.network import Network, unit

_KINDS = ("softmax", "margin", "pairs")
_CENTRE_RATE = 0.5

Metrics = dict[str, Array]  # With the "loss" among them.


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    kind: str = "softmax"  # As in the paper, an additive cosine "margin" (CosFace), or "pairs".
    margin: float = 0.2
    scale: float = 24.0
    centre_weight: float = 0.00125
    map_weight: float = 0.095

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("loss.kind", self.kind, _KINDS)

    @property
    def in_pairs(self) -> bool:
        return self.kind == "pairs"


class Head(nnx.Module):
    def judge(self, network: Network, batch: Arrays) -> Metrics:
        loss, accuracy = self(network(batch), batch["finger"])
        return {"loss": loss, "accuracy": accuracy}

    def __call__(self, embeddings: Array, fingers: Array) -> tuple[Array, Array]:
        raise NotImplementedError


class Classifier(Head):
    """Cross-entropy over the training fingers."""

    def __init__(self, width: int, fingers: int, loss: LossConfig, rngs: nnx.Rngs) -> None:
        self.loss = loss
        self.centres = nnx.Param(0.02 * jax.random.normal(rngs.params(), (fingers, width)))

    def __call__(
        self, embeddings: Float[Array, "batch width"], fingers: Int[Array, " batch"]
    ) -> tuple[Array, Array]:
        """The loss and the accuracy."""
        own = jax.nn.one_hot(fingers, len(self.centres[...]))
        if self.loss.kind == "softmax":
            logits = scores = _products(embeddings, self.centres[...])
        else:
            scores = _products(unit(embeddings), unit(self.centres[...]))
            logits = self.loss.scale * (scores - self.loss.margin * own)
        losses = jax.nn.logsumexp(logits, axis=1) - (logits * own).sum(1)
        return losses.mean(), (scores.argmax(1) == fingers).mean()


class Pairs(Head):
    """Rows 2i and 2i + 1 are one finger, and must score above the batch's impostor pairs.

    That means all of them and not only their own, since verification uses one threshold for
    everybody. No finger has a weight, so there can be any number.
    """

    def __init__(self, loss: LossConfig) -> None:
        self.loss = loss

    def __call__(
        self, embeddings: Float[Array, "batch width"], fingers: Int[Array, " batch"]
    ) -> tuple[Array, Array]:
        """The loss, and the share of prints that are nearer their mate than any impostor."""
        vectors = unit(embeddings.astype(jnp.float32))
        genuine = vectors.reshape(-1, 2, vectors.shape[1]).prod(1).sum(1).repeat(2)
        impostor = jnp.where(fingers[:, None] != fingers, _products(vectors, vectors), -2)
        rivals = jax.nn.logsumexp(self.loss.scale * impostor) - jnp.log(len(vectors))
        losses = jax.nn.softplus(rivals - self.loss.scale * (genuine - self.loss.margin))
        return losses.mean(), (genuine > impostor.max(1)).mean()


class Centres(nnx.Module):
    """The centre loss of Wen et al. Centres follow their prints by a rule, and not by gradients."""

    def __init__(self, width: int, fingers: int) -> None:
        self.centres = nnx.BatchStat(jnp.zeros((fingers, width)))

    def __call__(
        self, embeddings: Float[Array, "batch width"], fingers: Int[Array, " batch"]
    ) -> Array:
        centres = jax.lax.stop_gradient(self.centres[...])
        offsets = embeddings - centres[fingers]
        prints = (fingers[:, None] == fingers).sum(1, keepdims=True)
        self.centres[...] = centres.at[fingers].add(_CENTRE_RATE * offsets / (1 + prints))
        return (offsets**2).sum(1).mean()


class DeepPrintHead(nnx.Module):
    """An identity loss and a centre loss for each branch, and the error of the minutiae map."""

    def __init__(self, width: int, fingers: int, loss: LossConfig, rngs: nnx.Rngs) -> None:
        self.loss = loss
        self.texture = _identity_head(width // 2, fingers, loss, rngs)
        self.minutiae = _identity_head(width // 2, fingers, loss, rngs)
        self.centres = Centres(width, fingers)

    def judge(self, network: DeepPrint, batch: Arrays) -> Metrics:
        out, fingers = network.branches(batch), batch["finger"]
        texture, texture_accuracy = self.texture(out.texture, fingers)
        minutiae, minutiae_accuracy = self.minutiae(out.minutiae, fingers)
        centre = self.centres(jnp.concatenate([out.texture, out.minutiae], axis=1), fingers)
        errors = network.map_head(out.trunk) - network.target_map(batch, out.pose)
        map_error = (errors**2).sum((1, 2, 3)).mean()
        others = self.loss.centre_weight * centre + self.loss.map_weight * map_error
        return {
            "loss": texture + minutiae + others,
            "accuracy": (texture_accuracy + minutiae_accuracy) / 2,
            "centre_loss": centre,
            "map_error": map_error,
        }


def _products(rows: Array, columns: Array) -> Array:
    """Multiplies in float32 even where the network uses bfloat16, since logits are scaled up."""
    return jnp.inner(rows, columns, precision="highest")


def make_head(
    network: Network, fingers: int, loss: LossConfig, rngs: nnx.Rngs
) -> Head | DeepPrintHead:
    make = DeepPrintHead if isinstance(network, DeepPrint) else _identity_head
    return make(network.width, fingers, loss, rngs)


def _identity_head(width: int, fingers: int, loss: LossConfig, rngs: nnx.Rngs) -> Head:
    return Pairs(loss) if loss.in_pairs else Classifier(width, fingers, loss, rngs)
