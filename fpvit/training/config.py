"""Loads a preset or a config file, applies overrides, and checks the result."""

import contextlib
import importlib
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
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
from fpvit.data.route import AUTOMATIC, CACHES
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
    "input.workers": 256,
}


def load_config(
    source: StrPath | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Loads a training config, and checks its keys and the range of each value.

    Args:
        source: The name of a preset, a Python file with `get_config()`, or a config. A key that it
            leaves out has the value of `vit_concat`. A file can import modules that lie beside it
            or in the working directory.
        overrides: Values, or their text, for dotted keys such as "model.depth".

    Returns:
        A locked config that has every key.
    """
    changes = flatten(read_config(source, PRESETS)) | dict(overrides or {})
    if overrides and "epochs" in overrides and "total_steps" not in overrides:
        changes["total_steps"] = 0  # A preset's own count would overrule the epochs.
    return overridden(vit_concat.get_config(), changes)


def overridden(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a locked copy with the `changes`, each of which takes the type of its key."""
    values = flatten(config)
    for key, value in changes.items():
        if key not in values:
            raise unknown("config key", key, values)
        values[key] = _checked(key, convert(key, value, type(values[key])))
    return ConfigDict(traverse_util.unflatten_dict(values, sep=".")).lock()


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns the values of a config by their dotted keys."""
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def read_config(
    source: StrPath | ConfigDict, presets: Mapping[str, Callable[[], ConfigDict]]
) -> ConfigDict:
    """Returns the config that `source` is, names among the `presets`, or makes as a file."""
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
        with _importing_from(str(path.resolve().parent), os.getcwd()):
            return ConfigDict(runpy.run_path(str(path))["get_config"]())
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(
            f"{path} must be a Python file whose get_config() returns a config, but it raised "
            f"{type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _importing_from(*folders: str) -> Iterator[None]:
    """The folders leave the path again, so that their files cannot shadow a later import."""
    sys.path[:0] = folders
    importlib.invalidate_caches()  # A notebook may have written a module a moment ago.
    try:
        yield
    finally:
        for folder in folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)


def _checked(key: str, value: Any) -> Any:
    if key == "input.cache" and value not in CACHES:
        raise unknown(key, value, CACHES)
    if key == "input.workers" and value < 0:
        if value != AUTOMATIC:
            raise InputError(f"{key} must be at least 0, or {AUTOMATIC} for an automatic choice.")
        return value
    if isinstance(value, int | float):
        if not math.isfinite(value) or value < 0 or (value == 0 and key in _POSITIVE):
            raise InputError(f"{key} must be {'above' if key in _POSITIVE else 'at least'} 0.")
        if value > _AT_MOST.get(key, math.inf):
            raise InputError(f"{key} must be at most {_AT_MOST[key]}.")
    return value


def require_divisible(config: ConfigDict, devices: int, key: str = "batch_size") -> None:
    """Checks that the mesh and the batch divide among the devices. `key` sets the batch size."""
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
