"""Fits published weights to a network that is about to be trained."""

from typing import Any

import numpy as np
from flax import nnx

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.models.architectures import build, require_settings
from fpvit.models.published import resnet, vit
from fpvit.models.published.files import Published, Tensors
from fpvit.models.runtime import Runtime
from fpvit.models.variables import by_name, stored_tree


def convert(published: Published, config: Any, canvas: CanvasSettings) -> Tensors:
    """Weights by dotted name. Those that the original has no counterpart of are left out."""
    unsupported = (
        f"{published.name} is not a model that fpvit can start from: a plain ResNet or ViT of "
        "timm, or a DINOv2 or ViT of transformers"
    )
    try:
        if resnet.matches(published):
            require_settings(config, resnet.architecture(published), published.name)
            weights = resnet.convert(published, config)
        elif vit.matches(published):
            require_settings(config, vit.architecture(published), published.name)
            weights = vit.convert(published, config, canvas)
        else:
            raise InputError(f"{unsupported}.")
    except KeyError as error:
        raise InputError(f"{unsupported}. It has no {error}.") from error
    empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    shapes = {name: array.shape for name, array in by_name(stored_tree(empty)).items()}
    if odd := [name for name, value in weights.items() if shapes.get(name) != value.shape]:
        raise InputError(f"{unsupported}. Its weights for {odd[0]} have another shape.")
    return {name: value.astype(np.float32) for name, value in weights.items()}
