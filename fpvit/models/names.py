"""Resolves the permanent names of the packaged models.

Users keep vectors in their own databases, and a vector means nothing to another model. A name
therefore never changes its weights. This module imports no JAX, so that the launcher can use it.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, is_path


class Packaged(NamedTuple):
    """This tuple describes a model that is installed with fpvit."""

    folder: Path
    digest: str  # A copy of the model is recognised by this digest of its `ModelIdentity`.


PACKAGED = {
    "v1": Packaged(
        Path(__file__).with_name("v1"),
        "583725db23ce1df66fba99cfdb71a1d16e6930b8674bce8ff230253435a20b91",
    ),
    "v2": Packaged(
        Path(__file__).with_name("v2"),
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
