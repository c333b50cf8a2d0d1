"""Trains a small ViT Concat on pairs of prints.

    fpvit synthesize --fingers 3000 --seed 3000 --shards --out SHARDS
    fpvit train --config vit_cpu --data SHARDS --workdir RUN

One CPU core is enough for it. Use it to try a change to the ViT before you spend a pod on it. The
manual's learning curve holds only while the values here stay as they are.
"""

from ml_collections import ConfigDict

from fpvit.configs import base


def get_config() -> ConfigDict:
    """Returns the training config of the `vit_cpu` preset."""
    config = base.get_config()
    config.update(batch_size=64, total_steps=2500, checkpoint_every=250)
    config.update(most_minutiae=64, draw_by="fingers")
    config.model.update(name="vit", patch_px=20, width=96, depth=4, heads=4, mlp_width=128)
    config.model.update(border_px=32, map_cell_px=5, gated=True, rotary=True)
    config.model.update(pool="phase", code_width=1024)
    config.loss.update(kind="pairs", margin=0.0, scale=20.0)
    config.optimizer.update(kind="muon", learning_rate=6e-3, weight_decay=0.05)
    config.optimizer.update(warmup_share=0.03, decay_power=1.0, final_share=0.02)
    config.augmentation.update(rotation_deg=15.0, shift_px=12.0, scale=0.02, distortion_px=5.0)
    config.augmentation.update(lost_core_chance=0.05, crop_chance=0.25)
    config.augmentation.update(drop_minutiae=0.04, jitter_px=1.0, noise=0.0)
    config.augmentation.update(reshape_fingers=0.1, reshape_px=8.0)
    config.validation.keep_best = False
    return config
