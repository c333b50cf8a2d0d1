"""An export with --matcher against `compare`: python -m tests.benchmarks.matcher_graph DATA [MODEL]

Both get every FVC print, the first 200 of FCJ2020, the faults, and FCJ2020 prints that are cut,
enlarged, shrunk, doubled or laid beside a trace. Of the real sets, they decide on the pairs nearest
the threshold and on some at random. It takes about six minutes of one core.
"""

import itertools
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

import fpvit
from fpvit.front_ends.sources import Source, scan_of
from fpvit.front_ends.v2.single_print import rescaled
from fpvit.inference.decisions import USUAL_FAR
from fpvit.inference.export_graphs import open_onnx
from fpvit.inference.export_matcher import by_compare
from fpvit.inference.extraction import extract, open_model
from fpvit.inference.scoring import stacked
from fpvit.matching.matcher import RERANK, Matcher
from tests.benchmarks import evidence
from tests.benchmarks.accuracy import sources_of
from tests.support import FVC_SETS

NEAREST, AT_RANDOM, ALTERED = 40, 10, 20


class Both:
    """Makes templates and decisions with fpvit, and with the two graphs in a folder."""

    def __init__(self, folder, model):
        self.model = open_model(model)
        self.embedder, self.matcher = (
            open_onnx((folder / name).read_bytes()) for name in ("model.onnx", "model.matcher.onnx")
        )

    def templates(self, sources):
        """Returns fpvit's template or None, and the graph's, for each source."""
        ours = [one.product for one in extract(self.model, sources, workers=1, label=None)]
        greys = (rescaled(scan_of(source), source.ppi).grey for source in sources)
        images = (np.rint(255 * grey).astype(np.uint8)[None] for grey in greys)
        theirs = [self.embedder({"image": image})["template"][0] for image in images]
        return list(zip(ours, theirs, strict=True))

    def decisions(self, pairs):
        """Returns fpvit's outputs and the graph's for pairs of what `templates` gives."""
        ours = by_compare(self.model, [(first[0], second[0], USUAL_FAR) for first, second in pairs])
        first, second = (np.stack([pair[side][1] for pair in pairs]) for side in (0, 1))
        far = np.full(len(pairs), USUAL_FAR, np.float32)
        return ours, self.matcher({"first": first, "second": second, "far": far})

    def telling_pairs(self, prints):
        usable = [one for one in prints if one[0]]
        matcher = Matcher(RERANK, self.model.calibration)
        scores = stacked([one[0] for one in usable], self.model.identity, RERANK).match(matcher)
        rows, columns = np.triu_indices(len(usable), 1)
        order = np.argsort(abs(scores[rows, columns] - matcher.thresholds[str(USUAL_FAR)]))
        others = np.random.default_rng(0).choice(order[NEAREST:], AT_RANDOM, replace=False)
        return [(usable[rows[n]], usable[columns[n]]) for n in (*order[:NEAREST], *others)]


def in_memory(images):
    return [Source(str(number), "", image=image) for number, image in enumerate(images)]


def faults(data):
    """Returns the faults, and prints of the two fingers that the one with a trace shows."""
    files = sorted(file for file in (data / "faults").rglob("*") if file.is_file())
    files += [data / f"fvc/FVC2002_DB1_B/{finger}_1.tif" for finger in (104, 107)]
    return [Source(f"{file.parent.name}/{file.stem}", str(file)) for file in files]


def resized(x_times, y_times):
    def change(image, _):
        size = round(image.shape[1] * x_times), round(image.shape[0] * y_times)
        return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))

    return change


CHANGES = {
    "tips": lambda image, _: evidence.tip(120)(image),
    "beside a trace": lambda image, other: evidence.over_trace(image, other, 0.3, (60, 130)),
    "two fingers": lambda image, other: np.hstack([image, other]),
    "1.6 times too long": resized(1, 1.6),
    **{f"at {ppi} ppi": resized(ppi / 500, ppi / 500) for ppi in (250, 350, 700, 1000)},
}


def report(title, both, prints, pairs):
    ours, theirs = both.decisions(pairs)
    decided = np.isfinite(ours["score"]) & np.isfinite(theirs["score"])
    counts = Counter(
        {
            "images": len(prints),
            "refused by both": sum(not one and not row.any() for one, row in prints),
            "only by fpvit": sum(not one and row.any() for one, row in prints),
            "only by the graph": sum(bool(one) and not row.any() for one, row in prints),
            "pairs that both decide": decided.sum(),
            "matches": (decided & ours["match"]).sum(),
            "other decisions": (decided & (ours["match"] != theirs["match"])).sum(),
            "matches of an image that fpvit refuses": (~decided & theirs["match"]).sum(),
        }
    )
    gaps = [abs(ours[name][decided] - theirs[name][decided]) for name in ("score", "threshold")]
    shown = ", ".join(f"{name} {count}" for name, count in counts.items())
    print(f"{title}: {shown}, largest gap {np.max(gaps, initial=0):.6f}", flush=True)
    return counts


def measure(both, data):
    total = Counter()
    images, _ = evidence.labelled(data / "fcj2020", 200)
    sets = {name: sources_of(data, name) for name in FVC_SETS} | {"FCJ2020": in_memory(images)}
    for name, sources in sets.items():
        prints = both.templates(sources)
        total += report(name, both, prints, both.telling_pairs(prints))
    print("Real prints:", {name: int(count) for name, count in total.items()})

    # Each changed print meets the next image, which is mostly its mate, and another finger's.
    rows = [(row, row + 1, (row + 100) % len(images)) for row in range(0, 7 * ALTERED, 7)]
    for name, change in CHANGES.items():
        changed = both.templates(in_memory(change(images[n], images[o]) for n, _, o in rows))
        pairs = [(one, prints[n]) for one, row in zip(changed, rows, strict=True) for n in row[1:]]
        report(name, both, changed, pairs)
    prints = both.templates(faults(data))
    taken = [one for one in prints if one[0] or one[1].any()]
    report("Faults", both, prints, list(itertools.combinations(taken, 2)))


def main(data, model="latest"):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        fpvit.export(Path(scratch) / "model.onnx", model, matcher=True)
        measure(Both(Path(scratch), model), Path(data).resolve())


if __name__ == "__main__":
    main(*sys.argv[1:])
