"""Measures the trained runs of a reproduction, and writes its results."""

import contextlib
import dataclasses
import itertools
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from fpvit.evaluation import evaluate
from fpvit.evaluation.fusion import Fusion, fit_fusion
from fpvit.evaluation.identification import FPIRS
from fpvit.evaluation.intervals import over_folds, paired_difference
from fpvit.evaluation.labelled import canvases_in
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.systems import (
    Result,
    evaluate_embeddings,
    evaluate_matrix,
    rate_key,
    search_vectors,
)
from fpvit.evaluation.verification import Roc, pair_counts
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
from fpvit.training.paper.report import PUBLISHED, Pictures, write_results
from fpvit.training.paper.study import DISTRACTORS, FINETUNE, PRETRAIN, Study, fars_of

# Measures each trained network once, so that a rerun only has to redraw the report.

_VERSION = 1
_TIMED_PRINTS = 4096  # The rate of comparisons is timed on this many embeddings.
_TIMINGS = 5

Stored = dict[str, Any]


class Measures:
    """Measures the model of one finished run, and keeps the results in its workdir."""

    def __init__(self, run: Path) -> None:
        self._run = run

    @cached_property
    def _model(self) -> Model:
        return load_model(self._run)

    def embeddings(self, name: str, shards: Dataset, labels: Sequence[Label]) -> np.ndarray:
        """Embeds `labels`, which are in the order of the shards. A failed print gets NaN."""
        names = [label.name for label in labels]

        def embed() -> Stored:
            outcomes = extract_from_canvases(self._model, canvases_in(shards, names))
            templates = collect(outcomes, self._model.identity, EMBEDDING, warn=False)
            return {"rows": templates.all_embeddings()}

        return self._kept(name, [shards.identity, len(names)], embed)["rows"]

    def digest(self) -> str:
        """Returns the SHA-256 of the model's weights and settings, as `evaluate` reports it."""
        return str(self._kept("digest", [], lambda: {"hex": self._model.identity.digest})["hex"])

    def speed(self, canvas: Canvas) -> Stored:
        """Times the network and the cosines on this host's devices, without the front end."""

        def measure() -> Stored:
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

    def saliency(self, name: str, identity: object, canvases: Sequence[Canvas]) -> Stored:
        """Returns the saliency `maps`, and the `shares` of their prints that those cover."""

        def measure() -> Stored:
            listed = progress("saliency", len(canvases), "print", canvases)
            maps = [occlusion_saliency(self._model, canvas) for canvas in listed]
            shares = itertools.starmap(share_used, zip(maps, canvases, strict=True))
            return {"maps": np.array(maps, np.float32), "shares": list(shares)}

        return self._kept(name, identity, measure)

    def _kept(self, name: str, depends_on: object, measure: Callable[[], Stored]) -> Stored:
        """Returns a stored measurement, or measures anew if the weights or `depends_on` changed."""
        path = self._run / "measures" / f"{name}.npz"
        weights = read_description(self._run / IN_WORKDIR)["weights"]["sha256"]
        key = json.dumps([_VERSION, weights, depends_on])
        if path.exists():
            with contextlib.suppress(InputError):  # A damaged measurement is made again.
                stored = read_npz(path)
                if stored.pop("key", None) == key:
                    return stored
        found: Stored = {name: np.asarray(value) for name, value in measure().items()}
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, key=key, **found)
        stop_if_due()
        return found


def _median_s(work: Callable[[], object]) -> float:
    """Returns the median seconds that `work` takes, after one call to warm it up."""
    work()
    times = []
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


# Computes every system's scores and error rates on one fold.

VITS = ("vit", "vit_concat")

SCORED_PARTS = ("validation", "test")

# These are the embeddings of each part of a fold, and of any "distractors".
Vectors = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class System:
    """A system is a network, a score file or a fusion of two, with its results on one fold."""

    result: Result
    genuine_scores: np.ndarray
    members: tuple[str, ...] = ()
    fusion: Fusion | None = None

    def accepts(self, far: float) -> np.ndarray:
        """Tells which genuine pairs pass the threshold that gives the whole fold this FAR."""
        return self.genuine_scores >= self.result.roc.threshold_at(far)


@dataclass(frozen=True)
class TestedFold:
    """A tested fold holds the genuine pairs of its test part, and each system's results on it."""

    number: int
    genuine_pairs: list[tuple[Label, Label]]
    systems: dict[str, System]


def pairs_to_fuse(networks: Sequence[str], files: Sequence[str]) -> list[tuple[str, str]]:
    """Lists the pairs of systems to fuse.

    They are every two networks except the two ViTs, and each network with each other matcher.
    """
    among = [pair for pair in itertools.combinations(networks, 2) if pair != VITS]
    return [*among, *itertools.product(networks, files)]


