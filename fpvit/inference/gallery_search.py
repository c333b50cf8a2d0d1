"""Searches a gallery for probes or for its own prints, and decides which of them match.

A search has three stages. A `Ranker` finds the best ids by embedding, `_rerank` scores those again
with the local matcher, and `_decide` applies the threshold that `choose_rule` gave. Bare
embeddings skip the second stage, and are held to the cosine's threshold for the same rate.
"""

import bisect
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fpvit.base.errors import InputError
from fpvit.base.machine import accelerator_count
from fpvit.base.terminal import printable, progress
from fpvit.front_ends.sources import Outcome, OutcomeCounts
from fpvit.inference import decisions
from fpvit.inference.decisions import USUAL_FAR, Pair, threshold_at
from fpvit.inference.gallery_store import Entry, Label, Store
from fpvit.inference.model_files import BaseModel, ModelIdentity
from fpvit.inference.scoring import stacked
from fpvit.inference.template import Template
from fpvit.matching.matcher import EMBEDDING, RERANK, Matcher
from fpvit.matching.sketches import ERROR, MOST_PROBES, Shortlist, shortlists
from fpvit.prints.canvas import Canvas

_MAX_TOP = 1000
_USUAL_FPIR, _HIGHEST_FPIR = 0.01, 0.1
SKETCHED_FROM = 50_000  # A gallery of this many prints is searched by its sketches.
# This many bytes of vectors stay in memory between searches, on each accelerator or on all CPUs.
RESIDENT_BYTES = 1 << 30
ON_DEVICES_FROM = 50_000  # A smaller gallery is never worth opening an accelerator.
RESIDENT_SKETCHES = 16_000_000  # So do this many sketches, which is 2.2 GB.

# Even if the best entry only just beats the next, sketches miss it less than once in a thousand.
_BEST_MARGIN = 3.2 * ERROR
# The other ids that are listed get this margin, and at most so many more entries are read for each.
_OTHERS_MARGIN, _READ_PER_ID = 1.5 * ERROR, 11
_SHORTLIST, _FEWEST_READ = 512, 16
_KEYS_AT_ONCE = 128  # The vectors of one query then stay in the processor's cache.
_HOST_BLOCK = 4096
# Scores are compared in steps of this size, so that equal vectors tie however a product rounds.
_STEP, _KEY_BITS = 2.0**-20, 40
_RERANKED_PER_ID = 10
_OTHER_IDS = 5  # To find its duplicates, a print is re-ranked against this many other ids.
_REMEDY = "Set lower rates with 'fpvit calibrate' and give that --model, or give --threshold."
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
        candidates: The most similar ids, best first. One that matches always comes first. The
            score of a bare embedding is a cosine, even among re-ranked ones.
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
            if getattr(self, name) not in range(1, _MAX_TOP + 1):
                raise InputError(f"--{name} must be a whole number from 1 to {_MAX_TOP:,}.")
        fpir, threshold = self.fpir, self.threshold
        if fpir is not None and threshold is not None:
            raise InputError("Choose --fpir or --threshold, not both.")
        if fpir is not None and not 0 < fpir < 1:
            raise InputError(f"--fpir is a fraction, such as 0.01 for 1%, and cannot be {fpir:g}.")
        if threshold is not None and not math.isfinite(threshold):
            raise InputError(f"--threshold must be a number, not {threshold}.")


class Rule(NamedTuple):
    """A rule is the threshold of a search, or None if no decision can be given."""

    threshold: float | None
    fpir: float | None  # This is the estimated share of strangers who would match somebody.
    far: float | None = None  # This is the rate for which the model stores the threshold.


class Hit(NamedTuple):
    """A hit is an enrolled print with its score against a probe."""

    label: Label
    score: float
    key: int


class _Ranking(NamedTuple):
    """A ranking holds the hits that were scored in one way, and the rule for the first of them."""

    hits: list[Hit]
    rule: Rule
    unit: float  # Scores of two kinds are compared as multiples of their strictest thresholds.

    def merit(self) -> tuple[bool, float]:
        """Says whether the first hit matches, and how strong it is."""
        score, threshold = self.hits[0].score, self.rule.threshold
        return threshold is not None and score >= threshold, score / self.unit


