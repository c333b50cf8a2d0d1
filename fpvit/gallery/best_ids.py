"""Finds a gallery's best ids for each probe, by embedding and then by the local matcher."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fpvit.gallery.by_codes import CodeRanker
from fpvit.gallery.by_full_scan import FullScanRanker
from fpvit.gallery.hits import Hit, first_of_each_id
from fpvit.gallery.identity_claims import template_of
from fpvit.gallery.store import Store
from fpvit.inference.evidence_of_pairs import RESCALED, Pair, best_at_one_scale
from fpvit.inference.scoring import match
from fpvit.inference.template import Template
from fpvit.inference.template_set import stacked
from fpvit.models.calibration import RERANK, Calibration
from fpvit.parallel.presence import accelerator_count

if TYPE_CHECKING:
    from fpvit.gallery.by_int8 import Int8Ranker

# This many bytes of vectors stay in memory between searches, on each accelerator or on all CPUs.
RESIDENT_BYTES = 1 << 30
CODED_FROM = 50_000  # A gallery of this many prints is searched by its codes or by an int8 copy.
_RERANKED_PER_ID = 10


class Ranker:
    """Chooses how to rank a gallery's ids by embedding. Its first search keeps nothing in memory.

    A large gallery is shortlisted by its search codes, unless it has none, an exact search is asked
    for, or accelerators hold an int8 copy of it. Then that copy is used. A full scan serves a small
    gallery, and any probe that a shortlist leaves in doubt.
    """

    def __init__(self, width: int) -> None:
        self._width, self._accelerators = width, accelerator_count()
        self._lock, self._has_searched = threading.Lock(), False
        self._by_codes = CodeRanker()
        self._by_int8: Int8Ranker | None = None
        self._by_full_scan = FullScanRanker(width, self._accelerators > 0)

    def best(
        self, store: Store, probes: np.ndarray, ids: int, exact: bool = False, sure: int = 1
    ) -> list[list[Hit]]:
        """Returns for each probe the best print of each of its best `ids` ids, in order.

        Unless the search is `exact`, codes may miss any but the first `sure` of those ids.
        """
        ids, state = store.count_ids(most=ids), store.state()
        found: dict[int, list[Hit]] = {}
        with self._lock:
            self._forget_unless(state.revision)
            room = RESIDENT_BYTES * max(1, self._accelerators) * self._has_searched
            self._has_searched, copy_bytes = True, state.size * self._width
            is_large, fits_devices = (
                state.size >= CODED_FROM,
                self._accelerators and copy_bytes <= room,
            )
            if is_large and store.codes and not exact and not fits_devices:
                found, room = self._by_codes.best(store, probes, ids, sure, keep=room > 0), 0
            elif is_large and room:
                found, room = self._int8().best(store, probes, ids, room), max(0, room - copy_bytes)
            if waiting := [index for index in range(len(probes)) if index not in found]:
                rest = self._by_full_scan.best(store, probes[waiting], ids, room)
                found |= zip(waiting, rest, strict=True)
        return [found[index] for index in range(len(probes))]

    def _int8(self) -> "Int8Ranker":
        from fpvit.gallery.by_int8 import Int8Ranker  # This imports JAX.

        self._by_int8 = self._by_int8 or Int8Ranker(self._width)
        return self._by_int8

    def _forget_unless(self, revision: str) -> None:
        self._by_codes.forget_unless(revision)
        self._by_full_scan.vectors.forget_unless(revision)
        if self._by_int8:
            self._by_int8.copy.forget_unless(revision)


def rerank(
    store: Store, probe: Template, shortlist: Sequence[Hit], calibration: Calibration
) -> list[Hit]:
    """Orders a shortlist by re-ranked scores, using each id's prints most like the probe."""
    if not shortlist:
        return []
    labels, chosen, enrolled = [], [], []
    for hit in shortlist:
        keys, vectors = store.with_local_parts(hit.label.id)
        for index in np.argsort(-(vectors @ probe.embedding), kind="stable")[:_RERANKED_PER_ID]:
            labels.append(store.label(keys[index]))
            chosen.append(keys[index])
            local = store.local_parts(keys[index])
            enrolled.append(Template(labels[-1].name, probe.model, vectors[index], local))
    sets = (stacked(templates, probe.model, RERANK) for templates in ([probe], enrolled))
    (scores,) = match(*sets, scoring=RERANK, calibration=calibration)
    hits = (Hit(labels[i], float(scores[i]), chosen[i]) for i in np.argsort(-scores, kind="stable"))
    return first_of_each_id(hits, len(shortlist))


def pair_with(
    store: Store, probe: Template, hit: Hit, scoring: str, calibration: Calibration
) -> Pair:
    """Reads the enrolled print of a hit, and pairs it with the probe."""
    enrolled = template_of(store.entry(hit.key), probe.model)
    return Pair(probe, enrolled, probe.model, scoring, calibration)


def weigh(
    store: Store,
    probe: Template,
    hits: list[Hit],
    scoring: str,
    calibration: Calibration,
    usual: float,
) -> tuple[list[Hit], float]:
    """Moves the best hit that matches to the front, and returns the threshold of the first hit.

    The `usual` threshold rises for a pair of prints that has little evidence.
    """
    pairs: list[Pair] = []
    found = None
    for index, hit in enumerate(hits):
        if index >= RESCALED and hit.score < usual:
            break
        pairs.append(pair_with(store, probe, hit, scoring, calibration))
        if hit.score >= usual:
            weighed = pairs[-1].weighed(hit.score, usual)
            if hit.score >= weighed.threshold(usual):
                found = index, weighed
                break
    found = found or best_at_one_scale(pairs, usual)
    index, weighed = found or (0, pairs[0].weighed(hits[0].score, usual))
    first = hits[index]._replace(score=weighed.score)
    return [first, *hits[:index], *hits[index + 1 :]], weighed.threshold(usual)
