"""Computes all the figures of one system, from its embeddings or from its pair scores."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fpvit.base.errors import InputError
from fpvit.base.mesh import make_mesh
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
from fpvit.evaluation.intervals import (
    ENOUGH_FALSE_ACCEPTS,
    Estimate,
    Estimates,
    Rate,
    difference,
    estimates_of,
    grain_of,
    rate_key,
)
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.trials import LEAST_SUBJECTS, ListedTrials, TiledTrials, Trials
from fpvit.evaluation.verification import FARS, Roc, allowed_errors, require_both_kinds
from fpvit.matching.matcher import require_unit
from fpvit.matching.scores import best_of_layers, listed_scores, rank_mates, search_embeddings

# Turns estimates into the nested values of metrics.json.

_VERIFICATION = (
    *("eer", "fmr100", "fmr1000", "zero_fmr"),
    *(f"{name}_at_far/{rate_key(far)}" for name in ("tar", "threshold") for far in FARS),
)


def verification_entry(counts: tuple[int, int], estimates: Estimates) -> dict[str, Any]:
    """Returns the one-to-one figures of so many impostor and genuine pairs, and their intervals."""
    impostor, genuine = counts
    figures = figures_of({key: estimates.get(key) for key in _VERIFICATION})
    pairs = {"genuine_pairs": genuine, "impostor_pairs": impostor}
    return pairs | figures | {"unsupported_fars": unsupported(FARS, impostor)}


def figures_of(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """Nests the values by their paths, and the intervals likewise under the key "intervals"."""
    values = nested({key: one and one.value for key, one in estimates.items()})
    return values | {"intervals": nested({k: one and one.interval for k, one in estimates.items()})}


def unsupported(rates: Iterable[float], trials: int) -> list[str]:
    """Lists the false-accept rates that allow too few errors in so many trials to be trusted."""
    return [rate_key(rate) for rate in rates if allowed_errors(rate, trials) < ENOUGH_FALSE_ACCEPTS]


def differences_of(first: Estimates, second: Estimates) -> dict[str, Any]:
    """Returns first minus second for each rate that both systems have, with the intervals."""
    keys = (key for key in first if key in second and not key.startswith("threshold"))
    return figures_of({key: difference(first[key], second[key]) for key in keys})


def paired_differences(
    estimates: Mapping[str, Estimates], measured_on: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Compares each two systems that have the same value in `measured_on`, by name."""
    return [
        {"systems": [first, second], **differences_of(estimates[first], estimates[second])}
        for first, second in itertools.combinations(estimates, 2)
        if measured_on[first] == measured_on[second]
    ]


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns keys such as "tar_at_far/0.01" into dicts within dicts."""
    tree: dict[str, Any] = {}
    for path, value in flat.items():
        *parents, last = path.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return tree


# Measures parts of an evaluation apart: sensors, fingers of one person, and the better prints.

MOST_SENSORS = 32
DISCARDED_SHARES = np.arange(51) / 100
_DISCARD_FARS = (0.001, 0.01, 0.1)  # The first that can be measured sets the threshold.

Entry = dict[str, Any]


@dataclass(frozen=True)
class Discard:
    """This is the error-versus-discard curve, at the threshold for one FAR on all the pairs."""

    far: float
    discarded: list[float]  # These are the shares of the genuine pairs that are set aside.
    frr: list[Estimate] = field(repr=False)  # These are the rates among the pairs that are left.


def by_sensor(
    trials: Trials, compared: Comparisons, whole: Estimates
) -> tuple[dict[str, Entry], list[Entry]]:
    """Returns the figures within each sensor, and for each two that have a finger in common.

    With a gallery, the first of two sensors is that of the probes.
    """
    sensors, fingers = np.array(compared.sensors), compared.owners.fingers
    names = sorted(set(compared.sensors) - {""})
    if len(names) > MOST_SENSORS:
        return {}, []
    is_probe = is_enrolled = np.ones(len(sensors), bool)
    if compared.probes is not None:
        is_probe = np.arange(len(sensors)) < compared.probes
        is_enrolled = ~is_probe
    own, across = {}, []
    for first, second in itertools.product(names, repeat=2):
        ours, theirs = is_probe & (sensors == first), is_enrolled & (sensors == second)
        is_repeat = compared.probes is None and first > second
        if is_repeat or not ours.any() or not theirs.any():
            continue
        if first != second and not np.isin(fingers[ours], fingers[theirs]).any():
            continue
        if (ours | theirs).all() and (first == second or compared.probes is not None):
            entry = verification_entry(trials.counts, whole)
        else:
            entry = _entry_of(trials.between(ours, theirs))
        if first == second:
            own[first] = entry
        elif entry["genuine_pairs"]:
            across.append({"sensors": [first, second], **entry})
    return own, across


def same_person(trials: ListedTrials, whole: Estimates) -> Entry | None:
    """Measures the pairs within each subject, so that all impostors are another finger of theirs.

    `far_at_threshold` is the share of those impostors that the thresholds for all pairs accept.
    """
    total = trials.counts[0]
    if not total:
        return None
    keys = [key for key in map(rate_key, FARS) if f"threshold_at_far/{key}" in whole]
    levels = np.array([whole[f"threshold_at_far/{key}"].value for key in keys])
    impostors = trials.where(~trials.genuine)
    pairs, *accepted = impostors.tally(levels).impostor
    rates = {}
    for key, level, errors in zip(keys, levels, accepted, strict=True):
        share = float(np.mean(impostors.scores >= level))
        rates[key] = Rate.of(share, errors, pairs, total, _finger_pair_share(impostors)).estimate()
    entry = _entry_of(trials)
    entry["intervals"]["far_at_threshold"] = {key: rate.interval for key, rate in rates.items()}
    return entry | {"far_at_threshold": {key: rate.value for key, rate in rates.items()}}


def error_versus_discard(
    genuine: ListedTrials, quality: Sequence[float] | np.ndarray, whole: Estimates
) -> Discard | None:
    """Sets aside the genuine pairs whose worse print has the lowest quality, more and more of them.

    Pairs of equal quality go together, so a share may fall short of the one that was aimed at.
    """
    far = next((f for f in _DISCARD_FARS if f"threshold_at_far/{rate_key(f)}" in whole), None)
    if far is None:
        return None
    owners, first, second = genuine.owners, genuine.first, genuine.second
    worse: Float[np.ndarray, " pairs"] = np.minimum(*np.asarray(quality)[[first, second]])
    missed = genuine.scores < whole[f"threshold_at_far/{rate_key(far)}"].value
    shares, rates = [], []
    for least in np.unique(np.sort(worse)[(DISCARDED_SHARES * len(worse)).astype(int)]):
        kept = worse >= least
        grain = grain_of(np.bincount(np.append(first[kept], second[kept])))
        errors, pairs = owners.count(first[kept & missed]), owners.count(first[kept])
        rate = Rate.of(float(missed[kept].mean()), errors, pairs, int(kept.sum()), grain)
        shares.append(float(np.mean(~kept)))
        rates.append(rate.estimate())
    return Discard(far, shares, rates)


def _entry_of(trials: Trials) -> Entry:
    return verification_entry(trials.counts, estimates_of(trials) if all(trials.counts) else {})


def _finger_pair_share(impostors: ListedTrials) -> float:
    """Returns the share of the pairs that two fingers have, which look alike or not as one."""
    fingers = impostors.owners.fingers
    ours, theirs = np.sort([fingers[impostors.first], fingers[impostors.second]], axis=0)
    return 1 / len(np.unique(ours * len(fingers) + theirs))


# Computes all the figures of one system, from its embeddings or from its pair scores.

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
    discard: Discard | None = field(default=None, repr=False)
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
    own, across = by_sensor(trials, compared, estimates)
    parts: dict[str, Any] = {"by_sensor": own, "by_sensor_pair": across, "same_person": None}
    if (sensors := len(set(compared.sensors))) > MOST_SENSORS + ("" in compared.sensors):
        notes.append(f"There are {sensors:,} sensors, which are too many to show apart.")
    if owners.knows_subjects:
        if kin := trials.within(owners.subjects):
            parts["same_person"] = same_person(kin, estimates)
        else:
            notes.append("The pairs within one subject are too many to show apart.")
        if owners.resampled != "subjects":
            notes.append(f"The intervals resample fingers, for want of {LEAST_SUBJECTS} subjects.")
    discard = None
    if quality is not None and (genuine := trials.within(owners.fingers)):
        discard = error_versus_discard(genuine, quality, estimates)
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
    found = rank_mates(best, protocol.mates, protocol.on_watchlist)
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


# Turns a result's curves into lists of points, which can be stored and drawn again.

Points = dict[str, list[Any]]  # Each key is a column, and all columns have one length.
Curves = dict[str, Any]  # This is one system's entry in curves.json.

_MOST_POINTS = 4000
_MOST_RANKS = 1000
_PAIRED = ("eer", "fmr100", "fmr1000", "zero_fmr", "search/cmc/1")


def error_points(roc: Roc) -> Points:
    """Lists the corners of an error curve, from the lowest threshold to the highest.

    The threshold of the last point is None, since it lies above every score. Of a curve with very
    many corners, those are kept that lie nearest to evenly spaced points of both logarithmic axes.
    """
    # Bin 0 is left out, because a threshold there would accept the prints that failed.
    bins = 1 + np.flatnonzero(roc.impostor[1:] + roc.genuine[1:])
    course = (roc.impostor[bins] > 0) + 2 * (roc.genuine[bins] > 0)
    turns = (np.diff(course, prepend=0) != 0) | (course == 3)
    places = np.append(bins[turns], len(roc.thresholds))
    if len(places) > _MOST_POINTS:
        fars, frrs = (
            np.geomspace(1 / pairs, 1, _MOST_POINTS // 4)
            for pairs in (roc.impostor_pairs, roc.genuine_pairs)
        )
        near = np.append(
            np.searchsorted(-roc.far[places], -fars), np.searchsorted(roc.frr[places], frrs)
        )
        kept = np.concatenate([[0, len(places) - 1], near, near - 1]).clip(0, len(places) - 1)
        places = places[np.unique(kept)]
    return {
        "threshold": [*roc.thresholds[places[:-1]].tolist(), None],
        "far": roc.far[places].tolist(),
        "frr": roc.frr[places].tolist(),
    }


def curves_of(result: Result) -> Curves:
    """Returns the points of each curve that a result has, by the curve's name."""
    curves: Curves = {"det": error_points(result.roc)}
    if search := result.search:
        found = search.cmc[:_MOST_RANKS].tolist()
        curves["cmc"] = {"rank": list(range(1, len(found) + 1)), "found": found}
        if search.open_set:
            points = error_points(search.open_set).values()
            curves["open_set"] = dict(zip(("threshold", "fpir", "fnir"), points, strict=True))
    if discard := result.discard:
        curves["discard"] = {
            "far": [discard.far] * len(discard.frr),
            "discarded": discard.discarded,
            **{
                column: [getattr(rate, part) for rate in discard.frr]
                for column, part in (("frr", "value"), ("frr_low", "low"), ("frr_high", "high"))
            },
        }
    return curves


def stored_estimates(estimates: Estimates) -> dict[str, Any]:
    """Returns, as JSON values, what a paired difference needs to know of the headline figures."""
    return {
        key: {
            "value": one.value,
            "low": one.low,
            "high": one.high,
            "grain": min(one.grain, 2.0),  # JSON has no infinity, and 2 spans every difference.
            "pulls": [float(f"{pull:.5g}") for pull in one.pulls],
        }
        for key, one in estimates.items()
        if key in _PAIRED or key.startswith("tar_at_far/")
    }


def restored_estimates(stored: Mapping[str, Any]) -> Estimates:
    """Reads what `stored_estimates` gave."""
    return {key: Estimate(**one | {"pulls": np.array(one["pulls"])}) for key, one in stored.items()}
