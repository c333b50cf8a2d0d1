"""Scores listed entries of a gallery exactly, and keeps the best print of each id."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from fpvit.gallery.store import Label, Store

_MOST_KEYS = 999  # An old SQLite takes no more parameters in one query.


class Hit(NamedTuple):
    """A hit is an enrolled print with its score against a probe."""

    label: Label
    score: float


class ExactScores:
    """Gathers one probe's scores against entries as the file holds them.

    Every way of ranking takes its scores from here, since their kernels round differently.
    """

    def __init__(self, store: Store, probe: Float[np.ndarray, " width"]) -> None:
        self._store, self._probe = store, probe
        self._ranked: list[tuple[float, int]] = []  # These are minus the score, and the key.
        self._labels: dict[int, Label] = {}

    def __len__(self) -> int:
        return len(self._ranked)

    def add(self, keys: Int[np.ndarray, " entries"]) -> None:
        """Reads and scores some more entries."""
        for start in range(0, len(keys), _MOST_KEYS):
            found, vectors = self._store.embeddings(keys[start : start + _MOST_KEYS].tolist())
            # Unlike a matrix product, this gives equal vectors equal scores.
            self._ranked += zip(
                (-np.einsum("ij,j->i", vectors, self._probe)).tolist(), found, strict=True
            )
        self._ranked.sort()

    def best(self, ids: int) -> list[Hit]:
        """Returns the best print of each of the best `ids` ids so far. The lower key wins a tie."""

        def hits() -> Iterable[Hit]:
            for place, (score, key) in enumerate(self._ranked):
                if key not in self._labels:
                    ahead = (key for _, key in self._ranked[place : place + min(ids, _MOST_KEYS)])
                    self._labels |= self._store.labels([k for k in ahead if k not in self._labels])
                yield Hit(self._labels[key], -score)

        return first_of_each_id(hits(), ids)


def first_of_each_id(hits: Iterable[Hit], ids: int) -> list[Hit]:
    """Keeps the first hit of each id, until there are `ids` of them."""
    first: dict[str, Hit] = {}
    waiting = iter(hits)
    while len(first) < ids and (hit := next(waiting, None)):
        first.setdefault(hit.label.id, hit)
    return list(first.values())
