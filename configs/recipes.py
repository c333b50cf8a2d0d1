"""Recipes for whole models: the data, and how each network is trained, tuned and weighted.

    fpvit recipe --config default --real MINEX --workdir RUN
    fpvit recipe --config large --real MINEX --workdir RUN --minutes 8

docs/model.md has the cost and the results of `default`. `large` is for a GPU, and has run on none.
"""

import copy
from typing import Any

from ml_collections import ConfigDict

from fpvit.configs import minutiae_net, vit_full, vit_small


def _member(train: ConfigDict, weight: float, tune_steps: int) -> dict[str, Any]:
    tune = copy.deepcopy(train)
    tune.total_steps = tune_steps  # 0 leaves tuning out.
    tune.optimizer.learning_rate = train.optimizer.learning_rate / 10
    tune.validation.share = 0.0  # The recipe holds its own real fingers out.
    return {"weight": weight, "train": train, "tune": tune}


def default() -> ConfigDict:
    recipe = {
        "synthetic": {"fingers": 10_000, "impressions": 2, "wear": 0.8, "seed": 1000},
        "held_out_share": 0.5,  # Of the real fingers, by whole subjects.
        "vit": _member(vit_small.get_config(), 0.2, 100),
        "minutiae_net": _member(minutiae_net.get_config(), 0.8, 100),
    }
    return ConfigDict(recipe)


def large() -> ConfigDict:
    recipe = default()
    recipe.synthetic.fingers = 40_000
    recipe.vit = _member(vit_full.get_config(), 0.4, 100)
    second = minutiae_net.get_config()
    second.update(batch_size=512, total_steps=10_000, checkpoint_every=2000)
    second.model.update(width=384, token_width=384, depth=3, mlp_width=1024)
    recipe.minutiae_net = _member(second, 0.6, 100)
    return recipe


RECIPES = {"default": default, "large": large}
