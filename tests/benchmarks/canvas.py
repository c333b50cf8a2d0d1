"""CPU time from an image file to its canvas: python -m tests.benchmarks.canvas DATA"""

import statistics
import sys
import time
from pathlib import Path

import threadpoolctl

import fpvit
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.sources import canvas_of
from tests.support import FVC_SETS


def mean_ms(folder):
    sources = [entry.source for entry in list_prints(folder, ListingOptions()).entries]
    canvas_of(sources[0], fpvit.CanvasSettings(front_end=1))
    started = time.process_time()
    for source in sources:
        canvas_of(source, fpvit.CanvasSettings(front_end=1))
    return 1000 * (time.process_time() - started) / len(sources)


if __name__ == "__main__":
    with threadpoolctl.threadpool_limits(1):
        times = {name: mean_ms(Path(sys.argv[1], "fvc", name)) for name in FVC_SETS}
    for name, ms in (times | {"mean": statistics.mean(times.values())}).items():
        print(f"{name:15}{ms:5.0f} ms")
