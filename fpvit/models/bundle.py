"""A model on disk: a folder with model.json and safetensors weights."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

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
    any_path,
    decode_document,
    encode_json,
    is_path,
    make_document,
    require_empty,
    write_bytes,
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


def history(training: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The `training` of a model, of its members, and of all that they started from."""
    earlier = [*training.get("members", []), *filter(None, [training.get("before")])]
    return [training, *(run for one in earlier for run in history(one))]


def holds_model(path: Path) -> bool:
    return (path / DOCUMENT).is_file() or (path / IN_WORKDIR / DOCUMENT).is_file()


def model_path(model: StrPath | None) -> Path:
    """The word "default" is always the packaged model; ./default is a folder."""
    return _PACKAGED if model is None or model == DEFAULT else any_path(model)


def model_paths(models: StrPath | Iterable[StrPath]) -> list[Path]:
    return list(map(model_path, cast(Any, [models] if is_path(models) else models)))


def require_no_other_files(folder: Path) -> None:
    """Before a bundle is written there. Weights alone are what a killed write leaves."""
    if (folder / DOCUMENT).exists():
        raise InputError(f"{folder} holds a model already. Choose another --out, or delete it.")
    if not any(folder.glob("weights-*.safetensors")):
        require_empty(folder, "a model")


def description_of(model: Model) -> dict[str, Any]:
    """All but the weights."""
    return {
        "architecture": to_description(model.network.config),
        "canvas": dataclasses.asdict(model.canvas),
        "training": model.training,
        "calibration": dataclasses.asdict(model.calibration),
    }


def model_files(model: Model) -> dict[str, bytes]:
    """The files of a bundle, weights first. Those are named by content, and the JSON names them."""
    content = safetensors.numpy.save(weights_of(model.network))
    digest = hashlib.sha256(content).hexdigest()
    weights = {"file": f"weights-{digest[:12]}.safetensors", "sha256": digest}
    document = make_document(_KIND, _VERSION, description_of(model) | {"weights": weights})
    return {weights["file"]: content, DOCUMENT: encode_json(document)}


def same_embeddings(first: Model, second: Model) -> bool:
    """Whether two models differ in nothing but thresholds and history."""
    if (first.network.config, first.canvas) != (second.network.config, second.canvas):
        return False
    ours, theirs = weights_of(first.network), weights_of(second.network)
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


def save_model(model: Model, folder: Path) -> None:
    """Replaces a bundle in one step, which is the writing of its JSON."""
    files = model_files(model)
    for name, content in files.items():
        write_bytes(folder / name, content)
    for old in folder.glob("weights-*.safetensors"):
        if old.name not in files:
            old.unlink()


def load_model(path: StrPath | None) -> Model:
    """Opens a bundle, the bundle in a training workdir, or with no path the default model."""
    folder = model_path(path)
    if not holds_model(folder):
        raise InputError(
            f"{folder} holds no model weights. Give a bundle (a folder with {DOCUMENT}), or the "
            "workdir of a training run that has reached its first checkpoint. 'fpvit export "
            "--format bundle' makes one from a checkpoint or a gallery."
        )
    if not (folder / DOCUMENT).is_file():
        folder /= IN_WORKDIR
    return _decode(lambda name: (folder / name).read_bytes(), folder)


def model_from_files(files: Mapping[str, bytes], place: Path) -> Model:
    """From what `model_files` gave. `place` is for messages."""
    return _decode(files.__getitem__, place)


def assemble(
    description: Mapping[str, Any], read_weights: Callable[[], Mapping[str, Any]], place: Path
) -> Model:
    """A model from `description_of` and arrays by dotted name, every one of which must fit."""
    try:
        config = from_description(description["architecture"])
        canvas = CanvasSettings.from_dict(description["canvas"])
        calibration = Calibration(**description["calibration"])
        empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{place} is damaged or too new ({error}).") from error
    if calibration.matcher != local.VERSION:
        raise InputError(f"{place} has thresholds for a later local matcher. Upgrade fpvit.")

    weights, (graph, state) = read_weights(), nnx.split(empty)
    wanted = traverse_util.flatten_dict(nnx.to_pure_dict(state))
    if {dotted(p): a.shape for p, a in wanted.items()} != {n: a.shape for n, a in weights.items()}:
        raise InputError(f"The weights do not fit the architecture in {place}.")
    values = traverse_util.unflatten_dict({path: weights[dotted(path)] for path in wanted})
    nnx.replace_by_pure_dict(state, values)
    return Model(nnx.merge(graph, state), canvas, description.get("training", {}), calibration)


def _decode(read: Callable[[str], bytes], place: Path) -> Model:
    document = decode_document(read(DOCUMENT), place / DOCUMENT, _KIND, _VERSION)

    def read_weights() -> dict[str, np.ndarray]:
        try:
            name, digest = document["weights"]["file"], document["weights"]["sha256"]
            content = read(name)
        except (KeyError, TypeError) as error:
            raise InputError(f"{place / DOCUMENT} is damaged or too new ({error}).") from error
        except FileNotFoundError:
            raise InputError(
                f"The weights file {place / name} is missing. Copy the whole model folder."
            ) from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(
                f"The weights file {place / name} is cut short or damaged. Copy it again."
            )
        return safetensors.numpy.load(content)

    return assemble(document, read_weights, place / DOCUMENT)


def weights_of(network: Network) -> dict[str, np.ndarray]:
    flat = nnx.to_flat_state(nnx.state(network))
    return {dotted(path): np.asarray(value[...], order="C") for path, value in flat}


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