class Searcher:
    """Searches one gallery. It opens the file for one batch at a time, so enrolments get a turn.

    `opened` gives the store, or None while nothing has been enrolled.
    """

    def __init__(
        self, model: BaseModel, opened: Callable[[], AbstractContextManager[Store | None]]
    ) -> None:
        self.model, self.opened, self.ranker = model, opened, Ranker(model.network.width)
        self._local_at = ("", True)  # This says whether a revision has a print to re-rank.

    def templates(self, query: Query, probes: Iterable[Outcome[Template]]) -> SearchResults:
        """Searches for what `extract` gives. A probe that failed gets a result that says so."""
        if query.rerank is None:
            query = replace(query, rerank=self._reranks_by_default(query))
        rule, counts, results = self._rule(query), OutcomeCounts(), SearchResults()
        origins: set[str] = set()
        enrolled_origins: set[str] = set()
        waiting = iter(probes)
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            ranked = iter(self._rank(query, rule, [one.product for one in batch if one.product]))
            for probe in batch:
                counts.add(probe)
                origins.update(filter(None, [probe.minutiae_from]))
                hits, own_rule = ([], rule) if probe.failure else next(ranked)
                enrolled_origins.update(filter(None, (hit.label.minutiae_from for hit in hits)))
                result = _result(probe.name, hits, own_rule, probe.failure)
                results.append(replace(result, quality=probe.quality))
        counts.report()
        if rule.fpir is not None:
            decisions.warn_of_other_threshold(self.model.calibration, origins)
        if enrolled_origins - origins and (query.rerank or self.model.network.uses_minutiae):
            _log.warning(
                "Candidates were enrolled with other minutiae (%s) than the probes have (%s).",
                *(", ".join(sorted(kinds)) for kinds in (enrolled_origins - origins, origins)),
            )
        return results

    def vectors(self, query: Query, vectors: np.ndarray) -> SearchResults:
        """Searches for bare embeddings, which are named by their position."""
        rule, results = self._rule(query), SearchResults()
        for start in range(0, len(vectors), MOST_PROBES):
            rows = vectors[start : start + MOST_PROBES]
            probes = [Template("", self.model.identity, row, Canvas()) for row in rows]
            for hits, own_rule in self._rank(query, rule, probes):
                results.append(_result(str(len(results)), hits, own_rule, ""))
        return results

    def _reranks_by_default(self, query: Query) -> bool:
        """Tells whether the model has thresholds for re-ranking, and any print allows it."""
        if self.model.calibration.best_scoring != RERANK:
            return False
        with self.opened() as store:
            revision, has_local = self._local_at
            if store and store.state().revision != revision:
                has_local = store.has_local_parts()
                self._local_at = store.state().revision, has_local
        if query.threshold is not None and has_local:
            _log.warning(
                "Your threshold is taken for a cosine, so this search is not re-ranked. Add "
                "--rerank if it is a re-ranked score, or --no-rerank if it is a cosine."
            )
        return query.threshold is None and has_local

    def _rule(self, query: Query) -> Rule:
        if query.threshold is not None:
            return Rule(float(query.threshold), None)
        with self.opened() as store:
            size = store.state().size if store else 0
        matcher = Matcher(RERANK if query.rerank else EMBEDDING, self.model.calibration)
        return choose_rule(matcher.thresholds, size, query.fpir)

    def _rank(
        self, query: Query, rule: Rule, probes: Sequence[Template]
    ) -> list[tuple[list[Hit], Rule]]:
        """Returns the best ids for each probe, and the rule that holds for the first of them."""
        depth = max(query.top, query.shortlist) if query.rerank else query.top
        with self.opened() as store:
            if store is None or not probes:
                return [([], rule) for _ in probes]
            vectors = np.array([probe.embedding for probe in probes])
            ranked = self.ranker.best(store, vectors, depth, query.exact)
            return [
                _merged(list(self._rankings(store, query, rule, probe, hits)), rule, query.top)
                for hits, probe in zip(ranked, probes, strict=True)
            ]

    def _rankings(
        self, store: Store, query: Query, rule: Rule, probe: Template, hits: list[Hit]
    ) -> Iterator[_Ranking]:
        """Scores each hit of a probe in the best way that it and the query allow, and decides."""
        groups = {EMBEDDING: hits}
        if query.rerank:
            whole = _rerank(store, probe, hits, Matcher(RERANK, self.model.calibration))
            groups = {RERANK: whole, EMBEDDING: [hit for hit in hits if _is_bare(hit)]}
            if query.threshold is not None:  # It is no threshold for a cosine.
                for hit in groups.pop(EMBEDDING):
                    require_local_parts(store, hit.label.id)
        for scoring, own in groups.items():
            if not own:
                continue
            matcher, threshold = Matcher(scoring, self.model.calibration), rule.threshold
            stored = {float(far): value for far, value in matcher.thresholds.items()}
            # The user's own threshold is taken as it is.
            if rule.far is not None and (threshold := stored.get(rule.far)) is not None:
                own, threshold = _decide(store, probe, own, matcher, threshold)
            unit = max((value for value in stored.values() if value > 0), default=1.0)
            yield _Ranking(own, Rule(threshold, None if threshold is None else rule.fpir), unit)


