"""Defines what every network has in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays
from fpvit.errors import InputError
from fpvit.networks.losses import Head, LossConfig, make_loss


@dataclass(frozen=True)
class NoSettings:
    """This is the config of a network that has nothing to set."""


class Network(nnx.Module):
    """This is the base class of networks, which turn a batch of canvases into embeddings.

    A subclass is built as `cls(config, canvas, runtime, rngs)`. `config` is an instance of its
    `Config`, `canvas` is the `CanvasSettings` of its data, `runtime.dtype` is the type to compute
    in, and `rngs` is an `nnx.Rngs`. Its `__init__` must set `width`. It may use dropout, batch
    normalisation and any other `nnx.Variable`.

    Attributes:
        Config: A frozen dataclass whose fields, with their defaults, are the keys of the `model`
            section of a training config.
        width: The length of the embedding.
        reads: The parts of a canvas that the network needs, among "image", "map", "mask",
            "ridge_field" and "minutiae".
        learns_from: Further parts that only its head needs, during training.
        is_row_wise: Whether the result for one print is the same whatever else is in the batch,
            during training too. Only then may `accumulation_steps` change when a run resumes.
    """

    Config: ClassVar[type] = NoSettings
    is_row_wise: ClassVar[bool] = False
    config: Any
    width: int
    reads: tuple[str, ...] = ("image",)
    learns_from: tuple[str, ...] = ()

    def __call__(self, canvases: Arrays) -> Float[Array, "batch width"]:
        """Embeds a batch.

        Args:
            canvases: The parts in `reads`, each with a batch axis and on the scale that it is
                stored in. An image, for example, has values from 0 to 255. "minutiae" has rows of
                x, y, angle and quality, and comes with "present", which marks the rows in use.

        Returns:
            One vector for each canvas, of any length. fpvit scales it to unit length.
        """
        raise NotImplementedError

    def make_head(self, loss: LossConfig, fingers: int, rngs: nnx.Rngs) -> Head:
        """Builds what the network is trained with. By default that is the config's loss alone.

        Args:
            loss: The `loss` section of the training config.
            fingers: The number of fingers in the training data.
            rngs: The source of random initial weights.

        Returns:
            A module with the method `loss_and_metrics(network, batch)`.
        """
        return make_loss(loss, self.width, fingers, rngs)

    @property
    def uses_minutiae(self) -> bool:
        """Whether the embedding depends on the minutiae of a print."""
        return bool({"map", "minutiae"} & set(self.reads))


def require_positive(config: object, *names: str) -> None:
    """Refuses a network's config if one of the named sizes is below 1."""
    for name in names:
        if getattr(config, name) < 1:
            raise InputError(f"model.{name} must be at least 1.")


def count_parameters(network: nnx.Module) -> int:
    """Counts the values that gradient descent changes."""
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))
