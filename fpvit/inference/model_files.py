"""Finds a model by its name or path, reads its bundle, and describes it, all without JAX.

A bundle is a folder with model.json and the weights. A minutiae transformer such as v3
runs in NumPy as a `HostModel`. model.py builds any network with Flax, and writes bundles.

Users keep vectors in their own databases, and a vector means nothing to another model. The name of
a packaged model therefore never changes its weights.
"""

import abc
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import safetensors.numpy

from fpvit.base.checksums import damaged, naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, decode_document, is_path
from fpvit.base.terminal import aligned, listed_thresholds
from fpvit.matching import local
from fpvit.matching.matcher import EMBEDDING, Calibration
from fpvit.networks.minutiae_forward import MLPS, Forward
from fpvit.prints.canvas import Canvas, CanvasSettings


class Packaged(NamedTuple):
    """This tuple describes a model that is installed with fpvit."""

    folder: Path
    digest: str  # A copy of the model is recognised by this digest of its `ModelIdentity`.


_DIGESTS = {
    "v1": "583725db23ce1df66fba99cfdb71a1d16e6930b8674bce8ff230253435a20b91",
    "v2": "df2df8cf0b6f601aae46a743001220285f07c420cbc258eb244725325a4b4df1",
    "v3": "60fffa586b45cd38066a829b7e08b8995e0f4d3c9e76b703253f572bf4adee10",
    "vit1": "906d597090c0e68c131d123ba35ce1d23bfef65f3e1fc45a8118d9a208895a1c",
}
_FOLDER = Path(__file__).with_name("models")
PACKAGED = {name: Packaged(_FOLDER / name, digest) for name, digest in _DIGESTS.items()}
FIRST, NEWEST = "v1", "v3"
LATEST = "latest"  # This name stands for the newest model.
VARIABLE = "FPVIT_MODEL"
HUB = "hf:"  # This begins the name of a model on the Hugging Face hub.

DOCUMENT = "model.json"
IN_WORKDIR = "model"
KIND, VERSION = "fpvit model", 1

# Release 0.1.0 gave v1 these thresholds, which accept up to eight times as many impostors as they
# state. No calibration on other prints, or of other weights, gives the same four numbers.
_TOO_LOW = {
    "0.1": 0.36569952964782715,
    "0.01": 0.4726465046405792,
    "0.001": 0.546366810798645,
    "0.0001": 0.5920665860176086,
}
# The bundles of v2 and of its time leave these settings out.
_LATER_SETTINGS = {"minutiae_mlp": "relu", "pose_free": False}
_SIZES = ("width", "depth", "heads", "mlp_width", "code_width", "placed_bands")
# The host's network knows these settings. A bundle with another one is from a later fpvit.
_HOST_SETTINGS = {"name", *_SIZES, *_LATER_SETTINGS}
_NOT_SHOWN = ("before", "trained_on")


@dataclass(frozen=True)
class ModelIdentity:
    """Two models have equal identities if they differ in nothing but thresholds and history."""

    digest: str  # This is the SHA-256 of the architecture, the canvas settings and the weights.
    width: int  # This is the number of values in an embedding.
    canvas: CanvasSettings

    @property
    def name(self) -> str | None:
        """The permanent name, if this is a packaged model or a copy of one."""
        return name_of_digest(self.digest)

    def __str__(self) -> str:
        return self.name or self.digest[:12]


