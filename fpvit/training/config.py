"""Loads a preset or a config file, applies overrides, and checks the result."""

import math
import runpy
from collections.abc import Callable, Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from fpvit.configs import (
    deepprint,
    minutiae_net,
    resnet50,
    tiny,
    vit,
    vit_concat,
    vit_full,
    vit_small,
)
from fpvit.errors import InputError, unknown
from fpvit.options import convert
from fpvit.storage import StrPath, local_path

PRESETS = {
    preset.__name__.rpartition(".")[2]: preset.get_config
    for preset in (deepprint, minutiae_net, resnet50, tiny, vit, vit_concat, vit_full, vit_small)
}

_POSITIVE = {
    "batch_size",
    "accumulation_steps",
    "epochs",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "loss.scale",
    "optimizer.learning_rate",
    "optimizer.decay_power",
}
_AT_MOST = {
    "seed": 2**31 - 1,
    "loss.margin": 1,
    "optimizer.final_share": 1,
    "optimizer.warmup_share": 1,
    "augmentation.scale": 0.5,
    "augmentation.distortion_px": 20,
    "augmentation.lost_core_chance": 1,
    "augmentation.reshape_fingers": 0.5,
    "augmentation.crop_chance": 1,
    "augmentation.drop_minutiae": 1,
    "augmentation.contrast": 1,
    "validation.share": 0.9,
}


def load_config(
    source: StrPath | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """`source` is a preset's name, a Python file with `get_config()`, or a config.

    `overrides` maps dotted keys, such as "model.depth", to values or their text. A key that a
    file leaves out has the value of `vit_concat`.
    """
    changes = flatten(read_config(source, PRESETS)) | dict(overrides or {})
    if overrides and "epochs" in overrides and "total_steps" not in overrides:
        changes["total_steps"] = 0  # Or a preset's own count would overrule what was asked for.
    return overridden(vit_concat.get_config(), changes)


def overridden(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A locked copy. Each change must have a key of the config, and takes that key's type."""
    values = flatten(config)
    for key, value in changes.items():
        if key not in values:
            raise unknown("config key", key, values)
        values[key] = _checked(key, convert(key, value, type(values[key])))
    return ConfigDict(traverse_util.unflatten_dict(values, sep=".")).lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def read_config(
    source: StrPath | ConfigDict, presets: Mapping[str, Callable[[], ConfigDict]]
) -> ConfigDict:
    if isinstance(source, ConfigDict):
        return source
    if isinstance(source, str) and source in presets:
        return presets[source]()
    path = local_path(source)
    if not path.is_file():
        if path.suffix:
            raise InputError(f"{path}: no such config file.")
        raise unknown("preset", source, presets)
    try:
        return ConfigDict(runpy.run_path(str(path))["get_config"]())
    except Exception as error:  # The user's own code.
        raise InputError(
            f"{path} must be a Python file whose get_config() returns a config, but it raised "
            f"{type(error).__name__}: {error}"
        ) from error


def _checked(key: str, value: Any) -> Any:
    if isinstance(value, int | float):
        if not math.isfinite(value) or value < 0 or (value == 0 and key in _POSITIVE):
            raise InputError(f"{key} must be {'above' if key in _POSITIVE else 'at least'} 0.")
        if value > _AT_MOST.get(key, math.inf):
            raise InputError(f"{key} must be at most {_AT_MOST[key]}.")
    return value


def require_divisible(config: ConfigDict, devices: int, key: str = "batch_size") -> None:
    """`key` is the one that sets the batch size."""
    if devices % (config.mesh.fsdp or devices):
        raise InputError(
            f"mesh.fsdp={config.mesh.fsdp} does not divide {devices} devices. 0 takes them all."
        )
    parts, together = config.accumulation_steps, 2 if config.loss.kind == "pairs" else 1
    multiple = math.lcm(devices, together) if parts == 1 else devices * parts * together
    if config.batch_size % multiple:
        raise InputError(
            f"batch_size={config.batch_size} does not divide among {devices} devices"
            f"{f' and {parts} accumulation_steps' * (parts > 1)}"
            f"{' and into pairs' * (together > 1)}. "
            f"Try --config.{key}={math.ceil(config.batch_size / multiple) * multiple}"
        )
