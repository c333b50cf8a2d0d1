"""Finds and verifies the files of a bundle, without building its network. It needs no JAX."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.files.checksums import damaged, naming_damage
from fpvit.files.storage import StrPath, decode_document
from fpvit.models.names import PACKAGED, VARIABLE, model_path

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
