"""Tests the trained runs of a reproduction on their folds, and gathers results.json."""

import contextlib
import dataclasses
import itertools
import json
import logging
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit import __version__
from fpvit.base.checksums import read_npz
from fpvit.base.deadline import stop_if_due
from fpvit.base.errors import InputError
from fpvit.base.mesh import local_mesh
from fpvit.base.storage import atomic, write_document
from fpvit.base.terminal import progress
from fpvit.data.dataset import Dataset
from fpvit.data.labels import PARTS, Fold
from fpvit.data.records import Label
from fpvit.data.synthesis.generator import Generator
from fpvit.evaluation.evaluate import of_score_file, versions
from fpvit.evaluation.fusion import Fusion, fit_fusion
from fpvit.evaluation.identification import FPIRS, Search
from fpvit.evaluation.intervals import over_folds, paired_difference, rate_key
from fpvit.evaluation.labelled import canvases_in
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.systems import (
    Entry,
    evaluate_embeddings,
    score_array,
    search_with_distractors,
)
from fpvit.evaluation.trials import upper_triangle
from fpvit.evaluation.verification import Roc, allowed_errors, pair_counts
from fpvit.front_ends.sources import Source, canvas_of
from fpvit.inference.explanations import occlusion_saliency, share_used
from fpvit.inference.extraction import extract_from_canvases
from fpvit.inference.model import Model, batch_size_on, embed_canvases, load_model, placed
from fpvit.inference.model_files import IN_WORKDIR, read_description
from fpvit.inference.runs import read_training
from fpvit.inference.scoring import collect
from fpvit.matching.matcher import EMBEDDING
from fpvit.matching.scores import ScoreMatrix, cosine_scores
from fpvit.networks.network import count_parameters
from fpvit.prints.canvas import Canvas
from fpvit.training.paper.report import PUBLISHED, plot_misses, plot_saliency, write_results
from fpvit.training.paper.study import DISTRACTORS, FINETUNE, PRETRAIN, Study, fars_of

RESULTS = "results"
SCORED_PARTS = ("validation", "test")
_VITS = ("vit", "vit_concat")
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
_CURVE_RATES = [float(f"{rate:.2g}") for rate in np.geomspace(1e-6, 0.5, 58)]
_RANKS = 50
_SHOWN = 4  # The saliency figure shows this many prints, and the figure of misses this many pairs.
_SHOWN_SEED = 77
_TIMED_PRINTS = 4096  # The rate of comparisons is timed on this many embeddings.
_MEASURES_VERSION = 1

# Another matcher has a score for every pair of a part of a fold, by the fold's number and the part.
OtherScores = Mapping[tuple[int, str], np.ndarray]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _System:
    """A system is a network, a score file or a fusion of two, as it was tested on one fold."""

    figures: Entry
    failed: list[str]
    genuine_scores: np.ndarray
    threshold: float | None  # This gives the whole fold the FAR at which errors are analysed.
    fusion: Fusion | None

    @property
    def accepts(self) -> np.ndarray:
        """Whether each genuine pair passes the threshold."""
        return self.genuine_scores >= self.threshold


@dataclass(frozen=True)
class _TestedFold:
    number: int
    genuine_pairs: list[tuple[Label, Label]]
    systems: dict[str, _System]


