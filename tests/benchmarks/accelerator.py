"""Times training, embedding and scoring on a GPU: python -m tests.benchmarks.accelerator [NAME...]

It makes its own prints. Show it one GPU, as with CUDA_VISIBLE_DEVICES=0. Only `pytorch` needs more
than the extras "cuda" and "test". The exit status is 1 if a figure is below that wanted of an H100.
"""

import argparse
import logging
import os
import sys

import jax
import numpy as np

import fpvit
from fpvit.base.mesh import by_rows, make_mesh
from fpvit.prints.canvas import stack
from fpvit.training.step import Trainer
from tests.benchmarks.pairs import clustered
from tests.benchmarks.run import measure
from tests.benchmarks.timing import seconds
from tests.support import canvas_parts, impression

STEPS = 10  # As in a run, the host hands over several steps without waiting for each.


def train(scale):
    """Prints a second in steps of `vit_concat`, with augmentation and without reading."""
    mesh, size = make_mesh(jax.devices()[:1]), max(1, round(256 * scale))
    config = fpvit.load_config("vit_concat", {"batch_size": size})
    trainer = Trainer(config, fpvit.CanvasSettings(), 1000, 10_000, mesh)
    batch = stack([canvas_parts(number % 16) for number in range(size)], trainer.parts)
    batch = jax.device_put(batch | {"finger": np.arange(size, dtype=np.int32)}, by_rows(mesh))
    state = trainer.new_state()

    def steps():
        nonlocal state
        for _ in range(STEPS):
            state, metrics = trainer.step(state, batch)
        assert np.isfinite(metrics["loss"])

    return rate(STEPS * size, steps)


def pytorch(scale):
    """The speed of such steps, as a multiple of that of PyTorch's fastest mode."""
    return measure("train", scale, rounds=5)["ratio"]


def embed(scale):
    """Prints a second from pixels in memory to the vectors of the default model."""
    embedder, count = fpvit.load(), max(2, round(8192 * scale))
    images = [np.asarray(impression(number % 16).image) for number in range(count)]
    return rate(count, lambda: embedder(images, ppi=500, allow_unusable=True))


def compare(scale):
    """Pairs a second in a whole evaluation of embeddings, which scores some pairs several times."""
    embeddings, fingers = clustered(count := max(100, round(100_000 * scale)))
    pairs = count * (count - 1) // 2
    return rate(pairs, lambda: fpvit.evaluate_embeddings(embeddings, fingers).roc.eer)


WANTED = {train: 10_000, pytorch: 1.2, embed: 5000, compare: 1e9}


def rate(work, function):
    function()  # This compiles.
    return work / seconds(function)


def main():
    by_name = {benchmark.__name__: benchmark for benchmark in WANTED}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(by_name)}")
    parser.add_argument("--scale", type=float, default=1, help="of the sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"there is no benchmark {min(unknown)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    logging.getLogger("fpvit").setLevel(logging.ERROR)
    print(f"On {jax.device_count()} x {jax.devices()[0].device_kind}:")
    status = 0
    for benchmark in map(by_name.get, options.names or by_name):
        figure, wanted = benchmark(options.scale), WANTED[benchmark]
        print(f"{benchmark.__name__:8}{figure:18,.2f}, or {figure / wanted:.0%} of {wanted:,}")
        status |= figure < wanted
    return int(status)


if __name__ == "__main__":
    sys.exit(main())
