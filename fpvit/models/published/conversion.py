"""Fits published weights to a network that is about to be trained."""

from typing import Any

import numpy as np
from flax import nnx

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import InputError
from fpvit.models.published import resnet_weights, vit_weights
from fpvit.models.published.downloads import Published, Tensors
from fpvit.networks.runtime import Runtime
from fpvit.networks.table import build, require_settings
from fpvit.networks.variables import by_name, stored_tree


def convert(published: Published, config: Any, canvas: CanvasSettings) -> Tensors:
    """Converts published weights for a network with this config, and returns them by dotted name.

    Weights that have no counterpart in the published model are left out.
    """
    unsupported = (
        f"{published.name} is not a model that fpvit can start from: a plain ResNet or ViT of "
        "timm, or a DINOv2 or ViT of transformers"
    )
    try:
        if resnet_weights.matches(published):
            require_settings(config, resnet_weights.architecture(published), published.name)
            weights = resnet_weights.convert(published, config)
        elif vit_weights.matches(published):
            require_settings(config, vit_weights.architecture(published), published.name)
            weights = vit_weights.convert(published, config, canvas)
        else:
            raise InputError(f"{unsupported}.")
    except KeyError as error:
        raise InputError(f"{unsupported}. It has no {error}.") from error
    empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    shapes = {name: array.shape for name, array in by_name(stored_tree(empty)).items()}
    if odd := [name for name, value in weights.items() if shapes.get(name) != value.shape]:
        raise InputError(f"{unsupported}. Its weights for {odd[0]} have another shape.")
    return {name: value.astype(np.float32) for name, value in weights.items()}
