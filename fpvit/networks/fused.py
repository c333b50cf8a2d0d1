"""Defines the network that joins the embeddings of several networks into one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.canvas.arrays import Arrays
from fpvit.networks.layers import unit
from fpvit.networks.network import Network


@dataclass(frozen=True, kw_only=True)
class FusedConfig:
    """This config holds the config and the weight of each member network."""

    members: tuple[Any, ...]
    weights: tuple[float, ...]  # They sum to 1.


class Fused(Network):
    """Joins its members' embeddings, so that a dot product is the weighted sum of their cosines."""

    def __init__(self, members: Sequence[Network], weights: Sequence[float]) -> None:
        self.config = FusedConfig(members=tuple(m.config for m in members), weights=tuple(weights))
        self.width = sum(member.width for member in members)
        self.reads = tuple(dict.fromkeys(name for member in members for name in member.reads))
        self.members = nnx.List(members)

    def __call__(self, canvases: Arrays) -> Float[Array, "batch width"]:
        weighted = zip(self.members, self.config.weights, strict=True)
        return jnp.concatenate([math.sqrt(w) * unit(member(canvases)) for member, w in weighted], 1)
