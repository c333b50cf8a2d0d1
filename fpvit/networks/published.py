"""Finds published weights in a folder or on the Hugging Face hub, and converts them to ours."""

import json
import math
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path
from fpvit.networks.network import Runtime, by_name, stored_tree
from fpvit.networks.resnet import ResNetConfig, count_blocks
from fpvit.networks.table import build, require_settings
from fpvit.networks.vit import ViTConfig
from fpvit.prints.canvas import BACKGROUND, GREY_PER_DEVIATION, CanvasSettings

HUB = "hf:"
_WEIGHTS, _CONFIG, _PREPROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"

Tensors = dict[str, np.ndarray]

_STATISTICS = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}

_TIMM_VIT = re.compile(r"(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)")
# These patterns turn the names of transformers into those of timm.
_TIMM_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_LINEAR = {"qkv": "attn.qkv", "mix": "attn.proj", "expand": "mlp.fc1", "contract": "mlp.fc2"}
_NORMS = {"attention_norm": "norm1", "mlp_norm": "norm2"}
_UNUSED = ("head.", "classifier.", "pooler.", "embeddings.mask_token")
_HEAD_WIDTH = 64  # timm's files do not state the number of heads. Up to ViT-L they have this width.

_UNSUPPORTED = (
    "is not a model that fpvit can start from: a plain ResNet or ViT of timm, or a DINOv2 or ViT "
    "of transformers"
)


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


def convert(published: Published, config: Any, canvas: CanvasSettings) -> Tensors:
    """Converts published weights for a network with this config, and returns them by dotted name.

    Weights that have no counterpart in the published model are left out.
    """
    try:
        require_settings(config, architecture_of(published), published.name)
        if isinstance(config, ResNetConfig):
            weights = _convert_resnet(published, config)
        else:
            weights = _convert_vit(published, config, canvas)
    except KeyError as error:
        raise InputError(f"{published.name} {_UNSUPPORTED}. It has no {error}.") from error
    empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    shapes = {name: array.shape for name, array in by_name(stored_tree(empty)).items()}
    if odd := [name for name, value in weights.items() if shapes.get(name) != value.shape]:
        raise InputError(f"{published.name} {_UNSUPPORTED}. Its {odd[0]} has another shape.")
    return {name: value.astype(np.float32) for name, value in weights.items()}