def _merged(rankings: list[_Ranking], usual: Rule, top: int) -> tuple[list[Hit], Rule]:
    """Returns the best ids of a probe's rankings, with the rule for the first of them."""
    if not rankings:
        return [], usual
    hits, rule, _ = max(rankings, key=_Ranking.merit)
    if len(rankings) > 1:
        strength = {hit: hit.score / one.unit for one in rankings for hit in one.hits}
        hits = [hits[0], *sorted(strength, key=lambda hit: -strength[hit])]
    return _first_of_each_id(hits, top), rule


def _is_bare(hit: Hit) -> bool:
    return not hit.label.minutiae_from  # Only a bare embedding has no origin of minutiae.


def require_local_parts(store: Store, id: str) -> None:
    """Refuses an id that has only bare embeddings."""
    if not store.with_local_parts(id):
        raise InputError(
            f"{id!r} was added as a bare embedding, so it cannot be re-ranked. Leave out "
            "--rerank, or enrol an image under that --id."
        )


class DuplicateFinder:
    """Searches a gallery for its own prints, and reports each pair that matches only once."""

    def __init__(self, searcher: Searcher, far: float | None) -> None:
        self._searcher, self._far, self._seen = searcher, far, set[frozenset[tuple[str, str]]]()
        self._matchers = [Matcher(way, searcher.model.calibration) for way in (RERANK, EMBEDDING)]
        if not all(matcher.thresholds for matcher in self._matchers):
            raise InputError(
                "Finding duplicates needs thresholds, and the gallery's model has none. Set them "
                "with 'fpvit calibrate', and give that --model."
            )
        for matcher in self._matchers:
            threshold_at(matcher.thresholds, self._rate(1))  # A rate that has none fails early.

    def of_new(self, entries: Sequence[Entry]) -> list[Duplicate]:
        """Searches for prints that have just been enrolled, and warns of each match."""
        with self._searcher.opened() as store:
            assert store is not None
            found = list(self._search(store, entries, self._rate(store.state().size)))
        for duplicate in found:
            _log.warning("%s. It may be one finger under two ids.", duplicate)
        return found

    def of_all(self) -> list[Duplicate]:
        """Searches for every print. The file is open for one batch at a time."""
        with self._searcher.opened() as store:
            keys = [key for key, _, _ in store.listing()] if store else []
        pairs, found = math.comb(len(keys), 2), list[Duplicate]()
        rate = self._rate(pairs)
        if rate * pairs > 2 * _USUAL_FPIR:
            _log.warning(
                "At FAR %g%%, about %.2g of the %s pairs of prints may match by chance.",
                *(100 * rate, rate * pairs, f"{pairs:,}"),
            )
        waiting = iter(progress("duplicates", len(keys), "print", keys))
        while batch := list(itertools.islice(waiting, MOST_PROBES)):
            with self._searcher.opened() as store:
                assert store is not None
                # Some prints may have been removed since the listing.
                left = store.vectors(batch[0] - 1, len(batch), self._searcher.ranker.width)[1]
                if entries := store.entries(np.intersect1d(left, batch).tolist()):
                    found += self._search(store, entries, rate)
        return sorted(found, key=lambda one: one.threshold - one.score)

    def _rate(self, pairs: int) -> float:
        """Returns the rate at which so many pairs hardly ever match, or the model's lowest."""
        lowest = max(min(map(float, matcher.thresholds)) for matcher in self._matchers)
        wanted = max(lowest, min(USUAL_FAR, _USUAL_FPIR / max(pairs, 1)))
        return wanted if self._far is None else self._far

    def _search(self, store: Store, entries: Sequence[Entry], far: float) -> Iterator[Duplicate]:
        thresholds = [threshold_at(matcher.thresholds, far) or 0.0 for matcher in self._matchers]
        vectors = np.stack([entry.embedding for entry in entries])
        # Each print finds its own id first.
        ranked = self._searcher.ranker.best(store, vectors, _OTHER_IDS + 1, sure=2)
        for entry, hits in zip(entries, ranked, strict=True):
            probe = template_of(entry, self._searcher.model.identity)
            others = [hit for hit in hits if hit.label.id != entry.label.id]
            whole = [hit for hit in others if entry.local and not _is_bare(hit)]
            bare = [hit for hit in others if hit not in whole]
            groups = _rerank(store, probe, whole, self._matchers[0]), bare
            for group, matcher, usual in zip(groups, self._matchers, thresholds, strict=True):
                for hit in group:
                    ours, theirs = ((one.id, one.name) for one in (entry.label, hit.label))
                    if hit.score < usual or (both := frozenset([ours, theirs])) in self._seen:
                        continue
                    pair = Pair(probe, template_of(store.entry(hit.key), probe.model), matcher)
                    threshold = pair.adjusted(hit.score, usual).threshold(usual)
                    if hit.score >= threshold:
                        self._seen.add(both)
                        yield Duplicate(*ours, *theirs, hit.score, threshold)


