"""How many prints a second one thread reads into training batches.

taskset -c 0 python -m tests.benchmarks.reading SHARDS
"""

import sys
import time

import numpy as np

from fpvit.data.batches import Batches
from fpvit.data.shards import Shards

if __name__ == "__main__":
    shards = Shards(sys.argv[1])
    positions = np.resize(np.arange(len(shards)), 100_000)  # Grain shuffles few prints slowly.
    batches = Batches(shards, positions, 64, 0, ["image", "minutiae"])
    batches.at(0)
    start = time.perf_counter()
    for step in range(50):
        batches.at(step)
    print(f"{50 * 64 / (time.perf_counter() - start):,.0f} prints a second")
