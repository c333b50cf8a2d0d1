"""The classifier over training fingers, which is dropped after training."""

from dataclasses import dataclass

import jax
from flax import nnx
from jaxtyping import Array, Float, Int

from fpvit.errors import unknown
from fpvit.models.vit import unit

_KINDS = ("softmax", "margin")


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    kind: str = "softmax"  # As in the paper, or an additive cosine "margin" (CosFace).
    margin: float = 0.2
    scale: float = 24.0

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("loss.kind", self.kind, _KINDS)


class Classifier(nnx.Module):
    def __init__(self, width: int, fingers: int, loss: LossConfig, rngs: nnx.Rngs) -> None:
        self.loss = loss
        self.centres = nnx.Param(0.02 * jax.random.normal(rngs.params(), (fingers, width)))

    def __call__(
        self, embeddings: Float[Array, "batch width"], fingers: Int[Array, " batch"]
    ) -> tuple[Float[Array, "batch fingers"], Float[Array, "batch fingers"]]:
        """The logits for the loss, and the same without the margin, for the accuracy."""
        centres = self.centres[...]
        if self.loss.kind == "softmax":
            logits = embeddings @ centres.T
            return logits, logits
        cosines = unit(embeddings) @ unit(centres).T
        margins = self.loss.margin * jax.nn.one_hot(fingers, len(centres))
        return self.loss.scale * (cosines - margins), cosines
