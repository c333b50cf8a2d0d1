"""Loads a model for making templates: without JAX if this machine's CPU can run it that way."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import safetensors.numpy

from fpvit.base.errors import InputError
from fpvit.base.machine import has_accelerator
from fpvit.base.native.library import has_kernels
from fpvit.base.storage import StrPath
from fpvit.inference.model_files import (
    DOCUMENT,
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
from fpvit.networks.host_transformer import HostTransformer
from fpvit.prints.canvas import Canvas, CanvasSettings

if TYPE_CHECKING:
    from fpvit.inference.model import Model

# The host's network knows these settings. A bundle with another one is from a later fpvit.
_KNOWN = {"name", "width", "depth", "heads", "mlp_width", "code_width", "placed_bands"}


@dataclass(frozen=True)
class HostModel:
    """This stands for a `Model` whose network runs in C. It keeps its bundle's files."""

    network: HostTransformer
    canvas: CanvasSettings
    training: dict[str, Any]
    calibration: Calibration
    identity: ModelIdentity
    files: Mapping[str, bytes]


Loaded: TypeAlias = "Model | HostModel"


def load_ready(path: StrPath | None) -> Loaded:
    """Opens a bundle, a workdir or a packaged model, as `load_model` does."""
    folder = bundle_folder(path)
    return decode_ready(reader_of(folder), folder)


def decode_ready(read: Read, place: Path) -> Loaded:
    """Builds a model from the files of its bundle. Error messages name `place`."""
    if on_host := _host_model(read, place):
        return on_host
    from fpvit.inference.model import decode_model

    return decode_model(read, place)


def on_devices(model: Loaded) -> Loaded:
    """Moves a model's weights to this host's devices, so that each extraction finds them there."""
    if isinstance(model, HostModel):
        return model
    from fpvit.base.mesh import local_mesh
    from fpvit.inference.forward import placed

    return replace(model, network=placed(model.network, local_mesh()))


def embeddings_of(model: Loaded, canvases: Iterable[Canvas | None]) -> Iterator[np.ndarray | None]:
    """Yields the unit vector of each canvas in order, and None for a canvas that is None."""
    if isinstance(model, HostModel):
        embed = model.network.embed
        return (None if canvas is None else embed(canvas) for canvas in canvases)
    from fpvit.base.mesh import local_mesh
    from fpvit.inference.forward import embed_each

    return embed_each(model.network, canvases, local_mesh())


def files_of(model: Loaded) -> dict[str, bytes]:
    """Returns the files of a model's bundle by name."""
    if isinstance(model, HostModel):
        return dict(model.files)
    from fpvit.inference.model import model_files

    return model_files(model)


def with_flax(model: Loaded) -> "Model":
    """Returns the same model with its Flax network."""
    from fpvit.inference.model import model_from_files

    return model_from_files(model.files, Path()) if isinstance(model, HostModel) else model


def _host_model(read: Read, place: Path) -> HostModel | None:
    """Returns None for all but a sound minutiae transformer. `decode_model` explains any fault."""
    files: dict[str, bytes] = {}

    def remembered(name: str) -> bytes:
        return files.setdefault(name, read(name))

    document = description_in(remembered, place)
    try:
        architecture = document["architecture"]
        # Its checksum vouches that the stated identity is that of these settings and weights.
        is_sealed = json.loads(files[DOCUMENT]).keys() >= {"checksum", "identity"}
        if architecture["name"] != "minutiae_transformer" or architecture.keys() != _KNOWN:
            return None
        canvas = CanvasSettings.from_dict(document["canvas"])
        calibration = corrected_calibration(document["calibration"])
    except (InputError, LookupError, TypeError, ValueError, AttributeError):
        return None
    if (
        not (is_sealed and calibration.matcher == local.VERSION and has_kernels())
        or has_accelerator()
    ):
        return None
    weights = safetensors.numpy.load(weights_file(document, remembered, place))
    network = HostTransformer(weights, canvas)
    identity = ModelIdentity(document["identity"], network.width, canvas)
    training = document.get("training", {})
    return HostModel(network, canvas, training, calibration, identity, files)
