"""Searches a gallery for probes or for its own prints, and decides which of them match."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.terminal import printable, progress
from fpvit.front_ends.sources import Outcome, OutcomeCounts
from fpvit.inference import gallery_ranking
from fpvit.inference.gallery_ranking import Hit, pair_with, rerank, template_of
from fpvit.inference.gallery_store import Entry, Store
from fpvit.inference.loading import Loaded
from fpvit.inference.model_files import EMBEDDING, RERANK, Calibration
from fpvit.inference.scoring import best_scoring
from fpvit.inference.template import Template
from fpvit.inference.thresholds import (
    USUAL_FAR,
    strictest_rate,
    threshold_at,
    warn_of_other_threshold,
)
from fpvit.matching.codes import MOST_PROBES

# Chooses the threshold of a search. Every enrolled print is one more chance of a false match.

USUAL_FPIR = 0.01
_HIGHEST_FPIR = 0.1
_REMEDY = "Set lower rates with 'fpvit calibrate' and give that --model, or give --threshold."
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """A rule is the threshold of a search, or None if no decision can be given."""

    threshold: float | None
    fpir: float | None  # This is the estimated share of strangers who would match somebody.


def check_request(fpir: float | None, threshold: float | None) -> None:
    """Refuses an `fpir` or a `threshold` that is out of range, or both at once."""
    if fpir is not None and threshold is not None:
        raise InputError("Choose --fpir or --threshold, not both.")
    if fpir is not None and not 0 < fpir < 1:
        raise InputError(f"--fpir is a fraction, such as 0.01 for 1%, and cannot be {fpir:g}.")
    if threshold is not None and not math.isfinite(threshold):
        raise InputError(f"--threshold must be a number, not {threshold}.")


def choose_rule(calibration: Calibration, scoring: str, prints: int, fpir: float | None) -> Rule:
    """Chooses the loosest stored threshold that keeps to `fpir` on so many prints.

    The comparisons are taken to be independent. If the user asked for no `fpir`, the threshold is
    no looser than that of `compare`. If none keeps to the usual rate then, the strictest is chosen,
    unless a tenth of all strangers would pass even that one.
    """
    stored = {float(far): value for far, value in calibration.thresholds.get(scoring, {}).items()}
    rules = {far: Rule(stored[far], _fpir(far, prints)) for far in sorted(stored, reverse=True)}
    for far, rule in rules.items():
        if _fpir(far, prints) <= (fpir or USUAL_FPIR) * (1 + 1e-9) and (fpir or far <= USUAL_FAR):
            return rule
    problem, usable = "The model has no thresholds.", Rule(None, None)
    if rules:
        far = min(rules)
        problem = (
            f"At the model's strictest threshold (FAR {100 * far:g}%), about "
            f"{_fpir(far, prints):.1%} of strangers would match one of these {prints:,} prints."
        )
        usable = rules[far] if _fpir(far, prints) < _HIGHEST_FPIR else usable
    if fpir is not None:
        raise InputError(f"{problem} {_REMEDY}")
    undecided = " So no decision is given." * (usable.threshold is None)
    _log.warning("%s%s %s", problem, undecided, _REMEDY)
    return usable


def _fpir(far: float, prints: int) -> float:
    """Returns the chance of at least one false match in `prints` independent comparisons."""
    return -math.expm1(prints * math.log1p(-far))


# Searches a gallery for probes, and decides whether each has a match.

MAX_TOP = 1000


@dataclass(frozen=True)
class Candidate:
    """A candidate is an enrolled id that resembles the probe.

    Attributes:
        id: The id.
        score: The score of the id's best print.
        name: The name of that print.
    """

    id: str
    score: float
    name: str


@dataclass(frozen=True)
class SearchResult:
    """This is what a search found for one probe. It is true only for a match.

    Attributes:
        probe: The name of the probe.
        match: Whether the first candidate reaches the threshold. It is None if there is no
            threshold, or if the probe failed.
        id: The id of the first candidate if it matches, and otherwise None.
        candidates: The most similar ids, best first. One that matches always comes first.
        threshold: The lowest score at which the first candidate is a match.
        fpir: The estimated share of strangers who would match somebody at that threshold.
        failure: The reason why the probe could not be used, or None.
        quality: The quality of the probe from 0 to 100, or None if it is not known.
    """

    probe: str
    match: bool | None
    id: str | None
    candidates: list[Candidate]
    threshold: float | None
    fpir: float | None
    failure: str | None = None
    quality: float | None = None

    def __bool__(self) -> bool:
        return bool(self.match)


class SearchResults(list[SearchResult]):
    """This list has a result for each probe. It is true only if it holds a match.

    A plain list would make `if gallery.search(stranger):` let everybody in.
    """

    def __bool__(self) -> bool:
        return any(self)


@dataclass(frozen=True)
class Query:
    """A query holds the settings of one search, which `Gallery.search` describes."""

    top: int
    rerank: bool | None
    shortlist: int
    fpir: float | None
    threshold: float | None
    exact: bool = False

    def __post_init__(self) -> None:
        for name in ("top", "shortlist"):
            if getattr(self, name) not in range(1, MAX_TOP + 1):
                raise InputError(f"--{name} must be a whole number from 1 to {MAX_TOP:,}.")
        check_request(self.fpir, self.threshold)


class Searcher:
    """Searches one gallery. It opens the file for one batch at a time, so enrolments get a turn.

    `opened` gives the store, or None while nothing has been enrolled.
    """

    def __init__(
        self, model: Loaded, opened: Callable[[], AbstractContextManager[Store | None]]
    ) -> None:
        self.model, self._opened = model, opened
        self.ranker = gallery_ranking.Ranker(model.network.width)
        self._bare_at = ("", False)  # This says whether a revision holds bare embeddings.

    def templates(self, query: Query, probes: Iterable[Outcome[Template]]) -> SearchResults:
        """Searches for what `extract` gives. A probe that failed gets a result that says so."""
        if query.rerank is None:
            query = replace(query, rerank=self._reranks_by_default(query))
        rule, counts, results = self._rule(query), OutcomeCounts(), SearchResults()
        origins: set[str] = set()
        enrolled_origins: set[str] = set()
        waiting = iter(probes)
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            usable = [probe.product for probe in batch if probe.product]
            vectors = np.array([one.embedding for one in usable])
            ranked = iter(self._rank(query, rule, vectors, usable))
            for probe in batch:
                counts.add(probe)
                origins.update(filter(None, [probe.minutiae_from]))
                hits, own_rule = ([], rule) if probe.failure else next(ranked)
                enrolled_origins.update(filter(None, (hit.label.minutiae_from for hit in hits)))
                result = _result(probe.name, hits, own_rule, probe.failure)
                results.append(replace(result, quality=probe.quality))
        counts.report()
        if rule.fpir is not None:
            warn_of_other_threshold(self.model.calibration, origins)
        if enrolled_origins - origins and (query.rerank or self.model.network.uses_minutiae):
            _log.warning(
                "Candidates were enrolled with other minutiae (%s) than the probes have (%s).",
                *(", ".join(sorted(kinds)) for kinds in (enrolled_origins - origins, origins)),
            )
        return results

    def vectors(self, query: Query, vectors: np.ndarray) -> SearchResults:
        """Searches for bare embeddings, which are named by their position."""
        rule, starts = self._rule(query), range(0, len(vectors), MOST_PROBES)
        ranked = (
            self._rank(query, rule, vectors[start : start + MOST_PROBES], []) for start in starts
        )
        hits = enumerate(itertools.chain.from_iterable(ranked))
        return SearchResults(_result(str(index), *found, "") for index, found in hits)

    def _reranks_by_default(self, query: Query) -> bool:
        """Tells whether the model has thresholds for re-ranking, and every print allows it."""
        if best_scoring(self.model.calibration) != RERANK:
            return False
        with self._opened() as store:
            revision, has_bare = self._bare_at
            if store and store.state().revision != revision:
                has_bare = store.has_bare_embeddings()
                self._bare_at = store.state().revision, has_bare
        if has_bare:
            return False
        if query.threshold is not None:
            _log.warning(
                "Your threshold is taken for a cosine, so this search is not re-ranked. Add "
                "--rerank if it is a re-ranked score, or --no-rerank if it is a cosine."
            )
            return False
        return True

    def _rule(self, query: Query) -> Rule:
        if query.threshold is not None:
            return Rule(float(query.threshold), None)
        with self._opened() as store:
            size = store.state().size if store else 0
        scoring = RERANK if query.rerank else EMBEDDING
        return choose_rule(self.model.calibration, scoring, size, query.fpir)

    def _rank(
        self, query: Query, rule: Rule, vectors: np.ndarray, probes: Sequence[Template]
    ) -> list[tuple[list[Hit], Rule]]:
        """Returns the best ids for each probe, and the rule that holds for the first of them."""
        depth = max(query.top, query.shortlist) if query.rerank else query.top
        with self._opened() as store:
            if store is None or not len(vectors):
                return [([], rule) for _ in vectors]
            ranked = self.ranker.best(store, vectors, int(depth), query.exact)
            calibration, found = self.model.calibration, []
            for hits, probe in itertools.zip_longest(ranked, probes):
                if query.rerank:
                    hits = gallery_ranking.rerank(store, probe, hits, calibration)
                threshold = rule.threshold
                # The user's own threshold is taken as it is.
                if probe and hits and threshold is not None and query.threshold is None:
                    scoring = RERANK if query.rerank else EMBEDDING
                    hits, threshold = gallery_ranking.weigh(
                        store, probe, hits, scoring, calibration, threshold
                    )
                found.append((hits[: int(query.top)], replace(rule, threshold=threshold)))
        return found


def _result(probe: str, hits: list[Hit], rule: Rule, failure: str) -> SearchResult:
    candidates = [Candidate(hit.label.id, hit.score, hit.label.name) for hit in hits]
    match = None
    if rule.threshold is not None and not failure:
        match = bool(hits) and hits[0].score >= rule.threshold
    found = hits[0].label.id if match else None
    return SearchResult(probe, match, found, candidates, rule.threshold, rule.fpir, failure or None)


# Finds the fingers that a gallery holds under more than one id.

_SHORTLIST = 5  # Each print is re-ranked against this many other ids.


@dataclass(frozen=True)
class Duplicate:
    """A duplicate is a pair of enrolled prints that match, although they have different ids.

    Attributes:
        id: The id of one print.
        name: The name of that print.
        other_id: The id of the print that it matches.
        other_name: The name of that print.
        score: Their re-ranked score, or their cosine if one is a bare embedding.
        threshold: The lowest such score that counted as a match.
    """

    id: str
    name: str
    other_id: str
    other_name: str
    score: float
    threshold: float

    def __str__(self) -> str:
        id, name, other_id, other_name = map(
            printable, (self.id, self.name, self.other_id, self.other_name)
        )
        return (
            f"{name} of the id {id} matches {other_name} of the id {other_id} "
            f"(score {self.score:.4f}, threshold {self.threshold:.4f})"
        )


class DuplicateFinder:
    """Searches a gallery for its own prints, and reports each pair that matches only once."""

    def __init__(
        self,
        searcher: Searcher,
        opened: Callable[[], AbstractContextManager[Store | None]],
        far: float | None,
    ) -> None:
        self._model, self._ranker, self._opened = searcher.model, searcher.ranker, opened
        self._far, self._seen = far, set[frozenset[tuple[str, str]]]()
        self._known = self._model.calibration.thresholds
        if not self._known.get(EMBEDDING) or not self._known.get(RERANK):
            raise InputError(
                "Finding duplicates needs thresholds, and the gallery's model has none. Set them "
                "with 'fpvit calibrate', and give that --model."
            )
        self._thresholds(self._rate(1))

    def of_new(self, entries: Sequence[Entry]) -> list[Duplicate]:
        """Searches for prints that have just been enrolled, and warns of each match."""
        with self._opened() as store:
            assert store is not None
            found = list(self._search(store, entries, self._rate(store.state().size)))
        for duplicate in found:
            _log.warning("%s. It may be one finger under two ids.", duplicate)
        return found

    def of_all(self) -> list[Duplicate]:
        """Searches for every print. The file is open for one batch at a time."""
        with self._opened() as store:
            keys = [key for key, _, _ in store.listing()] if store else []
        pairs, found = math.comb(len(keys), 2), list[Duplicate]()
        rate = self._rate(pairs)
        if rate * pairs > 2 * USUAL_FPIR:
            _log.warning(
                "At FAR %g%%, about %.2g of the %s pairs of prints may match by chance.",
                *(100 * rate, rate * pairs, f"{pairs:,}"),
            )
        waiting = iter(progress("duplicates", len(keys), "print", keys))
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            with self._opened() as store:
                assert store is not None
                # Some prints may have been removed since the listing.
                left = store.vectors(batch[0] - 1, len(batch), self._model.identity.width)[1]
                entries = [store.entry(key) for key in np.intersect1d(left, batch).tolist()]
                found += self._search(store, entries, rate)
        return sorted(found, key=lambda one: one.threshold - one.score)

    def _rate(self, pairs: int) -> float:
        """Returns the rate at which so many pairs hardly ever match, or the model's lowest."""
        lowest = max(strictest_rate(self._known[scoring]) for scoring in (EMBEDDING, RERANK))
        wanted = max(lowest, min(USUAL_FAR, USUAL_FPIR / max(pairs, 1)))
        return wanted if self._far is None else self._far

    def _thresholds(self, far: float) -> list[float]:
        """Returns the thresholds for the cosine and for the re-ranked score."""
        return [threshold_at(self._known[scoring], far) or 0.0 for scoring in (EMBEDDING, RERANK)]

    def _search(self, store: Store, entries: Sequence[Entry], far: float) -> Iterator[Duplicate]:
        if not entries:
            return
        for_cosine, for_reranked = self._thresholds(far)
        vectors = np.stack([entry.embedding for entry in entries])
        # Each print finds its own id first.
        ranked = self._ranker.best(store, vectors, _SHORTLIST + 1, sure=2)
        for entry, hits in zip(entries, ranked, strict=True):
            others = [hit for hit in hits if hit.label.id != entry.label.id]
            # Only a bare embedding has no origin of minutiae.
            whole = [hit for hit in others if entry.local and hit.label.minutiae_from]
            probe = template_of(entry, self._model.identity)
            bare = [hit for hit in others if hit not in whole]
            calibration = self._model.calibration
            for scored, scoring, usual in (
                (rerank(store, probe, whole, calibration), RERANK, for_reranked),
                (bare, EMBEDDING, for_cosine),
            ):
                for hit in scored:
                    ours, theirs = (
                        (entry.label.id, entry.label.name),
                        (hit.label.id, hit.label.name),
                    )
                    if hit.score < usual or (both := frozenset([ours, theirs])) in self._seen:
                        continue
                    pair = pair_with(store, probe, hit, scoring, calibration)
                    if hit.score >= (threshold := pair.weighed(hit.score, usual).threshold(usual)):
                        self._seen.add(both)
                        yield Duplicate(*ours, *theirs, hit.score, threshold)