def evaluate_fold(
    number: int,
    fold: Fold,
    labels: Sequence[Label],
    networks: Mapping[str, Vectors],
    files: Mapping[str, PairScores],
    seed: int,
) -> TestedFold:
    """Measures every system on the test subjects. Fusion is fitted on the validation subjects."""
    matrices, fingers = {}, {}
    for part in SCORED_PARTS:
        fingers[part] = [label.finger for label in fold.prints(part, labels)]
        matrices[part] = {name: _cosines(vectors[part]) for name, vectors in networks.items()}
        for name, pairs in files.items():
            matrices[part][name] = pairs.among(fold.positions(part, labels)).matrix()
    tested, own = fold.prints("test", labels), np.unique(fingers["test"], return_inverse=True)[1]
    genuine = np.nonzero(np.triu(own[:, None] == own, 1))
    has_distractors = any("distractors" in vectors for vectors in networks.values())

    def system(matrix: np.ndarray, weights: Mapping[str, float]) -> System:
        """Measures one matrix of scores. `weights` names the systems that it is made from."""
        unscored = np.flatnonzero(np.isneginf(matrix).sum(1) >= len(matrix) - 1)
        failed = {tested[index].name: "it has no score" for index in unscored}
        result = dataclasses.replace(evaluate_matrix(matrix, own, seed=seed), failed=failed)
        if has_distractors:
            search = None  # A score file has no scores against the distractors.
            if set(weights) <= set(networks):
                test, distractors = (
                    np.hstack([w**0.5 * networks[name][part] for name, w in weights.items()])
                    for part in ("test", "distractors")
                )
                search = search_vectors(test, own, seed, distractors)
            result = dataclasses.replace(result, search=search)
        return System(result, matrix[genuine])

    systems = {name: system(matrix, {name: 1.0}) for name, matrix in matrices["test"].items()}
    for members in pairs_to_fuse(list(networks), list(files)):
        validation, test = ([matrices[part][name] for name in members] for part in SCORED_PARTS)
        fusion = fit_fusion(validation, fingers["validation"])
        fused = system(fusion(test), dict(zip(members, fusion.raw_weights, strict=True)))
        systems[" + ".join(members)] = dataclasses.replace(fused, members=members, fusion=fusion)
    pairs_of_prints = [(tested[a], tested[b]) for a, b in zip(*genuine, strict=True)]
    return TestedFold(number, pairs_of_prints, systems)


def _cosines(rows: np.ndarray) -> np.ndarray:
    """Scores every pair of stored embeddings. A row of NaN is a print that failed."""
    return np.nan_to_num(np.asarray(cosine_scores(rows, rows)), nan=-np.inf)


# Gathers the folds into the entries of results.json.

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


def data_entry(shards: Dataset, labels: Sequence[Label], folds: dict[int, Fold]) -> Entry:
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


# Measures the trained runs of a reproduction, and writes its results.

RESULTS = "results"
_SHOWN = 4  # The saliency figure shows this many prints, and the figure of misses this many pairs.
_SHOWN_SEED = 77

_log = logging.getLogger(__name__)


def make_results(
    study: Study,
    files: Mapping[str, PairScores],
    show_prints: bool,
    command: str,
    score_paths: Sequence[Path],
) -> dict[str, Any]:
    """Tests every system on every fold, and writes results.json, the tables and the report.

    Returns the content of results.json.
    """
    shards = {name: Dataset(data.shards) for name, data in study.data.items()}
    fars, (labels, every_fold) = fars_of(study.config), study.split(FINETUNE)
    folds = {number: every_fold[number] for number in study.folds}
    tested = []
    for number, fold in folds.items():
        _log.info("Testing fold %d", number)
        networks = {m: _vectors(study, m, number, fold, labels, shards) for m in study.models}
        tested.append(evaluate_fold(number, fold, labels, networks, files, study.config.seed))

    pretraining_labels, (pretraining,) = study.split(PRETRAIN)
    data = {
        PRETRAIN: data_entry(shards[PRETRAIN], pretraining_labels, {0: pretraining}),
        FINETUNE: data_entry(shards[FINETUNE], labels, folds),
        DISTRACTORS: len(shards[DISTRACTORS]) if DISTRACTORS in shards else 0,
    }
    first = folds[study.folds[0]]
    sample = _sample(study, shards[FINETUNE], first)
    models, maps = {}, {}
    for model in study.models:
        measures = Measures(study.folder(model, FINETUNE, study.folds[0]))
        saliency = measures.saliency("saliency", [str(one["name"]) for one in sample], sample)
        shares = over_folds(saliency["shares"].tolist())
        shares["prints"] = shares.pop("folds")
        models[model] = measures.speed(sample[0]) | {
            "share_of_print": shares,
            **_origin(study, model),
            PRETRAIN: _pretrained(study, model, pretraining.prints("test", pretraining_labels)),
        }
        maps[model] = saliency["maps"]

    systems = {name: system_entry(name, tested, fars) for name in tested[0].systems}
    far = _measurable(tested, fars)
    has_both = far is not None and set(VITS) <= set(study.models)
    results = {
        "fpvit": __version__,
        "config": study.config.to_dict() | {"canvas": dataclasses.asdict(study.canvas)},
        "folds": study.folds,
        "data": data,
        "models": models,
        "systems": systems,
        "differences": difference_entries(systems, len(first.test) / len(first.train)),
        "analysed_far": far and rate_key(far),
        "sensors": sensor_entries(tested, far) if far else None,
        "vit_misses": rescued_entry(tested, far) if far and has_both else None,
        "published": PUBLISHED,
        "provenance": {
            "command": command,
            "versions": evaluate.versions(),
            "data": {name: one.identity for name, one in shards.items()},
            "systems": _hashes(study, score_paths),
        },
    }
    pictures = (
        _real_pictures(shards[FINETUNE], sample, maps, results["vit_misses"])
        if show_prints
        else _synthetic_pictures(study)
    )
    out = study.workdir / RESULTS
    results = write_document(out / "results.json", "fpvit results", 1, results)
    write_results(out, results, pictures)
    return results


