"""Accuracy through an exported raw ONNX graph: python -m tests.benchmarks.raw_graph DATA

The model is the default one's ViT. Cells are EER / TAR at FAR 0.1%, as the mean of the six sets.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import fpvit
from fpvit.exporting.preprocessing import joined, raw_inputs
from fpvit.front_ends.v1.drawing import window_corner
from fpvit.inputs.sources import load_print
from tests.benchmarks.accuracy import FIRST, SECOND, figures, sources_of
from tests.support import FVC_SETS

CANVAS = fpvit.CanvasSettings()
SIDE = CANVAS.window_px


def around(x, y):
    return round(x - SIDE / 2), round(y - SIDE / 2)


CENTRES = {
    "fpvit's core": lambda print_, found: window_corner(print_, CANVAS),
    "the mean of the minutiae": lambda print_, found: around(found.x_px.mean(), found.y_px.mean()),
    "the middle of the scan": lambda print_, found: around(*np.array(print_.grey.shape[::-1]) / 2),
}


def main(data, folder):
    graph = fpvit.export(folder / "raw.onnx", format="onnx", raw=True, member=1)
    session = onnxruntime.InferenceSession(graph)
    whole = fpvit.load(fpvit.export(folder / "vit", format="bundle", member=1))
    for origin in ("fpvit", "NBIS"):
        found = {}
        for name in FVC_SETS:
            own = {"minutiae": data / "peers/nbis_xyt" / name, "minutiae_format": "xyt"}
            own = own if origin == "NBIS" else {}
            sources = sources_of(data, name, **own)
            loaded = list(map(load_print, sources))
            streamed = whole.stream([source.path for source in sources], ppi=sources[0].ppi, **own)
            nothing = np.zeros(whole.width)  # As the graph gives for a print that it cannot use.
            vectors = {
                "no graph": np.array([nothing if s.failure else s.embedding for s in streamed])
            }
            for centre, corner in CENTRES.items():
                rows = [raw_inputs(p.grey, m, *corner(p, m), SIDE) for p, m in loaded]
                vectors[f"centred on {centre}"] = session.run(None, joined(rows, list(rows[0])))[0]
            for way, rows in vectors.items():
                found.setdefault(way, []).append(figures((rows @ rows.T)[FIRST, SECOND]))
        for way, by_set in found.items():
            print("{} minutiae, {}: {:.2f} / {:.1f}".format(origin, way, *np.mean(by_set, axis=0)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
