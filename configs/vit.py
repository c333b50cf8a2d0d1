"""Trains the paper's plain ViT, which is `vit_concat` without the minutiae map.

    fpvit train --config vit --data SHARDS --workdir RUN

It is for TPUs and GPUs, and has not been trained to the end on any. Beside `vit_concat`, it shows
what the map adds.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat


def get_config() -> ConfigDict:
    """Returns the training config of the `vit` preset."""
    config = vit_concat.get_config()
    config.model.use_map = False
    return config
