"""Time and peak memory of evaluating all pairs: python -m tests.benchmarks.pairs COUNT [WIDTH]"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import fpvit


def peak_mib():
    """Linux's figure for this program alone; getrusage would count the parent's memory too."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def clustered(count, width=384):
    """Unit vectors, ten to a finger, and their fingers."""
    rng = np.random.default_rng(0)
    fingers = np.arange(count) // 10
    embeddings = 2.5 * rng.standard_normal((count, width), np.float32)
    embeddings += rng.standard_normal((count // 10 + 1, width), np.float32)[fingers]
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings, fingers


def main(count, width=384):
    embeddings, fingers = clustered(count, width)
    started = time.perf_counter()
    metrics = fpvit.evaluate_embeddings(embeddings, fingers).metrics()
    print(
        json.dumps(
            {"seconds": round(time.perf_counter() - started, 1), "peak_mib": peak_mib(), **metrics}
        )
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
