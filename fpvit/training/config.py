"""Loads a preset or a config file, applies overrides, and checks and compares the result."""

import hashlib
import importlib
import json
import math
import re
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from fpvit.base.errors import InputError, convert, unknown
from fpvit.base.plugins import running_file
from fpvit.base.storage import StrPath, local_path
from fpvit.configs import base
from fpvit.data.augmentation import AUGMENTATIONS
from fpvit.data.batches import AUTOMATIC, CACHES
from fpvit.data.draws import DRAWS, FINGERS, PRINTS, SUBJECTS
from fpvit.inference.runs import holds_run, read_run
from fpvit.networks.losses import LOSSES
from fpvit.networks.table import NETWORKS
from fpvit.training.teaching import weights_in_use

_OF_THE_PAPER = ("deepprint", "resnet50", "vit", "vit_concat")
_OURS = ("minutiae_transformer", "tiny", "v3", "vit1", "vit_cpu", "vit_pod")
PRESETS = {
    name: importlib.import_module(f"fpvit.configs.{name}").get_config
    for name in sorted([*_OF_THE_PAPER, *_OURS])
}
# Earlier releases had these presets. Each is given with the one that took its place.
REMOVED_PRESETS = {
    "vit_small": "vit_cpu",
    "vit_full": "vit_pod",
    "minutiae_net": "minutiae_transformer",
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
    "optimizer.average_decay": 1,
    "optimizer.decay_share": 1,
    "optimizer.final_share": 1,
    "optimizer.warmup_share": 1,
    "augmentation.scale": 0.5,
    "augmentation.distortion_px": 20,
    "augmentation.lost_core_chance": 1,
    "augmentation.reshape_fingers": 0.5,
    "augmentation.reshape_px": 20,
    "augmentation.crop_chance": 1,
    "augmentation.halve_chance": 1,
    "augmentation.drop_minutiae": 1,
    "augmentation.contrast": 1,
    "validation.share": 0.9,
    "input.workers": 256,
}
# These augmentations make new fingers, for which a classifier has no class.
_NEW_FINGERS = ("reshape_fingers", "reshape_px", "mirrored_every")
# These keys do not change what a run learns, except by rounding.
_FREE_TO_CHANGE = {
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("input.workers", "input.cache"),
    *("precision", "attention", "resampling", "mesh.fsdp", "remat"),
}


