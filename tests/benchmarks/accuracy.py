"""Accuracy on each FVC set: python -m tests.benchmarks.accuracy FOLDER_OF_REAL_DATA [MODEL...]

Each model after the first adds a row for its embedding alone.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from fpvit.data.labels import hold_out
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.evaluation.score_files import read_scores
from fpvit.evaluation.verification import roc_of_scores
from fpvit.front_ends.sources import Outcome, make_canvases
from fpvit.inference.extraction import extract_from_canvases, open_model
from fpvit.inference.scoring import collect
from fpvit.matching.matcher import Matcher, has_codes, reranked
from fpvit.prints.canvas import CanvasSettings
from tests.support import FVC_SETS

FINGER = np.arange(80) // 8  # Of each print of a set, in order of name.
FIRST, SECOND = np.triu_indices(80, 1)
GENUINE = FINGER[FIRST] == FINGER[SECOND]


def sources_of(real_data, name, **options):
    listing = list_prints(real_data / "fvc" / name, ListingOptions(**options))
    return [entry.source for entry in listing.entries]


def entries_of(real_data, name):
    """The prints of a set. Of MINEX, they are of the subjects that no weights learnt from."""
    if name in FVC_SETS:
        return list_prints(real_data / "fvc" / name, ListingOptions()).entries
    entries = list_prints(real_data / name, ListingOptions()).entries
    if name == "minex":
        return [entries[n] for n in hold_out([e.label for e in entries], 0.5, 500, seed=0)[1]]
    return entries


def canvases_of(sources, allow_unusable=True, canvas=None):
    """None for a print that fails."""
    sources = [dataclasses.replace(source, allow_unusable=allow_unusable) for source in sources]
    return [made.product for made in make_canvases(sources, canvas or CanvasSettings())]


def templates_of(model, parts):
    """Takes canvases, with None for a print that failed."""
    made = (Outcome(str(n), one, "" if one else "unusable") for n, one in enumerate(parts))
    return collect(extract_from_canvases(model, made), model.identity, "rerank", warn=False)


def matched(model, *templates):
    """Returns all scores, in each way that the model has."""
    ways = ["embedding", *["codes"] * has_codes(model.network.width), "minutiae"]
    probes, *gallery = templates
    found = {way: probes.match(Matcher(way, model.calibration), *gallery) for way in ways}
    share = model.calibration.cosine_share
    return found | {"rerank": reranked(found["embedding"], found["minutiae"], share)}


def matrices(model, parts):
    return matched(model, templates_of(model, parts))


def cosines_of(vectors, fingers):
    """Returns the cosine of every pair of prints, and whether the pair is genuine."""
    above = np.triu(np.ones((len(vectors),) * 2, bool), 1)
    return (vectors @ vectors.T)[above], (fingers[:, None] == fingers)[above]


def figures(scores, genuine=GENUINE):
    """EER and TAR at FAR 0.1%, in percent."""
    roc = roc_of_scores(scores, genuine)
    return 100 * np.array([roc.eer, roc.tar_at(0.001)])


def resampled(scores, rng):
    """The figures of ten fingers drawn with replacement."""
    times = rng.multinomial(10, np.full(10, 0.1))[FINGER]
    weight = np.where(GENUINE, times[FIRST], times[FIRST] * times[SECOND])
    return figures(scores.repeat(weight), GENUINE.repeat(weight))


def with_intervals(by_set):
    """A cell for each set and one for their mean: the figures, with their 95% intervals."""
    rng = np.random.default_rng(0)
    points = np.array([figures(scores) for scores in by_set])
    draws = np.array([[resampled(scores, rng) for _ in range(1000)] for scores in by_set])
    for point, drawn in [*zip(points, draws, strict=True), (points.mean(0), draws.mean(0))]:
        low, high = np.percentile(drawn, [2.5, 97.5], axis=0)
        yield [f"{point[i]:.{2 - i}f} ({low[i]:.{1 - i}f}-{high[i]:.{1 - i}f})" for i in (0, 1)]


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def main(real_data, paths):
    model, *others = map(open_model, paths or ["latest"])
    parts = {n: canvases_of(sources_of(real_data, n), canvas=model.canvas) for n in FVC_SETS}
    whole = [matrices(model, parts[name]) for name in FVC_SETS]
    systems = {mode: [one[mode][FIRST, SECOND] for one in whole] for mode in whole[0]}
    for peer in ("nbis", "sourceafis"):
        files = [real_data / f"peers/{peer}_scores/{name}.csv" for name in FVC_SETS]
        systems[peer] = [read_scores(file).scores for file in files]
    cells = [list(with_intervals(by_set)) for by_set in systems.values()]
    for index, figure in enumerate(("EER", "TAR")):
        row(figure, *systems)
        for place, name in enumerate([*FVC_SETS, "Mean"]):
            row(name, *(column[place][index] for column in cells))

    theirs = []
    for name in FVC_SETS:
        files = {"minutiae": real_data / "peers/nbis_xyt" / name, "minutiae_format": "xyt"}
        sources = sources_of(real_data, name, **files)
        theirs.append(matrices(model, canvases_of(sources, canvas=model.canvas)))
    for mode in theirs[0]:
        mean = np.mean([figures(one[mode][FIRST, SECOND]) for one in theirs], axis=0)
        row("NBIS minutiae", mode, *mean.round(2))

    for path, other in zip(paths[1:], others, strict=True):
        sets = (templates_of(other, parts[name]) for name in FVC_SETS)
        cosines = [one.match(Matcher("embedding", other.calibration)) for one in sets]
        row(path, *list(with_intervals([scores[FIRST, SECOND] for scores in cosines]))[-1])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
