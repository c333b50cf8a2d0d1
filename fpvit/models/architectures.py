"""Builds a network from its description, in a training config or in a bundle."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError, unknown
from fpvit.models.deepprint import DeepPrint, DeepPrintConfig
from fpvit.models.fused import Fused, FusedConfig
from fpvit.models.minutiae_net import MinutiaeNet, MinutiaeNetConfig
from fpvit.models.network import Network
from fpvit.models.resnet import ResNet, ResNetConfig
from fpvit.models.runtime import Runtime
from fpvit.models.vit import ViT, ViTConfig

_TRAINABLE: dict[str, tuple[Any, Any]] = {
    "vit": (ViTConfig, ViT),
    "minutiae_net": (MinutiaeNetConfig, MinutiaeNet),
    "resnet": (ResNetConfig, ResNet),
    "deepprint": (DeepPrintConfig, DeepPrint),
}
_FUSED = "fused"


def from_training_config(model: Mapping[str, Any]) -> Any:
    """The `model` section has the keys of all architectures, and each takes its own."""
    if model["name"] not in _TRAINABLE:
        raise unknown("model.name", model["name"], _TRAINABLE)
    kind = _TRAINABLE[model["name"]][0]
    return kind(**{field.name: model[field.name] for field in dataclasses.fields(kind)})


def from_description(description: Mapping[str, Any]) -> Any:
    values = dict(description)
    if (name := values.pop("name")) == _FUSED:
        members = tuple(map(from_description, values["members"]))
        return FusedConfig(members=members, weights=tuple(values["weights"]))
    if name not in _TRAINABLE:
        raise InputError(f"It has the unknown architecture '{name}'. Upgrade fpvit.")
    return _TRAINABLE[name][0](**values)


def to_description(config: Any) -> dict[str, Any]:
    if isinstance(config, FusedConfig):
        members = [to_description(member) for member in config.members]
        return {"name": _FUSED, "members": members, "weights": list(config.weights)}
    (name,) = (name for name, (kind, _) in _TRAINABLE.items() if isinstance(config, kind))
    return {"name": name, **dataclasses.asdict(config)}


def require_settings(config: Any, wanted: Mapping[str, Any], source: object) -> None:
    """`wanted` is what the weights of `source` need."""
    ours = to_description(config)
    if flags := [f"--config.model.{k}={v}" for k, v in wanted.items() if ours.get(k) != v]:
        raise InputError(f"The model {source} has another architecture. Add {' '.join(flags)}")


def build(config: Any, canvas: CanvasSettings, runtime: Runtime, rngs: nnx.Rngs) -> Network:
    if isinstance(config, FusedConfig):
        return Fused([build(one, canvas, runtime, rngs) for one in config.members], config.weights)
    return _TRAINABLE[to_description(config)["name"]][1](config, canvas, runtime, rngs)
