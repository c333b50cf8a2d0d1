"""Computes all the figures of one system, which is a model, a score file or a fusion of those.

A `score_` function gives a `Scored`, and `measure` turns that into a `Result`.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from fpvit.base.arguments import as_numbers
from fpvit.base.errors import InputError
from fpvit.base.mesh import make_mesh
from fpvit.evaluation import identification, intervals
from fpvit.evaluation.identification import FPIRS, RANKS, Search, SearchProtocol
from fpvit.evaluation.intervals import Estimate, Estimates, Rate, estimates_of, rate_key
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.score_files import PairScores
from fpvit.evaluation.trials import LEAST_SUBJECTS, ListedTrials, TiledTrials, Trials
from fpvit.evaluation.verification import FARS, Roc, allowed_errors, require_both_kinds
from fpvit.matching.matcher import require_unit
from fpvit.matching.scores import best_of_layers, listed_scores, rank_mates, search_embeddings

UPSIDE_DOWN = "Impostors outscore mates. Higher must mean more alike, so negate any distances."

_VERIFICATION = (
    *("eer", "fmr100", "fmr1000", "zero_fmr"),
    *(f"{name}_at_far/{rate_key(far)}" for name in ("tar", "threshold") for far in FARS),
)
_PAIRED = ("eer", "fmr100", "fmr1000", "zero_fmr", "search/cmc/1")
_MOST_SENSORS, _MOST_POINTS, _MOST_RANKS = 32, 4000, 1000
_DISCARDED_SHARES = np.arange(51) / 100
_DISCARD_FARS = (0.001, 0.01, 0.1)  # The first that can be measured sets the threshold.

Entry = dict[str, Any]  # This is a part of metrics.json.
Points = dict[str, list[Any]]  # Each key is a column, and all columns have one length.
Curves = dict[str, Any]  # This is one system's entry in curves.json.


@dataclass(frozen=True)
class Scored:
    """This class holds all that one system did in an evaluation, before it is measured."""

    compared: Comparisons
    trials: Trials
    search: Search | None
    notes: tuple[str, ...] = ()
    failed: dict[str, str] = field(default_factory=dict)
    scoring: str | None = None
    training_overlap: Entry | None = None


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
        discard: The points of the error-versus-discard curve, if the prints' quality is known.
    """

    roc: Roc
    search: Search | None
    failed: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    scoring: str | None = None
    estimates: Estimates = field(default_factory=dict, repr=False)
    discard: Points | None = field(default=None, repr=False)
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
        entry = _verification_entry((roc.impostor_pairs, roc.genuine_pairs), self.estimates)
        # A threshold has no interval if failed prints decide it.
        entry["threshold_at_far"] = {rate_key(far): roc.threshold_at(far) for far in FARS}
        entry["search"], entry["intervals"]["search"] = self._search_entries()
        return entry | self.parts | {"scoring": self.scoring, "failed": self.failed, "notes": notes}

    def _search_entries(self) -> tuple[Entry | None, Entry | None]:
        """Returns the figures of the search, and their intervals."""
        if not self.search:
            return None, None
        protocol, strangers = self.search.protocol, int((~self.search.protocol.mated).sum())
        paths = [f"cmc/{rank}" for rank in RANKS if rank <= len(self.search.cmc)]
        paths += [f"fnir_at_fpir/{rate_key(fpir)}" for fpir in FPIRS]
        figures = _figures_of({path: self.estimates.get(f"search/{path}") for path in paths})
        ends = figures.pop("intervals")
        return {
            "gallery": len(protocol.gallery),
            "probes": len(protocol.probes),
            "left_out_share": 0.0 if (protocol.mates < 0).any() else identification.LEFT_OUT_SHARE,
            "non_mated_probes": strangers,
            **figures,
            "unsupported_fpirs": _unsupported(FPIRS, strangers),
        }, ends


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
    embeddings = as_numbers(embeddings, "embeddings").astype(np.float32, copy=False)
    labels = np.unique(fingers, return_inverse=True)[1]
    if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
        raise InputError(
            f"Give N x D embeddings and N finger labels, not {embeddings.shape} and {labels.shape}."
        )
    lengths = np.sqrt(np.einsum("ij,ij->i", embeddings, embeddings))
    require_unit(lengths[~np.isnan(lengths)])
    compared = Comparisons((), labels, None if subjects is None else np.asarray(subjects))
    return measure(score_vectors(embeddings, compared, seed, bits))


def score_vectors(
    embeddings: np.ndarray, compared: Comparisons, seed: int, bits: bool = False
) -> Scored:
    """Compares embeddings by their cosines, or with `bits` by the signs of their values."""
    require_both_kinds(*compared.counts)
    if compared.pairs is not None:
        scores = np.fmax(listed_scores(embeddings, *compared.pairs, bits), -np.inf)
        return score_array(scores, compared, seed)
    trials = TiledTrials(compared.owners, embeddings, *compared.sides, bits).listed_if_few()
    return Scored(compared, trials, _search(embeddings, _search_protocol(compared, seed), bits))


