"""Records where a report's figures come from: the command, the versions and each system."""

import dataclasses
import importlib.metadata
import platform
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from fpvit import __version__
from fpvit.errors import InputError
from fpvit.files.checksums import sha256_of
from fpvit.models.bundle import Model, description_of
from fpvit.models.bundle_files import IN_WORKDIR

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "scipy", "pillow")


def command_line(
    words: list[object], flags: Mapping[str, object], overrides: Mapping[str, object] | None = None
) -> str:
    """Writes the command that repeats a call. A list gives its flag once for each value."""
    for name, given in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words = [*words, flag]
            elif value is not None and value is not False:
                text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
                words = [*words, *([f"{flag}={text}"] if text.startswith("-") else [flag, text])]
    words = [*words, *(f"--config.{key}={value}" for key, value in (overrides or {}).items())]
    return shlex.join(["fpvit", *(str(word) for word in words if word is not None)])


def versions() -> dict[str, str]:
    """Returns the versions of fpvit, Python and the libraries that can change a score."""
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    device = jax.local_devices()[0].device_kind
    return {"fpvit": __version__, "python": platform.python_version(), **found, "device": device}


def of_model(model: Model, path: Path) -> dict[str, Any]:
    """Describes a model by the hash of its weights and settings, and by its config's keys."""
    described = {"model": description_of(model)["architecture"]}
    config = _flat(described) | _config_of_run(path)
    config |= _flat({"canvas": dataclasses.asdict(model.canvas)})
    config |= {key: model.training[key] for key in ("data", "step") if key in model.training}
    return {"model": model.identity.name, "sha256": model.identity.digest, "config": config}


def of_score_file(path: Path) -> dict[str, Any]:
    """Describes a score file by its hash."""
    return {"file": path.name, "sha256": sha256_of(path)}


def _config_of_run(path: Path) -> dict[str, Any]:
    """Returns the keys of the run that made a model, if the model lies in its workdir."""
    workdir = path.parent if path.name == IN_WORKDIR else path
    if not (workdir / "run.json").is_file():
        return {}
    # These modules are slow to import.
    from fpvit.training.config import built_in_defaults
    from fpvit.training.workdir import read_run

    run = read_run(workdir)
    try:
        # An earlier version's run behaved as the defaults of the keys that it lacks.
        defaults = built_in_defaults(ConfigDict(run["config"]))
    except InputError:  # The run had a loss of the user's own, which evaluating does not need.
        defaults = {}
    more = {"fold": run.get("fold"), "init_from": run["init_from"], "mix": run["data"].get("mix")}
    return defaults | _flat(run["config"]) | more


def _flat(tree: dict[str, Any]) -> dict[str, Any]:
    """Gives each value a dotted key. The members of a fused model are numbered from 1."""
    flat = traverse_util.flatten_dict(tree, sep=".")
    for key in [key for key in flat if key.endswith(".members")]:
        flat |= _flat({f"{key}.{n}": member for n, member in enumerate(flat.pop(key), start=1)})
    return flat