class Bundle:
    """A bundle reads and verifies a model's files, which lie in the folder `place` or in `files`.

    Error messages name `place`. The attribute `files` keeps each file that has been read.
    """

    def __init__(self, place: Path, files: Mapping[str, bytes] | None = None) -> None:
        self.place, self.files, self._is_folder = place, dict(files or {}), files is None

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The content of model.json."""
        try:
            content = self._read(DOCUMENT)
        except KeyError:
            raise damaged(self.place, f"its model lacks {DOCUMENT}") from None
        needs = ("architecture", "canvas", "calibration", "weights")
        return decode_document(content, self.place / DOCUMENT, KIND, VERSION, needs)

    @property
    def is_downloaded(self) -> bool:
        """Whether the bundle lies in the cache of the hub's client, as a commit of a repository."""
        return self.place.match("models--*/snapshots/*")

    @property
    def weights_file(self) -> str:
        """The name of the file with the weights, which cannot lead out of the bundle."""
        with naming_damage(self.place / DOCUMENT):
            name = self.description["weights"]["file"]
            if not re.fullmatch(r"[^/\\]+\.safetensors", name):
                raise ValueError(f"it names {name!r} as its weights")
        return name

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the network by dotted name, if their file is whole."""
        file = f"The weights file {self.place / self.weights_file}"
        with naming_damage(self.place / DOCUMENT):
            digest = self.description["weights"]["sha256"]
            try:
                content = self._read(self.weights_file)
            except (FileNotFoundError, KeyError):
                raise InputError(f"{file} is missing. Copy the whole model folder.") from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise InputError(f"{file} is cut short or damaged. Copy it again.")
        try:
            return safetensors.numpy.load(content)
        except (safetensors.SafetensorError, KeyError) as error:  # A KeyError names a dtype.
            raise InputError(f"{file} is not one that fpvit wrote ({error}).") from error

    def _read(self, name: str) -> bytes:
        if self._is_folder and name not in self.files:
            self.files[name] = (self.place / name).read_bytes()
        return self.files[name]


@dataclass(frozen=True)
class BaseModel(abc.ABC):
    """This is all that making templates needs of a model, whether Flax or NumPy runs it."""

    network: Any
    canvas: CanvasSettings
    training: dict[str, Any] = field(default_factory=dict)  # This records how it was trained.
    calibration: Calibration = field(default_factory=Calibration)

    @property
    @abc.abstractmethod
    def identity(self) -> ModelIdentity:
        """The identity, which says whose vectors may be compared with this model's."""

    @abc.abstractmethod
    def embed_each(self, canvases: Iterable[Canvas | None]) -> Iterator[np.ndarray | None]:
        """Yields the unit vector of each canvas in order, and None for a canvas that is None."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """Returns the files of the model's bundle by name."""

    @abc.abstractmethod
    def architecture(self) -> tuple[dict[str, Any], int]:
        """Returns the settings of the network as JSON values, and its number of parameters."""


@dataclass(frozen=True)
class HostModel(BaseModel):
    """A host model runs its network in NumPy."""

    network: Forward
    bundle: Bundle = field(kw_only=True)

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """The identity that model.json states. The checksum of that file vouches for it."""
        return ModelIdentity(self.bundle.description["identity"], self.network.width, self.canvas)

    def embed_each(self, canvases: Iterable[Canvas | None]) -> Iterator[np.ndarray | None]:
        """Embeds one canvas at a time, with no padding."""
        return (None if canvas is None else self.network.embed(canvas) for canvas in canvases)

    def files(self) -> dict[str, bytes]:
        """Returns the files as they were read."""
        return dict(self.bundle.files)

    def architecture(self) -> tuple[dict[str, Any], int]:
        """Counts all the stored arrays, since this network has no other state."""
        count = sum(array.size for array in self.bundle.weights().values())
        return _with_later(self.bundle.description["architecture"]), count


class ModelChoice(NamedTuple):
    """This tuple holds the model that the user chose, by name or by path."""

    path: Path
    # Reports call a packaged model or one on the hub by this label, and any other by its path.
    label: str | None = None


def packaged_name(model: object) -> str | None:
    """Returns the real name of the packaged model that a text names, and None for anything else.

    A file or folder in the working directory wins over a name, and a `Path` is always a path.
    """
    if not isinstance(model, str) or os.path.exists(model):
        return None
    name = NEWEST if model == LATEST else model
    return name if name in PACKAGED else None


def default_name() -> str | None:
    """Names the packaged model that is used when none is given, if FPVIT_MODEL names no other."""
    return packaged_name(given) if (given := os.environ.get(VARIABLE)) else NEWEST


def is_on_hub(model: object) -> bool:
    """Tells whether a text is hf:OWNER/NAME. Here too, a local folder of that name wins."""
    return isinstance(model, str) and model.startswith(HUB) and not os.path.exists(model)


def choose_model(model: StrPath | None) -> ModelChoice:
    """Finds the model that a name or a path stands for. None means FPVIT_MODEL, or the newest."""
    if name := default_name() if model is None else packaged_name(model):
        return ModelChoice(PACKAGED[name].folder, name)
    model = os.environ[VARIABLE] if model is None else model
    if is_on_hub(model):
        from fpvit.inference.hub import fetch  # The hub's client is slow to import.

        # Only model.json and the safetensors file that it names are fetched, and so no code.
        bundle = Bundle(fetch(name := str(model)))
        return ModelChoice(fetch(name, bundle.weights_file, bundle.place.name), name)
    if isinstance(model, str) and re.fullmatch(r"v(it)?\d+", model) and not os.path.exists(model):
        raise InputError(
            f"This fpvit has no model {model}, and there is no folder of that name. It has "
            f"{', '.join(PACKAGED)}, and '{LATEST}' means {NEWEST}."
        )
    return ModelChoice(any_path(model))


def choose_models(models: StrPath | Iterable[StrPath] | None) -> list[ModelChoice]:
    """Applies `choose_model` to one model or to several."""
    one = models is None or is_path(models)
    return list(map(choose_model, cast(Any, [models] if one else models)))


def model_path(model: StrPath | None) -> Path:
    """Returns the place of the model that `choose_model` finds."""
    return choose_model(model).path