def score_array(scores: Float[np.ndarray, " pairs"], compared: Comparisons, seed: int) -> Scored:
    """Takes a score for each pair of `compared.listed()`. A list of pairs gives no search."""
    require_both_kinds(*compared.counts)
    trials = ListedTrials.of(compared.owners, *compared.listed(), scores)
    if compared.pairs is not None:
        return Scored(compared, trials, None)
    protocol = _search_protocol(compared, seed)
    if compared.probes is None:
        matrix = np.zeros((len(compared.fingers),) * 2, scores.dtype)
        upper = ~np.tri(len(matrix), dtype=bool)
        matrix[upper] = matrix.T[upper] = scores
        searched = matrix[np.ix_(protocol.probes, protocol.gallery)]
    else:
        searched = scores.reshape(compared.probes, -1)[:, protocol.gallery - compared.probes]
    best = best_of_layers(searched, protocol.layers)
    found = rank_mates(best, protocol.mates, protocol.on_watchlist)
    return Scored(compared, trials, identification.search_rates(protocol, found))


def score_file(pairs: PairScores, compared: Comparisons, seed: int) -> Scored:
    """Takes the scores of a file. It may leave out pairs only if no protocol asks for them."""
    if compared.is_every_pair and (missing := sum(compared.counts) - len(pairs.scores)):
        note = f"{missing:,} pairs have no score and are left out, so there are no search figures."
        trials = ListedTrials.of(compared.owners, pairs.first, pairs.second, pairs.scores)
        scored = Scored(compared, trials, None, (note,))
    else:
        scored = score_array(pairs.of(compared.listed()), compared, seed)
    hint = [UPSIDE_DOWN] if scored.trials.roc.eer > 0.5 else []
    failed = dict.fromkeys(pairs.unscored, "the score file does not name it")
    return replace(scored, notes=(*pairs.notes, *hint, *scored.notes), failed=failed)


def search_with_distractors(
    embeddings: np.ndarray, distractors: np.ndarray, compared: Comparisons, seed: int
) -> Search:
    """Computes the search figures, with `distractors` that are always enrolled and never probes."""
    protocol = _search_protocol(compared, seed)
    protocol = replace(
        protocol,
        gallery=np.append(protocol.gallery, len(embeddings) + np.arange(len(distractors))),
        on_watchlist=np.append(protocol.on_watchlist, np.ones(len(distractors), bool)),
    )
    return _search(np.concatenate([embeddings, distractors]), protocol, bits=False)


def _search_protocol(compared: Comparisons, seed: int) -> SearchProtocol:
    if compared.probes is None:
        return identification.draw_protocol(compared.owners.fingers, seed)
    return identification.gallery_protocol(compared.owners.fingers, compared.probes, seed)


def _search(embeddings: np.ndarray, protocol: SearchProtocol, bits: bool) -> Search:
    who = protocol.probes, protocol.gallery, protocol.mates, protocol.on_watchlist
    found = search_embeddings(embeddings, *who, make_mesh(), protocol.layers, bits)
    return identification.search_rates(protocol, found)


def measure(scored: Scored, quality: np.ndarray | None = None) -> Result:
    """Computes every figure of a system. `quality` has a value for each print, higher if better."""
    compared, trials, search, notes = scored.compared, scored.trials, scored.search, [*scored.notes]
    owners = compared.owners
    estimates = estimates_of(trials)
    if search:
        estimates |= identification.search_estimates(search, owners)
    parts: Entry = {"by_sensor": {}, "by_sensor_pair": [], "same_person": None}
    if len(sensors := sorted(set(compared.sensors) - {""})) > _MOST_SENSORS:
        notes.append(f"There are {len(sensors):,} sensors, which are too many to show apart.")
    else:
        parts["by_sensor"], parts["by_sensor_pair"] = _by_sensor(scored, sensors, estimates)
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
    parts |= {"resampled": owners.resampled, "training_overlap": scored.training_overlap}
    return Result(
        trials.roc, search, scored.failed, tuple(notes), scored.scoring, estimates, discard, parts
    )


def _by_sensor(
    scored: Scored, names: list[str], whole: Estimates
) -> tuple[dict[str, Entry], list[Entry]]:
    """Returns the figures within each sensor, and for each two that have a finger in common.

    With a gallery, the first of two sensors is that of the probes.
    """
    compared, trials = scored.compared, scored.trials
    sensors, fingers = np.array(compared.sensors), compared.owners.fingers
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
            entry = _verification_entry(trials.counts, whole)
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
    pairs, *accepted = impostors.count_accepts(levels).impostor
    rates = {}
    for key, level, errors in zip(keys, levels, accepted, strict=True):
        share = float(np.mean(impostors.scores >= level))
        rates[key] = Rate.of(share, errors, pairs, total, _finger_pair_share(impostors)).estimate()
    entry = _entry_of(trials)
    entry["intervals"]["far_at_threshold"] = {key: rate.interval for key, rate in rates.items()}
    return entry | {"far_at_threshold": {key: rate.value for key, rate in rates.items()}}


