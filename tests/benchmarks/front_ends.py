"""Compares the front ends under the local matcher: python -m tests.benchmarks.front_ends DATA

Further arguments name the sets to measure, such as fcj2020. Each row also gives the figures of
v1's network on those canvases. A refused print counts as a failure in every pair, unless the
last argument is --allow-unusable.
"""

import dataclasses
import sys
import time
from pathlib import Path

import numpy as np

from fpvit.front_ends.sources import make_canvases
from fpvit.inference.model import load_model
from fpvit.prints.canvas import CanvasSettings
from tests.benchmarks.accuracy import entries_of, figures, matrices
from tests.support import FVC_SETS


def measure(real_data, name, front_end, allow_unusable=False):
    """EER and TAR at FAR 0.1% in percent for each scoring, the refusals, and CPU ms a print."""
    entries, canvas = entries_of(real_data, name), CanvasSettings(front_end=front_end)
    started = time.process_time()
    sources = [dataclasses.replace(e.source, allow_unusable=allow_unusable) for e in entries]
    parts = [made.product for made in make_canvases(sources, canvas, workers=1)]
    result = {"ms": 1000 * (time.process_time() - started) / len(entries)}
    result["refused"] = sum(one is None for one in parts)
    fingers = np.array([entry.label.finger for entry in entries])
    first, second = np.triu_indices(len(entries), 1)
    model = dataclasses.replace(load_model("v1"), canvas=canvas)
    for scoring, scores in matrices(model, parts).items():
        result[scoring] = figures(scores[first, second], fingers[first] == fingers[second])
    return result


if __name__ == "__main__":
    print("set | front end | minutiae | v1's network | both | refused | CPU ms")
    names = [name for name in sys.argv[2:] if name != "--allow-unusable"]
    for front_end in (1, 2):
        rows = {}
        for name in names or (*FVC_SETS, "minex", "fcj2020"):
            rows[name] = measure(Path(sys.argv[1]), name, front_end, "--allow-unusable" in sys.argv)
        if fvc := [row for name, row in rows.items() if name in FVC_SETS]:
            rows["FVC mean"] = {key: np.mean([row[key] for row in fvc], axis=0) for key in fvc[0]}
        for name, row in rows.items():
            rates = ("{:.2f} / {:.1f}".format(*row[s]) for s in ("minutiae", "embedding", "rerank"))
            print(name, front_end, *rates, f"{row['refused']:g}", f"{row['ms']:.0f}", sep=" | ")