def template_of(entry: Entry, model: ModelIdentity) -> Template:
    """Returns an enrolled print as a template. That of a bare embedding has an empty canvas."""
    label, local = entry.label, entry.local or Canvas()
    return Template(label.name, model, entry.embedding, local, label.minutiae_from, label.quality)


def choose_rule(thresholds: Mapping[str, float], prints: int, fpir: float | None) -> Rule:
    """Chooses the loosest stored threshold that keeps to `fpir` on so many prints.

    Each print is taken for one more independent chance of a false match. If the user asked for no
    `fpir`, the threshold is no looser than that of `compare`. If none keeps to the usual rate then,
    the strictest is chosen, unless a tenth of all strangers would pass even that one.
    """
    stored = {float(far): value for far, value in thresholds.items()}
    rules = {far: Rule(stored[far], _fpir(far, prints), far) for far in sorted(stored)[::-1]}
    for far, rule in rules.items():
        if _fpir(far, prints) <= (fpir or _USUAL_FPIR) * (1 + 1e-9) and (fpir or far <= USUAL_FAR):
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
    undecided = " So no decision is given." if usable.threshold is None else ""
    _log.warning("%s%s %s", problem, undecided, _REMEDY)
    return usable


def _fpir(far: float, prints: int) -> float:
    """Returns the chance of at least one false match in `prints` independent comparisons."""
    return -math.expm1(prints * math.log1p(-far))


def _result(probe: str, hits: list[Hit], rule: Rule, failure: str) -> SearchResult:
    candidates = [Candidate(hit.label.id, hit.score, hit.label.name) for hit in hits]
    match = None
    if rule.threshold is not None and not failure:
        match = bool(hits) and hits[0].score >= rule.threshold
    found = hits[0].label.id if match else None
    return SearchResult(probe, match, found, candidates, rule.threshold, rule.fpir, failure or None)


def _rerank(store: Store, probe: Template, shortlist: list[Hit], matcher: Matcher) -> list[Hit]:
    """Orders a shortlist by re-ranked scores, using each id's prints most like the probe."""
    keys = [key for hit in shortlist for key in _nearest_prints(store, probe, hit.label.id)]
    if not keys:
        return []
    entries = [entry for part in _in_parts(keys) for entry in store.entries(part)]
    enrolled = [template_of(entry, probe.model) for entry in entries]
    ours, theirs = (stacked(templates, probe.model, RERANK) for templates in ([probe], enrolled))
    (scores,) = ours.match(matcher, theirs)
    order = np.argsort(-scores, kind="stable")
    hits = (Hit(entries[n].label, float(scores[n]), keys[n]) for n in order)
    return _first_of_each_id(hits, len(shortlist))


