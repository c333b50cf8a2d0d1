"""A model on disk: a folder with model.json and safetensors weights."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx, traverse_util

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.models.runtime import Runtime
from fpvit.models.vit import ViT, ViTConfig, count_parameters
from fpvit.storage import StrPath, local_path, read_document, write_bytes, write_document
from fpvit.terminal import aligned

DOCUMENT = "model.json"
IN_WORKDIR = "model"
_KIND, _VERSION = "fpvit model", 1


@dataclass(frozen=True)
class Model:
    network: ViT
    canvas: CanvasSettings
    training: dict[str, Any] = field(default_factory=dict)  # Where the weights come from.


def holds_model(path: Path) -> bool:
    return (path / DOCUMENT).is_file() or (path / IN_WORKDIR / DOCUMENT).is_file()


def save_model(model: Model, folder: Path) -> None:
    """Replaces a bundle in one step: weights are named by content, and the JSON points to them."""
    flat = nnx.to_flat_state(nnx.state(model.network))
    content = safetensors.numpy.save({_name(path): np.asarray(value[...]) for path, value in flat})
    digest = hashlib.sha256(content).hexdigest()
    weights = folder / f"weights-{digest[:12]}.safetensors"
    write_bytes(weights, content)
    document = {
        "architecture": {"name": "vit", **dataclasses.asdict(model.network.config)},
        "canvas": dataclasses.asdict(model.canvas),
        "weights": {"file": weights.name, "sha256": digest},
        "training": model.training,
    }
    write_document(folder / DOCUMENT, _KIND, _VERSION, document)
    for old in set(folder.glob("weights-*.safetensors")) - {weights}:
        old.unlink()


def load_model(path: StrPath | None) -> Model:
    """Opens a bundle, or the bundle in a training workdir."""
    if path is None:
        raise InputError(
            "No model is named, and fpvit ships no weights. Give --model a bundle or the workdir "
            "of 'fpvit train'; 'fpvit quickstart --out demo' makes one in demo/run."
        )
    folder = local_path(path)
    if not holds_model(folder):
        raise InputError(
            f"{folder} holds no model weights. Give a bundle (a folder with {DOCUMENT}), or the "
            "workdir of a training run that has reached its first checkpoint."
        )
    if not (folder / DOCUMENT).is_file():
        folder /= IN_WORKDIR
    document = read_document(folder / DOCUMENT, _KIND, _VERSION)
    try:
        architecture = dict(document["architecture"])
        if (name := architecture.pop("name")) != "vit":
            raise InputError(f"{folder} has the unknown architecture '{name}'. Upgrade fpvit.")
        config, canvas = ViTConfig(**architecture), CanvasSettings.from_dict(document["canvas"])
        weights = _read_weights(folder / document["weights"]["file"], document["weights"]["sha256"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / DOCUMENT} is damaged or too new ({error}).") from error

    graph, state = nnx.split(nnx.eval_shape(lambda: ViT(config, canvas, Runtime(), nnx.Rngs(0))))
    wanted = traverse_util.flatten_dict(nnx.to_pure_dict(state))
    if {_name(p): a.shape for p, a in wanted.items()} != {n: a.shape for n, a in weights.items()}:
        raise InputError(f"The weights in {folder} do not fit the architecture in its {DOCUMENT}.")
    values = traverse_util.unflatten_dict({path: weights[_name(path)] for path in wanted})
    nnx.replace_by_pure_dict(state, values)
    return Model(nnx.merge(graph, state), canvas, document.get("training", {}))


def describe_model(model: Model) -> str:
    config = model.network.config
    facts = {
        "model": " ".join(["vit", *(f"{k}={v}" for k, v in dataclasses.asdict(config).items())]),
        "parameters": f"{count_parameters(model.network):,}",
        "embedding": f"{config.width} values",
        "canvas": model.canvas,
        **{name: value for name, value in model.training.items() if value is not None},
    }
    return aligned(facts.items())


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _read_weights(file: Path, digest: str) -> dict[str, np.ndarray]:
    if not file.is_file():
        raise InputError(f"The weights file {file} is missing. Copy the whole model folder.")
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise InputError(f"The weights file {file} is cut short or damaged. Copy it again.")
    return safetensors.numpy.load(content)
