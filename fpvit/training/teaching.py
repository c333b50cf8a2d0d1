"""Adds losses on a network's single tokens to the loss on its embedding.

A pair of prints gives the embedding one number to learn from. These losses give a target to every
token, so a network learns much more from each print.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError, unknown
from fpvit.inference.model_files import PACKAGED, Bundle, decode_host_model
from fpvit.networks.layers import unit
from fpvit.networks.losses import Head, Loss, Metrics
from fpvit.networks.minutiae_forward import Forward
from fpvit.networks.minutiae_transformer import MinutiaeTransformer, OnDevices
from fpvit.networks.vit import ViT, patchify
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings
from fpvit.prints.neighbourhoods import unpack_field

_SAME_PLACE_PX = 8.0  # Two minutiae that lie this near on a finger, at 500 ppi, may be the same.
_TOKEN_SCALE = 12.0
_RIVAL_PAIRS = 4  # A token competes with the tokens of this many pairs of prints.
_TEACHERS = ("v2", "v3")
# With these gains, kernels of the usual size give predictions as large as their targets.
_FIELD_GAIN, _TEACHER_GAIN = 0.3, 0.05


@dataclass(frozen=True, kw_only=True)
class TeachingConfig:
    """This config is the `teaching` section of a training config. docs/config.md explains it."""

    mate_weight: float
    field_weight: float
    teacher_weight: float
    teacher: str


def weights_in_use(settings: Mapping[str, Any]) -> list[str]:
    """Returns the keys of the `teaching` section that turn a loss on."""
    return [key for key, value in settings.items() if key.endswith("_weight") and value]


def with_teaching(
    head: Head, network: Any, config: TeachingConfig, canvas: CanvasSettings, rngs: nnx.Rngs
) -> Head:
    """Returns the head with the losses that the config adds, or refuses any that cannot work."""
    wanted = weights_in_use(vars(config))
    if not wanted:
        return head
    # Teaching would pass over a subclass's own way of embedding, or of running the network.
    is_vit = type(network).__call__ is ViT.__call__ and network.config.pool != "class"
    has_tokens = is_vit or type(network).__call__ is MinutiaeTransformer.__call__
    is_plain = type(head).loss_and_metrics is Loss.loss_and_metrics
    on_pairs = is_plain and getattr(head, "in_pairs", False)
    needs = {
        "a loss on the embeddings of pairs": [] if on_pairs else wanted,
        "a network whose embedding sums its tokens": [] if has_tokens else wanted,
        "a ViT": [] if is_vit else [key for key in wanted if key != "mate_weight"],
    }
    if is_vit and config.field_weight:
        sizes = network.config.patch_px, network.config.border_px
        fits = not any(px % FIELD_CELL_PX for px in sizes)
        need = f"a patch_px and a border_px that are multiples of {FIELD_CELL_PX}"
        needs[need] = [] if fits else ["field_weight"]
    for need, keys in needs.items():
        if keys:
            remedy = " ".join(f"--config.teaching.{key}=0" for key in keys)
            raise InputError(f"teaching.{keys[0]} needs {need}. Add {remedy}")
    if config.teacher not in _TEACHERS:
        raise unknown("teaching.teacher", config.teacher, _TEACHERS)
    return Teaching(head, network, config, canvas, rngs)


class Teaching(Head):
    """This head computes a loss on pairs, and adds the losses on tokens."""

    def __init__(
        self,
        loss: Any,
        network: Any,
        config: TeachingConfig,
        canvas: CanvasSettings,
        rngs: nnx.Rngs,
    ) -> None:
        self.loss, self.config, self.canvas = loss, config, canvas
        self.learns_from: tuple[str, ...] = ("minutiae",)
        self.profits_from = ("places",) if config.mate_weight else ()  # Real prints have none.
        if config.field_weight or config.teacher_weight:
            self.learns_from += ("mask", "ridge_field")
        # From zero, new predictions send no noise into a network that is trained already.
        zeros = nnx.initializers.zeros
        linear = functools.partial(nnx.Linear, network.config.width, kernel_init=zeros, rngs=rngs)
        if config.field_weight:
            cells = (network.config.patch_px // FIELD_CELL_PX) ** 2
            self.to_field = linear(4 * cells)
        if config.teacher_weight:
            self.to_teacher = linear(len(_teacher(config.teacher).weights["norm.scale"]))

    def loss_and_metrics(self, network: Any, batch: Canvas) -> Metrics:
        config, (embeddings, factors) = self.config, network.with_factors(batch)
        loss, accuracy = self.loss(embeddings, batch.finger)
        metrics = {"accuracy": accuracy, "embedding_loss": loss}
        tokens, seen = jnp.concatenate([*map(unit, factors)], axis=-1), batch.present
        if isinstance(network, ViT):
            shares, seen = _shares(network, batch)
            tokens = shares @ tokens
        if config.mate_weight:
            metrics["mate_loss"] = mate_loss(tokens, batch | {"present": seen})
        if config.field_weight:
            errors = _FIELD_GAIN * self.to_field(factors[0]) - _field_in_patches(network, batch)
            metrics["field_loss"] = 4 * (errors**2).mean()
        if config.teacher_weight:
            stored = _teacher(config.teacher)
            teacher = OnDevices(stored.weights, self.canvas, stored.pose_free, network.runtime)
            taught = teacher.encoded(batch)[0]
            # What all of the teacher's tokens have in common tells nothing.
            taught -= (taught * seen[..., None]).sum((0, 1)) / jnp.maximum(seen.sum(), 1)
            wanted = shares.swapaxes(1, 2) @ unit(taught)
            errors = _TEACHER_GAIN * self.to_teacher(factors[0]) - wanted
            metrics["teacher_loss"] = (errors**2).sum() / jnp.maximum((wanted**2).sum(), 1)
        for name in ("mate", "field", "teacher"):
            loss += getattr(config, f"{name}_weight") * metrics.get(f"{name}_loss", 0)
        return metrics | {"loss": loss}


def mate_loss(tokens: Float[Array, "batch slots width"], batch: Canvas) -> Array:
    """Teaches the token of each minutia to pick out the same minutia in the mate of its print.

    Two minutiae of a pair are the same if each is the other's nearest on the finger. The loss is
    the cross-entropy of that choice among the minutiae of a few prints, in both directions. Prints
    without places, such as real ones, serve only as rivals.
    """
    slots, together = tokens.shape[1], math.gcd(len(tokens) // 2, _RIVAL_PAIRS)

    def sides(part: Array) -> tuple[Array, ...]:
        """Separates first and second prints, and joins the minutiae of each group of pairs."""
        paired = jnp.unstack(part.reshape(-1, 2, *part.shape[1:]), axis=1)
        return tuple(side.reshape(-1, together * slots, *part.shape[2:]) for side in paired)

    first, second = sides(unit(tokens))
    parts = batch.places, batch.present, batch.finger[:, None].repeat(slots, 1)
    # Without the barrier, XLA on a CPU augments these anew for each pair of minutiae.
    (here, there), present, finger = jax.lax.optimization_barrier([*map(sides, parts)])
    pair = jnp.arange(together * slots) // slots
    both, are_mates = present[0][:, :, None] & present[1][:, None], pair[:, None] == pair
    squared = sum((here[:, :, None, axis] - there[:, None, :, axis]) ** 2 for axis in (0, 1))
    squared = jnp.where(both & are_mates & ~jnp.isnan(squared), squared, jnp.inf)
    nearest = jnp.minimum(squared.min(1, keepdims=True), squared.min(2, keepdims=True))
    same = (squared < _SAME_PLACE_PX**2) & (squared == nearest)

    logits = _TOKEN_SCALE * first @ second.swapaxes(1, 2)
    # A finger that was drawn twice is no rival of itself.
    counts = both & (are_mates | (finger[0][:, :, None] != finger[1][:, None]))
    odds = jnp.where(counts, jnp.exp(logits), 0)
    totals = sum(jnp.log(odds.sum(axis, keepdims=True) + 1e-12) for axis in (1, 2))
    return jnp.where(same, totals / 2 - logits, 0).sum() / jnp.maximum(same.sum(), 1)


def _shares(vit: ViT, batch: Canvas) -> tuple[Float[Array, "batch slots patches"], Array]:
    """Divides each minutia bilinearly among the nearest patches, and says which the ViT sees."""
    at = (batch.minutiae[..., :2] + 0.5 - vit.config.border_px) / vit.config.patch_px
    seen = batch.present & ((at > 0) & (at < vit.side)).all(-1)
    near = jnp.maximum(1 - jnp.abs(at[..., None] - 0.5 - np.arange(vit.side)), 0)
    shares = near[:, :, 1, :, None] * near[:, :, 0, None, :]
    return shares.reshape(*seen.shape, -1) * seen[..., None], seen


def _field_in_patches(vit: ViT, batch: Canvas) -> Float[Array, "batch patches values"]:
    """Returns the cover, the flow and the frequency of the ridges in each cell of each patch."""
    border = vit.config.border_px // FIELD_CELL_PX
    seen = slice(border, -border or None)
    field = unpack_field(batch.mask[:, seen, seen], batch.ridge_field[:, seen, seen])
    field = jnp.concatenate([field[..., :3], 5 * field[..., 4:]], axis=-1)
    return patchify(field, vit.config.patch_px // FIELD_CELL_PX)


@functools.cache
def _teacher(name: str) -> Forward:
    model = decode_host_model(Bundle(PACKAGED[name].folder))
    assert model is not None
    return model.network
