"""Scores the pairs of an evaluation with each system, and gathers what is to be shown."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from fpvit import __version__
from fpvit.base import hosts
from fpvit.base.errors import InputError
from fpvit.base.mesh import make_mesh
from fpvit.base.storage import MayReplace, absolute, atomic
from fpvit.base.terminal import progress
from fpvit.evaluation import fvc, label_check, systems
from fpvit.evaluation.fusion import Fusion, equal_fusion
from fpvit.evaluation.labelled import IN_GALLERY, TestedPrints
from fpvit.evaluation.suspects import copies, described, find_suspects
from fpvit.evaluation.systems import Curves, Entry, Result, Scored
from fpvit.evaluation.trials import upper_triangle
from fpvit.inference import trained_on
from fpvit.inference.model import Model, history
from fpvit.inference.model_files import IN_WORKDIR, ModelChoice
from fpvit.inference.scoring import write_listed_scores
from fpvit.matching import matcher
from fpvit.matching.matcher import CODES, EMBEDDING, MINUTIAE, RERANK, WITH_LOCAL_MATCHER
from fpvit.matching.scores import ScoreMatrix, listed_scores

_ROWS_AT_ONCE = 1 << 16


class Evaluation:
    """This class measures systems one at a time, and then says what is to be said of them all.

    Attributes:
        results: The result of each system, by name.
    """

    def __init__(self, tested: TestedPrints | None, seed: int) -> None:
        """Takes the prints, which score files can do without, and the seed of the searches."""
        self.results: dict[str, Result] = {}
        self._tested, self._seed = tested, seed
        self._digests: dict[str, str] = {}
        # The first model tells the quality of each print, and which images are identical.
        self._quality: np.ndarray | None = None
        self._marks: Sequence[Hashable] = ()
        # Labels are judged by the system with the lowest EER, so only its scores are kept.
        self._best: tuple[str, Scored] | None = None
        self._agreements: dict[str, label_check.Agreement] = {}

    def add_model(self, name: str, scores: "ModelScores") -> None:
        """Measures a model."""
        if self._quality is None:
            self._quality, self._marks = scores.quality, scores.marks
        self.add(name, scores.scored(self._seed), scores)

    def add(self, name: str, scored: Scored, model: "ModelScores | None" = None) -> None:
        """Measures any system. One that is no `model` takes the first model's qualities."""
        notes = [*(self._tested.notes if self._tested else ()), *scored.notes]
        if (sets := len(set(scored.compared.sets))) > 1:
            notes.append(
                f"The overall figures, curves and differences join {sets} sets under one "
                "threshold. Only a single set's row compares with published figures."
            )
        scored = dataclasses.replace(scored, notes=tuple(notes))
        self.results[name] = systems.measure(scored, model.quality if model else self._quality)
        if sets:
            self.results[name].parts["by_fvc_set"] = fvc.by_set(scored)
        self._agreements[name] = label_check.agreement_of(
            scored.trials, model.embeddings if model else None, bool(model and model.is_packaged)
        )
        self._digests[name] = scored.compared.digest()
        if not self._best or scored.trials.roc.eer < self._best[1].trials.roc.eer:
            self._best = name, scored

    def add_fusion(self, arrays: Sequence[np.ndarray], fitted: Fusion | None) -> None:
        """Measures the fusion of all the systems so far, whose scores are in `arrays`."""
        assert self._best
        fusion = fitted or equal_fusion(arrays)
        members = zip(self.results, fusion.weights, strict=True)
        weights = ", ".join(f"{name} {weight:.3f}" for name, weight in members)
        how = f"fitted on other prints: {weights}" if fitted else "equal"
        first, *others = (member.failed for member in self.results.values())
        scored = dataclasses.replace(
            systems.score_array(fusion(arrays), self._best[1].compared, self._seed),
            failed={name: why for name, why in first.items() if all(name in o for o in others)},
            notes=(f"The weights of the normalised scores are {how}.",),
        )
        self.add(" + ".join(self.results), scored)

    def suspects(self) -> Entry:
        """Looks for copies and wrong labels, and returns their keys of metrics.json."""
        assert self._best
        name, scored = self._best
        sides = self._tested.sides if self._tested else []
        found = copies(self._marks or [one for side in sides for one in side.file_hashes()])
        found += find_suspects(scored.trials, scored.compared, scored.scoring == EMBEDDING)
        return {"suspects": described(found, scored.compared), "suspects_judged_by": name}

    def judge_labels(self) -> None:
        """Gives a result a warning if the scores contradict the labels on a large scale."""
        # Under wrong labels, the lowest EER does not show which system is the best judge of them.
        judge = max(self._agreements, key=lambda name: self._agreements[name].matched)
        if warning := self._agreements[judge].warning():
            self.results[judge].parts["label_warning"] = warning

    def report(self, protocol: str, provenance: Entry) -> tuple[Entry, dict[str, Curves]]:
        """Returns the figures for metrics.json, and each system's entry in curves.json.

        An entry's "measured_on" is equal for two systems that had the same pairs of the same
        images. With no data, only the score files tell which images those are.
        """
        estimates = {name: result.estimates for name, result in self.results.items()}
        self.judge_labels()
        metrics = {
            "fpvit": __version__,
            **(self._tested.described() if self._tested else {"data": None, "gallery": None}),
            "protocol": protocol,
            "seed": self._seed,
            "systems": {name: result.metrics() for name, result in self.results.items()},
            "differences": systems.paired_differences(estimates, self._digests),
            "provenance": json.loads(json.dumps(provenance)),  # A config's tuples become lists.
        }
        images = [origin["sha256"] for origin in provenance["systems"].values()]
        if self._tested:
            images = [side.content_identity() for side in self._tested.sides]
        curves = {}
        for name, result in self.results.items():
            key = json.dumps([images, self._digests[name], self._seed]).encode()
            curves[name] = systems.curves_of(result) | {
                "measured_on": hashlib.sha256(key).hexdigest(),
                "estimates": systems.stored_estimates(result.estimates),
            }
        return metrics, curves


