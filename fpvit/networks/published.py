"""Converts published weights to ours, from a folder or the Hugging Face hub, and ours to timm's."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, any_path, encode_json
from fpvit.networks.network import Network, Runtime, by_name, stored_tree
from fpvit.networks.resnet import ResNetConfig, count_blocks
from fpvit.networks.table import build, require_settings, to_description
from fpvit.networks.vit import ViTConfig
from fpvit.prints.canvas import BACKGROUND, GREY_PER_DEVIATION, CanvasSettings

HUB = "hf:"
_WEIGHTS, _CONFIG, _PREPROCESSOR = "model.safetensors", "config.json", "preprocessor_config.json"

Tensors = dict[str, np.ndarray]

# These are the types that can be read. The integers are counters and indices, and never weights.
_DTYPES = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "BF16": ml_dtypes.bfloat16,
    "I64": "i8",
    "I32": "i4",
}

_STATISTICS = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}

_TIMM_VIT = re.compile(r"(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)")
# These patterns turn the names of transformers into those of timm.
_TIMM_NAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^encoder\.layer": "blocks",
    r"^(layernorm|fc_norm)": "norm",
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

# A timm model with this tag takes a canvas: the grey image and then the map, in place of colours.
_OUR_TAG = "fpvit"
_MAP_DEVIATION = 0.2  # Dividing a map from 0 to 1 by this scales it as our ViT does.
# timm's layers can do only what these values of a network's settings ask for.
_TIMM_CAN: dict[str, dict[str, tuple[Any, ...]]] = {
    "vit": {
        "pool": ("class", "mean"),
        "border_px": (0,),
        "map_cell_px": (1,),
        "gated": (False,),
        "rotary": (False,),
    },
    "resnet": {"channels": (64,)},
}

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
    # For a grey image, each colour of the published model is `gain * ink + offset`.
    gain: np.ndarray
    offset: np.ndarray
    is_ours: bool  # Whether it began as an export. It then has one colour, and may have a map.


def is_published(source: StrPath) -> bool:
    """Tells whether a source is an hf:NAME, or a folder that holds model.safetensors."""
    return _on_hub(source) or (any_path(source) / _WEIGHTS).is_file()


def place_of(source: StrPath) -> str:
    """Returns a name for the source that means the same from any working directory."""
    return os.fspath(source) if _on_hub(source) else str(any_path(source).resolve())


def read_published(source: StrPath) -> Published:
    """Reads a timm or transformers model from a folder, or downloads it from the hub."""
    return decode_published(lambda name: _file(source, name).read_bytes(), source)


def decode_published(read: Callable[[str], bytes], source: StrPath) -> Published:
    """Decodes the model whose files `read` gives by name."""
    try:
        config = json.loads(read(_CONFIG))
        if timm := config.get("pretrained_cfg"):
            mean, deviation = timm["mean"], timm["std"]
        else:
            preprocessor = json.loads(read(_PREPROCESSOR))
            mean, deviation = preprocessor["image_mean"], preprocessor["image_std"]
        stored = safetensors.deserialize(read(_WEIGHTS))
    except InputError:
        raise
    except (ValueError, KeyError, AttributeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{source} is damaged, or is no image model of timm or transformers ({error})."
        ) from error
    tensors = {}
    for name, tensor in stored:
        if tensor["dtype"] not in _DTYPES:
            raise InputError(
                f"{source} holds {name} as {tensor['dtype']}, which fpvit does not read. Use a "
                "copy of the model in float32, float16 or bfloat16."
            )
        values = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        tensors[name] = values.astype(np.float32).reshape(tensor["shape"])
    if is_ours := bool(timm) and timm.get("tag") == _OUR_TAG:
        mean, deviation = mean[:1], deviation[:1]
    gain = -GREY_PER_DEVIATION / 255 / np.array(deviation)
    offset = (BACKGROUND / 255 - np.array(mean)) / deviation
    name = os.fspath(source) if _on_hub(source) else any_path(source).resolve().name
    return Published(name, tensors, config, gain, offset, is_ours)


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
    heads = published.config.get("model_args", {}).get("num_heads", width // _HEAD_WIDTH)
    wanted = {
        "name": "vit",
        "width": width,
        "depth": sum(tensor.endswith(".norm1.weight") for tensor in tensors),
        "heads": published.config.get("num_attention_heads", heads),
        "mlp_width": mlp_width,
        "layer_scale": "blocks.0.ls1.gamma" in tensors,
    }
    if "fc_norm.weight" in published.tensors:
        wanted["pool"] = "mean"
    if published.is_ours and tensors["patch_embed.proj.weight"].shape[1] > 1:
        wanted["use_map"] = True
    return wanted


def encode_timm(network: Network, canvas: CanvasSettings) -> dict[str, bytes]:
    """Returns the files of a folder from which `timm.create_model` builds the same network.

    The network must have passed `require_expressible`.
    """
    ours = {name: np.asarray(array) for name, array in by_name(stored_tree(network)).items()}
    config, side = network.config, canvas.size_px
    if isinstance(config, ResNetConfig):
        tensors, first, head, classes = _resnet_as_timm(ours, config), "conv1", "fc", config.width
        architecture = "resnet50" if config.bottleneck else "resnet18"
        arguments: dict[str, Any] = {"layers": count_blocks(config.stages)}
    else:
        tensors, first, head, classes = _vit_as_timm(ours, config), "patch_embed.proj", "head", 0
        architecture, arguments = "vit_small_patch16_224", _vit_arguments(config, side)
    # Ink is high on a ridge, where the grey that timm takes is low.
    kernel = tensors[f"{first}.weight"] = tensors[f"{first}.weight"].copy()
    kernel[:, 0] *= -1
    channels = kernel.shape[1]
    document = {
        "architecture": architecture,
        "num_classes": classes,
        "model_args": arguments | {"in_chans": channels},
        "pretrained_cfg": {
            "tag": _OUR_TAG,
            "input_size": [channels, side, side],
            "fixed_input_size": not isinstance(config, ResNetConfig),
            "crop_pct": 1.0,
            **timm_normalisation(channels),
            "num_classes": classes,
            "first_conv": first,
            "classifier": head,
        },
    }
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    weights = safetensors.numpy.save(contiguous, {"format": "pt"})
    return {_CONFIG: encode_json(document), _WEIGHTS: weights}


def timm_normalisation(channels: int) -> dict[str, list[float]]:
    """Returns the mean and the deviation of each channel of an export, for values from 0 to 1."""
    maps = channels - 1
    return {
        "mean": [BACKGROUND / 255] + [0.0] * maps,
        "std": [GREY_PER_DEVIATION / 255] + [_MAP_DEVIATION] * maps,
    }


def require_expressible(config: Any) -> None:
    """Refuses a network for which timm has no layers, and names each setting that is the cause."""
    settings = to_description(config)
    if (name := settings["name"]) not in _TIMM_CAN:
        member = " Choose one of its networks with --member." if "members" in settings else ""
        raise InputError(
            f"timm cannot express model.name={name}. It takes a ViT or a ResNet, as the presets "
            f"vit, vit_concat and resnet50 give.{member}"
        )
    can = _TIMM_CAN[name]
    if odd := [key for key in can if settings[key] not in can[key]]:
        given = ", ".join(f"model.{key}={settings[key]}" for key in odd)
        flags = " ".join(f"--config.model.{key}={can[key][0]}" for key in odd)
        raise InputError(
            f"timm cannot express {given}. Choose another --format, or train with {flags}"
        )


def _vit_arguments(config: ViTConfig, size_px: int) -> dict[str, Any]:
    """Returns the arguments with which timm builds our ViT."""
    ratio = config.mlp_width / config.width
    if int(ratio * config.width) < config.mlp_width:  # timm rounds this product down.
        ratio = math.nextafter(ratio, math.inf)
    arguments = {
        "img_size": size_px,
        "patch_size": config.patch_px,
        "embed_dim": config.width,
        "depth": config.depth,
        "num_heads": config.heads,
        "mlp_ratio": ratio,
        "act_layer": "gelu_tanh",
        "global_pool": "token" if config.pool == "class" else "avg",
    }
    return arguments | {"init_values": 1.0} if config.layer_scale else arguments


def _vit_as_timm(ours: Tensors, config: ViTConfig) -> Tensors:
    patches = ours["project.kernel"].reshape(config.patch_px, config.patch_px, -1, config.width)
    theirs = {
        "patch_embed.proj.weight": patches.transpose(3, 2, 0, 1),
        "patch_embed.proj.bias": ours["project.bias"],
        "cls_token": ours["class_token"][None, None],
        "pos_embed": ours["positions"][None],
    }
    for name, their in _vit_names(config).items():
        if config.pool == "mean" and their.startswith("norm."):
            their = f"fc_{their}"
        theirs[their] = ours[name].T
    for block in range(config.depth if config.layer_scale else 0):
        for layer, gain in enumerate(ours[f"blocks.{block}.gains"], start=1):
            theirs[f"blocks.{block}.ls{layer}.gamma"] = gain
    return theirs


def _vit_names(config: ViTConfig) -> dict[str, str]:
    """Gives timm's name for each array of a ViT's norms and linear layers, which it transposes."""
    names = {"norm.scale": "norm.weight", "norm.bias": "norm.bias"}
    for block in (f"blocks.{index}" for index in range(config.depth)):
        for layers, weight in ((_NORMS, "scale"), (_LINEAR, "kernel")):
            for name, their in layers.items():
                names[f"{block}.{name}.{weight}"] = f"{block}.{their}.weight"
                names[f"{block}.{name}.bias"] = f"{block}.{their}.bias"
    return names


def _resnet_as_timm(ours: Tensors, config: ResNetConfig) -> Tensors:
    theirs = {"fc.weight": ours["project.kernel"].T, "fc.bias": ours["project.bias"]}
    for unit, (conv, norm) in _resnet_units(config).items():
        if f"{unit}.conv.kernel" in ours:
            theirs[f"{conv}.weight"] = ours[f"{unit}.conv.kernel"].transpose(3, 2, 0, 1)
            theirs[f"{norm}.num_batches_tracked"] = np.zeros((), np.int64)
            for their_name, name in _STATISTICS.items():
                theirs[f"{norm}.{their_name}"] = ours[f"{unit}.norm.{name}"]
    return theirs


def _resnet_units(config: ResNetConfig) -> dict[str, tuple[str, str]]:
    """Gives timm's names for the convolution and the norm of each unit that a ResNet may have."""
    counts = enumerate(count_blocks(config.stages), start=1)
    blocks = [f"layer{stage}.{index}" for stage, count in counts for index in range(count)]
    units = {"stem": ("conv1", "bn1")}
    for number, block in enumerate(blocks):
        for unit in range(1, 4 if config.bottleneck else 3):
            units[f"blocks.{number}.path.{unit - 1}"] = f"{block}.conv{unit}", f"{block}.bn{unit}"
        units[f"blocks.{number}.shortcut"] = f"{block}.downsample.0", f"{block}.downsample.1"
    return units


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
    kernel = kernel[:, : len(published.gain)]
    return (
        np.einsum("ocyx,c->yxo", kernel, published.gain),
        np.einsum("ocyx,c->o", kernel, published.offset),
    )