def _vectors(
    study: Study,
    model: str,
    number: int,
    fold: Fold,
    labels: Sequence[Label],
    shards: Mapping[str, Dataset],
) -> dict[str, np.ndarray]:
    """Embeds the validation and test prints of a fold, and any distractors, with its network."""
    measures = Measures(study.folder(model, FINETUNE, number))
    wanted = {part: (shards[FINETUNE], fold.prints(part, labels)) for part in SCORED_PARTS}
    if DISTRACTORS in shards:
        wanted[DISTRACTORS] = shards[DISTRACTORS], shards[DISTRACTORS].labels
    return {part: measures.embeddings(part, *prints) for part, prints in wanted.items()}


def _hashes(study: Study, score_paths: Sequence[Path]) -> dict[str, dict[str, Any]]:
    """Returns the hash of each tested network and score file."""
    runs = (study.folder(model, FINETUNE, k) for model in study.models for k in study.folds)
    found = {f"{run.parent.name}/{run.name}": {"sha256": Measures(run).digest()} for run in runs}
    return found | {path.stem: evaluate.of_score_file(path) for path in score_paths}


def _origin(study: Study, model: str) -> dict[str, Any]:
    """Reports which weights a network started from, and which checkpoint each run kept."""
    runs = [study.folder(model, PRETRAIN), *(study.folder(model, FINETUNE, k) for k in study.folds)]
    chosen = {run.name: read_training(run) for run in runs}
    keys = ("step", "total_steps", "validation_eer")
    return {
        "started_from": chosen[PRETRAIN]["before"],
        "checkpoints": {name: {key: run[key] for key in keys} for name, run in chosen.items()},
    }


def _pretrained(study: Study, model: str, tested: Sequence[Label]) -> dict[str, Any]:
    """Measures a network after pretraining, on the test fingers of the pretraining data."""
    shards = Dataset(study.data[PRETRAIN].shards)
    rows = Measures(study.folder(model, PRETRAIN)).embeddings("test", shards, tested)
    roc = evaluate_embeddings(rows, [label.finger for label in tested]).roc
    tars = {rate_key(far): roc.tar_at(far) for far in fars_of(study.config)}
    return {"eer": roc.eer, "tar_at_far": tars}


def _measurable(folds: Sequence[TestedFold], fars: Sequence[float]) -> float | None:
    """Returns the first FAR that every fold has enough impostor pairs to measure, if any."""
    rocs = [system.result.roc for fold in folds for system in fold.systems.values()]
    return next((far for far in fars if all(roc.tar_at(far) is not None for roc in rocs)), None)


def _sample(study: Study, shards: Dataset, fold: Fold) -> list[Canvas]:
    """Reads a random sample of a fold's test prints, for saliency and timing."""
    order = np.random.default_rng(study.config.seed).permutation(
        fold.positions("test", shards.labels)
    )
    return list(shards.canvases(order[: max(1, study.config.report.saliency_prints)]))


def _real_pictures(
    shards: Dataset, sample: Sequence[Canvas], maps: Mapping[str, np.ndarray], misses: Any
) -> Pictures:
    """Collects the real prints that the report shows when --show-prints is given."""

    def image_of(name: str) -> np.ndarray:
        return shards.read(shards.positions_of({name}))[0]["image"]

    pairs = misses["only_vit_concat"][:_SHOWN] if misses else []
    images = [[image_of(name) for name in pair["prints"]] for pair in pairs]
    return Pictures(sample[:_SHOWN], {m: heat[:_SHOWN] for m, heat in maps.items()}, images, True)


def _synthetic_pictures(study: Study) -> Pictures:
    """Makes synthetic prints and their saliency maps, so that the report shows no real print."""
    canvases = []
    for number in range(_SHOWN):
        (print_,) = Generator(_SHOWN_SEED).prints(number, 1)
        source = Source(str(number), "", 500.0, image=print_.image)
        canvases.append(canvas_of(source, study.canvas))
    runs = {model: study.folder(model, FINETUNE, study.folds[0]) for model in study.models}
    maps = {
        model: Measures(run).saliency("synthetic_saliency", [_SHOWN_SEED, _SHOWN], canvases)["maps"]
        for model, run in runs.items()
    }
    return Pictures(canvases, maps, [], False)
