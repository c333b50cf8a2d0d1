"""A model on disk: a folder with model.json and safetensors weights."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx, traverse_util

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.matching import local
from fpvit.models.architectures import build, from_description, to_description
from fpvit.models.calibration import Calibration
from fpvit.models.network import Network
from fpvit.models.runtime import Runtime
from fpvit.storage import (
    StrPath,
    local_path,
    read_document,
    require_empty,
    write_bytes,
    write_document,
)

DOCUMENT = "model.json"
IN_WORKDIR = "model"
DEFAULT = "default"  # The name of the model in the package.
_PACKAGED = Path(__file__).with_name("default")
_KIND, _VERSION = "fpvit model", 1


@dataclass(frozen=True)
class Model:
    network: Network
    canvas: CanvasSettings
    training: dict[str, Any] = field(default_factory=dict)  # Where the weights come from.
    calibration: Calibration = field(default_factory=Calibration)


def holds_model(path: Path) -> bool:
    return (path / DOCUMENT).is_file() or (path / IN_WORKDIR / DOCUMENT).is_file()


def model_path(model: StrPath | None) -> Path:
    """The word "default" is always the packaged model; ./default is a folder."""
    return _PACKAGED if model is None or model == DEFAULT else local_path(model)


def model_paths(models: StrPath | Iterable[StrPath]) -> list[Path]:
    return list(map(model_path, [models] if isinstance(models, str | os.PathLike) else models))


def require_no_other_files(folder: Path) -> None:
    """Before a bundle is written there. Weights alone are what a killed write leaves."""
    if (folder / DOCUMENT).exists():
        raise InputError(f"{folder} holds a model already. Choose another --out, or delete it.")
    if not any(folder.glob("weights-*.safetensors")):
        require_empty(folder, "a model")


def save_model(model: Model, folder: Path) -> None:
    """Replaces a bundle in one step: weights are named by content, and the JSON points to them."""
    flat = nnx.to_flat_state(nnx.state(model.network))
    content = safetensors.numpy.save({_name(path): np.asarray(value[...]) for path, value in flat})
    digest = hashlib.sha256(content).hexdigest()
    weights = folder / f"weights-{digest[:12]}.safetensors"
    write_bytes(weights, content)
    document = {
        "architecture": to_description(model.network.config),
        "canvas": dataclasses.asdict(model.canvas),
        "weights": {"file": weights.name, "sha256": digest},
        "training": model.training,
        "calibration": dataclasses.asdict(model.calibration),
    }
    write_document(folder / DOCUMENT, _KIND, _VERSION, document)
    for old in set(folder.glob("weights-*.safetensors")) - {weights}:
        old.unlink()


def load_model(path: StrPath | None) -> Model:
    """Opens a bundle, the bundle in a training workdir, or with no path the default model."""
    folder = model_path(path)
    if not holds_model(folder):
        raise InputError(
            f"{folder} holds no model weights. Give a bundle (a folder with {DOCUMENT}), or the "
            "workdir of a training run that has reached its first checkpoint."
        )
    if not (folder / DOCUMENT).is_file():
        folder /= IN_WORKDIR
    document = read_document(folder / DOCUMENT, _KIND, _VERSION)
    try:
        config = from_description(document["architecture"])
        canvas = CanvasSettings.from_dict(document["canvas"])
        calibration = Calibration(**document["calibration"])
        file, digest = folder / document["weights"]["file"], document["weights"]["sha256"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / DOCUMENT} is damaged or too new ({error}).") from error
    except InputError as error:
        raise InputError(f"{folder / DOCUMENT}: {error}") from error
    if calibration.matcher != local.VERSION:
        raise InputError(f"{folder} has thresholds for a later local matcher. Upgrade fpvit.")

    weights = _read_weights(file, digest)
    graph, state = nnx.split(nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0))))
    wanted = traverse_util.flatten_dict(nnx.to_pure_dict(state))
    if {_name(p): a.shape for p, a in wanted.items()} != {n: a.shape for n, a in weights.items()}:
        raise InputError(f"The weights in {folder} do not fit the architecture in its {DOCUMENT}.")
    values = traverse_util.unflatten_dict({path: weights[_name(path)] for path in wanted})
    nnx.replace_by_pure_dict(state, values)
    return Model(nnx.merge(graph, state), canvas, document.get("training", {}), calibration)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _read_weights(file: Path, digest: str) -> dict[str, np.ndarray]:
    if not file.is_file():
        raise InputError(f"The weights file {file} is missing. Copy the whole model folder.")
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise InputError(f"The weights file {file} is cut short or damaged. Copy it again.")
    return safetensors.numpy.load(content)