def make_results(
    study: Study, files: Mapping[Path, OtherScores], show_prints: bool, command: str
) -> Entry:
    """Tests every system on every fold, writes the report, and returns what results.json holds."""
    shards = {name: Dataset(data.shards) for name, data in study.data.items()}
    labels, folds = study.split(FINETUNE)
    pretraining_labels, (pretraining,) = study.split(PRETRAIN)
    tuning = _data_entry(shards[FINETUNE], labels, {k: folds[k] for k in study.folds})
    impostors = min(parts["test"]["impostor_pairs"] for parts in tuning["folds"].values())
    far = next((far for far in fars_of(study.config) if allowed_errors(far, impostors)), None)
    tested = [_test_fold(study, k, folds[k], labels, shards, files, far) for k in study.folds]
    systems = {name: _system_entry(name, tested) for name in tested[0].systems}
    misses = _misses_entry(tested) if far and set(_VITS) <= set(study.models) else None

    first, rng = folds[study.folds[0]], np.random.default_rng(study.config.seed)
    sample = rng.permutation(first.positions("test", shards[FINETUNE].labels))
    sample = sample[: max(1, study.config.report.saliency_prints)]
    canvases = list(shards[FINETUNE].canvases(sample))
    shown = canvases[:_SHOWN] if show_prints else _synthetic_canvases(study)
    models, maps, origins = {}, {}, dict[str, Entry]()
    for model in study.models:
        runs = [Measures(study.folder(model, FINETUNE, number)) for number in study.folds]
        pretrained = Measures(study.folder(model, PRETRAIN))
        names = [repr(shards[FINETUNE].labels[position].name.encode()) for position in sample]
        saliency = runs[0].saliency("saliency", names, canvases)
        shares = over_folds(saliency["shares"].tolist())
        shares["prints"] = shares.pop("folds")
        if not show_prints:
            saliency = runs[0].saliency("synthetic_saliency", [_SHOWN_SEED, _SHOWN], shown)
        maps[model] = saliency["maps"]
        prints = pretraining.prints("test", pretraining_labels)
        vectors = pretrained.embeddings("test", shards[PRETRAIN], prints)
        roc = evaluate_embeddings(vectors, [label.finger for label in prints]).roc
        kept = {one.run.name: read_training(one.run) for one in (pretrained, *runs)}
        keys = ("step", "total_steps", "validation_eer")
        models[model] = runs[0].speed(canvases[0]) | {
            "share_of_print": shares,
            "started_from": kept[PRETRAIN]["before"],
            "checkpoints": {name: {key: run[key] for key in keys} for name, run in kept.items()},
            PRETRAIN: _verification(roc, study),
        }
        origins |= {f"{model}/{one.run.name}": {"sha256": one.digest()} for one in runs}

    results = {
        "fpvit": __version__,
        "config": study.config.to_dict() | {"canvas": dataclasses.asdict(study.canvas)},
        "folds": study.folds,
        "data": {
            PRETRAIN: _data_entry(shards[PRETRAIN], pretraining_labels, {0: pretraining}),
            FINETUNE: tuning,
            DISTRACTORS: len(shards[DISTRACTORS]) if DISTRACTORS in shards else 0,
        },
        "models": models,
        "systems": systems,
        "differences": _differences(systems, len(first.test) / len(first.train)),
        "analysed_far": far and rate_key(far),
        "sensors": _sensor_entries(tested) if far else None,
        "vit_misses": misses,
        "published": PUBLISHED,
        "provenance": {
            "command": command,
            "versions": versions(),
            "data": {name: one.identity for name, one in shards.items()},
            "systems": origins | {path.stem: of_score_file(path) for path in files},
        },
    }
    pictures = {"saliency": plot_saliency(shown, maps, show_prints)}
    if show_prints and misses and (pairs := misses["only_vit_concat"][:_SHOWN]):
        pictures["vit_misses"] = plot_misses(pairs, shards[FINETUNE])
    out = study.workdir / RESULTS
    results = write_document(out / "results.json", "fpvit results", 1, results)
    write_results(out, results, pictures, show_prints)
    return results


def _test_fold(
    study: Study,
    number: int,
    fold: Fold,
    labels: Sequence[Label],
    shards: Mapping[str, Dataset],
    files: Mapping[Path, OtherScores],
    far: float | None,
) -> _TestedFold:
    """Measures every system on the test subjects. Fusion is fitted on the validation subjects."""
    _log.info("Testing fold %d", number)
    prints = {part: fold.prints(part, labels) for part in SCORED_PARTS}
    vectors: dict[tuple[str, str], np.ndarray] = {}
    scores: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for model in study.models:
        measures = Measures(study.folder(model, FINETUNE, number))
        for part in SCORED_PARTS:
            rows = vectors[model, part] = measures.embeddings(part, shards[FINETUNE], prints[part])
            cosines = upper_triangle(np.asarray(cosine_scores(rows, rows)))
            scores[model][part] = np.fmax(cosines, -np.inf)  # A print that failed gives NaN.
        if others := shards.get(DISTRACTORS):
            vectors[model, DISTRACTORS] = measures.embeddings(DISTRACTORS, others, others.labels)
    for path, file in files.items():
        scores[path.stem] = {part: file[number, part] for part in SCORED_PARTS}
    tested, seed = prints["test"], study.config.seed
    compared = Comparisons((), [label.finger for label in tested])
    first, second = compared.listed()
    genuine = compared.owners.fingers[first] == compared.owners.fingers[second]

    def system(*members: str) -> _System:
        fusion, weights, array = None, [1.0], scores[members[0]]["test"]
        if len(members) > 1:
            validation, test = ([scores[name][part] for name in members] for part in SCORED_PARTS)
            fusion = fit_fusion(validation, [label.finger for label in prints["validation"]])
            weights, array = fusion.raw_weights, fusion(test)
        scored = score_array(array, compared, seed)
        roc, search = scored.trials.roc, None if DISTRACTORS in shards else scored.search
        # A score file has no scores against the distractors.
        if DISTRACTORS in shards and set(members) <= set(study.models):
            probes, distractors = (
                np.hstack(
                    [w**0.5 * vectors[m, part] for m, w in zip(members, weights, strict=True)]
                )
                for part in ("test", DISTRACTORS)
            )
            search = search_with_distractors(probes, distractors, compared, seed)
        figures = _verification(roc, study) | {"frr_curve": _miss_rates(roc, _CURVE_RATES)}
        if search:
            figures["search"] = _search_figures(search)
        has_score = np.zeros(len(tested), bool)
        has_score[first[array > -np.inf]] = has_score[second[array > -np.inf]] = True
        failed = [tested[index].name for index in np.flatnonzero(~has_score)]
        return _System(figures, failed, array[genuine], far and roc.threshold_at(far), fusion)

    # Each network is fused with each other network or matcher, except the two ViTs.
    fused = [pair for pair in itertools.combinations(study.models, 2) if pair != _VITS]
    fused += itertools.product(study.models, (path.stem for path in files))
    systems = {name: system(name) for name in scores}
    systems |= {" + ".join(members): system(*members) for members in fused}
    pairs = [(tested[a], tested[b]) for a, b in zip(first[genuine], second[genuine], strict=True)]
    return _TestedFold(number, pairs, systems)


