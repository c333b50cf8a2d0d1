"""Accuracy with changed probes: python -m tests.benchmarks.robustness FOLDER_OF_REAL_DATA [MODEL]

In each FVC set, impressions 1 to 4 are changed and compared with 5 to 8 as they are.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fpvit.front_ends.sources import Source, load_print
from fpvit.inference.extraction import open_model
from fpvit.prints.canvas import CanvasSettings
from tests.benchmarks.accuracy import (
    FINGER,
    canvases_of,
    figures,
    matched,
    row,
    sources_of,
    templates_of,
)
from tests.support import FVC_SETS


def rotate(image, print_, degrees, rng):
    return image.rotate(
        degrees * rng.choice([-1, 1]), Image.Resampling.BICUBIC, True, fillcolor=paper(image)
    )


def turn(image, print_, most_degrees, rng):
    return rotate(image, print_, rng.uniform(0, most_degrees), rng)


def shift(image, print_, distance_px, rng):
    """Within the sensor's frame, so that some of the print may leave it."""
    step = distance_px * np.exp(2j * np.pi * rng.random())
    return image.rotate(0, translate=(round(step.real), round(step.imag)), fillcolor=paper(image))


def crop(image, print_, percent, rng):
    """Keeps this much of the print's area, on one side of a line."""
    along, on_print = distances(image, print_, rng)
    return kept(image, along < np.percentile(on_print, percent))


def cut_core(image, print_, margin_px, rng):
    """Keeps the larger side of a line through the core, less a margin along that line."""
    along, on_print = distances(image, print_, rng)
    return kept(image, along * np.sign(np.median(on_print)) > margin_px)


def distances(image, print_, rng):
    """The signed distances from a random line through the core: all, and those on the print."""
    y, x = np.indices((image.height, image.width))
    from_core = x - print_.pose.x_px + 1j * (y - print_.pose.y_px)
    along = (from_core * np.exp(2j * np.pi * rng.random())).real
    return along, along[print_.mask[y // print_.cell_px, x // print_.cell_px]]


def kept(image, where):
    return Image.fromarray(np.where(where, image, paper(image)).astype(np.uint8))


def paper(image):
    return int(np.percentile(image, 90))


CHANGES = [
    (shift, 0),
    *((rotate, d) for d in (30, 90, 180)),
    (shift, 80),
    (crop, 75),
    (crop, 50),
    (cut_core, 10),
]


def changed(prints, change, amount, rng):
    """Returns a source for each print with that change."""
    greys = (np.rint(255 * print_.grey.clip(0, 1)).astype(np.uint8) for print_ in prints)
    pairs = zip(map(Image.fromarray, greys), prints, strict=True)
    return [Source("", "", 500, image=change(*pair, amount, rng)) for pair in pairs]


def prints_of(sources):
    """Every model gets the same changed images, so one front end finds all outlines and cores."""
    return [load_print(source, CanvasSettings(front_end=2))[0] for source in sources]


def main(real_data, path="latest"):
    model, rng, results = open_model(path), np.random.default_rng(0), {}
    is_probe = np.arange(80) % 8 < 4
    genuine = (FINGER[is_probe, None] == FINGER[~is_probe]).ravel()
    for name in FVC_SETS:
        sources = np.array(sources_of(real_data, name))
        gallery = templates_of(model, canvases_of(sources[~is_probe], canvas=model.canvas))
        prints = prints_of(sources[is_probe])
        for change, amount in CHANGES:
            parts = canvases_of(changed(prints, change, amount, rng), canvas=model.canvas)
            scores = matched(model, templates_of(model, parts), gallery)
            found = [figures(scores[way].ravel(), genuine) for way in ("embedding", "rerank")]
            results.setdefault((change.__name__, amount), []).append(found)
    row("change", "amount", "embedding: EER / TAR", "rerank: EER / TAR")
    for key, found in results.items():
        row(*key, *("{:.1f} / {:.1f}".format(*pair) for pair in np.mean(found, axis=0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
