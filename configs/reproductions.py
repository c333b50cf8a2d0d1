"""Configures the paper's whole experiment: its data, its four networks and their one recipe.

    fpvit reproduce --config paper --pretrain PRINTSGAN --finetune SD302 --workdir RUN
    fpvit reproduce --config small --finetune MINEX --workdir RUN

`paper` is for TPUs and GPUs, has run on none, and defines every key. docs/paper.md has the
cost and the results of `small`.
"""

from typing import Any

from ml_collections import ConfigDict

from fpvit.configs import deepprint, recipes, resnet50, vit, vit_concat

NETWORKS = {"vit": vit, "vit_concat": vit_concat, "resnet50": resnet50, "deepprint": deepprint}
_BY_STAGE = ("epochs", "total_steps", "checkpoint_every")


def paper() -> ConfigDict:
    """Returns the experiment at the paper's full size."""
    length = {"epochs": 75.0, "total_steps": 0}
    config = {
        "seed": 0,  # The seed draws the folds, and chooses who is enrolled for search.
        "canvas": {"window_px": 512, "size_px": 224},  # SD 302's rolled prints are large.
        # These prints are made if --pretrain is not given. PrintsGAN has the same number.
        "synthetic": {"fingers": 35_000, "impressions": 15, "wear": 0.8, "seed": 1000},
        "train": _recipe(vit_concat.get_config()),
        "pretrain": length
        | {"checkpoint_every": 5000, "validation_share": 0.01, "test_share": 0.02},
        "finetune": length
        | {"checkpoint_every": 500, "validation_share": 0.1, "test_share": 0.1, "folds": 5},
        "models": {name: preset.get_config().model.to_dict() for name, preset in NETWORKS.items()},
        # A value above 0 replaces the shared one, for a network that does not fit in memory or
        # diverges.
        "own": {name: {"batch_size": 0, "learning_rate": 0.0} for name in NETWORKS},
        "report": {"fars": "0.001,0.0001", "saliency_prints": 64},
    }
    return ConfigDict(config)


def small() -> ConfigDict:
    """Returns the same experiment with small networks and short runs, for a CPU."""
    config = paper()
    config.canvas.update(window_px=336, size_px=112)
    config.synthetic.update(fingers=1000, impressions=4)
    config.train.update(_recipe(recipes.on_pairs()), batch_size=32, most_minutiae=56)
    config.train.update(log_every=20, keep_checkpoints=1)
    config.pretrain.update(
        total_steps=1000, checkpoint_every=250, validation_share=0.04, test_share=0.06
    )
    config.finetune.update(
        total_steps=40, checkpoint_every=20, validation_share=0.2, test_share=0.2
    )
    for name in ("vit", "vit_concat"):
        config.models[name].update(width=96, depth=3, heads=2, mlp_width=192, pool="mean")
    config.models.resnet50.update(width=96, stages="1,1,1,1", channels=12)
    config.models.deepprint.update(width=96, stages="1,1,1,1", channels=8, map_px=28)
    config.report.update(fars="0.01", saliency_prints=12)
    return config


def _recipe(preset: ConfigDict) -> dict[str, Any]:
    """Returns the keys of a training preset that all networks and both stages share."""
    others = ("model", "validation", "folds", *_BY_STAGE)
    return {key: value for key, value in preset.to_dict().items() if key not in others}


REPRODUCTIONS = {"paper": paper, "small": small}