def _verification(roc: Roc, study: Study) -> Entry:
    tars = {rate_key(far): roc.tar_at(far) for far in fars_of(study.config)}
    return {"eer": roc.eer, "tar_at_far": tars}


def _search_figures(search: Search) -> Entry:
    fnirs = _miss_rates(search.open_set, FPIRS)
    return {
        "gallery": len(search.protocol.gallery),
        "probes": len(search.protocol.probes),
        "cmc": {str(rank): found for rank, found in enumerate(search.cmc[:_RANKS].tolist(), 1)},
        "fnir_at_fpir": {key: fnirs.get(key) for key in map(rate_key, FPIRS)},
        "fnir_curve": _miss_rates(search.open_set, _CURVE_RATES),
    }


def _miss_rates(roc: Roc | None, rates: Sequence[float]) -> dict[str, float]:
    """Returns the miss rate at each false-alarm rate that there are enough pairs to measure."""
    hits = {rate_key(rate): roc.tar_at(rate) for rate in rates if roc}
    return {rate: 1 - hit for rate, hit in hits.items() if hit is not None}


def _system_entry(name: str, folds: Sequence[_TestedFold]) -> Entry:
    """Gives each figure that all folds have its mean and its deviation."""

    def summary(trees: list[Any]) -> Entry:
        if not isinstance(trees[0], dict):
            return over_folds(trees)
        keys = (key for key in trees[0] if all(key in tree for tree in trees))
        return {key: summary([tree[key] for tree in trees]) for key in keys}

    systems = [fold.systems[name] for fold in folds]
    entry = summary([system.figures for system in systems])
    if search := entry.setdefault("search", None):
        search |= {size: search[size]["folds"] for size in ("gallery", "probes")}
    fusions = [system.fusion for system in systems if system.fusion]
    return entry | {
        "members": name.split(" + ") if fusions else [],
        "failed": [print_ for system in systems for print_ in system.failed],
        "fusion": [vars(fusion) | {"raw_weights": fusion.raw_weights} for fusion in fusions],
    }


def _differences(systems: Mapping[str, Entry], tested_per_trained: float) -> list[Entry]:
    """Computes the paper's comparisons, and what fusion adds to each of its members."""
    pairs = [pair for pair in _COMPARED if set(pair) <= set(systems)]
    pairs += [(name, member) for name, entry in systems.items() for member in entry["members"]]

    def gap(ours: Entry, theirs: Entry) -> Entry:
        if "folds" in ours:
            return paired_difference(ours["folds"], theirs["folds"], tested_per_trained)
        return {key: gap(ours[key], theirs[key]) for key in ours}

    return [
        {"first": first, "second": second}
        | {key: gap(systems[first][key], systems[second][key]) for key in ("eer", "tar_at_far")}
        for first, second in pairs
    ]


def _sensor_entries(folds: Sequence[_TestedFold]) -> dict[str, list[Entry]]:
    """Pools the TAR of genuine pairs over folds, by each sensor and by each pair of sensors."""
    groups = defaultdict(list)
    for index, (first, second) in enumerate(pair for fold in folds for pair in fold.genuine_pairs):
        for group in {(first.sensor,), (second.sensor,), (*sorted([first.sensor, second.sensor]),)}:
            groups[group].append(index)
    accepted = {
        name: np.concatenate([fold.systems[name].accepts for fold in folds])
        for name in folds[0].systems
    }
    entries: dict[str, list[Entry]] = {"each": [], "pairs": []}
    for group, rows in sorted(groups.items()):
        tars = {name: float(hits[rows].mean()) for name, hits in accepted.items()}
        entry = {"sensors": list(group), "genuine_pairs": len(rows), "tar": tars}
        entries["each" if len(group) == 1 else "pairs"].append(entry)
    return entries