def architecture_of(published: Published) -> dict[str, Any]:
    """Returns the settings that a network must have to take these weights."""
    name, tensors = published.config.get("architecture", ""), published.tensors
    if re.fullmatch(r"resnet\d+", name):
        firsts = (re.fullmatch(r"layer(\d)\.\d+\.conv1\.weight", tensor) for tensor in tensors)
        blocks = Counter(first[1] for first in firsts if first)
        return {
            "name": "resnet",
            "stages": ",".join(str(blocks[stage]) for stage in "1234"),
            "channels": len(tensors["conv1.weight"]),
            "bottleneck": "layer1.0.conv3.weight" in tensors,
        }
    if not (_TIMM_VIT.fullmatch(name) or published.config.get("model_type") in ("vit", "dinov2")):
        raise InputError(f"{published.name} {_UNSUPPORTED}.")
    tensors = _as_timm(tensors)
    mlp_width, width = tensors["blocks.0.mlp.fc1.weight"].shape
    return {
        "name": "vit",
        "width": width,
        "depth": sum(tensor.endswith(".norm1.weight") for tensor in tensors),
        "heads": published.config.get("num_attention_heads", width // _HEAD_WIDTH),
        "mlp_width": mlp_width,
        "layer_scale": "blocks.0.ls1.gamma" in tensors,
    }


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


def _for_ink(kernel: np.ndarray, published: Published) -> tuple[np.ndarray, np.ndarray]:
    """Adapts a first layer that takes normalised colour images to our single ink channel.

    The kernel comes as outputs x colours x rows x columns, and is returned as rows x columns x
    outputs. The second result is the constant that must then be added to each output.
    """
    return (
        np.einsum("ocyx,c->yxo", kernel, published.gain),
        np.einsum("ocyx,c->o", kernel, published.offset),
    )


def _convert_resnet(published: Published, config: ResNetConfig) -> Tensors:
    """Converts the weights of a ResNet of timm, except for the final projection, which is new."""
    theirs, ours = published.tensors, {}

    def take(unit: str, conv: str, norm: str) -> None:
        ours[f"{unit}.conv.kernel"] = theirs[f"{conv}.weight"].transpose(2, 3, 1, 0)
        for their_name, name in _STATISTICS.items():
            ours[f"{unit}.norm.{name}"] = theirs[f"{norm}.{their_name}"]

    take("stem", "conv1", "bn1")
    kernel, lacking = _for_ink(theirs["conv1.weight"], published)
    ours["stem.conv.kernel"] = kernel[:, :, None]
    ours["stem.norm.mean"] = ours["stem.norm.mean"] - lacking
    counts = enumerate(count_blocks(config.stages), start=1)
    blocks = [f"layer{stage}.{index}" for stage, count in counts for index in range(count)]
    for number, block in enumerate(blocks):
        for unit in range(1, 4 if config.bottleneck else 3):
            take(f"blocks.{number}.path.{unit - 1}", f"{block}.conv{unit}", f"{block}.bn{unit}")
        if f"{block}.downsample.0.weight" in theirs:
            take(f"blocks.{number}.shortcut", f"{block}.downsample.0", f"{block}.downsample.1")
    return ours


def _convert_vit(published: Published, config: ViTConfig, canvas: CanvasSettings) -> Tensors:
    """Converts a published ViT's weights to our names, patch size and grid of patches.

    The weights for the minutiae map start at zero, so ViT Concat starts out as the plain ViT.
    """
    theirs = _as_timm(published.tensors)
    kernel, lacking = _for_ink(theirs.pop("patch_embed.proj.weight"), published)
    channels = 1 + canvas.map_channels if config.use_map else 1
    project = np.zeros((config.patch_px, config.patch_px, channels, config.width))
    project[:, :, 0] = _for_patch(kernel, config.patch_px)
    side = (canvas.size_px - 2 * config.border_px) // config.patch_px
    ours = {
        "project.kernel": project.reshape(-1, config.width),
        "project.bias": theirs.pop("patch_embed.proj.bias") + lacking,
        "class_token": theirs.pop("cls_token").ravel(),
        "positions": _for_grid(theirs.pop("pos_embed")[0], side),
    }
    norms = {"norm": "norm"}
    linear: dict[str, str] = {}
    for block in (f"blocks.{index}" for index in range(config.depth)):
        norms |= {f"{block}.{name}": f"{block}.{their}" for name, their in _NORMS.items()}
        linear |= {f"{block}.{name}": f"{block}.{their}" for name, their in _LINEAR.items()}
        if config.layer_scale:
            ours[f"{block}.gains"] = np.stack([theirs.pop(f"{block}.ls{n}.gamma") for n in (1, 2)])
    for layers, weight in ((norms, "scale"), (linear, "kernel")):
        for name, their in layers.items():
            ours[f"{name}.{weight}"] = theirs.pop(f"{their}.weight").T
            ours[f"{name}.bias"] = theirs.pop(f"{their}.bias")
    if others := [name for name in theirs if not name.startswith(_UNUSED)]:
        raise InputError(f"{published.name} has weights that our ViT lacks, such as {others[0]}.")
    return ours


def _as_timm(tensors: Tensors) -> Tensors:
    """Gives tensors timm's names, and joins separate query, key and value weights into one."""
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    for name in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        renamed[name.replace("query", "qkv")] = np.concatenate(parts)
    return renamed


def _for_patch(kernel: np.ndarray, patch_px: int) -> np.ndarray:
    """Resizes the patch kernel so that a resized patch gives the same token as before.

    This is the method of FlexiViT (arXiv 2212.08013).
    """
    side = len(kernel)
    back = np.linalg.pinv(jax.image.resize(np.eye(side), (patch_px, side), "linear"))
    return np.einsum("yxo,yr,xc->rco", kernel, back, back, optimize=True)


def _for_grid(positions: np.ndarray, side: int) -> np.ndarray:
    """Resizes position embeddings to a grid of `side` x `side` patches.

    The class token gets zeros if the published model gives it no position.
    """
    old, width = math.isqrt(len(positions)), positions.shape[1]
    first = positions[:1] if len(positions) > old**2 else np.zeros((1, width))
    grid = positions[-(old**2) :].reshape(old, old, width)
    # Antialiasing is off, because DINOv2 was trained without it.
    grid = np.asarray(jax.image.resize(grid, (side, side, width), "cubic", antialias=False))
    return np.concatenate([first, grid.reshape(-1, width)])
