"""Trains a ViT Concat that is small enough to learn something in a few minutes.

    fpvit train --config tiny --data SHARDS --workdir RUN

Two CPU cores are enough for it. It is for tests and first steps, and far too small to rely on.
"""

from ml_collections import ConfigDict

from fpvit.configs import base


def get_config() -> ConfigDict:
    """Returns the training config of the `tiny` preset."""
    config = base.get_config()
    config.update(batch_size=32, total_steps=400, log_every=20, checkpoint_every=100)
    config.model.update(name="vit", width=96, depth=2, heads=2, mlp_width=192, pool="mean")
    config.loss.kind = "margin"
    config.optimizer.update(kind="muon", learning_rate=3e-3, weight_decay=0.05)
    config.optimizer.update(warmup_share=0.05, decay_power=1.0, final_share=0.02)
    config.augmentation.update(rotation_deg=12.0, shift_px=8.0, scale=0.02, noise=0.0)
    return config