def recorded_name(model: StrPath | None) -> str:
    """Returns what a file records of a model: its real name, its commit on the hub, or its path."""
    path, name = choose_model(model)
    if name and name.startswith(HUB):
        return f"{name.partition('@')[0]}@{path.name}"
    return name or str(path.resolve())


def updated_record(recorded: str | None) -> str | None:
    """Turns the path that release 0.1.0 recorded for its packaged model into that model's name."""
    return FIRST if recorded and recorded.endswith("/fpvit/models/default") else recorded


def name_of_digest(digest: str) -> str | None:
    """Returns the name of the packaged model that has this digest, if there is one."""
    return next((name for name, one in PACKAGED.items() if one.digest == digest), None)


def holds_model(path: Path) -> bool:
    """Tells whether a folder is a bundle, or a workdir with a bundle in it."""
    return (path / DOCUMENT).is_file() or (path / IN_WORKDIR / DOCUMENT).is_file()


def bundle_folder(path: StrPath | None) -> Path:
    """Finds the bundle of a name or a path. `choose_model` says what None stands for."""
    folder = model_path(path)
    if not holds_model(folder):
        origin = f" (from {VARIABLE})" if path is None else ""
        raise InputError(
            f"{folder}{origin} holds no model weights. Give a name ({', '.join(PACKAGED)}), "
            f"{HUB}OWNER/NAME, a bundle (a folder with {DOCUMENT}), or the workdir of a training "
            "run that has reached its first checkpoint. 'fpvit export --format bundle' makes one "
            "from a checkpoint or a gallery."
        )
    return folder if (folder / DOCUMENT).is_file() else folder / IN_WORKDIR


def read_description(folder: Path) -> dict[str, Any]:
    """Reads the model.json of a bundle, without loading the weights."""
    return Bundle(folder).description


def calibration_in(description: Mapping[str, Any]) -> Calibration:
    """Returns the calibration that a model's description stands for.

    Galleries and exports may hold a copy of the thresholds that release 0.1.0 gave to v1. Such a
    file stays as it is, and is read with today's thresholds of v1.
    """
    calibration = Calibration(**description["calibration"])
    if calibration.matcher != local.VERSION:
        raise InputError("The model has thresholds for a later local matcher. Upgrade fpvit.")
    is_too_low = calibration.thresholds.get(EMBEDDING) == _TOO_LOW
    return packaged_calibration(FIRST) if is_too_low else calibration


@functools.cache
def packaged_calibration(name: str) -> Calibration:
    """Returns the calibration that a packaged model comes with."""
    return Calibration(**read_description(PACKAGED[name].folder)["calibration"])


def is_recalibrated(model: ModelIdentity, calibration: Calibration) -> bool:
    """Tells whether a model is a copy of a packaged one, with thresholds of its own."""
    return model.name is not None and calibration != packaged_calibration(model.name)


def decode_host_model(bundle: Bundle) -> HostModel | None:
    """Returns None unless the bundle is a sound minutiae transformer."""
    document = bundle.description
    try:
        settings = _with_later(document["architecture"])
        is_known = settings.keys() == _HOST_SETTINGS and settings["minutiae_mlp"] in MLPS
        if settings["name"] != "minutiae_transformer" or not is_known:
            return None
        canvas, calibration = CanvasSettings.from_dict(document["canvas"]), calibration_in(document)
    except (InputError, LookupError, TypeError, ValueError, AttributeError):
        return None  # `decode_model` explains the fault.
    if not json.loads(bundle.files[DOCUMENT]).keys() >= {"checksum", "identity"}:
        return None
    network = Forward(bundle.weights(), canvas, settings["pose_free"])
    return HostModel(network, canvas, document.get("training", {}), calibration, bundle=bundle)


def _with_later(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {key: settings.get(key, usual) for key, usual in _LATER_SETTINGS.items()}


def describe_model(model: BaseModel) -> str:
    """Lists a model's networks, their training and its thresholds, with one fact a line."""
    settings, parameters = model.architecture()
    facts = [
        *([("model", model.identity.name)] if model.identity.name else []),
        *_networks(settings, model.training),
        ("parameters", f"{parameters:,}"),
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
    share = f", weight {weight:.3g}" if weight < 1 else ""
    yield "network", f"{description['name']} {_settings(description | {'name': None})}{share}"
    while training:
        yield "trained on", _settings({k: v for k, v in training.items() if k not in _NOT_SHOWN})
        training = training.get("before") or {}


def _settings(values: Mapping[str, Any]) -> str:
    shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in values.items()}
    shown |= {k: ",".join(v) for k, v in values.items() if isinstance(v, list)}
    return " ".join(
        f"{k}={v}" for k, v in shown.items() if v is not None and not k.endswith("_identity")
    )
