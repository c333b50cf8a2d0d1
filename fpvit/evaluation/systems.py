"""Computes all the figures of one system, from its embeddings or from its pair scores."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fpvit.errors import InputError
from fpvit.evaluation import breakdowns
from fpvit.evaluation.estimates import Estimates, estimates_of, rate_key
from fpvit.evaluation.identification import (
    FPIRS,
    LEFT_OUT_SHARE,
    RANKS,
    Protocol,
    Search,
    draw_protocol,
    gallery_protocol,
    search_estimates,
    search_rates,
)
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.summaries import unsupported, verification_entry
from fpvit.evaluation.tiled_trials import TiledTrials
from fpvit.evaluation.trials import LEAST_SUBJECTS, ListedTrials, Trials
from fpvit.evaluation.verification import FARS, Roc, require_both_kinds
from fpvit.matching.mate_ranks import best_of_layers, search_embeddings, standing
from fpvit.matching.scores import listed_scores
from fpvit.matching.unit_vectors import require_unit
from fpvit.parallel.mesh import make_mesh

UPSIDE_DOWN = "Impostors outscore mates. Higher must mean more alike, so negate any distances."


@dataclass(frozen=True)
class Result:
    """This class holds the error rates of one system, which is a model or a set of scores.

    Attributes:
        roc: The verification curve, with `eer`, `tar_at` and `threshold_at`.
        search: The closed-set and open-set search results, or None if search was not possible.
        failed: The reason for each print that has no score, by name.
        notes: Remarks for the report, such as why a figure is missing.
        scoring: How a model's pairs were scored: "embedding", "rerank" or "minutiae".
        estimates: Each figure with its interval, by its path in `metrics()`, such as "eer" or
            "tar_at_far/0.001".
        discard: The error-versus-discard curve, if the prints' quality is known.
    """

    roc: Roc
    search: Search | None
    failed: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    scoring: str | None = None
    estimates: Estimates = field(default_factory=dict, repr=False)
    discard: breakdowns.Discard | None = field(default=None, repr=False)
    # These are the entries of `metrics()` for parts of the pairs, such as "by_sensor".
    parts: dict[str, Any] = field(default_factory=dict, repr=False)

    def metrics(self) -> dict[str, Any]:
        """Summarises the result.

        Returns:
            This system's entry in metrics.json.
        """
        roc, notes = self.roc, list(self.notes)
        if beyond := [far for far in FARS if roc.tar_at(far) is None]:
            notes.append(
                f"TAR at FAR {100 * beyond[0]:g}% and below is not measured: it needs "
                f"{round(1 / beyond[0]):,} impostor pairs, and there are {roc.impostor_pairs:,}."
            )
        entry = verification_entry((roc.impostor_pairs, roc.genuine_pairs), self.estimates)
        # A threshold has no interval if failed prints decide it.
        entry["threshold_at_far"] = {rate_key(far): roc.threshold_at(far) for far in FARS}
        entry["search"], entry["intervals"]["search"] = self._search_entries()
        return entry | self.parts | {"scoring": self.scoring, "failed": self.failed, "notes": notes}

    def _search_entries(self) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        """Returns the figures of the search, and their intervals."""
        if not self.search:
            return None, None
        protocol, ranks = self.search.protocol, len(self.search.cmc)
        paths = {
            "cmc": [str(rank) for rank in RANKS if rank <= ranks],
            "fnir_at_fpir": list(map(rate_key, FPIRS)),
        }
        values, intervals = (
            {
                name: {
                    k: getattr(self.estimates.get(f"search/{name}/{k}"), part, None) for k in keys
                }
                for name, keys in paths.items()
            }
            for part in ("value", "interval")
        )
        strangers = int((~protocol.mated).sum())
        return {
            "gallery": len(protocol.gallery),
            "probes": len(protocol.probes),
            "left_out_share": 0.0 if (protocol.mates < 0).any() else LEFT_OUT_SHARE,
            "non_mated_probes": strangers,
            **values,
            "unsupported_fpirs": unsupported(FPIRS, strangers),
        }, intervals


class Scored(NamedTuple):
    """This tuple holds all that one system did in an evaluation, before it is measured."""

    trials: Trials
    search: Search | None
    notes: tuple[str, ...] = ()


def evaluate_embeddings(
    embeddings: Float[np.ndarray, "prints width"],
    fingers: ArrayLike,
    *,
    subjects: ArrayLike | None = None,
    bits: bool = False,
    seed: int = 0,
) -> Result:
    """Measures verification and search on every pair of embeddings.

    Args:
        embeddings: A unit vector for each print. A row of NaN stands for a print that failed.
        fingers: The finger of each row.
        subjects: The person of each row. The intervals then resample people and not fingers.
        bits: Whether to compare only the signs of the values, by their Hamming distance.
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
    require_unit(lengths[~np.isnan(lengths)])
    compared = Comparisons((), labels, None if subjects is None else np.asarray(subjects))
    return measure(score_vectors(embeddings, compared, seed, bits), compared)


