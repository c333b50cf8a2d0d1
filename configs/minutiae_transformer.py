"""Trains the network of the packaged model v2, which has a token for each minutia.

    fpvit synthesize --fingers 3000 --seed 3000 --shards --out SHARDS
    fpvit train --config minutiae_transformer --data SHARDS --workdir RUN

One CPU core is enough for it. Use it for a quick run, or to train v2 further with --init-from v2.
`fpvit recipe --config v2` runs the same two steps, and can add real prints.
"""

from ml_collections import ConfigDict

from fpvit.configs import base


def get_config() -> ConfigDict:
    """Returns the training config of the `minutiae_transformer` preset."""
    config = base.get_config()
    config.update(batch_size=128, total_steps=3600, checkpoint_every=600)
    config.update(most_minutiae=48, draw_by="subjects")
    config.model.update(name="minutiae_transformer", width=128, depth=2, heads=2, mlp_width=256)
    config.model.code_width = 1024
    config.model.update(pool="mean", border_px=32)  # These apply only if model.name is set to vit.
    config.loss.update(kind="pairs", margin=0.0, scale=25.0, spread_weight=60.0)
    config.optimizer.update(kind="muon", learning_rate=6e-3, weight_decay=0.05)
    config.optimizer.update(warmup_share=0.03, decay_power=1.0, final_share=0.02)
    config.augmentation.update(rotation_deg=15.0, shift_px=6.0, scale=0.02, distortion_px=5.0)
    # Inked cards and small sensors often cut the core off.
    config.augmentation.update(lost_core_chance=0.15, lost_core_px=70.0, crop_chance=0.35)
    config.augmentation.update(drop_minutiae=0.04, jitter_px=1.0, noise=0.0)
    config.augmentation.update(reshape_fingers=0.1, reshape_px=8.0, mirrored_every=8)
    config.validation.keep_best = False
    return config
