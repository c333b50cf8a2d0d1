"""Measures the matching of minutiae files that come with no image.

    python -m tests.benchmarks.minutiae_alone accuracy FOLDER_OF_REAL_DATA
    python -m tests.benchmarks.minutiae_alone thresholds FOLDER_OF_REAL_DATA MINEX_XYT [MODEL]

MINEX_XYT holds the .xyt file that NBIS's `mindtct` writes for each MINEX print. Without MODEL, the
second command prints the thresholds for two files. With it, it prints those for a file against an
image that the model's front end has read. Both belong in fpvit/inference/decisions.py.
"""

import sys
from pathlib import Path

import numpy as np

import fpvit
from fpvit.evaluation.verification import FARS, roc_of_scores
from fpvit.front_ends.resolver import each_source
from fpvit.inference.decisions import TWO_FILES
from fpvit.inference.extraction import extract, read_template
from fpvit.inference.model import load_model
from fpvit.inference.scoring import stacked
from fpvit.inference.template import NO_MODEL
from fpvit.matching.matcher import Calibration, Matcher
from tests.benchmarks.accuracy import FIRST, GENUINE, SECOND
from tests.support import FVC_SETS

TAIL = 0.003  # This share of the impostor scores gives the slope of their tail.


def fvc_scores(real_data, name):
    ppi = 569 if name == "FVC2002_DB2_B" else 500
    return fpvit.score(real_data / "peers/nbis_xyt" / name, ppi=ppi).scores[FIRST, SECOND]


def accuracy(real_data):
    rows = []
    for name in FVC_SETS:
        scores = fvc_scores(real_data, name)
        accepted = scores >= TWO_FILES["0.001"]
        eer = roc_of_scores(scores, GENUINE).eer
        rows.append(100 * np.array([eer, accepted[GENUINE].mean(), accepted[~GENUINE].mean()]))
        print(name, "EER, TAR and FAR at the usual threshold:", rows[-1].round(2), flush=True)
    print("Mean", np.mean(rows, 0).round(2))


def thresholds(real_data, xyt, model=None):
    files = [read_template(source) for source in each_source(xyt, any_kind=True)]
    probes = files
    if model:
        images = each_source(sorted((real_data / "minex").glob("*_1.png")), any_kind=True)
        made = extract(load_model(model), list(images), "minutiae")
        probes = [outcome.product for outcome in made if outcome.product]
        files = [file for file in files if file.name.endswith("_2")]
    sets = [stacked(side, NO_MODEL, "minutiae") for side in ([probes, files] if model else [files])]
    probes, *gallery = sets
    scores = probes.match(Matcher("minutiae", Calibration()), *gallery)
    rows, columns = (np.array([one.name[:-2] for one in side]) for side in (probes, files))
    counted = np.ones(scores.shape, bool) if model else np.tri(len(files), k=-1, dtype=bool)
    scores, genuine = scores[counted], (rows[:, None] == columns)[counted]
    impostor = np.sort(scores[~genuine]).astype(float)
    # Too few pairs reach the strictest rates, so an exponential tail is extended to them.
    start = np.quantile(impostor, 1 - TAIL)
    slope = (impostor[impostor > start] - start).mean()
    found = {}
    for far in FARS:
        measured = np.quantile(impostor, 1 - far, method="higher")
        extended = start + slope * np.log(TAIL / far) if far < TAIL else 0
        found[np.format_float_positional(far)] = round(float(max(measured, extended)), 4)
    print(found)
    eer, tar = roc_of_scores(scores, genuine).eer, (scores[genuine] >= found["0.001"]).mean()
    print(f"{len(impostor):,} impostor pairs, EER {eer:.2%}, TAR {tar:.1%}, top {impostor[-5:]}")


if __name__ == "__main__":
    job = {"accuracy": accuracy, "thresholds": thresholds}[sys.argv[1]]
    job(Path(sys.argv[2]), *sys.argv[3:])