def _convert_resnet(published: Published, config: ResNetConfig) -> Tensors:
    """Converts the weights of a ResNet of timm. The final projection is new, unless it was ours."""
    theirs, ours = published.tensors, {}
    for unit, (conv, norm) in _resnet_units(config).items():
        if f"{conv}.weight" in theirs or not unit.endswith("shortcut"):
            ours[f"{unit}.conv.kernel"] = theirs[f"{conv}.weight"].transpose(2, 3, 1, 0)
            for their_name, name in _STATISTICS.items():
                ours[f"{unit}.norm.{name}"] = theirs[f"{norm}.{their_name}"]
    kernel, lacking = _for_ink(theirs["conv1.weight"], published)
    ours["stem.conv.kernel"] = kernel[:, :, None]
    ours["stem.norm.mean"] = ours["stem.norm.mean"] - lacking
    if published.is_ours and len(theirs.get("fc.bias", ())) == config.width:
        ours |= {"project.kernel": theirs["fc.weight"].T, "project.bias": theirs["fc.bias"]}
    return ours


def _convert_vit(published: Published, config: ViTConfig, canvas: CanvasSettings) -> Tensors:
    """Converts a published ViT's weights to our names, patch size and grid of patches.

    Unless it has weights for the minutiae map, they start at zero, so that ViT Concat starts out as
    the plain ViT.
    """
    theirs = _as_timm(published.tensors)
    patches = theirs.pop("patch_embed.proj.weight")
    kernel, lacking = _for_ink(patches, published)
    channels = 1 + canvas.map_channels if config.use_map else 1
    project = np.zeros((config.patch_px, config.patch_px, channels, config.width))
    project[:, :, 0] = _for_patch(kernel, config.patch_px)
    if published.is_ours and patches.shape[1] > 1:
        if patches.shape[1] != channels:
            raise InputError(
                f"{published.name} takes a map of {patches.shape[1] - 1} channel(s). Prepare the "
                f"shards with --canvas.map_channels={patches.shape[1] - 1}"
            )
        for channel in range(1, channels):
            project[:, :, channel] = _for_patch(
                patches[:, channel].transpose(1, 2, 0), config.patch_px
            )
    side = (canvas.size_px - 2 * config.border_px) // config.patch_px
    ours = {
        "project.kernel": project.reshape(-1, config.width),
        "project.bias": theirs.pop("patch_embed.proj.bias") + lacking,
        "class_token": theirs.pop("cls_token").ravel(),
        "positions": _for_grid(theirs.pop("pos_embed")[0], side),
    }
    ours |= {name: theirs.pop(their).T for name, their in _vit_names(config).items()}
    for block in range(config.depth if config.layer_scale else 0):
        gains = [theirs.pop(f"blocks.{block}.ls{layer}.gamma") for layer in (1, 2)]
        ours[f"blocks.{block}.gains"] = np.stack(gains)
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
