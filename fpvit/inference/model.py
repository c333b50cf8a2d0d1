"""Defines a model, and reads and writes its bundle: a folder with model.json and the weights."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx

from fpvit.base.errors import InputError
from fpvit.base.machine import allocate_on_demand
from fpvit.base.storage import (
    StrPath,
    encode_json,
    exclusive,
    is_remote,
    make_document,
    require_empty,
    require_writable,
    write_bytes,
)
from fpvit.base.terminal import aligned, listed_thresholds
from fpvit.base.workers import require_no_fork
from fpvit.inference.model_files import (
    DOCUMENT,
    KIND,
    VERSION,
    Calibration,
    ModelIdentity,
    Read,
    bundle_folder,
    corrected_calibration,
    description_in,
    reader_of,
    weights_file,
)
from fpvit.matching import local
from fpvit.networks.network import (
    AbstractModule,
    Network,
    Runtime,
    by_name,
    count_parameters,
    replaced,
    stored_tree,
)
from fpvit.networks.table import Fused, build, from_description, own_code, to_description
from fpvit.prints.canvas import CanvasSettings, differing_settings

# Reads and writes a bundle, which is a folder with model.json and safetensors weights.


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

    weights, blueprint = read_weights(), AbstractModule(empty)
    wanted = {name: array.shape for name, array in by_name(blueprint.shapes).items()}
    if wanted != {name: array.shape for name, array in weights.items()}:
        raise InputError(f"The weights do not fit the architecture in {place}.")
    network = blueprint.merge(replaced(blueprint.shapes, weights))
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


# Joins models into one.


def fused(models: dict[str, Model], weights: Sequence[float]) -> Model:
    """Returns a model whose score is the weighted mean of the models' scores."""
    (name, first), *others = models.items()
    if len(models) < len(weights):
        raise InputError("A model is given twice. Give it once, with a larger --weight.")
    for other_name, other in others:
        if differing := sorted(differing_settings(first.canvas, other.canvas)):
            ours, theirs = (
                " ".join(f"{key}={getattr(model.canvas, key)}" for key in differing)
                for model in (first, other)
            )
            raise InputError(
                f"Fused models share one canvas, but {first.identity.name or name} has "
                f"{ours} and {other.identity.name or other_name} has "
                f"{theirs}. Choose models with the same canvas settings."
            )
    network = Fused(
        [model.network for model in models.values()], [w / sum(weights) for w in weights]
    )
    users = [model for model in models.values() if model.network.uses_minutiae]
    training = {
        "minutiae_from": sorted(
            {code for m in users for code in m.training.get("minutiae_from", [])}
        ),
        "members": [_training_of(model) for model in models.values()],
    }
    return Model(network, first.canvas, training)


def _training_of(model: Model) -> dict[str, Any]:
    name = model.identity.name
    return {"model": name, **model.training} if name else model.training


# Describes a model for `fpvit info`.

_NOT_SHOWN = ("before", "trained_on")


def describe_model(model: Model) -> str:
    """Lists a model's networks, their training and its thresholds, with one fact a line."""
    facts = [
        *([("model", model.identity.name)] if model.identity.name else []),
        *_networks(to_description(model.network.config), model.training),
        ("parameters", f"{count_parameters(model.network):,}"),
        ("embedding", f"{model.network.width} values"),
        ("canvas", model.canvas),
    ]
    for mode, thresholds in model.calibration.thresholds.items():
        facts.append(("thresholds", f"{mode}: {listed_thresholds(thresholds)}"))
    if model.calibration.source:
        facts.append(("set on", _settings(model.calibration.source)))
    return aligned(facts)


def _networks(
    description: dict[str, Any], training: Mapping[str, Any], weight: float = 1
) -> Iterator[tuple[str, object]]:
    """Yields the facts about one network and its training, or about each member of a fused one."""
    if "members" in description:
        members = description["members"], training["members"], description["weights"]
        for member, origin, share in zip(*members, strict=True):
            yield from _networks(member, origin, weight * share)
        return
    share = f", weight {weight:.3g}" * (weight < 1)
    yield "network", f"{description.pop('name')} {_settings(description)}{share}"
    while training:
        yield "trained on", _settings({k: v for k, v in training.items() if k not in _NOT_SHOWN})
        training = training.get("before") or {}


def _settings(values: Mapping[str, Any]) -> str:
    shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in values.items()}
    shown |= {k: ",".join(v) for k, v in values.items() if isinstance(v, list)}
    return " ".join(
        f"{k}={v}" for k, v in shown.items() if v is not None and not k.endswith("_identity")
    )
