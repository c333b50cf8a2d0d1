"""One-to-many search: probes in, candidates and a decision out."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from fpvit.canvas.arrays import Parts, parts_of
from fpvit.canvas.drawing import Canvas
from fpvit.canvas.sources import Source, Tally
from fpvit.errors import InputError
from fpvit.inference.comparison import warn_of_other_threshold
from fpvit.inference.embedding import embed_sources
from fpvit.inference.gallery import ranking
from fpvit.inference.gallery.decision import Rule, check_request, choose_rule
from fpvit.inference.gallery.store import Store
from fpvit.matching import templates
from fpvit.matching.top_k import MOST_PROBES
from fpvit.models.bundle import Model
from fpvit.models.calibration import EMBEDDING, RERANK

MAX_TOP = 1000
Opener = Callable[[], AbstractContextManager[Store]]
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    id: str
    score: float  # Of its best print.
    name: str  # Of that print.


@dataclass(frozen=True)
class SearchResult:
    probe: str
    match: bool | None  # None with no threshold, and for a probe that failed.
    id: str | None  # That of the first candidate, if it matches.
    candidates: list[Candidate]
    threshold: float | None
    fpir: float | None  # The estimated share of strangers who would match somebody.
    failure: str | None = None

    def __bool__(self) -> bool:
        return bool(self.match)


@dataclass(frozen=True)
class Query:
    top: int
    rerank: bool
    shortlist: int
    fpir: float | None
    threshold: float | None

    def __post_init__(self) -> None:
        for name in ("top", "shortlist"):
            if getattr(self, name) not in range(1, MAX_TOP + 1):
                raise InputError(f"--{name} must be a whole number from 1 to {MAX_TOP:,}.")
        check_request(self.fpir, self.threshold)


def template_of(canvas: Canvas) -> Parts:
    parts = parts_of(canvas)
    return {name: parts[name] for name in templates.READS}


class Searcher:
    """The file is open for one pass at a time, so that enrolments get their turn."""

    def __init__(self, model: Model) -> None:
        self._model, self._ranker = model, ranking.Ranker(model.network.width)

    def prints(
        self, opened: Opener, query: Query, sources: Iterable[Source], workers: int | None
    ) -> list[SearchResult]:
        rule, tally, results = self._rule(opened, query), Tally(), []
        origins: set[str] = set()
        enrolled_origins: set[str] = set()

        def probes() -> Iterator[tuple[str, str, np.ndarray | None, Parts]]:
            for source, outcome, vector in embed_sources(self._model, sources, workers, "search"):
                tally.add(outcome)
                origins.add(source.minutiae_from)
                template = template_of(outcome.product) if outcome.product else {}
                yield source.name, outcome.failure, vector, template

        waiting = probes()
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            usable = [(vector, parts) for _, _, vector, parts in batch if vector is not None]
            vectors = np.array([vector for vector, _ in usable])
            ranked = iter(self._rank(opened, query, vectors, [parts for _, parts in usable]))
            for name, failure, _, _ in batch:
                hits = [] if failure else next(ranked)
                enrolled_origins.update(filter(None, (hit.label.minutiae_from for hit in hits)))
                results.append(_result(name, hits, rule, failure))
        tally.report()
        if rule.fpir is not None:
            warn_of_other_threshold(self._model, origins)
        if enrolled_origins - origins and (query.rerank or self._model.network.uses_minutiae):
            _log.warning(
                "Candidates were enrolled with other minutiae (%s) than the probes have (%s).",
                *(", ".join(sorted(kinds)) for kinds in (enrolled_origins - origins, origins)),
            )
        return results

    def vectors(self, opened: Opener, query: Query, vectors: np.ndarray) -> list[SearchResult]:
        rule, starts = self._rule(opened, query), range(0, len(vectors), MOST_PROBES)
        ranked = (self._rank(opened, query, vectors[s : s + MOST_PROBES], []) for s in starts)
        hits = itertools.chain.from_iterable(ranked)
        return [_result(str(index), found, rule, "") for index, found in enumerate(hits)]

    def _rule(self, opened: Opener, query: Query) -> Rule:
        with opened() as store:
            size = store.state().size
        if query.threshold is not None:
            return Rule(float(query.threshold), None)
        mode = RERANK if query.rerank else EMBEDDING
        return choose_rule(self._model.calibration, mode, size, query.fpir)

    def _rank(
        self, opened: Opener, query: Query, vectors: np.ndarray, probes: Sequence[Parts]
    ) -> list[list[ranking.Hit]]:
        depth = max(query.top, query.shortlist) if query.rerank else query.top
        with opened() as store:
            ranked = self._ranker.best(store, vectors, int(depth))
            if query.rerank:
                pairs = zip(probes, vectors, ranked, strict=True)
                ranked = [ranking.rerank(self._model, store, *pair) for pair in pairs]
        return [hits[: int(query.top)] for hits in ranked]


def _result(probe: str, hits: list[ranking.Hit], rule: Rule, failure: str) -> SearchResult:
    candidates = [Candidate(hit.label.id, hit.score, hit.label.name) for hit in hits]
    match = None
    if rule.threshold is not None and not failure:
        match = bool(hits) and hits[0].score >= rule.threshold
    found = hits[0].label.id if match else None
    return SearchResult(probe, match, found, candidates, rule.threshold, rule.fpir, failure or None)
