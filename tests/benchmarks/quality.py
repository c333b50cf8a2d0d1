"""Measures quality and screening: python -m tests.benchmarks.quality FOLDER_OF_REAL_DATA OUT

It prints the share of prints that are refused, and the false rejections at a FAR of 0.1% that
remain as the worst prints are dropped, beside NFIQ 2. It draws those curves in OUT/discard.png.
NFIQ 2's scores and the match scores are kept in OUT, so delete OUT/scores when a model changes.
NFIQ 2 comes from nbis-py, which is in the extra "bench".
"""

import argparse
import io
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import fpvit
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.evaluation.error_plots import labelled, panels, render
from fpvit.evaluation.verification import allowed_errors
from fpvit.front_ends.sources import scan_of
from tests.support import FVC_SETS

FAR = 0.001
DROPPED = np.arange(0, 31)  # These are percentages of the prints.
SHOWN = (0, 2, 5, 10, 20, 30)
GROUPS = {"fvc": [f"fvc/{name}" for name in FVC_SETS], "fcj2020": ["fcj2020"], "minex": ["minex"]}
SCORINGS = {"embedding": {}, "rerank": {"rerank": True}, "minutiae": {"minutiae_only": True}}


@dataclass
class MeasuredSet:
    qualities: dict[str, np.ndarray]  # Each measure has a value for each print.
    mates: np.ndarray  # Each row holds the two prints of a genuine pair.
    rejected: np.ndarray  # This has a value for each genuine pair.


def entries_of(real_data, name):
    ppi = 569 if name.endswith("FVC2002_DB2_B") else 500
    return list_prints(real_data / name, ListingOptions(layout="fvc", ppi=ppi)).entries


def fingerprints(entries):
    return [fpvit.Fingerprint(e.source.path, name=e.label.name, ppi=e.source.ppi) for e in entries]


def cached(file, compute):
    if not file.is_file():
        values = compute()
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, values)
    return np.load(file)


def nfiq2(entries):
    """NFIQ 2 is defined at 500 ppi. A print that it cannot score gets 0."""
    import nbis

    settings = {"get_center": False, "check_fingerprint": False, "compute_nfiq2": True, "ppi": None}
    extractor = nbis.new_nbis_extractor(nbis.NbisExtractorSettings(min_quality=0.0, **settings))
    scores = []
    for entry in entries:
        image = Image.fromarray(np.rint(255 * scan_of(entry.source).grey).astype(np.uint8))
        size = [round(side * 500 / entry.source.ppi) for side in image.size]
        image.resize(size, Image.Resampling.LANCZOS).save(png := io.BytesIO(), "PNG")
        try:
            scores.append(extractor.extract_minutiae(png.getvalue()).quality().score)
        except nbis.NbisError:
            scores.append(0)
    return np.array(scores, float)


def all_scores(prints, options):
    """The scores of all pairs without screening. A print that fails even so has minus infinity."""
    scoring = SCORINGS[options.scoring]
    return fpvit.score(prints, options.model, allow_unusable=True, **scoring).scores


def false_rejections(scores, fingers, usable):
    """The genuine pairs, and whether each is rejected. A refused print matches nothing."""
    first, second = np.triu_indices(len(fingers), 1)
    pair_scores = np.where(usable[first] & usable[second], scores[first, second], -np.inf)
    genuine = fingers[first] == fingers[second]
    impostors = np.sort(pair_scores[~genuine])[::-1]
    highest_rejected = impostors[allowed_errors(FAR, len(impostors))]
    return np.column_stack([first, second])[genuine], pair_scores[genuine] <= highest_rejected


def remaining(measured, measure, percent, pooled):
    """The false rejections and the genuine pairs that are left when the worst prints are dropped.

    The worst are those of each set, or if `pooled` those of all sets together. The threshold stays.
    """

    def worst(values):
        return np.argsort(np.argsort(values, kind="stable")) < len(values) * percent // 100

    by_set = [one.qualities[measure] for one in measured]
    ends = np.cumsum([len(values) for values in by_set])[:-1]
    dropped = np.split(worst(np.concatenate(by_set)), ends) if pooled else map(worst, by_set)
    kept = [~gone[one.mates].any(1) for one, gone in zip(measured, dropped, strict=True)]
    errors = sum(one.rejected[pairs].sum() for one, pairs in zip(measured, kept, strict=True))
    return errors, sum(pairs.sum() for pairs in kept)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure_set(name, options):
    """Prints the set's row of refusals, and returns what its curve needs."""
    entries, stem = entries_of(options.real_data, name), Path(name).name
    prints = fingerprints(entries)
    judged = fpvit.quality(prints, options.model)
    usable = np.array([one.usable for one in judged])
    kinds = Counter(one.reasons[0].partition(":")[0] for one in judged if not one.usable)
    qualities = {"fpvit": np.array([one.quality for one in judged])}
    refused = f"{(~usable).sum()} ({(~usable).mean():.2%})"
    row(stem, len(judged), refused, json.dumps(kinds), f"{np.median(qualities['fpvit']):.0f}")
    if options.refusals_only:
        return None
    if not options.without_nfiq:
        qualities["NFIQ 2"] = cached(options.out / f"nfiq2/{stem}.npy", lambda: nfiq2(entries))
    file = options.out / f"scores/{stem}-{Path(options.model).name}-{options.scoring}.npy"
    scores = cached(file, lambda: all_scores(prints, options))
    fingers = np.array([entry.label.finger for entry in entries])
    return MeasuredSet(qualities, *false_rejections(scores, fingers, usable))


def report_curves(groups, out):
    cases = [(name, measured, False) for name, measured in groups.items()]
    if "fvc" in groups:
        cases.insert(1, ("fvc, ranked together", groups["fvc"], True))
    figure, (plots,) = panels(1, len(cases), 4.2, 3.4)
    row("False rejections (FRR) after dropping", "Ranked by", *(f"{share}%" for share in SHOWN))
    for axes, (name, measured, pooled) in zip(plots, cases, strict=True):
        for measure in measured[0].qualities:
            errors, pairs = np.transpose([remaining(measured, measure, p, pooled) for p in DROPPED])
            row(name, measure, *(f"{errors[p]} ({errors[p] / pairs[p]:.1%})" for p in SHOWN))
            axes.plot(DROPPED, 100 * errors / pairs, label=measure)
        labelled(axes, name, "Prints dropped (%)", "FRR at a FAR of 0.1% (%)").set_ylim(bottom=0)
        axes.legend()
    (out / "discard.png").write_bytes(render(figure, "png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="v2")
    parser.add_argument("--scoring", choices=SCORINGS, default="embedding")
    parser.add_argument("--sets", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--refusals-only", action="store_true")
    parser.add_argument("--without-nfiq", action="store_true")
    options = parser.parse_args()
    row("Set", "Prints", "Refused", "Reasons", "Median quality")
    groups = {name: [measure_set(one, options) for one in GROUPS[name]] for name in options.sets}
    return None if options.refusals_only else report_curves(groups, options.out)


if __name__ == "__main__":
    main()