def error_versus_discard(
    genuine: ListedTrials, quality: Sequence[float] | np.ndarray, whole: Estimates
) -> Points | None:
    """Sets aside the genuine pairs whose worse print has the lowest quality, more and more of them.

    Pairs of equal quality go together, so a share may fall short of the one that was aimed at. The
    threshold stays that of one FAR on all the pairs.
    """
    far = next((f for f in _DISCARD_FARS if f"threshold_at_far/{rate_key(f)}" in whole), None)
    if far is None:
        return None
    owners, first, second = genuine.owners, genuine.first, genuine.second
    worse: Float[np.ndarray, " pairs"] = np.minimum(*np.asarray(quality)[[first, second]])
    missed = genuine.scores < whole[f"threshold_at_far/{rate_key(far)}"].value
    points: Points = {key: [] for key in ("far", "discarded", "frr", "frr_low", "frr_high")}
    for least in np.unique(np.sort(worse)[(_DISCARDED_SHARES * len(worse)).astype(int)]):
        kept = worse >= least
        grain = intervals.grain_of(np.bincount(np.append(first[kept], second[kept])))
        errors, pairs = owners.count(first[kept & missed]), owners.count(first[kept])
        rate = Rate.of(float(missed[kept].mean()), errors, pairs, int(kept.sum()), grain)
        row = far, float(np.mean(~kept)), rate.value, *rate.estimate().interval
        for column, value in zip(points.values(), row, strict=True):
            column.append(value)
    return points


def _entry_of(trials: Trials) -> Entry:
    return _verification_entry(trials.counts, estimates_of(trials) if all(trials.counts) else {})


def _finger_pair_share(impostors: ListedTrials) -> float:
    """Returns the share of the pairs that two fingers have, which look alike or not as one."""
    fingers = impostors.owners.fingers
    ours, theirs = np.sort([fingers[impostors.first], fingers[impostors.second]], axis=0)
    return 1 / len(np.unique(ours * len(fingers) + theirs))


def paired_differences(
    estimates: Mapping[str, Estimates], measured_on: Mapping[str, str]
) -> list[Entry]:
    """Returns first minus second, for each two systems with the same value in `measured_on`."""
    entries = []
    for (first, ours), (second, theirs) in itertools.combinations(estimates.items(), 2):
        if measured_on[first] == measured_on[second]:
            keys = (key for key in ours if key in theirs and not key.startswith("threshold"))
            gaps = {key: intervals.difference(ours[key], theirs[key]) for key in keys}
            entries.append({"systems": [first, second], **_figures_of(gaps)})
    return entries


def _verification_entry(counts: tuple[int, int], estimates: Estimates) -> Entry:
    """Returns the one-to-one figures of so many impostor and genuine pairs, and their intervals."""
    impostor, genuine = counts
    figures = _figures_of({key: estimates.get(key) for key in _VERIFICATION})
    pairs = {"genuine_pairs": genuine, "impostor_pairs": impostor}
    return pairs | figures | {"unsupported_fars": _unsupported(FARS, impostor)}


def _figures_of(estimates: Mapping[str, Estimate | None]) -> Entry:
    """Nests values by paths such as "tar_at_far/0.01", and their intervals under "intervals"."""
    values: Entry = {}
    ends: Entry = {}
    for path, one in estimates.items():
        *parents, last = path.split("/")
        for branch, leaf in ((values, one and one.value), (ends, one and one.interval)):
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = leaf
    return values | {"intervals": ends}


def _unsupported(rates: Iterable[float], trials: int) -> list[str]:
    """Lists the false-accept rates that allow too few errors in so many trials to be trusted."""
    enough = intervals.ENOUGH_FALSE_ACCEPTS
    return [rate_key(rate) for rate in rates if allowed_errors(rate, trials) < enough]


def error_points(roc: Roc) -> Points:
    """Lists the corners of an error curve, from the lowest threshold to the highest.

    The threshold of the last point is None, since it lies above every score. Of a curve with very
    many corners, those are kept that lie nearest to evenly spaced points of both logarithmic axes.
    """
    # Bin 0 is left out, because a threshold there would accept the prints that failed.
    bins = 1 + np.flatnonzero(roc.impostor[1:] + roc.genuine[1:])
    across, up = roc.impostor[bins] > 0, roc.genuine[bins] > 0
    turns = np.diff(across, prepend=False) | np.diff(up, prepend=False) | (across & up)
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


def curves_of(result: Result, ranks: int = _MOST_RANKS) -> Curves:
    """Returns the points of each curve that a result has, by the curve's name."""
    curves: Curves = {"det": error_points(result.roc)}
    if search := result.search:
        found = search.cmc[:ranks].tolist()
        curves["cmc"] = {"rank": list(range(1, len(found) + 1)), "found": found}
        if search.open_set:
            points = error_points(search.open_set).values()
            curves["open_set"] = dict(zip(("threshold", "fpir", "fnir"), points, strict=True))
    if result.discard:
        curves["discard"] = result.discard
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