def _nearest_prints(store: Store, probe: Template, id: str) -> list[int]:
    """Returns the keys of the prints of an id that are worth re-ranking for a probe."""
    if len(keys := store.with_local_parts(id)) <= _RERANKED_PER_ID:
        return keys
    vectors = np.concatenate([store.embeddings(part)[1] for part in _in_parts(keys)])
    order = np.argsort(-(vectors @ probe.embedding), kind="stable")
    return [keys[index] for index in order[:_RERANKED_PER_ID]]


def _in_parts(keys: list[int]) -> list[list[int]]:
    return [keys[start : start + _KEYS_AT_ONCE] for start in range(0, len(keys), _KEYS_AT_ONCE)]


def _decide(
    store: Store, probe: Template, hits: list[Hit], matcher: Matcher, usual: float
) -> tuple[list[Hit], float]:
    """Moves the best hit that matches to the front, and returns the threshold of the first hit.

    The `usual` threshold rises for a pair of prints that has little evidence.
    """
    if matcher.scoring != RERANK and hits[0].score < usual:
        return hits, usual  # Only the local matcher can find a match at another scale.
    pairs, scores = [], []
    for hit in hits[: max(decisions.RESCALED, sum(hit.score >= usual for hit in hits))]:
        pairs.append(Pair(probe, template_of(store.entry(hit.key), probe.model), matcher))
        scores.append(pairs[-1].adjusted(hit.score, usual))
        if hit.score >= scores[-1].threshold(usual):
            index, best = len(scores) - 1, scores[-1]
            break
    else:
        index, best = decisions.best_at_one_scale(pairs, usual) or (0, scores[0])
    first = hits[index]._replace(score=best.score)
    return [first, *hits[:index], *hits[index + 1 :]], best.threshold(usual)


class Ranker:
    """Ranks a gallery's ids by embedding. Its first search keeps nothing in memory.

    A large gallery is shortlisted by its sketches, unless it has none, an exact search is asked
    for, or accelerators can hold all its vectors. A full scan serves every other gallery, and any
    probe that a shortlist leaves in doubt. It runs in NumPy, or in JAX on accelerators.
    """

    def __init__(self, width: int) -> None:
        self.width, self._accelerators = width, 0
        self._lock = threading.Lock()
        self._revision: str | None = None

    def best(
        self, store: Store, probes: np.ndarray, ids: int, exact: bool = False, sure: int = 1
    ) -> list[list[Hit]]:
        """Returns for each probe the best print of each of its best `ids` ids, in order.

        Unless the search is `exact`, sketches may miss any but the first `sure` of those ids.
        """
        ids, state = store.count_ids(most=ids), store.state()
        found: dict[int, list[Hit]] = {}
        with self._lock:
            most_vectors = most_sketches = 0
            accelerators = self._accelerators
            if state.size >= ON_DEVICES_FROM and (exact or self._revision is not None):
                self._accelerators = accelerator_count()
            if self._revision is not None:
                most_vectors = RESIDENT_BYTES * max(1, self._accelerators) // (4 * self.width)
                most_sketches = RESIDENT_SKETCHES
            if state.revision != self._revision or accelerators != self._accelerators:
                self._revision = state.revision
                self._sketches = _Resident(_sketch_blocks)
                self._vectors = _Resident(self._vector_blocks)
            fits_devices = self._accelerators and state.size <= most_vectors
            if state.size >= SKETCHED_FROM and store.sketches and not exact and not fits_devices:
                found = self._by_sketches(store, probes, ids, sure, most_sketches)
                most_vectors = 0
            waiting = [index for index in range(len(probes)) if index not in found]
            found |= self._by_full_scan(store, probes, waiting, ids, most_vectors)
        return [found[index] for index in range(len(probes))]

    def _by_sketches(
        self, store: Store, probes: np.ndarray, ids: int, sure: int, most_kept: int
    ) -> dict[int, list[Hit]]:
        """Ranks for each probe by its position, unless any of its first `sure` ids is in doubt."""
        scores, found = _ExactScores(store, probes, ids), dict[int, list[Hit]]()
        k, waiting = max(_SHORTLIST, _READ_PER_ID * ids), list(range(len(probes)))
        while waiting:
            lists = shortlists(probes[waiting], self._sketches.blocks(store, most_kept), k)
            found |= _scored(scores, dict(zip(waiting, lists, strict=True)), ids, sure, k)
            # A longer shortlist begins with the shorter one, so no entry is read twice.
            k, waiting = 16 * k, [index for index in waiting if index not in found]
            if 2 * k * len(waiting) > store.state().size:
                break  # Reading so many entries one by one takes longer than a full scan.
        return found

    def _by_full_scan(
        self, store: Store, probes: np.ndarray, waiting: list[int], ids: int, most_kept: int
    ) -> dict[int, list[Hit]]:
        """Ranks for the probes at the positions `waiting`."""
        size, k, found = store.state().size, 2 * ids, dict[int, list[Hit]]()
        # An id can have any number of prints, so the best k prints may hold too few ids.
        while waiting := [index for index in waiting if index not in found]:
            k, blocks = max(1, min(k, size)), self._vectors.blocks(store, most_kept)
            if self._accelerators:
                from fpvit.base.mesh import local_mesh
                from fpvit.matching.scores import best_keys

                best = best_keys(probes[waiting], blocks, k, local_mesh())
            else:
                best = _best_keys_on_host(probes[waiting], blocks, k)
            scores = _ExactScores(store, probes, ids)
            scores.add({index: keys[keys > 0] for index, keys in zip(waiting, best, strict=True)})
            for index in waiting:
                if len(hits := scores.best(index)) == ids or k >= size:
                    found[index] = hits
            k *= 8
        return found

    def _vector_blocks(self, store: Store, after: int) -> Iterator[tuple[Any, int, int]]:
        size, place = _HOST_BLOCK, None
        if self._accelerators:
            from fpvit.base.mesh import local_mesh
            from fpvit.matching.scores import block_size, make_block

            size, place = block_size(local_mesh()), functools.partial(make_block, mesh=local_mesh())
        while len((read := store.vectors(after, size, self.width))[1]):
            after = int(read[1][-1])
            yield place(*read) if place else read, len(read[1]), after


