"""Trains the recommended ViT Concat in the paper's size.

    fpvit synthesize --fingers 500000 --shards --places --out SHARDS
    fpvit train --config vit_pod --data SHARDS --workdir RUN

It is for a TPU pod or several GPUs, and has not been run on either. It is `vit1` with a larger
network, larger batches and more steps. Those draw each of these prints about as often as `vit1`
does its own. With --dry-run, `synthesize` gives their time and storage.
"""

from ml_collections import ConfigDict

from fpvit.configs import vit1


def get_config() -> ConfigDict:
    """Returns the training config of the `vit_pod` preset."""
    config = vit1.get_config()
    config.update(batch_size=1024, total_steps=20_000, checkpoint_every=1000, most_minutiae=0)
    # A gated MLP of 1,024 has as many weights as the paper's plain one of 1,536.
    config.model.update(width=384, depth=12, heads=6, mlp_width=1024)
    config.model.update(patch_px=16, map_cell_px=4, border_px=0)
    config.optimizer.learning_rate = 1.5e-3  # docs/paper.md derives this from smaller runs.
    config.optimizer.warmup_share = 0.03
    return config
