"""Scores the pairs of an evaluation with each system, and gathers what is to be shown."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpvit import __version__
from fpvit.base import hosts
from fpvit.base.checksums import sha256_of
from fpvit.base.errors import InputError
from fpvit.base.mesh import local_mesh, make_mesh
from fpvit.base.storage import absolute, atomic
from fpvit.base.terminal import progress
from fpvit.evaluation import suspects
from fpvit.evaluation.fusion import Fusion, equal_fusion, file_matrices
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.systems import (
    Curves,
    Result,
    Scored,
    curves_of,
    measure,
    of_file,
    paired_differences,
    score_array,
    score_listed,
    score_vectors,
    stored_estimates,
)
from fpvit.evaluation.tested_prints import IN_GALLERY, Selection, TestedPrints
from fpvit.evaluation.trials import Trials
from fpvit.inference import trained_on
from fpvit.inference.model import Model, history
from fpvit.inference.model_files import IN_WORKDIR, ModelChoice
from fpvit.inference.scoring import write_listed_scores
from fpvit.matching import local_on_devices
from fpvit.matching.matcher import (
    CODES,
    EMBEDDING,
    MINUTIAE,
    RERANK,
    WITH_LOCAL_MATCHER,
    Matcher,
    reranked,
)
from fpvit.matching.scores import ScoreMatrix, listed_scores

# Chooses the names that models and score files have in a report.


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


# Scores the pairs of an evaluation with one model, in any way of scoring.

_ROWS_AT_ONCE = 1 << 16


class ModelScores:
    """This class extracts a model's templates of the tested prints, and scores their pairs.

    Attributes:
        sets: The templates of each side of the tested prints.
        marks: A value for each print that is equal for identical images.
        quality: A value for each print that is higher for a better one.
    """

    def __init__(
        self, model: Model, tested: TestedPrints, scoring: str, workers: int | None = None
    ) -> None:
        self._model, self._tested, self._scoring = model, tested, scoring
        self._parts = [side.extracted(model, scoring, workers) for side in tested.sides]
        self.sets = [part.templates for part in self._parts]
        self.marks = [mark for part in self._parts for mark in part.marks]
        self.quality = np.concatenate([part.quality for part in self._parts])

    def scored(self, seed: int) -> Scored:
        """Scores the pairs. Those of embeddings are not held, so they may be any number."""
        if self._scoring in WITH_LOCAL_MATCHER:
            return score_array(self.array, self._tested.compared, seed)
        return score_vectors(self._embeddings, self._tested.compared, seed, self._scoring == CODES)

    def result(self, scored: Scored) -> Result:
        """Measures what `scored` gave, and adds what is known of the model and the prints."""
        result = measure(scored, self._tested.compared, self.quality)
        sides = zip(("", IN_GALLERY), self.sets, strict=False)
        notes = ["Every pair is re-scored with the local matcher."] * (self._scoring == RERANK)
        return dataclasses.replace(
            result,
            failed={mark + name: why for mark, one in sides for name, why in one.failed.items()},
            notes=(*notes, *result.notes),
            scoring=self._scoring,
            parts=result.parts | {"training_overlap": self._overlap()},
        )

    @functools.cached_property
    def array(self) -> np.ndarray:
        """All the scores, in the form that `score_array` takes."""
        compared, calibration = self._tested.compared, self._model.calibration
        if compared.pairs is None:
            matrix = self.sets[0].match(Matcher(self._scoring, calibration), *self.sets[1:])
            return matrix if compared.probes is None else matrix.ravel()
        if self._scoring == MINUTIAE:
            return self._local_scores(*compared.pairs)
        scores = listed_scores(self._embeddings, *compared.pairs, self._scoring == CODES)
        if self._scoring == RERANK:
            scores = reranked(scores, self._local_scores(*compared.pairs), calibration.cosine_share)
        return np.fmax(scores, -np.inf)

    def save_matrix(self, path: Path) -> None:
        """Writes the scores of every pair as an .npy file."""
        (templates,) = self.sets
        if self._scoring not in WITH_LOCAL_MATCHER:
            assert templates.embeddings is not None
            tiles = ScoreMatrix(templates.embeddings, make_mesh(), bits=self._scoring == CODES)
            tiles.save(path, np.flatnonzero(templates.usable), len(templates.names))
        elif hosts.is_writer():
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.save(file, self.array)

    def save_list(self, path: Path) -> None:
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
            write_listed_scores(path, self._tested.names(mark=""), rows)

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
                found.append(local_on_devices.match(probe, others, local_mesh())[0])
                bar.update(len(pairs))
        scores = np.full(len(first), -np.inf, np.float32)
        scores[wanted] = hosts.joined_rows(np.hstack(found)) if is_shared else np.hstack(found)
        return scores

    def _overlap(self) -> dict[str, Any] | None:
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
                # A model of release 0.1.0 records only which shards it was trained on.
                for run in history(training):
                    if run.get("data_identity") == side.identity:
                        sources.add(run["data"])
                        is_complete = False
        found = {"subjects": sorted(subjects), "images": images, "training_data": sorted(sources)}
        return found | {"is_complete": is_complete} if sources else None


# Measures the systems of one evaluation in turn, and gathers what is to be said of them all.


@dataclass(frozen=True)
class ScoreFile:
    """This class holds another matcher's scores for the pairs that a protocol compares."""

    path: Path
    pairs: PairScores
    compared: Comparisons
    scored: Scored
    flat: np.ndarray | None  # This has a score for each of `compared.listed()`, under a protocol.

    @classmethod
    def read(
        cls, path: Path, tested: TestedPrints | None, selection: Selection, seed: int
    ) -> "ScoreFile":
        """Reads a file. Under a protocol, it must score every pair of that protocol."""
        if tested:
            pairs, compared = tested.read_scores(path), tested.compared
        else:
            pairs, compared = selection.read_alone(path)
        if compared.is_every_pair:
            return cls(path, pairs, compared, score_listed(pairs, compared, seed), None)
        if tested:
            tested.require_room_for_scores()
        try:
            flat = pairs.of(compared.listed())
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        return cls(path, pairs, compared, score_array(flat, compared, seed), flat)