def measure(scored: Scored, compared: Comparisons, quality: np.ndarray | None = None) -> Result:
    """Computes every figure of a system. `quality` has a value for each print, higher if better."""
    trials, search, owners, notes = scored.trials, scored.search, compared.owners, [*scored.notes]
    estimates = estimates_of(trials) | (search_estimates(search, owners) if search else {})
    own, across = breakdowns.by_sensor(trials, compared, estimates)
    parts: dict[str, Any] = {"by_sensor": own, "by_sensor_pair": across, "same_person": None}
    if (sensors := len(set(compared.sensors))) > breakdowns.MOST_SENSORS + ("" in compared.sensors):
        notes.append(f"There are {sensors:,} sensors, which are too many to show apart.")
    if owners.knows_subjects:
        if kin := trials.within(owners.subjects):
            parts["same_person"] = breakdowns.same_person(kin, estimates)
        else:
            notes.append("The pairs within one subject are too many to show apart.")
        if owners.resampled != "subjects":
            notes.append(f"The intervals resample fingers, for want of {LEAST_SUBJECTS} subjects.")
    discard = None
    if quality is not None and (genuine := trials.within(owners.fingers)):
        discard = breakdowns.error_versus_discard(genuine, quality, estimates)
    parts |= {"resampled": owners.resampled, "training_overlap": None}
    return Result(trials.roc, search, {}, tuple(notes), None, estimates, discard, parts)


def score_vectors(
    embeddings: np.ndarray, compared: Comparisons, seed: int, bits: bool = False
) -> Scored:
    """Compares embeddings by their cosines, or with `bits` by the signs of their values."""
    require_both_kinds(*compared.counts)
    if compared.pairs is not None:
        scores = np.fmax(listed_scores(embeddings, *compared.pairs, bits), -np.inf)
        return score_array(scores, compared, seed)
    trials = TiledTrials(compared.owners, embeddings, *compared.sides, bits).settled()
    return Scored(trials, _search(embeddings, _search_protocol(compared, seed), bits))


def score_array(scores: np.ndarray, compared: Comparisons, seed: int) -> Scored:
    """Takes a symmetric matrix of all pairs, or else a score for each of `compared.listed()`."""
    require_both_kinds(*compared.counts)
    if scores.ndim == 2:
        trials, probes = ListedTrials.of_matrix(compared.owners, scores), 0
    else:
        trials = ListedTrials.of(compared.owners, *compared.listed(), scores)
        if compared.pairs is not None or compared.probes is None:
            return Scored(trials, None)
        scores, probes = scores.reshape(compared.probes, -1), compared.probes
    protocol = _search_protocol(compared, seed)
    best = best_of_layers(
        scores[np.ix_(protocol.probes, protocol.gallery - probes)], protocol.layers
    )
    found = standing(best, protocol.mates, protocol.on_watchlist)
    return Scored(trials, search_rates(protocol, found))


def score_listed(pairs: PairScores, compared: Comparisons, seed: int) -> Scored:
    """Takes the pairs that a file scores. Search needs all pairs of the prints."""
    count = len(pairs.names)
    if missing := count * (count - 1) // 2 - len(pairs.scores):
        note = f"{missing:,} pairs have no score and are left out, so there are no search figures."
        trials = ListedTrials.of(compared.owners, pairs.first, pairs.second, pairs.scores)
        return Scored(trials, None, (note,))
    matrix = np.zeros((count, count))
    matrix[pairs.first, pairs.second] = matrix[pairs.second, pairs.first] = pairs.scores
    return score_array(matrix, compared, seed)


def of_file(result: Result, pairs: PairScores) -> Result:
    """Adds to the result of a score file what there is to say about that file."""
    failed = dict.fromkeys(pairs.unscored, "the score file does not name it")
    notes = (*pairs.notes, *[UPSIDE_DOWN] * (result.roc.eer > 0.5), *result.notes)
    return replace(result, failed=failed, notes=notes)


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
    return _search(embeddings, protocol, bits=False)


def evaluate_pairs(pairs: PairScores, fingers: ArrayLike, *, seed: int = 0) -> Result:
    """Evaluates listed scores. `fingers` goes with `pairs.names`, and search needs all pairs."""
    compared = Comparisons(pairs.names, np.asarray(fingers))
    return of_file(measure(score_listed(pairs, compared, seed), compared), pairs)


def evaluate_matrix(
    matrix: Float[np.ndarray, "prints prints"], fingers: ArrayLike, *, seed: int = 0
) -> Result:
    """Evaluates a symmetric matrix of scores that is already in memory."""
    compared = Comparisons((), np.asarray(fingers))
    return measure(score_array(matrix, compared, seed), compared)


def _search_protocol(compared: Comparisons, seed: int) -> Protocol:
    if compared.probes is None:
        return draw_protocol(compared.owners.fingers, seed)
    return gallery_protocol(compared.owners.fingers, compared.probes, seed)


def _search(embeddings: np.ndarray, protocol: Protocol, bits: bool) -> Search:
    who = protocol.probes, protocol.gallery, protocol.mates, protocol.on_watchlist
    found = search_embeddings(embeddings, *who, make_mesh(), protocol.layers, bits)
    return search_rates(protocol, found)
