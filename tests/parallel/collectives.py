"""Prints, as JSON, what the devices exchange in a step compiled for 64 of them.

python -m tests.parallel.collectives vit_concat '{"mesh.fsdp": 8}'
"""

import json
import math
import re
import sys

import jax

import fpvit
from fpvit.parallel.mesh import make_mesh
from fpvit.training.cost import abstract_batch
from fpvit.training.step import Trainer

DEVICES, FINGERS = 64, 35_000  # PrintsGAN has so many.
_KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-\\w+|send|recv"


def exchanged(program):
    """The shapes of the results of each kind of collective."""
    found = {}
    for results, kind in re.findall(rf" = (.*?) ({_KINDS})(?:-start)?\(", program):
        for shape in re.findall(r"\w+\[([\d,]*)\]", results):
            found.setdefault(kind, []).append([int(side) for side in shape.split(",") if side])
    return found


def values_in(shapes):
    return sum(map(math.prod, shapes))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    config = fpvit.load_config(sys.argv[1], json.loads(sys.argv[2]))
    trainer = Trainer(config, fpvit.CanvasSettings(), FINGERS, 100, make_mesh())
    state = trainer.abstract_state()
    lowered = trainer.step.lower(state, abstract_batch(trainer, 128))
    program = lowered.compile({"xla_backend_optimization_level": 0}).as_text()
    weights = [leaf.shape for leaf in jax.tree.leaves(state.params)]
    json.dump({"weights": weights, "exchanged": exchanged(program)}, sys.stdout)
