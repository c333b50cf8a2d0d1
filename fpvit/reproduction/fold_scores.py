"""Computes every system's scores and error rates on one fold."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fpvit.data.folds import Fold
from fpvit.data.schema import Label
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.score_fusion import Fusion, fit_fusion
from fpvit.evaluation.systems import Result, evaluate_matrix, search_vectors
from fpvit.matching.scores import cosine_scores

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
