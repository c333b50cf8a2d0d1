"""Prints, as JSON, what the devices exchange in a step compiled for 64 of them.

python -m tests.training.collectives vit_concat '{"mesh.fsdp": 8}'
"""

import json
import math
import sys

import jax

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.training.dry_run import collectives_in, partitioned_step
from fpvit.training.step import Trainer

DEVICES, FINGERS = 64, 35_000  # PrintsGAN has so many.


def values_in(shapes):
    return sum(map(math.prod, shapes))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    config = fpvit.load_config(sys.argv[1], json.loads(sys.argv[2]))
    trainer = Trainer(config, fpvit.CanvasSettings(), FINGERS, 100, make_mesh())
    state = trainer.abstract_state()
    weights = [leaf.shape for leaf in jax.tree.leaves(state.params)]
    json.dump(
        {"weights": weights, "exchanged": collectives_in(partitioned_step(trainer, 128))},
        sys.stdout,
    )
