"""The training objectives, with any weights of their own. All are dropped after training."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.errors import unknown
from fpvit.models.network import unit

_KINDS = ("softmax", "margin", "pairs")


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    kind: str = "softmax"  # As in the paper, an additive cosine "margin" (CosFace), or "pairs".
    margin: float = 0.2
    scale: float = 24.0

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("loss.kind", self.kind, _KINDS)

    @property
    def in_pairs(self) -> bool:
        return self.kind == "pairs"


class Classifier(nnx.Module):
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
            logits = scores = embeddings @ self.centres[...].T
        else:
            scores = unit(embeddings) @ unit(self.centres[...]).T
            logits = self.loss.scale * (scores - self.loss.margin * own)
        losses = jax.nn.logsumexp(logits, axis=1) - (logits * own).sum(1)
        return losses.mean(), (scores.argmax(1) == fingers).mean()


class Pairs(nnx.Module):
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
        impostor = jnp.where(fingers[:, None] != fingers, vectors @ vectors.T, -2)
        rivals = jax.nn.logsumexp(self.loss.scale * impostor) - jnp.log(len(vectors))
        losses = jax.nn.softplus(rivals - self.loss.scale * (genuine - self.loss.margin))
        return losses.mean(), (genuine > impostor.max(1)).mean()


def make_head(width: int, fingers: int, loss: LossConfig, rngs: nnx.Rngs) -> Classifier | Pairs:
    return Pairs(loss) if loss.in_pairs else Classifier(width, fingers, loss, rngs)
