"""Searches a gallery for probes, and decides whether each has a match."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from fpvit.errors import InputError
from fpvit.gallery import best_ids
from fpvit.gallery.decision import Rule, check_request, choose_rule
from fpvit.gallery.hits import Hit
from fpvit.gallery.store import Store
from fpvit.inference.loading import Loaded
from fpvit.inference.scoring import best_scoring
from fpvit.inference.template import Template
from fpvit.inference.thresholds import warn_of_other_threshold
from fpvit.inputs.sources import Outcome, Tally
from fpvit.matching.code_scan import MOST_PROBES
from fpvit.models.calibration import EMBEDDING, RERANK

MAX_TOP = 1000
_log = logging.getLogger(__name__)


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
        self.ranker = best_ids.Ranker(model.network.width)
        self._bare_at = ("", False)  # This says whether a revision holds bare embeddings.

    def templates(self, query: Query, probes: Iterable[Outcome[Template]]) -> SearchResults:
        """Searches for what `extract` gives. A probe that failed gets a result that says so."""
        if query.rerank is None:
            query = replace(query, rerank=self._reranks_by_default(query))
        rule, tally, results = self._rule(query), Tally(), SearchResults()
        origins: set[str] = set()
        enrolled_origins: set[str] = set()
        waiting = iter(probes)
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            usable = [probe.product for probe in batch if probe.product]
            vectors = np.array([one.embedding for one in usable])
            ranked = iter(self._rank(query, rule, vectors, usable))
            for probe in batch:
                tally.add(probe)
                origins.update(filter(None, [probe.minutiae_from]))
                hits, own_rule = ([], rule) if probe.failure else next(ranked)
                enrolled_origins.update(filter(None, (hit.label.minutiae_from for hit in hits)))
                result = _result(probe.name, hits, own_rule, probe.failure)
                results.append(replace(result, quality=probe.quality))
        tally.report()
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
                    hits = best_ids.rerank(store, probe, hits, calibration)
                threshold = rule.threshold
                # The user's own threshold is taken as it is.
                if probe and hits and threshold is not None and query.threshold is None:
                    scoring = RERANK if query.rerank else EMBEDDING
                    hits, threshold = best_ids.weigh(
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