def _misses_entry(folds: Sequence[_TestedFold]) -> Entry:
    """Lists the genuine pairs that ViT misses and ViT Concat matches, the clearest first."""
    rescued: list[Entry] = []
    lost = 0
    for fold in folds:
        plain, concat = (fold.systems[name].accepts for name in _VITS)
        lost += int((plain & ~concat).sum())
        rescued += [
            {
                "fold": fold.number,
                "prints": [label.name for label in fold.genuine_pairs[index]],
                "scores": {name: float(fold.systems[name].genuine_scores[index]) for name in _VITS},
                "thresholds": {name: fold.systems[name].threshold for name in _VITS},
            }
            for index in np.flatnonzero(concat & ~plain)
        ]
    rescued.sort(key=lambda p: -min(abs(p["scores"][n] - p["thresholds"][n]) for n in _VITS))
    total = sum(len(fold.genuine_pairs) for fold in folds)
    return {"genuine_pairs": total, "only_vit": lost, "only_vit_concat": rescued}


def _data_entry(shards: Dataset, labels: Sequence[Label], folds: dict[int, Fold]) -> Entry:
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


def _synthetic_canvases(study: Study) -> list[Canvas]:
    """Makes prints for the saliency figure, so that the report shows no real one."""
    images = (Generator(_SHOWN_SEED).prints(number, 1)[0].image for number in range(_SHOWN))
    return [canvas_of(Source("", "", 500.0, image=image), study.canvas) for image in images]


class Measures:
    """Measures the model of one finished run, and keeps the results so that a rerun only draws."""

    def __init__(self, run: Path) -> None:
        self.run = run

    @cached_property
    def _model(self) -> Model:
        return load_model(self.run)

    def embeddings(self, name: str, shards: Dataset, labels: Sequence[Label]) -> np.ndarray:
        """Embeds `labels`, which are in the order of the shards. A failed print gets NaN."""
        names = [label.name for label in labels]

        def embed() -> Entry:
            outcomes = extract_from_canvases(self._model, canvases_in(shards, names))
            templates = collect(outcomes, self._model.identity, EMBEDDING, warn=False)
            return {"rows": templates.all_embeddings()}

        return self._kept(name, [shards.identity, len(names)], embed)["rows"]

    def digest(self) -> str:
        """Returns the SHA-256 of the model's weights and settings, as `evaluate` reports it."""
        return str(self._kept("digest", [], lambda: {"hex": self._model.identity.digest})["hex"])

    def speed(self, canvas: Canvas) -> Entry:
        """Times the network and the cosines on this host's devices, without the front end."""

        def measure() -> Entry:
            mesh = local_mesh()
            network, count = placed(self._model.network, mesh), 4 * batch_size_on(mesh)
            embedding_s = _median_s(lambda: embed_canvases(network, [canvas] * count, mesh))
            vectors = np.random.default_rng(0).normal(size=(_TIMED_PRINTS, network.width))
            matrix = ScoreMatrix(vectors.astype(np.float32), mesh)
            scored = sum(tile.scores.size for tile in matrix.tiles())
            matching_s = _median_s(
                lambda: [t.scores.block_until_ready().size for t in matrix.tiles()]
            )
            return {
                "parameters": count_parameters(network),
                "width": network.width,
                "embedding_ms": 1000 * embedding_s / count,
                "comparisons_per_second": scored / matching_s,
                "device": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
            }

        return {name: value.item() for name, value in self._kept("speed", [], measure).items()}

    def saliency(self, name: str, identity: object, canvases: Sequence[Canvas]) -> Entry:
        """Returns the saliency `maps`, and the `shares` of their prints that those cover."""

        def measure() -> Entry:
            listed = progress("saliency", len(canvases), "print", canvases)
            maps = [occlusion_saliency(self._model, canvas) for canvas in listed]
            shares = itertools.starmap(share_used, zip(maps, canvases, strict=True))
            return {"maps": np.array(maps, np.float32), "shares": list(shares)}

        return self._kept(name, identity, measure)

    def _kept(self, name: str, depends_on: object, measure: Callable[[], Entry]) -> Entry:
        """Returns a stored measurement, or measures anew if the weights or `depends_on` changed."""
        path = self.run / "measures" / f"{name}.npz"
        weights = read_description(self.run / IN_WORKDIR)["weights"]["sha256"]
        key = json.dumps([_MEASURES_VERSION, weights, depends_on])
        if path.exists():
            with contextlib.suppress(InputError):  # A damaged measurement is made again.
                stored = read_npz(path)
                if stored.pop("key", None) == key:
                    return stored
        found: Entry = {name: np.asarray(value) for name, value in measure().items()}
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, key=key, **found)
        stop_if_due()
        return found


def _median_s(work: Callable[[], object]) -> float:
    """Returns the median seconds that `work` takes, after one call to warm it up."""
    return statistics.median(timeit.repeat(work, number=1, repeat=6)[1:])
