"""Defines recipes for whole models: the data, and how each network is trained and weighted.

    fpvit recipe --config v2 --real MINEX --workdir RUN
    fpvit recipe --config v1 --real MINEX --workdir RUN
    fpvit recipe --config large --real MINEX --workdir RUN --minutes 8
    fpvit recipe --config front_end --real MINEX --workdir RUN

docs/model.md has the cost and the results of `v2`, and docs/model-v1.md those of `v1`. `large`
is for a GPU, and has run on none.
"""

from ml_collections import ConfigDict

from fpvit.configs import minutiae_net, minutiae_transformer, vit_full, vit_small


def v1() -> ConfigDict:
    """Returns the recipe that made the packaged model v1, which a CPU can run."""
    # Each network is tuned on the real prints with these settings. 0 steps turns tuning off.
    tuning = {"real_share": 0.0, "tune_steps": 60, "tune_learning_rate": 3e-4}
    recipe = {
        "front_end": 1,
        "synthetic": {
            "fingers": 10_000,
            "impressions": 2,
            "wear": 0.8,
            "seed": 1000,
            "varied": False,
            "look_alikes": False,
        },
        "held_out_share": 0.5,  # This share of the real fingers is held out, by whole subjects.
        "vit": {"weight": 0.2, "train": vit_small.get_config(), **tuning},
        "minutiae_net": {"weight": 0.8, "train": minutiae_net.get_config(), **tuning},
    }
    return ConfigDict(recipe)


def v2() -> ConfigDict:
    """Returns the recipe that made the packaged model v2, which a CPU can run."""
    recipe = {
        "front_end": 2,
        "synthetic": {
            "fingers": 3000,
            "impressions": 2,
            "wear": 0.8,
            "seed": 3000,
            "varied": True,
            "look_alikes": True,
        },
        "held_out_share": 0.5,
        "minutiae_transformer": {
            "weight": 1.0,
            "train": minutiae_transformer.get_config(),
            "real_share": 0.0625,  # This share of each batch is real prints.
            "tune_steps": 0,
            "tune_learning_rate": 3e-4,
        },
    }
    return ConfigDict(recipe)


def large() -> ConfigDict:
    """Returns a recipe with more data and larger networks, for a GPU."""
    recipe = v1()
    recipe.front_end = 2
    recipe.synthetic.fingers = 40_000
    recipe.vit.update(weight=0.35, train=vit_full.get_config(), tune_learning_rate=1e-4)
    recipe.minutiae_net.weight = 0.65
    second = recipe.minutiae_net.train
    second.update(batch_size=512, total_steps=10_000, checkpoint_every=2000, most_minutiae=64)
    second.model.update(width=384, token_width=384, depth=3, mlp_width=1024)
    return recipe


def front_end() -> ConfigDict:
    """Returns the recipe for the network of front end 2, which docs/front-end.md describes."""
    recipe = {
        "seed": 2000,
        "fingers": 400,  # This many synthetic fingers are grown.
        "held_out_share": 0.5,
        "ridges": {"steps": 10_000, "batch_size": 6, "side_px": 160, "learning_rate": 3e-3},
        "pose": {"steps": 4500, "batch_size": 16, "flows": 1500, "learning_rate": 4e-3},
        "grades": {"prints": 576},
    }
    return ConfigDict(recipe)


FRONT_END = "front_end"  # This recipe makes no model, so it is not in the table below.
MEMBERS = ("vit", "minutiae_net", "minutiae_transformer")  # These sections each train a network.
RECIPES = {"v1": v1, "v2": v2, "large": large}
