"""Defines the recipes of whole models and of front end 2, and how `adapt` tunes a network.

    fpvit recipe --config v3 --real MINEX --workdir RUN
    fpvit recipe --config front_end --real MINEX --workdir RUN

A CPU is enough for each. Those of v2 and of the front end repeat how the packaged weights were
made, but with today's synthetic prints, so they give other weights.
"""

from ml_collections import ConfigDict

from fpvit.configs import base, minutiae_transformer, vit1
from fpvit.configs import v3 as v3_preset


def of_model(train: ConfigDict) -> ConfigDict:
    """Returns the recipe of a preset, in which real prints only set the thresholds."""
    recipe = {
        "front_end": 2,
        "synthetic": {
            "fingers": 50_500,  # The presets hold 500 of them out.
            "impressions": 2,
            "wear": 0.8,
            "seed": 5000,
            "varied": True,
            "look_alikes": True,
            "places": True,
        },
        "held_out_share": 1.0,  # This share of the real fingers is held out, by whole subjects.
        "upper_limit": True,  # The thresholds then allow for how few those subjects are.
        train.model.name: {
            "train": train,
            "real_share": 0.0,  # This share of each batch is real prints.
            "tune_steps": 0,  # This many further steps end the training.
            "tune_real_share": 1.0,  # This share of their batches is real prints.
            "tune_learning_rate": 3e-4,
        },
    }
    return ConfigDict(recipe)


def v2() -> ConfigDict:
    """Returns the recipe of the packaged model v2."""
    recipe = of_model(minutiae_transformer.get_config())
    recipe.synthetic.update(fingers=3000, seed=3000, places=False)
    recipe.held_out_share, recipe.minutiae_transformer.real_share = 0.5, 0.0625
    return recipe


def v3() -> ConfigDict:
    """Returns the recipe of the packaged model v3.

    The real prints come last and stay a small share, or the network would learn them by heart.
    """
    recipe = of_model(v3_preset.get_config())
    recipe.held_out_share = 0.5
    recipe.minutiae_transformer.update(
        tune_steps=400, tune_real_share=0.25, tune_learning_rate=5e-4
    )
    return recipe


def front_end() -> ConfigDict:
    """Returns the recipe for the network of front end 2."""
    recipe = {
        "seed": 2000,
        "fingers": 400,  # This many synthetic fingers are grown.
        "held_out_share": 0.5,
        "ridges": {"steps": 10_000, "batch_size": 6, "side_px": 160, "learning_rate": 3e-3},
        "pose": {"steps": 4500, "batch_size": 16, "flows": 1500, "learning_rate": 4e-3},
        "grades": {"prints": 576},
    }
    return ConfigDict(recipe)


def adaptation(network: str) -> ConfigDict:
    """Returns the config with which `adapt` tunes a network on a few hundred prints.

    The values are fixed beforehand, since tuning them on the held-out prints would flatter the
    result. The loss is on pairs, because a new classifier would start from random weights, and its
    gradients would undo what the network has learnt.
    """
    config = minutiae_transformer.get_config() if network == "minutiae_transformer" else on_pairs()
    if network == "minutiae_net":  # The second network of v1 was trained with these values.
        config.most_minutiae, config.loss.scale = 56, 25.0
        config.augmentation.update(rotation_deg=15.0, crop_chance=0.35)
        config.augmentation.update(lost_core_chance=0.15, lost_core_px=70.0)
    config.update(batch_size=64, total_steps=100, draw_by="fingers")
    config.update(log_every=25, checkpoint_every=25, keep_checkpoints=2)
    config.optimizer.update(learning_rate=3e-4, warmup_share=0.1)
    return config


def on_pairs() -> ConfigDict:
    """Returns a loss on pairs, an optimiser and a mild augmentation that suit any short run."""
    config = base.get_config()
    config.loss.update(kind="pairs", margin=0.0, scale=20.0)
    config.optimizer.update(kind="muon", learning_rate=3e-3, weight_decay=0.05)
    config.optimizer.update(warmup_share=0.03, decay_power=1.0, final_share=0.02)
    config.augmentation.update(rotation_deg=10.0, shift_px=6.0, scale=0.02, distortion_px=3.0)
    config.augmentation.update(lost_core_chance=0.05, crop_chance=0.25, reshape_fingers=0.1)
    config.augmentation.update(drop_minutiae=0.04, jitter_px=1.0, noise=0.0)
    config.validation.keep_best = False
    return config


RECIPES = {
    "v2": v2,
    "v3": v3,
    "vit1": lambda: of_model(vit1.get_config()),
}
FRONT_END = "front_end"  # This recipe makes no model, so it is not in the table above.
REMOVED = ("v1", "default", "large")  # Earlier releases had these recipes.
