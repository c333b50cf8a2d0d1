"""A model card's main figures: python -m tests.benchmarks.headline FOLDER_OF_REAL_DATA [MODEL]

It prints the error rates on each kind of print, and then what the stored thresholds accept.
"""

import sys
from pathlib import Path

import numpy as np

from fpvit.evaluation.verification import roc_of_scores
from fpvit.inference.extraction import open_model
from fpvit.matching.features import flaw_of_vector
from tests.benchmarks.accuracy import (
    FINGER,
    canvases_of,
    entries_of,
    matched,
    matrices,
    row,
    templates_of,
)
from tests.benchmarks.robustness import changed, prints_of, turn
from tests.support import FVC_SETS

WAYS = ("embedding", "codes", "rerank", "minutiae")


def all_pairs(model, entries, parts):
    """Returns the scores of each unordered pair by way of scoring, and which pairs are genuine."""
    fingers = np.array([entry.label.finger for entry in entries])
    first, second = np.triu_indices(len(entries), 1)
    scores = {way: matrix[first, second] for way, matrix in matrices(model, parts).items()}
    return scores, fingers[first] == fingers[second]


def rates(trials, way, far=0.001):
    """The EER and the TAR in percent, as the mean of several sets."""
    rocs = [roc_of_scores(scores[way], genuine) for scores, genuine in trials]
    return 100 * np.mean([(roc.eer, roc.tar_at(far)) for roc in rocs], axis=0)


def accepted(trials, way, threshold):
    """The shares of the impostor and of the genuine pairs of several sets, in percent."""
    passed = np.concatenate([scores[way] >= threshold for scores, _ in trials])
    genuine = np.concatenate([genuine for _, genuine in trials])
    return 100 * passed[~genuine].mean(), 100 * passed[genuine].mean()


def trials_of(model, real_data):
    """Returns the sets of scored pairs for each kind of print."""
    entries = {name: entries_of(real_data, name) for name in (*FVC_SETS, "minex", "fcj2020")}
    sources = {name: [entry.source for entry in listed] for name, listed in entries.items()}

    def is_refused(canvas):
        return not canvas or flaw_of_vector(canvas, model.canvas)

    def paired(names, given=sources, as_embed=False):
        made = [canvases_of(given[name], not as_embed, model.canvas) for name in names]
        if as_embed:
            made = [[None if is_refused(one) else one for one in parts] for parts in made]
        return [all_pairs(model, entries[n], parts) for n, parts in zip(names, made, strict=True)]

    rng = np.random.default_rng(0)
    turned = {name: changed(prints_of(sources[name]), turn, 180, rng) for name in FVC_SETS}
    sensors = [canvases_of(sources[name], canvas=model.canvas) for name in FVC_SETS[:2]]
    across = matched(model, *(templates_of(model, parts) for parts in sensors))
    same = (FINGER[:, None] == FINGER).ravel()
    return {
        "FVC": paired(FVC_SETS),
        "FVC, with the refusals of `embed`": paired(FVC_SETS, as_embed=True),
        "FVC, turned": paired(FVC_SETS, turned),
        "DB1 against DB2": [({way: scores.ravel() for way, scores in across.items()}, same)],
        "MINEX": paired(["minex"]),
        "MINEX, with the refusals of `embed`": paired(["minex"], as_embed=True),
        "FCJ2020": paired(["fcj2020"]),
    }


def main(real_data, path="latest"):
    model = open_model(path)
    trials = trials_of(model, real_data)
    row("EER / TAR", "FAR", *WAYS)
    for kind, far in [*((kind, 0.001) for kind in trials), ("FCJ2020", 0.0001)]:
        row(kind, far, *("{:.2f} / {:.1f}".format(*rates(trials[kind], w, far)) for w in WAYS))

    row("FAR / TAR", "Stated FAR", "Threshold", "FVC", "FCJ2020", "Highest FAR of an FVC set")
    for way in WAYS:
        for far in ("0.01", "0.001", "0.0001"):
            threshold = model.calibration.thresholds[way][far]
            pooled = (accepted(trials[kind], way, threshold) for kind in ("FVC", "FCJ2020"))
            worst = max(accepted([one], way, threshold)[0] for one in trials["FVC"])
            cells = ("{:.4f} / {:.1f}".format(*pair) for pair in pooled)
            row(way, far, f"{threshold:.3f}", *cells, f"{worst:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
