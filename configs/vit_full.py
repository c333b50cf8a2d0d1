"""The paper's ViT-S Concat, trained as `vit_small` is. For one large GPU; it has run on none.

fpvit train --config vit_full --data SHARDS --workdir RUN
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat, vit_small


def get_config() -> ConfigDict:
    config = vit_small.get_config()
    config.model.update(vit_concat.get_config().model)
    config.update(batch_size=256, total_steps=12_000, checkpoint_every=2000)
    config.optimizer.learning_rate = 1e-3
    return config
