"""Trains the paper's ResNet-50 baseline on the image alone, with the recipe of `vit_concat`.

    fpvit train --config resnet50 --data SHARDS --workdir RUN

It is for TPUs and GPUs, and has not been trained to the end on any. The paper does not give the
width of its embedding, so we take that of the ViTs.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat


def get_config() -> ConfigDict:
    """Returns the training config of the `resnet50` preset."""
    config = vit_concat.get_config()
    config.model.name = "resnet"
    return config
