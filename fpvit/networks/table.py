"""Holds the table of networks, builds one from a config or a bundle, and fuses several."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from fpvit.base.errors import InputError
from fpvit.base.plugins import Entry, Table, code_of
from fpvit.networks.deepprint import DeepPrint
from fpvit.networks.layers import unit
from fpvit.networks.minutiae_net import MinutiaeNet
from fpvit.networks.minutiae_transformer import MinutiaeTransformer
from fpvit.networks.network import Network, Runtime
from fpvit.networks.resnet import ResNet
from fpvit.networks.vit import ViT
from fpvit.prints.canvas import Canvas, CanvasSettings

_FUSED = "fused"
_PARTS = ("image", "map", "mask", "ridge_field", "minutiae")

NETWORKS = Table(
    "model.name",
    Network,
    {
        "vit": ViT,
        "minutiae_net": MinutiaeNet,
        "resnet": ResNet,
        "deepprint": DeepPrint,
        "minutiae_transformer": MinutiaeTransformer,
    },
    reserved=(_FUSED,),
)
# The class of a config tells which network it describes.
_names: dict[type, str] = {network.Config: name for name, network in NETWORKS.built_in.items()}  # type: ignore[attr-defined]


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

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        weighted = zip(self.members, self.config.weights, strict=True)
        return jnp.concatenate([math.sqrt(w) * unit(member(canvases)) for member, w in weighted], 1)


def register_network(name: str) -> Callable[[Entry], Entry]:
    """Adds a subclass of `Network` to the networks that `model.name` can name.

    Args:
        name: Lower-case letters, digits and underscores. Stored models record this name.

    Returns:
        A class decorator.
    """
    return NETWORKS.register(name)


def build(config: Any, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs) -> Network:
    """Builds a network with new weights, ready for inference. Training calls its `train()`."""
    if isinstance(config, FusedConfig):
        return Fused([build(one, canvas, runtime, rngs) for one in config.members], config.weights)
    name = _names[type(config)]
    network = NETWORKS[name](config, canvas, runtime, rngs)
    if not hasattr(network, "width") or not {*network.reads, *network.learns_from} <= {*_PARTS}:
        raise InputError(
            f"The network '{name}' must set self.width, and its `reads` must be a tuple of some of "
            f"{', '.join(_PARTS)}."
        )
    network.config = config
    network.eval()
    return network


def from_training_config(section: Mapping[str, Any]) -> Any:
    """Makes a network's config from the `model` section, which may hold other networks' keys."""
    name = section["name"]
    return _config(name, {key: section[key] for key in NETWORKS.defaults(name)})


def from_description(description: Mapping[str, Any], code: Mapping[str, str] | None = None) -> Any:
    """Makes a network's config from what `to_description` and `own_code` gave.

    This never imports any code: `code` serves only to name a missing file in the message.
    """
    values = dict(description)
    if (name := values.pop("name")) == _FUSED:
        members = tuple(from_description(member, code) for member in values["members"])
        return FusedConfig(members=members, weights=tuple(values["weights"]))
    if name in NETWORKS:
        return _config(name, values)
    if not code or name not in code:
        raise InputError(f"It has the unknown architecture '{name}'. Upgrade fpvit.")
    raise InputError(
        f"Its network {name!r} was defined in {code[name]!r}, which fpvit does not run "
        "unasked. If you trust that code, add --plugin with its file or module, or import it "
        "first in Python."
    )


def to_description(config: Any) -> dict[str, Any]:
    """Describes a network's config in JSON's types."""
    if isinstance(config, FusedConfig):
        members = [to_description(member) for member in config.members]
        return {"name": _FUSED, "members": members, "weights": list(config.weights)}
    return {"name": _names[type(config)], **dataclasses.asdict(config)}


def own_code(config: Any) -> dict[str, str]:
    """Names the file or module of each network in a config that a user has registered."""
    if isinstance(config, FusedConfig):
        return {name: code for one in config.members for name, code in own_code(one).items()}
    name = _names[type(config)]
    return {} if name in NETWORKS.built_in else {name: code_of(NETWORKS[name])}


def require_settings(config: Any, wanted: Mapping[str, Any], source: object) -> None:
    """Checks that a config has the `wanted` values, which the weights of `source` need."""
    ours = to_description(config)
    differing = [key for key in wanted if ours.get(key) != wanted[key]]
    if differing:
        flags = " ".join(f"--config.model.{key}={wanted[key]}" for key in differing)
        raise InputError(f"The model {source} has another architecture. Add {flags}")


def _config(name: str, values: Mapping[str, Any]) -> Any:
    """Builds the config of the named network, and records which network its class belongs to."""
    kind = NETWORKS[name].Config
    if _names.setdefault(kind, name) != name:  # A subclass has inherited another network's config.
        kind = NETWORKS[name].Config = dataclasses.make_dataclass(
            kind.__name__, [], bases=(kind,), frozen=True
        )
        _names[kind] = name
    return kind(**values)
