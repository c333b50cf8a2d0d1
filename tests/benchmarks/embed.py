"""Time and peak memory of embedding a folder: python -m tests.benchmarks.embed COUNT"""

import sys
import tempfile
import time
from pathlib import Path

import fpvit
from tests.benchmarks.pairs import peak_mib
from tests.benchmarks.prepare import linked_set

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prints, embedder = linked_set(Path(scratch), int(sys.argv[1])), fpvit.load("latest")
        started = time.perf_counter()
        count, spent_s = len(embedder.embed(prints).names), time.perf_counter() - started
    print(f"{count / spent_s:.1f} prints a second, peak {peak_mib()} MiB")