def _sketch_blocks(store: Store, start: int) -> Iterator[tuple[Any, int, int]]:
    assert store.sketches
    for end, block in store.sketches.blocks(start):
        yield block, int(np.count_nonzero(block.keys)), end


class _Resident:
    """Reads one revision of a gallery in blocks, and keeps the first ones for later searches.

    `read` starts at a position, and yields each block, its number of prints and the next position.
    """

    def __init__(self, read: Callable[[Store, int], Iterator[tuple[Any, int, int]]]) -> None:
        self._read, self._kept = read, list[Any]()
        self._position = self._prints = 0

    def blocks(self, store: Store, most_kept: int) -> Iterator[Any]:
        """Yields all the blocks, and keeps those of up to `most_kept` prints."""
        yield from self._kept
        prints = self._prints
        for block, count, position in self._read(store, self._position):
            prints += count
            if prints <= most_kept:
                self._kept.append(block)
                self._position, self._prints = position, prints
            yield block
        store.require_all(prints)


class _ExactScores:
    """Gathers the scores of some probes against entries as the file holds them.

    Every way of ranking takes its scores from here, since their kernels round differently. The
    entries of all probes are read together and in order, so that SQLite reads each page only once.
    """

    def __init__(self, store: Store, probes: Float[np.ndarray, "probes width"], ids: int) -> None:
        self._store, self._probes, self._ids = store, probes, ids
        # Each probe has a sorted list of its entries, as minus the score and the key.
        self._ranked: list[list[tuple[float, int]]] = [[] for _ in probes]
        self._labels: dict[int, Label] = {}

    def count(self, probe: int, above: float = -np.inf) -> int:
        """Returns the number of entries so far that score more than `above` against a probe."""
        return bisect.bisect_left(self._ranked[probe], (-above,))

    def add(self, wanted: Mapping[int, Int[np.ndarray, " entries"]]) -> None:
        """Scores some more entries, whose keys are listed by the positions of the probes."""
        keys = np.concatenate([np.empty(0, np.int64), *wanted.values()])
        owners = np.repeat(list(wanted), list(map(len, wanted.values())))
        order = np.argsort(keys)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            part = order[start : start + _KEYS_AT_ONCE]
            found, vectors = self._store.embeddings(keys[part].tolist())
            own, rows = owners[part], np.searchsorted(found, keys[part])
            # Unlike a matrix product, this gives equal vectors equal scores.
            scores = np.einsum("ij,ij->i", vectors[rows], self._probes[own])
            for probe, score, row in zip(own.tolist(), scores.tolist(), rows.tolist(), strict=True):
                self._ranked[probe].append((-score, found[row]))
        for probe in wanted:
            self._ranked[probe].sort()
        self._read_labels(entry for probe in wanted for entry in self._ranked[probe][: self._ids])

    def best(self, probe: int) -> list[Hit]:
        """Returns the best print of each of a probe's best ids so far. The lower key wins a tie."""

        def hits() -> Iterator[Hit]:
            for place, (score, key) in enumerate(ranked := self._ranked[probe]):
                if key not in self._labels:
                    self._read_labels(ranked[place : place + self._ids])
                yield Hit(self._labels[key], -score, key)

        return _first_of_each_id(hits(), self._ids)

    def _read_labels(self, entries: Iterable[tuple[float, int]]) -> None:
        for part in _in_parts(sorted({key for _, key in entries if key not in self._labels})):
            self._labels |= self._store.labels(part)


