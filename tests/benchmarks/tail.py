"""The tail of the impostor scores: python -m tests.benchmarks.tail SHARDS [MODEL]

SHARDS are new synthetic fingers, as from `synthesize --shards --fingers 3000 --seed 7000`. It
prints what share of their pairs each of the embedding's thresholds accepts, with and without the
prints that `embed` refuses as too small for a bare vector. Beside each threshold stands the score
that would give the stated rate on these pairs, which shows the shape of their tail.
"""

import sys
from pathlib import Path

import numpy as np

from fpvit.data.dataset import Dataset
from fpvit.inference.extraction import open_model
from fpvit.matching.features import READS, flaw_of_vector
from tests.benchmarks.accuracy import row


def main(folder, path="latest"):
    model, shards = open_model(path), Dataset(folder)
    parts = tuple({*READS, *model.network.reads})
    canvases = list(shards.canvases(np.arange(len(shards)), parts))
    vectors = np.array(list(model.embed_each(canvases)))
    is_taken = np.array([not flaw_of_vector(one, model.canvas) for one in canvases])
    fingers, subjects = shards.labels.owners.fingers, shards.labels.owners.subjects
    scores, above = vectors @ vectors.T, np.triu(fingers[:, None] != fingers)
    kinds = {
        "all prints": above,
        "what `embed` takes": above & is_taken & is_taken[:, None],
        "look-alikes": above & (subjects[:, None] == subjects),
    }
    impostors = {kind: scores[pairs] for kind, pairs in kinds.items()}
    counts = (f"{kind}: {len(one):,} pairs" for kind, one in impostors.items())
    row("Stated FAR, %", "Threshold", "Score at that rate", *counts)
    for far, threshold in model.calibration.thresholds["embedding"].items():
        shares = (f"{100 * np.mean(one >= threshold):.2g}" for one in impostors.values())
        score = np.quantile(impostors["all prints"], 1 - float(far))
        row(f"{100 * float(far):g}", f"{threshold:.3f}", f"{score:.3f}", *shares)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
