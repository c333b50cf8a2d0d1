"""Reads and writes a bundle, which is a folder with model.json and safetensors weights."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.files.disk import require_writable
from fpvit.files.storage import (
    StrPath,
    encode_json,
    exclusive,
    is_remote,
    make_document,
    require_empty,
    write_bytes,
)
from fpvit.matching import local
from fpvit.models.bundle_files import (
    DOCUMENT,
    KIND,
    VERSION,
    Read,
    bundle_folder,
    description_in,
    reader_of,
    weights_file,
)
from fpvit.models.calibration import Calibration
from fpvit.models.corrections import corrected_calibration
from fpvit.models.identity import ModelIdentity
from fpvit.networks.network import Network
from fpvit.networks.runtime import Runtime
from fpvit.networks.table import build, from_description, own_code, to_description
from fpvit.networks.variables import Blueprint, by_name, replaced, stored_tree
from fpvit.parallel.forks import require_no_fork
from fpvit.parallel.gpus import allocate_on_demand


@dataclass(frozen=True)
class Model:
    """A model is a trained network with its canvas settings and the thresholds for its scores."""

    network: Network
    canvas: CanvasSettings
    training: dict[str, Any] = field(default_factory=dict)  # This records how it was trained.
    calibration: Calibration = field(default_factory=Calibration)

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """The identity of the model. It reads every weight, so it is computed only once."""
        settings = map(_chosen_settings, (self.network.config, self.canvas))
        digest = hashlib.sha256(
            json.dumps(
                [to_description(self.network.config)["name"], *settings], sort_keys=True
            ).encode()
        )
        for name, values in sorted(weights_of(self.network).items()):
            digest.update(name.encode() + values.tobytes())
        return ModelIdentity(digest.hexdigest(), self.network.width, self.canvas)


def _chosen_settings(value: Any) -> Any:
    """Leaves out settings that have their default, so that a new setting changes no identity."""
    if isinstance(value, tuple):
        return list(map(_chosen_settings, value))
    if not dataclasses.is_dataclass(value):
        return value
    usual = {f.name: f.metadata.get("unstated", f.default) for f in dataclasses.fields(value)}
    chosen = (name for name in usual if vars(value)[name] != usual[name])
    return {name: _chosen_settings(vars(value)[name]) for name in chosen}


def history(training: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Lists the training records of a model, its members and all that they started from."""
    earlier = [*training.get("members", []), *filter(None, [training.get("before")])]
    return [training, *(run for one in earlier for run in history(one))]


def require_no_other_files(folder: Path) -> None:
    """Refuses to write a bundle among other files, unless they are what a killed write left."""
    if (folder / DOCUMENT).exists():
        raise InputError(f"{folder} holds a model already. Choose another --out, or delete it.")
    if not any(folder.glob("weights-*.safetensors")):
        require_empty(folder, "a model")


@contextlib.contextmanager
def new_bundle(folder: Path) -> Iterator[None]:
    """Reserves a folder for the bundle that the block makes, before the work on it begins."""
    require_no_other_files(folder)
    require_writable(folder)
    if is_remote(folder):
        yield
        return
    existed = folder.exists()
    with exclusive(folder):
        try:
            require_no_other_files(folder)  # Another process may have finished meanwhile.
            yield
        finally:
            (folder / ".lock").unlink(missing_ok=True)
            if not existed:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # This succeeds only if nothing was written.


def description_of(model: Model) -> dict[str, Any]:
    """Returns all of a model except its weights, as JSON values."""
    code = own_code(model.network.config)
    return ({"code": code} if code else {}) | {
        "architecture": to_description(model.network.config),
        "canvas": dataclasses.asdict(model.canvas),
        "training": model.training,
        "calibration": dataclasses.asdict(model.calibration),
    }


def model_files(model: Model) -> dict[str, bytes]:
    """Returns the files of a bundle by name, in the order in which they must be written.

    The weights come first and are named after their content. The JSON then refers to them.
    """
    content = safetensors.numpy.save(weights_of(model.network))
    digest = hashlib.sha256(content).hexdigest()
    weights = {"file": f"weights-{digest[:12]}.safetensors", "sha256": digest}
    names = {"name": model.identity.name, "identity": model.identity.digest}
    described = {**names, **description_of(model), "weights": weights}
    document = make_document(KIND, VERSION, described)
    return {weights["file"]: content, DOCUMENT: encode_json(document)}


def save_model(model: Model, folder: Path) -> None:
    """Writes a bundle. An older bundle there stays valid until its model.json is replaced."""
    files = model_files(model)
    for name, content in files.items():
        write_bytes(folder / name, content)
    for old in folder.glob("weights-*.safetensors"):
        if old.name not in files:
            old.unlink()


def load_model(path: StrPath | None) -> Model:
    """Opens a bundle, a workdir or a packaged model. `choose_model` says what None stands for."""
    folder = bundle_folder(path)
    return decode_model(reader_of(folder), folder)


def model_from_files(files: Mapping[str, bytes], place: Path) -> Model:
    """Rebuilds a model from the result of `model_files`. Error messages name `place`."""
    return decode_model(files.__getitem__, place)


def assemble(
    description: Mapping[str, Any], read_weights: Callable[[], Mapping[str, Any]], place: Path
) -> Model:
    """Builds a model from its description and its weights, which must all fit the network."""
    require_no_fork()
    try:
        config = from_description(description["architecture"], description.get("code"))
        canvas = CanvasSettings.from_dict(description["canvas"])
        calibration = corrected_calibration(description["calibration"])
        empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{place} is damaged or too new ({error}).") from error
    if calibration.matcher != local.VERSION:
        raise InputError(f"{place} has thresholds for a later local matcher. Upgrade fpvit.")

    weights, blueprint = read_weights(), Blueprint(empty)
    wanted = {name: array.shape for name, array in by_name(blueprint.shapes).items()}
    if wanted != {name: array.shape for name, array in weights.items()}:
        raise InputError(f"The weights do not fit the architecture in {place}.")
    network = blueprint.filled(replaced(blueprint.shapes, weights))
    return Model(network, canvas, description.get("training", {}), calibration)


def decode_model(read: Read, place: Path) -> Model:
    """Builds a model from the files of its bundle. Error messages name `place`."""
    allocate_on_demand()  # Training has taken its devices by the time it loads a model.
    document = description_in(read, place)
    return assemble(
        document,
        lambda: safetensors.numpy.load(weights_file(document, read, place)),
        place / DOCUMENT,
    )


def weights_of(network: Network) -> dict[str, np.ndarray]:
    """Returns the arrays of a network by dotted name."""
    return {n: np.asarray(a, order="C") for n, a in by_name(stored_tree(network)).items()}
