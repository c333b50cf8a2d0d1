"""Defines every key of a training config, with its default. docs/config.md explains the keys.

A config file or a stored run that leaves a key out gets the value here, so these values never
change, and a new key's default must give the behaviour from before it existed.
"""

from ml_collections import ConfigDict

from fpvit.networks.losses import LOSSES
from fpvit.networks.table import NETWORKS


def get_config() -> ConfigDict:
    """Returns the defaults, locked so that a mistyped key is an error."""
    # The built-in networks share one section, so that a preset can be run with any of them.
    model = {
        key: value for name in NETWORKS.built_in for key, value in NETWORKS.defaults(name).items()
    }
    config = {
        "seed": 0,
        "batch_size": 256,  # Over all devices.
        "epochs": 75.0,
        "total_steps": 0,  # Takes the place of `epochs` when above 0.
        "precision": "auto",  # Or float32, bfloat16.
        "attention": "auto",  # Or xla, cudnn.
        "resampling": "auto",  # Or gather, matmul.
        # Groups of `fsdp` devices share one copy of the weights: 1 is data parallel, 0 is all.
        "mesh": {"fsdp": 1},
        "accumulation_steps": 1,  # A batch is run in so many parts, to save memory.
        "remat": False,  # Computes each block again in the backward pass, to save memory.
        "log_every": 50,
        "checkpoint_every": 1000,  # Each checkpoint is also validated.
        "checkpoint_minutes": 10.0,  # A run also saves after so long without a save. 0 is never.
        "keep_checkpoints": 3,
        # These two change how fast batches come, and never what they hold.
        "input": {
            "workers": -1,  # Processes that read for each host. -1 is automatic, and 0 is none.
            "cache": "auto",  # Or memory, none. "auto" keeps the prints in memory if they fit.
        },
        "most_minutiae": 0,  # Above 0, only so many of each print's best are augmented.
        "model": {"name": "vit", **model},
        "loss": LOSSES.defaults("softmax"),
        "optimizer": {
            "kind": "adamw",  # Or muon.
            "learning_rate": 1e-4,
            "final_share": 0.1,  # Of the learning rate, at the last step.
            "decay_power": 3.0,
            "warmup_share": 0.02,  # Of the steps.
            "weight_decay": 2e-5,
            "clip_norm": 1.0,  # 0 turns clipping off.
        },
        "augmentation": {
            "rotation_deg": 25.0,
            "shift_px": 24.0,
            "scale": 0.05,
            "distortion_px": 0.0,
            "lost_core_chance": 0.0,
            "lost_core_px": 40.0,
            "crop_chance": 0.12,
            "drop_minutiae": 0.1,
            "jitter_px": 1.5,
            "reshape_fingers": 0.0,
            "contrast": 0.2,
            "noise": 0.3,
        },
        "validation": {"share": 0.1, "max_fingers": 500, "keep_best": True},
        # With --fold. The shares are of the subjects; the paper's pair counts point to these.
        "folds": {"count": 5, "seed": 0, "test_share": 0.1, "validation_share": 0.1},
    }
    return ConfigDict(config).lock()