def _scored(
    scores: _ExactScores, lists: dict[int, Shortlist], ids: int, sure: int, k: int
) -> dict[int, list[Hit]]:
    """Scores as much of each shortlist as is needed. It leaves out those that are too short.

    Entries are scored in the order of their estimated cosines, until the next estimate lies so far
    below the best score that its error cannot plausibly make up the gap.
    """
    found, wanted = {}, dict.fromkeys(lists, max(_FEWEST_READ, 2 * ids))
    while wanted:
        scores.add({n: lists[n].keys[scores.count(n) : end] for n, end in wanted.items()})
        for probe in list(wanted):
            hits, read, (cosines, _) = scores.best(probe), scores.count(probe), lists[probe]
            if len(hits) == ids:
                last_sure, last = hits[:sure][-1].score, hits[-1].score
                for_sure = int((cosines > last_sure - _BEST_MARGIN).sum())
                for_others = int((cosines > last - _OTHERS_MARGIN).sum())
                most = scores.count(probe, above=last) + _READ_PER_ID * ids
                # If the whole shortlist lies within the margin, entries beyond it may do so too.
                wanted[probe] = k + 1 if for_sure == k else max(for_sure, min(for_others, most))
            else:  # The entries so far belong to too few ids.
                wanted[probe] = min(2 * read, k) if read < k else k + 1
            if wanted[probe] <= read or read == len(cosines) < k:
                found[probe] = hits
            if probe in found or wanted[probe] > k:
                del wanted[probe]
    return found


def _best_keys_on_host(
    probes: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]], k: int
) -> Int[np.ndarray, "probes k"]:
    """Returns the keys of each probe's `k` best entries in no order, and 0 if there are too few."""
    # An entry is a distance in steps followed by a key, so that the lower key wins a tie.
    best = np.full((len(probes), k), int(4 / _STEP) << _KEY_BITS)
    for vectors, keys in blocks:
        scores = probes @ vectors.T
        lowest = 2 - _STEP * (1 + (best.max(1, keepdims=True) >> _KEY_BITS))
        near = (scores >= lowest.astype(np.float32)).any(0)  # Few entries are, after some blocks.
        entries = ((2 - scores[:, near]) / _STEP).astype(np.int64) << _KEY_BITS | keys[near]
        best = np.partition(np.hstack([best, entries]), k - 1, axis=1)[:, :k]
    return best & (1 << _KEY_BITS) - 1


def _first_of_each_id(hits: Iterable[Hit], ids: int) -> list[Hit]:
    """Keeps the first hit of each id, until there are `ids` of them."""
    first: dict[str, Hit] = {}
    waiting = iter(hits)
    while len(first) < ids and (hit := next(waiting, None)):
        first.setdefault(hit.label.id, hit)
    return list(first.values())
