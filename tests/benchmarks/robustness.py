"""Accuracy with changed probes: python -m tests.benchmarks.robustness FOLDER_OF_REAL_DATA [MODEL]

In each FVC set, impressions 1 to 4 are changed and compared with 5 to 8 as they are.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fpvit.inputs.sources import load_print
from fpvit.models.bundle import load_model
from fpvit.scans.decoding import UnusableImage
from tests.benchmarks.accuracy import (
    FINGER,
    canvases_of,
    figures,
    matched,
    row,
    sources_of,
    templates_of,
)
from tests.support import FVC_SETS, parts_of_image


def rotate(image, mask, degrees, rng):
    return image.rotate(
        degrees * rng.choice([-1, 1]), Image.Resampling.BICUBIC, True, fillcolor=paper(image)
    )


def shift(image, mask, distance_px, rng):
    """Within the sensor's frame, so that some of the print may leave it."""
    step = distance_px * np.exp(2j * np.pi * rng.random())
    return image.rotate(0, translate=(round(step.real), round(step.imag)), fillcolor=paper(image))


def crop(image, mask, percent, rng):
    """Keeps this much of the print's area, on one side of a line."""
    y, x = np.indices((image.height, image.width))
    along = ((x + 1j * y) * np.exp(2j * np.pi * rng.random())).real
    limit = np.percentile(along[mask[y // 2, x // 2]], percent)
    return Image.fromarray(np.where(along < limit, image, paper(image)).astype(np.uint8))


def paper(image):
    return int(np.percentile(image, 90))


CHANGES = [
    (shift, 0),
    *((rotate, d) for d in (15, 30, 45, 90, 180)),
    (shift, 40),
    (shift, 80),
    (crop, 75),
    (crop, 50),
]


def main(real_data, path=None):
    model, rng, results = load_model(path), np.random.default_rng(0), {}
    is_probe = np.arange(80) % 8 < 4
    genuine = (FINGER[is_probe, None] == FINGER[~is_probe]).ravel()
    for name in FVC_SETS:
        sources = np.array(sources_of(real_data, name))
        gallery = templates_of(model, canvases_of(list(sources[~is_probe])))
        prints = [load_print(source)[0] for source in sources[is_probe]]
        for change, amount in CHANGES:
            parts = [None] * len(prints)
            for index, print_ in enumerate(prints):
                image = Image.fromarray(np.rint(255 * print_.grey.clip(0, 1)).astype(np.uint8))
                try:
                    parts[index] = parts_of_image(change(image, print_.mask, amount, rng))
                except UnusableImage:
                    continue
            scores = matched(model, templates_of(model, parts), gallery)
            found = [figures(scores[way].ravel(), genuine) for way in ("embedding", "rerank")]
            results.setdefault((change.__name__, amount), []).append(found)
    row("change", "amount", "embedding: EER / TAR", "rerank: EER / TAR")
    for key, found in results.items():
        row(*key, *("{:.1f} / {:.1f}".format(*pair) for pair in np.mean(found, axis=0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
