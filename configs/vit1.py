"""Trains the network of the packaged model vit1, which is a ViT Concat."""

from ml_collections import ConfigDict

from fpvit.configs import vit_cpu


def get_config() -> ConfigDict:
    """Returns the training config of the `vit1` preset."""
    config = vit_cpu.get_config()
    config.update(total_steps=60_000, checkpoint_every=2000, most_minutiae=48)
    config.model.update(width=160, depth=5, heads=4, mlp_width=320, pool="bands")
    config.loss.spread_weight = 5.0
    config.teaching.update(mate_weight=1.0, field_weight=2.0, teacher_weight=4.0)
    config.optimizer.update(learning_rate=3e-3, warmup_steps=100, decay_share=0.3)
    config.optimizer.average_decay = 0.998
    return config
