"""Trains the paper's DeepPrint baseline with the recipe of `vit_concat`.

    fpvit train --config deepprint --data SHARDS --workdir RUN

It is for TPUs and GPUs, and has not been trained to the end on any.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat


def get_config() -> ConfigDict:
    """Returns the training config of the `deepprint` preset."""
    config = vit_concat.get_config()
    config.model.update(name="deepprint", width=192, stages="4,7,3,6")
    return config
