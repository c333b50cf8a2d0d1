"""Finds a model by its name or path, and reads its identity and thresholds. It needs no JAX."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

from fpvit.base.checksums import damaged, naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, decode_document, is_path, read_document
from fpvit.prints.canvas import CanvasSettings

# Defines the thresholds that turn a model's scores into decisions.

# These are the ways to score a pair of prints.
EMBEDDING, CODES, RERANK, MINUTIAE = "embedding", "codes", "rerank", "minutiae"
WITH_LOCAL_MATCHER = (RERANK, MINUTIAE)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A calibration holds the settings that `fpvit calibrate` measures on labelled prints."""

    # This is the weight of the cosine in a re-ranked score. Until it is measured it is small, so
    # that a weak model cannot spoil the local matcher's score.
    cosine_share: float = 0.1
    # For each way of scoring and each false-accept rate, such as "0.001", this holds the lowest
    # score that is a match.
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    # This describes the prints on which the thresholds were set.
    source: dict[str, Any] = field(default_factory=dict)
    matcher: int = 1  # The thresholds hold for this version of the local matcher.


# Resolves the permanent names of the packaged models.
#
# Users keep vectors in their own databases, and a vector means nothing to another model. A name
# therefore never changes its weights. This module imports no JAX, so that the launcher can use it.


class Packaged(NamedTuple):
    """This tuple describes a model that is installed with fpvit."""

    folder: Path
    digest: str  # A copy of the model is recognised by this digest of its `ModelIdentity`.


PACKAGED = {
    "v1": Packaged(
        Path(__file__).with_name("models") / "v1",
        "583725db23ce1df66fba99cfdb71a1d16e6930b8674bce8ff230253435a20b91",
    ),
    "v2": Packaged(
        Path(__file__).with_name("models") / "v2",
        "df2df8cf0b6f601aae46a743001220285f07c420cbc258eb244725325a4b4df1",
    ),
}
FIRST, NEWEST = "v1", list(PACKAGED)[-1]
LATEST = "latest"  # This name stands for the newest model.
VARIABLE = "FPVIT_MODEL"


class ModelChoice(NamedTuple):
    """This tuple holds the model that the user chose, by name or by path."""

    path: Path
    # Reports call a packaged model by this label, and any other model by its path.
    label: str | None = None


def packaged_name(model: object) -> str | None:
    """Returns the real name of the packaged model that a text names, and None for anything else.

    A file or folder in the working directory wins over a name, and a `Path` is always a path.
    """
    if not isinstance(model, str) or os.path.exists(model):
        return None
    name = NEWEST if model == LATEST else model
    return name if name in PACKAGED else None


def choose_model(model: StrPath | None) -> ModelChoice:
    """Finds the model that a name or a path stands for. None means FPVIT_MODEL, or the newest."""
    if model is None and (model := os.environ.get(VARIABLE) or None) is None:
        return ModelChoice(PACKAGED[NEWEST].folder, NEWEST)
    if name := packaged_name(model):
        return ModelChoice(PACKAGED[name].folder, name)
    if isinstance(model, str) and re.fullmatch(r"v\d+", model) and not os.path.exists(model):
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
    """Returns what a file records of a model: a packaged model's real name, or a full path."""
    path, name = choose_model(model)
    return name or str(path.resolve())


def updated_record(recorded: str | None) -> str | None:
    """Turns the path that release 0.1.0 recorded for its packaged model into that model's name."""
    return FIRST if recorded and recorded.endswith("/fpvit/models/default") else recorded


def name_of_digest(digest: str) -> str | None:
    """Returns the name of the packaged model that has this digest, if there is one."""
    return next((name for name, one in PACKAGED.items() if one.digest == digest), None)


# Defines a model's identity, which says whose vectors may be compared. It needs no JAX.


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


# Reads a stored calibration, and corrects the thresholds that release 0.1.0 gave to v1.
#
# Those thresholds accept up to eight times as many impostors as they state. Galleries and exported
# bundles hold a copy of them. Such a file stays as it is, and is read with today's thresholds of
# v1.

# No calibration on other prints, or of other weights, gives these four numbers.
_TOO_LOW = {
    "0.1": 0.36569952964782715,
    "0.01": 0.4726465046405792,
    "0.001": 0.546366810798645,
    "0.0001": 0.5920665860176086,
}


def corrected_calibration(stored: Mapping[str, Any]) -> Calibration:
    """Makes the calibration that the `calibration` section of a model.json stands for."""
    calibration = Calibration(**stored)
    if calibration.thresholds.get(EMBEDDING) != _TOO_LOW:
        return calibration
    file = PACKAGED[FIRST].folder / "model.json"
    return Calibration(**read_document(file, "fpvit model", 1, ["calibration"])["calibration"])


# Finds and verifies the files of a bundle, without building its network. It needs no JAX.

DOCUMENT = "model.json"
IN_WORKDIR = "model"
KIND, VERSION = "fpvit model", 1

Read = Callable[[str], bytes]  # This gives the content of a bundle's file by its name.


def holds_model(path: Path) -> bool:
    """Tells whether a folder is a bundle, or a workdir with a bundle in it."""
    return (path / DOCUMENT).is_file() or (path / IN_WORKDIR / DOCUMENT).is_file()


def bundle_folder(path: StrPath | None) -> Path:
    """Finds the bundle of a name or a path. `choose_model` says what None stands for."""
    folder = model_path(path)
    if not holds_model(folder):
        origin = f" (from {VARIABLE})" if path is None else ""
        raise InputError(
            f"{folder}{origin} holds no model weights. Give a name ({', '.join(PACKAGED)}), a "
            f"bundle (a folder with {DOCUMENT}), or the workdir of a training run that has reached "
            "its first checkpoint. 'fpvit export --format bundle' makes one from a checkpoint or a "
            "gallery."
        )
    return folder if (folder / DOCUMENT).is_file() else folder / IN_WORKDIR


def reader_of(folder: Path) -> Read:
    """Returns the function that reads the files of a bundle in a folder."""
    return lambda name: (folder / name).read_bytes()


def read_description(folder: Path) -> dict[str, Any]:
    """Reads the model.json of a bundle, without loading the weights."""
    return description_in(reader_of(folder), folder)


def check_files(read: Read, place: Path) -> None:
    """Verifies the files of a bundle. Error messages name `place`."""
    weights_file(description_in(read, place), read, place)


def description_in(read: Read, place: Path) -> dict[str, Any]:
    """Returns the verified content of a bundle's model.json."""
    try:
        content = read(DOCUMENT)
    except KeyError:
        raise damaged(place, f"its model lacks {DOCUMENT}") from None
    needs = ("architecture", "canvas", "calibration", "weights")
    return decode_document(content, place / DOCUMENT, KIND, VERSION, needs)


def weights_file(document: dict[str, Any], read: Read, place: Path) -> bytes:
    """Returns the content of the weights file that a description names, if it is whole."""
    with naming_damage(place / DOCUMENT):
        name, digest = document["weights"]["file"], document["weights"]["sha256"]
        try:
            content = read(name)
        except (FileNotFoundError, KeyError):
            raise InputError(
                f"The weights file {place / name} is missing. Copy the whole model folder."
            ) from None
    if hashlib.sha256(content).hexdigest() != digest:
        raise InputError(f"The weights file {place / name} is cut short or damaged. Copy it again.")
    return content
