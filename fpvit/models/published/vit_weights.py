"""Converts the weights of timm's ViTs, and of the DINOv2 and ViT models of transformers."""

import math
import re
from typing import Any

import jax
import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.models.published.downloads import Published, Tensors, for_ink
from fpvit.networks.vit import ViTConfig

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


def matches(published: Published) -> bool:
    """Tells whether a published model is a ViT that this module can convert."""
    name = published.config.get("architecture", "")
    is_timm = re.fullmatch(r"(vit|deit)_(tiny|small|base|large)_patch\d+_(\d+|dinov2)", name)
    return bool(is_timm) or published.config.get("model_type") in ("vit", "dinov2")


def architecture(published: Published) -> dict[str, Any]:
    """Returns the settings that a network must have to take these weights."""
    tensors = _as_timm(published.tensors)
    mlp_width, width = tensors["blocks.0.mlp.fc1.weight"].shape
    return {
        "name": "vit",
        "width": width,
        "depth": sum(name.endswith(".norm1.weight") for name in tensors),
        "heads": published.config.get("num_attention_heads", width // _HEAD_WIDTH),
        "mlp_width": mlp_width,
        "layer_scale": "blocks.0.ls1.gamma" in tensors,
    }


def convert(published: Published, config: ViTConfig, canvas: CanvasSettings) -> Tensors:
    """Converts a published ViT's weights to our names, patch size and grid of patches.

    The weights for the minutiae map start at zero, so ViT Concat starts out as the plain ViT.
    """
    theirs = _as_timm(published.tensors)
    kernel, lacking = for_ink(theirs.pop("patch_embed.proj.weight"), published)
    channels = 1 + canvas.map_channels * config.use_map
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