def load_config(
    source: StrPath | ConfigDict, overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Loads a training config, and checks its keys and the range of each value.

    Args:
        source: The name of a preset, a Python file with `get_config()`, or a config. A key that it
            leaves out has its default. A file can import modules that lie beside it
            or in the working directory.
        overrides: Values, or their text, for dotted keys such as "model.depth".

    Returns:
        A locked config that has every key.
    """
    written = read_config(source, PRESETS)
    given, overrides = flatten(written), dict(overrides or {})
    for key, value in traverse_util.flatten_dict(written.to_dict(), True, sep=".").items():
        section, _, name = key.partition(".")
        if section == "augmentation" and name and value is traverse_util.empty_node:
            given[f"augmentation.{name}.chance"] = AUGMENTATIONS.defaults(name)["chance"]
    if "epochs" in overrides:
        overrides.setdefault("total_steps", 0)  # A preset's own count would overrule the epochs.
    built_in, defaults = flatten(base.get_config()), base.defaults_for(given | overrides)
    # The source may have been written for another network or loss, whose keys do not apply.
    unused = (built_in | base.defaults_for(given)).keys() - defaults.keys()
    changes = {key: value for key, value in given.items() if key not in unused} | overrides
    own_keys = base.own_keys(given | overrides) | (defaults.keys() - built_in.keys())
    config = _changed(defaults, changes, own_keys)
    _require_fitting_loss(config)
    return config


def config_for_run(
    source: StrPath | ConfigDict | None, workdir: Path, overrides: Mapping[str, Any] | None
) -> ConfigDict:
    """Loads a config as `load_config` does, or else the one that the run in `workdir` recorded.

    The record serves if `source` is None, or names a preset that fpvit no longer has.
    """
    if (source is None or str(source) in REMOVED_PRESETS) and holds_run(workdir):
        source = ConfigDict(read_run(workdir)["config"])
    if source is None:
        raise InputError(f"{workdir} holds no run to resume. Give --config, such as vit_cpu.")
    return load_config(source, overrides)


def overridden(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Returns a locked copy with the `changes`, each of which takes the type of its key."""
    return _changed(flatten(config), changes, own_keys=())


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns the values of a config by their dotted keys."""
    return traverse_util.flatten_dict(config.to_dict(), sep=".")


def read_config(
    source: StrPath | ConfigDict, presets: Mapping[str, Callable[[], ConfigDict]]
) -> ConfigDict:
    """Returns `source` if it is a config, or else the preset or config file that it names."""
    if isinstance(source, ConfigDict):
        return source
    if isinstance(source, str) and source in presets:
        return presets[source]()
    path = local_path(source)
    if not path.is_file():
        if successor := REMOVED_PRESETS.get(str(source)):
            raise InputError(
                f"There is no longer a preset {source}, so use {successor}. A run that was begun "
                "with it still resumes in its own --workdir."
            )
        if path.suffix:
            raise InputError(f"{path}: no such config file.")
        raise unknown("preset", source, presets)
    try:
        with running_file(path) as names:
            return ConfigDict(names["get_config"]())
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(
            f"{path} must be a Python file whose get_config() returns a config, but it raised "
            f"{type(error).__name__}: {error}"
        ) from error


def deciding_values(config: ConfigDict) -> dict[str, Any]:
    """Returns the keys that decide what a run learns, with their values."""
    # Batch statistics and the pair loss, for example, see one part of a batch at a time.
    row_wise = NETWORKS[config.model.name].is_row_wise and LOSSES[config.loss.kind].is_row_wise
    free = {*_FREE_TO_CHANGE, "accumulation_steps"} if row_wise else _FREE_TO_CHANGE
    return {key: value for key, value in flatten(config).items() if key not in free}


def config_identity(config: ConfigDict) -> str:
    """Returns the digest by which a model tells which config trained it.

    Keys that have their default are left out, so that a new key changes no config's digest.
    """
    defaults = base.built_in_defaults(config).items()
    chosen = dict(item for item in deciding_values(config).items() if item not in defaults)
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()


def draw_of(config: ConfigDict, data_sets: int) -> str:
    """Returns the config's `draw_by`, with "auto" decided for so many data sets."""
    if config.draw_by != "auto":
        return config.draw_by
    return FINGERS if LOSSES[config.loss.kind].in_pairs and data_sets > 1 else PRINTS


def rows_together(config: ConfigDict) -> int:
    """Returns the number of neighbouring rows that must stay in one part of a batch."""
    if draw_of(config, 1) == SUBJECTS:
        return 4
    return 2 if LOSSES[config.loss.kind].in_pairs else 1


def require_divisible(config: ConfigDict, devices: int, key: str = "batch_size") -> None:
    """Checks that the mesh and the batch divide among the devices. `key` sets the batch size."""
    if devices % (config.mesh.fsdp or devices):
        raise InputError(
            f"mesh.fsdp={config.mesh.fsdp} does not divide {devices} devices. 0 takes them all."
        )
    parts, together = config.accumulation_steps, rows_together(config)
    multiple = math.lcm(devices, together) if parts == 1 else devices * parts * together
    if config.batch_size % multiple:
        steps = f" and {parts} accumulation_steps" if parts > 1 else ""
        groups = {1: "", 2: " and into pairs", 4: " and into pairs of pairs"}[together]
        raise InputError(
            f"batch_size={config.batch_size} does not divide among {devices} devices{steps}"
            f"{groups}. Try --config.{key}={math.ceil(config.batch_size / multiple) * multiple}"
        )


def lacks_margin(config: ConfigDict) -> bool:
    """Tells whether CosFace or ArcFace has a margin of 0, as it has in a preset for pairs."""
    return config.loss.kind in ("margin", "arcface") and not config.loss.margin


def _require_fitting_loss(config: ConfigDict) -> None:
    """Names all the keys that need a loss on pairs, if the config has another loss."""
    if LOSSES[config.loss.kind].in_pairs:
        return
    remedies = ["draw_by=auto"] if config.draw_by in (FINGERS, SUBJECTS) else []
    remedies += [f"augmentation.{key}=0" for key in _NEW_FINGERS if config.augmentation[key]]
    remedies += [f"teaching.{key}=0" for key in weights_in_use(config.teaching.to_dict())]
    if remedies and lacks_margin(config):
        remedies.append(f"loss.margin={LOSSES.defaults(config.loss.kind)['margin']}")
    if remedies:
        raise InputError(
            f"The loss {config.loss.kind} does not train on pairs of prints, which other keys of "
            f"the config need. Add {' '.join(f'--config.{one}' for one in remedies)}"
        )


def _changed(
    values: dict[str, Any], changes: Mapping[str, Any], own_keys: Container[str]
) -> ConfigDict:
    """Returns a locked config of `values` with the `changes` converted, checked and applied.

    `own_keys` belong to a user's own classes. They have no range, and their text keeps its letter
    case.
    """
    for key, value in changes.items():
        if key not in values:
            raise unknown("config key", key, values)
        kind = type(values[key])
        if key in own_keys:
            values[key] = str(value) if kind is str else convert(key, value, kind)
        else:
            values[key] = _checked(key, convert(key, value, kind))
    return ConfigDict(traverse_util.unflatten_dict(values, sep=".")).lock()


def _checked(key: str, value: Any) -> Any:
    if key.endswith("input.cache") and value not in CACHES:
        raise unknown(key, value, CACHES)
    if key.endswith("draw_by") and value not in DRAWS:
        raise unknown(key, value, DRAWS)
    if key.endswith("most_fingers") and value == 1:
        raise InputError(f"{key} must be at least 2, or 0 for all the fingers.")
    if key.endswith("optimizer.extensions") and not re.fullmatch(r"(\d+/[1-9]\d*(,|$))*", value):
        raise InputError(f"{key} must be a list of STEP/LENGTH, such as 500/500,800/1000.")
    if key.endswith("input.workers") and value < 0:
        if value != AUTOMATIC:
            raise InputError(f"{key} must be at least 0, or {AUTOMATIC} for an automatic choice.")
        return value
    if isinstance(value, int | float):
        if not math.isfinite(value) or value < 0 or (value == 0 and key in _POSITIVE):
            raise InputError(f"{key} must be {'above' if key in _POSITIVE else 'at least'} 0.")
        if value > _AT_MOST.get(key, math.inf):
            raise InputError(f"{key} must be at most {_AT_MOST[key]}.")
    return value
