"""Trains the paper's ViT Concat, a ViT-S/16 over the image joined with its 2-channel minutiae map.

    fpvit train --config vit_concat --data SHARDS --workdir RUN

It is for TPUs and GPUs, and has not been trained to the end on any. The paper gives no
recipe, so the optimiser follows AFR-Net's, and the augmentation is the default of base.py.
"""

from ml_collections import ConfigDict

from fpvit.configs import base


def get_config() -> ConfigDict:
    """Returns the training config of the `vit_concat` preset."""
    config = base.get_config()
    config.update(batch_size=256, epochs=75.0)
    config.model.update(name="vit", patch_px=16, width=384, depth=12, heads=6, mlp_width=1536)
    config.model.update(use_map=True, pool="class")
    config.loss.kind = "softmax"
    config.optimizer.update(kind="adamw", learning_rate=1e-4, decay_power=3.0, weight_decay=2e-5)
    return config
