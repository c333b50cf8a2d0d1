"""Finds the fingers that a gallery holds under more than one id."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from fpvit.errors import InputError
from fpvit.gallery.best_ids import pair_with, rerank
from fpvit.gallery.decision import USUAL_FPIR
from fpvit.gallery.identity_claims import template_of
from fpvit.gallery.search import Searcher
from fpvit.gallery.store import Entry, Store
from fpvit.inference.thresholds import USUAL_FAR, strictest_rate, threshold_at
from fpvit.matching.code_scan import MOST_PROBES
from fpvit.models.calibration import EMBEDDING, RERANK
from fpvit.terminal import printable, progress

_SHORTLIST = 5  # Each print is re-ranked against this many other ids.
_log = logging.getLogger(__name__)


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
