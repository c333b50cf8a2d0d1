"""Measures how many prints a second reach a device as batches for `vit_concat`, by each route.

    python -m tests.benchmarks.reading SHARDS

The training process and its workers together are held to as many cores as there are workers, and
to one core for the route through memory. The device is the CPU. Linux only.
"""

import contextlib
import os
import sys
import time

import jax
import numpy as np
import psutil

from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches, Route
from fpvit.data.dataset import Dataset

BATCH_SIZE, PARTS = 256, ("image", "minutiae")
WARM_UP_STEPS, SECONDS = 24, 5
ROUTES = {"one worker": Route(1), "two workers": Route(2), "memory": Route(in_memory=True)}


def hold_to(cores):
    """Threads and workers that start later inherit the limit."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):  # The thread has just ended.
            os.sched_setaffinity(thread.id, cores)


def cpu_seconds():
    return sum(sum(p.cpu_times()[:2]) for p in [psutil.Process(), *psutil.Process().children()])


def measure(batches, route, warm_up_steps, mesh):
    """Returns the prints a second by the clock, and by the CPU time of all the processes."""
    with batches.stream(0, 10**6, mesh, route) as stream:
        for _ in range(warm_up_steps):
            next(stream)
        prints, start, used = 0, time.perf_counter(), cpu_seconds()
        while time.perf_counter() - start < SECONDS:
            jax.block_until_ready(next(stream))
            prints += BATCH_SIZE
        return prints / (time.perf_counter() - start), prints / (cpu_seconds() - used)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    shards, cores, figures = Dataset(sys.argv[1]), sorted(os.sched_getaffinity(0)), {}
    batches, mesh = Batches(shards, np.arange(len(shards)), BATCH_SIZE, 0, PARTS), make_mesh()
    for name, route in ROUTES.items():
        hold_to(cores[: max(1, route.workers)])
        filling_steps = route.in_memory * len(shards) // BATCH_SIZE
        figures[name] = measure(batches, route, WARM_UP_STEPS + filling_steps, mesh)
    print(" " * 20 + "".join(f"{name:>14}" for name in figures))
    for row, title in enumerate(("prints a second", "prints a CPU-second")):
        print(f"{title:20}" + "".join(f"{pair[row]:14,.0f}" for pair in figures.values()))
    print(f"Two workers give {figures['two workers'][0] / figures['one worker'][0]:.2f} times one.")
