"""Finds and reads published weights, in a folder or on the Hugging Face hub."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fpvit.canvas.canvas import BACKGROUND, GREY_PER_DEVIATION
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path

HUB = "hf:"
_WEIGHTS, _CONFIG, _PREPROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Published:
    """This class holds a published model's tensors and config, and how it normalises its input."""

    name: str
    tensors: Tensors
    config: dict[str, Any]
    # For a grey image, each input channel of the published model is `gain * ink + offset`.
    gain: np.ndarray
    offset: np.ndarray


def is_published(source: StrPath) -> bool:
    """Tells whether a source is an hf:NAME, or a folder that holds model.safetensors."""
    return _on_hub(source) or (any_path(source) / _WEIGHTS).is_file()


def place_of(source: StrPath) -> str:
    """Returns a name for the source that means the same from any working directory."""
    return os.fspath(source) if _on_hub(source) else str(any_path(source).resolve())


def read_published(source: StrPath) -> Published:
    """Reads a timm or transformers model from a folder, or downloads it from the hub."""
    try:
        config = json.loads(_file(source, _CONFIG).read_bytes())
        if timm := config.get("pretrained_cfg"):
            mean, deviation = timm["mean"], timm["std"]
        else:
            preprocessor = json.loads(_file(source, _PREPROCESSOR).read_bytes())
            mean, deviation = preprocessor["image_mean"], preprocessor["image_std"]
        stored = safetensors.numpy.load(_file(source, _WEIGHTS).read_bytes())
    except InputError:
        raise
    except (ValueError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{source} is damaged, or is no image model of timm or transformers ({error})."
        ) from error
    tensors = {name: tensor.astype(np.float32) for name, tensor in stored.items()}
    gain = -GREY_PER_DEVIATION / 255 / np.array(deviation)
    offset = (BACKGROUND / 255 - np.array(mean)) / deviation
    name = os.fspath(source) if _on_hub(source) else any_path(source).resolve().name
    return Published(name, tensors, config, gain, offset)


def for_ink(kernel: np.ndarray, published: Published) -> tuple[np.ndarray, np.ndarray]:
    """Adapts a first layer that takes normalised colour images to our single ink channel.

    The kernel comes as outputs x colours x rows x columns, and is returned as rows x columns x
    outputs. The second result is the constant that must then be added to each output.
    """
    return (
        np.einsum("ocyx,c->yxo", kernel, published.gain),
        np.einsum("ocyx,c->o", kernel, published.offset),
    )


def _on_hub(source: StrPath) -> bool:
    return isinstance(source, str) and source.startswith(HUB)


def _file(source: StrPath, name: str) -> Path:
    """Returns the path of one of a model's files, which is downloaded if it is on the hub."""
    if not _on_hub(source):
        if not (path := any_path(source) / name).is_file():
            raise InputError(f"{path} is missing. Copy the model's whole folder.")
        return path
    import huggingface_hub  # It is slow to import.

    try:
        return Path(huggingface_hub.hf_hub_download(str(source).removeprefix(HUB), name))
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        raise InputError(
            f"{name} of {source} cannot be fetched ({str(error).splitlines()[0]}). Check the name, "
            f"as in {HUB}timm/resnet50.a1_in1k, or download the model and give its folder."
        ) from error
