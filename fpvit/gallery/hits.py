"""Scores listed entries of a gallery exactly, and keeps the best print of each id."""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fpvit.gallery.store import Label, Store

_KEYS_AT_ONCE = 128  # The vectors of one query then stay in the processor's cache.


class Hit(NamedTuple):
    """A hit is an enrolled print with its score against a probe."""

    label: Label
    score: float
    key: int


class ExactScores:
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

        return first_of_each_id(hits(), self._ids)

    def _read_labels(self, entries: Iterable[tuple[float, int]]) -> None:
        keys = sorted({key for _, key in entries if key not in self._labels})
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            self._labels |= self._store.labels(keys[start : start + _KEYS_AT_ONCE])


def first_of_each_id(hits: Iterable[Hit], ids: int) -> list[Hit]:
    """Keeps the first hit of each id, until there are `ids` of them."""
    first: dict[str, Hit] = {}
    waiting = iter(hits)
    while len(first) < ids and (hit := next(waiting, None)):
        first.setdefault(hit.label.id, hit)
    return list(first.values())
