"""Trains the network of the packaged model vit1, which is a ViT Concat.

    fpvit synthesize --fingers 50500 --seed 5000 --shards --places --out SHARDS
    fpvit train --config vit1 --data SHARDS --workdir RUN

It takes about eight hours on one CPU core. With --init-from vit1, it fine-tunes that model.
`fpvit recipe --config vit1` runs the same two steps, and sets thresholds.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit_cpu


def get_config() -> ConfigDict:
    """Returns the training config of the `vit1` preset."""
    config = vit_cpu.get_config()
    config.update(total_steps=34_000, checkpoint_every=2000, most_minutiae=48)
    config.model.update(width=192, depth=6, heads=4, mlp_width=384, pool="bands")
    config.loss.spread_weight = 5.0
    config.teaching.update(mate_weight=1.0, field_weight=2.0, teacher_weight=4.0)
    config.optimizer.update(learning_rate=1.5e-3, warmup_share=100 / 34_000, decay_share=0.3)
    config.optimizer.average_decay = 0.998
    return config