class MeasuredSystems:
    """This class takes the models one at a time, and then the score files and their fusion.

    Attributes:
        results: The result of each system, by name.
    """

    def __init__(
        self,
        tested: TestedPrints | None,
        seed: int,
        fuses: bool = False,
        files: Mapping[str, ScoreFile] | None = None,
    ) -> None:
        self.results: dict[str, Result] = {}
        self._tested, self._seed, self._files = tested, seed, files or {}
        self._compared: dict[str, Comparisons] = {}
        self._of_files = self._arrays_of_files() if fuses else None
        self._of_models: list[np.ndarray] = []
        # The first model tells the quality of each print, and which images are identical.
        self._quality: np.ndarray | None = None
        self._marks: Sequence[Hashable] = ()
        # Labels are judged by the system with the lowest EER, so only its trials are kept.
        self._best: tuple[str, Trials] | None = None
        self._doubted: list[suspects.Suspect] = []

    def add_model(self, name: str, scores: ModelScores) -> None:
        """Measures a model."""
        assert self._tested
        scored = scores.scored(self._seed)
        self._add(name, scores.result(scored), scored, self._tested.compared)
        if self._quality is None:
            self._quality, self._marks = scores.quality, scores.marks
        if self._of_files is not None:
            self._of_models.append(scores.array)

    def finish(self, fitted: Fusion | None = None) -> None:
        """Measures the score files and any fusion, and looks for prints with wrong labels."""
        for name, file in self._files.items():
            result = of_file(measure(file.scored, file.compared, self._quality), file.pairs)
            self._add(name, result, file.scored, file.compared)
        if self._of_files is not None:
            self._add_fusion([*self._of_models, *self._of_files], fitted)
        assert self._best
        name, trials = self._best
        are_cosines = self.results[name].scoring == EMBEDDING
        self._doubted = suspects.find_suspects(trials, self._compared[name], are_cosines)

    def suspects(self) -> list[dict[str, Any]]:
        """Lists the prints that are probably copies, or filed under the wrong finger."""
        assert self._best
        keys = self._marks or (self._tested.file_hashes() if self._tested else ())
        found = [*suspects.copies(keys), *self._doubted]
        return suspects.described(found, self._compared[self._best[0]])

    def metrics(self, protocol: str, provenance: dict[str, Any]) -> dict[str, Any]:
        """Returns the content of metrics.json."""
        assert self._best
        estimates = {name: result.estimates for name, result in self.results.items()}
        pairs = {name: compared.digest() for name, compared in self._compared.items()}
        return {
            "fpvit": __version__,
            **(self._tested.described() if self._tested else {"data": None, "gallery": None}),
            "protocol": protocol,
            "seed": self._seed,
            "systems": {name: result.metrics() for name, result in self.results.items()},
            "differences": paired_differences(estimates, pairs),
            "suspects": self.suspects(),
            "suspects_judged_by": self._best[0],
            "provenance": json.loads(json.dumps(provenance)),  # A config's tuples become lists.
        }

    def curves(self) -> dict[str, Curves]:
        """Returns each system's entry in curves.json.

        Its "measured_on" is equal for two systems that had the same pairs of the same images. With
        no data, only the score files tell which images those are.
        """
        if self._tested:
            images = [side.content_identity() for side in self._tested.sides]
        else:
            images = [sha256_of(file.path) for file in self._files.values()]
        curves = {}
        for name, result in self.results.items():
            key = json.dumps([images, self._compared[name].digest(), self._seed]).encode()
            curves[name] = curves_of(result) | {
                "measured_on": hashlib.sha256(key).hexdigest(),
                "estimates": stored_estimates(result.estimates),
            }
        return curves

    def _add(self, name: str, result: Result, scored: Scored, compared: Comparisons) -> None:
        if self._tested:
            result = dataclasses.replace(result, notes=(*self._tested.notes, *result.notes))
        self.results[name], self._compared[name] = result, compared
        if not self._best or result.roc.eer < self.results[self._best[0]].roc.eer:
            self._best = name, scored.trials

    def _arrays_of_files(self) -> list[np.ndarray]:
        """Returns each file's scores in the form of a model's, and refuses files with gaps."""
        files = list(self._files.values())
        if not files or files[0].flat is None:
            prints = self._tested.sides[0] if self._tested else None
            return file_matrices({f.path: f.pairs for f in files}, prints)[0] if files else []
        for file in files:
            if file.compared.names != files[0].compared.names:
                raise InputError(
                    f"{file.path} and {files[0].path} do not name the same prints. Give the "
                    "labelled prints too, and those that a file leaves out count as failed."
                )
        return [file.flat for file in files if file.flat is not None]

    def _add_fusion(self, arrays: list[np.ndarray], fitted: Fusion | None) -> None:
        fusion, compared = fitted or equal_fusion(arrays), next(iter(self._compared.values()))
        scored = score_array(fusion(arrays), compared, self._seed)
        result = measure(scored, compared, self._quality)
        members = zip(self.results, fusion.weights, strict=True)
        weights = ", ".join(f"{name} {weight:.3f}" for name, weight in members)
        how = f"fitted on other prints: {weights}" if fitted else "equal"
        first, *others = (member.failed for member in self.results.values())
        failed = {name: why for name, why in first.items() if all(name in one for one in others)}
        notes = (f"The weights of the normalised scores are {how}.", *result.notes)
        result = dataclasses.replace(result, failed=failed, notes=notes)
        self._add(" + ".join(self.results), result, scored, compared)
