"""Trains the network of the packaged model v3, which has a token for each minutia.

    fpvit synthesize --fingers 50500 --seed 5000 --shards --places --out SHARDS
    fpvit train --config v3 --data SHARDS --workdir RUN

It takes about eleven hours on one CPU core. With --init-from v3, it fine-tunes that model.
`fpvit recipe --config v3` runs the same two steps, goes on with real prints, and sets thresholds.
"""

from ml_collections import ConfigDict

from fpvit.configs import minutiae_transformer


def get_config() -> ConfigDict:
    """Returns the training config of the `v3` preset."""
    config = minutiae_transformer.get_config()
    config.update(batch_size=256, total_steps=28_000, checkpoint_every=1000)
    config.model.update(width=224, depth=3, heads=4, mlp_width=448, minutiae_mlp="swiglu")
    config.model.update(placed_bands=0, pose_free=True)
    config.loss.scale, config.teaching.mate_weight = 30.0, 2.0
    config.optimizer.update(learning_rate=3e-3, warmup_share=150 / 28_000, decay_share=0.3)
    config.optimizer.average_decay = 0.997
    config.augmentation.update(scale=0.03, distortion_px=6.0, lost_core_chance=0.25)
    config.augmentation.update(crop_chance=0.27, halve_chance=0.4)
    return config
