"""Chooses among runs: python -m tests.benchmarks.choice NEW_SHARDS FOLDER_OF_REAL_DATA MODEL...

It uses only new synthetic fingers and the held-out MINEX subjects, whose first impressions it also
turns, halves and stretches. A hundred mates give a coarse TAR, so each cell adds a finer figure: by
how many powers of ten the FAR at which a mate is accepted exceeds 0.01%, as a mean over the mates.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fpvit.data.dataset import Dataset
from fpvit.inference.extraction import open_model
from tests.benchmarks.accuracy import canvases_of, cosines_of, entries_of, figures, row
from tests.benchmarks.robustness import changed, crop, paper, prints_of, shift, turn

REPEATS = 4  # Each real probe is changed in this many random ways.


def stretch(image, print_, factor, rng):
    """Lengthens the print along a random line through its core."""
    line = np.array([np.cos(angle := rng.uniform(0, np.pi)), np.sin(angle)])
    back = np.eye(2) + (1 / factor - 1) * np.outer(line, line)
    core = np.array([print_.pose.x_px, print_.pose.y_px])
    matrix = np.column_stack([back, core - back @ core]).ravel()
    how = Image.Transform.AFFINE, tuple(matrix), Image.Resampling.BICUBIC
    return image.transform(image.size, *how, fillcolor=paper(image))


CHANGES = [(shift, 0), (turn, 180), (crop, 50), (stretch, 1.2)]


def trials_of(real_data):
    """Returns the gallery, and the probes by kind. Each is the canvases and their fingers."""
    entries, rng = entries_of(real_data, "minex"), np.random.default_rng(0)
    fingers = np.array([entry.label.finger for entry in entries])
    sources = np.array([entry.source for entry in entries])
    is_probe = np.isin(np.arange(len(entries)), np.unique(fingers, return_index=True)[1])
    prints, probes = prints_of(sources[is_probe]), {}
    for change, amount in CHANGES:
        repeats = REPEATS if amount else 1
        canvases = canvases_of(changed(prints * repeats, change, amount, rng))
        probes[change.__name__ if amount else "MINEX"] = canvases, [*fingers[is_probe]] * repeats
    return (canvases_of(sources[~is_probe]), fingers[~is_probe]), probes


def vectors_of(model, canvases):
    """A print that failed gets zeros."""
    zeros = np.zeros(model.network.width, np.float32)
    return np.array([zeros if one is None else one for one in model.embed_each(canvases)])


def cell(scores, genuine):
    """Returns the EER, the TAR and the finer figure."""
    impostors = np.sort(scores[~genuine])
    fars = 1 - np.searchsorted(impostors, scores[genuine]) / len(impostors)
    return *figures(scores, genuine), np.log10(np.maximum(1e4 * fars, 1)).mean()


def main(new_shards, real_data, *paths):
    new, (gallery, probes) = Dataset(new_shards), trials_of(Path(real_data))
    row("EER / TAR / powers of ten", "Synthetic", *probes, "Sum of powers")
    for path in paths:
        model = open_model(path)
        vectors = vectors_of(model, new.canvases(np.arange(len(new)), model.network.reads))
        cells = [cell(*cosines_of(vectors, new.labels.owners.fingers))]
        enrolled = vectors_of(model, gallery[0])
        for canvases, owners in probes.values():
            scores = vectors_of(model, canvases) @ enrolled.T
            cells.append(cell(scores.ravel(), (np.array(owners)[:, None] == gallery[1]).ravel()))
        texts = ("{:.2f} / {:.1f} / {:.3f}".format(*one) for one in cells)
        row(path, *texts, f"{sum(one[2] for one in cells):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
