"""Computes all the figures of one system, from its embeddings or from its pair scores."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.evaluation.identification import (
    FPIRS,
    LEFT_OUT_SHARE,
    Search,
    draw_protocol,
    search_rates,
)
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.verification import FARS, Roc, roc_of_matrix, roc_of_scores
from fpvit.matching.mate_ranks import search_embeddings, standing
from fpvit.matching.scores import ScoreMatrix
from fpvit.parallel.mesh import make_mesh

UPSIDE_DOWN = "Impostors outscore mates. Higher must mean more alike, so negate any distances."
_RANKS = (1, 2, 3, 5, 10, 20, 50, 100)
_UNIT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Result:
    """This class holds the error rates of one system, which is a model or a set of scores.

    Attributes:
        roc: The verification curve, with `eer`, `tar_at` and `threshold_at`.
        search: The closed-set and open-set search results, or None if search was not possible.
        failed: The reason for each print that has no score, by name.
        notes: Remarks for the report, such as why a figure is missing.
        scoring: How a model's pairs were scored: "embedding", "rerank" or "minutiae".
    """

    roc: Roc
    search: Search | None
    failed: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    scoring: str | None = None

    def metrics(self) -> dict[str, Any]:
        """Summarises the result.

        Returns:
            This system's entry in metrics.json.
        """
        roc, notes = self.roc, list(self.notes)
        tars = {rate_key(far): roc.tar_at(far) for far in FARS}
        if beyond := [far for far in FARS if roc.tar_at(far) is None]:
            notes.append(
                f"TAR at FAR {100 * beyond[0]:g}% and below is not measured: it needs "
                f"{round(1 / beyond[0]):,} impostor pairs, and there are {roc.impostor_pairs:,}."
            )
        return {
            "genuine_pairs": roc.genuine_pairs,
            "impostor_pairs": roc.impostor_pairs,
            "eer": roc.eer,
            "tar_at_far": tars,
            "threshold_at_far": {rate_key(far): roc.threshold_at(far) for far in FARS},
            "search": _search_metrics(self.search) if self.search else None,
            "scoring": self.scoring,
            "failed": self.failed,
            "notes": notes,
        }


def rate_key(rate: float) -> str:
    """Formats a rate as the key that JSON files use for it, such as "0.00001"."""
    return np.format_float_positional(rate)


def _search_metrics(search: Search) -> dict[str, Any]:
    open_set = search.open_set
    tpirs = {rate_key(fpir): open_set.tar_at(fpir) if open_set else None for fpir in FPIRS}
    return {
        "gallery": len(search.protocol.gallery),
        "probes": len(search.protocol.probes),
        "cmc": {
            str(rank): float(search.cmc[rank - 1]) for rank in _RANKS if rank <= len(search.cmc)
        },
        "left_out_share": LEFT_OUT_SHARE,
        "non_mated_probes": open_set.impostor_pairs if open_set else 0,
        "fnir_at_fpir": {key: None if tpir is None else 1 - tpir for key, tpir in tpirs.items()},
    }


def require_unit(lengths: np.ndarray) -> None:
    """Refuses vectors whose lengths are not 1, and those whose lengths are NaN."""
    if not (np.abs(lengths - 1) <= _UNIT_TOLERANCE).all():
        raise InputError("Embeddings must be unit vectors. Divide each by its length.")


def evaluate_embeddings(
    embeddings: Float[np.ndarray, "prints width"],
    fingers: ArrayLike,
    *,
    seed: int = 0,
) -> Result:
    """Measures verification and search on every pair of embeddings.

    Args:
        embeddings: A unit vector for each print. A row of NaN stands for a print that failed.
        fingers: The finger of each row.
        seed: The seed that chooses which prints are enrolled for the search figures.

    Returns:
        A result whose `metrics()` is one system's entry in metrics.json.
    """
    embeddings = np.asarray(embeddings, np.float32)
    labels = np.unique(fingers, return_inverse=True)[1]
    if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
        raise InputError(
            f"Give N x D embeddings and N finger labels, not {embeddings.shape} and {labels.shape}."
        )
    lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    usable = ~np.isnan(lengths)
    require_unit(lengths[usable])
    matrix = ScoreMatrix(embeddings if usable.all() else embeddings[usable], make_mesh())
    roc = roc_of_matrix(matrix, labels, usable)
    del matrix
    return Result(roc, search_vectors(embeddings, labels, seed))


def search_vectors(
    embeddings: np.ndarray, labels: np.ndarray, seed: int, distractors: np.ndarray | None = None
) -> Search:
    """Computes the search figures. `distractors` are always enrolled, and are never probes."""
    protocol = draw_protocol(labels, seed)
    if distractors is not None:
        protocol = replace(
            protocol,
            gallery=np.append(protocol.gallery, len(embeddings) + np.arange(len(distractors))),
            on_watchlist=np.append(protocol.on_watchlist, np.ones(len(distractors), bool)),
        )
        embeddings = np.concatenate([embeddings, distractors])
    who = protocol.probes, protocol.gallery, protocol.mates, protocol.on_watchlist
    return search_rates(protocol, search_embeddings(embeddings, *who, make_mesh()))


def evaluate_pairs(pairs: PairScores, fingers: ArrayLike, *, seed: int = 0) -> Result:
    """Evaluates listed scores. `fingers` goes with `pairs.names`, and search needs all pairs."""
    labels = np.unique(fingers, return_inverse=True)[1]
    roc = roc_of_scores(pairs.scores, labels[pairs.first] == labels[pairs.second])
    failed = dict.fromkeys(pairs.unscored, "the score file does not name it")
    count, notes = len(pairs.names), (*pairs.notes, *[UPSIDE_DOWN] * (roc.eer > 0.5))
    if missing := count * (count - 1) // 2 - len(pairs.scores):
        note = f"{missing:,} pairs have no score and are left out, so there are no search figures."
        return Result(roc, None, failed, (*notes, note))
    matrix = np.zeros((count, count))
    matrix[pairs.first, pairs.second] = matrix[pairs.second, pairs.first] = pairs.scores
    return Result(roc, _search_matrix(matrix, labels, seed), failed, notes)


def evaluate_matrix(
    matrix: Float[np.ndarray, "prints prints"], fingers: ArrayLike, *, seed: int = 0
) -> Result:
    """Evaluates a symmetric matrix of scores that is already in memory."""
    labels = np.unique(fingers, return_inverse=True)[1]
    upper = np.triu(np.ones(matrix.shape, bool), 1)
    roc = roc_of_scores(matrix[upper], (labels[:, None] == labels)[upper])
    return Result(roc, _search_matrix(matrix, labels, seed))


def _search_matrix(matrix: np.ndarray, labels: np.ndarray, seed: int) -> Search | None:
    protocol = draw_protocol(labels, seed)
    scores = matrix[np.ix_(protocol.probes, protocol.gallery)]
    return search_rates(protocol, standing(scores, protocol.mates, protocol.on_watchlist))
