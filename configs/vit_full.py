"""Trains the paper's full-size ViT Concat with the loss and the optimiser of `vit_small`.

    fpvit train --config vit_full --data SHARDS --workdir RUN

This preset is meant for one large GPU, and has not been run on one.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat, vit_small


def get_config() -> ConfigDict:
    """Returns the training config of the `vit_full` preset."""
    config = vit_small.get_config()
    config.model.update(vit_concat.get_config().model)
    config.update(batch_size=256, total_steps=12_000, checkpoint_every=2000)
    config.optimizer.learning_rate = 1e-3
    return config
