"""Gathers the folds into the entries of results.json."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fpvit.data.folds import PARTS, Fold
from fpvit.data.schema import Label
from fpvit.data.shards import Shards
from fpvit.evaluation.identification import FPIRS
from fpvit.evaluation.spread import over_folds, paired_difference
from fpvit.evaluation.systems import rate_key
from fpvit.evaluation.verification import Roc, pair_counts
from fpvit.reproduction.fold_scores import VITS, System, TestedFold

_RANKS = 50
_CURVE_RATES = [float(f"{rate:.2g}") for rate in np.geomspace(1e-6, 0.5, 58)]
# These pairs ask what minutiae add, how transformers compare with convolutional networks, and
# whether a ViT is the better partner in a fusion.
_COMPARED = (
    ("vit_concat", "vit"),
    ("deepprint", "resnet50"),
    ("vit_concat", "resnet50"),
    ("vit_concat", "deepprint"),
    ("vit_concat + resnet50", "resnet50 + deepprint"),
    ("vit_concat + deepprint", "resnet50 + deepprint"),
)

Entry = dict[str, Any]


def data_entry(shards: Shards, labels: Sequence[Label], folds: dict[int, Fold]) -> Entry:
    """Counts the subjects, fingers, prints and pairs of a data set, and of each fold's parts."""

    def counts(prints: Sequence[Label]) -> Entry:
        impostor, genuine = pair_counts(np.array([label.finger for label in prints]))
        kinds = {
            f"{kind}s": len({getattr(label, kind) for label in prints})
            for kind in ("subject", "finger", "sensor")
        }
        return kinds | {"prints": len(prints), "genuine_pairs": genuine, "impostor_pairs": impostor}

    parts = {
        str(number): {part: counts(fold.prints(part, labels)) for part in PARTS}
        for number, fold in folds.items()
    }
    about = {"name": shards.document["source"], "layout": shards.document["layout"]}
    return about | counts(labels) | {"failed": len(shards.failed), "folds": parts}


def system_entry(name: str, folds: Sequence[TestedFold], fars: Sequence[float]) -> Entry:
    """Summarises one system's verification and search results over the folds."""
    systems = [fold.systems[name] for fold in folds]
    rocs = [system.result.roc for system in systems]
    entry: Entry = {
        "members": list(systems[0].members),
        "eer": over_folds([roc.eer for roc in rocs]),
        "tar_at_far": {
            rate_key(far): over_folds([roc.tar_at(far) for roc in rocs]) for far in fars
        },
        "failed": [name for system in systems for name in system.result.failed],
        "frr_curve": _miss_curve(rocs),
        "search": _search_entry(systems),
        "fusion": [
            vars(system.fusion) | {"raw_weights": system.fusion.raw_weights}
            for system in systems
            if system.fusion
        ],
    }
    return entry


def difference_entries(systems: dict[str, Entry], tested_per_trained: float) -> list[Entry]:
    """Computes the paper's comparisons, and what fusion adds to each of its members."""
    pairs = [pair for pair in _COMPARED if set(pair) <= set(systems)]
    pairs += [(name, member) for name, entry in systems.items() for member in entry["members"]]

    def between(first: Entry, second: Entry) -> Entry:
        return paired_difference(first["folds"], second["folds"], tested_per_trained)

    return [
        {
            "first": first,
            "second": second,
            "eer": between(systems[first]["eer"], systems[second]["eer"]),
            "tar_at_far": {
                far: between(tar, systems[second]["tar_at_far"][far])
                for far, tar in systems[first]["tar_at_far"].items()
            },
        }
        for first, second in pairs
    ]


def sensor_entries(folds: Sequence[TestedFold], far: float) -> dict[str, list[Entry]]:
    """Pools the TAR of genuine pairs over folds, by each sensor and by each pair of sensors."""
    sensors = [(a.sensor, b.sensor) for fold in folds for a, b in fold.genuine_pairs]
    accepted = {
        name: np.concatenate([fold.systems[name].accepts(far) for fold in folds])
        for name in folds[0].systems
    }

    def grouped(groups_of: Callable[[tuple[str, str]], Iterable[tuple[str, ...]]]) -> list[Entry]:
        groups = defaultdict(list)
        for index, pair in enumerate(sensors):
            for group in groups_of(pair):
                groups[group].append(index)
        return [
            {
                "sensors": list(group),
                "genuine_pairs": len(rows),
                "tar": {name: float(hits[rows].mean()) for name, hits in accepted.items()},
            }
            for group, rows in sorted(groups.items())
        ]

    return {
        "each": grouped(lambda pair: {(sensor,) for sensor in pair}),
        "pairs": grouped(lambda pair: [tuple(sorted(pair))]),
    }


def rescued_entry(folds: Sequence[TestedFold], far: float) -> Entry:
    """Lists the genuine pairs that ViT misses and ViT Concat matches, the clearest first."""
    rescued: list[Entry] = []
    lost = 0
    for fold in folds:
        systems = {name: fold.systems[name] for name in VITS}
        plain, concat = (system.accepts(far) for system in systems.values())
        lost += int((plain & ~concat).sum())
        thresholds = {name: system.result.roc.threshold_at(far) for name, system in systems.items()}
        rescued += [
            {
                "fold": fold.number,
                "prints": [label.name for label in fold.genuine_pairs[index]],
                "scores": {name: float(s.genuine_scores[index]) for name, s in systems.items()},
                "thresholds": thresholds,
            }
            for index in np.flatnonzero(concat & ~plain)
        ]
    rescued.sort(key=lambda p: -min(abs(p["scores"][n] - p["thresholds"][n]) for n in VITS))
    total = sum(len(fold.genuine_pairs) for fold in folds)
    return {"genuine_pairs": total, "only_vit": lost, "only_vit_concat": rescued}


def _search_entry(systems: Sequence[System]) -> Entry | None:
    """Summarises closed-set and open-set search over the folds, or gives None if none ran."""
    searches = [system.result.search for system in systems if system.result.search]
    if not searches:
        return None
    ranks = min(_RANKS, *(len(search.cmc) for search in searches))
    open_sets = [search.open_set for search in searches]
    return {
        "gallery": [len(search.protocol.gallery) for search in searches],
        "probes": [len(search.protocol.probes) for search in searches],
        "cmc": {
            str(rank + 1): over_folds([float(search.cmc[rank]) for search in searches])
            for rank in range(ranks)
        },
        "fnir_at_fpir": {rate_key(fpir): _misses(open_sets, fpir) for fpir in FPIRS},
        "fnir_curve": _miss_curve(open_sets),
    }


def _misses(rocs: Sequence[Roc | None], rate: float) -> Entry:
    """Summarises the miss rate at one false-alarm rate over the folds."""
    hits = [roc.tar_at(rate) if roc else None for roc in rocs]
    return over_folds([None if hit is None else 1 - hit for hit in hits])


def _miss_curve(rocs: Sequence[Roc | None]) -> Entry:
    """Returns the miss rates at the false-alarm rates that every fold can measure."""
    points = {rate_key(rate): _misses(rocs, rate) for rate in _CURVE_RATES}
    return {rate: point for rate, point in points.items() if point["mean"] is not None}
