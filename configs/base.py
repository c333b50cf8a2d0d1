"""Defines every key of a training config, with its default. docs/config.md explains the keys.

A config file or a stored run that leaves a key out gets the value here, so these values never
change, and a new key's default must give the behaviour from before it existed.
"""

from collections.abc import Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict

from fpvit.base.errors import convert
from fpvit.data.augmentation import AUGMENTATIONS
from fpvit.networks.losses import LOSSES
from fpvit.networks.table import NETWORKS


def get_config() -> ConfigDict:
    """Returns the defaults, locked so that a mistyped key is an error."""
    # The built-in networks share one section, so that a preset can be run with any of them.
    # The first network that has a key gives its default, so that a later one cannot change it.
    model: dict[str, object] = {}
    for name in NETWORKS.built_in:
        model = NETWORKS.defaults(name) | model
    config = {
        "seed": 0,
        "batch_size": 256,  # This is the total over all devices.
        "epochs": 75.0,
        "total_steps": 0,  # If this is above 0, it takes the place of `epochs`.
        "precision": "auto",  # The other choices are float32 and bfloat16.
        "attention": "auto",  # The other choices are xla and cudnn.
        "resampling": "auto",  # The other choices are gather and matmul.
        # Groups of `fsdp` devices share one copy of the weights. 1 gives plain data parallelism,
        # and 0 shards the weights over all devices.
        "mesh": {"fsdp": 1},
        "accumulation_steps": 1,  # A batch is run in this many parts, to save memory.
        "remat": False,  # True recomputes each block in the backward pass, to save memory.
        "log_every": 50,
        "checkpoint_every": 1000,  # Each checkpoint is also validated.
        # A run also saves after this long without a save. 0 turns that off.
        "checkpoint_minutes": 10.0,
        "keep_checkpoints": 3,
        # These two keys change how fast batches arrive, and never what they hold.
        "input": {
            # Each host reads with this many processes. -1 is automatic, and 0 starts none.
            "workers": -1,
            # "auto" keeps the prints in memory if they fit. The other choices are memory and none.
            "cache": "auto",
        },
        # If this is above 0, training keeps only this many of each print's best minutiae.
        "most_minutiae": 0,
        # If this is above 0, training uses only this many fingers of each data set: the first by
        # name among those that are not held out.
        "most_fingers": 0,
        # With a loss on pairs, a batch can be drawn by "prints", by "fingers", which repeats no
        # finger, or by "subjects", which also takes two fingers of a subject together. "auto" is
        # "fingers" for pairs from several data sets, and otherwise "prints".
        "draw_by": "auto",
        "model": {"name": "vit", **model},
        "loss": LOSSES.defaults("softmax"),
        # With a loss on pairs, each of these weights adds a loss on the network's tokens.
        "teaching": {
            "mate_weight": 0.0,
            "field_weight": 0.0,
            "teacher_weight": 0.0,
            "teacher": "v2",
        },
        "optimizer": {
            "kind": "adamw",  # The other choice is muon.
            "learning_rate": 1e-4,
            "final_share": 0.1,  # The learning rate decays to this share of its peak.
            "decay_power": 3.0,
            # The decay takes at most this share of the steps, at their end. Between the warm-up and
            # the decay, the rate stays at its peak.
            "decay_share": 1.0,
            "warmup_share": 0.02,  # The warm-up takes this share of the steps.
            "warmup_steps": 0,  # If this is above 0, it takes the place of `warmup_share`.
            # `train` adds STEP/LENGTH when a run is made longer, at that step and from that length.
            "extensions": "",
            "weight_decay": 2e-5,
            "clip_norm": 1.0,  # 0 turns clipping off.
            "average_decay": 0.0,  # Above 0, the model is a moving average of the weights.
        },
        "augmentation": {
            "rotation_deg": 25.0,
            "shift_px": 24.0,
            "scale": 0.05,
            "distortion_px": 0.0,
            "lost_core_chance": 0.0,
            "lost_core_px": 40.0,
            "crop_chance": 0.12,
            "halve_chance": 0.0,
            "drop_minutiae": 0.1,
            "jitter_px": 1.5,
            "reshape_fingers": 0.0,
            "reshape_px": 0.0,
            "mirrored_every": 0,
            "contrast": 0.2,
            "noise": 0.3,
        },
        "validation": {
            "share": 0.1,
            "max_fingers": 500,
            "seed": 0,  # In a stored run that lacks this key, `seed` chose the held-out fingers.
            "keep_best": True,
            # The mean EER of these --validate sets, or of "all", chooses the model.
            "best_by": "",
        },
        # These keys apply with --fold. The shares are of the subjects, and were inferred from the
        # paper's pair counts.
        "folds": {"count": 5, "seed": 0, "test_share": 0.1, "validation_share": 0.1},
    }
    return ConfigDict(config).lock()


def defaults_for(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every key that goes with the network, loss and augmentations that `values` name.

    Both `values` and the result have dotted keys, such as "model.name".
    """
    defaults = get_config().to_dict()
    network, loss = _network_and_loss(values)
    if network not in NETWORKS.built_in:
        defaults["model"] = {"name": network, **NETWORKS.defaults(network)}
    defaults["loss"] = LOSSES.defaults(loss)
    for key in values:
        section, name, *rest = *key.split("."), ""
        if section == "augmentation" and name not in defaults[section] and len(rest) > 1:
            defaults[section][name] = AUGMENTATIONS.defaults(name)
    return traverse_util.flatten_dict(defaults, sep=".")


def own_keys(values: Mapping[str, Any]) -> set[str]:
    """Returns the dotted keys that belong to a user's own network, loss or augmentations."""
    network, loss = _network_and_loss(values)
    return {
        *(f"model.{key}" for key in NETWORKS.own_keys(network)),
        *(f"loss.{key}" for key in LOSSES.own_keys(loss)),
        *(key for key in values if key.startswith("augmentation.") and key.count(".") > 1),
    }


def built_in_defaults(config: ConfigDict) -> dict[str, Any]:
    """Returns the default of each key of a config, except for the keys of a user's own classes."""
    values = traverse_util.flatten_dict(config.to_dict(), sep=".")
    own = own_keys(values)
    return {key: value for key, value in defaults_for(values).items() if key not in own}


def _network_and_loss(values: Mapping[str, Any]) -> tuple[str, str]:
    defaults = get_config()
    network = convert("model.name", values.get("model.name", defaults.model.name), str)
    return network, convert("loss.kind", values.get("loss.kind", defaults.loss.kind), str)
