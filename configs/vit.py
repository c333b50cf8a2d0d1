"""The paper's plain ViT: `vit_concat` without the minutiae map.

fpvit train --config vit --data SHARDS --workdir RUN
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_concat


def get_config() -> ConfigDict:
    config = vit_concat.get_config()
    config.model.use_map = False
    return config
