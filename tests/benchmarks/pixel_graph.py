"""A --pixels ONNX graph against fpvit: python -m tests.benchmarks.pixel_graph DATA [MODEL]

It runs the manual's Python and Node programs on every FVC print. A set that is not at 500 ppi is
resized first, and is also compared with what fpvit makes of the original files.
"""

import sys
import tempfile
from pathlib import Path

import fpvit
from tests.benchmarks.accuracy import sources_of
from tests.inference.pixel_programs import agreement, at_500_ppi, by_fpvit, run_program
from tests.support import FVC_SETS


def report(title, found, wanted):
    cosines, gap = agreement(found[0], wanted[0]), abs(found[1] - wanted[1]).max()
    print(
        f"{title}: lowest cosine {cosines.min():.6f}, {(cosines < 0.999).sum()} of {len(cosines)} "
        f"below 0.999, largest gap in quality {gap:.3f}, {(wanted[1] == 0).sum()} refused by fpvit",
        flush=True,
    )


def main(folder, data, model="latest"):
    fpvit.export(folder / "pixels.onnx", model, format="onnx", pixels=True)
    for name in FVC_SETS:
        sources = sources_of(Path(data).resolve(), name)
        files, ppi = [at_500_ppi(source, folder) for source in sources], sources[0].ppi
        wanted = by_fpvit(model, files)
        for language in ("python", "js"):
            found = run_program(language, folder, files)
            report(f"{name}, {language}", found, wanted)
        if ppi not in (None, 500):
            originals = by_fpvit(model, [source.path for source in sources], ppi)
            report(f"{name}, against the originals at {ppi} ppi", found, originals)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *sys.argv[1:])