class ModelScores:
    """This class extracts a model's templates of the tested prints, and scores their pairs.

    Attributes:
        sets: The templates of each side of the tested prints.
        marks: A value for each print that is equal for identical images.
        quality: A value for each print that is higher for a better one.
        is_packaged: Whether the model is one of fpvit's own, which are known to work.
    """

    def __init__(
        self, model: Model, tested: TestedPrints, scoring: str, workers: int | None = None
    ) -> None:
        self._model, self._tested, self._scoring = model, tested, scoring
        self._parts = [side.extracted(model, scoring, workers) for side in tested.sides]
        self.sets = [part.templates for part in self._parts]
        self.marks = [mark for part in self._parts for mark in part.marks]
        self.quality = np.concatenate([part.quality for part in self._parts])
        self.is_packaged = model.identity.name is not None

    @property
    def embeddings(self) -> np.ndarray | None:
        """The embedding of each print, unless only the local matcher is measured."""
        return None if self._scoring == MINUTIAE else self._embeddings

    def scored(self, seed: int) -> Scored:
        """Scores the pairs. Those of embeddings are not held, so they may be any number."""
        compared, notes = self._tested.compared, []
        if self._scoring in WITH_LOCAL_MATCHER:
            scored = systems.score_array(self.array, compared, seed)
        else:
            scored = systems.score_vectors(self._embeddings, compared, seed, self._scoring == CODES)
        if self._scoring == RERANK:
            notes.append("Every pair is re-scored with the local matcher.")
        sides = zip(("", IN_GALLERY), self.sets, strict=False)
        return dataclasses.replace(
            scored,
            failed={mark + name: why for mark, one in sides for name, why in one.failed.items()},
            notes=tuple(notes),
            scoring=self._scoring,
            training_overlap=self._overlap(),
        )

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The score of each pair that is compared, as `score_array` takes them."""
        compared, calibration = self._tested.compared, self._model.calibration
        if compared.pairs is None:
            return upper_triangle(self._matrix) if compared.probes is None else self._matrix.ravel()
        if self._scoring == MINUTIAE:
            return self._local_scores(*compared.pairs)
        scores = listed_scores(self._embeddings, *compared.pairs, self._scoring == CODES)
        if self._scoring == RERANK:
            scores = matcher.reranked(
                scores, self._local_scores(*compared.pairs), calibration.cosine_share
            )
        return np.fmax(scores, -np.inf)

    def save_matrix(self, path: Path, may_replace: MayReplace) -> None:
        """Writes the scores of every pair as an .npy file."""
        (templates,) = self.sets
        if self._scoring not in WITH_LOCAL_MATCHER:
            assert templates.embeddings is not None
            tiles = ScoreMatrix(templates.embeddings, make_mesh(), bits=self._scoring == CODES)
            tiles.save(path, np.flatnonzero(templates.usable), len(templates.names), may_replace)
        elif hosts.is_writer():
            with atomic(path, may_replace=may_replace) as scratch, scratch.open("wb") as file:
                np.save(file, self._matrix)

    def save_list(self, path: Path, may_replace: MayReplace) -> None:
        """Writes the scores of a protocol's pairs as a score file."""
        columns = (*self._tested.compared.listed(), self.array)
        rows = (
            row
            for start in range(0, len(self.array), _ROWS_AT_ONCE)
            for row in zip(
                *(c[start : start + _ROWS_AT_ONCE].tolist() for c in columns), strict=True
            )
        )
        if hosts.is_writer():
            write_listed_scores(path, self._tested.names(mark=""), rows, may_replace)

    @functools.cached_property
    def _matrix(self) -> np.ndarray:
        return self.sets[0].match(
            matcher.Matcher(self._scoring, self._model.calibration), *self.sets[1:]
        )

    @functools.cached_property
    def _embeddings(self) -> np.ndarray:
        parts = [one.all_embeddings() for one in self.sets]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _local_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Runs the local matcher on the listed pairs alone, with one probe at a time."""
        probes, gallery = self.sets[0].local, self.sets[-1].local
        assert probes is not None and gallery is not None
        usable = np.concatenate([one.usable for one in self.sets])
        row_of = np.concatenate([np.cumsum(one.usable) - 1 for one in self.sets])
        wanted = np.flatnonzero(usable[first] & usable[second])
        wanted = wanted[np.argsort(first[wanted], kind="stable")]
        is_shared = self.sets[0].on_all_hosts
        own = hosts.own_share(wanted) if is_shared else wanted
        found = [np.empty(0, np.float32)]
        with progress("match", len(own), "pair") as bar:
            for pairs in filter(len, np.split(own, 1 + np.flatnonzero(np.diff(first[own])))):
                probe, others = probes[row_of[first[pairs[:1]]]], gallery[row_of[second[pairs]]]
                found.append(matcher.local_scores(probe, others, job_pairs=len(own))[0])
                bar.update(len(pairs))
        scores = np.full(len(first), -np.inf, np.float32)
        scores[wanted] = hosts.joined_rows(np.hstack(found)) if is_shared else np.hstack(found)
        return scores

    def _overlap(self) -> Entry | None:
        """Says which of the prints the network was trained on, or returns None if it knows none."""
        if self._scoring == MINUTIAE:
            return None
        training, subjects, sources, images = self._model.training, set(), set(), 0
        recorded = {record["data_identity"] for record in trained_on.records_in(training)}
        is_complete = True
        for side, part in zip(self._tested.sides, self._parts, strict=True):
            seen = trained_on.overlap(training, side.subjects, part.marks, side.identity)
            subjects.update(seen.subjects)
            sources.update(seen.sources)
            images += len(seen.images)
            is_complete &= seen.is_complete
            if side.identity not in {None, *recorded} and not side.are_held_out:
                # A model of fpvit 0.1.0 records only which shards it was trained on.
                for run in history(training):
                    if run.get("data_identity") == side.identity:
                        sources.add(run["data"])
                        is_complete = False
        found = {"subjects": sorted(subjects), "images": images, "training_data": sorted(sources)}
        return found | {"is_complete": is_complete} if sources else None


def system_names(models: list[ModelChoice], scores: list[Path]) -> dict[Path, str]:
    """Names each system by the end of its path, with as many folders as tell it from the others.

    A packaged model goes by its name.
    """
    parts = {path: (*_parts(path)[:-1], label) if label else _parts(path) for path, label in models}
    parts = {path: p[:-1] if p[-1] == IN_WORKDIR else p for path, p in parts.items()}
    parts |= {path: (*_parts(path)[:-1], path.stem) for path in scores}
    if len(set(parts.values())) < len(models) + len(scores):
        raise InputError("Two of the models and score files are the same, or have the same name.")

    def shortest(own: tuple[str, ...]) -> str:
        others = [other for other in parts.values() if other != own]
        depth = 1
        while any(other[-depth:] == own[-depth:] for other in others):
            depth += 1
        return "/".join(own[-depth:])

    return {path: shortest(own) for path, own in parts.items()}


def _parts(path: Path) -> tuple[str, ...]:
    root, *names = absolute(str(path)).split("/")
    return (root or "/", *names)
