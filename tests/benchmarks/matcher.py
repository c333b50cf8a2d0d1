"""The local matcher's speed: taskset -c 0 python -m tests.benchmarks.matcher FOLDER_OF_REAL_DATA

Every pair of the 480 FVC prints, from templates to scores, after a pass that compiles.
"""

import sys
import time
from pathlib import Path

import numpy as np

from fpvit import CanvasSettings
from fpvit.matching.local_features import LocalFeatures, match_all
from fpvit.parallel.mesh import make_mesh
from tests.benchmarks.accuracy import canvases_of, sources_of
from tests.support import FVC_SETS

if __name__ == "__main__":
    parts = canvases_of([s for name in FVC_SETS for s in sources_of(Path(sys.argv[1]), name)])
    templates, seconds = LocalFeatures.of(parts, CanvasSettings()), []
    for _ in range(4):
        started = time.perf_counter()
        match_all(templates, make_mesh())
        seconds.append(time.perf_counter() - started)
    print(f"{480 * 479 / 2 / np.median(seconds[1:]):,.0f} pairs a second")
